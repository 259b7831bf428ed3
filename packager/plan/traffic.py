"""The bytes that a kernel call must move, for its roofline."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from packager.ir.graph import Node, Value
from packager.ir.sizes import typical
from packager.plan.plan import Address, Region
from packager.plan.weights import PackedWeights
from packager.topi.registry import Kind, kind_of
from packager.topi.workload import distinct_inputs


def traffic(node: Node, addresses: tuple[Address, ...], weights: PackedWeights) -> tuple[int, int]:
    """Of weights, as they are packed, and of other tensors."""
    readers: defaultdict[Value, list[Node]] = defaultdict(list)
    for member in node.members:
        for value in distinct_inputs(member):
            readers[value].append(member)
    of_weights = of_tensors = 0
    for value, address in zip((*distinct_inputs(node), *node.outputs), addresses, strict=False):
        size = typical(value.type.nbytes)
        if address.region is Region.PARAMS:
            of_weights += _used(readers, value, weights.bytes_at.get(typical(address.offset), size))
        else:
            of_tensors += _used(readers, value, size)
    return of_weights, of_tensors


def _used(readers: Mapping[Value, Sequence[Node]], value: Value, size: int) -> int:
    """All of an argument, unless the kernel only picks from it, as Gather does."""
    picked = _picked(readers, value)
    return size if picked is None else min(size, picked * value.dtype.size)


def _picked(readers: Mapping[Value, Sequence[Node]], value: Value) -> int | None:
    nodes = readers.get(value)
    if not nodes or any(kind_of(node) is not Kind.MOVEMENT for node in nodes):
        return None
    whole = [(node.output, typical(node.output.type.size)) for node in nodes]
    return sum(min(_picked(readers, output) or size, size) for output, size in whole)
