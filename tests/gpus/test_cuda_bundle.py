"""What a CUDA build writes. Nothing here needs a driver."""

import json
import os
import re
import struct
import subprocess
import sys
from importlib import metadata

import onnx
import pytest
from command_line import cli
from gpu_model import lookup_model
from handmade import C_FILES, zig_cc
from support import Net, dynamic_linking

import packager
from packager.backends import CUDA
from packager.support.resources import RUNTIME_C


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    onnx.save(lookup_model(), folder / "net.onnx")
    flags = ("--target", "cuda -arch=sm_75", "--dump-ir", folder / "ir")
    assert cli("build", folder / "net.onnx", "-o", folder / "out", *flags).status == 0
    return folder


def test_the_library_holds_the_dumped_ptx_and_needs_no_cuda_library(folder):
    library, dumped = folder / "out/libnet.so", sorted((folder / "ir").glob("*.ptx"))
    assert dumped
    for path in dumped:
        assert re.search(r"\.version 6\.5\s+\.target sm_75", path.read_text())
        assert path.read_bytes() + b"\0" in library.read_bytes()
    defined, needed, strings = dynamic_linking(library)
    assert all(name.startswith("net_") for name in defined)
    assert not [name for name in needed | strings if name.startswith(("cu", "libcu", "libnv"))]
    assert "pthread_create" not in needed


def test_graph_json_and_inspect_say_what_runs_it(folder):
    graph = json.loads((folder / "out/graph.json").read_text())
    assert (graph["format_version"], graph["target"], graph["precision"]) == (
        1,
        "cuda-sm_75",
        "fp32",
    )
    assert graph["gpu"] == {"architecture": "sm_75", "cuda": "10.2"}
    for node in graph["nodes"]:
        assert node["tasks"] == sum(launch["blocks"] for launch in node["launches"]) > 0
    assert "sm_75 or newer, with a driver for CUDA 10.2" in cli("inspect", folder / "out").out


def test_the_same_model_gives_the_same_bytes(folder, tmp_path):
    command = ["packager", "build", folder / "net.onnx", "-o", "out", "--target", "cuda-sm_75"]
    environment = os.environ | {"PYTHONHASHSEED": "777", "TMPDIR": str(tmp_path)}
    subprocess.run([sys.executable, "-m", *command], cwd=tmp_path, env=environment, check=True)
    assert len(list((folder / "out").iterdir())) == 7
    for path in (folder / "out").iterdir():
        assert (tmp_path / "out" / path.name).read_bytes() == path.read_bytes(), path.name


def test_a_cpu_bundle_has_nothing_of_cuda(tmp_path):
    packager.build(lookup_model(), tmp_path)
    assert not re.search(rb"(?i)cuda|nvidia|cuInit", (tmp_path / "libmodel.so").read_bytes())
    graph = json.loads((tmp_path / "graph.json").read_text())
    assert graph.pop("build")["flags"]["precision"] == "fp32"
    assert not re.search("gpu|precision|launches", json.dumps(graph))
    for option in ({"device": 1}, {"stream": 5}):
        with pytest.raises(packager.PackagerError, match="runs on the CPU"):
            packager.load(tmp_path, **option)

    class OnGpu:
        __cuda_array_interface__ = {"version": 3}  # noqa: RUF012

    with pytest.raises(packager.PackagerError, match='input "x" is on a GPU'):
        packager.load(tmp_path).run({"x": OnGpu(), "rows": [0, 1, 2]})


def test_a_jetson_gets_an_aarch64_library(tmp_path):
    packager.build(lookup_model(), tmp_path, target="jetson-tx2-gpu")
    library = (tmp_path / "libmodel.so").read_bytes()
    assert struct.unpack_from("<18xH", library) == (183,)  # EM_AARCH64
    assert b".target sm_62" in library
    assert json.loads((tmp_path / "graph.json").read_text())["architecture"] == "aarch64"


def test_a_kernel_with_more_arguments_than_a_launch_takes(tmp_path):
    net = Net()
    parts = [net.input(f"x{number}", net.randn(1)) for number in range(510)]
    with pytest.raises(packager.PackagerError, match="a Sum node has 511 inputs and outputs"):
        packager.build(net.model(net.op("Sum", *parts)), tmp_path, target="cuda", opt_level=0)


def test_the_driver_api_is_declared_as_in_nvidias_header(tmp_path):
    headers = metadata.distribution("nvidia-cuda-runtime-cu12").locate_file(
        "nvidia/cuda_runtime/include"
    )
    source = C_FILES / "check_driver_api.c"
    zig_cc("-isystem", headers, "-I", RUNTIME_C, "-Werror", "-c", source, "-o", tmp_path / "a.o")


def test_the_runtime_compiles_cleanly(tmp_path):
    unit = tmp_path / "all.c"
    unit.write_text("".join(f'#include "{path}"\n' for path in CUDA.runtime_sources()))
    strict = ("-std=c11", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-Wshorten-64-to-32", "-Werror")
    zig_cc(*strict, "-c", unit, "-o", tmp_path / "all.o")
