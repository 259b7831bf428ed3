"""The parts of a float32 or float64, and arithmetic that keeps its rounding error."""

from __future__ import annotations

import math
from dataclasses import dataclass

from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.expr import Expr


@dataclass(frozen=True)
class _FloatFormat:
    integer: DType  # of the same width
    fraction_bits: int
    bias: int

    @property
    def roundoff(self) -> float:
        """The largest relative error of one rounding."""
        return math.ldexp(0.5, -self.fraction_bits)

    @property
    def rounder(self) -> float:
        """Adding this to a small number rounds it, and leaves the integer in the low bits."""
        return math.ldexp(1.5, self.fraction_bits)


FORMATS = {
    DType.FLOAT32: _FloatFormat(DType.INT32, 23, 127),
    DType.FLOAT64: _FloatFormat(DType.INT64, 52, 1023),
}


def bits_of(x: Expr) -> Expr:
    return e.bitcast(x, FORMATS[x.dtype].integer)


def is_finite(x: Expr) -> Expr:
    return abs(x) < math.inf


def with_sign(magnitude: Expr, source: Expr) -> Expr:
    """`magnitude`, whose sign bit must be clear, with the sign of `source`."""
    sign = bits_of(source) & FORMATS[source.dtype].integer.lowest
    return e.bitcast(bits_of(magnitude) | sign, magnitude.dtype)


def from_exponent_field(field: Expr, dtype: DType) -> Expr:
    """The power of two whose exponent field is the low bits of the integer `field`."""
    return e.bitcast(field << FORMATS[dtype].fraction_bits, dtype)


def halves(x: Expr) -> tuple[Expr, Expr]:
    """A float64 as the sum of its leading 26 bits and its other 27."""
    head = e.bitcast(bits_of(x) & -(1 << 27), x.dtype)
    return head, x - head


def exact_sum(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """The rounded sum, and what the rounding lost."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def exact_product(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """The rounded product of float64s, and what the rounding lost. It needs no fused multiply."""
    (a_head, a_tail), (b_head, b_tail), product = halves(a), halves(b), a * b
    lost = e.fma(a_tail, b_head, e.fma(a_head, b_tail, e.fma(a_head, b_head, -product)))
    return product, e.fma(a_tail, b_tail, lost)


def remainder(a: Expr, b: Expr) -> Expr:
    """C's fmod, which is exact however far apart the exponents are.

    With whole significands it is `top * 2**gap` modulo `bottom`, found by repeated squaring.
    """
    (top, top_field), (bottom, field) = _whole_significand(a), _whole_significand(b)
    gap = e.maximum(top_field - field, 0)

    def times(x: Expr, y: Expr) -> Expr:
        product = x * y
        if a.dtype is DType.FLOAT64:  # it wrapped, but its distance from a near multiple is right
            near = e.cast(x, a.dtype) * e.cast(y, a.dtype) / e.cast(bottom, a.dtype)
            product = product - e.cast(near, DType.INT64) * bottom
        return e.binary("rem", product, bottom)

    form = FORMATS[a.dtype]
    squarings = form.bias.bit_length() - 4  # the gap's leading five bits need only a shift
    power = e.binary("rem", e.binary("shl", 1, gap >> squarings), bottom)
    for bit in reversed(range(squarings)):
        power = times(power, power << ((gap >> bit) & 1))
    rest = times(power, top)
    fraction = e.cast(e.select(rest < 0, rest + bottom, rest), a.dtype) * (2 * form.roundoff)
    result = with_sign(fraction * from_exponent_field(e.cast(field, form.integer), a.dtype), a)
    return e.select(is_finite(a) & (abs(b) > 0), e.select(abs(a) < abs(b), a, result), math.nan)


def _whole_significand(x: Expr) -> tuple[Expr, Expr]:
    """The significand and the exponent field, as int64. A subnormal's field counts as 1."""
    shift = FORMATS[x.dtype].fraction_bits
    bits = e.cast(bits_of(abs(x)), DType.INT64)
    field = e.maximum(bits >> shift, 1)
    return bits - ((field - 1) << shift), field
