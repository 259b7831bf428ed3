"""A matmul whose weights stay quantised, with a scale for each block of a column."""

from __future__ import annotations

import math

import numpy as np

from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.expr import Expr, Index, Operand
from packager.topi.operators.linear import matmul
from packager.topi.registry import Kind, Trait, operator
from packager.topi.tensor import Tensor, compute

BLOCK_MATMUL = "BlockMatMul"
SCALE_COLUMNS = 16  # whose scales lie together: as many as the widest vector has


def code_shift(depth: Index, bits: int, size: int, word_bits: int) -> Expr:
    """Where in its word the code for that K lies, for activations of `size` bytes.

    One shift and one mask give the codes for a step of a dot instruction, each as wide as those.
    """
    within, count = e.index(depth) % (word_bits // bits), max(1, word_bits // 8 // size)
    return within % count * 8 * size + within // count * bits


def unsigned_codes(codes: np.ndarray) -> np.ndarray:
    """Integers of a byte or less, counted from their type's lowest."""
    dtype = DType.of(codes)
    return np.asarray(
        codes.view(np.uint8) - np.uint8(int(dtype.lowest) % 256) & (1 << dtype.bits) - 1
    )


def pack_words(codes: np.ndarray, bits: int, size: int, word: DType) -> np.ndarray:
    """Unsigned codes [K, N], in words that each hold neighbours along K."""
    count = word.bits // bits
    words = np.zeros((math.ceil(len(codes) / count), codes.shape[1]), word.numpy)
    for n in range(count):
        part = codes[n::count].astype(word.numpy, order="C")
        words[: len(part)] |= part << code_shift(n, bits, size, word.bits).payload
    return words


def code_in(word: Expr, depth: Expr, bits: int, size: int = DType.FLOAT32.size) -> Expr:
    """The code for that K, from the word that holds it."""
    if word.dtype.is_float:
        return word
    code = e.cast(word, DType.INT32)
    if bits == word.dtype.bits:
        return code
    shift = code_shift(depth, bits, size, word.dtype.bits)
    return code >> e.cast(shift, DType.INT32) & (1 << bits) - 1


def weight_of(code: Expr, scale: Expr, zero: Operand) -> Expr:
    if not code.dtype.is_float:
        code = code - (e.cast(zero, DType.INT32) if isinstance(zero, Expr) else zero)
    return e.cast(code, DType.FLOAT32) * e.cast(scale, DType.FLOAT32)


@operator(BLOCK_MATMUL, kind=Kind.STENCIL, traits=Trait.GEMM)
def block_matmul(
    a: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int,
    block_size: int,
    zero: int = 0,
) -> Tensor:
    """A byte of `codes` holds neighbours along K. The scales and the zero points are
    [N / SCALE_COLUMNS, blocks, SCALE_COLUMNS], and `zero` stands for zero points that are equal."""

    def weight(depth: Expr, column: Expr) -> Expr:
        at = (column // SCALE_COLUMNS, depth // block_size, column % SCALE_COLUMNS)
        code = code_in(codes[depth // (8 // bits), column], depth, bits)
        return weight_of(code, scales[at], zeros[at] if zeros else zero)

    return matmul(a, compute((a.shape[-1], codes.shape[1]), DType.FLOAT32, weight))
