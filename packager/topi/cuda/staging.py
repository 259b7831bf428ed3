"""The software pipeline that loads tiles into shared memory ahead of the steps that use them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.builder import Local
from packager.kernel.expr import Expr
from packager.kernel.gpu.builder import GpuKernel
from packager.kernel.gpu.hardware import WIDEST_ACCESS, copies_asynchronously
from packager.kernel.lanes import lanes_of
from packager.kernel.memory import Buffer, View
from packager.target import Target
from packager.topi.cuda.cost import SECTOR

ALWAYS = e.equal(0, 0)


@dataclass(frozen=True)
class MatrixOperand:
    """Matrices of one shape, which may be implicit, as a convolution's A is."""

    buffer: Buffer
    shape: tuple[int, int]
    # Given a matrix, a row and a column: the offset, and whether it is there or stands for zero.
    locate: Callable[[Expr, Expr, Expr], tuple[Expr, Expr]]
    run: int  # contiguous runs are a multiple of this long
    stored_bytes: int  # at the typical sizes
    runs_down: bool = False  # column-major
    locating: int = 1  # instructions to compute an address

    @property
    def width(self) -> int:
        """Elements in one load."""
        return sizes.common_factor(self.run, WIDEST_ACCESS // self.buffer.dtype.size)


@dataclass(frozen=True)
class Staging:
    """How `threads` move one tile of an operand."""

    operand: MatrixOperand
    shape: tuple[int, int]
    dtype: DType  # in shared memory
    threads: int
    target: Target

    @property
    def _length(self) -> int:
        """Of the tile, in the direction of the loads."""
        return self.shape[0 if self.operand.runs_down else 1]

    @property
    def width(self) -> int:
        return min(self.operand.width, self._length)

    @property
    def loads(self) -> int:
        """Of each thread."""
        return math.ceil(math.prod(self.shape) / (self.width * self.threads))

    @property
    def is_async(self) -> bool:
        """Whether `cp.async` moves it, bypassing the registers."""
        is_as_stored = self.dtype is self.operand.buffer.dtype and not self.operand.runs_down
        is_wide = self.width * self.dtype.size >= 4
        return is_as_stored and is_wide and copies_asynchronously(self.target)

    @property
    def registers(self) -> int:
        held = 0 if self.is_async else math.ceil(self.width * self.operand.buffer.dtype.size / 4)
        return self.loads * (held + (4 if self.operand.locating > 1 else 2))

    @property
    def instructions(self) -> int:
        converts = self.dtype is not self.operand.buffer.dtype
        depositing = 2 + self.width * (converts + self.operand.runs_down)
        return self.loads * (2 + self.operand.locating + (0 if self.is_async else depositing))

    @property
    def moved_bytes(self) -> float:
        size = self.operand.buffer.dtype.size
        return math.prod(self.shape) * size * max(SECTOR / (self._length * size), 1)


class Stager:
    """Moves tiles into the slots of `slots`: `fetch` starts that, and `deposit` ends it."""

    def __init__(
        self,
        k: GpuKernel,
        staging: Staging,
        thread: Expr,
        slots: View,
        origin: Callable[[Expr], tuple[Expr, Expr, Expr]],
    ) -> None:
        """`origin` gives the matrix, and the first row and column, of a step's tile."""
        self._k, self._staging, self._thread, self._slots = k, staging, thread, slots
        self._origin, self.is_async = origin, staging.is_async
        self._zeros = e.splat(e.const(0, staging.operand.buffer.dtype), staging.width)
        count = 0 if staging.is_async else staging.loads
        self._held: list[Local] = [k.local(self._zeros) for _ in range(count)]

    def _places(self) -> Iterator[tuple[int, Expr, Expr]]:
        """Each of this thread's loads: its number, and its row and column in the tile."""
        staging, (rows, columns) = self._staging, self._staging.shape
        count = rows * columns // staging.width
        for load in range(staging.loads):
            number = self._thread + load * staging.threads
            with self._k.when(number < count):
                if staging.operand.runs_down:
                    column, vector = e.unravel(number, (columns, rows // staging.width))
                    yield load, vector * staging.width, column
                else:
                    row, vector = e.unravel(number, (rows, columns // staging.width))
                    yield load, row, vector * staging.width

    def fetch(self, step: Expr) -> None:
        k, staging, operand = self._k, self._staging, self._staging.operand
        (matrix, top, left), slot = self._origin(step), step % self._slots.shape[0]
        for load, row, column in self._places():
            offset, is_there = operand.locate(matrix, top + row, left + column)
            is_there &= (top + row < operand.shape[0]) & (left + column < operand.shape[1])
            if staging.is_async:
                destination = (self._slots.buffer, self._slots.offset((slot, row, column)))
                k.copy_async(destination, (operand.buffer, offset), staging.width, is_there)
                continue
            k.set(self._held[load], self._zeros)
            with k.when(is_there):
                k.set(self._held[load], k.load(operand.buffer, offset, staging.width))

    def deposit(self, slot: Expr) -> None:
        k, slots = self._k, self._slots
        for load, row, column in self._places():
            vector = e.cast(k.get(self._held[load]), slots.buffer.dtype)
            parts = lanes_of(vector) if self._staging.operand.runs_down else [vector]
            for n, part in enumerate(parts):
                k.store(slots.buffer, slots.offset((slot, row + n, column)), part)


def steps_ahead(steps: int, stages: int) -> int:
    """For how many steps asynchronous copies are in flight. One slot is in use, unless all fit."""
    return stages - (steps > stages)


class Pipeline:
    """Keeps the loads ahead of the steps that need them. The first start as it is made."""

    def __init__(self, k: GpuKernel, stagers: Sequence[Stager], steps: int, stages: int) -> None:
        self._k, self._steps, self._stages = k, steps, stages
        self._ahead = steps_ahead(steps, stages)
        self._async = [stager for stager in stagers if stager.is_async]
        self._held = [stager for stager in stagers if not stager.is_async]
        self._fetch(self._held, e.index(0))
        for early in range(self._ahead):
            self._fetch(self._async, e.index(early))
            k.commit_copies()

    def _fetch(self, stagers: Sequence[Stager], step: Expr) -> None:
        if stagers and step.low < self._steps:
            with self._k.when(step < self._steps):
                for stager in stagers:
                    stager.fetch(e.assumed_below(step, self._steps))

    @contextmanager
    def loop(self) -> Iterator[Expr]:
        """Yields the slot that holds a step's tiles."""
        k = self._k
        with k.loop(self._steps) as step:
            for stager in self._held:
                stager.deposit(step % self._stages)
            # After the barrier, ptxas would start these loads only once the step's work is done.
            self._fetch(self._held, step + 1)
            k.wait_for_copies(self._ahead - 1)
            k.barrier()  # this step has arrived, and the last one's slot is free
            self._fetch(self._async, step + self._ahead)
            k.commit_copies()
            yield step % self._stages
