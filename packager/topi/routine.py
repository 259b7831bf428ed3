"""What routines are written with: a split into tasks, and assignments to arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from packager.ir import sizes
from packager.kernel import access
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr, Index
from packager.kernel.gpu.task_kernel import TaskKernel
from packager.kernel.lanes import any_lane
from packager.kernel.memory import View
from packager.kernel.vectorize import Emitter
from packager.topi.loops import each_vector, task_count
from packager.topi.tensor import Position

WHOLE_LINES = 64  # a `run` for `tasks`, with which they share few cache lines
_GPU_SHARE = 32  # a GPU has tasks that are so many times as small, and as many
_ALWAYS = e.equal(0, 0)


@dataclass(frozen=True)
class Box:
    """The positions that one task works on."""

    origin: Position
    shape: tuple[int, ...]

    def at(self, inner: Sequence[Index]) -> Position:
        return tuple(first + i for first, i in zip(self.origin, inner, strict=True))


def tasks(
    k: Kernel, shape: Sequence[int], work: int, whole: Sequence[int] = (), run: int = 1
) -> Iterator[Box]:
    """Cut `shape` into tasks, given the `work` of all of them. Yields each shape of box.

    The axes in `whole` are never cut, and the last axis keeps `run` positions together. Along
    an axis that is cut, a box has a fixed length, so that a larger run has more tasks.
    """
    ends = (sizes.typical, sizes.upper)
    wanted = [task_count(end(work), _GPU_SHARE if k.target.gpu else 1) for end in ends]
    lengths, counts = list(shape), [1] * len(shape)
    ragged = None
    for axis, extent in enumerate(shape):
        step = run if axis == len(shape) - 1 else 1
        cuts = [(max(end(extent), 1), n) for end, n in zip(ends, wanted, strict=True)]
        length = min((math.ceil(size / n / step) * step for size, n in cuts if n > 1), default=0)
        if axis in whole or not 0 < length < sizes.upper(extent):
            continue
        lengths[axis], counts[axis] = length, math.ceil(extent / length)
        wanted = [math.ceil(n / math.ceil(size / length)) for size, n in cuts]
        if extent % length:
            ragged = axis
            break
    numbers = k.parallel(*counts)
    origin = tuple(number * length for number, length in zip(numbers, lengths, strict=True))
    if ragged is None:
        yield Box(origin, tuple(lengths))
        return
    full, rest = divmod(shape[ragged], lengths[ragged])
    with k.when(numbers[ragged] < full):
        yield Box(origin, tuple(lengths))
    lengths[ragged] = rest
    with k.when(e.equal(numbers[ragged], full)):
        yield Box(origin, tuple(lengths))


@dataclass(frozen=True)
class Write:
    """An element and its new value. Unless `is_wanted`, neither is looked at."""

    position: Sequence[Index]
    value: Expr
    is_wanted: Expr = _ALWAYS


def read(k: Kernel, value: Expr) -> Expr:
    """What an expression of tensors' elements amounts to at this point of the kernel."""
    return Emitter.at(k).emit(value)


def positions(k: Kernel, extents: Sequence[int]) -> Iterator[Position]:
    """Nested loops: yields their position once, or never if there is none."""
    if all(extents):
        position = tuple(map(e.axis, extents))
        with k.loop_over([i for i in position if i.op == "var"]):
            yield position


def each_true(k: Kernel, length: int, test: Callable[[Expr], Expr]) -> Iterator[tuple[Expr, Expr]]:
    """Loop over positions, with `test` at each. Vectors of them that all fail it are skipped."""
    for start, lane in each_vector(k, length):
        passes = Emitter.at(k).across(lane).vector(test(start + lane))
        with k.when(any_lane(passes)), k.loop(lane.payload) as i:
            yield start + i, read(k, test(start + i))


def assign(k: Kernel, view: View, extents: Sequence[int], entry: Callable[..., Write]) -> None:
    """Carry out `entry(*position)` for each position within `extents`, in order.

    Neighbouring elements are written as vectors, so none may read its neighbour's new value.
    """
    if not all(extents):
        return
    position = tuple(map(e.axis, extents))
    loops = [i for i in position if i.op == "var"]
    write = entry(*position)
    offset, value = view.offset(write.position), e.cast(write.value, view.buffer.dtype)
    if isinstance(k, TaskKernel):
        independent = _independent(loops, view, write)
        in_order = [i for i in loops if i not in independent]
        k.share(independent, in_order, view.buffer, offset, value, write.is_wanted)
        return
    inner = loops[-1] if loops and _suits_vectors(loops[-1], offset, write) else None
    with k.loop_over([i for i in loops if i is not inner]):
        emitter = Emitter.at(k)
        with k.when(emitter.emit(write.is_wanted)):
            if inner is None:
                k.store(view.buffer, emitter.emit(offset), emitter.emit(value))
                return
            first = emitter.emit(access.substitute(offset, {inner: e.index(0)}))
            for start, lane in each_vector(k, inner.payload):
                vector = emitter.across(lane).vector(
                    access.substitute(value, {inner: start + lane})
                )
                k.store(view.buffer, first + start, vector, lane.payload)


def fill(k: Kernel, view: View, element: Callable[..., Expr]) -> None:
    """Set every element of `view` to `element(*position)`."""
    assign(k, view, view.shape, lambda *i: Write(i, element(*i)))


def put(k: Kernel, view: View, position: Sequence[Index], value: Expr) -> None:
    """Set one element."""
    assign(k, view, (), lambda: Write(position, value))


def _independent(loops: Sequence[Expr], view: View, write: Write) -> list[Expr]:
    """The variables whose values touch different elements, so that their order is free."""
    offset = view.offset(write.position)
    parts = (write.value, write.is_wanted, offset)
    read = {x.args[0] for part in parts for x in access.loads(part) if x.payload is view.buffer}
    if read - {offset}:
        candidates = [i for i in loops[-1:] if access.stride_along(offset, i) == 1]
    else:
        candidates = list(loops)
    return [
        variable
        for variable in candidates
        if any(
            access.stride_along(i, variable) and i.free.intersection(loops) == {variable}
            for i in map(e.index, write.position)
        )
    ]


def _suits_vectors(variable: Expr, offset: Expr, write: Write) -> bool:
    if access.stride_along(offset, variable) != 1 or variable in write.is_wanted.free:
        return False
    return not any(
        term.op == "reduce" and _reads_across(term, variable) for term in e.walk(write.value)
    )


def _reads_across(reduction: Expr, variable: Expr) -> bool:
    """Whether a reduction's loads are contiguous along its own variable, and not along this one."""
    offsets = [load.args[0] for load in access.loads(reduction)]
    return any(
        access.stride_along(offset, variable) not in (0, 1)
        and any(access.stride_along(offset, own) == 1 for own in reduction.payload[1])
        for offset in offsets
    )
