"""With --precision on a CPU, rounds the operands of convolutions and matmuls to 16 bits.

Their sums and everything between them stay float32.
"""

from __future__ import annotations

import numpy as np

from packager.backends import Device
from packager.ir.dtype import DType
from packager.ir.graph import Graph, Node, Value
from packager.passes.algorithms import select_templates
from packager.passes.precision import fits_half
from packager.passes.replacement import Replacement
from packager.topi.common.convolution import is_depthwise
from packager.topi.cpu.winograd import WinogradF4
from packager.topi.registry import Trait, has_trait

_DOT_DEPTH = 2  # the elements that a bfloat16 instruction adds to one lane


def round_operands(graph: Graph, device: Device) -> Graph:
    rounded: dict[Value, Value] = {}

    def rewritten(node: Node) -> list[Node]:
        if not _has_float_weights(node) or WinogradF4.algorithm in node.algorithms:
            return [node]
        (x, weights, *others), new, attrs = node.operands, Replacement(node), dict(node.attrs)
        assert weights.data is not None
        if (
            device.weights is DType.FLOAT16
            and weights.dtype is DType.FLOAT32
            and not fits_half(weights)
        ):
            return [node]
        data = weights.data.astype(device.weights.numpy)
        axis, depth_axis = _depth_axes(node)
        spare = -data.shape[depth_axis] % _DOT_DEPTH
        if device.activations is not DType.FLOAT32 and not (spare and attrs.get("group", 1) > 1):
            if x not in rounded:
                rounded[x] = new.add("Cast", x, to=device.activations.value)
            x, attrs["to"] = rounded[x], DType.FLOAT32.value
            if spare:
                x = new.add("Pad", x, pads=(0, spare), axes=(axis,))
                data = np.pad(data, [(0, spare * (n == depth_axis)) for n in range(data.ndim)])
        return new.giving(new.add(node.op, x, Value.constant(weights.name, data), *others, **attrs))

    result = graph.rewritten(part for node in graph.nodes for part in rewritten(node))
    # The new nodes need their templates, if the opt level has any.
    return (
        select_templates(result, device) if any(node.algorithms for node in graph.nodes) else result
    )


def _has_float_weights(node: Node) -> bool:
    """A depthwise convolution has too few to matter."""
    if not (has_trait(node, Trait.GEMM) and has_trait(node, Trait.WEIGHTS)):
        return False
    x, weights = node.operands[:2]
    if x.dtype is not DType.FLOAT32 or weights.data is None or not weights.type.size:
        return False
    is_plain = (
        not is_depthwise(node) if node.op == "Conv" else len(weights.shape) == 2 <= len(x.shape)
    )
    return is_plain and weights.dtype in (DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16)


def _depth_axes(node: Node) -> tuple[int, int]:
    """Where K is in the input, and in the weights."""
    if node.op == "Conv":
        return 1, 1
    return -2 if node.attrs.get("transa") else -1, node.attrs.get("transb", 0)
