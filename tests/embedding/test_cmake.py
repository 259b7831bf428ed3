"""`packager_add_model`, which builds a model as part of an app."""

import os
import shutil

import emulation
import numpy as np
import onnx
import pytest
from command_line import cli
from handmade import C_FILES
from paths import ROOT
from small_model import small_model
from support import reference
from toolchains import STRICT, cmake, cmake_build, gnu, output_of

from packager.runtime.manifest import read_manifest

EXAMPLES = ROOT / "examples"
MAKE, NINJA = "Unix Makefiles", "Ninja"


def packager_dir():
    return f"-DPackager_DIR={cli('--cmake-dir').out.strip()}"


def write_project(folder, body, languages="C"):
    folder.mkdir(exist_ok=True)
    (folder / "CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.10)\nproject(app {languages})\n"
        f"find_package(Packager REQUIRED)\n{body}\n"
    )
    return folder


def save_split(model, path, location="the weights #1.bin"):
    """With its weights in a file whose name nothing but the model tells."""
    (path.parent / location).unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=True, location=location, size_threshold=0)
    return path.parent / location


@pytest.mark.parametrize("generator", [MAKE, pytest.param(NINJA, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_the_app_follows_the_model_its_data_and_the_log(tmp_path, generator):
    source, build = tmp_path / "my app", tmp_path / "my build"
    write_project(source, "add_subdirectory(models)\n"
        f'add_executable(app "{C_FILES}/two_models.c")\n'
        "target_link_libraries(app net::net other::other)")  # fmt: skip
    models = source / "models"
    models.mkdir()
    (models / "CMakeLists.txt").write_text("""
        packager_add_model(net MODEL net.onnx STATIC EMBED_PARAMS)
        packager_add_model(other MODEL "o ther.onnx" TUNING_LOG other.log FLAGS -O 1)
    """)
    data = save_split(small_model(3), models / "net.onnx")
    onnx.save(small_model(4), models / "o ther.onnx")
    (models / "other.log").touch()

    def rebuilt():
        printed = cmake_build(source, build, "-G", generator, packager_dir())
        names = [name for name in ("net", "other") if f"Compiling the model {name}" in printed]
        return names, output_of(build / "app").split()

    assert rebuilt() == (["net", "other"], ["3", "4"])
    assert read_manifest(build / "models/other.bundle")["opt_level"] == 1
    assert rebuilt() == ([], ["3", "4"])
    data.write_bytes(np.float32([7, 0, 0, 0, 0]).tobytes())
    assert rebuilt() == (["net"], ["7", "4"])
    os.utime(models / "other.log")
    assert rebuilt() == (["other"], ["7", "4"])
    assert rebuilt() == ([], ["7", "4"])
    onnx.save(small_model(5), models / "o ther.onnx")
    assert rebuilt() == (["other"], ["7", "5"])
    (build / "models/other.bundle/libother.so").unlink()
    assert rebuilt() == (["other"], ["7", "5"])
    assert rebuilt() == ([], ["7", "5"])


@pytest.mark.slow
@pytest.mark.parametrize("generator", [MAKE, NINJA])
def test_it_settles_after_each_change(tmp_path, generator):
    call = "packager_add_model(net MODEL net.onnx FLAGS --tuning-log a.log --tuning-log=b.log -O0)"
    write_project(tmp_path, f"{call}\npackager_install_model(net::net)", languages="NONE")
    data = save_split(small_model(), tmp_path / "net.onnx", "größe (1).bin")
    logs = [tmp_path / "a.log", tmp_path / "b.log"]
    for log in logs:
        log.touch()

    def rename_the_data():
        data.unlink()
        save_split(small_model(), tmp_path / "net.onnx", "new.bin")

    for change in (lambda: None, data.touch, *(log.touch for log in logs), rename_the_data):
        change()
        builds = (
            cmake_build(tmp_path, tmp_path / "build", "-G", generator, packager_dir())
            for _ in range(2)
        )
        assert ["Compiling the model" in printed for printed in builds] == [True, False], change


def test_a_constant_that_json_lacks(tmp_path):
    call = "packager_add_model(net MODEL net.onnx FLAGS --const bias=-inf,inf,nan,0,1)"
    write_project(tmp_path, call, languages="NONE")
    save_split(small_model(), tmp_path / "net.onnx")
    cmake_build(tmp_path, tmp_path / "build", packager_dir())
    assert cmake("--build", tmp_path / "build", "--target", "net_bundle").returncode == 0
    assert read_manifest(tmp_path / "build/net.bundle")["constants"]["bias"][0] == "-Infinity"
    assert "1.bin" in (tmp_path / "build/net.bundle/cmake.stamp.d").read_text()


@pytest.mark.parametrize("generator", [MAKE, pytest.param(NINJA, marks=pytest.mark.slow)])
def test_the_name_of_a_data_file_stays_text(tmp_path, generator):
    write_project(tmp_path, "packager_add_model(net MODEL net.onnx FLAGS -O0)", languages="NONE")
    name, build = "w;>marker\n\t>marker a:b|${c}$(file >marker)", tmp_path / "build"
    data = save_split(small_model(), tmp_path / "net.onnx", name)
    cmake_build(tmp_path, build, "-G", generator, packager_dir())
    for factor in (7, 8):  # the second build is the first to read the list of files
        data.write_bytes(weights := np.full(5, factor, np.float32).tobytes())
        result = cmake("--build", build, "--target", "net_bundle")
        assert result.returncode == 0, result.stderr
        assert weights in (build / "net.bundle/params.bin").read_bytes()
    assert not list(tmp_path.rglob("marker*"))


@pytest.mark.slow
def test_a_cross_build_takes_its_target_from_the_toolchain(tmp_path):
    write_project(tmp_path, "packager_add_model(net MODEL net.onnx)", languages="NONE")
    onnx.save(small_model(), tmp_path / "net.onnx")
    system = ("-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64")
    cmake_build(tmp_path, tmp_path / "build", packager_dir(), *system)
    assert cmake("--build", tmp_path / "build", "--target", "net_bundle").returncode == 0
    emulation.load(tmp_path / "build/net.bundle", "aarch64").close()


@pytest.mark.parametrize(
    ("call", "settings", "message"),
    [
        ("net net.onnx", (), "usage: packager_add_model(NAME MODEL"),
        (
            "net MODEL net.onnx",
            ("-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=riscv64"),
            "knows no target for the processor 'riscv64'",
        ),
    ],
)
def test_refusals(tmp_path, call, settings, message):
    write_project(tmp_path, f"packager_add_model({call})", languages="NONE")
    result = cmake("-S", tmp_path, "-B", tmp_path / "build", packager_dir(), *settings)
    assert result.returncode != 0
    assert message in " ".join(result.stderr.split())


def test_the_example_is_one_file_that_classifies_digits(tmp_path):
    flags = (f"-DCMAKE_CXX_COMPILER={gnu('g++')}", f"-DCMAKE_CXX_FLAGS={' '.join(STRICT)}")
    cmake_build(EXAMPLES / "cpp_app", tmp_path / "build", packager_dir(), *flags)
    program = shutil.copy(tmp_path / "build/classify", tmp_path)
    shutil.rmtree(tmp_path / "build")

    lines = (EXAMPLES / "digits/held_out.csv").read_text().splitlines()[:20]
    images = np.loadtxt(lines, np.float32, delimiter=",")[:, :-1].reshape(-1, 1, 1, 8, 8)
    model = EXAMPLES / "digits/digits.onnx"
    expected = [str(reference(model, {"image": image})["scores"].argmax()) for image in images]
    assert output_of(program, input="\n".join(lines)).split() == expected
