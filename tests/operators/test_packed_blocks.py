"""DequantizePacked, against ONNX's reference: onnxruntime does not have it."""

import numpy as np
from onnx.reference import ReferenceEvaluator
from onnx_text import refusal
from support import Net, run

SIZES = {"q4_0": 18, "q4_1": 20, "q5_0": 22, "q5_1": 24, "q8_0": 34, "q8_1": 36}
SIZES |= {"iq4_nl": 18, "mxfp4": 17}
K_SIZES = {"q2_k": 84, "q3_k": 110, "q4_k": 144, "q5_k": 176, "q6_k": 210, "q8_k": 292}


def decoded(net, name, size):
    data = net.input(name, net.rng.integers(0, 256, 300 * size, np.uint8))
    shape = [100, 768 if name in K_SIZES else 96]
    return net.op("DequantizePacked", data, format=f"gguf:{name}", shape=shape)


def test_random_bytes_in_every_format():
    net = Net()
    model = net.model(*(decoded(net, *pair) for pair in (SIZES | K_SIZES).items()), opset=29)
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(model).run(None, net.feeds)
    for ours, theirs in zip(run(model, net.feeds).outputs.values(), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_other_formats_and_lengths_are_refused():
    net = Net()
    message = refusal(net.model(decoded(net, "iq1_s", 50), decoded(net, "q4_0", 17), opset=29))
    assert "format 'gguf:iq1_s' is not supported" in message
    assert "is not 5400 bytes" in message
