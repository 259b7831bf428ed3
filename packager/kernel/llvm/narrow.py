"""Conversions of the types that are only stored, in operations that every target has."""

from __future__ import annotations

import math

import numpy as np

from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.kernel.llvm import half

_FRACTION, _BIAS = 23, 127  # of float32
_UNSIGNED_ZERO = (DType.FLOAT8_E4M3FNUZ, DType.FLOAT8_E5M2FNUZ)  # their NaN is the code of -0


def widen(value: Expr) -> Expr:
    """As its type's `arithmetic`. The bits of a byte above the element's own are ignored."""
    dtype = value.dtype
    if dtype.is_half:
        return half.widen(value)
    if dtype.is_integer:
        return e.bitcast(value, dtype.arithmetic) << 8 - dtype.bits >> 8 - dtype.bits
    if dtype in (DType.FLOAT8_E5M2, DType.FLOAT8_E4M3FN):
        return _through_float16(value)
    code = e.cast(e.bitcast(value, DType.UINT8), DType.INT32)
    if dtype is DType.FLOAT8_E8M0FNU:
        power = e.bitcast(e.maximum(code << _FRACTION, 1 << _FRACTION - 1), DType.FLOAT32)
        return e.select(e.equal(code, 0xFF), math.nan, power)
    info, sign = dtype.info, 1 << dtype.bits - 1
    magnitude = code & sign - 1
    normal = (magnitude << _FRACTION - info.nmant) + (_BIAS - 1 + info.minexp << _FRACTION)
    subnormal = e.cast(magnitude, DType.FLOAT32) * float(info.smallest_subnormal)
    bits = e.select(magnitude < 1 << info.nmant, e.bitcast(subnormal, DType.INT32), normal)
    wide = e.bitcast(bits | (code & sign) << 32 - dtype.bits, DType.FLOAT32)
    return e.select(e.equal(code, sign), math.nan, wide) if dtype in _UNSIGNED_ZERO else wide


def _through_float16(value: Expr) -> Expr:
    """Most processors widen that in one instruction, subnormals included."""
    code = e.cast(e.bitcast(value, DType.INT8), DType.INT16)
    if value.dtype is DType.FLOAT8_E5M2:
        return e.cast(e.bitcast(code << 8, DType.FLOAT16), DType.FLOAT32)
    bits = code << 7 & ~0x4000
    bits |= bits + 0x80 & 0x4000  # only NaN carries into the exponent's top bit
    return e.cast(e.bitcast(bits, DType.FLOAT16), DType.FLOAT32) * 256


def narrow(value: Expr, dtype: DType) -> Expr:
    """From its `arithmetic`, as ml_dtypes does. Integers wrap, and floats round to even.

    Too large a float gives an infinity, or else NaN, or else the largest number.
    """
    if dtype.is_half:
        return half.narrow(value, dtype)
    if dtype.is_integer:
        return e.bitcast(value & (1 << dtype.bits) - 1, dtype)
    code = _exponent(value) if dtype is DType.FLOAT8_E8M0FNU else _float_code(value, dtype)
    return e.bitcast(e.cast(code, DType.UINT8), dtype)


def _exponent(value: Expr) -> Expr:
    bits, least = e.bitcast(value, DType.UINT32), 1 << _FRACTION - 1
    rounded = e.select(bits > least, bits + least >> _FRACTION, 0)
    return e.select((bits > 0) & (bits < 0xFF << _FRACTION), rounded, 0xFF)


def _float_code(value: Expr, dtype: DType) -> Expr:
    info, size = dtype.info, abs(value)

    def code_of(number: float) -> int:
        return int(np.float32(number).astype(dtype.numpy).view(np.uint8))

    # Adding this leaves a subnormal's rounded fraction in the low bits.
    rounder = float(info.smallest_subnormal) * 2**_FRACTION
    subnormal = e.bitcast(size + rounder, DType.UINT32) & 0xFF
    rebiased = e.bitcast(size, DType.UINT32) - (_BIAS - 1 + info.minexp << _FRACTION)
    normal = e.minimum(half.round_off(rebiased, _FRACTION - info.nmant), code_of(math.inf))
    code = e.select(size < 2.0**info.minexp, subnormal, normal)
    signed = code | e.bitcast(value, DType.UINT32) >> 31 << dtype.bits - 1
    if dtype in _UNSIGNED_ZERO:
        signed = e.select(e.equal(code, 0), 0, signed)
    return e.select(e.is_nan(value), code_of(math.nan), signed)
