"""With `--depfile` and `--stamp`, Make and Ninja build when an input changes, and then settle."""

import os
import subprocess
import sys
import time

import onnx
import pytest
from command_line import refusal
from support import Net
from toolchains import BIN

import packager

BUILD = f"{sys.executable} -m packager build net.onnx -o out --depfile out/net.d --stamp out/stamp"
RULES = {
    "make": ("Makefile", f"out/stamp: net.onnx\n\t{BUILD}\n-include out/net.d\n"),
    BIN / "ninja": (
        "build.ninja",
        f"rule model\n  command = {BUILD}\n  depfile = out/net.d\n"
        "build out/stamp: model net.onnx\n",
    ),
}


def save_model(folder, location):
    net = Net()
    y = net.op("Add", net.input("x", net.randn(300)), net.const(net.randn(300)))
    onnx.save(net.model(y), folder / "net.onnx", save_as_external_data=True, location=location)


@pytest.mark.parametrize(
    ("tool", "location"),
    [("make", "epoch=3 #1: 5% $(shell touch ran) [é].data"), (BIN / "ninja", "a b#$.data")],
    ids=["make", "ninja"],
)
def test_it_follows_the_weights_and_settles(tmp_path, tool, location):
    name, rules = RULES[tool]
    (tmp_path / name).write_text(rules)
    save_model(tmp_path, location)

    def outcome():
        environment = os.environ | {"MAKEFLAGS": ""}
        done = subprocess.run([tool], cwd=tmp_path, capture_output=True, text=True, env=environment)
        assert done.returncode == 0, done.stdout + done.stderr
        if "packager build" not in done.stdout:
            return "settled"
        return "built" if "built " in done.stdout else "unchanged"

    assert [outcome(), outcome()] == ["built", "settled"]
    (tmp_path / "net.onnx").touch()
    assert [outcome(), outcome()] == ["unchanged", "settled"]
    (tmp_path / location).write_bytes(bytes(1200))
    assert [outcome(), outcome()] == ["built", "settled"]
    (tmp_path / location).unlink()
    save_model(tmp_path, "renamed.data")
    assert [outcome(), outcome()] == ["built", "settled"]
    assert not (tmp_path / "ran").exists()


def test_a_depfile_alone_is_its_own_stamp_and_older_than_an_edit_during_the_build(tmp_path):
    save_model(tmp_path, "net.data")
    model, depfile = tmp_path / "net.onnx", tmp_path / "net.d"

    def touch(*_):
        os.utime(model, ns=(time.time_ns(),) * 2)

    packager.build(model, tmp_path / "out", depfile=depfile, progress=touch)
    assert depfile.read_text().split()[:5] == [
        f"{depfile}:",
        "\\",
        str(model),
        "\\",
        f"{tmp_path}/net.data",
    ]
    assert depfile.stat().st_mtime_ns < model.stat().st_mtime_ns


def test_a_name_that_make_would_run_is_refused_before_the_build(tmp_path):
    save_model(tmp_path, "a; touch ran")
    flags = "-o", tmp_path / "out", "--depfile", tmp_path / "net.d", "--stamp", tmp_path / "stamp"
    assert "because of its ';'" in refusal("build", tmp_path / "net.onnx", *flags)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a; touch ran", "net.onnx"]
