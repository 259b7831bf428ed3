"""Prefix sums and products along an axis."""

from __future__ import annotations

from collections.abc import Sequence

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.kernel import access
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr
from packager.kernel.memory import View
from packager.kernel.sums import MAX_UNBLOCKED_TERMS
from packager.topi.arguments import sole_number
from packager.topi.registry import Kind, operator
from packager.topi.routine import WHOLE_LINES, Box, Write, assign, fill, positions, tasks
from packager.topi.tensor import Routine, Tensor, from_view


def _cumulative(
    kind: str, x: Tensor, axis: int | Sequence[int], exclusive: int, reverse: int
) -> Routine:
    along = x.axis(sole_number(axis, "axis"))
    length, dtype = x.shape[along], x.dtype.arithmetic
    if dtype.is_float and sizes.upper(length) > MAX_UNBLOCKED_TERMS:
        dtype = DType.FLOAT64

    def advance(k: Kernel, output: View, box: Box, totals: View, outer: Sequence[Expr]) -> None:
        so_far = from_view(totals)

        def term(*i: Expr) -> Expr:
            return e.cast(x[box.at(i)], dtype)

        def add() -> None:
            fill(k, totals, lambda *i: access.COMBINE[kind](so_far[i], term(*outer, *i)))

        if not exclusive:
            add()
        assign(k, output, totals.shape, lambda *i: Write(box.at((*outer, *i)), so_far[i]))
        if exclusive:
            add()

    def write(k: Kernel, outputs: Sequence[View]) -> None:
        for box in tasks(k, x.shape, x.size, [along], WHOLE_LINES):
            totals = k.scratch(box.shape[along + 1 :], dtype)
            for outer in positions(k, box.shape[:along]):
                fill(k, totals, lambda *_: access.identity(kind, dtype))
                with k.loop(length) as step:
                    at = length - 1 - step if reverse else step
                    advance(k, outputs[0], box, totals, (*outer, at))

    return Routine((x.type,), write)


@operator("CumSum", kind=Kind.OPAQUE)
def cumulative_sum(
    x: Tensor, *, axis: int | Sequence[int], exclusive: int = 0, reverse: int = 0
) -> Routine:
    return _cumulative("sum", x, axis, exclusive, reverse)


@operator("CumProd", kind=Kind.OPAQUE)
def cumulative_product(
    x: Tensor, *, axis: int | Sequence[int], exclusive: int = 0, reverse: int = 0
) -> Routine:
    return _cumulative("prod", x, axis, exclusive, reverse)
