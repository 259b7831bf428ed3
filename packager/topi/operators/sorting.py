"""TopK, with a heap of the best elements so far: n log k steps for each line."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.ir.graph import TensorType
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr, Index
from packager.kernel.memory import View
from packager.topi.arguments import require_all, sole_number
from packager.topi.registry import Kind, operator
from packager.topi.routine import positions, put, read, tasks
from packager.topi.tensor import Position, Routine, Tensor, placed


class _Entry(NamedTuple):
    value: Expr
    source: Expr  # its position in the line


@dataclass(frozen=True)
class _Heap:
    """A binary heap with the entry that ranks last at its root."""

    k: Kernel
    values: View
    sources: View
    largest: bool

    def __getitem__(self, slot: Index) -> _Entry:
        return _Entry(*(self.k.load(view.buffer, slot) for view in (self.values, self.sources)))

    def __setitem__(self, slot: Index, entry: _Entry) -> None:
        self.k.store(self.values.buffer, slot, entry.value)
        self.k.store(self.sources.buffer, slot, entry.source)

    def outranks(self, a: _Entry, b: _Entry) -> Expr:
        """NaN is the greatest value, as in numpy and PyTorch. Of equals, the earlier wins."""

        def beats(one: Expr, other: Expr) -> Expr:
            high, low = (one, other) if self.largest else (other, one)
            return ~(high <= low) & ~e.is_nan(low)

        return beats(a.value, b.value) | (~beats(b.value, a.value) & (a.source < b.source))

    def sink(self, entry: _Entry, start: Index, size: Index) -> None:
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


def _write_line(
    heap: _Heap, x: Tensor, along: int, line: Position, outputs: Sequence[View]
) -> None:
    k, (count,) = heap.k, heap.values.shape

    def candidate(source: Expr) -> _Entry:
        return _Entry(read(k, x[placed(line, [along], [source])]), source)

    with k.loop(count) as step:
        slot = count - 1 - step  # the leaves first
        heap.sink(candidate(slot), slot, count)
    with k.loop(x.shape[along], count) as source:
        entry = candidate(source)
        with k.when(heap.outranks(entry, heap[0])):
            heap.sink(entry, 0, count)
    with k.loop(count) as step:
        rank = count - 1 - step
        for output, part in zip(outputs, heap[0], strict=False):
            put(k, output, placed(line, [along], [rank]), part)
        heap.sink(heap[rank], 0, rank)


@operator("TopK", kind=Kind.OPAQUE)
def top_k(
    x: Tensor, *, k: int | Sequence[int], axis: int = -1, largest: int = 1, sorted: int = 1
) -> Routine:
    """The result is sorted whether or not that is asked for."""
    along, count = x.axis(axis), sole_number(k, "k")
    misfit = f"it cannot pick {count} along axis {axis} of {x.type}"
    require_all((count >= 0, count <= x.shape[along]), misfit)
    lines, shape = ((*x.shape[:along], n, *x.shape[along + 1 :]) for n in (1, count))

    def write(kernel: Kernel, outputs: Sequence[View]) -> None:
        values, sources = (kernel.scratch([count], t) for t in (x.dtype.arithmetic, DType.INDEX))
        heap = _Heap(kernel, values, sources, bool(largest))
        for box in tasks(kernel, lines, 4 * x.size * sizes.upper(count).bit_length()):
            for i in positions(kernel, box.shape):
                _write_line(heap, x, along, box.at(i), outputs)

    return Routine((TensorType(x.dtype, shape), TensorType(DType.INT64, shape)), write)
