"""Scatters: operators that write at data-dependent indices.

Each task owns a part of the output and applies its updates in order, so the last of several
writes to one element wins, whatever the number of threads.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr
from packager.kernel.memory import View
from packager.topi.arguments import (
    checked_index,
    checked_tuple,
    fixed,
    require_elements,
    require_integers,
    require_within_but_along,
)
from packager.topi.registry import Kind, operator
from packager.topi.routine import WHOLE_LINES, Box, Write, assign, fill, tasks
from packager.topi.tensor import (
    Check,
    Position,
    Routine,
    Tensor,
    compute,
    from_view,
    placed,
    require,
    require_equal,
)
from packager.topi.window import window_axes

_Combine: TypeAlias = Callable[[Expr, Expr], Expr]
# For a position among the updates: whether its index is valid, and the position in the output.
_Destination: TypeAlias = Callable[[Position], tuple[Expr, Position]]

_COMBINE: Mapping[str, _Combine] = {
    "none": lambda _, update: update,
    "add": Expr.__add__,
    "mul": Expr.__mul__,
    "max": e.maximum,
    "min": e.minimum,
}
_COMBINE_BOOL: Mapping[str, _Combine] = {
    **_COMBINE,
    **dict.fromkeys(("add", "max"), Expr.__or__),
    **dict.fromkeys(("mul", "min"), Expr.__and__),
}


@dataclass(frozen=True)
class _Scatter:
    data: Tensor
    updates: Tensor
    destination: _Destination
    shared: Mapping[int, int]  # the axes of the data that no index touches, and the updates' own

    def routine(self, reduction: str) -> Routine:
        data, updates = self.data, self.updates
        require(updates.dtype is data.dtype, f"the updates are {updates.dtype}, not {data.dtype}")
        known = reduction in _COMBINE or (reduction == "mean" and data.dtype is not DType.BOOL)
        require(known, f"reduction {reduction!r} is unknown for {data.dtype}")
        return Routine((data.type,), functools.partial(self._write, reduction))

    def _write(self, reduction: str, k: Kernel, outputs: Sequence[View]) -> None:
        indexed = [axis for axis in range(self.data.rank) if axis not in self.shared]
        work = self.data.size + self.updates.size
        for box in tasks(k, self.data.shape, work, indexed, WHOLE_LINES):
            self._write_box(reduction, k, outputs[0], box)

    def _write_box(self, reduction: str, k: Kernel, output: View, box: Box) -> None:
        if reduction == "mean":
            mean = self._mean(k, box)
            assign(k, output, box.shape, lambda *i: Write(box.at(i), mean(i)))
            return
        combine = (_COMBINE_BOOL if self.data.dtype is DType.BOOL else _COMBINE)[reduction]
        so_far = from_view(output)

        def step(i: Position, update: Expr) -> Write:
            return Write(box.at(i), combine(so_far[box.at(i)], update))

        assign(k, output, box.shape, lambda *i: Write(box.at(i), self.data[box.at(i)]))
        self._for_updates(k, box, output, step)

    def _for_updates(
        self, k: Kernel, box: Box, view: View, step: Callable[[Position, Expr], Write]
    ) -> None:
        """Carry out `step(position in the box, update)` for each update that lands in it."""
        origin, extents = [e.index(0)] * self.updates.rank, list(self.updates.shape)
        for axis, own in self.shared.items():
            origin[own], extents[own] = box.origin[axis], box.shape[axis]
        ours = Box(tuple(origin), tuple(extents))

        def entry(*i: Expr) -> Write:
            is_valid, at = self.destination(ours.at(i))
            inner = tuple(a - first for a, first in zip(at, box.origin, strict=True))
            write = step(inner, self.updates[ours.at(i)])
            return Write(write.position, write.value, is_valid)

        assign(k, view, extents, entry)

    def _mean(self, k: Kernel, box: Box) -> Callable[[Position], Expr]:
        def total(dtype: DType, term: Callable[[Position, Expr], Expr]) -> Tensor:
            view = k.scratch(box.shape, dtype)
            sums = from_view(view)
            fill(k, view, lambda *i: term(i, e.cast(self.data[box.at(i)], dtype)))
            self._for_updates(
                k, box, view, lambda i, update: Write(i, sums[i] + term(i, e.cast(update, dtype)))
            )
            return sums

        dtype = self.data.dtype
        wide = (
            DType.FLOAT64 if dtype.is_float else DType.UINT64 if dtype.is_unsigned else DType.INT64
        )
        count = total(wide, lambda *_: e.const(1, wide))
        if dtype.is_float:
            sums = total(wide, lambda _, value: value)
            return lambda i: sums[i] / count[i]
        # Quotients and remainders apart, as the plain sum could overflow.
        whole = total(wide, lambda i, value: value / count[i])
        rest = total(wide, lambda i, value: e.binary("rem", value, count[i]))
        return lambda i: (
            whole[i] + e.select(rest[i] < 0, rest[i] - count[i] + 1, rest[i]) / count[i]
        )


@operator("ScatterElements", "Scatter", kind=Kind.OPAQUE)
def scatter_elements(
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: str = "none",
    broadcasts: int = 0,
    check: Check,
) -> Routine:
    """Only a pass sets `broadcasts`, for indices that were expanded to the updates' shape."""
    along, given = x.axis(axis), indices
    if broadcasts:
        indices = compute(updates.shape, given.dtype, lambda *i: given.broadcast(i))
    require_within_but_along(along, indices, x)
    require_equal(
        updates.shape, indices.shape, f"the updates {updates.type} do not fit the indices"
    )
    require_elements(x.shape, updates.shape, f"the data {x.type} has no room for any update")

    def destination(i: Position) -> tuple[Expr, Position]:
        is_valid, at = checked_index(indices[i], x.shape[along], check)
        return is_valid, placed(i, [along], [at])

    shared = {d: d for d in range(x.rank) if d != along and updates.shape[d] == x.shape[d]}
    return _Scatter(x, updates, destination, shared).routine(reduction)


@operator("ScatterND", kind=Kind.OPAQUE)
def scatter_nd(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none", check: Check
) -> Routine:
    require_integers(indices)
    require(
        indices.rank and fixed(indices.shape[-1]) <= x.rank,
        f"the indices {indices.type} do not fit the data {x.type}",
    )
    rows, depth = indices.rank - 1, indices.shape[-1]
    shape = (*indices.shape[:rows], *x.shape[depth:])
    require_equal(
        updates.shape, shape, f"the updates are {updates.type}, not of shape {list(shape)}"
    )
    require_elements(x.shape, updates.shape, f"the data {x.type} has no room for any update")

    def destination(i: Position) -> tuple[Expr, Position]:
        is_valid, at = checked_tuple(indices, i[:rows], x.shape[:depth], check)
        return is_valid, (*at, *i[rows:])

    shared = {d: d - depth + rows for d in range(depth, x.rank)}
    return _Scatter(x, updates, destination, shared).routine(reduction)


@operator("MaxUnpool", kind=Kind.OPAQUE)
def max_unpool(
    x: Tensor,
    indices: Tensor,
    *,
    kernel_shape: Sequence[int],
    output_shape: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    check: Check,
) -> Routine:
    require_integers(indices)
    require_equal(
        indices.shape, x.shape, f"the indices {indices.type} do not fit the input {x.type}"
    )
    # `window_axes` checks the attributes and fills in their defaults.
    window = window_axes([0] * (x.rank - 2), kernel_shape, strides=strides, pads=pads)
    extents = [
        (steps - 1) * axis.stride + axis.taps - axis.before - axis.after
        for steps, axis in zip(x.shape[2:], window, strict=True)
    ]
    zeros = compute(output_shape or (*x.shape[:2], *extents), x.dtype, lambda *_: e.index(0))
    require(zeros.rank == x.rank, f"its output_shape does not fit the input {x.type}")
    require_elements(zeros.shape, x.shape, f"its output {zeros.type} has no room for the input")

    def destination(i: Position) -> tuple[Expr, Position]:
        is_valid, flat = checked_index(indices[i], zeros.size, check, wraps=False)
        return is_valid, e.unravel(flat, zeros.shape)

    return _Scatter(zeros, x, destination, {}).routine("none")
