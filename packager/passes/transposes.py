"""Moves a Transpose that follows a convolution down the graph, to where another undoes it.

Converters from TensorFlow keep tensors NHWC, with a Transpose on each side of every Conv.
Left there, they would separate each Conv from its bias, activation and padding.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from packager.ir.graph import Graph, Node, TensorType, Value
from packager.passes.queries import ignores_axes, margins_of, permutation
from packager.topi.registry import Kind, Trait, has_trait, kind_of


@dataclass(frozen=True)
class _Transposed:
    source: Value
    order: tuple[int, ...]


def sink_transposes(graph: Graph) -> Graph:
    images: set[Value] = set()
    transposed: dict[Value, _Transposed] = {}
    nodes = []
    for node in graph.nodes:
        if node.op == "Transpose" and node.operands[0] in images:
            transposed[node.output] = _Transposed(node.operands[0], permutation(node))
        elif has_trait(node, Trait.IMAGE) or (
            kind_of(node) is Kind.ELEMENTWISE and not images.isdisjoint(node.operands)
        ):
            images.add(node.output)
        elif len(orders := {transposed[v].order for v in node.operands if v in transposed}) == 1:
            (order,) = orders
            if early := _before_transposing(node, order, transposed):
                transposed[node.output] = _Transposed(early.output, order)
                late = Node("Transpose", node.name, early.outputs, node.outputs, {"perm": order})
                nodes += [early, late]
                continue
        nodes.append(node)
    return graph.rewritten(nodes)


def _before_transposing(
    node: Node, order: tuple[int, ...], transposed: Mapping[Value, _Transposed]
) -> Node | None:
    """The node that does the same to tensors that `order` has yet to be applied to."""
    if len(node.outputs) > 1 or len(node.output.shape) != len(order):
        return None
    back = tuple(order.index(axis) for axis in range(len(order)))
    attrs = _attributes(node, order, back)
    if attrs is None or any(v not in transposed and v.data is None for v in node.operands):
        return None

    def untransposed(value: Value) -> Value:
        if value.data is None:
            return transposed[value].source
        if value.data.size == 1:
            return value
        full = value.data.reshape((1,) * (len(order) - value.data.ndim) + value.shape)
        return Value.constant(value.name, np.ascontiguousarray(full.transpose(back)))

    shape = tuple(node.output.shape[axis] for axis in back)
    output = Value(node.output.name, TensorType(node.output.dtype, shape))
    inputs = tuple(value and untransposed(value) for value in node.inputs)
    return replace(node, inputs=inputs, outputs=(output,), attrs=attrs)


def _attributes(
    node: Node, order: tuple[int, ...], back: tuple[int, ...]
) -> Mapping[str, Any] | None:
    """None for an operator that a Transpose cannot pass."""
    if node.op == "Concat":
        return {**node.attrs, "axis": order[node.attrs["axis"]]}
    if node.op == "Pad":
        margins = margins_of(node)
        kept = {name: value for name, value in node.attrs.items() if name != "axes"}
        return {**kept, "pads": tuple(margins[axis][side] for side in (0, 1) for axis in back)}
    return node.attrs if ignores_axes(node) else None
