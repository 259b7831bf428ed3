"""Moves elementwise operators ahead of the transposes that separate them from a matmul.

There they fuse into the matmul. Their other operands are transposed back, which costs nothing
once `alter_layout` has made views of all those transposes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from packager.ir import sizes
from packager.ir.graph import Graph, Node, TensorType, Value
from packager.passes.queries import Uses, ignores_axes, permutation
from packager.topi.registry import Trait, has_trait

# Each operator that advances repeats all the moves, so an unbounded chain takes quadratic time.
_MAX_MOVES = 8


@dataclass(frozen=True)
class _Moved:
    """A matmul's result, and the transposes and reshapes that it has been through since."""

    source: Value
    moves: Sequence[Node] = ()


def advance_epilogues(graph: Graph) -> Graph:
    uses = Uses(graph)
    results: dict[Value, _Moved] = {}
    nodes: list[Node] = []
    for node in graph.nodes:
        value = next((value for value in node.operands if value in results), None)
        result, new = None, [node]
        if has_trait(node, Trait.GEMM) and not has_trait(node, Trait.IMAGE):
            result = _Moved(node.output)
        elif value and _only_reorders_axes(node):
            if len(results[value].moves) < _MAX_MOVES:
                result = replace(results[value], moves=(*results[value].moves, node))
        elif value and ignores_axes(node) and [v.type for v in node.outputs] == [value.type]:
            if not results[value].moves:
                result = _Moved(node.output)
            elif found := _advanced(node, value, results[value]):
                result, new = found
        if result and uses.only_reader(node.output):
            results[node.output] = result
        nodes += new
    return graph.rewritten(nodes)


def _only_reorders_axes(node: Node) -> bool:
    if node.op != "Reshape":
        return node.op == "Transpose"
    before, after = ([n for n in v.shape if n != 1] for v in (node.operands[0], node.output))
    return before == after


def _advanced(node: Node, value: Value, moved: _Moved) -> tuple[_Moved, list[Node]] | None:
    """The nodes that compute the same with the moves last."""
    shapes = [operand.shape for operand in node.operands if operand.data is None]
    if set(shapes) != {value.shape} or not value.type.size:
        return None
    new: list[Node] = []
    early = {value: moved.source}
    for operand in node.operands:
        if operand.data is not None:
            early[operand] = _constant_before(operand, value.shape, moved.moves)
        elif operand not in early:
            new += _chained(operand, [_undone(move) for move in reversed(moved.moves)])
            early[operand] = new[-1].output
    output = Value(node.output.name, moved.source.type)
    *moves, last = _chained(output, moved.moves)
    new += [node.substitute({**early, node.output: output}), *moves]
    return _Moved(output, moved.moves), [*new, replace(last, outputs=node.outputs)]


def _undone(move: Node) -> Node:
    (source,) = move.operands
    if move.op == "Transpose":
        attrs = {"perm": tuple(np.argsort(permutation(move)).tolist())}
    else:
        attrs = {"shape": source.shape}
    return Node(move.op, move.name, move.outputs, (source,), attrs)


def _chained(value: Value, moves: Sequence[Node]) -> list[Node]:
    """The same moves, applied to another value."""
    nodes = []
    for move in moves:
        output = Value(value.name, TensorType(value.dtype, move.output.shape))
        nodes.append(replace(move, inputs=(value,), outputs=(output,)))
        value = output
    return nodes


def _constant_before(constant: Value, shape: Sequence[int], moves: Sequence[Node]) -> Value:
    assert constant.data is not None
    if constant.data.size == 1:
        return Value.constant(constant.name, constant.data.reshape(()))
    data = np.broadcast_to(constant.data, tuple(map(sizes.upper, shape)))
    for move in map(_undone, reversed(moves)):
        is_transpose = move.op == "Transpose"
        largest = tuple(map(sizes.upper, move.output.shape))
        data = data.transpose(permutation(move)) if is_transpose else data.reshape(largest)
    once = tuple(slice(None if stride else 1) for stride in data.strides)
    return Value.constant(constant.name, np.ascontiguousarray(data[once]))
