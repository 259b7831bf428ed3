"""float16 and bfloat16 conversions as integer arithmetic, which every target has."""

from __future__ import annotations

from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.expr import Expr

_SIGN = 0x8000_0000
_INFINITY = 0x7F80_0000
_REBIAS = (127 - 15) << 23  # float32's exponent bias less float16's
_DROPPED = 23 - 10  # fraction bits that float16 lacks


def widen(value: Expr) -> Expr:
    """A 16-bit float as float32."""
    bits = e.cast(e.bitcast(value, DType.UINT16), DType.UINT32)
    if value.dtype is DType.BFLOAT16:
        return e.bitcast(bits << 16, DType.FLOAT32)
    magnitude = bits & 0x7FFF
    subnormal = e.cast(e.bitcast(magnitude, DType.INT32), DType.FLOAT32) * 2.0**-24
    moved = magnitude << _DROPPED
    wide = e.select(magnitude >= 0x7C00, moved | _INFINITY, moved + _REBIAS)
    wide = e.select(magnitude < 0x0400, e.bitcast(subnormal, DType.UINT32), wide)
    return e.bitcast(wide | ((bits << 16) & _SIGN), DType.FLOAT32)


def narrow(value: Expr, dtype: DType) -> Expr:
    """A float32 rounded to the nearest 16-bit float, ties to even."""
    bits = e.bitcast(value, DType.UINT32)
    if dtype is DType.BFLOAT16:
        short = e.select(e.is_nan(value), 0x7FC0, round_off(bits, 16))
    else:
        # Adding a half leaves a subnormal's rounded fraction in the low bits.
        subnormal = e.bitcast(abs(value) + 0.5, DType.UINT32) & 0x07FF
        normal = e.minimum(round_off((bits & (_SIGN - 1)) - _REBIAS, _DROPPED), 0x7C00)
        short = e.select(abs(value) < 2.0**-14, subnormal, normal)
        short = e.select(e.is_nan(value), 0x7E00, short) | ((bits & _SIGN) >> 16)
    return e.bitcast(e.cast(short, DType.UINT16), dtype)


def round_off(bits: Expr, count: int) -> Expr:
    return (bits + ((1 << (count - 1)) - 1) + ((bits >> count) & 1)) >> count
