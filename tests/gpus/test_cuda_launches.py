"""Shared memory beyond what a kernel may declare, and programmatic dependent launch."""

import ctypes
from dataclasses import dataclass
from unittest import mock

import gpu
import numpy as np
import pytest
from support import Net, assert_close, reference

import packager
from packager.kernel.gpu.hardware import WARP
from packager.runtime.model import profile
from packager.target.gpus import ARCHITECTURES
from packager.topi.cuda.dense import Dense
from packager.topi.selection import CUDA_TEMPLATES

# What NVIDIA's programming guide lets a block have, in KiB.
OPT_IN = {61: 48, 62: 48, 70: 96, 72: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227}
OPT_IN |= {100: 227, 103: 227, 110: 227, 120: 99, 121: 99}


def test_a_targets_shared_memory_is_the_most_that_all_later_gpus_have():
    for capability, board in ARCHITECTURES.items():
        least = min(kib for later, kib in OPT_IN.items() if later >= capability)
        assert board.gpu.most_shared_bytes == least * 1024


@dataclass(frozen=True)
class NoKnobs:
    pass


class ThroughSharedMemory(Dense):
    """Multiplies a row by the identity, by way of the last words of shared memory."""

    def space(self):
        yield NoKnobs()

    def cycles(self, schedule):
        return 1.0

    def write_launches(self, k, schedule):
        _, thread = k.launch(1, WARP)
        words = self.gpu.most_shared_bytes // 4
        held, x, y = k.shared((words,)), self.view(0), self.workload.output_views[0]
        k.store(held.buffer, words - 1 - thread, k.load(x.buffer, WARP - 1 - thread))
        k.barrier()
        k.store(y.buffer, thread, k.load(held.buffer, words - WARP + thread))


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    net, folder = Net(), tmp_path_factory.mktemp("roomy")
    y = net.op("MatMul", net.input("x", net.randn(1, WARP)), net.const(np.eye(WARP)), out="y")
    with mock.patch.dict(CUDA_TEMPLATES, dense_cuda=ThroughSharedMemory):
        packager.build(net.model(y), folder, target="a100", dump_ir=folder / "ir")
    return folder, net.feeds


def test_a_graph_and_a_lone_launch_get_dynamic_shared_memory(driver, roomy):
    folder, feeds = roomy
    driver.require(80)
    (ptx,) = (path.read_text() for path in (folder / "ir").glob("*.ptx"))
    assert ".extern .shared" in ptx
    assert [usage.shared for usage in gpu.ptxas(ptx, "sm_80").values()] == [0]
    with packager.load(folder) as model:
        assert_close(model.run(feeds)["y"], feeds["x"])
        profile(model, feeds)


def test_a_gpu_with_too_little_shared_memory(stand_in, roomy):
    stand_in.fail("cuFuncSetAttribute", code=1)
    with pytest.raises(packager.DeploymentError, match="needs 101376 bytes of shared memory"):
        packager.load(roomy[0])


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    net, folder = Net(), tmp_path_factory.mktemp("chain")
    x = net.input("x", net.randn(9, 16))
    for name in ("first", "second", "y"):
        x = net.op("Tanh", net.op("MatMul", x, net.weight(16, 16)), out=name)
    model = net.model(x)
    packager.build(model, folder, target="h100", dump_ir=folder / "ir")
    return folder, net.feeds, reference(model, net.feeds)["y"]


@pytest.mark.parametrize(
    ("version", "wish", "edges"), [(12030, "", 2), (12020, "", 0), (12090, "0", 0)]
)
def test_launches_overlap_where_the_driver_can(stand_in, monkeypatch, chain, version, wish, edges):
    folder, feeds, expected = chain
    stand_in.configure(version=version)
    monkeypatch.setenv("PACKAGER_CUDA_PDL", wish)
    with packager.load(folder) as model:
        assert_close(model.run(feeds)["y"], expected)
    assert stand_in.calls("cuGraphAddDependencies_v2") == edges
    assert stand_in.calls("cuGraphLaunch") == 1


def test_ptxas_takes_kernels_that_overlap(chain):
    for path in (chain[0] / "ir").glob("*.ptx"):
        assert "griddepcontrol.wait" in path.read_text()
        assert gpu.ptxas(path.read_text(), "sm_90")


WAIT, STORE = "griddepcontrol.wait;", "st.global.u32 [%rd], %r;"
LOAD, CACHED_LOAD = "ld.global.u32 %r, [%rd];", "ld.global.nc.u32 %r, [%rd];"


class KernelNode(ctypes.Structure):
    _fields_ = (
        ("function", ctypes.c_uint64),
        ("sizes", ctypes.c_uint * 7),
        ("parameters", ctypes.c_void_p),
        ("extra", ctypes.c_void_p),
    )


def run_after_a_store(driver, body):
    """In a graph of two kernels with a programmatic edge."""
    word = ctypes.c_uint64(driver.empty(1).pointer)
    parameters = ctypes.pointer(word)
    graph, nodes = driver.make("cuGraphCreate", 0, undo="cuGraphDestroy"), []
    for each in (STORE, body):
        ptx = ".version 7.8\n.target sm_90\n.address_size 64\n.entry k(.param .u64 p) {"
        ptx += f".reg .b32 %r; .reg .b64 %rd; ld.param.u64 %rd, [p]; mov.u32 %r, 1; {each} ret; }}"
        node = KernelNode(driver.kernel(ptx, "k"), (1,) * 6, ctypes.addressof(parameters))
        nodes.append(driver.make("cuGraphAddKernelNode", graph, None, 0, ctypes.byref(node)))
    ends = (ctypes.byref(ctypes.c_uint64(node)) for node in nodes)
    driver.call("cuGraphAddDependencies_v2", graph, *ends, bytes([1, 0, 1, 0, 0, 0, 0, 0]), 1)
    replay = driver.make("cuGraphInstantiate_v2", graph, None, None, 0, undo="cuGraphExecDestroy")
    driver.call("cuGraphLaunch", replay, None)
    driver.call("cuCtxSynchronize")


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (LOAD + WAIT, "before griddepcontrol.wait"),
        (STORE + WAIT, "before griddepcontrol.wait"),
        (WAIT + CACHED_LOAD, "ld.global.nc of what an overlapping launch wrote"),
        ("", "has no griddepcontrol.wait"),
    ],
)
def test_the_stand_in_refuses_what_an_overlap_would_break(driver, stand_in, body, complaint):
    run_after_a_store(driver, WAIT + LOAD + STORE)
    with pytest.raises(gpu.DriverError, match=complaint):
        run_after_a_store(driver, body)
    stand_in.reset()
