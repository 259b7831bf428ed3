"""Merges the matmuls of one input, such as attention's Q, K and V, to save their launches.

Each result becomes a view of some of the columns.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from packager.ir.graph import Graph, Node, Value
from packager.passes.queries import Uses
from packager.passes.replacement import Replacement
from packager.topi.operators.weight_blocks import BLOCK_MATMUL, SCALE_COLUMNS
from packager.topi.registry import Kind, basic_blocks, kind_of

_ALIGNED = SCALE_COLUMNS  # columns: views then stay aligned, and scales in their panels


@dataclass(frozen=True)
class _Projection:
    matmul: Node
    last: Node  # the Add of its bias, if it has one
    bias: np.ndarray | None

    @property
    def columns(self) -> int:
        return self.matmul.output.shape[-1]

    @property
    def form(self) -> Hashable:
        a, *constants = self.matmul.operands
        types = tuple(each.dtype for each in constants)
        return a, self.matmul.op, types, *sorted(self.matmul.attrs.items())


def merge_projections(graph: Graph) -> Graph:
    uses, blocks = Uses(graph), basic_blocks(graph.nodes)
    alike: defaultdict[Hashable, list[_Projection]] = defaultdict(list)
    for node in graph.nodes:
        if found := _projection(node, uses):
            alike[found.form, blocks[node]].append(found)
    becomes: dict[Node, list[Node]] = {}
    for group in (group for group in alike.values() if len(group) > 1):
        becomes |= {node: [] for each in group for node in (each.matmul, each.last)}
        becomes[group[0].matmul] = _merged(group)
    return graph.rewritten(part for node in graph.nodes for part in becomes.get(node, [node]))


def _projection(node: Node, uses: Uses) -> _Projection | None:
    """One whose result is only moved about. Any other epilogue would become a kernel."""
    if node.op not in ("MatMul", BLOCK_MATMUL) or any(v.data is None for v in node.operands[1:]):
        return None
    weights, found = node.operands[1], _Projection(node, node, None)
    if len(weights.shape) != 2 or found.columns % _ALIGNED or not node.output.dtype.is_float:
        return None
    if any(len(uses.readers[each]) > 1 for each in node.operands[1:]):
        return None  # they would be stored twice
    if (add := uses.only_reader(node.output)) and add.op == "Add":
        bias = next((each for each in add.operands if each is not node.output), node.output)
        if bias.shape == (found.columns,) and bias.data is not None:
            found = _Projection(node, add, bias.data)
    result = found.last.output
    is_moved = all(kind_of(reader) is Kind.MOVEMENT for reader in uses.readers[result])
    return found if is_moved and result not in uses.outputs else None


def _merged(group: Sequence[_Projection]) -> list[Node]:
    first, new = group[0].matmul, Replacement(group[0].matmul)

    def joined(slot: int) -> Value:
        """Weights have their columns last, and the panels of scales first."""
        parts = [np.asarray(each.matmul.operands[slot].data) for each in group]
        return Value.constant(first.operands[slot].name, np.concatenate(parts, int(slot == 1)))

    constants = map(joined, range(1, len(first.operands)))
    whole = new.add(first.op, first.operands[0], *constants, **first.attrs)
    if any(each.bias is not None for each in group):
        biases = [np.zeros(each.columns) if each.bias is None else each.bias for each in group]
        whole = new.add("Add", whole, new.constant(np.concatenate(biases), whole.dtype))
    start = 0
    for each in group:
        bounds = {"starts": (start,), "ends": (start + each.columns,), "axes": (-1,)}
        new.nodes.append(Node("Slice", each.matmul.name, (whole,), each.last.outputs, bounds))
        start += each.columns
    return new.nodes
