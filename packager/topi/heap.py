"""A binary heap in a thread's scratch, for the routines that rank elements."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr, Index
from packager.kernel.memory import View


class Entry(NamedTuple):
    value: Expr
    source: Expr  # its position among the elements


def is_greater(a: Expr, b: Expr) -> Expr:
    """NaN is the greatest value, as in numpy and PyTorch."""
    return ~(a <= b) & ~e.is_nan(b)


def ranks_before(a: Entry, b: Entry, *, largest: bool) -> Expr:
    """Of equals, the earlier comes first."""

    def beats(one: Expr, other: Expr) -> Expr:
        return is_greater(one, other) if largest else is_greater(other, one)

    return beats(a.value, b.value) | (~beats(b.value, a.value) & (a.source < b.source))


@dataclass(frozen=True)
class Heap:
    """The entry that ranks last is at its root."""

    k: Kernel
    values: View
    sources: View
    outranks: Callable[[Entry, Entry], Expr]

    @staticmethod
    def of(k: Kernel, room: int, dtype: DType, outranks: Callable[[Entry, Entry], Expr]) -> Heap:
        return Heap(k, k.scratch([room], dtype), k.scratch([room], DType.INDEX), outranks)

    def __getitem__(self, slot: Index) -> Entry:
        return Entry(*(self.k.load(view.buffer, slot) for view in (self.values, self.sources)))

    def __setitem__(self, slot: Index, entry: Entry) -> None:
        self.k.store(self.values.buffer, slot, entry.value)
        self.k.store(self.sources.buffer, slot, entry.source)

    def sink(self, entry: Entry, start: Index, size: Index) -> None:
        """Put `entry` in place of slot `start`, or as far below it as it belongs."""
        k = self.k
        hole = k.local(e.index(start))
        with k.loop(sizes.upper(self.values.shape[0]).bit_length() - 1):
            slot = k.get(hole)
            left = 2 * slot + 1
            with k.when(left < size):
                right = e.minimum(left + 1, size - 1)
                worse = e.select(self.outranks(self[left], self[right]), right, left)
                child = self[worse]
                with k.when(self.outranks(entry, child)):
                    self[slot] = child
                    k.set(hole, worse)
        self[k.get(hole)] = entry

    def build(self, size: Index, entry_for: Callable[[Expr], Entry]) -> None:
        with self.k.loop(size) as step:
            slot = size - 1 - step  # the leaves first
            self.sink(entry_for(slot), slot, size)

    def drop_root(self, remaining: Index) -> None:
        self.sink(self[remaining], 0, remaining)
