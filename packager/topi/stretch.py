"""Where Resize samples each axis: its new extent, and each output's place in the input."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Required, TypedDict

import numpy as np

from packager.ir.dtype import DType
from packager.ir.limits import TENSOR
from packager.ir.sizes import (
    RangeError,
    Ratio,
    equal,
    indicator,
    is_ranged,
    is_sure,
    lower,
    maximum,
    minimum,
    typical,
    upper,
)
from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.topi.arguments import fixed, require_all, require_elements
from packager.topi.tensor import (
    OperatorError,
    normalize_axis,
    require,
    require_one_of,
)

_CHUNK = 1 << 16  # positions that numpy works on at once
_FLOAT32_INTEGERS = 1 << 24
_WHOLE = (Fraction(0), Fraction(1))
# Of numerators over a denominator. Integers make a tie exactly a tie.
ROUNDINGS: Mapping[str, Callable[[Any, int], Any]] = {
    "round_prefer_floor": lambda n, d: -((d - 2 * n) // (2 * d)),
    "round_prefer_ceil": lambda n, d: (2 * n + d) // (2 * d),
    "floor": lambda n, d: n // d,
    "ceil": lambda n, d: -(-n // d),
}


class Scaling(TypedDict, total=False):
    """The attributes that place the samples, as `stretches` takes them."""

    roi: Sequence[float]
    scales: Sequence[float]
    sizes: Sequence[int]
    axes: Sequence[int]
    coordinate_transformation_mode: str
    nearest_mode: str
    keep_aspect_ratio_policy: str
    opset: Required[int]


@dataclass(frozen=True)
class Stretch:
    """What happens to one axis."""

    axis: int
    old: int
    new: int
    scale: Fraction | Ratio  # not always new / old, since `new` is rounded
    region: tuple[Fraction | Ratio, ...]  # what tf_crop_and_resize crops, as fractions of the axis
    transformation: str
    rounding: str
    rounds_up_to_shrink: bool = False  # in place of "floor", where only a run can tell

    @property
    def is_identity(self) -> bool:
        return self.old == self.new and self.scale == 1 and self.region == _WHOLE

    @property
    def is_ranged(self) -> bool:
        return is_ranged((self.old, self.new, self.scale, self.region))

    @functools.cached_property
    def _line(self) -> tuple[int, int, int]:
        """The exact input coordinate of position `i` is `(start + i * stride) / denominator`."""
        start, stride, denominator = line = self._unreduced_line()
        common = 1 if is_ranged(line) else math.gcd(*line)
        return start // common, stride // common, denominator // common

    @property
    def fits_int64(self) -> bool:
        """Whether the coordinates' numerators do, with room for rounding them."""
        start, stride, denominator = (max(-lower(n), upper(n)) for n in self._line)
        return start + stride * upper(self.new) + denominator < 2**61

    @property
    def hits_samples(self) -> bool:
        """Whether every coordinate is a whole number."""
        return self._line[2] == 1

    def chunks(self) -> Iterator[np.ndarray]:
        """The output positions."""
        return (np.arange(n, min(n + _CHUNK, self.new)) for n in range(0, self.new, _CHUNK))

    def source(self, position: Expr) -> Expr:
        """An output position's input coordinate, in float64."""
        start, stride, denominator = self._line
        if not self.fits_int64:
            first, step = (float(n / denominator) for n in (start, stride))
            return (as_real(position, self.new) * step + first) / 1
        return (as_real(position, self.new) * stride + start) / denominator

    def nearest(self, position: Any) -> Any:
        """Of an array of output positions or, if `fits_int64`, of an expression. Not clamped."""
        start, stride, denominator = self._line
        exact = position if self.fits_int64 else position.astype(object)
        if self.rounds_up_to_shrink:
            start += indicator(self.scale.numerator < self.scale.denominator) * (denominator - 1)
        return ROUNDINGS[self.rounding](exact * stride + start, denominator)

    def covers(self, position: Expr) -> Expr:
        """Whether an output position's coordinate lies within the input."""
        start, stride, denominator = self._line
        last = (self.old - 1) * denominator
        if self.is_ranged and self.fits_int64:
            return e.within(position * stride + start, last + 1)
        start, stride, last = map(fixed, (start, stride, last))
        if not stride:
            return e.const(0 <= start <= last, DType.BOOL)
        low, high = sorted(Fraction(edge - start, stride) for edge in (0, last))
        first, stop = (min(max(n, 0), self.new) for n in (math.ceil(low), math.floor(high) + 1))
        return e.within(position - first, stop - first)

    def _unreduced_line(self) -> tuple[int, int, int]:
        up, down, last = self.scale.numerator, self.scale.denominator, self.old - 1
        several, gaps = indicator(self.new > 1), maximum(self.new - 1, 1)
        match self.transformation:
            case "asymmetric":
                return 0, down, up
            case "pytorch_half_pixel" | "align_corners" if self.new == 1:
                return 0, 0, 1
            case "half_pixel":
                return down - up, 2 * down, 2 * up
            case "pytorch_half_pixel":
                return several * (down - up), 2 * down, 2 * up
            case "half_pixel_symmetric":
                return self.old * up - self.new * down + down - up, 2 * down, 2 * up
            case "tf_half_pixel_for_nn":  # which would shift an axis that a run does not scale
                return down * (1 - indicator(equal(up, down))), 2 * down, 2 * up
            case "align_corners":
                return 0, last, gaps
            case "tf_crop_and_resize":  # a lone sample lies in the middle
                unit = math.lcm(*(edge.denominator for edge in self.region))
                start, end = (edge.numerator * (unit // edge.denominator) for edge in self.region)
                first = start + end - several * (end - start)
                return first * last * gaps, 2 * several * (end - start) * last, 2 * unit * gaps
        raise OperatorError(
            f"its coordinate_transformation_mode {self.transformation!r} is unknown"
        )


def as_real(index: Expr, stop: int) -> Expr:
    """By way of 32 bits where they do, as few CPUs convert vectors of longer integers."""
    return e.cast(
        e.cast(index, DType.INT32 if upper(stop) < 1 << 31 else DType.INT64), DType.FLOAT64
    )


def _meant(number: float, *guesses: Fraction) -> Fraction:
    """The simple fraction that a float stands for, such as 7/10 for 0.699999988."""
    with np.errstate(over="ignore"):
        real = np.float32 if float(np.float32(number)) == number else np.float64
    exact = Fraction(number)
    simpler = (exact.limit_denominator(10**digits) for digits in range(9))
    return next((x for x in (*guesses, *simpler) if real(float(x)) == number), exact)


def _ratio(new: int, old: int) -> Fraction | Ratio:
    """A plain fraction, if it is the same at every size."""
    usual = Fraction(typical(new), typical(old)) if typical(old) else Fraction(1)
    is_constant = not old or new * usual.denominator == old * usual.numerator
    return usual if is_constant else Ratio(new, old)


def _keeping_aspect(
    ratios: Sequence[Fraction | Ratio], old: Sequence[int], is_smallest: bool
) -> tuple[Fraction | Ratio, list[int]]:
    """The smallest or the largest ratio, and the extents that it gives."""
    pairs = [(ratio.numerator, ratio.denominator) for ratio in ratios]
    up, down = pairs[0]
    for n, d in pairs[1:]:
        wins = indicator(n * down < up * d if is_smallest else n * down > up * d)
        up, down = maximum(up + wins * (n - up), 0), maximum(down + wins * (d - down), 1)
    # Each is rounded first, which keeps the bounds of a ranged extent tight.
    rounded = ([(2 * n * extent + d) // (2 * d) for n, d in pairs] for extent in old)
    pick = minimum if is_smallest else maximum
    return _ratio(up, down), [functools.reduce(pick, each) for each in rounded]


@functools.cache
def _scales_as(scale: float, ratio: Fraction, low: int, high: int) -> bool:
    """Whether float32 gives every extent from `low` to `high` the size that the ratio does."""
    extents = np.arange(low, min(high, low + 2 * _FLOAT32_INTEGERS) + 1)
    rounded = (np.float32(scale) * extents.astype(np.float32)).astype(np.int64)
    return np.array_equal(rounded, extents * ratio.numerator // ratio.denominator)


def scaled_extent(extent: int, scale: float) -> tuple[int, Fraction | Ratio]:
    """The new extent, and the scale as a fraction."""
    if is_ranged(scale):  # the importer has checked how float32 rounds it
        exact = Ratio.of(scale)
        return math.floor(exact * extent), _ratio(exact.numerator, exact.denominator)
    TENSOR.check(int(Fraction(scale) * max(upper(extent), 1)), "it scales an axis to {} or more")
    if not is_ranged(extent):
        # In single precision, where 10 times 0.7 is 7 as the model's author meant.
        size = int(np.float32(scale) * extent)
        return size, _meant(scale, Fraction(size, extent or 1))
    for ratio in (_meant(scale), Fraction(scale)):
        if ratio == 1 or _scales_as(scale, ratio, lower(extent), upper(extent)):
            return extent * ratio.numerator // ratio.denominator, ratio
    raise RangeError(f"float32 rounds {extent} times {scale:g} irregularly", extent)


def stretches(
    shape: Sequence[int],
    *,
    roi: Sequence[float] = (),
    scales: Sequence[float] = (),
    sizes: Sequence[int] = (),
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    keep_aspect_ratio_policy: str = "stretch",
    opset: int,
) -> list[Stretch]:
    """One for each axis that changes, from ONNX's attributes."""
    require_one_of("nearest_mode", nearest_mode, ROUNDINGS)
    transformation = coordinate_transformation_mode if opset >= 11 else "asymmetric"
    axes = [normalize_axis(axis, len(shape)) for axis in axes or range(len(shape))]
    count, old = len(axes), [shape[axis] for axis in axes]
    roi = roi if roi and transformation == "tf_crop_and_resize" else [0] * count + [1] * count
    require(len(scales or sizes) == len(set(axes)) == count, "it needs one scale or size an axis")
    require(len(roi) == 2 * count, "its roi needs a start and an end for each axis")
    is_finite = all(is_ranged(edge) or abs(edge) < 2**128 for edge in roi)
    require(is_finite, "its roi must be finite in float32")
    for scale in scales:
        is_positive = Ratio.of(scale).numerator > 0 if is_ranged(scale) else 0 < scale < math.inf
        require(is_positive, "its scales must be positive")
    if scales and sizes:  # as the importer gives them where a run measures the scales
        pairs = zip(old, scales, strict=True)
        ratios = [
            Ratio.of(scale) if is_ranged(scale) else scaled_extent(n, scale)[1]
            for n, scale in pairs
        ]
    elif sizes:
        require_all((size >= 0 for size in sizes), "its sizes must not be negative")
        others = [extent for axis, extent in enumerate(shape) if axis not in axes]
        require_elements(old, (*sizes, *others), "its input is empty")
        ratios = list(map(_ratio, sizes, old))
        policy = keep_aspect_ratio_policy
        require_one_of("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
        if policy != "stretch":
            ratio, sizes = _keeping_aspect(ratios, old, policy == "not_larger")
            ratios = [ratio] * count
    else:
        scaled = list(map(scaled_extent, old, scales))
        sizes, ratios = [size for size, _ in scaled], [ratio for _, ratio in scaled]
    result = []
    for n, (axis, ratio) in enumerate(zip(axes, ratios, strict=True)):
        region = tuple(Ratio.of(x) if is_ranged(x) else _meant(x) for x in roi[n::count])
        is_shrunk = opset < 11 and ratio.numerator < ratio.denominator
        rounding = nearest_mode if opset >= 11 else "ceil" if is_sure(is_shrunk) else "floor"
        sampling = region, transformation, rounding, is_ranged(is_shrunk)
        result.append(Stretch(axis, old[n], sizes[n], ratio, *sampling))
    return [stretch for stretch in result if not stretch.is_identity]
