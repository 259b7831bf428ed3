"""GGUF's quantised blocks."""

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

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_HALVED_POWERS = tuple(2.0 ** (exponent - 128) for exponent in range(256))
_FLOATS = {dtype.value: dtype for dtype in DType if dtype.is_float and not dtype.is_narrow}


def _real(value: Expr) -> Expr:
    return e.cast(value, DType.FLOAT32)


def _half(block: _BlockBytes, start: int) -> Expr:
    low, high = (e.cast(block(start + n), DType.UINT16) for n in range(2))
    return _real(e.bitcast(low | high << 8, DType.FLOAT16))


def _planes(block: _BlockBytes, start: int, j: Expr, bits: int, run: int) -> Expr:
    """Field j. The lowest bits of a run of bytes come first, then their next bits, and so on."""
    fields = 8 // bits
    byte = block(start + j // (run * fields) * run + j % run)
    return byte >> e.cast(j // run % fields * bits, DType.UINT8) & (1 << bits) - 1


def _four_bits(block: _BlockBytes, start: int, j: Expr) -> Expr:
    return _planes(block, start, j, 4, 16)


def _five_bits(block: _BlockBytes, start: int, j: Expr) -> Expr:
    return _four_bits(block, start + 4, j) | _planes(block, start, j, 1, 1) << 4


def _signed(byte: Expr) -> Expr:
    return _real(e.bitcast(byte, DType.INT8))


def _look_up(entries: Sequence[float], code: Expr) -> Expr:
    return table(np.array(entries, np.float32))[e.cast(code, DType.INDEX)]


def _q2_k(b: _BlockBytes, j: Expr) -> Expr:
    scale, least = _half(b, 80) * _real(b(j // 16) & 15), _half(b, 82) * _real(b(j // 16) >> 4)
    return scale * _real(_planes(b, 16, j, 2, 32)) - least


def _q3_k(b: _BlockBytes, j: Expr) -> Expr:
    scale = _planes(b, 96, j // 16, 4, 8) | _planes(b, 104, j // 16, 2, 4) << 4
    code = _planes(b, 32, j, 2, 32) | _planes(b, 0, j, 1, 32) << 2
    return _half(b, 108) * (_real(scale) - 32) * (_real(code) - 4)


def _with_six_bit_scales(b: _BlockBytes, j: Expr, code: Expr) -> Expr:
    """The last four groups keep the top bits of their scales with those of the first four."""
    group = j // 32

    def factor(which: int) -> Expr:
        early, late = b(4 + 4 * which + group % 4), b(12 + group % 4) >> 4 * which & 15
        return _half(b, 2 * which) * _real(e.select(group < 4, early & 63, late | early >> 6 << 4))

    return factor(0) * _real(code) - factor(1)


def _q5_k(b: _BlockBytes, j: Expr) -> Expr:
    return _with_six_bit_scales(b, j, _planes(b, 48, j, 4, 32) | _planes(b, 16, j, 1, 32) << 4)


def _q6_k(b: _BlockBytes, j: Expr) -> Expr:
    code = _planes(b, 0, j, 4, 64) | _planes(b, 128, j, 2, 32) << 4
    return _half(b, 208) * _signed(b(192 + j // 16)) * (_real(code) - 32)


def _q8_k(b: _BlockBytes, j: Expr) -> Expr:
    word = sum(e.cast(b(n), DType.UINT32) << 8 * n for n in range(1, 4))
    return e.bitcast(e.cast(b(0), DType.UINT32) | word, DType.FLOAT32) * _signed(b(4 + j))


def _mxfp4(b: _BlockBytes, j: Expr) -> Expr:
    return _look_up(_HALVED_POWERS, b(0)) * _look_up(_DOUBLED_FP4, _four_bits(b, 1, j))


# The elements of a block, its bytes, and its element j.
_FORMATS: Mapping[str, tuple[int, int, Callable[[_BlockBytes, Expr], Expr]]] = {
    "gguf:q4_0": (32, 18, lambda b, j: _half(b, 0) * (_real(_four_bits(b, 2, j)) - 8)),
    "gguf:q4_1": (32, 20, lambda b, j: _half(b, 0) * _real(_four_bits(b, 4, j)) + _half(b, 2)),
    "gguf:q5_0": (32, 22, lambda b, j: _half(b, 0) * (_real(_five_bits(b, 2, j)) - 16)),
    "gguf:q5_1": (32, 24, lambda b, j: _half(b, 0) * _real(_five_bits(b, 4, j)) + _half(b, 2)),
    "gguf:q8_0": (32, 34, lambda b, j: _half(b, 0) * _signed(b(2 + j))),
    "gguf:q8_1": (32, 36, lambda b, j: _half(b, 0) * _signed(b(4 + j))),
    "gguf:iq4_nl": (32, 18, lambda b, j: _half(b, 0) * _look_up(_NONLINEAR, _four_bits(b, 2, j))),
    "gguf:mxfp4": (32, 17, _mxfp4),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, lambda b, j: _with_six_bit_scales(b, j, _planes(b, 16, j, 4, 32))),
    "gguf:q5_k": (256, 176, _q5_k),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (256, 292, _q8_k),
}


@operator("DequantizePacked", kind=Kind.MOVEMENT)
def dequantize_packed(
    x: Tensor, *, format: str, shape: Sequence[int], output_dtype: int = DType.FLOAT32.value
) -> Tensor:
    way_out = f"quantise the model to one of: {', '.join(_FORMATS)}"
    require(format in _FORMATS, f"format {format!r} is not supported\n  {way_out}")
    require(output_dtype in _FLOATS, "its output_dtype must be a float of 16 to 64 bits")
    elements, size, decode = _FORMATS[format]
    require(
        shape and sizes.equal(shape[-1] % elements, 0),
        f"rows of {list(shape)} are no whole blocks",
    )
    needed = math.prod(shape) // elements * size
    misfit = f"{x.type} is not {needed} bytes"
    require(x.dtype is DType.UINT8, misfit)
    require_equal(x.shape, (needed,), misfit)

    def element(*i: Expr) -> Expr:
        flat = e.ravel(i, shape)
        return decode(lambda offset: x[flat // elements * size + offset], flat % elements)

    return compute(shape, _FLOATS[output_dtype], element)
