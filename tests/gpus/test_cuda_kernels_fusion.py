"""What saves a GPU launches: merged projections, fused norms, and no layout copies."""

import random

import pytest
from narrow_cases import n_bit_matmul
from support import Net, check, slow_unless
from template_cases import forcing
from test_cuda_kernels import HALF_TOLERANCE, target_for

TOLERANCES = {"fp32": 1e-4, "fp16": HALF_TOLERANCE}
BUILDS = [("fp32", 61), ("fp16", 80)]


@pytest.mark.parametrize("bits", [32, slow_unless(False, 4)])
def test_projections_of_one_input_are_one_kernel(driver, bits):
    net = Net()
    x = net.input("x", net.randn(9, 64))

    def heads(columns, *, has_bias):
        if bits == 4:
            y, _ = n_bit_matmul(net, x, 64, columns, lambda choices: choices[1])
        else:
            y = net.op("MatMul", x, net.weight(64, columns))
        y = net.op("Add", y, net.const(net.randn(columns, scale=0.01))) if has_bias else y
        return net.op("Reshape", y, net.ints(9, -1, 16))

    q, k, v = heads(48, has_bias=True), heads(16, has_bias=False), heads(16, has_bias=True)
    result = check(net.model(net.op("Sum", q, k, v)), net.feeds, target="cuda")
    assert result.algorithms == ["dense_cuda", "generic"]


@pytest.mark.parametrize(
    ("norm", "algorithm", "precision", "architecture"),
    [
        slow_unless(
            (norm[0], algorithm[0], build[0]) == ("R", "m", "fp32"), norm, algorithm, *build
        )
        for norm in ("RMSNormalization", "LayerNormalization")
        for algorithm in ("matvec_cuda", "dense_cuda")
        for build in BUILDS
    ],
)
def test_a_norm_fuses_into_the_matmuls_of_a_token(driver, norm, algorithm, precision, architecture):
    net = Net()
    x = net.input("x", net.randn(1, 2, 72, scale=1e3) + 50)
    y = net.op(norm, x, net.const(net.randn(72)))
    gate, up = (net.op("MatMul", y, net.weight(72, 40)) for _ in range(2))
    model = net.model(
        net.op("Mul", net.op("Sigmoid", net.op("Div", gate, net.const(8))), up), opset=23
    )
    options = {"precision": precision, **target_for(driver, architecture)}
    with forcing(algorithm, random.Random(norm)):
        result = check(model, net.feeds, TOLERANCES[precision], **options)
    assert result.algorithms == [algorithm] * 2
    assert all(norm in ops for ops in result.kernels)


@pytest.mark.slow
def test_a_norm_that_a_residual_needs_stays_a_kernel(driver):
    net = Net()
    y = net.op("LayerNormalization", net.input("x", net.randn(1, 32)), net.const(net.randn(32)))
    model = net.model(net.op("Add", net.op("MatMul", y, net.weight(32, 32)), y))
    assert check(model, net.feeds, target="cuda").algorithms == ["reduction_cuda", "matvec_cuda"]


@pytest.mark.parametrize(
    ("precision", "architecture"), [slow_unless(n == 0, *each) for n, each in enumerate(BUILDS)]
)
def test_the_first_and_last_convolutions_need_no_layout_copy(driver, precision, architecture):
    net = Net()
    x = net.input("x", net.randn(2, 12, 9, 11))
    y = net.op("Relu", net.conv(x, 12, 16, [3, 3], strides=[2, 1], pads=[1] * 4))
    model = net.model(net.op("Sigmoid", net.conv(y, 16, 20, [1, 1])))
    options = {"precision": precision, **target_for(driver, architecture)}
    result = check(model, net.feeds, TOLERANCES[precision], **options)
    assert result.algorithms == ["implicit_gemm"] * 2
