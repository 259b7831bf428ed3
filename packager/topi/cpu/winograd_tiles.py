"""The tiles of a Winograd convolution on a CPU: their grid, their transforms and their stores."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr
from packager.kernel.memory import View
from packager.topi.common.cook_toom import (
    Transform,
    strided_transform,
    transform_input,
    transform_output,
)
from packager.topi.common.winograd_guard import Axes
from packager.topi.cpu.epilogue import Epilogue
from packager.topi.cpu.gemm import FLOAT_BYTES
from packager.topi.cpu.image import Image
from packager.topi.cpu.tiles import each_group
from packager.topi.window import WindowAxis


@dataclass(frozen=True)
class WinogradTiles:
    image: Image
    outputs: int  # of a tile, along each axis on which the kernel is longer than 1

    @cached_property
    def axes(self) -> Axes:
        window = (self.image.down, self.image.along)
        return tuple(
            (s, strided_transform(self.outputs if s.taps > 1 else 1, s.taps, s.stride))
            for s in window
        )

    @cached_property
    def grid(self) -> tuple[int, ...]:
        """How many tiles there are: in the batch, down and along."""
        return (self.image.batch, *(math.ceil(s.steps / t.outputs) for s, t in self.axes))

    @cached_property
    def points(self) -> int:
        """Of a transformed tile. Each has a GEMM of its own."""
        return math.prod(t.size for _, t in self.axes)

    @property
    def depth(self) -> int:
        """Each GEMM's K: the channels of the window's first plane, then those of the next."""
        return self.image.deep.taps * self.image.channels

    def each_vector(
        self, k: Kernel, n: Expr, on_padding: Callable[[Expr], None] | None = None
    ) -> Iterator[tuple[Expr, Expr, int]]:
        """Loop over K, skipping planes of padding. Yields offsets in K and in x, and the lanes."""
        image = self.image
        with k.loop(image.deep.taps) as plane:
            first, is_inside = plane * image.channels, image.has_plane(n, plane)
            is_padded = bool(image.deep.before or image.deep.after)
            with k.when(is_inside) if is_padded else nullcontext():
                for channel, (lanes,) in each_group(k, image.channels, k.lanes):
                    yield first + channel, channel + image.plane_offset(plane), lanes
            if on_padding and is_padded:
                with k.when(~is_inside):
                    for channel, _ in each_group(k, image.channels, k.lanes):
                        on_padding(first + channel)

    def corner(self, number: Expr) -> tuple[Expr, list[Expr]]:
        """A tile's image in the batch, and its first output."""
        n, *place = e.unravel(number, self.grid)
        return n, [i * t.outputs for i, (_, t) in zip(place, self.axes, strict=True)]

    def transform_input(self, k: Kernel, number: Expr, inputs: View, tile: Expr) -> None:
        """Bᵀ·d·B of the image's tile `number`, into row `tile` of `inputs`."""
        source = self.image.source
        n, *place = e.unravel(number, self.grid)
        rows, columns = (
            _input_positions(s, t, i) for (s, t), i in zip(self.axes, place, strict=True)
        )
        (_, vertical), (_, horizontal) = self.axes

        def clear(depth: Expr) -> None:
            with k.loop(self.points) as point:
                k.store(inputs.buffer, inputs.offset((point, tile, depth)), k.vector(0))

        for depth, channel, lanes in self.each_vector(k, n, clear):
            mixed = []
            for x, mask_column in columns:
                offsets = [(source.offset((n, 0, y, x)) + channel, mask) for y, mask in rows]
                values = [mask(k.load(source.buffer, at, k.lanes, lanes)) for at, mask in offsets]
                mixed.append(list(map(mask_column, transform_input(vertical.input, values))))
            points = (transform_input(horizontal.input, row) for row in zip(*mixed, strict=True))
            for point, value in enumerate(itertools.chain.from_iterable(points)):
                k.store(inputs.buffer, inputs.offset((point, tile, depth)), value)

    def transform_output(
        self, k: Kernel, number: Expr, results: View, tile: Expr, channel: Expr
    ) -> Iterator[tuple[tuple[Expr, Expr, Expr], list[Expr]]]:
        """Aᵀ·m·A. Yields the start and the values of each row that is inside the image."""
        n, (top, x) = self.corner(number)
        (down, vertical), (_, horizontal) = self.axes
        mixed = []
        for column in range(horizontal.size):
            points = range(column, self.points, horizontal.size)
            values = [
                k.load(results.buffer, results.offset((p, tile, channel)), k.lanes) for p in points
            ]
            mixed.append(transform_output(vertical.output, values))
        for row, values_in_row in enumerate(zip(*mixed, strict=True)):
            with k.when(top + row < down.steps):
                yield (n, top + row, x), transform_output(horizontal.output, values_in_row)

    def store_row(
        self, k: Kernel, epilogue: Epilogue, first: Sequence[Expr], raws: list[Expr], lanes: int
    ) -> None:
        """One row of a tile, as far as the image goes."""
        (n, channel, y, x), width = first, self.image.along.steps
        if epilogue.is_planar:
            rest = width % len(raws)
            for length in sorted(
                {len(raws), *range(sizes.lower(rest), sizes.upper(rest) + 1)} - {0}
            ):
                with k.when(e.equal(e.minimum(width - x, len(raws)), length)):
                    epilogue.store_row(self.image.position(n, channel, y, x), raws[:length], lanes)
            return
        for column, raw in enumerate(raws):
            with k.when(x + column < width):
                epilogue.store(self.image.position(n, channel, y, x + column), raw, lanes)

    def prefetch_outputs(
        self,
        k: Kernel,
        epilogue: Epilogue,
        point: Expr,
        tiles: Sequence[Expr],
        channel: Expr,
        channels: int,
    ) -> None:
        """A share of the tiles' outputs at each of the last points' GEMMs, while memory is idle."""
        height, width = (matrices.outputs for _, matrices in self.axes)
        left = self.points - 1 - point
        line = k.target.cache_line // FLOAT_BYTES
        with k.when(left < height * width):
            for tile in tiles[:: line // width if epilogue.is_planar else 1]:
                n, tile_row, tile_column = e.unravel(tile, self.grid)
                y, x, phase = tile_row * height + left // width, tile_column * width, left % width
                for start in range(0, channels, width if epilogue.is_planar else line):
                    at = (start + phase, y, x) if epilogue.is_planar else (start, y, x + phase)
                    epilogue.prefetch(self.image.position(n, channel + at[0], *at[1:]))


def _meets_padding(axis: WindowAxis, matrices: Transform, tap: int) -> bool:
    """Whether that cell of some tile does."""
    first, stop = (axis.source(step, tap) for step in (0, axis.steps))
    if sizes.is_ranged((first, stop)):
        return bool(axis.after) or not sizes.is_sure(first >= 0)
    places = range(first, stop, axis.stride * matrices.outputs)
    beyond = places[bisect.bisect_left(places, axis.extent) :]
    return first < 0 or any(p < axis.extent + axis.after for p in beyond[:1])


def _input_positions(
    axis: WindowAxis, matrices: Transform, tile: Expr
) -> list[tuple[Expr, Callable[[Expr], Expr]]]:
    """Each input position under a tile, clamped to the image, and a mask that zeroes padding.

    A position beyond the padding only feeds outputs that are dropped, so any value serves.
    """
    reach = []
    for tap in range(matrices.size):
        at = axis.source(tile * matrices.outputs, tap)
        meets_padding = _meets_padding(axis, matrices, tap)
        keep = 0 - e.cast(e.within(at, axis.extent), DType.INT32)

        def mask(value: Expr, keep: Expr = keep) -> Expr:
            return e.bitcast(e.bitcast(value, DType.INT32) & keep, DType.FLOAT32)

        reach.append((e.clamp(at, 0, axis.extent - 1), mask if meets_padding else lambda x: x))
    return reach
