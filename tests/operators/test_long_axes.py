"""Resize and DFT along axes that are too long for tables, and Resize along many axes."""

import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support import Net, assert_close, check, run, slow_unless

import packager
from benchmarks import graphs
from packager.topi.operators import resize, spectra
from packager.topi.tensor import LONGEST_TABLE

CROP = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}


def half_pixel(old, new):
    return (np.arange(new) + 0.5) * old / new - 0.5


@pytest.mark.parametrize(
    ("mode", "antialias"),
    [
        slow_unless(mode == "linear", mode, mode == "cubic")
        for mode in ("linear", "nearest", "cubic")
    ],
)
def test_a_long_resize_builds_in_little_memory(mode, antialias, tmp_path):
    old, new = (4_800_000, 4_410_001) if antialias else (4_410_001, 4_800_000)
    model = graphs.resize([old], [new], mode=mode, antialias=antialias)
    tracemalloc.start()
    try:
        packager.build(model, tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 4 * new
    finally:
        tracemalloc.stop()
    assert (tmp_path / "libmodel.so").stat().st_size < 200_000


def test_a_long_resize_is_exact_and_says_that_onnxruntime_is_not(device, caplog):
    old, new = 3 * 100_001, 4 * 100_001  # every fourth sample of the nearest is on a tie
    assert new > LONGEST_TABLE
    net = Net()
    x, sizes = net.input("x", net.randn(old)), net.ints(new)
    ties = {"coordinate_transformation_mode": "asymmetric"}
    linear = net.op("Resize", x, "", "", sizes, mode="linear")
    nearest = net.op("Resize", x, "", "", sizes, **ties)
    ours = run(net.model(linear, nearest), net.feeds, **device).outputs
    assert_close(ours[linear], np.interp(half_pixel(old, new), np.arange(old), net.feeds[x]), 1e-6)
    picks = np.ceil(np.arange(new) * 0.75 - 0.5).astype(int).clip(max=old - 1)
    np.testing.assert_array_equal(ours[nearest], net.feeds[x][picks])
    assert f"'{linear}': an axis is so long" in caplog.text


def test_computed_taps_agree_with_onnxruntime(device, monkeypatch):
    monkeypatch.setattr(resize, "LONGEST_TABLE", 0)
    net = Net()
    x, roi = net.input("x", net.randn(1, 2, 11, 30)), net.const([0, 0, 0.13, 1.2, 1, 1, 1.17, -0.1])
    cases = [
        ((18, 7), {"mode": "nearest", "nearest_mode": "ceil"}),
        ((4, 19), {"mode": "linear", **CROP}),
        ((11, 10), {"mode": "linear"}),  # on whole coordinates
        ((23, 7), {"mode": "linear", "antialias": 1}),
        ((13, 37), {"mode": "cubic", "exclude_outside": 1}),
        ((3, 19), {"mode": "cubic", "antialias": 1}),
    ]
    outputs = [net.op("Resize", x, roi, "", net.ints(1, 2, *size), **how) for size, how in cases]
    check(net.model(*outputs, opset=19), net.feeds, 1e-5, **device)


def test_coordinates_beyond_64_bits_are_exact(monkeypatch):
    monkeypatch.setattr(resize, "LONGEST_TABLE", 0)
    net = Net()
    x, roi = net.input("x", np.arange(9, dtype=np.float32)), net.const([-(2.0**-100), 1])
    outputs = [
        net.op("Resize", x, roi, "", net.ints(5), mode=mode, nearest_mode="floor", **CROP)
        for mode in ("nearest", "linear")
    ]
    nearest, linear = run(net.model(*outputs), net.feeds).outputs.values()
    start = -Fraction(1, 2**100)
    assert nearest.tolist() == [7, *(8 * (start + (1 - start) * i / 4) // 1 for i in range(1, 5))]
    assert linear.tolist() == [7, 2, 4, 6, 8]


@pytest.mark.parametrize("opt_level", [slow_unless(level, level) for level in (0, 3)])
def test_a_resize_of_rank_12_goes_a_few_axes_at_a_time(opt_level):
    net = Net()
    shape, sizes = [2, 3] * 6, [3, 2] * 6
    x = net.input("x", net.randn(*shape))
    y = net.op("Resize", x, "", "", net.ints(*sizes), mode="linear")
    result, expected = run(net.model(y), net.feeds, opt_level=opt_level), net.feeds[x]
    for old, new in zip(shape, sizes, strict=True):  # each trip moves the first axis to the end
        weights = [np.interp(half_pixel(old, new), np.arange(old), row) for row in np.eye(old)]
        expected = np.tensordot(expected, np.array(weights), (0, 0))
    assert_close(result.outputs[y], expected, 1e-6)
    assert result.kernels == [["Resize"]] * 4


@pytest.mark.parametrize("dtype", [np.uint8, np.float16])
@pytest.mark.parametrize("folded", [False, slow_unless(False, True)])
def test_a_resize_in_several_passes_rounds_and_extrapolates_once(dtype, folded):
    net = Net()
    data = net.rng.integers(0, 256, (2, 3, 2, 3)).astype(dtype)
    inputs = net.const([0, -0.5, 0, 0, 1, 1, 1, 1]), "", net.ints(4, 2, 4, 6)
    y = net.op("Resize", net.input("x", data), *inputs, mode="linear", **CROP)
    model = net.model(y, opset=19)
    ours = run(model, {}, const=net.feeds) if folded else run(model, net.feeds)
    (exact,) = ReferenceEvaluator(model).run(None, {"x": data.astype(np.float64)})
    expected = np.floor(exact + 0.5) if dtype is np.uint8 else exact
    np.testing.assert_array_equal(ours.outputs[y], expected.astype(dtype), strict=True)


@pytest.mark.parametrize("length", [slow_unless(n == 60, n) for n in (15, 30, 60)])
def test_a_dft_with_computed_roots(length, monkeypatch):
    monkeypatch.setattr(spectra, "LONGEST_TABLE", 0)
    monkeypatch.setattr(spectra, "_FINE_ROOTS", 4)
    net = Net()
    signal = net.rng.standard_normal((1, length, 2))
    y = net.op("DFT", net.input("x", signal), inverse=length == 30)
    ours = run(net.model(y), net.feeds).outputs[y]
    expected = (np.fft.ifft if length == 30 else np.fft.fft)(signal @ [1, 1j])
    assert_close(ours, np.stack([expected.real, expected.imag], -1), 1e-13)


@pytest.mark.slow
def test_a_long_dft_has_no_long_table(tmp_path):
    net = Net()
    signal = net.randn(1, 2**21, 1)
    y = net.op("DFT", net.input("x", signal))
    packager.build(net.model(y), tmp_path)
    assert (tmp_path / "libmodel.so").stat().st_size < 200_000
    with packager.load(tmp_path) as bundle:
        expected = np.fft.fft(signal[..., 0].astype(np.float64))
        assert_close(bundle.run(net.feeds)[y], np.stack([expected.real, expected.imag], -1), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["armv7", "aarch64"])
def test_computed_taps_on_arm(target, monkeypatch):
    test_computed_taps_agree_with_onnxruntime({"target": target}, monkeypatch)
