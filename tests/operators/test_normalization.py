"""Softmax and the normalisations, against float64 numpy and onnxruntime."""

import numpy as np
import pytest
from functions import within_ulps
from numerics import FLOATS, Cases, close_in, within
from support import Net, check, run

from packager import PackagerError

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def standardized(x, axes, epsilon=2.0**-17):
    x = x.astype(np.float64)
    x = x - x.mean(axes, keepdims=True)
    x = x - x.mean(axes, keepdims=True)  # what the rounding of a large mean left
    return x / np.sqrt((x * x).mean(axes, keepdims=True) + epsilon)


def log_softmax(x, axis):
    x = x.astype(np.float64)
    x = x - x.max(axis, keepdims=True)
    return x - np.log(np.exp(x).sum(axis, keepdims=True))


def test_a_normalised_table_of_constants_is_folded():
    net = Net()
    table = net.op("LayerNormalization", net.weight(100, 768), net.weight(768))
    model = net.model(net.op("Add", net.input("x", net.randn(100, 768)), table))
    assert check(model, net.feeds).kernels == [["Add"]]


@pytest.mark.parametrize(
    ("dtype", "mean", "folded"),
    [*((dtype, 1, False) for dtype in FLOATS), (np.float32, 1e5, False), (np.float32, 1e5, True)],
)
def test_normalisations_whatever_the_mean(dtype, mean, folded):
    cases = Cases(folded)
    x = (cases.net.randn(2, 6, 3, 37) + mean).astype(dtype)
    common = {"epsilon": 2.0**-17, "compare": close_in(dtype)}

    def parameters(*shape):
        return [cases.net.randn(*shape).astype(dtype) for _ in range(2)]

    def affine(unit, scale, bias, shape=None):
        scale, bias = (p.astype(np.float64).reshape(shape or p.shape) for p in (scale, bias))
        return unit * scale + bias

    scale, bias = parameters(37)
    cases.add(
        "LayerNormalization",
        x,
        scale,
        bias,
        expected=affine(standardized(x, 3), scale, bias),
        **common,
    )
    scale, _ = parameters(3, 1)
    expected = affine(standardized(x, (1, 2, 3)), scale, 0 * scale)
    cases.add("LayerNormalization", x, scale, axis=1, expected=expected, **common)
    wide = x.astype(np.float64)
    unit = wide / np.sqrt((wide * wide).mean((2, 3), keepdims=True) + common["epsilon"])
    cases.add(
        "RMSNormalization", x, scale, axis=-2, expected=affine(unit, scale, 0 * scale), **common
    )
    scale, bias = parameters(6)
    expected = affine(standardized(x, (2, 3)), scale, bias, (6, 1, 1))
    cases.add("InstanceNormalization", x, scale, bias, expected=expected, **common)
    expected = standardized(x, (0, 2, 3), 0)
    cases.add("MeanVarianceNormalization", x, expected=expected, **{**common, "epsilon": 0.0})
    if np.dtype(dtype).itemsize == 2:  # rounded before the scale as well as after
        common["compare"] = within(4 * float(np.spacing(dtype(1))), dtype)
    unit = standardized(x.reshape(2, 3, -1), 2).reshape(x.shape)
    expected = affine(unit, scale, bias, (6, 1, 1))
    cases.add("GroupNormalization", x, scale, bias, num_groups=3, expected=expected, **common)
    cases.check(opset=29)


@pytest.mark.parametrize("opt_level", [0, 3])
def test_normalisations_agree_with_onnxruntime(opt_level):
    cases = Cases()
    x, close = cases.net.randn(2, 7, 3, 19, scale=3), within(1e-5)
    scale, bias = cases.net.randn(3, 19), cases.net.randn(3, 19)
    cases.add("LayerNormalization", x, scale, bias, axis=2, expected=[None] * 3, compare=close)
    cases.add("LayerNormalization", x[:0], scale, axis=2, expected=[None] * 3, compare=close)
    cases.add("MeanVarianceNormalization", x, axes=[2, 3], compare=close)
    cases.add("LRN", x, size=3, compare=close)
    cases.add("LRN", x, size=5, alpha=0.3, beta=0.6, bias=2.0, compare=close)
    with_zeros = x * (np.arange(19) > 0)
    for p in (1, 2):
        cases.add("LpNormalization", with_zeros, axis=1, p=p, compare=close)
    cases.check(opset=17, opt_level=opt_level)


def test_an_even_lrn_window_reaches_further_forwards():
    cases = Cases()
    x = cases.net.randn(1, 6, 5)
    squares = np.pad(x.astype(np.float64) ** 2, [(0, 0), (1, 2), (0, 0)])
    expected = x / (1 + sum(squares[:, tap : tap + 6] for tap in range(4)) / 4) ** 0.75
    cases.add("LRN", x, size=4, alpha=1.0, expected=expected, compare=close_in(np.float32))
    cases.check()


@pytest.mark.parametrize("opset", [9, 13])
def test_softmax_family_follows_its_opset(opset):
    cases = Cases()
    x = cases.net.randn(2, 5, 3, 6, scale=2).round()  # with ties
    for op in ("Softmax", "LogSoftmax", "Hardmax"):
        for attrs in ({}, {"axis": 0}, {"axis": 2}):
            cases.add(op, x, compare=within(1e-6), **attrs)
    cases.check(opset=opset)


@pytest.mark.parametrize("dtype", FLOATS)
def test_softmax_of_large_masked_and_long_rows(dtype):
    cases = Cases()
    masked = cases.net.randn(5, 23, scale=3) + np.array([[0], [200], [-200], [0], [0]])
    masked[:3, 9:], masked[3], masked[4, 22] = -np.inf, -np.inf, np.nan
    long = cases.net.randn(50_000, 3, scale=0.1)
    for x, axis in ((masked.astype(dtype), 1), (long.astype(dtype), 0)):
        expected = log_softmax(x, axis)
        compare = close_in(dtype) if axis or dtype is not np.float64 else within(1e-13)
        cases.add("LogSoftmax", x, axis=axis, expected=expected, compare=compare)
        if dtype is np.float16:  # a long row's weights are subnormal
            compare = within_ulps(dtype, 1)
        cases.add("Softmax", x, axis=axis, expected=np.exp(expected), compare=compare)
    cases.check()


@pytest.mark.parametrize(
    ("op", "shapes", "attrs", "message"),
    [
        ("LayerNormalization", [(3, 4), (2, 3, 4)], {}, "larger than the input"),
        ("LayerNormalization", [(3, 4), (4,)], {"axis": 2}, "axis 2 is out of range"),
        ("InstanceNormalization", [(1, 3, 4), (4,), (4,)], {}, "for each channel"),
        ("LRN", [(1, 3, 4)], {"size": 0}, "size must be positive"),
    ],
)
def test_misfits_are_refused(op, shapes, attrs, message):
    cases = Cases()
    cases.add(op, *(cases.net.randn(*shape) for shape in shapes), **attrs)
    with pytest.raises(PackagerError, match=message):
        cases.check()


def test_log_softmax_keeps_the_doubt_of_a_near_certainty():
    cases = Cases()
    x = np.array([[30, 0, 1], [5, 5, -60]], np.float32)
    doubt = np.log1p(np.exp([-30, -29]).sum())
    expected = np.array([[-doubt, -30, -29], np.array([0, 0, -65]) - np.log(2)])
    compare = lambda actual, expected: np.testing.assert_allclose(actual, expected, rtol=1e-6)
    cases.add("LogSoftmax", x, expected=expected, compare=compare)
    cases.check()


def test_softmax_keeps_subnormal_results(device):
    net = Net()
    x = net.input("x", np.float32([0, -88, -95, -1e9, -np.inf]))
    model = net.model(net.op("Log", net.op("Softmax", x), out="y"))
    y = run(model, net.feeds, **device).outputs["y"]
    np.testing.assert_allclose(y, [0, -88, -95, -np.inf, -np.inf], rtol=1e-5)


def test_the_sum_in_a_float16_softmax_does_not_overflow():
    cases = Cases()
    cases.add(
        "Softmax", np.zeros(1 << 17, np.float16), expected=np.full(1 << 17, 2**-17, np.float16)
    )
    cases.check()


@pytest.mark.parametrize(
    ("opset", "outputs", "attrs"),
    [(9, 5, {"momentum": 0.7}), (15, 3, {"training_mode": 1, "epsilon": 0.1})],
)
def test_batch_normalization_on_the_batch_s_own_statistics(opset, outputs, attrs, device):
    net, names = Net(), []
    for shape in ((2, 8, 6, 7), (19, 8)):
        x = net.input(f"x{len(shape)}", net.randn(*shape, scale=2) + 3)
        x = net.conv(x, 8, 8, [1, 1]) if len(shape) == 4 else x  # which must not absorb it
        names += net.batchnorm(x, 8, out=[f"{x}.{n}" for n in range(outputs)], **attrs)
    check(net.model(*names, opset=opset), net.feeds, **device)


@pytest.mark.parametrize("folded", [False, True])
def test_batch_statistics_for_each_activation_under_a_large_mean(folded):
    cases = Cases(folded)
    x = cases.net.randn(9, 2, 3) + np.float32(1e5)
    scale, bias, mean, variance = cases.net.randn(4, 2, 3)
    wide = x.astype(np.float64)
    factor = (wide.var(0) + 1e-5) ** -0.5
    expected = [
        (wide - wide.mean(0)) * factor * scale + bias,
        mean * 0.9 + wide.mean(0) * 0.1,
        variance * 0.9 + wide.var(0) * 0.1,
        wide.mean(0),
        factor,
    ]
    operands = (x, scale, bias, mean, variance)
    compare = close_in(np.float32)
    cases.add("BatchNormalization", *operands, spatial=0, expected=expected, compare=compare)
    cases.check(opset=7)


def test_a_norm_fits_where_its_squares_do_not(device):
    cases = Cases()
    for size in (1e-30, 1e30):
        x = cases.net.randn(3, 37, scale=size)
        norm = np.linalg.norm(x.astype(np.float64), axis=1, keepdims=True)
        cases.add("ReduceL2", x, cases.net.ints(1), expected=norm, compare=close_in(np.float32))
        cases.add("LpNormalization", x, expected=x / norm, compare=close_in(np.float32))
    cases.check(**device)
