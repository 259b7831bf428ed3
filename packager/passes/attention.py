"""Finds MatMul, Softmax, MatMul with any scaling and masking between, and makes it one operator.

ONNX's own Attention arrives in this form too, from its function body.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from packager.backends import Device
from packager.ir import sizes
from packager.ir.dtype import DType
from packager.ir.graph import Graph, Node, Value
from packager.passes.device import on_cpu
from packager.passes.queries import Uses, is_row_softmax, permutation
from packager.passes.replacement import Replacement
from packager.topi.cpu.attention import FEW_QUERIES
from packager.topi.operators.attention import ATTENTION, ElementwiseOp
from packager.topi.registry import Kind, Trait, has_trait, kind_of, may_fail

_MAX_CHAIN_OPS = 12
_SMALL_COPY = 1 << 18  # floats


def recognize_attention(graph: Graph, device: Device) -> Graph:
    matcher = _AttentionMatcher(graph, device)
    found = {last: nodes for nodes, last in filter(None, map(matcher.attention, graph.nodes))}
    return graph.rewritten(part for node in graph.nodes for part in found.get(node, [node]))


@dataclass(frozen=True)
class _ElementwiseChain:
    """Elementwise operators, in order, that lead from `start` to a value of its type."""

    start: Value
    nodes: Sequence[Node] = ()

    def as_attribute(self, inputs: list[Value]) -> tuple[ElementwiseOp, ...]:
        """Adds what else they read to `inputs`."""
        results, ops = [self.start], []

        def number(value: Value) -> int:
            if value in results:
                return results.index(value) - len(results)
            inputs.append(value)
            return len(inputs) - 1

        for node in map(_without_division, self.nodes):
            operands = tuple(value and number(value) for value in node.inputs)
            ops.append((node.op, tuple(sorted(node.attrs.items())), operands))
            results.append(node.output)
        return tuple(ops)


def _without_division(node: Node) -> Node:
    """Dividing every score by a constant is slow, and multiplying differs by a rounding."""
    divisor = node.operands[-1].data
    if node.op != "Div" or divisor is None or divisor.size > 1 or divisor.dtype != np.float32:
        return node
    if not 1e-30 < abs(divisor.item()) < 1e30:
        return node
    factor = Value.constant(node.operands[1].name, np.asarray(1 / divisor))
    return replace(node, op="Mul", inputs=(node.inputs[0], factor))


class _AttentionMatcher:
    def __init__(self, graph: Graph, device: Device) -> None:
        self._uses, self._device = Uses(graph), device
        self._order = {node: number for number, node in enumerate(graph.nodes)}

    def attention(self, matmul: Node) -> tuple[list[Node], Node] | None:
        """The nodes for the attention that starts at a MatMul, and the node that they replace."""
        if matmul.op != "MatMul" or not _is_worthwhile(matmul):
            return None
        found = self._chain_from(matmul.output)
        if found is None or not is_row_softmax(found[1]):
            return None
        on_scores, softmax = found
        found = self._chain_from(softmax.output)
        if found is None or found[1].op != "MatMul":
            return None
        on_weights, last = found
        values, shape = last.operands[1], last.output.shape
        if values in (softmax.output, *(node.output for node in on_weights.nodes)):
            return None
        if len(values.shape) < 2 or not values.type.size or shape[:-1] != softmax.output.shape[:-1]:
            return None

        # Each thread copies a head's keys and values, which must not outweigh what it saves.
        copied = values.shape[-2] * (matmul.operands[0].shape[-1] + shape[-1])
        is_large = sizes.upper(copied) > max(_SMALL_COPY, sizes.upper(matmul.output.type.size))
        if on_cpu(self._device) and is_large and sizes.lower(shape[-2]) >= FEW_QUERIES:
            return None

        if sizes.is_ranged((matmul.operands[0].shape[-1], shape[-1])):
            return None  # the template unrolls a head's channels

        perm = tuple(range(len(shape)))
        after = self._uses.only_reader(last.output)
        if after and after.op == "Transpose" and permutation(after)[-1] == perm[-1]:
            last, perm = after, permutation(after)  # so that joining the heads needs no copy
        on_queries, on_keys = map(self._scaling_of, matmul.operands)
        keys = self._untransposed(on_keys.start)
        if keys is None and sizes.upper(shape[-2]) < FEW_QUERIES:
            return None  # it would copy the keys, to multiply each just once
        inputs, added = [on_queries.start, on_keys.start, values], Replacement(matmul)
        group = 1
        if (
            keys
            and _swaps_last_axes(self._uses.producers[on_keys.start])
            and (sources := self._unrepeated(keys, values, shape[:-2]))
        ):
            group, (*outer, rows, columns) = shape[-3] // sources[0].shape[-3], range(len(shape))
            inputs[1:] = (
                added.add("Transpose", sources[0], perm=(*outer, columns, rows)),
                sources[1],
            )
        attrs = {
            "on_queries": on_queries.as_attribute(inputs),
            "on_keys": on_keys.as_attribute(inputs),
            "on_scores": on_scores.as_attribute(inputs),
            "on_weights": on_weights.as_attribute(inputs),
            "perm": perm,
            **({"group": group} if group > 1 else {}),
        }
        fused = Node(ATTENTION, softmax.name, tuple(inputs), last.outputs, attrs)
        has_template = any(each.needs(fused) for each in self._device.plain_templates)
        return ([*added.nodes, fused], last) if has_template else None

    def _untransposed(self, keys: Value) -> Value | None:
        """The keys with a row for each, if they come so. Their other axes may be reordered."""
        node = self._uses.producers.get(keys)
        is_found = node and node.op == "Transpose" and permutation(node)[-2] == len(keys.shape) - 1
        return node.operands[0] if node and is_found else None

    def _unrepeated(self, keys: Value, values: Value, heads: Sequence[int]) -> list[Value]:
        """What grouped-query attention repeats head by head, if both are such repeats."""
        sources = [x for each in (keys, values) if (x := self._repeated_in(each))]
        is_found = len(sources) == 2 and sources[0].shape[:-2] == sources[1].shape[:-2]
        return sources if is_found and keys.shape[:-2] == values.shape[:-2] == heads else []

    def _repeated_in(self, value: Value) -> Value | None:
        """From [..., heads, 1, rows, columns], expanded along the 1 and reshaped."""
        nodes = []
        source = value
        for trait in (Trait.RESHAPE, Trait.REPEATS, Trait.RESHAPE):
            node = self._uses.producers.get(source)
            if node is None or not has_trait(node, trait) or len(node.operands) > 1:
                return None
            nodes.append(node)
            source = node.operands[0]
        if len(value.shape) < 3 or len(source.shape) != len(value.shape):
            return None
        (*batch, heads, rows, columns), total = source.shape, value.shape[-3]
        if sizes.is_ranged((heads, total)):
            return None
        expected = [(*batch, heads, n, rows, columns) for n in (1, total // heads)]
        is_repeat = [nodes[1].operands[0].shape, nodes[1].output.shape] == expected
        return source if is_repeat and value.shape == (*batch, total, rows, columns) else None

    def _chain_from(self, start: Value) -> tuple[_ElementwiseChain, Node] | None:
        """The elementwise chain after a value, if one other node is all that reads any of them."""
        ops: list[Node] = []
        ends: set[Node] = set()
        values = [start]
        for value in values:
            if value in self._uses.outputs:
                return None
            for reader in self._uses.readers[value]:
                if not _joins_chain(reader, start):
                    ends.add(reader)
                elif reader not in ops:
                    ops.append(reader)
                    values.append(reader.output)
                if len(ops) > _MAX_CHAIN_OPS:
                    return None
        if len(ends) != 1:
            return None
        ops.sort(key=self._order.__getitem__)
        (end,), result = ends, ops[-1].output if ops else start
        if end.inputs[0] is not result or result.type != start.type:
            return None
        return _ElementwiseChain(start, ops), end

    def _scaling_of(self, value: Value) -> _ElementwiseChain:
        node = self._uses.producers.get(value)
        if node and node.op in ("Mul", "Div") and self._uses.only_reader(value):
            for scaled, factor in (node.operands, node.operands[::-1]):
                if scaled.type == value.type and factor.type.size == 1 and factor is not scaled:
                    return _ElementwiseChain(scaled, [node])
        return _ElementwiseChain(value)


def _is_worthwhile(matmul: Node) -> bool:
    operands = matmul.operands
    return (
        all(v.dtype is DType.FLOAT32 and len(v.shape) > 1 and v.type.size for v in operands)
        and sizes.lower(matmul.output.shape[-1]) > 0
    )


def _swaps_last_axes(transpose: Node) -> bool:
    *outer, rows, columns = range(len(transpose.output.shape))
    return permutation(transpose) == (*outer, columns, rows)


def _joins_chain(node: Node, start: Value) -> bool:
    return (
        kind_of(node) is Kind.ELEMENTWISE
        and len(node.outputs) == 1
        and node.output.shape == start.shape
        and not may_fail(node)
    )
