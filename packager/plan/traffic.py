"""The bytes that a kernel call must move, for its roofline."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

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
            of_weights += _used(
                readers[value], value, weights.bytes_at.get(typical(address.offset), size)
            )
        else:
            of_tensors += _used(readers[value], value, size)
    return of_weights, of_tensors


def _used(readers: Sequence[Node], value: Value, size: int) -> int:
    """All of an argument, unless the kernel only picks from it, as Gather does."""
    if readers and all(kind_of(reader) is Kind.MOVEMENT for reader in readers):
        return min(
            size, sum(typical(reader.output.type.size) for reader in readers) * value.dtype.size
        )
    return size
