"""Winograd's algorithm gives what direct convolution does, whatever the weights and the input."""

import numpy as np
import pytest
from hostile_images import (
    assert_right_for_its_window,
    check_guard,
    check_that_only_spoiled_tiles_are_guarded,
)
from support import RUNNABLE_TARGETS, Net, check, run, slow_unless

LINES = [([1, 7], 1), ([7, 1], 1), ([3], 1), ([5, 1], 1), ([2, 3], 1)]
LAYERS = {
    "winograd_f2": [([3, 3], 1), ([3, 3], 2), ([5, 5], 1), ([4, 4], 1), ([7, 7], 2), *LINES],
    "winograd_f3": [([3, 3], 1), ([4, 4], 1), ([7, 7], 2), ([7, 8], 2), *LINES],
    "winograd_f4": [([3, 3], 1), ([2, 2], 1), *LINES],
}
SAME = {"strides": [1, 1], "dilations": [1, 1], "pads": [1] * 4}


@pytest.mark.parametrize("algorithm", [slow_unless(name == "winograd_f4", name) for name in LAYERS])
@pytest.mark.parametrize(
    ("target", "seed"),
    [
        slow_unless((target, seed) == (RUNNABLE_TARGETS[-1], 0), target, seed)
        for target in (*RUNNABLE_TARGETS, "aarch64", "armv7")
        for seed in range(3)
    ],
)
def test_each_output_is_right_for_its_own_window(algorithm, target, seed):
    check_guard(algorithm, LAYERS[algorithm], seed, target=target)


@pytest.mark.parametrize("algorithm", LAYERS)
def test_only_spoiled_tiles_are_guarded(algorithm):
    check_that_only_spoiled_tiles_are_guarded(algorithm)


def convolved(x, w):
    net = Net()
    y = net.op("Conv", net.input("x", x), net.const(w), **SAME)
    result = run(net.model(y), net.feeds)
    (algorithm,) = result.algorithms_with("Conv")
    return result.outputs[y], algorithm


@pytest.mark.parametrize("magnitude", [1e-34, 1e-22, 1e21, 1e37])
def test_any_magnitude_keeps_its_zeros_and_stays_finite(magnitude):
    net = Net()
    x, w = net.randn(1, 32, 28, 28, scale=magnitude), net.randn(32, 32, 3, 3, scale=0.06)
    x[..., 5:14, 6:17] = 0
    y, algorithm = convolved(x, w)
    assert algorithm.startswith("winograd")
    assert_right_for_its_window(y, x, w, SAME, 5e-4)


def test_a_marker_does_not_pass_through_a_zero_weight():
    net = Net()
    x, w = net.randn(1, 32, 28, 28), net.randn(32, 32, 3, 3)
    w[:, :, 1, 1:] = w[:, :, 2, 1] = 0
    x[0, 3, 13, 14], x[0, 9, 3, 4] = 1e12, np.nan
    y, algorithm = convolved(x, w)
    assert algorithm.startswith("winograd")
    assert_right_for_its_window(y, x, w, SAME, 5e-4)


def test_an_infinity_keeps_its_sign_through_a_faint_weight():
    net = Net()
    x, w = net.randn(1, 32, 28, 28), net.randn(32, 32, 3, 3)
    w[:, 3, 1, 1] *= 1e-9
    x[0, 3, 13, 14] = np.inf
    y, algorithm = convolved(x, w)
    assert algorithm.startswith("winograd")
    assert_right_for_its_window(y, x, w, SAME, 5e-4)


DESIGNED = {
    "positive": np.abs,
    "negative": lambda w: -np.abs(w),
    "whole": lambda w: np.rint(4 * w),
    "eighths": lambda w: np.rint(4 * w) / 8,
    "constant along the taps": lambda w: w[:, :1, :1],
    "of few channels": lambda w: w * (np.arange(32) < 4)[:, None, None],
    "blind to one channel": lambda w: w * (np.arange(32) != 4)[:, None, None],
    "pruned": lambda w: w * (np.abs(w) > 0.1),
    "huge": lambda w: w * 1e30,
    "not finite": lambda w: np.where(w > 2, np.inf, w),
}


@pytest.mark.parametrize("kind", DESIGNED)
def test_one_designed_filter_keeps_a_layer_direct(kind):
    net = Net()
    x, w = net.randn(1, 32, 28, 28), net.randn(32, 32, 3, 3)
    w[11] = DESIGNED[kind](w[11])
    assert convolved(x, w)[1] == "direct"


def test_the_zeros_of_a_quantised_layer_do_not():
    net = Net()
    x = net.input("x", net.rng.integers(0, 256, (1, 32, 28, 28), np.uint8))
    w = net.const(np.rint(net.randn(32, 32, 3, 3, scale=20)), np.int8)
    x, w = (net.op("DequantizeLinear", codes, net.const(0.013)) for codes in (x, w))
    model = net.model(net.op("Conv", x, w, **SAME))
    result = check(model, net.feeds, disable_pass=["lower_quantization"])
    assert [name.partition("_")[0] for name in result.algorithms_with("Conv")] == ["winograd"]


def test_dead_filters_and_channels_do_not():
    net = Net()
    x, w = net.randn(1, 32, 28, 28), net.randn(32, 32, 3, 3)
    w[3], w[4], w[:, 10:], w[7, 2, 1, 1] = 0, 5e-9, 0, 0
    assert convolved(x, w)[1].startswith("winograd")
