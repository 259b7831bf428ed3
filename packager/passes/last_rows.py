"""Moves LastRow up through the operators that treat each row alone, so that they compute one."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from packager.ir import sizes
from packager.ir.graph import LAST_ROW, Graph, Node, Value
from packager.passes.queries import ignores_axes
from packager.topi.registry import Trait, has_trait, infer

_FROM_AN_AXIS_ON = ("LayerNormalization", "RMSNormalization")
_WITH_A_GRID = ("QuantizeLinear", "DequantizeLinear")


@dataclass(frozen=True)
class _Rows:
    """LastRow's attributes."""

    axis: int  # counted from the end, as broadcasting does
    period: int

    def shape_from(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        kept = list(shape)
        kept[self.axis] //= self.period
        return tuple(kept)


def advance_last_rows(graph: Graph) -> Graph:
    if not any(node.op == LAST_ROW for node in graph.nodes):
        return graph
    narrowed, nodes = _narrowed_nodes(graph), []
    parts: dict[tuple[Value, _Rows], Value] = {}
    same: dict[Value, Value] = {}

    def add(node: Node, like: Node, rows: _Rows) -> None:
        """Its outputs are those rows of the other node's, and so equal no tensor of the model."""
        outputs = tuple(map(Value, (value.name for value in like.outputs), infer(node)))
        parts.update(((whole, rows), x) for whole, x in zip(like.outputs, outputs, strict=True))
        nodes.append(replace(node, outputs=outputs))

    def part(value: Value, rows: _Rows) -> Value:
        if (value, rows) not in parts:
            node = Node(LAST_ROW, value.name, (same.get(value, value),), (value,), vars(rows))
            add(node, node, rows)
        return parts[value, rows]

    for node in graph.nodes:
        if node in narrowed:
            rows, needs = narrowed[node]
            pairs = zip(node.inputs, needs, strict=True)
            inputs = tuple(x and (part(x, need) if need else same.get(x, x)) for x, need in pairs)
            new = replace(node, inputs=inputs)
            if has_trait(node, Trait.RESHAPE):
                attrs = {"shape": rows.shape_from(node.output.shape), "allowzero": 1}
                new = replace(new, op="Reshape", attrs=attrs)
            add(new, node, rows)
        elif node.op == LAST_ROW:
            same[node.output] = part(node.operands[0], _Rows(**node.attrs))
        else:
            nodes.append(node.substitute(same))
    return graph.rewritten(nodes, same)


def _narrowed_nodes(graph: Graph) -> dict[Node, tuple[_Rows, list[_Rows | None]]]:
    """Those whose readers all need the same rows: which, and the rows of each input for that."""
    needed: defaultdict[Value | None, set[_Rows | None]] = defaultdict(set)  # None: all of it
    needed.update((value, {None}) for value in graph.outputs.values())
    narrowed = {}
    for node in reversed(graph.nodes):
        rows, *others = set().union(*(needed[value] for value in node.outputs)) or {None}
        needs: list[_Rows | None] = []
        if node.op == LAST_ROW:
            needs = [_Rows(**node.attrs)]
        elif rows and not others and any(found := [*_input_rows(node, rows)]):
            needs = found + [None] * (len(node.inputs) - len(found))
            narrowed[node] = rows, needs
        for slot, value in enumerate(node.inputs):
            needed[value].add(needs[slot] if needs else None)
    return narrowed


def _input_rows(node: Node, rows: _Rows) -> Iterator[_Rows | None]:
    """What each of its first inputs must give for those rows. Nothing, if it mixes rows."""
    if not node.operands or any(not value.type.size for value in node.operands):
        return
    (x, *others), attrs, shape = node.operands, node.attrs, node.output.shape
    rank = len(shape)
    axis = rank + rows.axis

    def broadcast(value: Value | None) -> _Rows | None:
        has_rows = value and len(value.shape) >= -rows.axis and value.shape[rows.axis] != 1
        return rows if has_rows else None

    def is_among_its_axes(default: range) -> bool:
        return axis in [each % rank for each in attrs.get("axes") or default]

    if has_trait(node, Trait.RESHAPE):
        yield _before_reshape(x.shape, shape, rows)
    elif ignores_axes(node) or (
        node.op in _FROM_AN_AXIS_ON and axis < attrs.get("axis", -1) % rank
    ):
        if all(not broadcast(v) or v.shape[rows.axis] == shape[axis] for v in node.operands):
            yield from map(broadcast, node.inputs)
    elif node.op == "Identity":
        yield rows
    elif node.op.startswith("Reduce"):
        if len(x.shape) == rank and not is_among_its_axes(range(rank)):
            yield rows
    elif node.op == "Slice":
        if not is_among_its_axes(range(len(attrs["starts"]))):
            yield rows
    elif node.op in _WITH_A_GRID:
        if all(value.type.size == 1 for value in others):
            yield rows
    elif node.op in ("MatMul", "MatMulInteger", "Gemm") and axis < rank - 1:
        if len(others[0].shape) != 2 or attrs.get("transa"):
            return
        if node.op == "Gemm":
            yield from (rows, None, *map(broadcast, node.inputs[2:]))
        elif all(zero is None or zero.type.size == 1 for zero in node.inputs[2:3]):
            yield rows


def _before_reshape(before: tuple[int, ...], after: tuple[int, ...], rows: _Rows) -> _Rows | None:
    """The same elements. A matrix of [batch * tokens] rows has a last one for each batch."""
    row_size = math.prod(after[len(after) + rows.axis + 1 :])
    for axis, extent in enumerate(before):
        is_whole = not sizes.split_multiple(extent, rows.period)[1]
        if is_whole and math.prod(before[axis + 1 :]) == row_size:
            return _Rows(axis - len(before), rows.period)
    return None
