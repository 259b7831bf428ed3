"""Elements of under a byte as ONNX stores them: side by side, the first in the lowest bits."""

from __future__ import annotations

import numpy as np

from packager.ir.dtype import DType


def packed_size(count: int, dtype: DType) -> int:
    """In bytes."""
    return -(-count * dtype.bits // 8)


def pack_bits(array: np.ndarray) -> np.ndarray:
    dtype, codes = DType.of(array), array.reshape(-1).view(np.uint8)
    result = np.zeros(packed_size(codes.size, dtype), np.uint8)
    for place, shift in enumerate(range(0, 8, dtype.bits)):
        part = codes[place :: 8 // dtype.bits]
        result[: part.size] |= (part & (1 << dtype.bits) - 1) << shift
    return result


def unpack_bits(data: np.ndarray, dtype: DType, count: int) -> np.ndarray:
    codes = np.empty((data.size, 8 // dtype.bits), np.uint8)
    for place, shift in enumerate(range(0, 8, dtype.bits)):
        codes[:, place] = data >> shift & (1 << dtype.bits) - 1
    return codes.reshape(-1)[:count].view(dtype.numpy)
