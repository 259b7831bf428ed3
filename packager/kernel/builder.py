"""Statements, and the builder that templates write them with."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TypeAlias

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.access import Failure
from packager.kernel.expr import Expr, Index, Operand
from packager.kernel.memory import Buffer, MemorySpace, View
from packager.target import Target

Statement: TypeAlias = (
    "Loop | Branch | Get | Set | Load | Store | Prefetch | Fence | Report | DeviceStatement"
)
# Which lanes of a vector touch memory: all, the first few, or those where a vector is true. The
# builder turns a count that only a run knows into such a vector.
Mask: TypeAlias = Expr | int | None

MERGE = -2  # as PACKAGER_MERGE in runtime_c/runtime.h


@dataclass(frozen=True, eq=False)
class Local:
    """A variable that can be assigned again. It lives in a register."""

    dtype: DType
    lanes: int


@dataclass(frozen=True)
class Loop:
    variable: Expr
    start: Expr
    stop: Expr
    body: list[Statement] = field(default_factory=list)


@dataclass(frozen=True)
class Branch:
    condition: Expr
    body: list[Statement] = field(default_factory=list)


@dataclass(frozen=True)
class Get:
    result: Expr
    local: Local


@dataclass(frozen=True)
class Set:
    local: Local
    value: Expr


@dataclass(frozen=True)
class Load:
    result: Expr
    buffer: Buffer
    offset: Expr  # a vector of offsets makes it a gather
    mask: Mask
    is_volatile: bool = False


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    offset: Expr
    value: Expr
    mask: Mask


@dataclass(frozen=True)
class Prefetch:
    buffer: Buffer
    offset: Expr
    level: int


@dataclass(frozen=True)
class Fence:
    pass


@dataclass(frozen=True)
class Report:
    """Sets what the task returns."""

    status: int


class DeviceStatement:
    """One of those that only a GPU has."""


class Kernel:
    """Collects the statements of one task. The runtime spreads the tasks over threads."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.lanes = target.lanes
        self.body: list[Statement] = []
        self.tasks = 1
        self.task = e.index(0)
        self.previous_task = Expr("value", DType.INDEX)  # on this thread; -1 for none
        self.scratch_bytes = 0
        self.failures: list[Failure] = []
        self.sizes_argument: int | None = None  # which argument lists the dimensions' sizes
        self._block = self.body

    def parallel(self, *extents: int) -> tuple[Expr, ...]:
        """Make one task for each position within `extents`, and return this task's position."""
        self.tasks = math.prod(extents)
        self.task = e.axis(self.tasks)
        return e.unravel(self.task, extents)

    @contextmanager
    def loop(self, stop: Index, start: Index = 0) -> Iterator[Expr]:
        first, end = e.index(start), e.index(stop)
        if end - first is e.index(1):
            yield first
            return
        variable = e.variable(end.limit - first.low, first.low)
        with self._nested(Loop(variable, first, end)):
            yield variable

    @contextmanager
    def loop_over(self, variables: Sequence[Expr]) -> Iterator[None]:
        """Nest loops over variables that expressions already use."""
        with ExitStack() as loops:
            for variable in variables:
                stop = e.index(variable.payload)
                loops.enter_context(self._nested(Loop(variable, e.index(0), stop)))
            yield

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self._nested(Branch(condition)):
            yield

    def unless_zero(self, size: int) -> AbstractContextManager[None]:
        """For code that a size needs only if it is above zero. A fixed one must be."""
        return nullcontext() if sizes.lower(size) > 0 else self.when(e.index(size) > 0)

    @contextmanager
    def _nested(self, statement: Loop | Branch) -> Iterator[None]:
        outer = self._block
        outer.append(statement)
        self._block = statement.body
        yield
        self._block = outer

    def local(self, initial: Expr) -> Local:
        local = Local(initial.dtype, initial.lanes)
        self.set(local, initial)
        return local

    def get(self, local: Local) -> Expr:
        result = Expr("value", local.dtype, lanes=local.lanes)
        self._block.append(Get(result, local))
        return result

    def set(self, local: Local, value: Operand) -> None:
        known = value if isinstance(value, Expr) else e.const(value, local.dtype)
        self._block.append(Set(local, e.splat(known, local.lanes)))

    def vector(self, value: float) -> Expr:
        """A float32 vector with `value` in every lane."""
        return e.splat(e.const(value, DType.FLOAT32), self.lanes)

    def load(self, buffer: Buffer, offset: Index, lanes: int = 1, mask: Mask = None) -> Expr:
        """Read now. Lanes that the mask leaves out are zero."""
        result = Expr("value", buffer.dtype, lanes=lanes)
        self._block.append(Load(result, buffer, e.index(offset), _partial(mask, lanes)))
        return result

    def reload(self, buffer: Buffer, offset: Index, lanes: int) -> Expr:
        """Read now, where LLVM would keep an earlier read in a register that is needed."""
        result = Expr("value", buffer.dtype, lanes=lanes)
        self._block.append(Load(result, buffer, e.index(offset), None, is_volatile=True))
        return result

    def store(self, buffer: Buffer, offset: Index, value: Expr, mask: Mask = None) -> None:
        if value.dtype is not buffer.dtype:
            raise TypeError(f"storing {value.dtype} in a buffer of {buffer.dtype}")
        self._block.append(Store(buffer, e.index(offset), value, _partial(mask, value.lanes)))

    def prefetch(self, buffer: Buffer, offset: Index, level: int = 2) -> None:
        """Prefetch a line into L1 or L2. The offset may be out of bounds."""
        self._block.append(Prefetch(buffer, e.index(offset), level))

    def fence(self) -> None:
        """A compiler barrier: keeps LLVM from hoisting later loads where registers are short."""
        self._block.append(Fence())

    def fail(self, failure: Failure) -> None:
        """Make the run end in an error once this task has finished."""
        if failure not in self.failures:
            self.failures.append(failure)
        self._block.append(Report(self.failures.index(failure) + 1))

    def ask_for_merge(self) -> None:
        """Have the kernel called once more, after all tasks. It must precede any `fail`."""
        self._block.append(Report(MERGE))

    @property
    def is_merge(self) -> Expr:
        """Whether this is that call."""
        return e.equal(self.previous_task, MERGE)

    def scratch(self, shape: Sequence[int], dtype: DType = DType.FLOAT32) -> View:
        """Thread-local memory, which lasts from one of its tasks to the next."""
        return self._reserve(MemorySpace.SCRATCH, shape, dtype)

    def common_scratch(self, shape: Sequence[int]) -> View:
        """For what tasks leave to their merge."""
        return self._reserve(MemorySpace.COMMON, shape, DType.FLOAT32)

    def _reserve(self, space: MemorySpace, shape: Sequence[int], dtype: DType) -> View:
        buffer, line = Buffer(dtype, space, self.scratch_bytes), self.target.cache_line
        self.scratch_bytes += math.ceil(sizes.upper(math.prod(shape)) * dtype.size / line) * line
        return View.dense(buffer, shape)

    def stack(self, shape: Sequence[int], dtype: DType = DType.FLOAT32) -> View:
        """A few kilobytes at most, for one task."""
        return View.dense(Buffer(dtype, MemorySpace.STACK, sizes.upper(math.prod(shape))), shape)


def _partial(mask: Mask, lanes: int) -> Mask:
    if isinstance(mask, sizes.Dim) or (isinstance(mask, Expr) and mask.dtype is DType.INDEX):
        return None if e.index(mask).low >= lanes else e.iota(lanes) < mask
    return None if isinstance(mask, int) and mask >= lanes else mask
