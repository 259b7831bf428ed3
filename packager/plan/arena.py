"""Plans the arena: tensors that are never alive together share memory."""

from __future__ import annotations

import bisect
import heapq
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from packager.ir.limits import ARENA
from packager.ir.sizes import measured_in, upper
from packager.plan.plan import ALIGNMENT, ArenaBlock, Region
from packager.plan.storage import Allocation, KernelCall


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _lifetimes(calls: Sequence[KernelCall]) -> dict[Allocation, tuple[int, int]]:
    """The first and last step. What goes into a loop or comes out of it lives all through it."""
    spans: dict[Allocation, tuple[int, int]] = {}
    for number, call in enumerate(calls):
        for allocation in (placement.allocation for placement in call.placements):
            if allocation.region is Region.ARENA:
                spans[allocation] = spans.get(allocation, (number,))[0], number
    for end, call in enumerate(calls):  # so an inner loop comes before the one around it
        if (start := call.control.back_to) is not None:
            used = {p.allocation for each in calls[start : end + 1] for p in each.placements}
            for allocation in used & spans.keys():
                first, last = spans[allocation]
                if first < start or last > end:
                    spans[allocation] = min(first, start), max(last, end)
    return spans


def plan_arena(calls: Sequence[KernelCall]) -> tuple[dict[Allocation, int], int]:
    """Each allocation's offset, and the arena's size, in bytes."""
    spans = _lifetimes(calls)
    lengths = {each: aligned(upper(each.value.type.nbytes)) for each in spans}
    offsets: dict[Allocation, int] = {}
    beginnings: defaultdict[int, list[Allocation]] = defaultdict(list)
    endings: defaultdict[int, list[Allocation]] = defaultdict(list)
    for allocation, (first, last) in spans.items():
        beginnings[first].append(allocation)
        endings[last].append(allocation)
    free = _FreeList(lengths.values())
    for number in range(len(calls)):
        for allocation in beginnings.pop(number, ()):
            offsets[allocation] = free.take(lengths[allocation])
        for allocation in endings.pop(number, ()):
            free.release(offsets[allocation], lengths[allocation])
    size = max((offsets[allocation] + length for allocation, length in lengths.items()), default=0)
    largest = " at the top of the range" * any(call.workload.is_ranged for call in calls)
    ARENA.check(size, f"the tensors between the model's kernels take {{}}{largest}")
    return offsets, size


def arena_blocks(
    calls: Sequence[KernelCall], offsets: Mapping[Allocation, int]
) -> dict[Allocation, ArenaBlock]:
    spans = _lifetimes(calls)
    return {
        each: ArenaBlock(offset, aligned(_reserved(each.value.type.nbytes)), *spans[each])
        for each, offset in sorted(offsets.items(), key=lambda item: item[1])
    }


def _reserved(size: int) -> int:
    """A run places its blocks before it has measured anything."""
    return upper(size) if measured_in(size) else size


class _FreeList:
    """First fit, which keeps reusing the memory that is in cache.

    The gaps are segregated by the longest request that they fit, so no search goes through them.
    """

    def __init__(self, requests: Iterable[int]) -> None:
        lengths = [0, *requests]
        self._classes = sorted(set(lengths))
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        # By class. A gap that has been taken or merged stays until it comes to the top.
        self._heaps: dict[int, list[tuple[int, int]]] = {}
        self._add(0, sum(lengths))

    def take(self, length: int) -> int:
        if not length:
            return 0
        fitting = [self._lowest(longest) for longest in list(self._heaps) if longest >= length]
        start, end = min(filter(None, fitting))
        self._remove(start, end)
        self._add(start + length, end)
        return start

    def release(self, start: int, length: int) -> None:
        if not length:
            return
        end = start + length
        low, high = self._start_of.get(start, start), self._end_of.get(end, end)
        self._remove(low, start)
        self._remove(end, high)
        self._add(low, high)

    def _lowest(self, longest: int) -> tuple[int, int] | None:
        heap = self._heaps[longest]
        while heap:
            start, end = heap[0]
            if self._end_of.get(start) == end:
                return start, end
            heapq.heappop(heap)
        del self._heaps[longest]
        return None

    def _add(self, start: int, end: int) -> None:
        if start < end:
            self._end_of[start], self._start_of[end] = end, start
            longest = self._classes[bisect.bisect(self._classes, end - start) - 1]
            heapq.heappush(self._heaps.setdefault(longest, []), (start, end))

    def _remove(self, start: int, end: int) -> None:
        if start < end:
            del self._end_of[start], self._start_of[end]
