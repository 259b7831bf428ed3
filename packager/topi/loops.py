"""How kernels without a template cut their work into tasks and vectors."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

from packager.ir import sizes
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr, Index

_TASK_WORK = 1 << 16  # element operations in one task: a few microseconds
_MAX_TASKS = 1024


def task_count(work: int, finer: int = 1) -> int:
    """For that many element operations. With `finer`, tasks are so many times as small."""
    return sizes.minimum(sizes.maximum(work * finer // _TASK_WORK, 1), _MAX_TASKS * finer)


def each_position(
    k: Kernel, extents: Sequence[int], first: Expr, stop: Expr
) -> Iterator[tuple[Expr, ...]]:
    """Loop over the positions whose row-major numbers are from `first` up to `stop`."""
    long = [axis for axis, extent in enumerate(extents) if extent != 1]
    if len(long) < 2 or not sizes.is_ranged([extents[axis] for axis in long[1:]]):
        with k.loop(stop, first) as number:
            yield e.unravel(number, extents)
        return
    # Dividing by a ranged extent is slow, so the innermost axis gets a loop of its own.
    *outer, length = extents[: long[-1] + 1]
    with k.loop(e.minimum((stop - 1) // length + 1, math.prod(outer)), first // length) as line:
        start, end = first - line * length, stop - line * length
        with k.loop(e.assumed_below(e.minimum(end, length), length + 1), e.maximum(start, 0)) as i:
            yield (*e.unravel(line, outer), i, *[e.index(0)] * (len(extents) - 1 - long[-1]))


def each_vector(
    k: Kernel, extent: int, numbers: tuple[Index, Index] | None = None
) -> Iterator[tuple[Expr, Expr]]:
    """Loop over the vectors of an axis: yields each start and lane variable.

    `numbers` limits it to the vectors from the first of the two up to the second.
    """
    whole, rest = divmod(extent, k.lanes)
    first, stop = map(e.index, numbers or (0, whole))
    if whole:
        with k.loop(e.minimum(stop, whole), first) as number:
            yield number * k.lanes, e.variable(k.lanes)
    if rest:
        with k.when(stop > whole) if numbers else nullcontext(), k.unless_zero(rest):
            yield e.index(whole * k.lanes), e.variable(rest)
