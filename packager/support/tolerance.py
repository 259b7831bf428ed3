"""The scale that an element's error is measured against, for `verify` and the tuner.

Rounding error is proportional to the terms that were summed, not to their sum, so an element near
zero is judged by the magnitudes around it. The tensor's largest will not do for that: one mask
value of -1e9 would excuse any error in the rest.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Accuracy:
    """What to expect of a right result that was computed in some precision."""

    tolerance: float  # the default, as a share of the scale
    headroom: float  # an element's scale, in typical magnitudes
    least_scale: float  # as a share of the largest magnitude, up to `_SATURATED`
    unlikely_octaves: int  # see `_outliers_from`


SINGLE = Accuracy(1e-3, headroom=16, least_scale=2**-8, unlikely_octaves=7)
# With --precision fp16, an operator may be off by 5e-3, and a model chains many.
HALF = Accuracy(2e-2, headroom=16, least_scale=2**-3, unlikely_octaves=12)
# With --precision bf16, an operand has 8 bits, not 11.
BFLOAT = Accuracy(8e-2, headroom=16, least_scale=2**-3, unlikely_octaves=12)
BY_PRECISION = {"fp16": HALF, "tf32": HALF, "bf16": BFLOAT}  # tf32 has the digits of half
# A model's own 16-bit floats: the reference rounds too, and 1e-3 is about one ulp.
HALF_MODEL = Accuracy(1e-3, headroom=256, least_scale=1, unlikely_octaves=12)
BFLOAT_MODEL = Accuracy(8e-3, headroom=256, least_scale=1, unlikely_octaves=12)

_MIN_MASK = 2.0**13  # BERT's is -10,000
_SATURATED = 8  # Sigmoid, Tanh and GELU err by absolute amounts, even where they give almost zero
_SPILL = 2.0**-11  # at a tolerance of 1e-3, a few ulps of a large value that cancelled
_BINS_AN_OCTAVE = 8
_MAX_OUTLIER_BINS = 8
_GAP_OCTAVES = 4
_MASK_GAP_OCTAVES, _MASK_UNLIKELY_OCTAVES = 8, 24
_MIN_SAMPLE = 8  # magnitudes, for their median to count
_CHANCE_OCTAVES = 2  # by which the median of so few may stray
_MIN_SPREAD = 0.01  # octaves between the quartiles of a slice that is not one value repeated


def error_scales(expected: np.ndarray, accuracy: Accuracy) -> np.ndarray:
    """For each element. None is above the largest finite magnitude."""
    magnitudes = np.atleast_1d(np.abs(expected.astype(np.float64)))
    magnitudes[~np.isfinite(magnitudes)] = 0
    largest = magnitudes.max(initial=0)
    if not largest:
        return magnitudes.reshape(expected.shape)
    octaves = np.log2(magnitudes, out=np.full(magnitudes.shape, np.nan), where=magnitudes > 0)
    octaves = octaves.astype(np.float32)
    is_outlier = octaves >= _outliers_from(octaves[magnitudes > 0], accuracy)
    octaves[is_outlier] = np.nan
    with np.errstate(over="ignore"):
        typical = np.exp2(_typical_octaves(octaves), dtype=np.float64)
        scales = np.minimum(accuracy.headroom * np.maximum(magnitudes, typical), largest)
    if np.count_nonzero(~np.isnan(octaves)) >= _MIN_SAMPLE:
        scales = np.minimum(scales, magnitudes.max(initial=0, where=~is_outlier))
        scales[is_outlier] = magnitudes[is_outlier]
    if (is_mask := is_outlier & (magnitudes >= _MIN_MASK)).any():
        scales[is_mask] = error_scales(magnitudes[is_mask], accuracy)
    unmasked = magnitudes.max(initial=0, where=magnitudes < _MIN_MASK)
    if not unmasked:  # nothing but a mask to judge the zeros by
        scales[magnitudes == 0] = 1
    least = max(accuracy.least_scale * min(unmasked, _SATURATED), _SPILL * unmasked)
    return np.asarray(np.clip(scales, min(least, largest), largest)).reshape(expected.shape)


def _outliers_from(octaves: np.ndarray, accuracy: Accuracy) -> float:
    """Where the outliers start: values that lie far above all the rest, and are either few and
    distinct, however many elements hold them, or as large as masks, which arithmetic spreads.

    Values that are spread around zero leave a gap of g octaves above their k smallest with a
    chance of 2 ** -(g * k), so a gap counts only if that is unlikely.
    """
    bins, counts = np.unique(np.floor(octaves * _BINS_AN_OCTAVE), return_counts=True)
    starts, below = bins / _BINS_AN_OCTAVE, np.cumsum(counts)[:-1]
    gaps = np.diff(starts)
    is_edge = (gaps >= _GAP_OCTAVES) & (gaps * below >= accuracy.unlikely_octaves)
    is_edge[:-_MAX_OUTLIER_BINS] = False
    is_wide = (gaps >= _MASK_GAP_OCTAVES) & (gaps * below >= _MASK_UNLIKELY_OCTAVES)
    is_edge |= is_wide & (starts[1:] >= math.log2(_MIN_MASK))
    return float(starts[1:][is_edge].min(initial=np.inf))


def _typical_octaves(octaves: np.ndarray) -> np.ndarray:
    """One sweep of Tukey's median polish: the median, and an effect for each slice along each
    axis. That gives a column of scores another scale than the boxes beside it. NaN is skipped."""
    typical = np.full(octaves.shape, np.nanmedian(octaves), np.float32)
    # The short axes first, whose slices are large: their medians are the surest.
    for axis in np.argsort(octaves.shape, kind="stable"):
        if octaves.shape[axis] > 1:
            slices = np.moveaxis(octaves - typical, axis, 0).reshape(octaves.shape[axis], -1)
            np.moveaxis(typical, axis, -1)[...] += _slice_effects(slices)
    return typical


def _slice_effects(slices: np.ndarray) -> np.ndarray:
    """How far each row's median is from zero, where that is more than chance."""
    count, size = slices.shape
    pooled = 1 if size >= _MIN_SAMPLE else math.ceil(2 * _MIN_SAMPLE / size)
    padded = np.pad(slices, ((0, -count % pooled), (0, 0)), constant_values=np.nan)
    rows = np.sort(padded.reshape(-1, pooled * size))  # which puts NaN last
    known = np.count_nonzero(~np.isnan(rows), axis=1)
    lower, median, upper = (rows[np.arange(len(rows)), known * n // 4] for n in (1, 2, 3))
    # A broadcast value may be near zero by chance, however often it is repeated.
    is_lower = (median < -_CHANCE_OCTAVES) & (upper - lower > _MIN_SPREAD)
    is_higher = median > _CHANCE_OCTAVES
    effects = np.where(is_higher | (is_lower & (known >= _MIN_SAMPLE)), median, 0)
    if pooled > 1:  # the scale may change within a pool, so it takes its neighbours' if larger
        edged = np.pad(effects, 1, mode="edge")
        effects = np.max([edged[:-2], effects, edged[2:]], axis=0)
    return np.repeat(effects, pooled)[:count]
