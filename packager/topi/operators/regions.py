"""Pooling over regions of interest. Only a region's part within the image is ever walked."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from packager.ir.dtype import DType
from packager.ir.graph import TensorType
from packager.kernel import access
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr
from packager.kernel.memory import View
from packager.topi.arguments import checked_index, require_elements, require_integers
from packager.topi.operators.sampling import clamped_index
from packager.topi.registry import Kind, Trait, operator
from packager.topi.routine import Write, assign, fill, positions, read
from packager.topi.tensor import (
    Check,
    Position,
    Routine,
    Tensor,
    from_view,
    require,
    require_equal,
    require_one_of,
)

_CORNERS = ((1, 3), (0, 2))  # where x1, y1, x2, y2 keeps the ends of the rows and the columns


def _per_bin(
    x: Tensor,
    rois: Tensor,
    bins: Sequence[int],
    image_of: Callable[[Expr], tuple[Expr, Expr]],
    pool: Callable[[Kernel, Expr, Expr, Position, View], None],
) -> Routine:
    """`pool(k, region, image, bin, totals)` leaves one value for each channel in `totals`."""
    require(len(bins) == 2 and min(bins) > 0, "its output needs a positive height and width")
    require(
        rois.dtype is x.dtype and x.dtype.is_float, f"its regions are not {x.dtype}, or no floats"
    )

    def write(k: Kernel, outputs: Sequence[View]) -> None:
        (region,) = k.parallel(rois.shape[0])
        is_valid, image = (read(k, part) for part in image_of(region))
        totals = k.scratch(x.shape[1:2], x.dtype.arithmetic)

        def write_bin(at: Position) -> None:
            pool(k, region, image, at, totals)
            result = from_view(totals)
            assign(k, outputs[0], totals.shape, lambda c: Write((region, c, *at), result[c]))

        with k.when(is_valid):
            for at in positions(k, bins):
                write_bin(at)

    return Routine((TensorType(x.dtype, (rois.shape[0], x.shape[1], *bins)),), write)


def _require_regions(x: Tensor, rois: Tensor, columns: int) -> None:
    misfit = f"the input {x.type} is no batch of images"
    require(x.rank == 4, misfit)
    require_elements(x.shape[2:], (), misfit)
    require_equal(rois.shape[1:], (columns,), f"its regions {rois.type} are not rows of {columns}")


@dataclass(frozen=True)
class _Samples:
    """The evenly spaced samples of one bin, along an axis of the image."""

    extent: int
    start: Expr
    size: Expr
    ratio: int  # how many there are, or 0 for about one a pixel

    @property
    def count(self) -> Expr:
        return e.const(self.ratio, self.size.dtype) if self.ratio else e.unary("ceil", self.size)

    @property
    def skipped(self) -> Expr:
        """How many lie well before the image."""
        if self.ratio:
            return e.const(0, self.size.dtype)
        return e.maximum(e.unary("floor", (-2 - self.start) * self.count / self.size), 0)

    @property
    def walked(self) -> Expr:
        if self.ratio:
            return e.index(self.ratio)
        # They are more than half a pixel apart.
        return clamped_index(self.count - self.skipped, 0, 2 * self.extent + 10)

    def neighbours(self, step: Expr) -> tuple[Expr, list[tuple[Expr, Expr]]]:
        """Whether a sample touches the image, and its two pixels with their weights."""
        number = self.skipped + e.cast(step, self.size.dtype)
        at = self.start + (number + 0.5) * self.size / self.count
        near = e.clamp(at, 0, self.extent - 1)
        below = e.unary("floor", near)
        low, fraction = clamped_index(below, 0, self.extent - 1), near - below
        pixels = [(low, 1 - fraction), (e.minimum(low + 1, self.extent - 1), fraction)]
        return (at >= -1) & (at <= self.extent), pixels


@operator("RoiAlign", kind=Kind.OPAQUE, traits=Trait.QUADRATIC)
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str | None = None,
    opset: int,
    check: Check,
) -> Routine:
    _require_regions(x, rois, 4)
    require_integers(batch_indices)
    require_equal(batch_indices.shape, rois.shape[:1], "it needs one batch index for each region")
    require_one_of("mode", mode, ("avg", "max"))
    require(sampling_ratio >= 0, "its sampling_ratio must not be negative")
    usual = "half_pixel" if opset >= 16 else "output_half_pixel"
    transformation = coordinate_transformation_mode or usual
    known = ("half_pixel", "output_half_pixel")
    require_one_of("coordinate_transformation_mode", transformation, known)
    shift, kind = 0.5 * (transformation == "half_pixel"), "sum" if mode == "avg" else "max"
    bins, combine = (output_height, output_width), access.COMBINE[kind]

    def samples(k: Kernel, region: Expr, axis: int, number: Expr) -> _Samples:
        start, end = (read(k, rois[region, n]) * spatial_scale - shift for n in _CORNERS[axis])
        size = (end - start if shift else e.maximum(end - start, 1)) / bins[axis]
        first = start + e.cast(number, size.dtype) * size
        return _Samples(x.shape[2 + axis], first, size, sampling_ratio)

    def pool(k: Kernel, region: Expr, image: Expr, at: Position, totals: View) -> None:
        rows, columns = (samples(k, region, axis, number) for axis, number in enumerate(at))
        so_far, dtype = from_view(totals), totals.buffer.dtype
        touching = k.local(e.const(0, dtype))
        fill(k, totals, lambda _: access.identity(kind, dtype))
        with k.loop(rows.walked) as row, k.loop(columns.walked) as column:
            (row_touches, ys), (touches, xs) = rows.neighbours(row), columns.neighbours(column)

            def with_sample(c: Expr) -> Expr:
                total = so_far[c]
                for (i, i_weight), (j, j_weight) in itertools.product(ys, xs):
                    total = combine(total, i_weight * j_weight * x[image, c, i, j])
                return total

            with k.when(row_touches & touches):
                fill(k, totals, with_sample)
                k.set(touching, k.get(touching) + 1)
        count = e.maximum(rows.count * columns.count, 1)
        if mode == "avg":
            fill(k, totals, lambda c: so_far[c] / count)
        else:
            with k.when(~(k.get(touching) >= count)):  # a sample outside the image is a zero
                fill(k, totals, lambda c: e.maximum(so_far[c], 0))

    def image_of(region: Expr) -> tuple[Expr, Expr]:
        return checked_index(batch_indices[region], x.shape[0], check, wraps=False)

    return _per_bin(x, rois, bins, image_of, pool)


@operator("MaxRoiPool", kind=Kind.OPAQUE, traits=Trait.QUADRATIC)
def max_roi_pool(
    x: Tensor,
    rois: Tensor,
    *,
    pooled_shape: Sequence[int],
    spatial_scale: float = 1.0,
    check: Check,
) -> Routine:
    _require_regions(x, rois, 5)

    def pixels(k: Kernel, region: Expr, axis: int, number: Expr) -> tuple[Expr, Expr]:
        scaled = (read(k, rois[region, 1 + n]) * spatial_scale for n in _CORNERS[axis])
        start, end = (e.unary("trunc", e.select(v < 0, v - 0.5, v + 0.5)) for v in scaled)
        size = e.maximum(end - start + 1, 1) / pooled_shape[axis]
        first, stop = (
            clamped_index(start + e.unary(way, e.cast(n, size.dtype) * size), 0, x.shape[2 + axis])
            for way, n in (("floor", number), ("ceil", number + 1))
        )
        return first, stop

    def pool(k: Kernel, region: Expr, image: Expr, at: Position, totals: View) -> None:
        (top, bottom), (left, right) = (pixels(k, region, *pair) for pair in enumerate(at))
        so_far, lowest = from_view(totals), access.identity("max", totals.buffer.dtype)
        fill(k, totals, lambda _: e.select((top < bottom) & (left < right), lowest, 0))
        with k.loop(bottom, top) as i, k.loop(right, left) as j:
            fill(k, totals, lambda c: e.maximum(so_far[c], x[image, c, i, j]))

    def image_of(region: Expr) -> tuple[Expr, Expr]:
        given = e.unary("trunc", rois[region, 0])
        reason = f"a batch index is outside the range 0 to {x.shape[0] - 1}"
        is_valid = check((given >= 0) & (given < x.shape[0]), reason)
        return is_valid, e.cast(e.cast(given, DType.INT64), DType.INDEX)

    return _per_bin(x, rois, pooled_shape, image_of, pool)
