"""GGUF's quantised blocks of 32 elements."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.expr import Expr, Index
from packager.topi.registry import Kind, operator
from packager.topi.tensor import Tensor, compute, require, require_equal, table

_BlockBytes: TypeAlias = Callable[[Index], Expr]  # its bytes, by their offsets

_ELEMENTS = 32
_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_HALVED_POWERS = tuple(2.0 ** (exponent - 128) for exponent in range(256))
_FLOATS = {dtype.value: dtype for dtype in DType if dtype.is_float and not dtype.is_narrow}


def _real(value: Expr) -> Expr:
    return e.cast(value, DType.FLOAT32)


def _half(block: _BlockBytes, start: int) -> Expr:
    low, high = (e.cast(block(start + n), DType.UINT16) for n in range(2))
    return _real(e.bitcast(low | high << 8, DType.FLOAT16))


def _four_bits(block: _BlockBytes, start: int, j: Expr) -> Expr:
    """The low halves of 16 bytes come first, then their high halves."""
    return block(start + j % 16) >> e.cast(j // 16 * 4, DType.UINT8) & 15


def _five_bits(block: _BlockBytes, start: int, j: Expr) -> Expr:
    top = block(start + j // 8) >> e.cast(j % 8, DType.UINT8) & 1
    return _four_bits(block, start + 4, j) | top << 4


def _signed(byte: Expr) -> Expr:
    return _real(e.bitcast(byte, DType.INT8))


def _look_up(entries: Sequence[float], code: Expr) -> Expr:
    return table(np.array(entries, np.float32))[e.cast(code, DType.INDEX)]


# The bytes of a block, and its element j.
_FORMATS: Mapping[str, tuple[int, Callable[[_BlockBytes, Expr], Expr]]] = {
    "gguf:q4_0": (18, lambda b, j: _half(b, 0) * (_real(_four_bits(b, 2, j)) - 8)),
    "gguf:q4_1": (20, lambda b, j: _half(b, 0) * _real(_four_bits(b, 4, j)) + _half(b, 2)),
    "gguf:q5_0": (22, lambda b, j: _half(b, 0) * (_real(_five_bits(b, 2, j)) - 16)),
    "gguf:q5_1": (24, lambda b, j: _half(b, 0) * _real(_five_bits(b, 4, j)) + _half(b, 2)),
    "gguf:q8_0": (34, lambda b, j: _half(b, 0) * _signed(b(2 + j))),
    "gguf:q8_1": (36, lambda b, j: _half(b, 0) * _signed(b(4 + j))),
    "gguf:iq4_nl": (18, lambda b, j: _half(b, 0) * _look_up(_NONLINEAR, _four_bits(b, 2, j))),
    "gguf:mxfp4": (
        17,
        lambda b, j: _look_up(_HALVED_POWERS, b(0)) * _look_up(_DOUBLED_FP4, _four_bits(b, 1, j)),
    ),
}


@operator("DequantizePacked", kind=Kind.MOVEMENT)
def dequantize_packed(
    x: Tensor, *, format: str, shape: Sequence[int], output_dtype: int = DType.FLOAT32.value
) -> Tensor:
    require(format in _FORMATS, f"format {format!r} is not supported, only {', '.join(_FORMATS)}")
    require(output_dtype in _FLOATS, "its output_dtype must be a float of 16 to 64 bits")
    size, decode = _FORMATS[format]
    require(
        shape and sizes.equal(shape[-1] % _ELEMENTS, 0),
        f"rows of {list(shape)} are no whole blocks",
    )
    needed = math.prod(shape) // _ELEMENTS * size
    misfit = f"{x.type} is not {needed} bytes"
    require(x.dtype is DType.UINT8, misfit)
    require_equal(x.shape, (needed,), misfit)

    def element(*i: Expr) -> Expr:
        flat = e.ravel(i, shape)
        return decode(lambda offset: x[flat // _ELEMENTS * size + offset], flat % _ELEMENTS)

    return compute(shape, _FLOATS[output_dtype], element)
