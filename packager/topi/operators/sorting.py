"""TopK and Unique, with a heap: n log k steps for each line, and n log n."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.ir.graph import TensorType
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr
from packager.kernel.memory import View
from packager.topi.arguments import require_all, sole_number
from packager.topi.heap import Entry, Heap, is_greater, ranks_before
from packager.topi.registry import Kind, operator
from packager.topi.routine import positions, put, read, tasks
from packager.topi.tensor import Position, Routine, Tensor, placed

DISTINCT_ROWS = "DistinctRows"


def _write_line(heap: Heap, x: Tensor, along: int, line: Position, outputs: Sequence[View]) -> None:
    k, (count,) = heap.k, heap.values.shape

    def candidate(source: Expr) -> Entry:
        return Entry(read(k, x[placed(line, [along], [source])]), source)

    heap.build(count, candidate)
    with k.unless_zero(count), k.loop(x.shape[along], count) as source:
        entry = candidate(source)
        with k.when(heap.outranks(entry, heap[0])):
            heap.sink(entry, 0, count)
    with k.loop(count) as step:
        rank = count - 1 - step
        for output, part in zip(outputs, heap[0], strict=False):
            put(k, output, placed(line, [along], [rank]), part)
        heap.drop_root(rank)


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
        outranks = functools.partial(ranks_before, largest=bool(largest))
        heap = Heap.of(kernel, count, x.dtype.arithmetic, outranks)
        for box in tasks(kernel, lines, 4 * x.size * sizes.upper(count).bit_length()):
            for i in positions(kernel, box.shape):
                _write_line(heap, x, along, box.at(i), outputs)

    return Routine((TensorType(x.dtype, shape), TensorType(DType.INT64, shape)), write)


def _element(k: Kernel, rows: Tensor, row: Expr, column: Expr | int) -> Expr:
    value = rows[row, column]
    return read(k, e.cast(value, DType.UINT8) if value.dtype is DType.BOOL else value)


def _comparison(k: Kernel, rows: Tensor, a: Entry, b: Entry) -> Expr:
    """-1, 0 or 1, by the first element in which two rows differ. An entry holds the very first."""

    def sign(x: Expr, y: Expr) -> Expr:
        return e.cast(is_greater(x, y), DType.INT32) - e.cast(is_greater(y, x), DType.INT32)

    result = k.local(sign(a.value, b.value))
    with k.when(e.equal(k.get(result), 0)), k.loop(rows.shape[1], 1) as column:
        so_far = k.get(result)
        here = sign(*(_element(k, rows, each.source, column) for each in (a, b)))
        k.set(result, e.select(e.equal(so_far, 0), here, so_far))
    return k.get(result)


def _heapsort(k: Kernel, rows: Tensor) -> Heap:
    """Rising, and equal rows by their positions."""
    length, dtype = rows.shape[0], rows.dtype.arithmetic

    def outranks(a: Entry, b: Entry) -> Expr:
        order = _comparison(k, rows, a, b)
        return (order < 0) | (e.equal(order, 0) & (a.source < b.source))

    heap = Heap.of(k, length, DType.UINT8 if dtype is DType.BOOL else dtype, outranks)
    heap.build(length, lambda row: Entry(_element(k, rows, row, 0), row))
    with k.loop(length) as step:
        last, rank = heap[0], length - 1 - step
        heap.drop_root(rank)
        heap[rank] = last
    return heap


@operator(DISTINCT_ROWS, kind=Kind.OPAQUE)
def distinct_rows(rows: Tensor, *, sorted: int) -> Routine:
    """Unique's indices, inverse and counts, and then how many of the first and last are filled."""
    length = rows.shape[0]
    require_all([rows.shape[1] > 0], f"the slices of {rows.type} are empty")

    def write(k: Kernel, outputs: Sequence[View]) -> None:
        firsts, inverse, counts, total = outputs
        heap = _heapsort(k, rows)
        # For each row, the first that equals it. For those, how many do, and their place.
        leaders, sizes_, places = (k.scratch([length], DType.INDEX).buffer for _ in range(3))
        leader = k.local(e.index(0))
        with k.loop(length) as rank:
            entry = heap[rank]
            differs = ~e.equal(_comparison(k, rows, entry, heap[e.maximum(rank - 1, 0)]), 0)
            with k.when(differs | e.equal(rank, 0)):
                k.set(leader, entry.source)
                k.store(sizes_, entry.source, e.index(0))
            first = k.get(leader)
            k.store(leaders, entry.source, first)
            k.store(sizes_, first, k.load(sizes_, first) + 1)
        found = k.local(e.index(0))
        with k.loop(length) as step:
            row = heap[step].source if sorted else step
            first = k.load(leaders, row)
            with k.when(e.equal(first, row)):
                place = k.get(found)
                k.store(places, row, place)
                put(k, firsts, [place], row)
                put(k, counts, [place], k.load(sizes_, row))
                k.set(found, place + 1)
            put(k, inverse, [row], k.load(places, first))
        put(k, total, (), k.get(found))

    return Routine((*[TensorType(DType.INT64, (length,))] * 3, TensorType(DType.INT64, ())), write)
