"""Operators that interpolate at data-dependent coordinates.

Every position is clamped once it is an integer, so no coordinate can reach outside the input.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypedDict, Unpack

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.access import reduce
from packager.kernel.expr import Expr
from packager.topi.arguments import require_elements
from packager.topi.registry import Kind, Trait, operator
from packager.topi.tensor import Position, Tensor, compute, require, require_equal, require_one_of

MAX_UNROLLED_TAPS = 16
_TAPS = {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4}
_CUBIC_A = -0.75


def clamped_index(whole: Expr, low: int, high: int) -> Expr:
    """A float without a fraction as an index. Even NaN gives one from `low` to `high`."""
    narrow = DType.INT32 if sizes.upper(high) < 1 << 30 else DType.INT64
    return e.clamp(e.cast(e.cast(whole, narrow), DType.INDEX), low, high)


def require_pixels(x: Tensor, needed_by: Sequence[int]) -> None:
    """A clamped position needs a pixel to land on. An image that is always empty reads as zeros."""
    require_elements(filter(None, x.shape[2:]), needed_by, f"the input {x.type} is empty")


class Corner(NamedTuple):
    """One of the pixels that a sample blends."""

    position: Position
    is_inside: Expr
    weight: Expr


@dataclass(frozen=True)
class Sampler:
    taps: int  # along each axis
    padding: str
    align_corners: bool = False

    def _tap(self, coordinate: Expr, extent: int, tap: Expr) -> tuple[Expr, Expr, Expr]:
        """A tap's position, whether it is inside the input, and its weight."""
        if self.padding != "reflection":
            # Further out nothing changes, and infinity has no fraction.
            coordinate = e.clamp(coordinate, -self.taps, extent + self.taps)
        if self.taps == 1:
            at, weight = e.unary("round", coordinate), e.const(1, coordinate.dtype)
        else:
            below = e.unary("floor", coordinate)
            step = tap - (self.taps // 2 - 1)
            at = below + e.cast(step, below.dtype)
            weight = self._weight(coordinate - below, step)
        if self.padding == "reflection":
            at = self._reflected(at, extent)
        is_inside = (at >= 0) & (at <= extent - 1)
        return clamped_index(at, 0, extent - 1), is_inside, weight

    def _weight(self, fraction: Expr, step: Expr) -> Expr:
        """Of the pixel that is `step` after the one below the coordinate."""
        if self.taps == 2:
            return e.select(step > 0, fraction, 1 - fraction)
        distance = abs(e.cast(step, fraction.dtype) - fraction)
        near = ((_CUBIC_A + 2) * distance - (_CUBIC_A + 3)) * distance * distance + 1
        far = _CUBIC_A * (distance - 1) * (distance - 2) * (distance - 2)
        return e.select(e.within(step, 2), near, far)

    def _reflected(self, at: Expr, extent: int) -> Expr:
        """The mirrors run through the outer pixels' centres, or else along their edges."""
        margin = 0 if self.align_corners else 0.5
        period = sizes.maximum(2 * (extent - self.align_corners), 1)
        shifted = at + margin
        return abs(shifted - e.unary("round", shifted / period) * period) - margin

    def _corner(self, extents: Sequence[int], at: Sequence[Expr], taps: Sequence[Expr]) -> Corner:
        position, inside, weights = zip(*map(self._tap, at, extents, taps), strict=True)
        return Corner(position, e.all_of(inside), functools.reduce(Expr.__mul__, weights))

    def corners(self, extents: Sequence[int], at: Sequence[Expr]) -> list[Corner]:
        each = itertools.product(map(e.index, range(self.taps)), repeat=len(at))
        return [self._corner(extents, at, taps) for taps in each]

    def sample(
        self, pixel: Callable[[Position], Expr], extents: Sequence[int], at: Sequence[Expr]
    ) -> Expr:
        def term(corner: Corner) -> Expr:
            value = pixel(corner.position)
            if self.padding == "zeros":
                value = e.select(corner.is_inside, value, e.cast(e.index(0), value.dtype))
            return value if self.taps == 1 else e.cast(value, corner.weight.dtype) * corner.weight

        if self.taps ** len(at) > MAX_UNROLLED_TAPS:
            return reduce(
                "sum", [self.taps] * len(at), lambda *i: term(self._corner(extents, at, i))
            )
        return functools.reduce(Expr.__add__, map(term, self.corners(extents, at)))


@dataclass(frozen=True)
class Samples:
    """Where an operator samples x. The output's channels are `runs` runs of `width`.

    A run's channels are neighbours in x too, and share their coordinates. The callbacks take an
    image, a run and an output pixel.
    """

    x: Tensor
    sampler: Sampler
    steps: tuple[int, ...]  # the output's extents
    coordinates: Callable[[Expr, Expr, Position], Sequence[Expr]]
    width: int
    repeats: int = 1  # consecutive runs that read the same channels
    runs: int = 1
    gain: Callable[[Expr, Expr, Position], Expr] | None = None

    @property
    def corners(self) -> int:
        return int(self.sampler.taps ** len(self.steps))

    def first_channel(self, run: Expr) -> Expr:
        return run // self.repeats * self.width

    def corners_of(self, n: Expr, run: Expr, step: Position) -> list[Corner]:
        corners = self.sampler.corners(self.x.shape[2:], self.coordinates(n, run, step))
        if self.gain is None:
            return corners
        return [each._replace(weight=each.weight * self.gain(n, run, step)) for each in corners]

    def value(self, n: Expr, run: Expr, channel: Expr, step: Position) -> Expr:
        """`channel` is x's."""
        at = self.coordinates(n, run, step)
        value = self.sampler.sample(lambda i: self.x[n, channel, *i], self.x.shape[2:], at)
        return value if self.gain is None else value * self.gain(n, run, step)


class _GridAttributes(TypedDict, total=False):
    mode: str
    padding_mode: str
    align_corners: int


def grid_samples(
    x: Tensor,
    grid: Tensor,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Samples:
    require_one_of("mode", mode, _TAPS)
    require_one_of("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    extents = x.shape[2:]
    misfit = f"the grid {grid.type} does not fit the input {x.type}"
    require(grid.dtype.is_float and grid.rank == x.rank > 2, misfit)
    require_equal((grid.shape[0], grid.shape[-1]), (x.shape[0], len(extents)), misfit)
    require_pixels(x, (*x.shape[:2], *grid.shape[1:-1]))
    sampler = Sampler(_TAPS[mode], padding_mode, bool(align_corners))
    is_wide = sampler.taps > 1 and (x.dtype.size == 8 or x.dtype in (DType.INT32, DType.UINT32))
    real = DType.FLOAT64 if is_wide else grid.dtype.arithmetic

    def coordinate(given: Expr, extent: int) -> Expr:
        span = e.cast(given, real) + 1
        return span / 2 * (extent - 1) if align_corners else (span * extent - 1) / 2

    def coordinates(n: Expr, _: Expr, step: Position) -> list[Expr]:
        given = [grid[n, *step, axis] for axis in reversed(range(len(extents)))]
        return list(map(coordinate, given, extents))

    return Samples(x, sampler, grid.shape[1:-1], coordinates, x.shape[1])


@operator("GridSample", kind=Kind.STENCIL)
def grid_sample(x: Tensor, grid: Tensor, **attrs: Unpack[_GridAttributes]) -> Tensor:
    samples = grid_samples(x, grid, **attrs)

    def element(n: Expr, c: Expr, *step: Expr) -> Expr:
        value = samples.value(n, e.index(0), c, step)
        may_overshoot = value.dtype.is_float and x.dtype.is_integer
        return e.clamp(value, x.dtype.lowest, x.dtype.highest) if may_overshoot else value

    return compute((*x.shape[:2], *samples.steps), x.dtype, element)


@operator("AffineGrid", kind=Kind.MOVEMENT, traits=Trait.BLEND)
def affine_grid(theta: Tensor, *, size: Sequence[int], align_corners: int = 0) -> Tensor:
    """ONNX's own body fails on a batch of one. A lone pixel is in the middle, as in PyTorch."""
    require(len(size) in (4, 5), f"its size is {list(size)}, which is no batch of images")
    batch, _, *image = size
    rank = len(image)
    require_equal(theta.shape, (batch, rank, rank + 1), f"{theta.type} does not fit its size")

    def element(n: Expr, *position: Expr) -> Expr:
        *pixel, row = position
        total = theta[n, row, rank]
        for column, (i, extent) in enumerate(zip(pixel[::-1], image[::-1], strict=True)):
            span = sizes.maximum(extent - bool(align_corners), 1)
            at = e.cast(2 * i + 1 - extent, total.dtype) / span
            total = e.fma(theta[n, row, column], at, total)
        return total

    return compute((batch, *image, rank), theta.dtype, element)
