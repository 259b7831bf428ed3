"""Long chains and wide graphs of any size, on which a superlinear step of the build shows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class _Graph:
    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._nodes: list[onnx.NodeProto] = []
        self._weights: list[onnx.TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []

    def input(self, *shape: int) -> str:
        name = f"x{len(self._inputs)}"
        self._inputs.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
        return name

    def constant(self, data: np.ndarray) -> str:
        self._weights.append(numpy_helper.from_array(data, f"w{len(self._weights)}"))
        return self._weights[-1].name

    def weight(self, *shape: int) -> str:
        return self.constant(self._random.random(shape, np.float32))

    def op(self, kind: str, *inputs: str, **attrs: Any) -> str:
        self._nodes.append(helper.make_node(kind, inputs, [f"t{len(self._nodes)}"], **attrs))
        return self._nodes[-1].output[0]

    def model(self, *outputs: str) -> onnx.ModelProto:
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self._nodes, "grown", self._inputs, results, self._weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)


def residual_network(blocks: int, differ: bool = False) -> onnx.ModelProto:
    """Equal blocks share their kernels, so that their time is the passes' and the planner's."""
    g, channels = _Graph(), 32
    x = g.input(1, channels, 14, 14)
    for block in range(blocks):
        inner = channels + differ * 16 * block
        y = g.op("Relu", g.op("Conv", x, g.weight(inner, channels, 3, 3), pads=[1] * 4))
        x = g.op("Relu", g.op("Add", x, g.op("Conv", y, g.weight(channels, inner, 1, 1))))
    return g.model(x)


def transposed_epilogue(pairs: int, residuals: bool = False) -> onnx.ModelProto:
    g = _Graph()
    x = g.op("MatMul", g.input(16, 16), g.weight(16, 16))
    for _ in range(pairs):
        x = g.op("Add", g.op("Transpose", x), g.input(16, 16) if residuals else g.weight(16))
    return g.model(x)


def scaled_convolution(scales: int) -> onnx.ModelProto:
    g = _Graph()
    x = g.op("Conv", g.input(1, 256, 4, 4), g.weight(256, 256, 3, 3))
    for _ in range(scales):
        x = g.op("Mul", x, g.weight(256, 1, 1))
    return g.model(x)


def wide_sum(terms: int) -> onnx.ModelProto:
    g = _Graph()
    return g.model(g.op("Sum", *(g.input(16) for _ in range(terms))))


def many_ports(count: int) -> onnx.ModelProto:
    g = _Graph()
    return g.model(*(g.op("Relu", g.input(16)) for _ in range(count)))


def live_tensors(count: int) -> onnx.ModelProto:
    """Each is read again on the way back, as a U-Net's are, so that all are alive together."""
    g = _Graph()
    skips: list[str] = [g.input(4, 16)]
    for _ in range(count):
        skips.append(g.op("Softmax", skips[-1]))
    x = skips.pop()
    for skip in reversed(skips):
        x = g.op("Softmax", g.op("Add", x, skip))
    return g.model(x)


def resize(shape: Sequence[int], sizes: Sequence[int], **attrs: Any) -> onnx.ModelProto:
    g = _Graph()
    return g.model(g.op("Resize", g.input(*shape), "", "", g.constant(np.array(sizes)), **attrs))


def resampled_audio(samples: int) -> onnx.ModelProto:
    """From 44.1 to 48 kHz."""
    return resize([1, 1, samples], [1, 1, samples * 160 // 147], mode="linear")


def resized_axes(rank: int) -> onnx.ModelProto:
    return resize([2] * rank, [3] * rank, mode="linear")
