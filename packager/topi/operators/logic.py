"""Comparisons, logic and operations on bits."""

from __future__ import annotations

import math

from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.topi.registry import Kind, Trait, elementwise, operator
from packager.topi.tensor import Tensor, broadcast_shape, compute, require_one_of


@elementwise("Equal", dtype=DType.BOOL)
def equal(a: Expr, b: Expr) -> Expr:
    return e.equal(a, b)


@elementwise("Less", dtype=DType.BOOL)
def less(a: Expr, b: Expr) -> Expr:
    return a < b


@elementwise("LessOrEqual", dtype=DType.BOOL)
def less_or_equal(a: Expr, b: Expr) -> Expr:
    return a <= b


@elementwise("Greater", dtype=DType.BOOL)
def greater(a: Expr, b: Expr) -> Expr:
    return a > b


@elementwise("GreaterOrEqual", dtype=DType.BOOL)
def greater_or_equal(a: Expr, b: Expr) -> Expr:
    return a >= b


@elementwise("IsNaN", dtype=DType.BOOL)
def is_nan(x: Expr) -> Expr:
    return e.is_nan(x)


@elementwise("IsInf", dtype=DType.BOOL, traits=Trait.TYPE_DEPENDENT)
def is_inf(x: Expr, *, detect_negative: int = 1, detect_positive: int = 1) -> Expr:
    below, above = e.equal(x, -math.inf), e.equal(x, math.inf)
    return (below & bool(detect_negative)) | (above & bool(detect_positive))


@elementwise("And", "BitwiseAnd")
def both(a: Expr, b: Expr) -> Expr:
    return a & b


@elementwise("Or", "BitwiseOr")
def either(a: Expr, b: Expr) -> Expr:
    return a | b


@elementwise("Xor", "BitwiseXor")
def differ(a: Expr, b: Expr) -> Expr:
    return a ^ b


@elementwise("Not", "BitwiseNot")
def invert(x: Expr) -> Expr:
    return ~x


@elementwise("BitShift")
def bit_shift(x: Expr, count: Expr, *, direction: str) -> Expr:
    """A count that is negative or past the width shifts every bit out."""
    require_one_of("direction", direction, ("LEFT", "RIGHT"))
    last = 8 * x.dtype.size - 1
    fits = e.equal(count & last, count)
    count = e.select(fits, count, last)
    if direction == "LEFT":
        return e.select(fits, x << count, 0)
    return e.select(fits, x >> count, 0) if x.dtype.is_unsigned else x >> count


@operator("Where", kind=Kind.ELEMENTWISE)
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    def element(*i: Expr) -> Expr:
        chosen, otherwise = (t.stored(i[len(i) - t.rank :]) for t in (x, y))
        return e.select(condition.broadcast(i), chosen, otherwise)

    return compute(broadcast_shape(condition.shape, x.shape, y.shape), x.dtype, element)
