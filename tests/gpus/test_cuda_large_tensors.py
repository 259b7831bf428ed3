"""Kernels for tensors whose offsets outgrow 32 bits, checked without the memory for them."""

import numpy as np
import pytest
from support import Net, assert_close, reference
from test_cuda_kernels_assembly import calls_of, target_of

import packager
from packager.backends import CUDA
from packager.kernel.llvm.compiler import Compiler
from packager.plan.program import packed_arguments
from packager.topi.selection import default_choice

ITEM = (4, 16, 16)  # one of a batch, channels-last
KEPT = 64  # items at the end of the batch, which do get memory


def convolution(net, x, **attrs):
    planes = net.op("Transpose", x, perm=[0, 3, 1, 2])
    y = net.conv(planes, 16, 16, [3, 3], pads=[2] * 4, dilations=[2, 2], **attrs)
    return net.op("Transpose", y, perm=[0, 2, 3, 1])


# By a name that starts with the algorithm's.
KERNELS = {
    "generic-elements": lambda net, x: net.op("Add", x, net.weight(*ITEM)),
    "generic-transposed": lambda net, x: net.op("Transpose", x, perm=[0, 1, 3, 2]),
    "reduction_cuda": lambda net, x: net.op("Softmax", x),
    "dense_cuda": lambda net, x: net.op("MatMul", x, net.weight(16, 16)),
    "implicit_gemm": convolution,
    "depthwise_cuda": lambda net, x: convolution(net, x, group=16),
}


def model_of(name, x):
    net = Net()
    return net.model(KERNELS[name](net, net.input("x", x)))


@pytest.mark.parametrize("bits", [pytest.param(30, marks=pytest.mark.slow), 32])
@pytest.mark.parametrize("name", KERNELS)
def test_the_last_block_finds_the_end_of_a_large_tensor(driver, name, bits):
    """From 2**30 elements on, offsets in bytes are too large for 32 bits."""
    tail, target = Net(1).randn(KEPT, *ITEM), target_of(61)
    batch = 2**bits // tail[0].size + KEPT
    model = model_of(name, np.broadcast_to(tail[0], (batch, *ITEM)))
    call = calls_of(model, target)[0]
    choice = default_choice(call.workload, target)
    assert name.startswith(choice.algorithm)
    code = CUDA.code(choice, target, "kernel")
    (launch,) = code.launches
    with Compiler(target) as compiler:
        ptx = compiler.submit(code.text).result().assembly

    def whole(end):
        """Where the tensor would start."""
        return np.uint64(end.pointer - (batch - KEPT) * tail[0].nbytes)

    def argument(number, value):
        if value.data is None:
            return whole(driver.upload(tail))
        data = value.data.transpose(value.layout)
        is_packed = number in packed_arguments(call.node, choice)
        return driver.upload(choice.template.pack(data) if is_packed else data)

    inputs = [argument(n, place.allocation.value) for n, place in enumerate(call.placements[:-1])]
    output = driver.upload(np.full_like(tail, np.nan))
    last_block = driver.kernel(ptx.replace("%ctaid.x", str(launch.blocks - 1)), launch.entry)
    unused = np.uint64(0)
    driver.launch(last_block, 1, launch.threads, *inputs, whole(output), unused, unused)

    actual, (expected,) = output.get(), reference(model_of(name, tail), {"x": tail}).values()
    is_written = ~np.isnan(actual)
    assert is_written.flat[-1]
    assert_close(actual[is_written], expected[is_written])


def test_more_blocks_than_a_grid_has_are_refused(tmp_path):
    net = Net()
    a, b = (net.input(name, np.broadcast_to(np.float32(0), (2**31, 1, 1))) for name in "ab")
    with pytest.raises(packager.PackagerError, match=r"2,147,483,648 blocks.*\n.*smaller inputs"):
        packager.build(net.model(net.op("MatMul", a, b)), tmp_path / "out", target="cuda")
    assert not (tmp_path / "out").exists()
