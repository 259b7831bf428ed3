"""Circular and hyperbolic functions and their inverses, as accurate as those of `mathlib`."""

from __future__ import annotations

import functools
import math
from decimal import Context, Decimal

import numpy as np

from packager.ir.dtype import DType
from packager.kernel import access
from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.kernel.maths import mathlib
from packager.kernel.maths.fitting import Goal, atan_ratio, pi, series
from packager.kernel.maths.floats import (
    FORMATS,
    bits_of,
    exact_sum,
    from_exponent_field,
    halves,
    with_sign,
)
from packager.kernel.memory import Buffer, MemorySpace

_DIGIT_BITS = 26  # so that a digit times half a float64 is exact
_WINDOW = 8  # digits of 2 / π that matter to any one argument
_DIGITS = 1024 // _DIGIT_BITS + _WINDOW
_LARGEST_SQUARE = 0.62  # of a reduced angle
_HUGE = 1 << 28  # whose square swallows a 1


@functools.cache
def _turn_digits() -> np.ndarray:
    """2 / π in base 2**26."""
    bits = _DIGITS * _DIGIT_BITS
    whole = int(Context(bits // 3).divide(2 << bits, pi(bits // 3)))
    shifts = range(bits - _DIGIT_BITS, -1, -_DIGIT_BITS)
    return np.array([(whole >> shift) % (1 << _DIGIT_BITS) for shift in shifts], np.float64)


def _quarter_turn_terms(x: Expr) -> list[Expr]:
    """Exact float64 products, largest first, that sum to `x * 2 / π` modulo 4."""
    units = [math.ldexp(1, -_DIGIT_BITS * (n + 1)) for n in range(_WINDOW)]
    if x.dtype is DType.FLOAT32:
        wide = e.cast(x, DType.FLOAT64)
        return [wide * (digit * unit) for digit, unit in zip(_turn_digits(), units, strict=False)]
    # The digits before `first` would only add whole turns.
    form = FORMATS[x.dtype]
    # Not by way of abs: on a GPU that leaves a NaN its sign, which would lead out of the table.
    field = e.cast(bits_of(x) >> form.fraction_bits, DType.INT32) & (2 * form.bias + 1)
    first = e.maximum(field - (form.bias + form.fraction_bits + 2), 0) / _DIGIT_BITS
    scale = from_exponent_field(e.cast(form.bias - first * _DIGIT_BITS, form.integer), x.dtype)
    head, tail = halves(x * scale)
    table, start = (
        Buffer(x.dtype, MemorySpace.TABLE, data=_turn_digits()),
        e.cast(first, DType.INDEX),
    )
    digits = [access.load(table, start + n) * unit for n, unit in enumerate(units)]
    terms = [head * digits[0]]
    for digit, before in zip(digits[1:], digits, strict=False):
        terms += [head * digit, tail * before]
    return terms


def _reduced_angle(x: Expr) -> tuple[Expr, Expr]:
    """x as an int32 count of quarter turns, modulo 4, and an angle within π / 4 of zero."""
    turns = rest = lost = e.const(0, DType.FLOAT64)
    for term in _quarter_turn_terms(x):
        rest, dropped = exact_sum(rest, e.fma(e.unary("round", term * 0.25), -4, term))
        whole = e.unary("round", rest)
        turns, rest, lost = turns + whole, rest - whole, lost + dropped
    if x.dtype is DType.FLOAT64:
        rest += lost
    angle = e.select(abs(x) < math.pi / 4, x, e.cast(rest * (math.pi / 2), x.dtype))
    return e.cast(bits_of(turns + FORMATS[DType.FLOAT64].rounder), DType.INT32), angle


def _sin_goal(square: Decimal) -> tuple[Decimal, Decimal]:
    return series(lambda k: -square / ((2 * k + 2) * (2 * k + 3))) / -6, 2 * square


def _cos_goal(square: Decimal) -> tuple[Decimal, Decimal]:
    return series(lambda k: -square / ((2 * k + 1) * (2 * k + 2))) / -2, 2 * square


def _sinh_goal(square: Decimal) -> tuple[Decimal, Decimal]:
    return -_sin_goal(-square)[0], square


def _atan_goal(square: Decimal) -> tuple[Decimal, Decimal]:
    return (atan_ratio(square) - 1) / square, 2 * square


def _even(x: Expr, goal: Goal, largest_square: float) -> Expr:
    """`1 + x**2 * goal(x**2)`."""
    square = x * x
    return e.fma(square, mathlib.fitted(square, goal, 0, largest_square), 1)


def _sine(turns: Expr, angle: Expr) -> Expr:
    sine = angle * _even(angle, _sin_goal, _LARGEST_SQUARE)
    value = e.select(e.equal(turns & 1, 0), sine, _even(angle, _cos_goal, _LARGEST_SQUARE))
    return e.select(e.equal(turns & 2, 0), value, -value)


def sin(x: Expr) -> Expr:
    return _sine(*_reduced_angle(x))


def cos(x: Expr) -> Expr:
    turns, angle = _reduced_angle(x)
    return _sine(turns + 1, angle)


def tan(x: Expr) -> Expr:
    turns, angle = _reduced_angle(x)
    return _sine(turns, angle) / _sine(turns + 1, angle)


def _angle(rise: Expr, run: Expr) -> Expr:
    """Of a point in the first quadrant."""
    is_steep = rise > run
    slope = e.select(is_steep, run, rise) / e.select(is_steep, rise, run)
    angle = slope * _even(slope, _atan_goal, 1)
    return e.select(is_steep, math.pi / 2 - angle, angle)


def _other_leg(x: Expr) -> Expr:
    return e.unary("sqrt", (1 - x) * (1 + x))


def atan(x: Expr) -> Expr:
    return with_sign(_angle(abs(x), e.const(1, x.dtype)), x)


def asin(x: Expr) -> Expr:
    return with_sign(_angle(abs(x), _other_leg(x)), x)


def acos(x: Expr) -> Expr:
    angle = _angle(_other_leg(x), abs(x))
    return e.select(x < 0, math.pi - angle, angle)


def sinh(x: Expr) -> Expr:
    half = mathlib.flushed_exp(abs(x), halvings=1)
    return e.select(abs(x) < 1, x * _even(x, _sinh_goal, 1), with_sign(half - 0.25 / half, x))


def cosh(x: Expr) -> Expr:
    half = mathlib.flushed_exp(abs(x), halvings=1)
    return half + 0.25 / half


def _area(size: Expr, excess: Expr) -> Expr:
    """log(1 + excess). For a huge size the excess overflows, but would be twice the size."""
    is_huge = size > _HUGE
    result = mathlib.log1p(e.select(is_huge, size - 1, excess))
    return e.select(is_huge, result + mathlib.LN2, result)


def asinh(x: Expr) -> Expr:
    size, square = abs(x), x * x
    return with_sign(_area(size, size + square / (1 + e.unary("sqrt", square + 1))), x)


def acosh(x: Expr) -> Expr:
    return e.select(x < 1, math.nan, _area(x, x - 1 + e.unary("sqrt", (x - 1) * (x + 1))))


def atanh(x: Expr) -> Expr:
    size = abs(x)
    return with_sign(0.5 * mathlib.log1p((size + size) / (1 - size)), x)
