"""Conversions between types."""

from __future__ import annotations

from packager.ir.dtype import DType
from packager.kernel.expr.core import (
    Expr,
    const,
    equal,
    node,
)


def cast(value: Expr, dtype: DType) -> Expr:
    """Convert as C does. Where C leaves it open, a float saturates and NaN gives zero.

    Unsigned and narrow integers are reached by way of `truncation_type`, and wrap from there.
    """
    if value.dtype is dtype:
        return value
    if (wide := value.dtype.arithmetic) is not value.dtype:
        if value.op == "const":
            return cast(const(value.payload, wide), dtype)
        return cast(node("cast", wide, (value,), lanes=value.lanes), dtype)
    if dtype.arithmetic is not dtype:
        if value.op == "cast" and value.args[0].dtype is dtype:
            return value.args[0]
        value = cast(value, dtype.arithmetic)
    elif dtype is DType.BOOL:
        return ~equal(value, 0)
    elif value.op == "const" and (
        dtype.is_float or (not value.dtype.is_float and dtype.lowest <= value.low <= dtype.highest)
    ):
        return const(value.payload, dtype)
    return node("cast", dtype, (value,), lanes=value.lanes)


def truncation_type(dtype: DType) -> DType:
    """The signed type that a float is truncated to on its way to the integer type `dtype`."""
    return DType.INT32 if dtype.size < 4 or dtype is DType.INT32 else DType.INT64


def reinterpret(value: Expr, dtype: DType) -> Expr:
    """The same bytes, as however many lanes of that type they make."""
    lanes = value.lanes * value.dtype.size // dtype.size
    return value if value.dtype is dtype else node("bitcast", dtype, (value,), lanes=lanes)


def bitcast(value: Expr, dtype: DType) -> Expr:
    return value if value.dtype is dtype else node("bitcast", dtype, (value,), lanes=value.lanes)
