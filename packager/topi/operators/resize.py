"""Resizing, one axis after the other, from tables of positions and weights."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Required, TypedDict, Unpack

import numpy as np

from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.access import reduce
from packager.kernel.expr import Expr
from packager.topi.registry import Kind, Trait, operator
from packager.topi.tensor import (
    OperatorError,
    Tensor,
    compute,
    normalize_axis,
    placed,
    require,
    require_one_of,
    require_tabled,
    table,
)

_MOST_UNROLLED_TAPS = 4
_HALF = Fraction(1, 2)
_WHOLE = (Fraction(0), Fraction(1))
# Of numerators over a denominator. Integers make a tie exactly a tie.
ROUNDINGS: Mapping[str, Callable[[np.ndarray, int], np.ndarray]] = {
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
    scale: Fraction  # not always new / old, since `new` is rounded
    region: tuple[Fraction, Fraction]  # what tf_crop_and_resize crops, as fractions of the axis
    transformation: str
    rounding: str

    @property
    def is_identity(self) -> bool:
        return self.old == self.new and self.scale == 1 and self.region == _WHOLE

    def sources(self) -> tuple[np.ndarray, int]:
        """The exact input coordinate of each output position: numerators, and their denominator."""
        first, step = map(Fraction, self._first_and_step())
        denominator = math.lcm(first.denominator, step.denominator)
        start, stride = int(first * denominator), int(step * denominator)
        fits = abs(start) + abs(stride) * self.new + denominator < 2**61
        return start + np.arange(self.new, dtype=np.int64 if fits else object) * stride, denominator

    def nearest(self) -> np.ndarray:
        return np.asarray(np.clip(ROUNDINGS[self.rounding](*self.sources()), 0, self.old - 1))

    def _first_and_step(self) -> tuple[Fraction | int, Fraction | int]:
        step, last, (start, end) = 1 / self.scale, self.old - 1, self.region
        match self.transformation:
            case "asymmetric":
                return 0, step
            case "pytorch_half_pixel" | "align_corners" if self.new == 1:
                return 0, 0
            case "half_pixel" | "pytorch_half_pixel":
                return (step - 1) / 2, step
            case "half_pixel_symmetric":
                return (self.old - self.new * step + step - 1) / 2, step
            case "tf_half_pixel_for_nn":
                return step / 2, step
            case "align_corners":
                return 0, Fraction(last, self.new - 1)
            case "tf_crop_and_resize" if self.new == 1:
                return (start + end) * last / 2, 0
            case "tf_crop_and_resize":
                return start * last, (end - start) * last / (self.new - 1)
        raise OperatorError(
            f"its coordinate_transformation_mode {self.transformation!r} is unknown"
        )


def _meant(number: float, *guesses: Fraction) -> Fraction:
    """The simple fraction that a float stands for, such as 7/10 for 0.699999988."""
    with np.errstate(over="ignore"):
        real = np.float32 if float(np.float32(number)) == number else np.float64
    exact = Fraction(number)
    simpler = (exact.limit_denominator(10**digits) for digits in range(9))
    return next((x for x in (*guesses, *simpler) if real(float(x)) == number), exact)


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
    require(bool(scales) != bool(sizes), "it needs either scales or sizes")
    require(len(scales or sizes) == len(set(axes)) == count, "it needs one scale or size an axis")
    require(len(roi) == 2 * count, "its roi needs a start and an end for each axis")
    require(all(abs(edge) < 2**128 for edge in roi), "its roi must be finite in float32")
    require(all(0 < scale < math.inf for scale in scales), "its scales must be positive")
    if sizes:
        require(min(sizes) >= 0, "its sizes must not be negative")
        require(all(shape) or 0 in (*sizes, *np.delete(shape, axes)), "its input is empty")
        ratios = [Fraction(n, m) if m else Fraction(1) for n, m in zip(sizes, old, strict=True)]
        policy = keep_aspect_ratio_policy
        require_one_of("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
        if policy != "stretch":
            ratios = [min(ratios) if policy == "not_larger" else max(ratios)] * count
            sizes = [int(ratios[0] * extent + _HALF) for extent in old]
    else:
        for scale, extent in zip(scales, old, strict=True):
            require_tabled(int(scale * extent) if scale > 1 else 0)
        # In single precision, where 10 times 0.7 is 7 as the model's author meant.
        sizes = [int(np.float32(scale) * extent) for scale, extent in zip(scales, old, strict=True)]
        ratios = [
            _meant(scale, Fraction(size, extent or 1))
            for scale, size, extent in zip(scales, sizes, old, strict=True)
        ]
    result = []
    for n, (axis, ratio) in enumerate(zip(axes, ratios, strict=True)):
        region = _meant(roi[n]), _meant(roi[count + n])
        rounding = nearest_mode if opset >= 11 else "ceil" if ratio < 1 else "floor"
        result.append(Stretch(axis, old[n], sizes[n], ratio, region, transformation, rounding))
    return [stretch for stretch in result if not stretch.is_identity]


def _triangle(distance: np.ndarray) -> np.ndarray:
    return np.asarray(np.maximum(1 - distance, 0))


def _cubic(a: float, distance: np.ndarray) -> np.ndarray:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return np.asarray(np.select([distance <= 1, distance < 2], [near, far]))


@dataclass(frozen=True)
class _Filter:
    weight: Callable[[np.ndarray], np.ndarray]  # of the distance
    radius: int
    antialias: bool
    exclude_outside: bool

    def taps(self, stretch: Stretch) -> tuple[np.ndarray, np.ndarray]:
        """Input positions and their weights, each as [tap, output position]."""
        sources = np.divide(*stretch.sources()).astype(np.float64)
        squeeze = min(float(stretch.scale), 1) if self.antialias else 1
        reach = math.ceil(self.radius / squeeze)
        require_tabled(reach // self.radius * stretch.new)
        positions = np.floor(sources) + np.arange(1 - reach, 1 + reach)[:, None]
        weights = self.weight(np.abs(positions - sources) * squeeze)
        if self.exclude_outside:
            weights = weights * ((positions >= 0) & (positions < stretch.old))
        total = weights.sum(axis=0)
        used = weights.any(axis=1)
        return positions[used], weights[used] / np.where(total == 0, 1, total)


def _resampled(
    x: Tensor, stretch: Stretch, positions: np.ndarray, weights: np.ndarray | None = None
) -> Tensor:
    """Weighted sums of `x` along one axis, or without `weights` copies of its elements."""
    axis = stretch.axis
    shape = (*x.shape[:axis], stretch.new, *x.shape[axis + 1 :])
    picks = table(np.clip(positions, 0, stretch.old - 1).astype(np.int32))

    def picked(i: Sequence[Expr], tap: e.Index) -> Expr:
        return x[placed(i, [axis], [e.cast(picks[tap, i[axis]], DType.INDEX)])]

    if weights is None:
        return compute(shape, x.dtype, lambda *i: picked(i, 0))
    real = DType.FLOAT64 if x.dtype.size == 8 or x.dtype is DType.INT32 else DType.FLOAT32
    factors, taps = table(weights.astype(real.numpy)), len(weights)

    def element(*i: Expr) -> Expr:
        def term(tap: e.Index) -> tuple[Expr, Expr]:
            return e.cast(picked(i, tap), real), factors[tap, i[axis]]

        if not 0 < taps <= _MOST_UNROLLED_TAPS:
            return reduce("sum", [taps], lambda tap: e.binary("mul", *term(tap)))
        total = e.binary("mul", *term(0))
        for tap in range(1, taps):
            total = e.fma(*term(tap), total)
        return total

    return compute(shape, real, element)


def _traits(attrs: Mapping[str, Any]) -> Trait:
    return Trait.NONE if attrs.get("mode", "nearest") == "nearest" else Trait.BLEND


@operator("Resize", "Upsample", kind=Kind.MOVEMENT, traits=_traits)
def resize(
    x: Tensor,
    *,
    mode: str = "nearest",
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    **scaling: Unpack[Scaling],
) -> Tensor:
    require_one_of("mode", mode, ("nearest", "linear", "bilinear", "cubic"))
    weight = functools.partial(_cubic, cubic_coeff_a) if mode == "cubic" else _triangle
    blend = _Filter(weight, 2 if mode == "cubic" else 1, bool(antialias), bool(exclude_outside))
    result, covered = x, {}
    for stretch in reversed(stretches(x.shape, **scaling)):
        require_tabled(stretch.new)
        if not stretch.new:
            result = _resampled(result, stretch, np.zeros((1, 0)))
            continue
        if mode == "nearest":
            result = _resampled(result, stretch, stretch.nearest()[None])
        else:
            result = _resampled(result, stretch, *blend.taps(stretch))
        if stretch.transformation == "tf_crop_and_resize":
            at, denominator = stretch.sources()
            covered[stretch.axis] = table((at >= 0) & (at <= (stretch.old - 1) * denominator))

    def element(*i: Expr) -> Expr:
        value = result[i]
        if value.dtype.is_float and not x.dtype.is_float:  # halves go up, as in PyTorch
            value = e.clamp(e.unary("floor", value + 0.5), x.dtype.lowest, x.dtype.highest)
        outside = e.cast(e.const(extrapolation_value, DType.FLOAT32), value.dtype)
        return e.select(e.all_of(mask[i[axis]] for axis, mask in covered.items()), value, outside)

    return compute(result.shape, x.dtype, element)
