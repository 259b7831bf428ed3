"""Withdrawn and deprecated operators keep their last meaning."""

import numpy as np
import pytest
from onnx_text import refusal
from support import Net, assert_close, check, reference, run


def withdrawn_operators(net):
    x = net.input("x", net.randn(2, 3, 6, 7, scale=3) + 1)
    gain, bias = net.const(net.randn(7)), net.const(net.randn(7))
    scaled = net.op("ImageScaler", x, scale=1 / 128, bias=[-0.9, -1.0, -0.8])
    return [
        scaled,
        net.conv(scaled, 3, 16, [3, 3], pads=[1] * 4),
        net.op("Affine", x),
        net.op("Affine", x, alpha=-1.5, beta=0.25),
        net.op("Scale", x, scale=0.3),
        net.op("ScaledTanh", x, alpha=1.7, beta=0.6),
        net.op("ParametricSoftplus", x, alpha=0.4, beta=-30.0),
        net.op("ThresholdedRelu", x),
        net.op("ThresholdedRelu", x, alpha=-0.5),
        net.op("Crop", x, border=[1, 2, 3, 0]),
        net.op("Crop", x, border=[1, 2, 0, 0], scale=[3, 4]),
        net.op("DynamicSlice", x, net.ints(1, -2), net.ints(9, 3)),
        net.op("DynamicSlice", x, net.ints(1, 2), net.ints(-1, 99), net.ints(3, 2)),
        *(
            net.op("MeanVarianceNormalization", x, across_channels=a, normalize_variance=v)
            for a in (0, 1)
            for v in (0, 1)
        ),
        net.op("LayerNormalization", x, gain, bias, epsilon=1e-3),
        net.op("SimplifiedLayerNormalization", x, gain, epsilon=1e-3),
    ]


def test_withdrawn_operators_agree_with_onnxruntime(device):
    net = Net()
    check(net.model(*withdrawn_operators(net), opset=8), net.feeds, **device)


@pytest.mark.parametrize("opset", [10, 11, 21])
def test_later_opsets_do_not_change_a_deprecated_operator(opset):
    net = Net()
    x = net.input("x", net.randn(1, 2, 5, 4))
    scales = net.const([1, 1, 2, 1.75])
    places = net.const(net.rng.permuted(np.tile(np.arange(4), (1, 2, 5, 1)), axis=3), np.int64)
    outputs = [
        net.op("Upsample", x, scales, mode="linear"),
        net.op("Upsample", x, scales, mode="nearest"),
        net.op("Scatter", x, places, x, axis=3),
        net.op("ImageScaler", x, scale=2.0, bias=[1.0, -1.0]),
    ]
    results = run(net.model(*outputs, opset=opset), net.feeds).outputs
    for name, array in reference(net.model(*outputs, opset=9), net.feeds).items():
        assert_close(results[name], array)


@pytest.mark.parametrize(
    ("op", "attrs", "message"),
    [
        ("ImageScaler", {"bias": [1.0, 2.0]}, "one element for each channel"),
        ("Crop", {}, "lacks the attribute border"),
        ("Crop", {"border": [1, 1]}, "left, top, right and bottom"),
        ("Crop", {"border": [3, 0, 3, 0]}, "does not lie within"),
        ("Crop", {"border": [1, 1, 0, 0], "scale": [4, 4]}, "does not lie within"),
        ("ScaledTanh", {"alpha": 1.0}, "lacks the attribute beta"),
        ("Affine", {"alpha": 1}, "alpha must be float"),
    ],
)
def test_misfits_are_refused(op, attrs, message):
    net = Net()
    y = net.op(op, net.input("x", net.randn(1, 3, 4, 4)), **attrs)
    assert message in refusal(net.model(y, opset=8))
