"""Stores a register tile through the epilogue. `position` maps its row and column to C's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Index
from packager.topi.cpu.epilogue import Epilogue, Result
from packager.topi.cpu.gemm import Accumulators

OutputPosition: TypeAlias = Callable[[Index, Index], Sequence[Index]]


def prefetch_tile(
    k: Kernel, epilogue: Epilogue, rows: int, counts: Sequence[int], position: OutputPosition
) -> None:
    for row in range(rows):
        for column in range(0, e.index(sum(counts)).high, epilogue.line):
            epilogue.prefetch(position(row, column))


def store_tile(
    k: Kernel,
    epilogue: Epilogue,
    acc: Accumulators,
    counts: Sequence[int],
    position: OutputPosition,
) -> None:
    rows, vectors = range(acc.rows), range(acc.vectors)
    if epilogue.is_planar:
        for n, count in enumerate(counts):
            epilogue.store_row(position(0, n * k.lanes), [acc.get(row, n) for row in rows], count)
        return
    if not epilogue.is_long:
        for row in rows:
            for n, count in enumerate(counts):
                epilogue.store(position(row, n * k.lanes), acc.get(row, n), count)
        return
    # A long epilogue needs the registers, so the tile is spilled and finished in a loop.
    saved = k.stack((len(rows), len(vectors), k.lanes), acc.dot.sums)
    for row in rows:
        for n in vectors:
            k.store(saved.buffer, saved.offset((row, n, 0)), acc.get(row, n))

    def finish(first: Index, count: int) -> None:
        epilogue.store_all([
            Result(
                position(first + row, n * k.lanes),
                k.load(saved.buffer, saved.offset((first + row, n, 0)), k.lanes),
                lanes,
            )
            for row in range(count)
            for n, lanes in enumerate(counts)
        ])  # fmt: skip

    each = min(len(rows), max(1, epilogue.at_once // len(vectors)))
    with k.loop(len(rows) // each) as trip:
        finish(trip * each, each)
    if rest := len(rows) % each:
        finish(len(rows) - rest, rest)
