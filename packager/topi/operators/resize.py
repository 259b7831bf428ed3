"""Resizing, one axis after the other.

An axis's positions and weights come from a table, which a run fills if the axis is ranged. The
kernel itself works out those that are too many for a table, or too seldom used.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeAlias, TypedDict, Unpack

import numpy as np

from packager.ir.dtype import DType
from packager.ir.graph import TensorType
from packager.ir.limits import WINDOW
from packager.ir.sizes import (
    is_ranged,
    is_sure,
    measured_in,
    minimum,
    typical,
    upper,
)
from packager.kernel import expr as e
from packager.kernel.access import reduce
from packager.kernel.evaluate import evaluate
from packager.kernel.expr import Expr
from packager.topi.arguments import fixed, numbered_type
from packager.topi.operators.sampling import clamped_index
from packager.topi.registry import Kind, Trait, operator
from packager.topi.stretch import Scaling, Stretch, as_real, stretches
from packager.topi.tensor import (
    LONGEST_TABLE,
    Tensor,
    compute,
    placed,
    require_one_of,
    require_tabled,
    table,
)

_MAX_UNROLLED_TAPS = 4
_MAX_BLENDED_AXES = 3  # in one kernel, whose reads multiply with each axis
_FEWEST_TABLE_READS = 4  # of each entry, for a run to fill a table
RESIZE_TAPS = "ResizeTaps"


class Filtering(TypedDict, total=False):
    """The attributes that weigh the samples, as `_filter` takes them."""

    mode: str
    cubic_coeff_a: float
    antialias: int
    exclude_outside: int


class Resizing(Scaling, Filtering):
    pass


def _triangle(distance: Expr) -> Expr:
    return e.maximum(1 - distance, 0)


def _cubic(a: float, distance: Expr) -> Expr:
    near = ((a + 2) * distance - (a + 3)) * (distance * distance) + 1
    far = a * (distance - 1) * ((distance - 2) * (distance - 2))
    return e.select(distance <= 1, near, e.select(distance < 2, far, 0))


_ByTap: TypeAlias = Callable[[Expr, Expr], Expr]  # of a tap and an output position


@dataclass(frozen=True)
class _Taps:
    count: int
    position: _ByTap  # in the input
    weight: _ByTap | None = None  # None for a copy


def _positions_in(picks: Tensor) -> _ByTap:
    return lambda tap, i: e.cast(picks[tap, i], DType.INDEX)


def _position_type(stretch: Stretch) -> DType:
    return DType.INT32 if upper(stretch.old) <= 1 << 31 else DType.INT64


def _tabled_positions(stretch: Stretch, positions: np.ndarray) -> _ByTap:
    return _positions_in(table(positions.astype(_position_type(stretch).numpy)))


def _nearest_tap(stretch: Stretch) -> _Taps:
    last = stretch.old - 1
    if (stretch.is_ranged or stretch.new > LONGEST_TABLE) and stretch.fits_int64:
        return _Taps(1, lambda _, i: e.clamp(stretch.nearest(i), 0, last))
    last = fixed(last)
    require_tabled(stretch.new)
    picks = [np.clip(stretch.nearest(i), 0, last).astype(np.int64) for i in stretch.chunks()]
    return _Taps(1, _tabled_positions(stretch, np.concatenate(picks)[None]))


@dataclass(frozen=True)
class _Filter:
    curve: Callable[[Expr], Expr]  # the weight at a distance
    radius: int
    antialias: bool
    exclude_outside: bool
    real: DType

    def taps(self, stretch: Stretch) -> _Taps:
        up, down = stretch.scale.numerator, stretch.scale.denominator
        squeeze = up / down if self.antialias and not is_sure(up >= down) else 1
        if is_ranged(squeeze):
            squeeze = minimum(up, down) / down
        reach = math.ceil(self.radius / squeeze)
        if measured_in(reach):  # a smaller scale leaves no output
            reach = minimum(reach, 2 * self.radius * upper(stretch.old))
        WINDOW.check(2 * reach, "its filter has {} taps")
        first, count = (0, 1) if stretch.hits_samples and squeeze == 1 else (1 - reach, 2 * reach)

        def place(tap: Expr, i: Expr) -> Expr:
            return e.unary("floor", stretch.source(i)) + as_real(tap + first, count)

        def position(tap: Expr, i: Expr) -> Expr:
            return clamped_index(place(tap, i), 0, stretch.old - 1)

        def weight(tap: Expr, i: Expr) -> Expr:
            at = place(tap, i)
            value = self.curve(abs(at - stretch.source(i)) * squeeze)
            is_inside = (at >= 0) & (at < stretch.old)
            return e.select(is_inside, value, 0) if self.exclude_outside else value

        def share(tap: Expr, i: Expr) -> Expr:
            if squeeze == 1 and not self.exclude_outside:  # they add up to 1 as they are
                return e.cast(weight(tap, i), self.real)
            return e.cast(weight(tap, i) * inverse_total(i), self.real)

        @functools.cache
        def inverse_total(i: Expr) -> Expr:
            total = reduce("sum", [count], lambda tap: weight(tap, i))
            return 1 / e.select(e.equal(total, 0), 1, total)

        if stretch.is_ranged or count * stretch.new > LONGEST_TABLE:
            return _Taps(count, position, share)
        shape = (count, stretch.new)
        positions = evaluate(shape, DType.INDEX, lambda at: position(*at), {})
        weights = evaluate(shape, DType.FLOAT64, lambda at: weight(*at), {})
        total, used = weights.sum(axis=0), weights.any(axis=1)
        shares = table((weights[used] / np.where(total == 0, 1, total)).astype(self.real.numpy))
        picks = _tabled_positions(stretch, positions[used])
        return _Taps(int(used.sum()), picks, lambda tap, i: shares[tap, i])


def _filter(
    dtype: DType,
    *,
    mode: str = "nearest",
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    exclude_outside: int = 0,
) -> _Filter | None:
    """For an input of that type. None for the nearest sample."""
    require_one_of("mode", mode, ("nearest", "linear", "bilinear", "cubic"))
    if mode == "nearest":
        return None
    real = DType.FLOAT64 if dtype.size == 8 or dtype is DType.INT32 else DType.FLOAT32
    curve = functools.partial(_cubic, cubic_coeff_a) if mode == "cubic" else _triangle
    return _Filter(curve, 2 if mode == "cubic" else 1, bool(antialias), bool(exclude_outside), real)


def _those(kind: type, attrs: Mapping[str, Any]) -> Any:
    return {name: value for name, value in attrs.items() if name in kind.__annotations__}


def resize_passes(shape: Sequence[int], attrs: Mapping[str, Any]) -> list[Sequence[Stretch]]:
    """The axes of each kernel. Those that shrink go first, so no result outgrows both ends."""
    changes = stretches(shape, **_those(Scaling, attrs))
    if attrs.get("mode", "nearest") == "nearest" or len(changes) <= _MAX_BLENDED_AXES:
        return [changes]
    ordered = sorted(changes, key=lambda s: Fraction(typical(s.new), typical(s.old) or 1))
    return [ordered[n : n + _MAX_BLENDED_AXES] for n in range(0, len(ordered), _MAX_BLENDED_AXES)]


def repays_run_time_table(x: TensorType, stretch: Stretch, attrs: Mapping[str, Any]) -> bool:
    weighing = _filter(x.dtype, **_those(Filtering, attrs))
    lines = math.prod(n for axis, n in enumerate(x.shape) if axis != stretch.axis)
    if not weighing or not stretch.is_ranged or typical(lines) < _FEWEST_TABLE_READS:
        return False
    return upper(weighing.taps(stretch).count * stretch.new) <= LONGEST_TABLE


@operator(RESIZE_TAPS, kind=Kind.MOVEMENT)
def resize_taps(
    *, shape: Sequence[int], of: int, axis: int, **attrs: Unpack[Resizing]
) -> tuple[Tensor, Tensor]:
    """One axis's positions and weights, by tap and output, for an input of that shape and type."""
    (stretch,) = (s for s in stretches(shape, **_those(Scaling, attrs)) if s.axis == axis)
    weighing = _filter(numbered_type(of), **_those(Filtering, attrs))
    assert weighing
    taps = weighing.taps(stretch)
    assert taps.weight
    return (
        compute((taps.count, stretch.new), _position_type(stretch), taps.position),
        compute((taps.count, stretch.new), weighing.real, taps.weight),
    )


def _resampled(
    x: Tensor, stretch: Stretch, taps_of: Callable[[Stretch], _Taps], dtype: DType
) -> Tensor:
    """Weighted sums of `x` along one axis, or copies of its elements."""
    axis = stretch.axis
    lazy_taps = functools.cache(lambda: taps_of(stretch))  # most callers want only the type

    def element(*i: Expr) -> Expr:
        taps, first = lazy_taps(), e.index(0)

        def picked(tap: Expr) -> Expr:
            return x[placed(i, [axis], [taps.position(tap, i[axis])])]

        if (weight := taps.weight) is None:
            return picked(first)

        def term(tap: Expr) -> tuple[Expr, Expr]:
            return e.cast(picked(tap), dtype), weight(tap, i[axis])

        if is_ranged(taps.count) or not 0 < taps.count <= _MAX_UNROLLED_TAPS:
            return reduce("sum", [taps.count], lambda tap: e.binary("mul", *term(tap)))
        total = e.binary("mul", *term(first))
        for tap in range(1, taps.count):
            total = e.fma(*term(e.index(tap)), total)
        return total

    return compute((*x.shape[:axis], stretch.new, *x.shape[axis + 1 :]), dtype, element)


def _traits(attrs: Mapping[str, Any]) -> Trait:
    if attrs.get("mode", "nearest") != "nearest":
        return Trait.BLEND
    fills = attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    return Trait.NONE if fills else Trait.SELECTS


@operator("Resize", "Upsample", kind=Kind.MOVEMENT, traits=_traits)
def resize(
    x: Tensor,
    *tables: Tensor,
    extrapolation_value: float = 0.0,
    tabled: Sequence[int] = (),
    original_shape: Sequence[int] = (),
    step: int = 0,
    to: int = 0,
    **attrs: Unpack[Resizing],
) -> Tensor:
    """`tables` has the two outputs of ResizeTaps for each axis in `tabled`.

    The importer makes a node for each of `resize_passes`, and tells it the shape that the first
    reads, its place among them, and the type that the last gives.
    """
    weighing = _filter(x.dtype, **_those(Filtering, attrs))
    passes = resize_passes(original_shape or x.shape, attrs)
    given = dict(zip(tabled, zip(tables[::2], tables[1::2], strict=True), strict=True))

    def taps_of(stretch: Stretch) -> _Taps:
        if stretch.axis not in given:
            return weighing.taps(stretch) if weighing else _nearest_tap(stretch)
        picks, shares = given[stretch.axis]
        return _Taps(picks.shape[0], _positions_in(picks), lambda tap, i: shares[tap, i])

    result = x
    for stretch in reversed(passes[step]):
        result = _resampled(result, stretch, taps_of, weighing.real if weighing else x.dtype)
    if step < len(passes) - 1:
        return result
    dtype = numbered_type(to) if to else x.dtype
    changes = sorted(itertools.chain(*passes), key=lambda s: -s.axis)
    cropped = [s for s in changes if s.transformation == "tf_crop_and_resize"]

    def element(*i: Expr) -> Expr:
        value = result[i]
        if value.dtype.is_float and not dtype.is_float:  # halves go up, as in PyTorch
            value = e.clamp(e.unary("floor", value + 0.5), dtype.lowest, dtype.highest)
        outside = e.cast(e.const(extrapolation_value, DType.FLOAT32), value.dtype)
        return e.select(e.all_of(s.covers(i[s.axis]) for s in cropped), value, outside)

    return compute(result.shape, dtype, element)
