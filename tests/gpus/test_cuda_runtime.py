"""A CUDA bundle, opened and run from Python and from C."""

import ctypes
import itertools
import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import cuda_driver
import numpy as np
import onnx
import pytest
from command_line import cli
from emulation import qemu
from gpu_model import TABLE, assert_looked_up, lookup_feed, lookup_model
from handmade import C_FILES, zig_cc
from support import Net, check

import packager
from packager import PackagerError
from packager.runtime.manifest import read_manifest
from packager.runtime.model import profile

FEED = lookup_feed()
BLANK = np.zeros((3, 8), np.float32)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    onnx.save(lookup_model(), folder / "net.onnx")
    packager.build(folder / "net.onnx", folder, target="cuda")
    return folder


@pytest.fixture
def model(driver, bundle):
    with packager.load(bundle) as model:
        yield model


def described(array, **changes):
    return SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__ | changes)


def part_of(array, start):
    return described(array, shape=(3, 8), strides=None, data=(array.pointer + 4 * start, False))


def test_runs_replay_one_graph_and_allocate_nothing(stand_in, model):
    def counts():
        watched = ("cuMemAlloc_v2", "cuMemcpyHtoDAsync_v2", "cuGraphLaunch", "cuLaunchKernel")
        return np.array([stand_in.calls(f) for f in (*watched, "cuGraphExecKernelNodeSetParams")])

    before = counts()
    for seed in range(3):
        assert_looked_up(model.run(lookup_feed(seed)), lookup_feed(seed))
    assert list(counts() - before) == [0, 3 * len(FEED), 3, 0, 0]


def test_a_handle_takes_the_memory_that_graph_json_says(driver, stand_in, bundle):
    def free_bytes():
        return driver.make("cuMemGetInfo_v2", ctypes.byref(ctypes.c_size_t()))

    graph = read_manifest(bundle)
    listed = sum(graph[f"{part}_bytes"] for part in ("params", "arena", "scratch"))
    driver.use_primary_context()
    before = free_bytes()
    with packager.load(bundle, threads=4):
        # The four tensors and the statuses each fit one of the driver's pieces.
        assert listed < before - free_bytes() <= listed + 8 * 256
        assert stand_in.calls("cuMemAlloc_v2") == 2  # the params, and the arena
        assert stand_in.calls("cuMemcpyHtoDAsync_v2") == 1
        assert stand_in.calls("cuCtxCreate_v2") == 0
    assert free_bytes() == before


def test_every_mix_of_host_and_device_tensors(driver, model):
    for seed, places in enumerate(itertools.product((np.array, driver.upload), repeat=4)):
        feed = lookup_feed(seed)
        inputs = {name: put(feed[name]) for name, put in zip(feed, places, strict=False)}
        out = {"total": places[2](BLANK), "squares": places[3](BLANK)}
        results = model.run(inputs, out=out)
        assert all(results[name] is out[name] for name in out)
        assert_looked_up({n: a.get() if hasattr(a, "get") else a for n, a in out.items()}, feed)


def test_device_tensors_are_not_copied(driver, stand_in, model):
    inputs = {name: driver.upload(array) for name, array in FEED.items()}
    out = {name: driver.upload(BLANK) for name in ("total", "squares")}
    copies = ("cuMemcpyAsync", "cuMemcpyHtoDAsync_v2", "cuMemcpyDtoHAsync_v2")
    before = np.array([*map(stand_in.calls, copies)])
    model.run(inputs, out=out)
    assert list([*map(stand_in.calls, copies)] - before) == [0, 0, 1]  # the kernels' statuses
    assert_looked_up({name: array.get() for name, array in out.items()}, FEED)


@pytest.mark.parametrize("start", [1, 2, 3, 4])
def test_device_tensors_need_only_their_elements_alignment(driver, model, start):
    x = driver.upload(np.pad(FEED["x"].ravel(), start))
    room = driver.upload(np.full(24 + 2 * start, 7, np.float32))
    results = model.run(FEED | {"x": part_of(x, start)}, out={"total": part_of(room, start)})
    before, total, after = np.split(room.get(), [start, -start])
    assert_looked_up(results | {"total": total.reshape(3, 8)}, FEED)
    assert {*before, *after} == {7}


@pytest.mark.parametrize("is_marked_as_on_gpu", [False, True])
def test_pinned_host_memory(driver, model, is_marked_as_on_gpu):
    driver.use_primary_context()
    address = driver.make("cuMemAllocHost_v2", 2 * BLANK.nbytes, undo="cuMemFreeHost")
    x, total = arrays = np.ctypeslib.as_array((ctypes.c_float * 8 * 3 * 2).from_address(address))
    x[:] = FEED["x"]
    if is_marked_as_on_gpu:
        arrays = [SimpleNamespace(__cuda_array_interface__=a.__array_interface__) for a in arrays]
    results = model.run(FEED | {"x": arrays[0]}, out={"total": arrays[1]})
    assert_looked_up(results | {"total": total.copy()}, FEED)


@pytest.mark.parametrize("way", ["interface", "handle", "pycuda", "torch", "protocol"])
def test_a_run_comes_after_the_work_in_a_stream(driver, bundle, way):
    source, x = driver.upload(FEED["x"]), driver.upload(BLANK)
    stream = driver.make("cuStreamCreate", 1, undo="cuStreamDestroy_v2")  # non-blocking
    option = {
        "handle": stream,
        "pycuda": SimpleNamespace(handle=stream),
        "torch": SimpleNamespace(cuda_stream=stream),
        "protocol": SimpleNamespace(__cuda_stream__=lambda: (0, stream)),
    }.get(way)
    with packager.load(bundle, stream=option) as model:
        driver.call("cuMemcpyAsync", x.pointer, source.pointer, BLANK.nbytes, stream)
        given = described(x, stream=None if option else stream)
        assert_looked_up(model.run(FEED | {"x": given}), FEED)


def test_a_run_comes_after_the_default_stream(driver, model):
    source, x = driver.upload(FEED["x"]), driver.upload(BLANK)
    driver.call("cuMemcpyAsync", x.pointer, source.pointer, BLANK.nbytes, 0)
    assert_looked_up(model.run(FEED | {"x": x}), FEED)


def test_another_context_stays_current_and_can_lend_its_memory(driver, bundle):
    """As after `import pycuda.autoinit`."""
    driver.use_primary_context()
    context = driver.make("cuCtxCreate_v2", 0, 0, undo="cuCtxDestroy_v2")
    source, x, total = map(driver.upload, (FEED["x"], BLANK, BLANK))
    with packager.load(bundle) as model:
        driver.call("cuMemcpyAsync", x.pointer, source.pointer, BLANK.nbytes, 0)
        results = model.run(FEED | {"x": x}, out={"total": total})
    assert driver.make("cuCtxGetCurrent") == context
    assert_looked_up(results | {"total": total.get()}, FEED)


def test_a_stream_of_another_context_is_refused(driver, stand_in, bundle):
    driver.use_primary_context()
    driver.make("cuCtxCreate_v2", 0, 0, undo="cuCtxDestroy_v2")
    stream = driver.make("cuStreamCreate", 0, undo="cuStreamDestroy_v2")
    with pytest.raises(PackagerError, match="a stream must be alive and of the primary context"):
        packager.load(bundle, stream=stream)


def test_threads_share_a_model_and_models_share_the_gpu(bundle, model):
    with packager.load(bundle) as other, ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: (model, other)[n % 2].run(lookup_feed(n)), range(16))
        for seed, outputs in enumerate(results):
            assert_looked_up(outputs, lookup_feed(seed))


def test_a_kernels_error_ends_one_run(model):
    with pytest.raises(PackagerError, match=r"Gather node 'pick': .*index"):
        model.run(FEED | {"rows": np.array([0, 5, 1])})
    assert_looked_up(model.run(FEED), FEED)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"typestr": "<f8"}, "has dtype float64, expected float32"),
        ({"typestr": ">f4"}, "has dtype >f4"),
        ({"shape": (8, 3)}, r"has shape \[8, 3\], expected \[3, 8\]"),
        ({"strides": (4, 12)}, "is not C-contiguous"),
        ({"mask": BLANK}, "has a mask"),
        ({"data": (256, True)}, "is read-only"),
        ({"data": (0, False)}, "has NULL data"),
        ({"data": (258, False)}, "is not aligned"),
        ({"data": (BLANK.ctypes.data, False)}, "is marked as on the GPU, but"),
        ({"data": None}, "has no usable __cuda_array_interface__"),
        ({"stream": "main"}, "has no usable __cuda_array_interface__"),
    ],
)
def test_a_device_array_that_does_not_fit_is_refused(driver, model, changes, message):
    with pytest.raises(PackagerError, match=f'output "total" {message}'):
        model.run(FEED, out={"total": described(driver.upload(BLANK), **changes)})


def test_device_tensors_may_not_overlap(driver, model):
    x = driver.upload(FEED["x"])
    with pytest.raises(packager.RequestError, match='output "total" overlaps input "x"'):
        model.run(FEED | {"x": x}, out={"total": x})


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"device": 99}, "there is no CUDA device 99"),
        ({"device": -1}, "cannot run on device -1"),
        ({"device": "cuda:0"}, "give a GPU's number"),
        ({"stream": "main"}, "is not a CUDA stream"),
    ],
)
def test_bad_options(driver, bundle, option, message):
    with pytest.raises(PackagerError, match=message):
        packager.load(bundle, **option)


def test_a_second_gpu(driver, stand_in, bundle):
    stand_in.configure(devices=2)
    with packager.load(bundle, device=1) as model:
        assert_looked_up(model.run(FEED), FEED)
        with pytest.raises(PackagerError, match='input "x" is on GPU 0, and the model on GPU 1'):
            model.run(FEED | {"x": driver.upload(FEED["x"])})


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        ({"devices": 0}, "no CUDA device"),
        ({"arch": 52}, "the GPU is too old: .* is sm_52, and a model built for cuda needs sm_61"),
        ({"version": 8000}, r"driver is too old: it is for CUDA 8\.0, and this model needs 9\.0"),
        ({"memory": 64}, r"is out of memory: cannot allocate \d+ bytes"),
    ],
)
def test_a_machine_that_cannot_run_it(stand_in, bundle, machine, message):
    stand_in.configure(**machine)
    before = stand_in.live()
    with pytest.raises(PackagerError, match=message):
        packager.load(bundle)
    assert stand_in.live() == before


def test_any_call_may_fail_with_an_error_and_no_leak(driver, stand_in, bundle):
    """Each call of an open, a run and a profile in turn, until the profile frees its events."""
    feed = FEED | {"x": described(part_of(driver.upload(np.zeros(25, np.float32)), 1))}
    out, before = {"total": driver.upload(BLANK)}, stand_in.live()
    for nth in itertools.count(1):
        stand_in.fail("*", nth, code=999)
        try:
            with packager.load(bundle) as model:
                model.run(feed, out)
                profile(model, feed)
                stand_in.fail("nothing")
            break
        except packager.DeploymentError as error:
            message = str(error)
        assert re.match(r"cu\w+ failed: .*999", message)
        if message.startswith("cuCtxPopCurrent"):  # which is itself what would undo a push
            driver.call("cuCtxPopCurrent_v2", None)
        assert stand_in.live() == before, message
    assert nth > 50
    assert stand_in.live() == before | {"event": 1}  # whose cuEventDestroy was the one to fail
    stand_in.reset()


@pytest.mark.parametrize(("version", "graphs"), [(9000, 0), (10000, 0), (10020, 2)])
def test_the_drivers_of_a_jetson_tx2(driver, stand_in, bundle, version, graphs):
    stand_in.configure(arch=62, version=version)
    before = stand_in.calls("cuGraphLaunch")
    with packager.load(bundle) as model:
        assert_looked_up(model.run(FEED), FEED)
        assert_looked_up(model.run(FEED | {"x": driver.upload(FEED["x"])}), FEED)
    assert stand_in.calls("cuGraphLaunch") - before == graphs


def test_views_that_start_between_vectors(driver):
    net = Net()
    x = net.op("Relu", net.input("x", net.randn(67)))
    parts = [net.op("Neg", net.op("Slice", x, net.ints(n), net.ints(n + 64))) for n in (0, 1, 2)]
    check(net.model(net.op("Concat", net.op("Abs", x), *parts, axis=0)), net.feeds, target="cuda")


def test_a_model_with_no_kernels_and_no_params(driver):
    net = Net()
    y = net.op("Relu", net.input("x", net.randn(0, 3)))
    assert not check(net.model(y), net.feeds, target="cuda").algorithms


def test_the_commands(driver, bundle, monkeypatch):
    for constant in ("SECONDS", "WARM_UP_SECONDS"):
        monkeypatch.setattr(f"packager.commands.bench.{constant}", 0)
    assert "squares" in cli("run", bundle).out
    assert "to within 0.001" in cli("verify", bundle / "net.onnx", bundle).out
    timing = json.loads(cli("bench", bundle, "--profile", "--json").out)
    nodes = read_manifest(bundle)["nodes"]
    assert [kernel["name"] for kernel in timing["kernels"]] == [node["name"] for node in nodes]
    name = ctypes.create_string_buffer(128)
    driver.call("cuInit", 0)
    driver.call("cuDeviceGetName", name, 128, 0)
    assert timing["gpu"] == name.value.decode()


def compiled_program(bundle, *flags):
    flags += (f"-I{bundle}", f"-L{bundle}", "-lnet", f"-Wl,-rpath,{bundle}", "-Wall", "-Werror")
    zig_cc(C_FILES / "use_cuda.c", *flags, "-o", bundle / "use")
    return bundle / "use"


@pytest.fixture(scope="module")
def program(bundle):
    return compiled_program(bundle)


def test_from_c(driver, program):
    assert_used_from_c(program)


@pytest.mark.slow
def test_from_c_on_a_jetson_tx2(stand_in, tmp_path):
    """The AArch64 library under qemu, with the driver of the TX2's last JetPack."""
    packager.build(lookup_model(), tmp_path, name="net", target="jetson-tx2-gpu")
    program = compiled_program(tmp_path, "-target", "aarch64-linux-gnu.2.17")
    stand_in.configure(arch=62, version=10020)
    driver_path = f"LD_LIBRARY_PATH={cuda_driver.built('aarch64')}"
    assert_used_from_c(
        *qemu("aarch64", "cortex-a57"), "-E", driver_path, program, knows_sizes=False
    )


def assert_used_from_c(*command, knows_sizes=True):
    flags = ["short"] * knows_sizes
    printed = subprocess.check_output([*command, *flags], text=True, timeout=300)
    lines = dict(line.split(": ", 1) for line in printed.splitlines())
    if knows_sizes:
        assert lines.pop("short") == 'input "x" needs 96 bytes, and its allocation ends after 24'
    total = np.arange(24) + TABLE[[4, 0, 2]].ravel()
    for label in ("host", "device", "shifted"):
        assert list(map(float, lines.pop(label).split())) == list(total)
    assert lines == {
        "context": "none",
        "third device": 'input "x" is on device 2, expected 0 or 1',
        "host as device": 'input "x" is marked as on the GPU, but CUDA does not know its address',
        "child": "the model was opened before a fork, and CUDA does not work across one",
    }


def test_no_driver(program, tmp_path):
    (tmp_path / "libcuda.so.1").touch()  # found first, so this holds where there is a driver too
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    printed = subprocess.check_output([program], env=environment, text=True, timeout=120)
    assert printed.startswith("this model needs NVIDIA's driver, which cannot be loaded: ")
