"""Raising to a power."""

from __future__ import annotations

import functools
import math
from decimal import Decimal
from fractions import Fraction

from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.kernel.maths import mathlib
from packager.kernel.maths.fitting import fit, series
from packager.kernel.maths.floats import FORMATS, bits_of, exact_product, exact_sum, is_finite

# Constant exponents that become products and roots. With others, the roundings would add up.
_MULTIPLIED = (*range(-4, 5), -1.5, -0.5, 0.25, 0.5, 0.75, 1.5)
_EXPONENT_BITS = 6  # a larger power of any integer but 0, 1 and -1 overflows


def power(base: Expr, exponent: Expr) -> Expr:
    """C's pow, in the base's type. The exponent may have any type."""
    if not base.dtype.is_float:
        return _of_integer(base, exponent)
    if exponent.op == "const" and exponent.payload in _MULTIPLIED:
        return _by_products(base, int(4 * exponent.payload))
    # The logarithm's error grows with the exponent, so it needs more precision than the result.
    x, y = e.cast(base, DType.FLOAT64), e.cast(exponent, DType.FLOAT64)
    if base.dtype is DType.FLOAT64:
        return _with_special_cases(x, y, _extended_power(abs(x), y))
    magnitude = mathlib.flushed_exp(y * mathlib.log(abs(x)))
    return e.cast(_with_special_cases(x, y, magnitude), base.dtype)


def _by_products(x: Expr, quarters: int) -> Expr:
    """x ** (quarters / 4), from products and square roots."""
    if quarters % 4:  # such powers of -inf and -0 are those of inf and 0
        x = e.select(e.equal(x, -math.inf), math.inf, x + 0.0)
    count, numerator = abs(quarters), e.const(1, x.dtype)
    if quarters < -4:  # scaled, or the product would overflow where its inverse is subnormal
        shift = FORMATS[x.dtype].fraction_bits // 6 + 1
        numerator = e.select(abs(x) > 1, 2.0 ** (-shift * count), numerator)
        x = e.select(abs(x) > 1, x * 16.0**-shift, x)
    root = e.unary("sqrt", x)
    factors = [x] * (count // 4) + [root] * (count // 2 % 2) + [e.unary("sqrt", root)] * (count % 2)
    product = functools.reduce(Expr.__mul__, factors, e.const(1, x.dtype))
    return numerator / product if quarters < 0 else product


def _is_whole(x: Expr) -> Expr:
    return e.equal(e.unary("trunc", x), x)


def _with_special_cases(x: Expr, y: Expr, magnitude: Expr) -> Expr:
    """`magnitude` is abs(x) ** y, wherever x is finite and neither zero nor ±1."""
    limit = e.select((abs(x) > 1) ^ (y < 0), e.const(math.inf, x.dtype), 0)
    magnitude = e.select(is_finite(x) & (abs(x) > 0), magnitude, limit)
    magnitude = e.select(e.equal(abs(x), 1), 1, magnitude)
    is_odd = _is_whole(y) & ~_is_whole(y * 0.5)
    result = e.select(is_odd & (bits_of(x) < 0), -magnitude, magnitude)
    is_undefined = e.is_nan(x) | e.is_nan(y) | ((x < 0) & is_finite(x) & ~_is_whole(y))
    return e.select(e.equal(x, 1) | e.equal(y, 0), 1, e.select(is_undefined, math.nan, result))


def _log_tail_goal(square: Decimal) -> tuple[Decimal, Decimal]:
    """The series of 2 atanh(s) from its third term on, over s**5, given s squared."""
    return series(lambda k: square * (2 * k + 3) / (2 * k + 5)) * 2 / 5, square * square


def _extended_log(x: Expr) -> tuple[Expr, Expr]:
    """The logarithm of a float64 as the sum of two, right to about 64 bits."""
    n, f = mathlib.log_parts(x)
    divisor, divisor_lost = exact_sum(f, e.const(2, x.dtype))
    s = f / divisor
    back, back_lost = exact_product(s, divisor)
    s_lost = (f - back - back_lost - s * divisor_lost) / divisor
    square, square_lost = exact_product(s, s)
    cube, cube_lost = exact_product(square, s)
    second, second_lost = exact_product(cube, e.const(2 / 3, x.dtype))
    second_lost += (cube_lost + square_lost * s) * (2 / 3)
    second_lost += cube * float(Fraction(2, 3) - Fraction(2 / 3))
    terms = fit(_log_tail_goal, 0, mathlib.LARGEST_LOG_SQUARE, math.ldexp(1, -65))
    ln2_head, ln2_tail = mathlib.ln2_parts(x.dtype)
    total, lost = n * ln2_head, n * ln2_tail + 2 * s_lost / (1 - square) + second_lost
    for term in (s + s, second, cube * square * mathlib.polynomial(square, terms)):
        total, dropped = exact_sum(total, term)
        lost += dropped
    return exact_sum(total, lost)


def _extended_power(x: Expr, y: Expr) -> Expr:
    log, log_lost = _extended_log(x)
    exponent, lost = exact_product(y, log)
    end = 1.1 * FORMATS[x.dtype].bias * mathlib.LN2  # past both overflow and the subnormals
    lost = e.select(abs(exponent) < end, e.fma(y, log_lost, lost), 0)
    exponent = e.clamp(exponent, -end, end)
    # The power of two comes in two factors, each of which is a normal number.
    n, _ = mathlib.nearest_power(exponent, 1 / mathlib.LN2)
    half, first = mathlib.nearest_power(n, 0.5)
    _, second = mathlib.nearest_power(n - half, 1)
    rest = mathlib.less_ln2s(exponent, n) + lost
    return mathlib.polynomial(rest, (1, *mathlib.expm1_ratio(x.dtype))) * first * second


def _of_integer(base: Expr, exponent: Expr) -> Expr:
    """Exact where the result fits. Fractions are truncated."""
    if exponent.dtype.is_float:
        # The nudge keeps a whole result that came out just short from being truncated.
        real = power(e.cast(base, DType.FLOAT64), exponent) * (1 + math.ldexp(1, -51))
        exact = _of_integer(base, e.cast(exponent, DType.INT64))
        return e.select(_is_whole(exponent), exact, e.cast(real, base.dtype))
    largest = (1 << _EXPONENT_BITS) - 1
    is_small = (exponent >= 0) & (exponent <= largest)
    count = e.select(is_small, exponent, (exponent & 1) + (largest - 1))
    result, factor = e.const(1, base.dtype), base
    for bit in range(_EXPONENT_BITS):
        result = e.select(e.equal(count & (1 << bit), 0), result, result * factor)
        factor = factor * factor
    return e.select((exponent < 0) & ~e.equal(abs(base), 1), 0, result)
