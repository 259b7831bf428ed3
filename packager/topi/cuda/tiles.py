"""Multiplies tiles in shared memory into accumulators, with FMAs or on tensor cores.

A is contiguous along K, and B along N. Rows are padded by one widest access, to avoid bank
conflicts.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.expr import Expr, Index
from packager.kernel.gpu.builder import GpuKernel
from packager.kernel.gpu.hardware import WARP
from packager.kernel.lanes import lanes_of, packed
from packager.kernel.memory import View
from packager.target.description import Gpu

_ZERO = e.const(0, DType.FLOAT32)
_MMA_LATENCY = 35  # cycles between two `mma.sync` into the same accumulators


@dataclass(frozen=True)
class GemmSchedule:
    rows: int  # of a block's tile
    columns: int
    depth: int  # K of one step
    unit_rows: int  # of the tile of a thread, or with tensor cores of a warp
    unit_columns: int
    slices: int  # sliced-K: groups of threads that split each step
    stages: int = 1  # steps that shared memory holds
    splits: int = 1  # split-K: blocks that split the steps; a further launch adds their sums

    @property
    def units(self) -> tuple[int, int, int]:
        return self.slices, self.rows // self.unit_rows, self.columns // self.unit_columns


class Tiles(ABC):
    """One thread's part. A unit's rows come in groups, which alternate with those of the others."""

    dtype: ClassVar[DType]
    unit_threads: ClassVar[int]
    unit_shapes: ClassVar[Sequence[tuple[int, int]]]
    slice_depths: ClassVar[Sequence[int]]
    group_rows: ClassVar[int]
    paddings: ClassVar[tuple[int, int, int]]  # of the rows of A, of B and of the sums

    def __init__(self, k: GpuKernel, schedule: GemmSchedule, thread: Expr) -> None:
        self.k, self.schedule = k, schedule
        self.lane = thread % self.unit_threads
        self.slice, self.down, self.along = e.unravel(thread // self.unit_threads, schedule.units)
        self.groups = schedule.unit_rows // self.group_rows
        self.depth = schedule.depth // schedule.slices
        vectors = (
            schedule.unit_rows * schedule.unit_columns // (4 * self.unit_threads * self.groups)
        )
        self.sums = [
            [k.local(e.splat(_ZERO, 4)) for _ in range(vectors)] for _ in range(self.groups)
        ]

    def first_row(self, group: int) -> Expr:
        return (self.down + group * self.schedule.units[1]) * self.group_rows

    @abstractmethod
    def multiply(self, a: View, b: View, slot: Index) -> None: ...

    @abstractmethod
    def results(self, group: int) -> Iterator[tuple[Expr, Expr, Expr]]:
        """The row and column in the block's tile of each vector of sums, and the vector."""

    @staticmethod
    @abstractmethod
    def registers(schedule: GemmSchedule) -> int:
        """For the accumulators and the fragments of A and B."""

    @staticmethod
    @abstractmethod
    def step_cost(schedule: GemmSchedule, gpu: Gpu) -> tuple[float, float]:
        """A thread's instructions, and the block's cycles in shared memory or the tensor cores."""


class FloatTiles(Tiles):
    dtype = DType.FLOAT32
    unit_threads = 1
    unit_shapes = ((4, 4), (8, 4), (8, 8))
    slice_depths = (4, 8, 16)
    group_rows = 1
    paddings = (4, 0, 0)

    def _column(self, vector: int) -> Expr:
        return (self.along + vector * self.schedule.units[2]) * 4

    def multiply(self, a: View, b: View, slot: Index) -> None:
        k = self.k
        sums = [list(map(k.get, row)) for row in self.sums]
        for first in (self.slice * self.depth + n for n in range(0, self.depth, 4)):
            offsets = (a.offset((slot, self.first_row(n), first)) for n in range(self.groups))
            scalars = [lanes_of(k.load(a.buffer, offset, 4)) for offset in offsets]
            for step in range(4):
                for n in range(len(sums[0])):
                    vector = k.load(b.buffer, b.offset((slot, first + step, self._column(n))), 4)
                    for row, factors in zip(sums, scalars, strict=True):
                        row[n] = e.fma(factors[step], vector, row[n])
        for locals_, row in zip(self.sums, sums, strict=True):
            for local, value in zip(locals_, row, strict=True):
                k.set(local, value)

    def results(self, group: int) -> Iterator[tuple[Expr, Expr, Expr]]:
        for n, local in enumerate(self.sums[group]):
            yield self.first_row(group), self._column(n), self.k.get(local)

    @staticmethod
    def registers(schedule: GemmSchedule) -> int:
        return (schedule.unit_rows + 2) * (schedule.unit_columns + 4)

    @staticmethod
    def step_cost(schedule: GemmSchedule, gpu: Gpu) -> tuple[float, float]:
        slices, down, along = schedule.units
        depth = schedule.depth // slices
        loads = depth * (schedule.unit_rows + schedule.unit_columns) / 4
        # A warp's load takes four cycles, but less where its threads read the same words.
        each = 2.5 if down * along >= WARP and down > 1 else 4
        warps = slices * down * along / WARP
        return depth * schedule.unit_rows * schedule.unit_columns + loads, warps * loads * each


class TensorTiles(Tiles):
    dtype = DType.FLOAT16
    unit_threads = WARP
    unit_shapes = ((16, 16), (16, 32), (32, 16), (32, 32), (64, 32), (32, 64), (64, 64))
    slice_depths = (16, 32, 64)
    group_rows = 16
    paddings = (8, 8, 8)

    def multiply(self, a: View, b: View, slot: Index) -> None:
        k, left = self.k, self.along * self.schedule.unit_columns
        row, column = self.lane % 16, self.lane // 16 * 8
        for first in (self.slice * self.depth + n for n in range(0, self.depth, 16)):
            starts = ((slot, self.first_row(n) + row, first + column) for n in range(self.groups))
            lefts = [k.load_matrices(a.buffer, a.offset(at), transposed=False) for at in starts]
            for pair in range(self.schedule.unit_columns // 16):
                offset = b.offset((slot, first + row, left + pair * 16 + column))
                rights = k.load_matrices(b.buffer, offset, transposed=True)
                for words, sums in zip(lefts, self.sums, strict=True):
                    for local, right in zip(
                        sums[2 * pair :], (rights[:2], rights[2:]), strict=False
                    ):
                        k.set(
                            local, packed(k.multiply_matrices(self.dtype, words, right, lanes_of(k.get(local))))
                        )

    def results(self, group: int) -> Iterator[tuple[Expr, Expr, Expr]]:
        row = self.first_row(group) + self.lane // 4
        column = self.along * self.schedule.unit_columns + self.lane % 4 * 2
        for n, local in enumerate(self.sums[group]):
            sums = lanes_of(self.k.get(local))
            yield row, column + 8 * n, packed(sums[:2])
            yield row + 8, column + 8 * n, packed(sums[2:])

    @staticmethod
    def registers(schedule: GemmSchedule) -> int:
        rows, columns = schedule.unit_rows, schedule.unit_columns
        return rows * columns // WARP + (rows + columns) // 2

    @staticmethod
    def step_cost(schedule: GemmSchedule, gpu: Gpu) -> tuple[float, float]:
        slices, down, along = schedule.units
        rows, columns, depth = schedule.unit_rows, schedule.unit_columns, schedule.depth // slices
        loads, warps = (rows + columns) * depth / 256, slices * down * along
        # Each quarter of a multiprocessor has a tensor core, for its own warps.
        multiplying = max(warps, 4) * rows * columns * depth / gpu.tensor_lanes
        chained = depth / 16 * _MMA_LATENCY
        return rows * columns * depth / 2048 + loads, max(4 * warps * loads, multiplying, chained)
