"""Inputs that Winograd's algorithm would spoil, and a check of each output by its own window."""

import random

import float64
import numpy as np
from support import Net, run
from template_cases import forcing

from benchmarks.winograd_guard import marking_guarded_tiles

MARKERS = (np.nan, np.inf, -np.inf, -9999, 1e9, -3e38)


def hostile_batch(net, channels, extents, markers, faint, scales):
    """An ordinary image, then one for each way to spoil a tile. Each channel times its scale."""
    rng, images = net.rng, []

    def image():
        images.append(net.randn(channels, *extents))
        return images[-1]

    def places():
        """The two corners, and some others."""
        inner = [tuple(rng.integers(extents)) for _ in range(3)]
        return [(0,) * len(extents), tuple(np.subtract(extents, 1)), *inner]

    image()
    for value in markers:
        x = image()
        for place in places():
            x[rng.integers(channels), *place] = value
    for factor in (0, faint):
        factors = np.ones(extents, np.float32)
        for place in places():
            factors[*(slice(max(i - 4, 0), i + 5) for i in place)] = factor
        image()[:] *= factors
    image()[:] = 0
    return np.stack(images) * np.float32(scales).reshape(-1, *[1] * len(extents))


def assert_right_for_its_window(actual, x, w, attrs, tolerance):
    """An output's error is judged by the root of the sum of its own terms' squares."""
    with np.errstate(invalid="ignore"):
        expected = float64.conv(x, w, **attrs)
        scale = np.sqrt(float64.conv(np.square(x, dtype="d"), np.square(w, dtype="d"), **attrs))
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
    errors = np.abs(actual[is_finite] - expected[is_finite])
    # A lone faint weight is known only as well as the others of its kernel are.
    typical = np.sqrt(
        np.mean(np.square(scale, where=is_finite, out=np.zeros_like(scale)), 1, keepdims=True)
    )
    allowed = tolerance * np.maximum(scale, typical)[is_finite]
    assert (errors <= allowed).all(), np.max(errors / np.maximum(allowed, 1e-300)) * tolerance


def check_guard(algorithm, layers, seed, markers=MARKERS, faint=1e-4, tolerance=5e-4, **options):
    """`layers` are kernel shapes, each with a stride."""
    net, rng, cases = Net(seed), random.Random(seed), []
    for kernel, stride in layers:
        is_stem = stride == 2 and kernel[0] > 3
        channels = 3 if is_stem else rng.choice((5, 16, 19, 40))
        extents = [rng.choice((40, 44) if is_stem else (17, 22, 23)) for _ in kernel]
        pads = [taps // 2 for taps in kernel] * 2
        if rng.random() < 0.5 and not is_stem:
            pads = [rng.randint(0, taps + 3) for taps in kernel * 2]
        attrs = {"strides": [stride] * len(kernel), "dilations": [1] * len(kernel), "pads": pads}
        # Channels in different units, as in sensor data.
        scales = net.rng.choice((1, 1, 1 / 64), channels)
        x = hostile_batch(net, channels, extents, markers, faint, scales)
        w = net.randn(rng.choice((24, 33)), channels, *kernel, scale=0.002)
        w /= np.float32(scales).reshape(-1, *[1] * len(kernel))
        name = f"layer {len(cases)}"
        y = net.op("Conv", net.input(f"x{len(cases)}", x), net.const(w), name=name, **attrs)
        cases.append((y, name, x, w, attrs))
    model = net.model(*(y for y, *_ in cases))
    with forcing(algorithm, rng):
        result = run(model, net.feeds, threads=3, **options)

    taken = {
        node["name"]: node["algorithm"] for node in result.graph["nodes"] if "Conv" in node["ops"]
    }
    for y, name, x, w, attrs in cases:
        try:
            assert taken[name] == algorithm
            assert_right_for_its_window(result.outputs[y], x, w, attrs, tolerance)
        except AssertionError as failure:
            failure.add_note(f"{x.shape} {w.shape} {attrs}")
            raise


def guarded_outputs(algorithm, x, w, attrs, threads=2, **options):
    """Which pixels of the output the guard takes from Winograd's algorithm."""
    net = Net()
    y = net.op("Conv", net.input("x", x), net.const(w), **attrs)
    with forcing(algorithm, random.Random(threads)), marking_guarded_tiles():
        result = run(net.model(y), net.feeds, threads=threads, **options)
    assert algorithm in result.algorithms
    return np.isnan(result.outputs[y]).any(axis=1)


def check_that_only_spoiled_tiles_are_guarded(algorithm, **options):
    net, side = Net(), int(algorithm.split("_")[1][1])
    x, w = np.maximum(net.randn(3, 24, 15, 16), 0), net.randn(20, 24, 3, 3)
    x[1, 7, 0, 0], x[2] = -6e4, 0
    expected = np.zeros((3, 14, 15), bool)
    expected[1, :side, :side] = True
    for threads in (1, 3):  # and another schedule
        guarded = guarded_outputs(algorithm, x, w, {"pads": [0, 0, 1, 1]}, threads, **options)
        np.testing.assert_array_equal(guarded, expected)
