"""Softmax and its kin."""

from __future__ import annotations

from collections.abc import Sequence

from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.kernel.maths import mathlib
from packager.topi.operators.reductions import extreme_position, reduced
from packager.topi.registry import Kind, Trait, operator
from packager.topi.tensor import (
    Position,
    Tensor,
    compute,
    normalize_axis,
)


def softmax_axes(rank: int, opset: int, axis: int | None) -> list[int]:
    """Before opset 13, the input counts as a matrix whose rows start at `axis`."""
    if opset < 13:
        return list(range(normalize_axis(1 if axis is None else axis, rank), rank))
    return [normalize_axis(-1 if axis is None else axis, rank)]


def _minus_max(x: Tensor, axes: Sequence[int]) -> Tensor:
    peak = reduced("max", x, axes, x.__getitem__)
    return compute(x.shape, x.dtype.arithmetic, lambda *i: x[i] - peak[i])


@operator("Softmax", kind=Kind.REDUCTION, traits=Trait.SOFTMAX)
def softmax(x: Tensor, *, opset: int, axis: int | None = None) -> Tensor:
    """A subnormal term is lost in the sum, which is at least 1, but counts in its own result."""
    axes = softmax_axes(x.rank, opset, axis)
    lowered = _minus_max(x, axes)
    total = reduced("sum", x, axes, lambda i: mathlib.flushed_exp(lowered[i]))
    return compute(x.shape, x.dtype, lambda *i: mathlib.exp(lowered[i]) * (1 / total[i]))


@operator("LogSoftmax", kind=Kind.REDUCTION, traits=Trait.SOFTMAX)
def log_softmax(x: Tensor, *, opset: int, axis: int | None = None) -> Tensor:
    """The maximum's term of 1 stays out of the sum, or a near certainty would round to log(1)."""
    axes = softmax_axes(x.rank, opset, axis)
    lowered = _minus_max(x, axes)

    def is_peak(i: Position) -> Expr:
        return e.equal(lowered[i], 0)

    peaks = reduced("sum", x, axes, is_peak)
    others = reduced(
        "sum", x, axes, lambda i: e.select(is_peak(i), 0, mathlib.flushed_exp(lowered[i]))
    )
    return compute(
        x.shape, x.dtype, lambda *i: lowered[i] - mathlib.log1p(peaks[i] - 1 + others[i])
    )


@operator("Hardmax", kind=Kind.REDUCTION)
def hardmax(x: Tensor, *, opset: int, axis: int | None = None) -> Tensor:
    axes = softmax_axes(x.rank, opset, axis)
    winner, extents = extreme_position("max", x, axes), [x.shape[a] for a in axes]
    return compute(
        x.shape, x.dtype, lambda *i: e.equal(e.ravel([i[a] for a in axes], extents), winner[i])
    )
