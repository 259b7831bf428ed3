"""Buffers, and strided views of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from packager.ir.dtype import DType
from packager.kernel.expr import Expr, Index, weighted_sum


class MemorySpace(Enum):
    ARGUMENT = auto()  # `position` counts the kernel's arguments
    SCRATCH = auto()  # the thread's own, or on a GPU the kernel's; `position` is a byte offset
    COMMON = auto()  # scratch that a CPU's tasks all reach; `position` is a byte offset
    STACK = auto()  # small, and gone when the task ends; `position` is the length
    SHARED = auto()  # a GPU block's own; `position` is a byte offset
    TABLE = auto()  # `data`, compiled into the library


@dataclass(frozen=True, eq=False)
class Buffer:
    dtype: DType
    space: MemorySpace
    position: int = 0
    data: np.ndarray | None = None


@dataclass(frozen=True)
class View:
    """A tensor in a buffer. Strides count elements."""

    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def dense(buffer: Buffer, shape: Sequence[int]) -> View:
        strides = tuple(math.prod(shape[d + 1 :]) for d in range(len(shape)))
        return View(buffer, tuple(shape), strides)

    def offset(self, position: Sequence[Index]) -> Expr:
        return weighted_sum(zip(position, self.strides, strict=True))
