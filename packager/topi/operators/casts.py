"""Changes of element type."""

from __future__ import annotations

from packager.ir.dtype import DType
from packager.ir.graph import WIDEN
from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.topi.arguments import numbered_type
from packager.topi.registry import Kind, Trait, operator
from packager.topi.tensor import Tensor, compute, require, require_one_of

_ONE = 1 << 23  # in a float32's exponent
_CARRIES = {"up": _ONE - 1, "down": 0, "nearest": _ONE // 2}


@operator("Cast", WIDEN, kind=Kind.ELEMENTWISE, traits=Trait.NO_OP_IF_SAME_TYPE)
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """`saturate` and `round_mode` concern only 8-bit floats."""
    dtype = numbered_type(to)
    if dtype.is_narrow and dtype.is_integer and x.dtype.is_float:
        return compute(x.shape, dtype, lambda *i: _zero_unless_held(x[i], dtype))
    if dtype is x.dtype or not (dtype.is_float and dtype.is_narrow):
        return compute(x.shape, dtype, lambda *i: x.stored(i))
    if dtype is not DType.FLOAT8_E8M0FNU:
        return compute(x.shape, dtype, lambda *i: narrow_float(x[i], dtype, saturate))
    require_one_of("round_mode", round_mode, _CARRIES)
    return compute(x.shape, dtype, lambda *i: _power_of_two(x[i], round_mode, saturate))


def _zero_unless_held(value: Expr, dtype: DType) -> Expr:
    """ONNX leaves a float beyond an integer type's range open, but its tests expect this."""
    return e.select((value > dtype.lowest - 1) & (value < dtype.highest + 1), value, 0)


def narrow_float(value: Expr, dtype: DType, saturate: int) -> Expr:
    value, largest = e.cast(value, DType.FLOAT32), float(dtype.info.max)
    return e.cast(e.clamp(value, -largest, largest) if saturate else value, dtype)


def _power_of_two(value: Expr, round_mode: str, saturate: int) -> Expr:
    """ONNX leaves a negative number open: it counts as its magnitude."""
    # In integers, since the least power is a subnormal, which ARMv7 would take for zero.
    size = e.bitcast(e.cast(value, DType.FLOAT32), DType.INT32) & 0x7FFF_FFFF
    bits = e.clamp(size, _ONE // 2, 254 * _ONE)
    is_number = size <= 255 * _ONE if saturate else e.equal(bits, size)
    bits = e.select(bits < _ONE, 2 * bits - _ONE, bits)
    code = e.select(is_number, bits + _CARRIES[round_mode] >> 23, 0xFF)
    return e.bitcast(e.cast(code, DType.UINT8), DType.FLOAT8_E8M0FNU)


@operator("BitCast", kind=Kind.ELEMENTWISE, traits=Trait.TYPE_DEPENDENT)
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = numbered_type(to)
    require(dtype.bits == x.dtype.bits, f"{x.dtype} and {dtype} differ in width")

    def element(*i: Expr) -> Expr:
        # A bool is a byte only in memory.
        return x[i] if DType.BOOL in (x.dtype, dtype) else e.bitcast(x.stored(i), dtype)

    return compute(x.shape, dtype, element)
