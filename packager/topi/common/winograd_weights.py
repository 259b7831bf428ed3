"""Which weights Winograd's algorithm may take, and their layout in params."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction

import numpy as np

from packager.kernel.memory import View
from packager.topi.common.cook_toom import Transform, weight_recovery

# The rows of the table of channel scales. A row for each tap follows them.
LARGEST_SCALE, SMALLEST_INNER_SCALE, FIRST_TAP_SCALE = range(3)

_FILTERS_AT_ONCE = 128  # a multiple of what any packing pads them to
_MAGNITUDES = (1e-9, 1e9)  # of the largest weight, for which the guard's range of inputs holds
_NEGLIGIBLE = 1e-6  # of the largest weight: training leaves dead filters and channels below this
_CHANCE_ZEROS = 2  # in a filter: weights that were rounded to half have one now and then
_WHOLE_STEP = 2.0**-8  # multiples of this give exact sums of whole inputs


def suits_winograd(weights: np.ndarray, *, has_quantised_input: bool) -> bool:
    """Whether every filter looks learned.

    One that counts, averages or selects has results that are exact, or of one sign, or free of
    some of the window's cells. Models rely on that, and Winograd's rounding would spoil it.
    Zeros that all filters share are known to the guard, and no marker fits in 8-bit input.
    """
    largest = np.maximum(weights.max(), -weights.min())
    if not _MAGNITUDES[0] <= float(largest) <= _MAGNITUDES[1]:
        return False
    is_read = np.maximum(weights.max(0), -weights.min(0)) > _NEGLIGIBLE * float(largest)
    is_read = is_read.reshape(weights.shape[1], -1)
    most_zeros = is_read.sum() // 2 if has_quantised_input else _CHANCE_ZEROS
    for part in _by_filters(weights):
        filters = part.reshape(*part.shape[:2], -1).astype(np.float32)
        low, high = filters.min((1, 2)), filters.max((1, 2))
        steps = filters / _WHOLE_STEP
        is_designed = (
            (low >= 0)
            | (high <= 0)
            | (steps == np.rint(steps)).all((1, 2))
            | (filters == filters[..., :1]).all((1, 2))
            | (((filters == 0) & is_read).sum((1, 2)) > most_zeros)
        )
        if (is_designed & (np.maximum(high, -low) > _NEGLIGIBLE * float(largest))).any():
            return False
    return True


def added_bytes(weights: View, points: int) -> int:
    filters, channels, *taps = weights.shape
    return filters * channels * (points - math.prod(taps)) * weights.buffer.dtype.size


def inner_taps(taps: int) -> range:
    """The middle two or three of an axis. Large learned kernels are faint at their edges."""
    edge = max(0, taps - 2) // 2
    return range(edge, taps - edge)


def recovery_rounding(stored: np.dtype) -> float:
    """The error of a weight that is recovered from transformed ones, as a share of its terms."""
    return float(np.finfo(stored).eps) / 2 + float(np.finfo(np.float32).eps)


def pack_with_scales(
    weights: np.ndarray,
    transforms: Sequence[Transform],
    transformed: Callable[[np.ndarray], np.ndarray],
    axis: int,
) -> np.ndarray:
    """`transformed(weights)`, which has the filters along `axis`, and then the channel scales.

    It takes little memory beside the result.
    """
    scales, parts = _channel_scales(weights).ravel(), list(_by_filters(weights))
    last = transformed(_clear_of_zero(parts.pop(), transforms))
    others = (transformed(_clear_of_zero(part, transforms)) for part in parts)
    first = next(others, None)
    shape, step = list(last.shape), (last if first is None else first).shape[axis]
    shape[axis] += len(parts) * step
    packed = np.empty(math.prod(shape) + scales.size, last.dtype)
    packed[-scales.size :] = scales
    by_filter = packed[: -scales.size].reshape(shape).swapaxes(0, axis)
    for number, part in enumerate(
        itertools.chain([] if first is None else [first], others, [last])
    ):
        by_filter[number * step : (number + 1) * step] = part.swapaxes(0, axis)
    return packed


def _by_filters(weights: np.ndarray) -> Iterator[np.ndarray]:
    return (weights[n : n + _FILTERS_AT_ONCE] for n in range(0, len(weights), _FILTERS_AT_ONCE))


def _clear_of_zero(weights: np.ndarray, transforms: Sequence[Transform]) -> np.ndarray:
    """Enlarges the rare weight that would be recovered as zero, and turn an infinity into NaN."""
    if weights.dtype == np.float16:  # where it is not rare, and would change ordinary results
        return weights
    gain = math.prod(map(_recovery_gain, transforms))
    kernels = weights.reshape(*weights.shape[:2], -1)
    sizes = np.abs(kernels)
    least = sizes.max(2, keepdims=True) * (2 * float(gain) * recovery_rounding(weights.dtype))
    return np.reshape(np.sign(kernels) * np.maximum(sizes, least), weights.shape)


def _recovery_gain(matrices: Transform) -> Fraction:
    """How many times a kernel's largest weight the terms of a recovered one can add up to."""
    points, inverse = weight_recovery(matrices)
    sizes = [sum(map(abs, matrices.weight[point])) for point in points]
    return max(Fraction(sum(map(operator.mul, map(abs, row), sizes))) for row in inverse)


def _channel_scales(weights: np.ndarray) -> np.ndarray:
    """How much an input counts, by tap and channel: the filters' root mean square, at most 1."""
    _, channels, *taps = weights.shape
    squares = np.zeros(weights.shape[1:])
    for part in _by_filters(weights):
        for kernel in np.square(part, dtype=np.float64):
            squares += kernel / (kernel.max() or 1)
    scales = np.sqrt(squares / squares.max())
    inner = scales[np.ix_(range(channels), *map(inner_taps, taps))].reshape(channels, -1).min(1)
    by_tap = scales.reshape(channels, -1).T
    # The kernel squares these two, and subnormal numbers are slow.
    floor = max(_NEGLIGIBLE, float(np.finfo(weights.dtype).smallest_normal))
    return np.vstack([np.maximum(by_tap.max(0), floor), inner * (inner >= floor), by_tap])
