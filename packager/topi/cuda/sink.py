"""Stores a GEMM's accumulators: through the epilogue, or as partial sums."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from packager.kernel import expr as e
from packager.kernel.expr import Expr, Index
from packager.kernel.gpu.builder import GpuKernel
from packager.kernel.gpu.team import Team
from packager.kernel.memory import View
from packager.kernel.sums import BlockedSums
from packager.topi.cuda.epilogue import Epilogue, Store
from packager.topi.cuda.tiles import Tiles
from packager.topi.tensor import Position

_MAX_UNROLLED = 32  # parts of a sum


@dataclass(frozen=True)
class Sink:
    width: int  # of the vectors that it takes, which divides the number of columns
    # Given a vector's matrix, row and column: starts any loads, and returns what stores the sums.
    begin: Callable[[GpuKernel, Expr, Expr, Expr], Store]
    instructions: int = 0  # for each element
    column_loads: int = 0  # that all rows share
    element_loads: int = 0

    @staticmethod
    def through(epilogue: Epilogue, position: Callable[[Expr, Expr, Expr], Position]) -> Sink:
        return Sink(
            epilogue.width,
            lambda k, *at: epilogue.begin(k, position(*at), epilogue.width),
            epilogue.operations,
            epilogue.channel_loads,
            epilogue.element_loads,
        )

    @staticmethod
    def into(view: View, width: int, *outer: Expr) -> Sink:
        """The view's last three axes are the matrices', and `outer` is the place in the others."""
        return Sink(
            width, lambda k, *at: functools.partial(k.store, view.buffer, view.offset(outer + at))
        )


@dataclass(frozen=True)
class _OutputVector:
    """One of a thread's vectors."""

    place: tuple[Expr, Expr]  # among the rows of its pass
    is_own: Expr
    store: Store


class Finisher:
    """Passes a block's sums through shared memory, to add the slices and coalesce the stores."""

    def __init__(
        self,
        tiles: Tiles,
        team: Team,
        sink: Sink,
        origin: tuple[Expr, Expr, Expr],
        shape: tuple[int, int],
        passes: int,
    ) -> None:
        """`origin` is the block's matrix, row and column, and `shape` that of a whole matrix."""
        self._tiles, self._team, self._sink, self._shape = tiles, team, sink, shape
        self._matrix, top, self._left = origin
        self._rows = tiles.schedule.rows // passes
        self._firsts = [top + part * self._rows for part in range(passes)]
        self._passes: list[Iterable[_OutputVector]] = list(map(self._outputs, self._firsts))

    def _outputs(self, first: Expr) -> Iterator[_OutputVector]:
        width, (rows, columns) = self._sink.width, self._shape
        vectors = self._tiles.schedule.columns // width
        for item, is_own in self._team.distribute(self._rows * vectors):
            # Beyond the edge, threads store the last element again. With no branch between
            # them, the loads of all trips are in flight at once.
            row = e.minimum(first + item // vectors, rows - 1)
            column = e.minimum(self._left // width + item % vectors, columns // width - 1) * width
            store = self._sink.begin(self._team.k, self._matrix, row, column)
            yield _OutputVector((row - first, column - self._left), is_own, store)

    def load_early(self) -> None:
        """Start the sink's loads now. A thread must have few enough trips to unroll them."""
        self._passes = [list(outputs) for outputs in self._passes]

    def finish(self) -> None:
        tiles, k, s = self._tiles, self._tiles.k, self._tiles.schedule
        groups = tiles.groups // len(self._passes)
        for part, (first, outputs) in enumerate(zip(self._firsts, self._passes, strict=True)):
            k.release_shared()
            staged = k.shared((s.slices, self._rows, s.columns + tiles.paddings[2]))
            for group in range(part * groups, (part + 1) * groups):
                for row, column, sums in tiles.results(group):
                    offset = staged.offset((tiles.slice, row - part * self._rows, column))
                    k.store(staged.buffer, offset, sums)
            k.barrier()
            with k.when(first < self._shape[0]):
                for output in outputs:
                    with k.when(output.is_own):
                        output.store(total_of(k, staged, output.place, self._sink.width))


def total_of(k: GpuKernel, parts: View, position: tuple[Index, ...], width: int) -> Expr:
    """The sum over the first axis."""
    count = parts.shape[0]

    def part(number: Index) -> Expr:
        return k.load(parts.buffer, parts.offset((number, *position)), width)

    if count <= _MAX_UNROLLED:
        return functools.reduce(operator.add, list(map(part, range(count))))
    total = k.local(part(0))
    blocks = BlockedSums(k, [total], count)
    with k.loop(count, 1) as number:
        k.set(total, k.get(total) + part(number))
        blocks.count(1)
    return blocks.total(total)
