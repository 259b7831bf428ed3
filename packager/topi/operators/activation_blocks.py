"""A matmul of weights in blocks that rounds its activations in blocks too, to sum integers."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from packager.ir.dtype import DType
from packager.ir.graph import TensorType
from packager.kernel import access
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr
from packager.kernel.lanes import fold_lanes
from packager.kernel.maths.floats import FORMATS, bits_of
from packager.kernel.memory import View
from packager.kernel.vectorize import Emitter
from packager.topi.arguments import numbered_type
from packager.topi.operators.weight_blocks import SCALE_COLUMNS, code_in
from packager.topi.registry import Kind, Trait, operator
from packager.topi.routine import positions, tasks
from packager.topi.tensor import Routine, Tensor, compute

QUANTIZE_BLOCKS, SCALED_MATMUL = "QuantizeBlocks", "BlockScaledMatMul"
LEAST_BLOCK = 16  # the widest vector, and the most codes in a word
LONGEST_BLOCK = {DType.INT8: 32, DType.INT16: 128}  # whose sums cannot overflow
_LEAST_MAGNITUDE = 2.0**-110  # below, the inverse of a scale would overflow
_OPERATIONS = 8  # for an element


@operator(QUANTIZE_BLOCKS, kind=Kind.OPAQUE)
def quantize_blocks(x: Tensor, *, block_size: int, to: int) -> Routine:
    """Signed codes, and for each block along the last axis its scale and its rounded total.

    The largest magnitude takes the highest code. A NaN or an infinity makes the scale one too.
    """
    dtype, (*outer, depth) = numbered_type(to), x.shape
    blocks, rounder = depth // block_size, FORMATS[DType.FLOAT32].rounder

    def write_block(k: Kernel, row: Sequence[Expr], block: Expr, codes: View, grids: View) -> None:
        firsts = [block * block_size + n for n in range(0, block_size, k.lanes)]
        lane = e.variable(k.lanes)
        values = [Emitter.at(k).across(lane).vector(x[(*row, first + lane)]) for first in firsts]
        largest = functools.reduce(e.maximum, (bits_of(abs(value)) for value in values))
        least = bits_of(k.vector(_LEAST_MAGNITUDE))
        magnitude = e.bitcast(fold_lanes("max", e.maximum(largest, least)), DType.FLOAT32)
        scale, inverse = magnitude * (1 / dtype.highest), dtype.highest / magnitude
        total = k.vector(0)
        for first, value in zip(firsts, values, strict=True):
            shifted = value * inverse + rounder
            k.store(codes.buffer, codes.offset((*row, first)), e.cast(bits_of(shifted), dtype))
            total += shifted - rounder
        k.store(grids.buffer, grids.offset((*row, block, 0)), scale)
        k.store(grids.buffer, grids.offset((*row, block, 1)), scale * fold_lanes("sum", total))

    def write(k: Kernel, outputs: Sequence[View]) -> None:
        for box in tasks(k, (*outer, blocks), _OPERATIONS * x.size, whole=[len(outer)]):
            for inner in positions(k, box.shape):
                *row, block = box.at(inner)
                write_block(k, row, block, *outputs)

    return Routine(
        (TensorType(dtype, x.shape), TensorType(DType.FLOAT32, (*outer, blocks, 2))), write
    )


def block_product(sums: Expr, scale: Expr, total: Expr, zero: Expr) -> Expr:
    """A block's sum of activations times centred codes, from that of the two kinds of codes."""
    return e.fma(e.cast(sums, DType.FLOAT32), scale, total * -e.cast(zero, DType.FLOAT32))


@operator(SCALED_MATMUL, kind=Kind.STENCIL, traits=Trait.GEMM)
def block_scaled_matmul(
    a: Tensor,
    words: Tensor,
    grids: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int,
    block_size: int,
    zero: int = 0,
) -> Tensor:
    """As BlockMatMul, of QuantizeBlocks' outputs. Their blocks divide those of the weights."""
    blocks = grids.shape[-2]
    length = a.shape[-1] // blocks

    def element(*position: Expr) -> Expr:
        *row, column = position

        def product(depth: Expr) -> Expr:
            word = words[depth // (words.dtype.bits // bits), column]
            return e.cast(a[(*row, depth)], DType.INT32) * code_in(word, depth, bits, a.dtype.size)

        def of_block(block: Expr) -> Expr:
            at = (column // SCALE_COLUMNS, block * length // block_size, column % SCALE_COLUMNS)
            sums = access.reduce("sum", [length], lambda n: product(block * length + n))
            centre = zeros[at] if zeros else e.const(zero, DType.FLOAT32)
            grid = grids[(*row, block, 0)], grids[(*row, block, 1)]
            return block_product(sums, *grid, centre) * e.cast(scales[at], DType.FLOAT32)

        return access.reduce("sum", [blocks], of_block)

    return compute((*a.shape[:-1], words.shape[1]), DType.FLOAT32, element)
