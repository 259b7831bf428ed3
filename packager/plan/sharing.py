"""What the lowerings of one model for several shapes have in common: their weights."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from packager.ir.graph import Graph, TensorType
from packager.plan.storage import KernelCall
from packager.plan.weights import digest_of
from packager.topi.selection import needs_of
from packager.topi.workload import Workload

_WeightKey: TypeAlias = tuple[str, TensorType]


class WeightPool:
    """Holds each weight in memory once, however many shapes have read it."""

    def __init__(self) -> None:
        self._seen: dict[_WeightKey, np.ndarray] = {}

    def share(self, graph: Graph) -> None:
        for value in graph.values():
            if value.data is not None:
                first = self._seen.setdefault((value.name, value.type), value.data)
                if first is value.data or digest_of(first) == digest_of(value.data):
                    value.data = first


def groups_sharing_weights(calls: Iterable[KernelCall]) -> list[tuple[Workload, ...]]:
    """All the workloads. Those in a group need one algorithm, or weights would be packed twice."""
    group_of: dict[Workload, list[Workload]] = {}
    first_reader: dict[_WeightKey, Workload] = {}
    for call in calls:
        group_of.setdefault(call.workload, [call.workload])
        for key in _packed_weights(call):
            group, own = (
                group_of[first_reader.setdefault(key, call.workload)],
                group_of[call.workload],
            )
            if own is not group:
                group += own
                group_of.update(dict.fromkeys(own, group))
    return list(map(tuple, {id(group): group for group in group_of.values()}.values()))


def _packed_weights(call: KernelCall) -> list[_WeightKey]:
    slots = ((m, needs_of(m).packed_input) for m in call.node.members if m.algorithms)
    values = (member.inputs[slot] for member, slot in slots if slot is not None)
    return [(value.name, value.type) for value in values if value and value.data is not None]
