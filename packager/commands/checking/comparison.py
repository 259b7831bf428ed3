"""How far an output is from its reference."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from packager.commands.console.terminal import format_shape
from packager.runtime.signature import is_integral
from packager.support.tolerance import SINGLE, Accuracy, error_scales


@dataclass(frozen=True)
class Difference:
    error: float  # the largest, each element's as a share of its scale
    fault: str | None = None  # why the two disagree, if they do
    distance: float | None = None  # from the float model, in onnxruntime's own, if that decided

    @property
    def severity(self) -> tuple[bool, float, float]:
        return bool(self.fault), self.distance or 0, self.error


def compare(actual: np.ndarray, expected: np.ndarray, accuracy: Accuracy = SINGLE) -> Difference:
    """Floats agree to within the tolerance. Integers, booleans, NaN and infinity must be equal."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return Difference(math.inf, f"is {_type_of(actual)}, not {_type_of(expected)}")

    ours, theirs = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(theirs)
    same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    if (wrong := ~same & ~(finite & np.isfinite(ours))).any():
        return Difference(math.inf, _describe(actual, expected, int(wrong.argmax())))

    with np.errstate(all="ignore"):
        errors = np.where(same, 0, np.abs(ours - theirs) / error_scales(expected, accuracy))
    error = float(errors.max(initial=0))
    if is_integral(expected.dtype) and (wrong := actual != expected).any():
        return Difference(error, _describe(actual, expected, int(wrong.argmax())))
    if error > accuracy.tolerance:
        return Difference(error, _describe(actual, expected, int(errors.argmax())))
    return Difference(error)


def _type_of(array: np.ndarray) -> str:
    return f"{array.dtype} {format_shape(array.shape)}"


def _describe(actual: np.ndarray, expected: np.ndarray, offset: int) -> str:
    index = format_shape(map(int, np.unravel_index(offset, actual.shape)))
    return f"has {actual.flat[offset]!s} at {index}, not {expected.flat[offset]!s}"
