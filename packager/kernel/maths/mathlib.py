"""Transcendental functions as polynomials: libm's are scalar, and GPUs have none.

Each takes float32 or float64, has no branch, is right to a few units in the last place with
or without a fused multiply-add, and treats NaN, infinity and signed zero as C does.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from decimal import Context, Decimal

from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.kernel.maths.fitting import Goal, fit, pi, series
from packager.kernel.maths.floats import FORMATS, bits_of, from_exponent_field, is_finite, with_sign

_PRECISE = Context(60)
_PRECISE_LN2 = _PRECISE.ln(2)
LN2 = float(_PRECISE_LN2)
_SATURATED = 40  # exp(-40) vanishes beside 1, even in float64
# Where erf rounds to one.
_ERF_ENDS = {DType.FLOAT32: 4.0, DType.FLOAT64: 6.0}
LARGEST_LOG_SQUARE = 0.0295  # of `s` in log(m) = 2 atanh(s), for m within a factor √2 of one


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """By Horner's rule. The constant term comes first."""
    total = e.const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = e.fma(total, x, coefficient)
    return total


def fitted(x: Expr, goal: Goal, low: float, high: float) -> Expr:
    """`goal`'s function between `low` and `high`, to the precision of x's type."""
    return polynomial(x, fit(goal, low, high, FORMATS[x.dtype].roundoff))


def ln2_parts(dtype: DType) -> tuple[float, float]:
    """ln 2 as a sum, whose first part is short enough to multiply by any exponent exactly."""
    form = FORMATS[dtype]
    scale = 1 << (form.fraction_bits - form.bias.bit_length() - 1)
    head = math.floor(LN2 * scale) / scale
    return head, float(_PRECISE.subtract(_PRECISE_LN2, Decimal.from_float(head)))


def nearest_power(x: Expr, factor: float, offset: Expr | int = 0) -> tuple[Expr, Expr]:
    """The integer n nearest to `x * factor`, and 2**(n + offset).

    The power must be a normal number, or the one just below them, which comes out as zero.
    """
    form = FORMATS[x.dtype]
    magic = form.rounder + form.bias + offset
    shifted = x + magic if factor == 1 else e.fma(x, factor, magic)
    return shifted - magic, from_exponent_field(bits_of(shifted), x.dtype)


def less_ln2s(x: Expr, n: Expr) -> Expr:
    head, tail = ln2_parts(x.dtype)
    return e.fma(n, -tail, e.fma(n, -head, x))


def _exp_goal(x: Decimal) -> tuple[Decimal, Decimal]:
    return (x.exp() - 1 - x) / (x * x), abs(x)


def expm1_ratio(dtype: DType) -> tuple[float, ...]:
    """The coefficients of expm1(x) / x, within half of ln 2 from zero."""
    return (1.0, *fit(_exp_goal, -0.347, 0.347, FORMATS[dtype].roundoff))


def exp(x: Expr) -> Expr:
    """e**x, down to the smallest subnormal."""
    form = FORMATS[x.dtype]
    lift = form.fraction_bits + 3
    lowest = -(form.bias + lift - 2) * LN2  # whose result rounds to zero
    # The power of two comes in two normal factors, so that only the last product rounds to a
    # subnormal. A factor of zero spares masked inputs the slow arithmetic of an underflow.
    offset = e.select(x < 0, e.const(lift, x.dtype), -1)
    rest = e.select(x < 0, e.select(x < lowest, 0, e.const(2.0**-lift, x.dtype)), 2)
    x = e.clamp(x, lowest, (form.bias + 1.25) * LN2)
    n, power = nearest_power(x, 1 / LN2, offset)
    return polynomial(less_ln2s(x, n), (1, *expm1_ratio(x.dtype))) * power * rest


def flushed_exp(x: Expr, halvings: int = 0) -> Expr:
    """e**x / 2**halvings, or zero for a subnormal, which is slow. For where that cannot matter."""
    bias = FORMATS[x.dtype].bias
    x = e.clamp(x, (1 + halvings - bias) * LN2, (bias + halvings + 1.25) * LN2)
    # Half of the power, since that itself can overflow when the result does not.
    n, half = nearest_power(x, 1 / LN2, -1 - halvings)
    return polynomial(less_ln2s(x, n), [2 * c for c in (1, *expm1_ratio(x.dtype))]) * half


def _scaled_expm1(rest: Expr, power: Expr, unit: float) -> Expr:
    """`power * exp(rest * unit) - 1`, without cancellation where the power is one."""
    small = rest * polynomial(rest, _rescaled((0, *expm1_ratio(rest.dtype)), unit)[1:])
    return e.fma(power, small, -(1 - power))  # negated twice to keep the sign of zero


def _rescaled(coefficients: Sequence[float], factor: float) -> list[float]:
    """The coefficients of p(x * factor)."""
    return [c * math.prod([factor] * power) for power, c in enumerate(coefficients)]


def bounded_expm1(x: Expr) -> Expr:
    """`expm1` for callers that need no x above 40."""
    x = e.clamp(x, -_SATURATED, _SATURATED)
    n, power = nearest_power(x, 1 / LN2)
    return _scaled_expm1(less_ln2s(x, n), power, 1)


def expm1(x: Expr) -> Expr:
    return e.select(x > _SATURATED, flushed_exp(x), bounded_expm1(x))


def sigmoid(x: Expr) -> Expr:
    """Both sides of 1 / (1 + exp(-x)) are scaled, or it would overflow for a subnormal result."""
    halvings = FORMATS[x.dtype].fraction_bits
    one = math.ldexp(1, -halvings)
    return one / (one + flushed_exp(-x, halvings))


def tanh(x: Expr) -> Expr:
    grown = bounded_expm1(x + x)
    return grown / (grown + 2)


def _erfc_goal(x: Decimal) -> tuple[Decimal, Decimal]:
    """log2(erfc(x)) / x, weighted by what its error does to erf(x)."""
    square = x * x
    value = 2 / pi().sqrt() * x * (-square).exp() * series(lambda k: 2 * square / (2 * k + 1))
    return (1 - value).ln() / _PRECISE_LN2 / x, x * _PRECISE_LN2 * (1 - value) / value


def _log2_erfc(x: Expr, factor: float) -> Expr:
    """Of `x * factor`, which must be between zero and the end of erf."""
    terms = fit(_erfc_goal, 0, _ERF_ENDS[x.dtype], FORMATS[x.dtype].roundoff)
    return x * polynomial(x, _rescaled((0, *terms), factor)[1:])


def erf(x: Expr) -> Expr:
    exponent = _log2_erfc(e.minimum(abs(x), _ERF_ENDS[x.dtype]), 1)
    n, power = nearest_power(exponent, 1)
    return with_sign(abs(_scaled_expm1(exponent - n, power, LN2)), x)


def exp2_goal(x: Decimal) -> tuple[Decimal, Decimal]:
    """(2**x - 1) / x, weighted by what its error does to 2**x."""
    value = (x * _PRECISE_LN2).exp()
    return (value - 1) / x, abs(x) / value


def short_exp2(x: Expr) -> Expr:
    """2**x within a half from zero, to two units in the last place."""
    return polynomial(x, (1, *fit(exp2_goal, -0.5, 0.5, 2 * FORMATS[x.dtype].roundoff)))


def decay(x: Expr) -> Expr:
    """exp(x) for x <= 0, as if x had been rounded once more. Exactly 1 at 0, and 0 at -inf."""
    x = e.maximum(x, -FORMATS[x.dtype].bias * LN2)
    n, power = nearest_power(x, 1 / LN2)
    return short_exp2(e.fma(x, 1 / LN2, -n)) * power


def gelu(x: Expr) -> Expr:
    """x times the normal distribution function. Its error is relative to x, as that of 1 + erf."""
    end = _ERF_ENDS[x.dtype] * math.sqrt(2)
    size = e.select(abs(x) < end, abs(x), 0)  # beyond the end, nothing is taken off
    exponent = _log2_erfc(size, math.sqrt(0.5))
    n, half = nearest_power(exponent, 1, -1)
    return e.fma(-size * half, short_exp2(exponent - n), e.maximum(x, -0.0))


def log_parts(x: Expr) -> tuple[Expr, Expr]:
    """n and f such that a positive, finite x is `2**n * (1 + f)`, with f as small as can be."""
    form = FORMATS[x.dtype]
    is_subnormal = x < math.ldexp(1, 1 - form.bias)
    bits = bits_of(x * e.select(is_subnormal, e.const(1 << form.fraction_bits, x.dtype), 1))
    n = (bits - bits_of(e.const(math.sqrt(0.5), x.dtype))) >> form.fraction_bits
    fraction = e.bitcast(bits - (n << form.fraction_bits), x.dtype) - 1
    exponent = e.cast(e.cast(n, DType.INT32), x.dtype)
    return e.select(is_subnormal, exponent - form.fraction_bits, exponent), fraction


def _log_goal(square: Decimal) -> tuple[Decimal, Decimal]:
    """(2 atanh(s) - 2 s) / s**3, given s squared."""
    return series(lambda k: square * (2 * k + 1) / (2 * k + 3)) * 2 / 3, square


def log(x: Expr) -> Expr:
    n, f = log_parts(x)
    s = f / (f + 2)
    square = s * s
    beyond = square * fitted(square, _log_goal, 0, LARGEST_LOG_SQUARE)
    head, tail = ln2_parts(x.dtype)
    result = e.fma(n, head, f + e.fma(s, beyond - f, n * tail))  # 2 s is f - s f
    special = e.select(x < 0, math.nan, e.select(e.equal(x, 0), -math.inf, x))
    return e.select((x > 0) & (x < math.inf), result, special)


def log1p(x: Expr) -> Expr:
    rounded = x + 1
    correction = (x - (rounded - 1)) / rounded
    result = log(rounded) + e.select(is_finite(correction), correction, 0)
    return e.select(e.equal(rounded, 1), x, result)


def softplus(x: Expr) -> Expr:
    return e.maximum(x, 0) + log1p(exp(e.select(x < 0, x, -e.minimum(x, _SATURATED))))
