"""The parts of operators whose output's size depends on the data.

The importer measures a size that one of these computes, and gives it to the next as an attribute.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.ir.graph import TensorType
from packager.kernel import expr as e
from packager.kernel.access import guard
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr
from packager.kernel.memory import View
from packager.topi.arguments import checked_index, sole_element
from packager.topi.operators.movement import OPEN_ENDS
from packager.topi.registry import Kind, Trait, operator
from packager.topi.routine import each_true, put
from packager.topi.tensor import Check, Routine, Tensor, compute, placed, require

TRUE_POSITIONS, UNRAVEL = "TruePositions", "Unravel"
SLICE_BOUNDS, DYNAMIC_SLICE = "SliceBounds", "DynamicSlice"
RANGE_LENGTH, RESHAPED_EXTENTS, SCALING = "RangeLength", "ReshapedExtents", "Scaling"
TILED_EXTENT, BY_AXIS, AXES_CHOICE = "TiledExtent", "ByAxis", "AxesChoice"
STRETCHED, CROP_EDGE = "Stretched", "CropEdge"
FINEST_SCALE = 1 << 30  # the largest numerator or denominator of a scale
_LONGEST = 1 << 62
_ROUND_DENOMINATOR = 2**6 * 3**2 * 5**4 * 7  # of the scales that people write
CROP_UNIT = 8 * _ROUND_DENOMINATOR  # about as fine as float32 is near 1
WIDEST_CROP = 64  # times the input's extent


def _integer(x: Tensor, what: str) -> Expr:
    return e.cast(sole_element(x, what), DType.INT64)


def _scalars(*values: Expr) -> list[Tensor]:
    return [compute((), DType.INT64, lambda value=value: value) for value in values]


@operator(TRUE_POSITIONS, kind=Kind.OPAQUE)
def true_positions(mask: Tensor) -> Routine:
    """Where a list of bools is true, at the front of a list as long, and how often."""

    def write(k: Kernel, outputs: Sequence[View]) -> None:
        found = k.local(e.index(0))
        for i, is_true in each_true(k, mask.size, mask.__getitem__):
            slot = k.get(found)
            put(k, outputs[0], [slot], i)  # the next overwrites it, unless it counts
            k.set(found, slot + e.cast(is_true, DType.INDEX))
        put(k, outputs[1], (), k.get(found))

    return Routine((TensorType(DType.INT64, mask.shape), TensorType(DType.INT64, ())), write)


@operator(UNRAVEL, kind=Kind.MOVEMENT)
def unravel(flat: Tensor, *, shape: Sequence[int]) -> Tensor:
    """A row for each axis, as NonZero has them."""

    def element(axis: Expr, i: Expr) -> Expr:
        *outer, result = e.unravel(e.cast(flat[i], DType.INDEX), shape)
        for number, coordinate in enumerate(outer):
            result = e.select(e.equal(axis, number), coordinate, result)
        return result

    return compute((len(shape), flat.size), DType.INT64, element)


@operator(SLICE_BOUNDS, kind=Kind.MOVEMENT)
def slice_bounds(
    start: Tensor, end: Tensor, step: Tensor, *, extent: int, check: Check
) -> list[Tensor]:
    """The first position and the count, as Slice works them out from constants."""
    given, length = _integer(end, "end"), e.const(extent, DType.INT64)
    stride = e.clamp(_integer(step, "step"), -length - 1, length + 1)
    is_backward = stride < 0
    first, stop = (e.select(n < 0, n + length, n) for n in (_integer(start, "start"), given))
    first = e.minimum(e.maximum(first, 0), e.select(is_backward, length - 1, length))
    is_open = e.equal(given, OPEN_ENDS[0]) | e.equal(given, OPEN_ENDS[1])
    stop = e.select(is_backward & is_open, -1, e.clamp(stop, -1, length))
    span = e.maximum(e.select(is_backward, first - stop, stop - first), 0)
    moves = check(~e.equal(stride, 0), "a step is zero")
    return _scalars(first, e.select(moves, (span + abs(stride) - 1) / abs(stride), 0))


@operator(DYNAMIC_SLICE, kind=Kind.MOVEMENT, traits=Trait.VIEW)
def dynamic_slice(
    x: Tensor,
    first: Tensor | None = None,
    step: Tensor | None = None,
    *,
    axis: int,
    count: int,
    stride: int = 1,
) -> Tensor:
    """It checks nothing: what computed `first` and `count` has kept them within the axis."""
    start, distance = (
        e.cast(_integer(given, "position"), DType.INDEX) if given else e.index(usual)
        for given, usual in ((first, 0), (step, stride))
    )
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    return compute(
        shape, x.dtype, lambda *i: x.stored(placed(i, [axis], [start + i[axis] * distance]))
    )


@operator(STRETCHED, kind=Kind.MOVEMENT, traits=Trait.REPEATS | Trait.SELECTS)
def stretched(x: Tensor, *, axis: int, extent: int) -> Tensor:
    """Broadcasts an axis in the runs in which it is 1."""
    own, shape = x.shape[axis], (*x.shape[:axis], extent, *x.shape[axis + 1 :])
    fits = sizes.equal((own - 1) * (own - extent), 0)
    require(fits, f"the shapes {list(x.shape)} and {list(shape)} do not broadcast")
    is_whole = e.index(own) > 1
    return compute(
        shape, x.dtype, lambda *i: guard(is_whole, x.stored(i), x.stored(placed(i, [axis], [0])))
    )


@operator(RANGE_LENGTH, kind=Kind.MOVEMENT)
def range_length(start: Tensor, limit: Tensor, delta: Tensor, *, check: Check) -> list[Tensor]:
    """One that int64 cannot hold comes out as a number beyond any bound."""
    names = "start", "limit", "delta"
    given = [sole_element(x, what) for x, what in zip((start, limit, delta), names, strict=True)]
    first, stop, step = (e.cast(n, DType.FLOAT64) for n in given)
    steps = e.unary("ceil", (stop - first) / step)
    count = e.cast(e.clamp(steps, 0, _LONGEST), DType.INT64)
    ends = ~e.equal(step, 0) & ~e.is_nan(steps)
    if not start.dtype.is_float:  # float64 rounds large integers
        is_near = abs(stop - first) < _LONGEST
        first, stop, step = (e.cast(n, DType.INT64) for n in given)
        span = e.select(step < 0, first - stop, stop - first)
        count = e.select(is_near, e.select(span > 0, (span - 1) / abs(step) + 1, 0), count)
    return _scalars(e.select(check(ends, "it never gets to its limit"), count, 0))


@operator(RESHAPED_EXTENTS, kind=Kind.MOVEMENT)
def reshaped_extents(
    shape: Tensor, *, old: Sequence[int], size: int, allowzero: int, check: Check
) -> list[Tensor]:
    """Reshape's extents, with those for 0 and -1 filled in."""
    extents = [e.cast(shape[n], DType.INT64) for n in range(shape.size)]
    for n, kept in enumerate(() if allowzero else old[: len(extents)]):
        extents[n] = e.select(e.equal(extents[n], 0), kept, extents[n])
    others, open_ = e.const(1, DType.INT64), e.const(0, DType.INT64)
    for extent in extents:
        others = others * e.select(e.equal(extent, -1), 1, extent)
        open_ = open_ + e.cast(e.equal(extent, -1), DType.INT64)
    rest = e.const(size, DType.INT64) / others
    is_valid = check(open_ <= 1, "its shape has more than one -1")
    return _scalars(*(e.select(is_valid & e.equal(n, -1), rest, n) for n in extents))


@operator(SCALING, kind=Kind.MOVEMENT)
def scaling(scale: Tensor, *, extent: int, check: Check) -> list[Tensor]:
    """Resize's new extent, and the fraction that its scale stands for, such as 7/10."""
    given = sole_element(scale, "scale")
    factor = e.select(check(given > 0, "its scales must be positive"), given, 1)
    new = e.unary("floor", factor * extent)

    def wide(value: Expr | int) -> Expr:
        return e.cast(value if isinstance(value, Expr) else e.index(value), DType.FLOAT64)

    def over(denominator: Expr) -> tuple[Expr, Expr]:
        return e.maximum(e.unary("round", wide(factor) * denominator), 1), denominator

    up, down = over(e.unary("ceil", FINEST_SCALE // 2 / e.maximum(wide(factor), 1)))
    for n, d in (over(wide(_ROUND_DENOMINATOR)), (wide(new), wide(sizes.maximum(extent, 1)))):
        is_meant = e.equal(e.cast(n / d, factor.dtype), factor) & (n <= FINEST_SCALE)
        up, down = e.select(is_meant, n, up), e.select(is_meant, d, down)
    return _scalars(new, up, down)


@operator(CROP_EDGE, kind=Kind.MOVEMENT)
def crop_edge(edge: Tensor, *, check: Check) -> list[Tensor]:
    """An entry of Resize's roi, as a numerator over `CROP_UNIT`."""
    given = sole_element(edge, "roi")
    reason = f"its roi is outside the range {-WIDEST_CROP} to {WIDEST_CROP}"
    wide = e.cast(e.select(check(abs(given) <= WIDEST_CROP, reason), given, 0), DType.FLOAT64)
    coarse, fine = (e.unary("round", wide * unit) for unit in (_ROUND_DENOMINATOR, CROP_UNIT))
    is_meant = e.equal(e.cast(coarse / _ROUND_DENOMINATOR, given.dtype), given)
    return _scalars(e.select(is_meant, coarse * (CROP_UNIT // _ROUND_DENOMINATOR), fine))


@operator(TILED_EXTENT, kind=Kind.MOVEMENT)
def tiled_extent(repeats: Tensor, *, extent: int) -> list[Tensor]:
    """One that int64 cannot hold comes out as a number beyond any bound."""
    most = _LONGEST // max(sizes.upper(extent), 1)
    return _scalars(e.clamp(_integer(repeats, "repeats"), -1, most) * extent)


def _checked_axes(axes: Tensor, rank: int, check: Check) -> tuple[Expr, list[Expr]]:
    checked = [checked_index(axes[n], rank, check) for n in range(axes.size)]
    places = [place for _, place in checked]
    differ = e.all_of(~e.equal(a, b) for a, b in itertools.combinations(places, 2))
    return e.all_of([*(each for each, _ in checked), check(differ, "its axes repeat")]), places


@operator(BY_AXIS, kind=Kind.MOVEMENT)
def by_axis(axes: Tensor, *entries: Tensor, rank: int, usual: int, check: Check) -> Tensor:
    """For each axis of a tensor, the entry that `axes` pairs with it, or else the usual one."""
    is_valid, places = _checked_axes(axes, rank, check)

    def element(axis: Expr) -> Expr:
        result = e.const(usual, DType.INT64)
        for place, entry in zip(places, entries, strict=True):
            result = e.select(is_valid & e.equal(place, axis), _integer(entry, "entry"), result)
        return result

    return compute((rank,), DType.INT64, element)


@operator(AXES_CHOICE, kind=Kind.MOVEMENT)
def axes_choice(
    axes: Tensor, *, options: Sequence[Sequence[int]], rank: int, check: Check
) -> list[Tensor]:
    """Which of these sets the axes are."""
    is_valid, places = _checked_axes(axes, rank, check)
    choice = e.const(-1, DType.INT64)
    for number, option in enumerate(options):
        lacks = (e.all_of(~e.equal(place, axis) for place in places) for axis in option)
        choice = e.select(e.all_of(~each for each in lacks), number, choice)
    listed = " or ".join(str(list(option)) for option in options)
    fits = check((choice >= 0) | ~is_valid, f"its input takes only the axes {listed}")
    return _scalars(e.select(fits & is_valid, choice, 0))
