"""Gives an attention one shape of batch axes throughout, so that it can be fused.

Swin merges images and windows into one axis, and BART images and heads. Both reshape the scores
to add a mask, and reshape them back. Here Q, K and V are split instead, which takes no copy.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from packager.ir.dtype import DType
from packager.ir.graph import Graph, Node, Value
from packager.passes.queries import Uses, ignores_axes, is_row_softmax, permutation
from packager.passes.replacement import Replacement
from packager.passes.rewrites import simplify
from packager.topi.registry import Trait, has_trait

_MAX_NODES = 32  # between the two matmuls
_MAX_HOPS = 2  # ahead of Q or K: a scaling and a transpose
_SCALARS = ((), (1,))

_Split: TypeAlias = Sequence[tuple[int, ...]]  # for each axis, the extents that it splits into


def align_heads(graph: Graph) -> Graph:
    uses, order = Uses(graph), {node: number for number, node in enumerate(graph.nodes)}
    found: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        nodes = sorted(_attention_from(node, uses), key=order.__getitem__)
        shapes = list(dict.fromkeys(each.output.shape[:-2] for each in nodes))
        finest = [fine for fine in shapes if all(_split(shape, fine) for shape in shapes)]
        if len(shapes) > 1 and finest:
            after = uses.only_reader(nodes[-1].output)
            nodes += [after] if after and after.op == "Transpose" else []
            found[nodes[-1]] = _Rewriter(nodes[-1], uses).rewritten(nodes, max(finest, key=len))
    if not found:
        return graph
    return simplify(graph.rewritten(new for node in graph.nodes for new in found.get(node, [node])))


def _attention_from(first: Node, uses: Uses) -> list[Node]:
    """A MatMul and all that follows up to the next, if that has a softmax and keeps the rows."""
    if first.op != "MatMul" or not _has_matrices(first):
        return []
    nodes, ends = [first], set()
    for node in nodes:
        if node.output in uses.outputs or len(nodes) > _MAX_NODES:
            return []
        for reader in uses.readers[node.output]:
            if not _keeps_scores(reader, node.output):
                ends.add(reader)
            elif reader not in nodes:
                nodes.append(reader)
    if len(ends) != 1 or not any(map(is_row_softmax, nodes)):
        return []
    (last,), scores = ends, {node.output for node in nodes}
    is_whole = last.op == "MatMul" and _has_matrices(last) and last.operands[1] not in scores
    is_whole = is_whole and last.output.shape[:-1] == last.operands[0].shape[:-1]
    return [*nodes, last] if is_whole else []


def _has_matrices(matmul: Node) -> bool:
    return all(
        len(v.shape) > 2 and v.type.size and v.dtype is DType.FLOAT32 for v in matmul.operands
    )


def _keeps_scores(node: Node, scores: Value) -> bool:
    if has_trait(node, Trait.RESHAPE):
        return node.output.shape[-2:] == scores.shape[-2:]
    is_alike = [value.shape for value in node.outputs] == [scores.shape]
    return is_alike and (ignores_axes(node) or is_row_softmax(node))


def _split(shape: Sequence[int], fine: Sequence[int]) -> _Split:
    """Empty, unless each axis is a product of neighbouring axes of `fine`."""
    parts: list[tuple[int, ...]] = []
    rest = tuple(fine)
    for extent in shape:
        count = next((n for n in range(len(rest), -1, -1) if math.prod(rest[:n]) == extent), None)
        if count is None:
            return []
        parts.append(rest[:count])
        rest = rest[count:]
    return parts


class _Rewriter:
    def __init__(self, last: Node, uses: Uses) -> None:
        self._new, self._uses = Replacement(last), uses
        self._results: dict[Value, Value] = {}

    def rewritten(self, nodes: Sequence[Node], heads: Sequence[int]) -> list[Node]:
        for node in nodes:
            source = node.operands[0]
            if has_trait(node, Trait.RESHAPE):
                result = self._results[source]
            elif node.op == "Transpose":
                result = self._transposed(node, _of_matrices(source, heads), 0)
            else:
                split = _of_matrices(node.output, heads)[:-2]
                inputs = [value and self._broadcast(value, split) for value in node.inputs]
                attrs = {**node.attrs, "axis": -1} if node.op == "Softmax" else node.attrs
                result = self._like(replace(node, attrs=attrs), *inputs)
            self._results[node.output] = result
        return self._new.finish(result)

    def _like(self, node: Node, *inputs: Value | None) -> Value:
        result = self._new.add(node.op, *inputs, **node.attrs)
        self._new.nodes[-1] = replace(self._new.nodes[-1], name=node.name)
        return result

    def _broadcast(self, value: Value, heads: _Split) -> Value:
        """An operand, which may lack some of the batch axes."""
        if len(value.shape) < 3:
            return self._results.get(value, value)
        *batch, rows, columns = value.shape
        own = zip(batch, heads[-len(batch) :], strict=True)
        split = [(1,) * len(parts) if extent == 1 else parts for extent, parts in own]
        return self._reshaped(value, [*split, (rows,), (columns,)], _MAX_HOPS)

    def _reshaped(self, value: Value, split: _Split, hops: int) -> Value:
        """Ahead of the scaling and transposing of Q and K, which the fused operator takes in."""
        shape, node = tuple(itertools.chain(*split)), self._uses.producers.get(value)
        if value in self._results:
            return self._results[value]
        if value.data is not None:
            return Value.constant(value.name, value.data.reshape(shape))
        if hops and node and self._uses.only_reader(value):
            if node.op == "Transpose":
                order = permutation(node)
                before = [split[order.index(axis)] for axis in range(len(order))]
                return self._transposed(node, before, hops - 1)
            if node.op in ("Mul", "Div") and any(v.shape in _SCALARS for v in node.operands):
                operands = (
                    v if v.shape in _SCALARS else self._reshaped(v, split, hops - 1)
                    for v in node.operands
                )
                return self._like(node, *operands)
        return self._new.reshape(value, *shape)

    def _transposed(self, node: Node, split: _Split, hops: int) -> Value:
        """`split` is that of its input."""
        starts = [0, *itertools.accumulate(map(len, split))]
        perm = tuple(n for axis in permutation(node) for n in range(starts[axis], starts[axis + 1]))
        source = self._reshaped(node.operands[0], split, hops)
        return self._like(replace(node, attrs={"perm": perm}), source)


def _of_matrices(value: Value, heads: Sequence[int]) -> _Split:
    *batch, rows, columns = value.shape
    return [*_split(batch, heads), (rows,), (columns,)]
