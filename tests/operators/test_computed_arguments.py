"""Operators whose blocks, lengths, regions and scales only a run knows, against onnxruntime."""

import numpy as np
import pytest
from data_sized_cases import randn
from onnx_text import parse, refusal
from support import assert_close, check, reference, slow_unless

import packager


def floats(*numbers):
    return np.float32(numbers)


def rows(names, *values):
    return [dict(zip(names.split(), map(np.array, row), strict=True)) for row in values]


def resize(attrs, inputs, ports):
    return f"(float[1, 2, 9, 11] x, {ports}) => (y) {{ y = Resize<{attrs}>(x, {inputs}) }}"


IMAGE = randn(1, 2, 9, 11)
CROP = 'coordinate_transformation_mode = "tf_crop_and_resize", extrapolation_value = 7.0'
CROPS = rows(
    "x roi to",
    (IMAGE, floats(0.1, 0.23, 1, 0.871), [5, 14]),
    (IMAGE, floats(-0.31, 0.93, 1.4, 0.04), [13, 4]),
    (IMAGE, floats(0, 0, 1, 1), [9, 1]),
)
SCALES = rows("x by", *((IMAGE, floats(1, 1, *by)) for by in ((0.45, 0.8), (0.12, 1.5), (2, 0.3))))
SIGNAL = randn(2, 50, 1)
# By name: the opset, the graph, and its feeds.
CASES = {
    "affine_grid": (
        20,
        """(float[1, 2, 3] a, int64[4] s, float[2, 3, 4] b, int64[5] t) => (y, z) {
            y = AffineGrid(a, s)  z = AffineGrid<align_corners = 1>(b, t)
        }""",
        rows(
            "a s b t",
            (randn(1, 2, 3), [1, 999, 7, 19], randn(2, 3, 4), [2, 1, 3, 2, 5]),
            (randn(1, 2, 3), [1, 3, 40, 2], randn(2, 3, 4), [2, 8, 2, 9, 4]),
        ),
    ),
    "col2im": (
        18,
        """(float[2, 12, 6] x, int64[2] image, int64[2] block) => (y) {
            y = Col2Im<strides = [2, 1], dilations = [1, 2], pads = [1, 0, 0, 1]>(x, image, block)
        }""",
        rows(
            "x image block", *((randn(2, 12, 6), *r) for r in (([3, 6], [2, 3]), ([7, 3], [3, 2])))
        ),
    ),
    "linear_crop": (
        18,
        resize(f'mode = "linear", axes = [2, 3], {CROP}', "roi, , to", "float[4] roi, int64[2] to"),
        CROPS,
    ),
    "nearest_crop": (
        18,
        resize(f"axes = [2, 3], {CROP}", "roi, , to", "float[4] roi, int64[2] to"),
        CROPS,
    ),
    "antialias": (18, resize('mode = "cubic", antialias = 1', ", by", "float[4] by"), SCALES),
    "old_nearest": (10, resize('mode = "nearest"', "by", "float[4] by"), SCALES),
    "stft": (
        17,
        """(float[2, 50, 1] x, float[12] w, int64 hop, int64 n, int64 m) => (y, z) {
            y = STFT(x, hop, , n)  z = STFT<onesided = 0>(x, hop, w, m)
        }""",
        rows("x w hop n m", *((SIGNAL, randn(12), *r, 12) for r in ((7, 13), (1, 32), (99, 50)))),
    ),
    "dft": (
        20,
        """(float[2, 50, 1] x, float[3, 6, 2] c, int64 n, int64 axis) => (y, z) {
            y = DFT<onesided = 1>(x, n)  z = DFT<inverse = 1>(c, n, axis)
        }""",
        rows("x c n axis", *((SIGNAL, randn(3, 6, 2), *r) for r in ((37, 1), (4, 0), (1, -2)))),
    ),
    "mel": (
        17,
        """(int64 bands, int64 n, int64 rate, float low, float high) => (y) {
            y = MelWeightMatrix(bands, n, rate, low, high)
        }""",
        rows(
            "bands n rate low high",
            (5, 64, 16000, *floats(100, 7000)),
            (11, 79, 22050, *floats(0, 9000)),
        ),
    ),
    "broadcast": (
        18,
        """(float[3, 20] x, int64[2] end, int64[1] axes) => (y, z) <int64[2] zero = {0, 0}> {
            part = Slice(x, zero, end)  y = Sub(x, part)
            top = ReduceMax(x, axes)  z = Less(x, top)
        }""",
        rows(
            "x end axes",
            *((randn(3, 20), *r) for r in (([3, 20], [0]), ([1, 20], [1]), ([3, 1], [-2]))),
        ),
    ),
    "parameters_along_an_axis": (
        18,
        """(float[2, 3, 20] x, float[3] s, int64[1] end) => (y, z)
        <int64[1] zero = {0}, int64[1] last = {2}> {
            part = Slice(x, zero, end, last)  a = Abs(s)
            y = BatchNormalization(part, s, s, s, a)  z = QuantizeLinear(part, a)
        }""",
        rows("x s end", *((randn(2, 3, 20), randn(3), [n]) for n in (1, 7))),
    ),
    "leading_ones": (
        18,
        """(float[5] x, float[1] s, bool c) => (y) {
            by = If(c) <
                then_branch = a () => (r) { r = Neg(s) },
                else_branch = b () => (r) { r = ReduceSum<keepdims = 0>(x) }
            >
            y = Mul(x, by)
        }""",
        rows("x s c", (randn(5), randn(1), True), (randn(5), randn(1), False)),
    ),
}


def model_of(name):
    opset, text, _ = CASES[name]
    return parse(f"g {text}", opset)


@pytest.mark.parametrize(
    ("name", "level"),
    [
        slow_unless(name in ("broadcast", "linear_crop", "stft") and level == 3, name, level)
        for name in CASES
        for level in (0, 3)
    ],
)
def test_each_case(name, level, tmp_path):
    model = model_of(name)
    packager.build(model, tmp_path, opt_level=level, max_size=40)
    with packager.load(tmp_path, threads=2) as bundle:
        for feed in CASES[name][2]:
            actual = bundle.run(feed)
            for output, expected in reference(model, feed).items():
                assert_close(actual[output], expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "change", "text"),
    [
        ("affine_grid", {"s": [0, 1, 2, 2]}, "does not fit its size"),
        ("col2im", {"block": [0, 3]}, "must be positive"),
        ("col2im", {"block": [2, 2]}, "does not hold"),
        ("linear_crop", {"roi": floats(0, 0, 1, np.nan)}, "roi is outside the range -64 to 64"),
        ("stft", {"hop": 0}, "the frame_step"),
        ("stft", {"m": 11}, "its window is not"),
        ("broadcast", {"end": [2, 20]}, "do not broadcast"),
    ],
)
def test_an_argument_that_does_not_fit_fails_the_run(name, change, text, tmp_path):
    packager.build(model_of(name), tmp_path, max_size=40)
    feed = CASES[name][2][0] | {key: np.asarray(value) for key, value in change.items()}
    with packager.load(tmp_path) as bundle, pytest.raises(packager.RequestError, match=text):
        bundle.run(feed)


@pytest.mark.parametrize("name", [name for name in CASES if name != "leading_ones"])
def test_a_gpu_build_names_the_node(name):
    message = refusal(model_of(name), target="cuda", max_size=40)
    assert "node 'y'" in message or "node 'part'" in message
    assert "CUDA" in message


@pytest.mark.parametrize("use", ["Shape(by)", "Neg(by)", "Identity(by)", "Add(by, by)"])
def test_a_rank_that_shows_must_be_the_same_in_both_branches(use):
    opset, text, _ = CASES["leading_ones"]
    message = refusal(parse("g " + text.replace("Mul(x, by)", use), opset))
    assert "its branches differ in the rank or type of 'by'" in message


def test_a_grid_for_a_batch_of_one(device):
    model = parse(
        "g (float[1, 2, 3] a) => (y) <int64[4] s = {1, 3, 6, 21}> { y = AffineGrid(a, s) }", 20
    )
    check(model, {"a": randn(1, 2, 3)}, **device)


@pytest.mark.slow
def test_a_slice_keeps_the_joint_bound_of_its_axes(tmp_path):
    """Bounded apart, three axes of 4,096 would be too large for an output."""
    model = parse("g (float[9, 4, 7] x, int64[3] to) => (y) { y = CenterCropPad(x, to) }")
    packager.build(model, tmp_path, max_size=4096)
    with packager.load(tmp_path) as bundle:
        for feed in rows("x to", *((randn(9, 4, 7), to) for to in ([2, 900, 3], [30, 1, 8]))):
            assert_close(bundle.run(feed)["y"], reference(model, feed)["y"])
