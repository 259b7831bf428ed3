"""A GPU's products of int8, of weights that are unpacked in registers, and of ranged sizes."""

import random

import numpy as np
import pytest
from narrow_cases import NarrowWeightsNet, QuantisedNet, n_bit_matmul
from support import Net, assert_close, check, run, slow_unless
from template_cases import forcing
from test_cuda_kernels import HALF_TOLERANCE, target_for
from test_cuda_ranges import OpenNet, algorithms_with, check_sizes

import packager

BYTE_INSTRUCTIONS = {61: "dp4a", 75: "mma.sync.aligned.m8n8k16", 80: "mma.sync.aligned.m16n8k32"}


def implicit_gemm(net, pick):
    group, kernel = pick((1, 1, 2)), pick((1, 3, 3))
    channels = pick((3, 16, 40)) if group == 1 else pick((8, 40))
    x = net.input(f"x{len(net.feeds)}", net.randn(pick((1, 2)), channels, 7, pick((5, 9))))
    attrs = {"group": group, "pads": [kernel // 2] * 4, "strides": [pick((1, 2))] * 2}
    return net.op("Relu", net.conv(x, channels, pick((6, 18, 32)), [kernel] * 2, **attrs))


def depthwise_cuda(net, pick):
    channels = pick((5, 8, 24))
    x = net.input(f"x{len(net.feeds)}", net.randn(1, channels, 6, 9))
    return net.conv(x, channels, channels, [3, 3], group=channels, pads=[1] * 4)


def dense_cuda(net, pick, rows=(9, 17, 50)):
    depth, columns = pick((5, 24, 70, 256)), pick((3, 17, 40, 70))
    x = net.input(f"x{len(net.feeds)}", net.randn(pick(rows), depth))
    return net.op("MatMul", x, net.weight(depth, columns))


def matvec_cuda(net, pick):
    return dense_cuda(net, pick, (1, 1, 3, 5))


LAYERS = {each.__name__: each for each in (implicit_gemm, depthwise_cuda, dense_cuda, matvec_cuda)}


def check_layers(net, algorithm, tolerance, folder, **options):
    """With random schedules. Gives the PTX of the template's kernels."""
    rng = random.Random(f"{algorithm} {options}")
    model = net.model(*(LAYERS[algorithm](net, rng.choice) for _ in range(3)), opset=21)
    with forcing(algorithm, rng):
        result = check(model, net.feeds, tolerance, dump_ir=folder, **options)
    products = {"Conv", "MatMul", "BlockMatMul"}
    assert {name for op in products for name in result.algorithms_with(op)} == {algorithm}
    return [path.read_text() for path in folder.glob(f"*{algorithm}.ptx")]


@pytest.mark.parametrize(
    ("algorithm", "architecture"),
    [
        slow_unless((name, number) == ("dense_cuda", 80), name, number)
        for name in LAYERS
        for number in BYTE_INSTRUCTIONS
    ],
)
def test_integer_sums_are_exact(driver, tmp_path, algorithm, architecture):
    net, options = QuantisedNet(architecture), target_for(driver, architecture)
    for ptx in check_layers(net, algorithm, 1e-6, tmp_path, **options):
        if algorithm != "depthwise_cuda":
            assert BYTE_INSTRUCTIONS[61 if algorithm == "matvec_cuda" else architecture] in ptx


@pytest.mark.slow
def test_dynamic_quantisation(driver):
    net = Net()
    x = net.input("x", net.randn(2, 12, 40))
    codes, scale, zero = net.op("DynamicQuantizeLinear", x, out=["codes", "scale", "zero"])
    weights = net.const(net.rng.integers(0, 256, (40, 24)), np.uint8), net.const(100, np.uint8)
    sums = net.op("MatMulInteger", codes, weights[0], zero, weights[1])
    model = net.model(net.op("Mul", net.op("Cast", sums, to=1), scale))
    result = check(model, net.feeds, 1e-6, **target_for(driver, 75))
    assert result.algorithms_with("MatMul") == {"dense_cuda"}


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "architecture"), [("fp32", 61), ("fp16", 75), ("tf32", 90)])
@pytest.mark.parametrize("algorithm", LAYERS)
def test_narrow_weights_are_widened_in_the_kernel(
    driver, tmp_path, algorithm, precision, architecture
):
    net, tolerance = NarrowWeightsNet(architecture), 1e-4 if precision == "fp32" else HALF_TOLERANCE
    options = {"precision": precision, **target_for(driver, architecture)}
    check_layers(net, algorithm, tolerance, tmp_path, **options)
    (graph,) = tmp_path.glob("*lower_quantization*")
    assert "DequantizeLinear" not in graph.read_text()


@pytest.mark.parametrize(
    ("rows", "algorithm", "precision"),
    [
        (1, "matvec_cuda", "fp32"),
        slow_unless(False, 2, "matvec_cuda", "fp16"),
        slow_unless(False, 70, "dense_cuda", "fp16"),
    ],
)
def test_four_bit_weights_stay_four_bits(driver, tmp_path, rows, algorithm, precision):
    net, (depth, columns) = Net(), (256, 96)
    x = net.randn(rows, depth)
    pick = random.Random(rows).choice
    y, weights = n_bit_matmul(net, net.input("x", x), depth, columns, pick, accuracy_level=4)
    net.constants = {  # within the range of half
        name: each * np.float32(64) if each.dtype == np.float32 else each
        for name, each in net.constants.items()
    }
    options = {"precision": precision, "dump_ir": tmp_path, **target_for(driver, 80)}
    result = run(net.model(y), net.feeds, **options)

    assert result.algorithms == [algorithm]
    assert result.graph["params_bytes"] < depth * columns
    (kernel,) = tmp_path.glob("*.ptx")
    assert ("mma.sync" in kernel.read_text()) == (algorithm == "dense_cuda")
    assert_close(
        result.outputs[y], x @ (64 * weights), 1e-5 if precision == "fp32" else HALF_TOLERANCE
    )


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1e-6, 1e9])
def test_scales_beyond_half_keep_their_range(driver, factor):
    net = Net()
    x = net.randn(20, 64)
    y, weights = n_bit_matmul(net, net.input("x", x), 64, 24, random.Random(0).choice)
    (scales,) = (each for each in net.constants.values() if each.dtype == np.float32)
    scales *= factor
    result = run(net.model(y), net.feeds, precision="fp16", **target_for(driver, 80))
    assert result.algorithms == ["dense_cuda"]
    assert_close(result.outputs[y], x @ weights * factor, HALF_TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "architecture"), [("fp32", 61), ("fp16", 75), ("tf32", 80), ("fp32", 90)]
)
def test_a_ranged_k_and_n(driver, tmp_path, precision, architecture):
    net = OpenNet()
    a, b = net.open("a", 2, 5, "k"), net.open("b", 2, "k", "n")
    turned = net.op("Gemm", net.open("c", "k", 20), net.open("d", "n", "k"), transA=1, transB=1)
    model = net.model(net.op("Relu", net.op("MatMul", a, b)), turned)
    dim, runs = (
        {"k": "1..6000@8", "n": "1..150@32"},
        [(8, 32), (1, 1), (70, 150), (6000, 3), (33, 7)],
    )
    options = {"precision": precision, **target_for(driver, architecture)}
    tolerance = 1e-4 if precision == "fp32" else HALF_TOLERANCE
    nodes = check_sizes(net, model, tmp_path, dim, runs, tolerance, **options)
    assert algorithms_with(nodes, "MatMul") == algorithms_with(nodes, "Gemm") == {"dense_cuda"}


def test_tf32_rounds_to_the_nearest_and_keeps_float32s_range(driver):
    net = Net()
    a, b = net.randn(20, 24, scale=1e20), net.randn(24, 16, scale=1e-10)
    y = net.op("MatMul", net.input("a", a), net.const(b))
    result = run(net.model(y), net.feeds, precision="tf32", **target_for(driver, 80))

    def rounded(x):
        fraction, exponent = np.frexp(x.astype(np.float64))
        return np.ldexp(np.trunc(fraction * 2**11 + np.copysign(0.5, x)), exponent - 11)

    assert_close(result.outputs[y], rounded(a) @ rounded(b), 1e-6)


@pytest.mark.parametrize("target", ["cuda", "t4", "x86-64-v3"])
def test_tf32_is_refused_without_its_tensor_cores(tmp_path, target):
    net = Net()
    model = net.model(net.op("Relu", net.input("x", net.randn(2))))
    with pytest.raises(packager.PackagerError, match="has no tf32 precision: only GPUs from sm_80"):
        packager.build(model, tmp_path, target=target, precision="tf32")
