"""One kernel for calls that differ only in a size or a number, as a detector's classes do."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from packager.ir.sizes import Measured, renamed
from packager.topi.registry import OPERATORS, Kind
from packager.topi.workload import Workload

_MANY = 16  # kernels that differ in a number, before it is better read than compiled in


class Renaming(NamedTuple):
    read: Measured  # by the kernel
    meant: Measured  # by the call


def with_shared_size(
    workload: Workload, firsts: dict[object, Measured]
) -> tuple[Workload, Renaming | None]:
    """`firsts` collects the first size of each range."""
    match workload.dimensions:
        case [Measured(joint=None) as own]:
            first = firsts.setdefault((own.low, own.high, own.typical), own)
            if first is not own:
                return renamed(workload, own, first), Renaming(first, own)
    return workload, None


def without_numbers(workloads: Sequence[Workload]) -> dict[Workload, Workload]:
    """For those that are many, and only move elements: the same with no scalar in the code."""
    alike: defaultdict[Workload, set[Workload]] = defaultdict(set)
    for each in workloads:
        is_movement = all(OPERATORS[stage.op].kind is Kind.MOVEMENT for stage in each.stages)
        if is_movement and any(argument.scalar for argument in each.inputs):
            inputs = tuple(replace(argument, scalar=None) for argument in each.inputs)
            alike[replace(each, inputs=inputs)].add(each)
    return {each: plain for plain, many in alike.items() if len(many) >= _MANY for each in many}
