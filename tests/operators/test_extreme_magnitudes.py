"""Operators whose inputs and outputs fit float32, though a sum or a square in between does not."""

import numpy as np
import pytest
from numerics import Cases
from support import Net, run

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# Neighbouring rows differ, so some lanes of a vector need float64 and others do not.
SIZES = np.array([3.3e38, 1, 1e25, 1e-25, 1e37, 0, 1e-37])


def rows_close(axis):
    """To within 1e-5 of each row's largest value. What does not fit float32 is infinite."""

    def compare(actual, expected):
        fits = np.isfinite(expected.astype(np.float32))
        np.testing.assert_array_equal(actual[~fits], expected.astype(np.float32)[~fits])
        allowed = 1e-5 * abs(np.where(fits, expected, 0)).max(axis, keepdims=True) + 3e-45
        assert (abs(actual - expected) <= allowed)[fits].all(), (actual, expected)

    return compare


def standardized(x, axis, epsilon):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + epsilon)


def add_rows(cases, length, axis):
    """Rows along `axis` of a tensor [1, 7, length] or [1, length, 7]."""
    shape = (len(SIZES), length)
    positive, signed = (
        np.float32(np.moveaxis([cases.rng.uniform(low, 1, shape) * SIZES[:, None]], 2, axis).copy())
        for low in (0.5, -1)
    )
    p, s, over = np.float64(positive), np.float64(signed), {"axis": axis, "keepdims": True}
    axes, ones = cases.net.ints(axis), cases.net.const(np.ones(1))

    def add(op, *operands, expected, **attrs):
        cases.add(op, *operands, expected=expected, compare=rows_close(axis), **attrs)

    add("ReduceMean", positive, axes, expected=p.mean(**over))
    add("ReduceLogSum", positive, axes, expected=np.log(p.sum(**over)))
    add("ReduceL2", signed, axes, expected=np.linalg.norm(s, **over))
    for order in (1, 2):
        unit = np.nan_to_num(s / np.linalg.norm(s, order, **over))
        add("LpNormalization", signed, expected=unit, p=order, axis=axis)
    unit = (s - s.mean(**over)) / (s.std(**over) + 1e-9)
    add("MeanVarianceNormalization", signed, expected=unit, axes=[axis])
    if axis == 1:
        return
    add("LayerNormalization", signed, ones, expected=standardized(s, 2, 1e-5))
    add("LayerNormalization", signed, ones, expected=standardized(s, 2, 0), epsilon=0.0)
    add("RMSNormalization", signed, ones, expected=s / np.sqrt((s * s).mean(**over) + 1e-5))
    gain, bias = (cases.net.const(np.full(len(SIZES), number)) for number in (1, 0))
    add("InstanceNormalization", signed, gain, bias, expected=standardized(s, 2, 1e-5))
    add("GlobalAveragePool", positive, expected=p.mean(**over))
    add("GlobalLpPool", signed, expected=np.linalg.norm(s, 3, **over), p=3)
    peak = s.max(**over)
    log_sum = np.log(np.exp(s - peak).sum(**over))
    add("ReduceLogSumExp", signed, axes, expected=log_sum + peak)
    add("LogSoftmax", signed, expected=s - peak - log_sum)


def add_windows_and_orders(cases):
    x = np.float32(cases.rng.uniform(0.5, 1, (1, len(SIZES), 3, 6)) * SIZES[:, None, None])
    v, compare = np.float64(x), rows_close((2, 3))
    windows = np.lib.stride_tricks.sliding_window_view(v, (3, 3), (2, 3))
    window = {"kernel_shape": [3, 3], "compare": compare}
    cases.add("AveragePool", x, expected=windows.mean((4, 5)), **window)
    cases.add("LpPool", x, expected=np.sqrt((windows**2).sum((4, 5))), **window)
    cases.add("LRN", x, expected=v / (1 + 1e-4 * v * v) ** 0.75, size=1, compare=compare)
    cases.add("Mean", x, x, x, expected=v, compare=compare)
    for op, values, expected in [
        ("ReduceSum", [3e38, 3e38, -3e38], 3e38),
        ("ReduceProd", [1e30, 1e30, 1e-35], 1e25),
        ("ReduceProd", [1e-30, 1e-30, 1e35], 1e-25),
    ]:
        cases.add(op, np.float32(values), expected=np.array([expected]), compare=rows_close(0))


def all_cases(folded=False):
    cases = Cases(folded)
    add_rows(cases, 37, axis=2)
    add_rows(cases, 20, axis=1)
    add_windows_and_orders(cases)
    return cases


def test_kernels(device):
    result = all_cases().check(**device)
    has_template = device["target"] == "host" and device["opt_level"]
    assert result.algorithms_with("AveragePool") == {"pooling" if has_template else "generic"}


def test_folded():
    all_cases(folded=True).check()


@pytest.mark.slow
@pytest.mark.parametrize("target", ["host", "cuda"])
def test_long_rows(driver, target):
    cases = Cases()
    add_rows(cases, 2100, axis=2)
    cases.check(target=target)


def test_the_mean_that_a_depthwise_convolution_computes():
    net = Net()
    x = np.float32(net.rng.uniform(1e38, 3e38, (1, 16, 12, 12)))
    centre = np.pad(np.ones((16, 1, 1, 1)), [(0, 0), (0, 0), (1, 1), (1, 1)])
    copy = net.op("Conv", net.input("x", x), net.const(centre), group=16, pads=[1] * 4)
    y = net.op("GlobalAveragePool", copy)
    result = run(net.model(y, net.op("Neg", copy)), net.feeds)
    assert result.algorithms_with("Conv") == {"chain"}
    np.testing.assert_allclose(result.outputs[y], x.mean((2, 3), np.float64, keepdims=True), 1e-6)
