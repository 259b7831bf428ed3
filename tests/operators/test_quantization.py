"""Quantised operators give onnxruntime's very integers."""

import numpy as np
import pytest
from numerics import Cases, number_of, random_bits, within
from support import Net, check

from packager import PackagerError


def integers(cases, dtype, *shape):
    return random_bits(cases.rng, dtype, int(np.prod(shape))).reshape(shape)


def scales(cases, *shape, around=0.02):
    return np.asarray(cases.rng.uniform(0.5, 2, shape) * around, np.float32)


@pytest.mark.parametrize("folded", [False, True])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint16])
def test_quantize_and_dequantize_at_each_granularity(dtype, folded):
    cases = Cases(folded)
    x, q = cases.net.randn(3, 10, 21, scale=3), integers(cases, dtype, 3, 10, 21)
    for shape, attrs in [
        ((), {}),
        ((10,), {}),
        ((21,), {"axis": -1}),
        ((3, 3, 21), {"block_size": 4}),
        ((3, 10, 3), {"axis": 2, "block_size": 7}),
    ]:
        scale, zero_point = scales(cases, *shape), integers(cases, dtype, *shape)
        cases.add("QuantizeLinear", x, scale, zero_point, **attrs)
        cases.add("DequantizeLinear", q, scale, zero_point, compare=within(0), **attrs)
    cases.add("QuantizeLinear", x, scales(cases), output_dtype=number_of(dtype))
    cases.add("DequantizeLinear", q.astype(np.int32) * 999, scales(cases))
    cases.check(opset=21)


def test_ties_round_to_even_before_the_zero_point_and_extremes_saturate():
    cases = Cases()
    x = np.array([0.5, 1.5, 2.5, -0.5, -1.5, 1e30, np.inf, -1e30, -np.inf, np.nan], np.float32)
    expected = np.array([3, 5, 5, 3, 1, 255, 255, 0, 0, 0], np.uint8)
    cases.add("QuantizeLinear", x, np.float32(1), np.uint8(3), expected=expected)
    cases.check()


def test_dynamic_quantization():
    cases = Cases()
    x = cases.net.randn(7, 53)
    for data in (x, abs(x) + 1, -abs(x) - 1, 0 * x, x[0, 0]):
        cases.add("DynamicQuantizeLinear", data, expected=[None] * 3)
    cases.check(opset=11)


@pytest.mark.parametrize(("left", "right"), [(np.uint8, np.int8), (np.int8, np.uint8)])
def test_integer_matmuls_are_exact(left, right):
    """Against numpy: on some processors onnxruntime's products saturate at 16 bits."""
    cases = Cases()
    a, b = integers(cases, left, 2, 5, 67), integers(cases, right, 67, 19)
    wide_a, wide_b = a.astype(np.int32), b.astype(np.int32)
    cases.add("MatMulInteger", a, b, expected=wide_a @ wide_b)
    for a_shape, b_shape in [((), ()), ((5,), (19,)), ((2, 5, 1), (1, 19))]:
        a_zero, b_zero = integers(cases, left, *a_shape), integers(cases, right, *b_shape)
        rows = a_zero[:, None] if a_zero.ndim == 1 else a_zero
        cases.add(
            "MatMulInteger", a, b, a_zero, b_zero, expected=(wide_a - rows) @ (wide_b - b_zero)
        )
    vector = integers(cases, left, 67)
    cases.add("MatMulInteger", vector, b, "", b_zero, expected=vector @ (wide_b - b_zero))
    cases.check()


def test_quantised_matmuls_and_convolutions():
    cases = Cases()
    middle = np.array(127, np.uint8)

    def quantised(*shape, channels=()):
        return (
            integers(cases, np.uint8, *shape),
            scales(cases, *channels),
            np.full(channels, middle),
        )

    output = scales(cases, around=0.3), middle
    for channels in ((), (19,)):
        operands = (*quantised(2, 5, 33), *quantised(33, 19, channels=channels))
        cases.add("QLinearMatMul", *operands, *output)
    x, bias = quantised(2, 4, 9, 21), cases.rng.integers(-9999, 9999, 6, np.int32)
    for channels, attrs in [
        ((), {"pads": [1, 0, 2, 1], "strides": [2, 1]}),
        ((6,), {"group": 2, "dilations": [1, 2], "pads": [1] * 4}),
    ]:
        w = quantised(6, 4 // attrs.get("group", 1), 3, 3, channels=channels)
        cases.add("QLinearConv", *x, *w, *output, bias, **attrs)
        cases.add("QLinearConv", *x, *w, *output, **attrs)
        cases.add("ConvInteger", x[0], w[0], middle, np.array(99, np.uint8), **attrs)
    cases.check(opset=13)


@pytest.mark.parametrize("opt_level", [0, 3])
def test_a_convolution_between_quantize_and_dequantize(opt_level):
    net = Net()
    pair = net.const(0.05), net.const(120, np.uint8)
    x = net.op("QuantizeLinear", net.input("x", net.randn(1, 24, 9, 9)), *pair)
    weights = net.const(net.rng.integers(-127, 128, (32, 24, 3, 3)), np.int8)
    w = net.op("DequantizeLinear", weights, net.const(net.rng.uniform(1e-3, 2e-3, 32)), axis=0)
    y = net.op("Conv", net.op("DequantizeLinear", x, *pair), w, pads=[1] * 4)
    result = check(net.model(y), net.feeds, opt_level=opt_level)
    assert (set(result.algorithms) == {"generic"}) == (opt_level == 0)


def test_a_scale_of_the_wrong_shape_is_refused():
    cases = Cases()
    cases.add("QuantizeLinear", cases.net.randn(2, 5), scales(cases, 4))
    with pytest.raises(PackagerError, match=r"float32\[4\], not a scalar or \[5\]"):
        cases.check()
