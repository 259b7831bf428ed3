"""The matrices that a GEMM reads from global memory, and how constant ones are packed."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.builder import Local
from packager.kernel.expr import Expr
from packager.kernel.gpu.builder import GpuKernel
from packager.kernel.gpu.hardware import WIDEST_ACCESS, round_up
from packager.kernel.maths.floats import FORMATS
from packager.kernel.memory import Buffer, View
from packager.kernel.vectorize import Emitter
from packager.topi.operators.weight_blocks import SCALE_COLUMNS

ALWAYS = e.equal(0, 0)
WORD = DType.INT32
PACKED_COLUMNS = 8  # a row of packed weights has a multiple of this
_FLOAT = FORMATS[DType.FLOAT32]


@dataclass(frozen=True)
class MatrixOperand:
    """Matrices of one shape, which may be implicit, as a convolution's A is."""

    buffer: Buffer
    shape: tuple[int, int]
    # Given a matrix, a row and a column: the offset, and whether it is there or is padding.
    locate: Callable[[Expr, Expr, Expr], tuple[Expr, Expr]]
    run: int  # contiguous runs are a multiple of this long
    stored_bytes: int  # at the typical sizes
    runs_down: bool = False  # column-major
    locating: int = 1  # instructions to compute an address
    packing: int = 1  # of a B in words: the steps of K in each
    fill: Expr | None = None  # the padding, unless it is zero

    @property
    def width(self) -> int:
        """Elements in one load."""
        return sizes.common_factor(self.run, WIDEST_ACCESS // self.buffer.dtype.size)

    @property
    def buffers(self) -> Sequence[Buffer]:
        """That `fetch` reads."""
        return (self.buffer,)

    @property
    def unpacking(self) -> float:
        """The instructions that `unpacked` takes for each element."""
        return 0

    def place(self, matrix: Expr, row: Expr, column: Expr) -> tuple[Expr, Expr]:
        """As `locate`, for anywhere beyond the edges too."""
        offset, is_there = self.locate(matrix, row, column)
        return offset, is_there & (row < self.shape[0]) & (column < self.shape[1])

    def padding(self, k: GpuKernel, width: int) -> list[Expr]:
        """A vector for each of the `buffers`."""
        if self.fill is not None:
            return [e.splat(Emitter.at(k).emit(self.fill), width)]
        return [e.splat(e.const(0, buffer.dtype), width) for buffer in self.buffers]

    def fetch(self, k: GpuKernel, held: Sequence[Local], at: tuple[Expr, Expr, Expr]) -> None:
        """Load the vectors that start at a matrix, a row and a column."""
        (offset, is_there), width = self.place(*at), held[0].lanes
        offsets = (offset, *self._further_offsets(*at[1:]))
        for local, padding in zip(held, self.padding(k, width), strict=True):
            k.set(local, padding)
        with k.when(is_there):
            for local, buffer, start in zip(held, self.buffers, offsets, strict=True):
                k.set(local, k.load(buffer, start, width))

    def _further_offsets(self, row: Expr, column: Expr) -> Sequence[Expr]:
        return ()

    def unpacked(self, fetched: Sequence[Expr]) -> tuple[Sequence[Expr], Expr | None]:
        """The rows that those vectors stand for, and the scale that they lack, if any."""
        return fetched, None


@dataclass(frozen=True, kw_only=True)
class QuantizedOperand(MatrixOperand):
    """Words of codes, with a scale and a zero point for each block along K."""

    codes: DType  # a float8, or else unsigned integers
    block: int
    grids: Sequence[View] = field(repr=False)  # the scales, then any zero points
    zero: int  # without those

    @property
    def buffers(self) -> Sequence[Buffer]:
        return self.buffer, *(view.buffer for view in self.grids)

    @property
    def unpacking(self) -> float:
        return self.packing * (6 if self.codes.is_float else 2.25)

    def _further_offsets(self, row: Expr, column: Expr) -> Sequence[Expr]:
        at = column // SCALE_COLUMNS, row * self.packing // self.block, column % SCALE_COLUMNS
        return [view.offset(at) for view in self.grids]

    def unpacked(self, fetched: Sequence[Expr]) -> tuple[Sequence[Expr], Expr | None]:
        words, scales, *zeros = fetched
        bits = WORD.bits // self.packing
        zero = e.cast(zeros[0], DType.FLOAT32) if zeros else self.zero

        def weights(shift: int) -> Expr:
            if self.codes.is_float:
                codes = e.bitcast(e.cast(words >> shift, DType.UINT8), self.codes)
                return e.cast(codes, DType.FLOAT32)
            # Converting is slow. But under the right exponent, a code is a float's integer part.
            place = shift % 16
            power = _FLOAT.fraction_bits - place
            exponent = _FLOAT.bias + power << _FLOAT.fraction_bits
            masked = words >> shift - place & (1 << bits) - 1 << place
            return e.bitcast(masked | exponent, DType.FLOAT32) - (zero + 2.0**power)

        return list(map(weights, range(0, WORD.bits, bits))), e.cast(scales, DType.FLOAT32)


def pack_columns(weights: np.ndarray) -> np.ndarray:
    """Pad the rows of [..., K, N] matrices, for `packed_operand` to read."""
    padding = round_up(weights.shape[-1], PACKED_COLUMNS) - weights.shape[-1]
    return np.pad(weights, [(0, 0)] * (weights.ndim - 1) + [(0, padding)])


def pack_words(weights: np.ndarray) -> np.ndarray:
    """As `pack_columns`, for `word_operand`: four bytes that follow along K make a word."""
    *outer, depth, _ = weights.shape
    spare = [(0, 0)] * len(outer) + [(0, -depth % WORD.size), (0, 0)]
    padded = np.pad(pack_columns(weights.view(np.uint8)), spare)
    return padded.reshape(*outer, -1, WORD.size, padded.shape[-1]).swapaxes(-1, -2)


def packed_operand(buffer: Buffer, matrices: int, depth: int, columns: int) -> MatrixOperand:
    return dense_operand(View.dense(buffer, (matrices, depth, round_up(columns, PACKED_COLUMNS))))


def word_operand(
    buffer: Buffer, matrices: int, depth: int, columns: int, bits: int = 8
) -> MatrixOperand:
    packing = WORD.bits // bits
    words = packed_operand(replace(buffer, dtype=WORD), matrices, -(-depth // packing), columns)
    return replace(words, packing=packing)


def dense_operand(view: View) -> MatrixOperand:
    _, rows, columns = view.shape
    return MatrixOperand(
        view.buffer, (rows, columns), lambda *i: (view.offset(i), ALWAYS), columns, bytes_of(view)
    )


def strided_operand(
    view: View, shape: tuple[int, int], offset: Callable[[Expr, Expr, Expr], Expr]
) -> MatrixOperand:
    """Of a view whose last two axes run along the matrices' own."""
    runs_down = view.strides[-2] == 1 != view.strides[-1]
    axis = -2 if runs_down else -1
    run = view.shape[axis] if view.strides[axis] == 1 else 1
    return MatrixOperand(
        view.buffer, shape, lambda *i: (offset(*i), ALWAYS), run, bytes_of(view), runs_down
    )


def bytes_of(view: View) -> int:
    """At the typical sizes."""
    return sizes.typical(math.prod(view.shape)) * view.buffer.dtype.size
