"""Marks the operators that templates may compute. The schedule picks among the marks."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from packager.backends import Device
from packager.ir import sizes
from packager.ir.graph import Graph, Node, Value
from packager.passes.device import rounds_weights
from packager.passes.phases import split_phases
from packager.topi.common.convolution import CHANNELS
from packager.topi.common.winograd_weights import suits_winograd
from packager.topi.cpu.winograd import WinogradF4
from packager.topi.selection import needs_of
from packager.topi.template import Template
from packager.topi.widening import is_half

_ALWAYS_FITS = 256 << 20  # bytes of a layer's packed weights, beyond all the model's weights
_WINOGRAD_GROWTH = 4
_MANY_PIXELS, _MANY_CHANNELS = 24 * 24, 32
_MAX_LANES = 16  # packing pads a layer's outputs to whole vectors


def select_templates(graph: Graph, device: Device) -> Graph:
    templates, room = device.plain_templates, _room_for_packing(graph)
    return graph.rewritten(_with_template(node, templates, room) for node in graph.nodes)


def winograd(graph: Graph, device: Device) -> Graph:
    templates, room = device.winograd_templates, _room_for_packing(graph)
    nodes, producers = [], graph.producers()
    for node in graph.nodes:
        if node.op == "Conv" and _WINOGRAD_GROWTH * _padded_bytes(node, CHANNELS) > room:
            nodes.append(node)
        elif not device.stores_half and any(map(is_half, node.operands)):
            nodes.append(node)  # with half weights, it would store its transformed input as half
        elif rounds_weights(device) and not _outruns_narrow_operands(node):
            nodes.append(node)
        else:
            marked = _as_phases(node, templates) or [_with_winograd(node, templates)]
            is_marked = marked[-1].algorithms != node.algorithms
            nodes += marked if is_marked and _is_safe(node, producers) else [node]
    return graph.rewritten(nodes)


def _outruns_narrow_operands(node: Node) -> bool:
    """Whether Winograd's largest tiles in float32 save more than 16-bit operands do."""
    return (
        WinogradF4.needs(node) is not None
        and sizes.typical(math.prod(node.output.shape[2:])) >= _MANY_PIXELS
        and min(node.operands[1].shape[:2]) >= _MANY_CHANNELS
    )


def _is_safe(conv: Node, producers: Mapping[Value, Node]) -> bool:
    weights, source = conv.operands[1].data, producers.get(conv.operands[0])
    assert weights is not None
    codes = source.operands[0] if source and source.op == "DequantizeLinear" else None
    return suits_winograd(weights, has_quantised_input=codes is not None and codes.dtype.size == 1)


def _room_for_packing(graph: Graph) -> int:
    """A layer's packed weights are in memory whole, beside the unpacked ones."""
    constants = (value for value in graph.values() if value.data is not None)
    return _ALWAYS_FITS + sum(value.type.nbytes for value in constants)


def _padded_bytes(node: Node, output_axis: int) -> int:
    outputs = max(node.output.shape[output_axis] // node.attrs.get("group", 1), 1)
    return node.operands[1].type.nbytes * max(_MAX_LANES, outputs) // outputs


def _as_phases(node: Node, templates: Sequence[type[Template[Any]]]) -> list[Node] | None:
    if node.algorithms != ("direct",) or not (nodes := split_phases(node)):
        return None
    # Of the templates, only Winograd's keep a NaN from passing through its added zero taps.
    algorithms = tuple(t.algorithm for t in templates if t.needs(nodes[-1]))
    return [*nodes[:-1], replace(nodes[-1], algorithms=algorithms)] if algorithms else None


def _with_template(node: Node, templates: Sequence[type[Template[Any]]], room: int) -> Node:
    if node.algorithms:
        return node
    counts = (value.type.size for value in (*node.operands, *node.outputs))
    if any(sizes.is_ranged(count) and not sizes.typical(count) for count in counts):
        return node  # no sizes fill all tensors at once, and an empty one has no schedule
    for template in templates:
        if needs := template.needs(node):
            if needs.packed_input and _padded_bytes(node, needs.output_axis) > room:
                return node
            # Packed weights become a value of their own, as others may read them unpacked.
            inputs = tuple(
                replace(value) if value and slot == needs.packed_input else value
                for slot, value in enumerate(node.inputs)
            )
            others = (t for t in templates if t.alternative_to is template)
            alike = (template, *(t for t in others if t.needs(node) == needs))
            return replace(node, inputs=inputs, algorithms=tuple(t.algorithm for t in alike))
    return node


def _with_winograd(node: Node, templates: Sequence[type[Template[Any]]]) -> Node:
    if not node.algorithms:
        return node
    # Layouts are settled before any schedule is, so all of a node's algorithms must agree.
    more = [t.algorithm for t in templates if t.needs(node) == needs_of(node)]
    return replace(node, algorithms=(*node.algorithms, *more))
