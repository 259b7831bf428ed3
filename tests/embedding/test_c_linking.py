"""A bundle's archive, embedded weights, CMake package and pkg-config file."""

import logging
import os
import re
import shlex
import shutil
from dataclasses import replace

import emulation
import numpy as np
import onnx
import pytest
from command_line import cli
from debian import unpacked
from handmade import C_FILES, adding_plan, plan, retargeted, zig_cc
from small_model import SHAPE, small_model
from support import Net
from toolchains import STRICT, cmake_build, gnu, output_of, pkg_config

import packager
from packager.emit.bundle import write_bundle
from packager.emit.output_formats import OutputFormats
from packager.emit.zig import Zig
from packager.plan.plan import Param
from packager.target import resolve_target

PROGRAM = C_FILES / "two_models.c"
FEED = {"x": np.ones(SHAPE, np.float32), "bias": np.zeros(5, np.float32)}


def build_both(folder, **options):
    """`net` has its weights embedded, and scales by 3. `other` has not, and scales by 4."""
    packager.build(
        small_model(3), folder / "net", name="net", static=True, embed_params=True, **options
    )
    packager.build(small_model(4), folder / "other", name="other", static=True, **options)
    return folder


def static_flags(folder):
    names = ("net", "other")
    return [*(f"-I{folder / n}" for n in names), *(folder / n / f"lib{n}.a" for n in names)]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """Moved since they were built, to a path with a space."""
    folder = tmp_path_factory.mktemp("linking")
    moved = build_both(folder / "first").rename(folder / "new place")
    (moved / "net/params.bin").unlink()
    return moved


def test_find_package_gives_a_shared_and_a_static_target(both, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.10)
        project(app C)
        find_package(net REQUIRED)
        find_package(net REQUIRED)
        find_package(other REQUIRED)
        add_executable(shared "{PROGRAM}")
        target_link_libraries(shared net::net other::other)
        add_executable(static "{PROGRAM}")
        target_link_libraries(static net::static other::static)
        configure_file("${{other_PARAMS}}" copied.bin COPYONLY)
    """)
    build = tmp_path / "build"
    cmake_build(tmp_path, build, f"-DCMAKE_PREFIX_PATH={both / 'net'};{both / 'other'}")
    assert output_of(build / "shared", env={}) == "3\n4\n"
    assert output_of(build / "static", build / "copied.bin", env={}) == "3\n4\n"
    assert b"libnet.so" in (build / "shared").read_bytes()
    assert b"libnet.so" not in (build / "static").read_bytes()


@pytest.mark.parametrize("suffix", ["", "-static"])
def test_pkg_config(both, tmp_path, suffix):
    folders = f"{both / 'net'}:{both / 'other'}"
    flags = shlex.split(pkg_config(folders, "--cflags", "--libs", f"net{suffix}", f"other{suffix}"))
    output_of(gnu("gcc"), "-std=c99", *STRICT, PROGRAM, *flags, "-o", tmp_path / "app")
    (params,) = shlex.split(pkg_config(folders, "--variable=params", "other"))
    environment = {} if suffix else {"LD_LIBRARY_PATH": folders}
    assert output_of(tmp_path / "app", params, env=environment) == "3\n4\n"


@pytest.mark.parametrize("kind", ["-pie", "-no-pie", "-static"])
def test_a_static_model_finds_its_params_beside_the_program(both, tmp_path, kind):
    (tmp_path / "bin").mkdir()
    flags = (*static_flags(both), "-pthread", kind, "-Wl,--gc-sections")
    output_of(gnu("gcc"), PROGRAM, *flags, "-o", tmp_path / "bin/app")
    by_name = {"cwd": tmp_path, "env": {"PATH": str(tmp_path / "bin")}}
    assert output_of("app", **by_name) == (
        f"3\ncannot open {tmp_path}/bin/params.bin: No such file or directory\n"
        "  give the path of the bundle's params.bin, or build with --embed-params\n"
    )
    shutil.copy(both / "other/params.bin", tmp_path / "bin")
    assert output_of("app", **by_name) == output_of("bin/app", cwd=tmp_path) == "3\n4\n"


def test_archives_go_into_a_shared_library_whole(both, tmp_path):
    flags = ("-Wl,--whole-archive", *static_flags(both), "-Wl,--no-whole-archive,-z,defs")
    output_of(gnu("gcc"), "-shared", "-fPIC", PROGRAM, *flags, "-o", tmp_path / "libapp.so")
    output_of("gcc", tmp_path / "libapp.so", "-o", tmp_path / "app")
    shutil.copy(both / "other/params.bin", tmp_path)
    assert output_of(tmp_path / "app") == "3\n4\n"


@pytest.mark.parametrize("command", [["strip", "--strip-unneeded"], ["ranlib"]], ids=" ".join)
def test_an_archive_keeps_its_weights_through_binutils(both, tmp_path, command):
    gnu("gcc")
    copy = shutil.copytree(both, tmp_path / "copy")
    output_of(*command, copy / "net/libnet.a", copy / "other/libother.a")
    output_of("gcc", PROGRAM, *static_flags(copy), "-pthread", "-o", tmp_path / "app")
    assert output_of(tmp_path / "app", copy / "other/params.bin") == "3\n4\n"


def test_an_archive_defines_only_names_of_its_model(both):
    gnu("gcc")  # which comes with nm
    listed = output_of("nm", "--defined-only", "--extern-only", both / "net/libnet.a")
    names = re.findall(r"^[0-9a-f]+ \w (.*)", listed, re.MULTILINE)
    assert "net_run" in names
    assert all(name.startswith("net_") for name in names)


@pytest.mark.parametrize(
    ("target", "libc"),
    [
        pytest.param("aarch64", "glibc", marks=pytest.mark.slow),
        ("armv7", "glibc"),
        ("x86-64", "glibc"),
        pytest.param("x86-64-v2", "musl", marks=pytest.mark.slow),
    ],
)
def test_archives_for_other_machines(tmp_path, target, libc):
    build_both(tmp_path, target=target, libc=libc)
    resolved = resolve_target(target, libc)
    flags = ("-target", resolved.link_triple, "-pie", "-dynamic", *static_flags(tmp_path))
    zig_cc(PROGRAM, *flags, "-o", tmp_path / "app")
    if libc == "musl":
        runner = [emulation.qemu_program("x86_64"), "-L", unpacked("musl", architecture="amd64")]
    else:
        runner = emulation.qemu(resolved.architecture, "Nehalem" if target == "x86-64" else None)
    assert output_of(*runner, tmp_path / "app", tmp_path / "other/params.bin") == "3\n4\n"


def test_archives_for_a_gpu(driver, tmp_path):
    build_both(tmp_path, target="cuda")
    zig_cc(PROGRAM, *static_flags(tmp_path), "-o", tmp_path / "app")
    assert output_of(tmp_path / "app", tmp_path / "other/params.bin") == "3\n4\n"


@pytest.mark.slow
@pytest.mark.parametrize("target", ["x86-64-v1", "x86-64-v4", "aarch64", "armv7"])
def test_kernels_in_an_archive_need_only_what_gcc_links(target, tmp_path):
    """A shared library gets such helpers from our linker, but an archive from the user's."""
    net = Net()
    types = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16, onnx.TensorProto.DOUBLE)
    types += (onnx.TensorProto.INT64, onnx.TensorProto.UINT64, onnx.TensorProto.FLOAT)
    outputs = []
    for source in types:
        x = net.input(f"x{source}", np.ones(19, onnx.helper.tensor_dtype_to_np_dtype(source)))
        outputs += [net.op("Cast", x, to=to) for to in types if to != source]
        outputs += [net.op("Div", x, x), net.op("Mod", x, x, fmod=1)]
    packager.build(net.model(*outputs), tmp_path, target=target, static=True)
    gnu("gcc")
    listed = output_of("nm", "--undefined-only", tmp_path / "libmodel.a")
    needed = set(re.findall(r" U (.*)", listed.partition("kernels0.o")[2]))
    assert not {name for name in needed if not re.match("__aeabi_|mem|fmodf?$", name)}


def test_python_and_the_commands_need_no_params_beside_embedded_ones(both):
    with packager.load(both / "net") as model:
        assert model.run(FEED)["scaled"].flat[0] == 3
    for place in ((), ("--runner", "env")):
        ending = cli("run", both / "net", *place)
        assert ending.status == 0, ending.err


def test_damage_to_embedded_weights_is_found_by_the_checksum(both, tmp_path):
    flags = (*static_flags(both), "-pthread")
    output_of(gnu("gcc"), PROGRAM, *flags, "-o", tmp_path / "app")
    weights, content = np.float32([3, 6, 9, 12, 15]).tobytes(), (tmp_path / "app").read_bytes()
    (tmp_path / "app").write_bytes(content.replace(weights, weights[::-1]))
    printed = output_of(tmp_path / "app", both / "other/params.bin")
    assert printed.startswith("this program is damaged: its weights have the checksum")


OPENS_AND_CHECKS = """
    #include <stdio.h>
    #include "net.h"
    int main(void) {
        const packager_options options = {.threads = 1};
        net_model *net;
        puts(net_open(NULL, &options, &net) ? net_last_error() : "whole");
    }
"""


@pytest.mark.parametrize(("target", "size"), [("host", 5_000_001), ("armv7", 5_000_000)])
def test_embedded_weights_are_added_after_archiving(target, size, tmp_path, monkeypatch):
    archived, run = [], Zig.run

    def watched(zig, *arguments):
        run(zig, *arguments)
        if arguments[0] == "ar":
            archived.append((zig.folder / "model.a").stat().st_size)

    monkeypatch.setattr(Zig, "run", watched)
    resolved, app = resolve_target(target), tmp_path / "app"
    weights = np.random.default_rng(0).integers(0, 256, size, np.uint8)
    heavy = retargeted(plan(params=[Param(0, weights)]), resolved)
    write_bundle(heavy, tmp_path, OutputFormats(static=True, embed_params=True))
    assert 0 < max(archived) < size / 10
    (tmp_path / "params.bin").unlink()
    (tmp_path / "app.c").write_text(OPENS_AND_CHECKS)
    flags = (tmp_path / "app.c", tmp_path / "libnet.a", "-pthread", "-o", app)
    if target == "host":
        output_of(gnu("gcc"), *flags, "-Wl,--gc-sections,--fatal-warnings")
        assert output_of("ar", "t", tmp_path / "libnet.a").split()[-1] == "params.o"
        assert output_of(app) == "whole\n"
    else:
        zig_cc("-target", resolved.link_triple, *flags)
        assert output_of(*emulation.qemu(resolved.architecture), app) == "whole\n"
    assert weights.tobytes() in app.read_bytes()


def test_weights_too_large_to_embed_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("packager.emit.output_formats._MOST_EMBEDDED_BYTES", 99)
    heavy = plan(params=[Param(0, np.zeros(100, np.uint8))])
    with pytest.raises(
        packager.PackagerError, match=r"take 100 bytes.*\n  leave out --embed-params"
    ):
        write_bundle(heavy, tmp_path / "out", OutputFormats(embed_params=True))
    assert not (tmp_path / "out").exists()


EVERY_FORM = OutputFormats(static=True, embed_params=True, wheel=True)


def names_in(folder):
    return {re.sub(r"-0\+.*\.whl", ".whl", name) for name in os.listdir(folder)}  # noqa: PTH208


def test_a_build_leaves_no_form_of_an_earlier_one(tmp_path):
    def plain(name):
        texts = {f"{name}{end}" for end in (".h", ".hpp", ".pc", "Config.cmake")}
        return {"graph.json", "params.bin", f"lib{name}.so", *texts}

    write_bundle(adding_plan(name="Old"), tmp_path, EVERY_FORM)
    write_bundle(adding_plan(1), tmp_path, EVERY_FORM, may_replace_other=True)
    write_bundle(adding_plan(2), tmp_path, EVERY_FORM)
    forms = {"libnet.a", "libnet-static.a", "net-static.pc", "net.whl"}
    assert names_in(tmp_path) == plain("net") | forms
    assert len(list(tmp_path.glob("*.whl"))) == 1
    write_bundle(adding_plan(3), tmp_path)
    assert names_in(tmp_path) == plain("net")


def test_files_of_the_users_own_are_kept(tmp_path, caplog):
    write_bundle(adding_plan(), tmp_path)
    own = ("net.hpp", "libnet.a", "net-1.0-py3-none-any.whl")
    for name in own:
        (tmp_path / name).write_text("mine")
    with caplog.at_level(logging.WARNING):
        write_bundle(adding_plan(2), tmp_path, replace(EVERY_FORM, static=False))
    assert "net.hpp is not from a Packager build, so it is kept" in caplog.text
    with pytest.raises(packager.PackagerError, match=r"libnet\.a is not from a Packager build"):
        write_bundle(adding_plan(), tmp_path, EVERY_FORM)
    assert [(tmp_path / name).read_text() for name in own] == ["mine"] * 3


def test_every_form_has_the_same_bytes_from_any_folder_and_umask(tmp_path, monkeypatch):
    write_bundle(adding_plan(), tmp_path / "here", EVERY_FORM)
    (tmp_path / "t m p").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "t m p"))
    monkeypatch.setattr("time.time", lambda: 1e9)
    before = os.umask(0o077)
    try:
        write_bundle(adding_plan(), tmp_path / "over there", EVERY_FORM)
    finally:
        os.umask(before)
    for path in (tmp_path / "here").iterdir():
        assert path.read_bytes() == (tmp_path / "over there" / path.name).read_bytes(), path.name
