"""Finds the nodes for which onnxruntime does not give what the exporting framework meant.

A bundle follows the framework. The build names them, since `verify` will then see a difference.
A ranged node is judged at its typical sizes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from packager.import_.refusals import listed
from packager.ir import sizes
from packager.ir.graph import Graph, Node
from packager.topi.operators.convolution import transposed_window
from packager.topi.stretch import ROUNDINGS, Scaling, Stretch, stretches
from packager.topi.window import Geometry, window_axes

_WEIGHT_POSITIONS = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3}
_POOLS = ("AveragePool", "LpPool", "MaxPool")
# onnxruntime takes what the last window leaves unread for negative padding, but rounds this much
# of it away with SAME_UPPER and with SAME_LOWER.
_HARMLESS_UNREAD = {
    **dict.fromkeys(_WEIGHT_POSITIONS, (2, 3)),
    "AveragePool": (0, 0),
    "LpPool": (1, 2),
    "MaxPool": (0, 0),
}
# onnxruntime's coordinate is (position + before) / scale - after, in float32.
_OFFSETS = {
    "asymmetric": (0, 0),
    "half_pixel": (0.5, 0.5),
    "half_pixel_symmetric": (0.5, 0.5),
    "pytorch_half_pixel": (0.5, 0.5),
    "tf_half_pixel_for_nn": (0.5, 0),
}
_HALFWAY_TOLERANCE = 1e-6  # within which onnxruntime sees a tie
_FLOAT32_INTEGERS = 1 << 24  # beyond this, it cannot tell neighbouring positions apart
_LONG_AXIS = 1 << 15  # beyond this, float32 coordinates are 1/256 of a sample apart or more


def divergences(graph: Graph) -> list[str]:
    """One warning for each operator and reason."""
    found = defaultdict(list)
    for node in graph.nodes:
        if node.output.type.size and (reason := next(_reasons(node), None)):
            found[node.op, reason].append(node.name)
    return [divergence(op, names, reason) for (op, reason), names in found.items()]


def divergence(op: str, nodes: list[str], reason: str) -> str:
    return (
        f"{op} node {listed(nodes)}: {reason}\n"
        "  so packager verify may see a difference: compare with the original model instead"
    )


def _reasons(node: Node) -> Iterator[str]:
    if node.op in ("Resize", "Upsample"):
        yield from _of_resize(node)
    elif node.attrs.get("auto_pad", "").startswith("SAME"):
        yield from _of_same_padding(node)
    elif node.attrs.get("count_include_pad") and node.attrs.get("ceil_mode"):
        yield from _of_overhang(node)


def _among(node: Node, names: Mapping[str, object]) -> Any:
    return {name: sizes.at(value) for name, value in node.attrs.items() if name in names}


def _of_overhang(node: Node) -> Iterator[str]:
    extents, geometry = node.operands[0].shape[2:], _among(node, Geometry.__annotations__)
    window = window_axes(extents, node.attrs["kernel_shape"], ceil_mode=1, **geometry)
    fits = (s.source(s.steps - 1, s.taps - 1) < s.extent + s.after for s in window)
    if any(axis.dilation > 1 for axis in window) and not all(map(sizes.is_sure, fits)):
        yield (
            "with dilations, count_include_pad counts what ceil_mode adds, as in ONNX's tests, "
            "and onnxruntime's does not"
        )


def _of_same_padding(node: Node) -> Iterator[str]:
    extents, geometry = sizes.at(node.operands[0].shape[2:]), _among(node, Geometry.__annotations__)
    if node.op == "ConvTranspose":
        extra, taps = node.attrs.get("output_padding"), sizes.at(node.operands[1].shape[2:])
        reverse = transposed_window(extents, taps, output_padding=extra, **geometry)
        if not node.attrs.get("output_shape") and any(axis.after < 0 for axis in reverse):
            yield (
                "SAME padding makes the output `strides` times the input, as in TensorFlow, "
                "and onnxruntime's is shorter"
            )
        return
    is_pool = node.op in _POOLS
    taps = (
        node.attrs["kernel_shape"]
        if is_pool
        else node.operands[_WEIGHT_POSITIONS[node.op]].shape[2:]
    )
    window = window_axes(extents, sizes.at(taps), **geometry)
    harmless = _HARMLESS_UNREAD[node.op][geometry["auto_pad"] == "SAME_LOWER"]
    if any(s.extent - 1 - s.source(s.steps - 1, s.taps - 1) > harmless for s in window):
        yield (
            "with a stride larger than the kernel, SAME padding starts at the first element, "
            "as in TensorFlow, and onnxruntime shifts the window or fails"
        )
    if is_pool and any(axis.span > axis.taps for axis in window):
        yield "SAME padding counts the dilations, as in TensorFlow, and onnxruntime's does not"


def _of_resize(node: Node) -> Iterator[str]:
    if node.attrs.get("original_shape") and not node.attrs["to"]:
        return  # the last of its passes speaks for all
    shape = node.attrs.get("original_shape") or node.operands[0].shape
    changes = stretches(sizes.at(shape), **_among(node, Scaling.__annotations__))
    if node.attrs.get("mode", "nearest") == "nearest":
        if any(map(_float32_misses_a_tie, changes)):
            yield (
                "a sample lies exactly on a tie, or next to one, "
                "which onnxruntime's float32 coordinates miss"
            )
    elif changes and node.output.dtype.is_integer and not node.attrs.get("antialias"):
        yield "interpolated integers are rounded, as in PyTorch, and onnxruntime truncates them"
    elif any(map(_float32_drifts, changes)):
        yield "an axis is so long that onnxruntime's float32 coordinates shift its samples"


def _float32_sources(stretch: Stretch, positions: np.ndarray) -> np.ndarray:
    before, after = _OFFSETS[stretch.transformation]
    positions, scale = positions.astype(np.float32), np.float32(stretch.scale)
    at = (positions + before) / scale - after
    if stretch.transformation == "half_pixel_symmetric":  # partly in float64
        shift = stretch.old / 2 * (1 - stretch.new / (scale * stretch.old))
        at = (shift + (positions.astype(float) + before) / scale - after).astype(np.float32)
    return np.asarray(at, float)


def _float32_misses_a_tie(stretch: Stretch) -> bool:
    if stretch.transformation not in _OFFSETS or 1 in (stretch.old, stretch.new):
        return False

    def differs(positions: np.ndarray) -> bool:
        at = _float32_sources(stretch, positions)
        if stretch.rounding.startswith("round"):
            halfway = np.floor(at) + 0.5
            at = np.where(abs(at - halfway) <= _HALFWAY_TOLERANCE, halfway, at)
        picks = ROUNDINGS[stretch.rounding](at, 1), stretch.nearest(positions)
        theirs, ours = (np.clip(each, 0, stretch.old - 1) for each in picks)
        return bool((theirs != ours).any())

    return stretch.new > _FLOAT32_INTEGERS or any(map(differs, stretch.chunks()))


def _float32_drifts(stretch: Stretch) -> bool:
    """Float32 is exact where the step is a power of two, while it has digits for the fractions."""
    if stretch.old <= _LONG_AXIS or stretch.new == 1:
        return False
    is_dyadic = (stretch.scale.numerator * stretch.scale.denominator).bit_count() == 1
    is_plain = stretch.transformation in _OFFSETS
    return not (is_dyadic and is_plain and 2 * max(stretch.old, stretch.new) <= _FLOAT32_INTEGERS)
