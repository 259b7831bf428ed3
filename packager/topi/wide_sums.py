"""Sums that can leave float32's range on the way to a result within it, as in a mean or a norm."""

from __future__ import annotations

from collections.abc import Callable

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.kernel import access
from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.kernel.maths.floats import is_finite
from packager.kernel.sums import MAX_FLOAT32_REDUCTION_TERMS
from packager.topi.tensor import Position, Tensor, compute

SMALLEST_SAFE_SUM = 2.0**-100  # of powers; below it, those that underflowed may count


def headroom(terms: int) -> float:
    """The power of two that keeps so many terms' sum finite. In a multiply-add it is free."""
    return 0.5 ** sizes.upper(terms).bit_length()


def in_float64(x: Tensor) -> Tensor:
    return compute(x.shape, DType.FLOAT64, lambda *i: x[i])


def from_sum(
    x: Tensor,
    terms: int,
    total: Callable[[Tensor], Tensor],
    finish: Callable[[Expr, Position], Expr],
    *,
    may_underflow: bool = False,
    dtype: DType | None = None,
) -> Tensor:
    """`finish(total(x))`, computed again in float64 where float32 cannot hold the total.

    So is a sum that is short at the typical sizes, in a run where it is long.
    """
    dtype = dtype or x.dtype.arithmetic
    if x.dtype.arithmetic is not DType.FLOAT32:
        plain = total(x)
        return compute(plain.shape, dtype, lambda *i: finish(plain[i], i))
    narrow, wide = total(x), total(in_float64(x))

    def element(*i: Expr) -> Expr:
        exact = e.cast(finish(wide[i], i), dtype)
        if sizes.typical(terms) > MAX_FLOAT32_REDUCTION_TERMS:
            return exact
        fits = is_finite(narrow[i]) & (e.index(terms) <= MAX_FLOAT32_REDUCTION_TERMS)
        if may_underflow:
            fits &= narrow[i] >= SMALLEST_SAFE_SUM
        return access.fallback(fits, e.cast(finish(narrow[i], i), dtype), exact)

    return compute(narrow.shape, dtype, element)
