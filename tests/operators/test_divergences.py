"""A bundle gives what the exporter meant, and the build says where onnxruntime differs."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_text import parse
from support import Net, assert_close, check, reference, run

import packager

HALF = Fraction(1, 2)
ROUNDINGS = {
    "round_prefer_floor": lambda at: math.ceil(at - HALF),
    "round_prefer_ceil": lambda at: math.floor(at + HALF),
    "floor": math.floor,
    "ceil": math.ceil,
}
START, END = Fraction(1, 10), Fraction(7, 10)
# The formulas of ONNX's text.
COORDINATES = {
    "half_pixel": lambda i, old, new, scale: (i + HALF) / scale - HALF,
    "pytorch_half_pixel": lambda i, old, new, scale: (i + HALF) / scale - HALF,
    "half_pixel_symmetric": lambda i, old, new, scale: (
        HALF * old * (1 - new / (scale * old)) + (i + HALF) / scale - HALF
    ),
    "tf_half_pixel_for_nn": lambda i, old, new, scale: (i + HALF) / scale,
    "asymmetric": lambda i, old, new, scale: i / scale,
    "align_corners": lambda i, old, new, scale: Fraction(i * (old - 1), new - 1),
    "tf_crop_and_resize": lambda i, old, new, scale: (
        START * (old - 1) + i * (END - START) * (old - 1) / (new - 1)
    ),
}
SIZES = [(20, 6), (28, 38), (26, 64), (14, 38), (100, 9), (31, 13)]
SCALES = [(25, Fraction(3, 5)), (41, Fraction(6, 5)), (26, Fraction(32, 13)), (32, Fraction(1, 3))]


def assert_named_where_onnxruntime_differs(net, outputs, caplog, opset=19):
    """Returns the bundle's outputs. A warning lists only so many nodes, so give few."""
    model = net.model(*outputs, opset=opset)
    ours, theirs = run(model, net.feeds).outputs, reference(model, net.feeds)
    for name in outputs:
        assert (f"'{name}'" in caplog.text) != np.array_equal(ours[name], theirs[name]), name
    return ours


@pytest.mark.parametrize("transformation", COORDINATES)
def test_resize_breaks_exact_ties_as_nearest_mode_says(transformation):
    net, expected = Net(), {}
    roi = net.const([START, END])
    cases = [(old, Fraction(new, old), ("", net.ints(new))) for old, new in SIZES]
    cases += [(old, scale, (net.const([scale]),)) for old, scale in SCALES]
    for (old, scale, inputs), (mode, rounded) in itertools.product(cases, ROUNDINGS.items()):
        attrs = {"nearest_mode": mode, "coordinate_transformation_mode": transformation}
        y = net.op("Resize", net.const(np.arange(old)), roi, *inputs, **attrs)
        new = int(old * scale)
        picks = [rounded(COORDINATES[transformation](i, old, new, scale)) for i in range(new)]
        expected[y] = np.clip(picks, 0, old - 1)
    joined = net.op("Concat", *expected, axis=0)
    result = run(net.model(joined, opset=19), {}).outputs[joined]
    np.testing.assert_array_equal(result, np.concatenate(list(expected.values())))


def test_ties_that_onnxruntime_gets_right_too(device, caplog):
    net = Net()
    x = net.input("x", net.randn(1, 3, 24, 20))
    wide = net.input("wide", net.randn(1, 3, 24, 28))
    outputs = [
        net.op("Resize", wide, "", "", net.ints(1, 3, 28, 38)),
        net.op("Resize", x, "", "", net.ints(1, 3, 24, 6), nearest_mode="round_prefer_ceil"),
    ]
    check(net.model(*outputs), net.feeds, tolerance=0, **device)
    assert not caplog.text


def test_ties_that_onnxruntime_misses_are_named(caplog):
    net = Net()
    x = net.input("x", np.arange(26, dtype=np.float32))
    attrs = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    outputs = [net.op("Resize", x, "", "", net.ints(size), **attrs) for size in (28, 39, 52, 64)]
    ours = assert_named_where_onnxruntime_differs(net, outputs, caplog)
    assert ours[outputs[-1]][32] == 13
    assert "exactly on a tie" in caplog.text


def test_linear_resize_rounds_integers_as_pytorch_does(caplog):
    net = Net()
    x = net.input("x", np.array([[[[0, 2, 8, 10, 11, 17]]]], np.uint8))
    sizes = net.ints(1, 1, 1, 12)
    outputs = [net.op("Resize", x, "", "", sizes, mode=mode) for mode in ("linear", "nearest")]
    ours = assert_named_where_onnxruntime_differs(net, outputs, caplog)
    # From torch.nn.functional.interpolate(x, (1, 12), mode="bilinear").
    assert ours[outputs[0]].ravel().tolist() == [0, 1, 2, 4, 7, 9, 10, 10, 11, 13, 16, 17]


def test_slice_backwards_to_an_open_end(caplog):
    net = Net()
    x = net.input("x", net.randn(7))
    outputs = [
        net.op("Slice", x, net.ints(start), net.ints(end), net.ints(0), net.ints(step))
        for start, step in ((-1, -1), (4, -2), (1, 2))
        for end in (2**63 - 1, 2**31 - 1, 2**63 - 2, -(2**63))
    ]
    ours = check(net.model(*outputs), net.feeds).outputs
    np.testing.assert_array_equal(ours[outputs[0]], net.feeds[x][::-1])
    assert not caplog.text


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
def test_same_padding_is_never_negative(auto_pad, caplog):
    net, expected = Net(), {}
    row = np.arange(1, 61, dtype=np.float32).reshape(1, 1, 1, -1)
    x, one = net.input("x", row), net.const(np.ones((1, 1, 1, 1)))
    for stride in range(1, 7):
        attrs = {"strides": [1, stride], "auto_pad": auto_pad}
        expected[net.op("Conv", x, one, **attrs)] = row[..., ::stride]
        expected[net.op("LpPool", x, kernel_shape=[1, 1], p=1, **attrs)] = row[..., ::stride]
        spread = np.zeros((1, 1, 1, row.size * stride), np.float32)
        spread[..., ::stride] = row
        expected[net.op("ConvTranspose", x, one, **attrs)] = spread
        filled = net.op("ConvTranspose", x, one, output_padding=[0, stride - 1], **attrs)
        expected[filled] = spread
    ours = assert_named_where_onnxruntime_differs(net, list(expected), caplog)
    for name, array in expected.items():
        assert_close(ours[name], array, 0)


def test_a_node_is_named_once_for_all_shapes(caplog, tmp_path):
    model = parse("""
    g (float[n, 1, 8] x) => (float[n, 1, 2] y) {
        y = MaxPool<kernel_shape = [1], strides = [4], auto_pad = "SAME_UPPER">(x)
    }""")
    packager.build(model, tmp_path, dim={"n": [1, 2]})
    assert caplog.text.count("MaxPool node 'y': with a stride larger than the kernel") == 1


def test_a_dilated_average_counts_what_ceil_mode_adds(caplog):
    net = Net()
    attrs = {"kernel_shape": [3, 2], "strides": [2, 3], "dilations": [2, 1], "ceil_mode": 1}
    x = net.input("x", net.randn(2, 19, 10, 7))
    y = net.op("AveragePool", x, count_include_pad=1, pads=[1, 0, 1, 0], **attrs)
    model = net.model(y, opset=19)
    (expected,) = ReferenceEvaluator(model).run(None, net.feeds)
    assert_close(run(model, net.feeds).outputs[y], expected)
    assert "counts what ceil_mode adds" in caplog.text
