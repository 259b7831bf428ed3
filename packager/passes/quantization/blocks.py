"""Writes a matmul whose weights have a scale for each block as the templates take it."""

from __future__ import annotations

import math

import numpy as np

from packager.backends import Device
from packager.ir.dtype import DType
from packager.ir.graph import Value
from packager.passes.quantization.weights import Weights
from packager.passes.replacement import Replacement
from packager.topi.cpu.panels import in_panels
from packager.topi.operators.activation_blocks import (
    LEAST_BLOCK,
    LONGEST_BLOCK,
    QUANTIZE_BLOCKS,
    SCALED_MATMUL,
)
from packager.topi.operators.weight_blocks import (
    BLOCK_MATMUL,
    SCALE_COLUMNS,
    pack_words,
    unsigned_codes,
)


def in_blocks(new: Replacement, a: Value, weights: Weights, device: Device) -> Value | None:
    """The weights are [N, K], with one scale for each column, or for each block of it."""
    (columns, depth), dtype = weights.codes.shape, DType.of(weights.codes)
    blocks = weights.scales.shape[1]
    block = depth if blocks == 1 else weights.block
    if not block or blocks != math.ceil(depth / block) or len(weights.scales) not in (1, columns):
        return None
    codes, zeros = weights.codes.T, weights.zeros.astype(np.float32)
    if dtype.is_float and zeros.any():
        return None

    def constant(data: np.ndarray) -> Value:
        return Value.constant(new.original.name, np.ascontiguousarray(data))

    def by_panel(data: np.ndarray) -> Value:
        return constant(in_panels(np.broadcast_to(data, (columns, blocks)), SCALE_COLUMNS)[..., 0])

    if dtype.is_integer:
        codes, zeros = unsigned_codes(codes), zeros - dtype.lowest
    is_even = (zeros == zeros.flat[0]).all()
    grid = by_panel(weights.scales), None if is_even else by_panel(zeros.astype(np.uint8))
    bits = dtype.bits if dtype.is_integer else 8
    attrs = {"bits": bits, "block_size": block, "zero": int(zeros.flat[0]) if is_even else 0}
    if dtype.is_float:
        return new.add(BLOCK_MATMUL, a, constant(codes), *grid, **attrs)
    to = DType.INT8 if new.original.attrs.get("in_bytes") and bits <= 4 else DType.INT16
    length = math.gcd(block, depth, LONGEST_BLOCK[to])
    has_dot = device.sums_blocks and (to is DType.INT8 or device.has_short_dot)
    if length < LEAST_BLOCK or not has_dot:
        packed = pack_words(codes, bits, a.dtype.size, DType.UINT8)
        return new.add(BLOCK_MATMUL, a, constant(packed), *grid, **attrs)
    rounded, grids = new.add_several(2, QUANTIZE_BLOCKS, a, block_size=length, to=to.value)
    words = constant(pack_words(codes, bits, to.size, DType.INT32))
    return new.add(SCALED_MATMUL, rounded, words, grids, *grid, **attrs)
