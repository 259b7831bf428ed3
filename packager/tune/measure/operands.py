"""Seeded data for a workload, laid out as its kernel expects, and the check of a result."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from packager.ir.dtype import DType
from packager.support.tolerance import HALF, SINGLE, Accuracy, error_scales
from packager.topi.workload import Argument

HALF_OPERATOR = replace(HALF, tolerance=5e-3)  # what --precision fp16 promises of an operator
BFLOAT_OPERATOR = replace(HALF, tolerance=1e-2)  # over an ulp
UNWRITTEN = 0xFF  # fills outputs before a run: as a float, it is a NaN

_MARGIN = 256  # bytes on both sides of a tensor, to catch out-of-bounds stores
_FLIPPED_CODES = 2e-4  # the share that the last bit of an activation function may round otherwise


class Operand:
    """A strided tensor's layout in a byte buffer, with a guard margin on each side."""

    def __init__(self, argument: Argument, accuracy: Accuracy = SINGLE) -> None:
        self._accuracy = accuracy
        self.dtype, self.shape = argument.type.dtype, argument.type.shape
        self.is_constant = argument.is_constant
        self._strides = [stride * self.dtype.size for stride in argument.strides]
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self._strides, strict=True)]
        self.start = _MARGIN - sum(reach for reach in reaches if reach < 0)
        self.bytes = sum(map(abs, reaches)) + self.dtype.size + 2 * _MARGIN

    def tensor(self, memory: np.ndarray) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype.numpy, memory.data, self.start, self._strides)

    @property
    def holds_codes(self) -> bool:
        return self.dtype.is_integer and self.dtype.size == 1

    def random(
        self, rng: np.random.Generator, *, is_weight: bool, magnitude: float | None = None
    ) -> np.ndarray:
        """The bytes. Weights are scaled so that sums stay near 1, where activations vary most."""
        count = self.bytes // self.dtype.size
        values: np.ndarray
        if self.dtype.is_float:
            is_scaled = is_weight and not self.dtype.is_narrow  # which would round to zero
            scale = math.prod(self.shape[1:]) ** -0.5 if is_scaled else 1
            values = (rng.random(count, np.float32) - 0.5) * (3.5 * (magnitude or scale))
        elif self.dtype is DType.BOOL:
            values = rng.integers(2, size=count)
        elif magnitude:  # as in learned weights, few are large, which AVX2 kernels branch on
            values = rng.standard_normal(count, np.float32) * max(magnitude / 4, 0.5)
            values = np.clip(values.round(), -int(magnitude), int(magnitude)).astype(np.int16)
        elif self.holds_codes:
            values = rng.integers(int(self.dtype.lowest), int(self.dtype.highest) + 1, count)
            values[values == 0] = 1  # it may be a divisor
        else:
            values = np.ones(count)  # which no division refuses
        return values.astype(self.dtype.numpy, copy=False).view(np.uint8)

    def nudged(self, memory: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Floats changed by well over a kernel's rounding, and well under the tolerance."""
        if not self.dtype.is_float:
            return memory
        values = memory.view(self.dtype.numpy)
        factors = 1 + 0.2 * self._accuracy.tolerance * rng.uniform(-1, 1, values.size)
        return np.asarray(values * factors).astype(self.dtype.numpy).view(np.uint8)

    def tolerances(self, expected: np.ndarray) -> np.ndarray:
        """Each element's absolute tolerance, by the rule of `packager verify`."""
        allowed = np.zeros(self.bytes // self.dtype.size, self.dtype.arithmetic.numpy)
        if self.dtype.is_float:
            start, *strides = (
                n // self.dtype.size * allowed.itemsize for n in (self.start, *self._strides)
            )
            scales = error_scales(self.tensor(expected), self._accuracy)
            view = np.ndarray(self.shape, allowed.dtype, allowed.data, start, strides)
            view[...] = self._accuracy.tolerance * scales
        return allowed

    def mismatches(self, actual: np.ndarray, expected: np.ndarray, tolerances: np.ndarray) -> int:
        """How many elements differ, counting the margins and the gaps between strides."""
        ours, theirs = (memory.view(self.dtype.numpy) for memory in (actual, expected))
        if self.holds_codes:
            errors = np.abs(ours.astype(np.int16) - theirs.astype(np.int16))
            flipped, most = int(np.sum(errors == 1)), math.ceil(_FLIPPED_CODES * errors.size)
            return int(np.count_nonzero(errors)) - min(flipped, most)
        if not self.dtype.is_float:
            return int(np.count_nonzero(ours != theirs))
        ours, theirs = (a.astype(self.dtype.arithmetic.numpy, copy=False) for a in (ours, theirs))
        with np.errstate(all="ignore"):
            suspects = np.flatnonzero(~(np.abs(ours - theirs) <= tolerances))
        ours, theirs = ours[suspects], theirs[suspects]
        return int(np.count_nonzero((ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))))


def with_margins(array: np.ndarray) -> tuple[np.ndarray, int]:
    """A dense array's bytes, and where in them it starts."""
    return np.pad(np.ascontiguousarray(array).reshape(-1).view(np.uint8), _MARGIN), _MARGIN
