"""Brings tiles of a matrix into shared memory, while the block works on earlier ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.builder import Local
from packager.kernel.expr import Expr, Index
from packager.kernel.gpu import WIDEST_ACCESS, GpuKernel, copies_asynchronously, lanes_of
from packager.kernel.memory import Buffer, View
from packager.target import Target
from packager.topi.cuda.cost import SECTOR

ALWAYS = e.equal(0, 0)


@dataclass(frozen=True)
class Operand:
    """Matrices of one shape, which need not lie in memory as such."""

    buffer: Buffer
    shape: tuple[int, int]
    # Given a matrix, a row and a column: the offset, and whether it is there or stands for zero.
    locate: Callable[[Expr, Expr, Expr], tuple[Expr, Expr]]
    run: int  # neighbours in memory come in runs of a multiple of this
    stored_bytes: int
    runs_down: bool = False  # the neighbours are those in a column
    locating: int = 1  # instructions

    @property
    def width(self) -> int:
        """Elements in one load."""
        return math.gcd(self.run, WIDEST_ACCESS // self.buffer.dtype.size)


@dataclass(frozen=True)
class Staging:
    """How `threads` move one tile of an operand."""

    operand: Operand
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
    def is_direct(self) -> bool:
        """Whether it goes past the registers."""
        is_as_stored = self.dtype is self.operand.buffer.dtype and not self.operand.runs_down
        is_wide = self.width * self.dtype.size >= 4
        return is_as_stored and is_wide and copies_asynchronously(self.target)

    @property
    def registers(self) -> int:
        held = 0 if self.is_direct else math.ceil(self.width * self.operand.buffer.dtype.size / 4)
        return self.loads * (held + (4 if self.operand.locating > 1 else 2))

    @property
    def instructions(self) -> int:
        converts = self.dtype is not self.operand.buffer.dtype
        depositing = 2 + self.width * (converts + self.operand.runs_down)
        return self.loads * (2 + self.operand.locating + (0 if self.is_direct else depositing))

    @property
    def moved_bytes(self) -> float:
        size = self.operand.buffer.dtype.size
        return math.prod(self.shape) * size * max(SECTOR / (self._length * size), 1)


class Stager:
    """Moves tiles into the slots of `slots`: `fetch` starts that, and `deposit` ends it."""

    def __init__(self, k: GpuKernel, plan: Staging, thread: Expr, slots: View) -> None:
        self._k, self._plan, self._thread, self._slots = k, plan, thread, slots
        self._zeros = e.splat(e.const(0, plan.operand.buffer.dtype), plan.width)
        count = 0 if plan.is_direct else plan.loads
        self._held: list[Local] = [k.local(self._zeros) for _ in range(count)]

    def _places(self) -> Iterator[tuple[int, Expr, Expr]]:
        """Each of this thread's loads: its number, and its row and column in the tile."""
        plan, (rows, columns) = self._plan, self._plan.shape
        count = rows * columns // plan.width
        for load in range(plan.loads):
            number = self._thread + load * plan.threads
            with self._k.when(number < count):
                if plan.operand.runs_down:
                    column, vector = e.unravel(number, (columns, rows // plan.width))
                    yield load, vector * plan.width, column
                else:
                    row, vector = e.unravel(number, (rows, columns // plan.width))
                    yield load, row, vector * plan.width

    def fetch(self, matrix: Expr, top: Expr, left: Expr, slot: Index) -> None:
        k, plan, operand = self._k, self._plan, self._plan.operand
        for load, row, column in self._places():
            offset, is_there = operand.locate(matrix, top + row, left + column)
            is_there &= (top + row < operand.shape[0]) & (left + column < operand.shape[1])
            if plan.is_direct:
                destination = (self._slots.buffer, self._slots.offset((slot, row, column)))
                k.copy_async(destination, (operand.buffer, offset), plan.width, is_there)
                continue
            k.set(self._held[load], self._zeros)
            with k.when(is_there):
                k.set(self._held[load], k.load(operand.buffer, offset, plan.width))

    def deposit(self, slot: Index) -> None:
        k, slots = self._k, self._slots
        for load, row, column in self._places() if self._held else ():
            vector = e.cast(k.get(self._held[load]), slots.buffer.dtype)
            for n, part in enumerate(
                lanes_of(vector) if self._plan.operand.runs_down else [vector]
            ):
                k.store(slots.buffer, slots.offset((slot, row + n, column)), part)
