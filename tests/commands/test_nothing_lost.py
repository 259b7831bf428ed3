"""No command destroys its own inputs or someone's earlier work, even by a power cut."""

import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from command_line import refusal, succeeds
from paths import DATA
from support import Net

import packager
from packager.runtime.manifest import read_manifest


def save_model(path, location=None):
    net = Net()
    y = net.op("MatMul", net.input("x", net.randn(1, 24)), net.weight(24, 24), out="y")
    external = {"save_as_external_data": True, "location": location} if location else {}
    onnx.save(net.model(y), path, **external)
    return path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    packager.build(save_model(folder / "net.onnx", "net.data"), folder / "out")
    np.savez(folder / "in.npz", x=np.ones((1, 24), np.float32))
    shutil.copy(DATA / "release_0.3.0/net.log", folder)
    return folder


@pytest.fixture
def here(built, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(built, tmp_path / "work"))
    Path("link.npz").symlink_to("in.npz")
    Path("hard.npz").hardlink_to("in.npz")
    return Path.cwd()


@pytest.mark.parametrize(
    ("command", "victim"),
    [
        ("run out --inputs in.npz --outputs in.npz", "the file of --inputs"),
        ("run out --inputs in.npz --outputs link.npz", "the file of --inputs"),
        ("run out --inputs link.npz --outputs out/../hard.npz", "the file of --inputs"),
        ("inspect out --inputs in.npz --html in.npz", "the file of --inputs"),
        ("inspect out --html out/params.bin", "the bundle's params.bin"),
        ("inspect net.log --html net.log", "the file to inspect"),
        ("tune net.onnx -o net.onnx", "the model"),
        ("tune net.onnx -o net.data", "the model's weights"),
        ("build net.onnx -o new --stamp net.onnx", "the model"),
        ("build net.onnx -o out --depfile net.data", "the model's weights"),
        ("build net.onnx -o new --tuning-log net.log --stamp net.log", "a tuning log"),
        ("build net.onnx -o new --stamp new/params.bin", "a file of the bundle"),
        ("build net.onnx -o new --stamp done --depfile done", "the depfile"),
    ],
)
def test_no_command_writes_over_its_input(here, command, victim):
    before = contents(here)
    assert f"would overwrite {victim}, " in refusal(*command.split())
    assert contents(here) == before


@pytest.mark.parametrize("location", ["params.bin", "libnet.so", "net.pc"])
def test_a_build_spares_weights_that_have_the_name_of_its_own_file(here, location):
    (here / "out" / location).unlink()
    save_model(here / "out/net.onnx", location)
    before = contents(here)
    assert "would overwrite the model's weights" in refusal(
        "build", "out/net.onnx", "-o", "out", "--force"
    )
    assert contents(here) == before


def test_a_dump_spares_them_too(here):
    save_model(here / "net.onnx", "00_import.txt")
    assert "--dump-ir would overwrite" in refusal(
        "build", "net.onnx", "-o", "new", "--dump-ir", "."
    )


def test_a_bundles_params_never_pass_for_a_models_weights(here):
    shutil.copy("out/params.bin", "net.data")
    assert "holds a bundle's params" in refusal("build", "net.onnx", "-o", "new")


@pytest.mark.parametrize("lost", [[], ["graph.json", "net.h"]])
def test_a_bundle_of_another_name_is_replaced_only_by_force(here, lost):
    for name in lost:
        (here / "out" / name).unlink()
    before, command = contents(here), ("build", "net.onnx", "-o", "out", "--name", "decoder")
    message = refusal(*command)
    assert 'holds the bundle "net"' in message and "--force" in message
    assert contents(here) == before
    succeeds(*command, "--force")
    assert not list(here.glob("out/*net*"))


def test_a_wheel_with_a_version_outlasts_later_builds(here):
    def versions_after(*flags):
        succeeds("build", "net.onnx", "-o", "out", "--target", "host", *flags)
        return sorted(path.name.split("-")[1][:5] for path in here.glob("out/*.whl"))

    assert versions_after("--wheel")[0].startswith("0+b")
    assert versions_after("--wheel", "--wheel-version=1.0.0") == ["1.0.0"]
    assert versions_after("--wheel", "--wheel-version=1.1.0") == ["1.0.0", "1.1.0"]
    assert versions_after() == ["1.0.0", "1.1.0"]


def test_a_wheel_is_for_every_cpu_unless_a_target_is_named(here):
    succeeds("build", "net.onnx", "-o", "out", "--wheel")
    every_cpu = {"x86_64": "x86-64", "aarch64": "aarch64"}[os.uname().machine]
    assert read_manifest(here / "out")["build"]["flags"]["target"] == every_cpu
    assert not packager.build("net.onnx", "out", wheel=True, target=every_cpu)


def test_a_replaced_file_keeps_its_mode(here):
    files = [*here.glob("out/*"), here / "y.npz", here / "page.html"]
    for path in files:
        path.touch()
        path.chmod(0o600)
    succeeds("build", "net.onnx", "-o", "out", "--force")
    succeeds("run", "out", "--outputs", "y.npz")
    succeeds("inspect", "net.log", "--html", "page.html")
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
    assert all(path.stat().st_size for path in files)


@pytest.mark.parametrize("name", ["/dev/stdout", "/proc/self/fd/1"])
def test_a_page_is_appended_to_standard_output(here, name):
    (log := here / "job.txt").write_text("earlier\n")
    with log.open("a") as file:
        command = [sys.executable, "-m", "packager", "inspect", "net.log", "--html", name]
        subprocess.run(command, stdout=file, check=True)
    text = log.read_text()
    assert text.startswith("earlier\n<!DOCTYPE html>")
    assert text.endswith(succeeds("inspect", "net.log").out)


@pytest.fixture
def events(monkeypatch):
    """Each sync and rename, with the inode that it is of."""
    seen, fsync, replace = [], os.fsync, os.replace

    def syncing(descriptor):
        seen.append(("sync", os.fstat(descriptor).st_ino))
        fsync(descriptor)

    def renaming(source, target):
        seen.append(("rename", Path(source).stat().st_ino))
        replace(source, target)

    monkeypatch.setattr(os, "fsync", syncing)
    monkeypatch.setattr(os, "replace", renaming)
    return seen


def test_files_are_synced_before_their_renames_and_folders_after(here, events):
    succeeds("build", "net.onnx", "-o", "new/bundle")
    succeeds("run", "out", "--outputs", "y.npz")

    def moments(event, path):
        return [n for n, each in enumerate(events) if each == (event, Path(path).stat().st_ino)]

    for path in (*here.glob("new/bundle/*"), here / "y.npz"):
        assert (
            moments("sync", path)[-1]
            < moments("rename", path)[-1]
            < moments("sync", path.parent)[-1]
        )
    assert moments("sync", "new")
    weights, graph = (
        moments("rename", f"new/bundle/{n}")[-1] for n in ("params.bin", "graph.json")
    )
    assert any(weights < moment < graph for moment in moments("sync", "new/bundle"))


def test_the_example_spares_another_file(here):
    before = contents(here)
    assert "is not the example" in refusal("example", "net.onnx")
    assert contents(here) == before


def test_an_endless_model_is_refused(here, monkeypatch):
    assert "is not an ONNX model" in refusal("build", "/dev/zero", "-o", "new")
    monkeypatch.setattr("packager.import_.model_file._LARGEST_PROTOBUF", 1 << 22)
    with subprocess.Popen(["yes", "\x08"], stdout=subprocess.PIPE) as endless:
        message = refusal("build", f"/dev/fd/{endless.stdout.fileno()}", "-o", "new")
    assert "goes on past 2 GiB" in message
