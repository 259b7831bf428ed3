"""The statements that only a GPU has. `GpuKernel` says what each does."""

from __future__ import annotations

from dataclasses import dataclass, field

from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.builder import DeviceStatement, Statement
from packager.kernel.expr import Expr
from packager.kernel.memory import Buffer


@dataclass(frozen=True)
class Barrier(DeviceStatement):
    pass


@dataclass(frozen=True)
class Exchange(DeviceStatement):
    result: Expr
    word: Expr
    distance: int


@dataclass(frozen=True)
class AsyncCopy(DeviceStatement):
    destination: tuple[Buffer, Expr]
    source: tuple[Buffer, Expr]
    count: int
    is_wanted: Expr


@dataclass(frozen=True)
class Commit(DeviceStatement):
    pass


@dataclass(frozen=True)
class Wait(DeviceStatement):
    pending: int


@dataclass(frozen=True)
class LoadMatrices(DeviceStatement):
    results: tuple[Expr, ...]
    buffer: Buffer
    offset: Expr
    is_transposed: bool


@dataclass(frozen=True)
class MultiplyMatrices(DeviceStatement):
    results: tuple[Expr, ...]
    dtype: DType  # of the factors, where float32 stands for tf32
    factors: tuple[Expr, ...]  # the words of A, then those of B
    sums: tuple[Expr, ...]


@dataclass
class GridProgram:
    """One grid. It and its blocks have a single dimension."""

    blocks: int
    threads: int
    registers: int  # the most that a thread may have
    block: Expr
    thread: Expr
    body: list[Statement] = field(default_factory=list)
    shared_bytes: int = 0
    scratch_start: Expr = field(default_factory=lambda: e.index(0))  # bytes, for this thread
