"""Splits a large instance or group normalisation of a channels-last image into steps.

As one operator it has a task for each vector of channels, which walks the whole image three times
and uses part of each cache line. Split, each row's moments are taken while it is in cache, and the
rest is elementwise.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.ir.graph import Graph, Node, Value
from packager.ir.layout import is_innermost, with_innermost
from packager.kernel.sums import MAX_FLOAT32_REDUCTION_TERMS
from packager.passes.replacement import Replacement
from packager.topi.common.convolution import CHANNELS
from packager.topi.operators.partial_moments import CHANNEL_MOMENTS, NORMALIZING_TERMS, ROW_MOMENTS
from packager.topi.registry import Trait, has_trait

_LONG_ROW = 32  # elements: the moments of shorter rows would be a large tensor themselves


def split_statistics(graph: Graph) -> Graph:
    producers = graph.producers()
    return graph.rewritten(part for node in graph.nodes for part in _split(node, producers))


def _normalization(node: Node, producers: Mapping[Value, Node]) -> tuple[Node, Value] | None:
    """The InstanceNormalization that a node ends, and its image. Groups come as a reshape."""
    if node.op == "InstanceNormalization":
        return node, node.operands[0]
    norm = producers.get(node.operands[0]) if has_trait(node, Trait.RESHAPE) else None
    if norm is None or norm.op != "InstanceNormalization":
        return None
    grouping = producers.get(norm.operands[0])
    if grouping is None or not has_trait(grouping, Trait.RESHAPE):
        return None
    x, (batch, groups, *_) = grouping.operands[0], norm.output.shape
    is_undone = x.type == node.output.type and len(x.shape) > 2 and x.shape[0] == batch
    return (norm, x) if is_undone and groups and x.shape[CHANNELS] % groups == 0 else None


def _suits(x: Value) -> bool:
    return (
        x.dtype is DType.FLOAT32
        and len(x.shape) > 3
        and not sizes.is_ranged(x.shape[CHANNELS])
        and x.shape[CHANNELS] > 1
        and is_innermost(CHANNELS, x.layout, x.shape)
        and all(sizes.lower(extent) > 0 for extent in x.shape[2:])
        and sizes.typical(math.prod(x.shape[2:])) > MAX_FLOAT32_REDUCTION_TERMS
    )


def _split(node: Node, producers: Mapping[Value, Node]) -> list[Node]:
    found = _normalization(node, producers)
    if found is None or not _suits(found[1]):
        return [node]
    (norm, x), new = found, Replacement(node)
    rank = len(x.shape)
    long = (n for n in range(3, rank) if sizes.typical(math.prod(x.shape[n:])) >= _LONG_ROW)
    rows = new.add(ROW_MOMENTS, x, axis=max(long, default=3), **norm.attrs)
    channels = new.add(CHANNEL_MOMENTS, rows)
    middle, gain, shift = new.add_several(
        3, NORMALIZING_TERMS, channels, *norm.operands[1:], rank=rank, **norm.attrs
    )
    half = new.add("Mul", x, new.constant(0.5, x.dtype))
    result = new.add("Add", new.add("Mul", new.add("Sub", half, middle), gain), shift)
    nodes = new.giving(result)
    laid_out = {
        value: replace(value, layout=with_innermost(CHANNELS, len(value.shape)))
        for each in nodes[:-1]
        for value in each.outputs
    }
    return [each.substitute(laid_out) for each in nodes]
