"""Element types."""

from __future__ import annotations

from enum import Enum
from typing import Any

import ml_dtypes
import numpy as np


class DType(Enum):
    """An element type. The values are ONNX's numbers, which the C API uses too.

    The names are numpy's and ml_dtypes'. An element of under 8 `bits` lies in the low bits of a
    byte of its own, except in a model's file and in the params.
    """

    INDEX = 0  # kernels only: a signed integer that holds any offset and never wraps
    FLOAT32 = 1
    UINT8 = 2
    INT8 = 3
    UINT16 = 4
    INT16 = 5
    INT32 = 6
    INT64 = 7
    BOOL = 9
    FLOAT16 = 10
    FLOAT64 = 11
    UINT32 = 12
    UINT64 = 13
    BFLOAT16 = 16
    FLOAT8_E4M3FN = 17
    FLOAT8_E4M3FNUZ = 18
    FLOAT8_E5M2 = 19
    FLOAT8_E5M2FNUZ = 20
    UINT4 = 21
    INT4 = 22
    FLOAT4_E2M1FN = 23
    FLOAT8_E8M0FNU = 24
    UINT2 = 25
    INT2 = 26

    def __init__(self, _number: int) -> None:
        name = self.name.lower()
        storage = np.int64 if name == "index" else getattr(ml_dtypes, name, name)
        self.numpy: np.dtype[Any] = np.dtype(storage)
        self.size: int = self.numpy.itemsize
        self.is_float: bool = "float" in name
        self.is_unsigned: bool = name.startswith("uint")
        self.is_integer: bool = not self.is_float and name != "bool"
        self.is_half: bool = self.is_float and self.size == 2
        self.is_narrow: bool = self.size == 1 and hasattr(ml_dtypes, name)  # float8, or less
        self.bits: int = self.info.bits if self.is_narrow else 8 * self.size

    def __str__(self) -> str:
        return self.name.lower()

    @property
    def info(self) -> Any:
        """Its `finfo` or `iinfo`."""
        describe: Any = ml_dtypes.finfo if self.is_float else ml_dtypes.iinfo
        return describe(self.numpy)

    @property
    def arithmetic(self) -> DType:
        """The type that operators compute in: half and narrow types are for storage only."""
        if not (self.is_half or self.is_narrow):
            return self
        return DType.FLOAT32 if self.is_float else DType.UINT8 if self.is_unsigned else DType.INT8

    @property
    def lowest(self) -> float:
        """The identity of `max`."""
        if self.is_integer:
            return int(self.info.min)
        return -np.inf if self.is_float else False

    @property
    def highest(self) -> float:
        """The identity of `min`."""
        if self.is_integer:
            return int(self.info.max)
        return np.inf if self.is_float else True

    @staticmethod
    def of(array: np.ndarray) -> DType:
        return DType[array.dtype.name.upper()]
