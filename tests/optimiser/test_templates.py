"""Every kernel template, forced, with random schedules and shapes, against float64."""

import float64
import numpy as np
import pytest
from support import LEVELS, RUNNABLE_TARGETS, Net, assert_close, run, slow_unless
from template_cases import Cases, check_random_cases

from packager.topi.selection import TEMPLATES

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))]


@pytest.mark.parametrize(
    ("algorithm", "target"),
    [
        slow_unless(target in RUNNABLE_TARGETS[-1 if number % 3 else -2 :], algorithm, target)
        for number, algorithm in enumerate(TEMPLATES)
        for target in RUNNABLE_TARGETS
    ],
)
@pytest.mark.parametrize("seed", SEEDS)
def test_any_schedule_computes_any_shape(seed, algorithm, target):
    check_random_cases(seed, algorithm, target)


@pytest.mark.parametrize("size", [2, 3, 6])
def test_max_pooling_keeps_a_nan_from_any_tap(size):
    net = Net()
    x = net.randn(1, size * size + 1, 2 * size, 2 * size)
    for tap in range(size * size):
        x[0, tap, size // 2 + tap // size, size // 2 + tap % size] = np.nan
    x[0, -1] = -np.inf
    attrs = {"kernel_shape": [size] * 2, "strides": [1, 1], "dilations": [1, 1], "pads": [1] * 4}
    y = net.op("MaxPool", net.input("x", x), **attrs)
    result = run(net.model(y), net.feeds)

    assert "pooling" in [node["algorithm"] for node in result.graph["nodes"]]
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=-np.inf)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (2, 3))
    np.testing.assert_array_equal(result.outputs[y], windows.max((4, 5)))


def test_a_large_strided_convolution_of_few_channels_takes_winograd():
    cases, results = Cases("phases"), []
    for kernel, pads in (([7, 7], [3] * 4), ([7, 8], [0, 3, 1, 4]), ([7, 7], [2, 2, 3, 3])):
        attrs = {"strides": [2, 2], "dilations": [1, 1], "pads": pads}
        x = cases.source((len(results) + 1, cases.pick((1, 3, 4)), 44, 38), 1)
        results.append(cases.convolved(x, f"stem {len(results)}", kernel, 33, attrs=attrs))
    result = run(cases.net.model(*(y.name for y in results)), cases.net.feeds)

    algorithms = [node["algorithm"] for node in result.graph["nodes"] if "Conv" in node["ops"]]
    assert [algorithm.partition("_")[0] for algorithm in algorithms] == ["winograd"] * 3
    for y in results:
        assert_close(result.outputs[y.name], y.value)


@pytest.mark.parametrize("level", LEVELS)
def test_an_unpadded_convolution_keeps_its_size_under_winograd(level):
    """TVM's Winograd rewrite assumed a padding of 1, and made this output 73×73 at level 3."""
    net = Net()
    x, w = net.randn(1, 80, 73, 73), net.randn(192, 80, 3, 3)
    attrs = {"strides": [1, 1], "dilations": [1, 1], "pads": [0] * 4}
    y = net.op("Conv", net.input("x", x), net.const(w), **attrs)
    result = run(net.model(y), net.feeds, opt_level=level)

    assert result.graph["outputs"][0]["shape"] == [1, 192, 71, 71]
    assert_close(result.outputs[y], float64.conv(x, w, **attrs))
    (algorithm,) = (node["algorithm"] for node in result.graph["nodes"] if "Conv" in node["ops"])
    assert algorithm.startswith(("generic", "direct", "direct", "winograd")[level])
