"""Winograd convolution: transform tiles of the input, multiply, and transform back.

A task takes one block of tiles and one block of output channels through all three steps in
its thread's scratch memory, so that the transformed tiles stay in cache. A tile that the guard
finds unsafe keeps its plain cells there, and is convolved directly after the others.
"""

from __future__ import annotations

import bisect
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import ClassVar

import numpy as np

from packager.ir.dtype import DType
from packager.ir.graph import Node
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr
from packager.kernel.lanes import fold_lanes
from packager.kernel.memory import Buffer, View
from packager.topi.common.convolution import CHANNELS, conv_flops
from packager.topi.common.cook_toom import (
    Transform,
    is_accurate,
    strided_transform,
    transform_input,
    transform_output,
    weighted_planes,
)
from packager.topi.common.winograd_guard import ChannelReader, Sums, TileScreen, convolve_directly
from packager.topi.common.winograd_weights import added_bytes, pack_with_scales
from packager.topi.cpu import cost
from packager.topi.cpu.epilogue import Epilogue
from packager.topi.cpu.gemm import (
    FLOAT_BYTES,
    Accumulators,
    PackedPanels,
    PanelPrefetcher,
    pack_panels,
    padded_stride,
    register_tile_shapes,
)
from packager.topi.cpu.image import Image, conv_epilogue, is_packable_conv
from packager.topi.cpu.tiles import each_group, tile_sizes
from packager.topi.template import Needs, Template
from packager.topi.window import WindowAxis, sources

_MOST_TILES = 128  # in a block
_TILE_CYCLES = 25


@dataclass(frozen=True)
class WinogradSchedule:
    rows: int  # of the register tile, each being one tile of the image
    vectors: int
    tiles: int  # in a block: a multiple of `rows`
    groups: int  # of `vectors` vectors, in a block of output channels


class Winograd(Template[WinogradSchedule]):
    outputs: ClassVar[int]  # of a tile, along each axis on which the kernel is longer than 1

    @classmethod
    def needs(cls, node: Node) -> Needs | None:
        dilations = node.attrs.get("dilations", ())
        if not is_packable_conv(node) or {node.attrs.get("group", 1), *dilations} != {1}:
            return None
        weights, strides = node.operands[1], set(node.attrs.get("strides") or (1,))
        # With a stride, larger tiles enlarge the weights by more than they save.
        if strides != {1} and (cls.outputs, strides, set(weights.shape[2:])) != (2, {2}, {3}):
            return None
        if not is_accurate(cls.outputs, weights.shape[2:]):
            return None
        return Needs(CHANNELS, {0: CHANNELS}, 1)

    @cached_property
    def image(self) -> Image:
        return Image.of(self, self.view(1).shape[2:])

    @cached_property
    def _axes(self) -> tuple[tuple[WindowAxis, Transform], ...]:
        slides = (self.image.down, self.image.along)
        return tuple(
            (s, strided_transform(self.outputs if s.taps > 1 else 1, s.taps, s.stride))
            for s in slides
        )

    @cached_property
    def _grid(self) -> tuple[int, ...]:
        """Tiles: in the batch, down and along."""
        return (self.image.batch, *(math.ceil(s.steps / t.outputs) for s, t in self._axes))

    @cached_property
    def _points(self) -> int:
        return math.prod(t.size for _, t in self._axes)

    @property
    def _filters(self) -> int:
        return self.view(1).shape[0]

    @property
    def flops(self) -> int:
        return conv_flops(self)

    @property
    def added_bytes(self) -> int:
        return added_bytes(self.view(1), self._points)

    def pack(self, weights: np.ndarray) -> np.ndarray:
        return pack_with_scales(weights, [t for _, t in self._axes], self._transformed, axis=1)

    def _transformed(self, weights: np.ndarray) -> np.ndarray:
        (down, vertical), (along, horizontal) = self._axes
        taps = weights.reshape(*weights.shape[:2], down.taps, along.taps).transpose(2, 3, 0, 1)
        taps = taps.astype(np.float64, order="C")
        mixed = (weighted_planes(row, taps) for row in vertical.weight)
        points = (weighted_planes(row, planes) for planes in mixed for row in horizontal.weight)
        return np.stack([pack_panels(point, self.target) for point in points])

    def space(self) -> Iterator[WinogradSchedule]:
        total = math.prod(self._grid)
        for vectors, most in register_tile_shapes(self.target, self._filters):
            all_groups = math.ceil(self._filters / (vectors * self.target.lanes))
            sizes = tile_sizes(total, most)
            for rows in sizes[len(sizes) // 2 :]:
                for count in tile_sizes(math.ceil(total / rows), _MOST_TILES // rows):
                    for groups in tile_sizes(all_groups, min(all_groups, 16)):
                        yield WinogradSchedule(rows, vectors, rows * count, groups)

    def cycles(self, schedule: WinogradSchedule) -> float:
        target, points, depth = self.target, self._points, self.image.channels
        rows, total = schedule.rows, math.prod(self._grid)
        width = schedule.groups * schedule.vectors * target.lanes
        blocks, parts = math.ceil(total / schedule.tiles), math.ceil(self._filters / width)
        vectors = math.ceil(self._filters / target.lanes)
        group_weights = schedule.vectors * target.lanes * depth * FLOAT_BYTES
        in_l1 = schedule.tiles > 2 * rows and group_weights < 0.6 * target.l1_bytes

        def tile_cycles(count: int) -> float:
            step = cost.step_cycles(target, rows, count, in_l1)
            return depth * step + rows * count + _TILE_CYCLES

        tiles = points * math.ceil(total / rows)
        side_by_side = cost.across_columns(target, self._filters, schedule.vectors, tile_cycles)
        products = tiles * side_by_side
        weights = points * vectors * target.lanes * depth * FLOAT_BYTES
        before, after = (points * schedule.tiles * n * FLOAT_BYTES for n in (depth, width))
        misses = partial(cost.l2_misses, target, steepness=1.5)

        # The first block meets the weights cold. They count half again, for the room they take.
        first = cost.overlapped(products / blocks, 1.5 * weights / target.stream_bytes_per_cycle)
        again = weights * misses(weights + before + after) / target.stream_bytes_per_cycle
        later = cost.overlapped(products / blocks, again + weights / target.l2_bytes_per_cycle)
        # The image and the weights stream through the same cache, and push scratch memory out.
        crowding = misses(before + after + target.l2_bytes / 2)
        spilled = blocks * (before + parts * after) * crowding
        spilled += blocks * (parts - 1) * before * misses(before + after)
        per_point = 1 + sum(t.size for _, t in self._axes if t.size > 1) / 6
        inward = total * points * math.ceil(depth / target.lanes) * per_point
        inward *= 1 if blocks % 2 == 0 or blocks > 8 else 1 + 0.5 / blocks  # two threads repeat it
        outward = total * points * vectors * per_point
        image = self.image.outputs * (depth + self._filters) * FLOAT_BYTES
        traffic = (0.3 * image + spilled) / target.stream_bytes_per_cycle
        work = first + (blocks - 1) * later + inward + outward + traffic
        return cost.in_tasks(work, blocks * parts)

    def write(self, k: Kernel, schedule: WinogradSchedule) -> None:
        total = math.prod(self._grid)
        width = schedule.groups * schedule.vectors * k.lanes
        parts = math.ceil(self._filters / width)
        block, part = k.parallel(math.ceil(total / schedule.tiles), parts)
        first = block * schedule.tiles
        count = e.minimum(total - first, schedule.tiles)
        before = self._scratch(k, schedule.tiles, self.image.channels)
        after = self._scratch(k, schedule.tiles, width)
        verdicts = k.scratch((schedule.tiles,), DType.BOOL).buffer

        # The thread's last task may have left this very block behind.
        with k.when(~e.equal(k.previous_task // parts, block)):
            with k.loop(count) as tile:
                is_safe = self._screen(k).is_safe(*self._corner(first + tile))
                k.store(verdicts, tile, is_safe)
                with k.when(is_safe):
                    self._transform_input(k, first + tile, before, tile)
                with k.when(~is_safe):
                    self._copy_input(k, first + tile, before, tile)
            self._clear_spare_rows(k, before, count, -total % schedule.rows)
        epilogue = conv_epilogue(k, self)
        for channel, counts in each_group(k, self._filters, width, part):
            for point, tile, start, length in self._multiply(
                k, schedule, before, after, count, channel, sum(counts)
            ):
                if self.image.outgrows(k.target, self._filters):
                    tiles = [first + tile + row for row in range(schedule.rows)]
                    self._prefetch_outputs(k, epilogue, point, tiles, channel + start, length)
            for tile, start, lanes in _in_memory_order(k, epilogue, count, sum(counts)):
                with k.when(k.load(verdicts, tile)):
                    rows = self._transform_output(k, first + tile, after, tile, start)
                    for (n, y, x), raws in rows:
                        self._store(k, epilogue, (n, channel + start, y, x), raws, lanes)
        with k.loop(count) as tile, k.when(~k.load(verdicts, tile)):
            vectors = width // k.lanes
            stop = e.minimum((part + 1) * vectors, math.ceil(self._filters / k.lanes))
            with k.loop(stop, part * vectors) as vector:
                self._write_directly(k, epilogue, first + tile, before, tile, vector)

    def _corner(self, number: Expr) -> tuple[Expr, list[Expr]]:
        """A tile's image in the batch, and its first output."""
        n, *place = e.unravel(number, self._grid)
        return n, [i * t.outputs for i, (_, t) in zip(place, self._axes, strict=True)]

    def _panels(self, k: Kernel) -> PackedPanels:
        return PackedPanels(k, self.view(1).buffer, self._filters, self.image.channels)

    def _screen(self, k: Kernel) -> TileScreen:
        def read(channel: Expr, lanes: int, buffer: Buffer, offset: Expr) -> Expr:
            return k.load(buffer, offset + channel, k.lanes, lanes)

        def each_vector() -> Iterator[ChannelReader]:
            for channel, (lanes,) in each_group(k, self.image.channels, k.lanes):
                yield partial(read, channel, lanes)

        panels, total = self._panels(k), partial(fold_lanes, "sum")
        scales = panels.buffer, self._points * panels.matrix_size
        return TileScreen(k, self._axes, self.image.source, *scales, k.lanes, each_vector, total)

    def _copy_input(self, k: Kernel, number: Expr, before: View, tile: Expr) -> None:
        """A tile has as many cells as points. What the product makes of them is not used."""
        source, (n, corner) = self.image.source, self._corner(number)
        with k.loop(self._points) as cell:
            place = e.unravel(cell, [t.size for _, t in self._axes])
            at = sources([slide for slide, _ in self._axes], corner, place)
            for channel, (lanes,) in each_group(k, self.image.channels, k.lanes):
                offset = before.offset((cell, tile, channel))
                k.store(before.buffer, offset, k.vector(0))
                with k.when(e.all_of(map(e.within, at, source.shape[2:]))):
                    pixel = k.load(source.buffer, source.offset((n, channel, *at)), k.lanes, lanes)
                    k.store(before.buffer, offset, pixel)

    def _write_directly(
        self, k: Kernel, epilogue: Epilogue, number: Expr, before: View, tile: Expr, vector: Expr
    ) -> None:
        """One vector of filters, for a tile that `_copy_input` has left in `before`."""
        sizes, outputs = zip(*((t.size, t.outputs) for _, t in self._axes), strict=True)
        panels, sums = self._panels(k), k.stack((math.prod(outputs), k.lanes))
        convolve_directly(
            k,
            self._axes,
            Sums(sums.buffer, lambda output: sums.offset((output, 0)), k.lanes),
            self.image.channels,
            lambda point, c: panels.vector(point, vector * k.lanes, c),
            lambda c, at: k.load(before.buffer, before.offset((e.ravel(at, sizes), tile, c))),
            self.attrs.get("phase_taps", ()),
        )
        n, corner = self._corner(number)
        with k.loop(sums.shape[0]) as output:
            y, x = map(operator.add, corner, e.unravel(output, outputs))
            raw = k.load(sums.buffer, sums.offset((output, 0)), k.lanes)
            with k.when(y < self.image.down.steps):
                for channel, (lanes,) in each_group(k, self._filters, k.lanes, vector):
                    self._store(k, epilogue, (n, channel, y, x), [raw], lanes)

    def _scratch(self, k: Kernel, tiles: int, channels: int) -> View:
        """[point, tile, channel], with odd numbers of cache lines between rows and points."""
        row = padded_stride(k.target, channels)
        plane = (tiles | 1) * row
        buffer = k.scratch((self._points, plane)).buffer
        return View(buffer, (self._points, tiles, channels), (plane, row, 1))

    def _clear_spare_rows(self, k: Kernel, before: View, count: Expr, spare: int) -> None:
        """The last register tile multiplies them too, and stale subnormals would be slow."""
        if spare:
            stop = e.minimum(count + spare, before.shape[1])
            with k.loop(self._points) as point, k.loop(stop, count) as tile:
                for channel, _ in each_group(k, self.image.channels, k.lanes):
                    k.store(before.buffer, before.offset((point, tile, channel)), k.vector(0))

    def _transform_input(self, k: Kernel, number: Expr, before: View, tile: Expr) -> None:
        source = self.image.source
        n, *place = e.unravel(number, self._grid)
        rows, columns = (_reach(s, t, i) for (s, t), i in zip(self._axes, place, strict=True))
        (_, vertical), (_, horizontal) = self._axes
        for channel, (lanes,) in each_group(k, self.image.channels, k.lanes):
            mixed = []
            for x, mask_column in columns:
                offsets = [(source.offset((n, channel, y, x)), mask) for y, mask in rows]
                values = [mask(k.load(source.buffer, at, k.lanes, lanes)) for at, mask in offsets]
                mixed.append(list(map(mask_column, transform_input(vertical.input, values))))
            points = (transform_input(horizontal.input, row) for row in zip(*mixed, strict=True))
            for point, value in enumerate(itertools.chain.from_iterable(points)):
                k.store(before.buffer, before.offset((point, tile, channel)), value)

    def _multiply(
        self,
        k: Kernel,
        schedule: WinogradSchedule,
        before: View,
        after: View,
        count: Expr,
        channel: Expr,
        channels: int,
    ) -> Iterator[tuple[Expr, Expr, Expr, int]]:
        """Before each register tile, yields its point, first tile, first channel and width."""
        depth, rows = self.image.channels, schedule.rows
        panels = self._panels(k)
        width = schedule.vectors * k.lanes
        steps = depth * (schedule.tiles // rows) * math.ceil(channels / width)

        def write_tile(
            point: Expr, tile: Expr, start: Expr, vectors: int, prefetcher: PanelPrefetcher
        ) -> None:
            sums = Accumulators(k, rows, vectors, depth)
            sums.accumulate(
                depth,
                lambda row, at: (before.buffer, before.offset((point, tile + row, at))),
                lambda n, at: panels.vector(point, channel + start + n * k.lanes, at),
                prefetcher,
            )
            for row, n in itertools.product(range(rows), range(vectors)):
                at = after.offset((point, tile + row, start + n * k.lanes))
                k.store(after.buffer, at, sums.get(row, n))

        with k.loop(self._points) as point:
            laps, following = (point + 1) // self._points, (point + 1) % self._points
            next_channel = (channel + laps * channels) % self._filters
            first = panels.offset(following, next_channel)
            prefetcher = PanelPrefetcher(k, panels.buffer, first, channels * depth, steps)
            for start, counts in each_group(k, channels, width):
                with k.loop((count + rows - 1) // rows) as tile:
                    yield point, tile * rows, start, sum(counts)
                    write_tile(point, tile * rows, start, len(counts), prefetcher)

    def _prefetch_outputs(
        self,
        k: Kernel,
        epilogue: Epilogue,
        point: Expr,
        tiles: Sequence[Expr],
        channel: Expr,
        channels: int,
    ) -> None:
        """A share of the tiles' outputs at each of the last points, while memory is idle."""
        height, width = (matrices.outputs for _, matrices in self._axes)
        left = self._points - 1 - point
        line = k.target.cache_line // FLOAT_BYTES
        with k.when(left < height * width):
            for tile in tiles[:: line // width if epilogue.is_planar else 1]:
                n, tile_row, tile_column = e.unravel(tile, self._grid)
                y, x, turn = tile_row * height + left // width, tile_column * width, left % width
                for start in range(0, channels, width if epilogue.is_planar else line):
                    at = (start + turn, y, x) if epilogue.is_planar else (start, y, x + turn)
                    epilogue.prefetch(self.image.position(n, channel + at[0], *at[1:]))

    def _transform_output(
        self, k: Kernel, number: Expr, after: View, tile: Expr, channel: Expr
    ) -> Iterator[tuple[tuple[Expr, Expr, Expr], list[Expr]]]:
        """Yields where each row of outputs starts and its values, if it lies within the image."""
        n, (top, x) = self._corner(number)
        (down, vertical), (_, horizontal) = self._axes
        mixed = []
        for column in range(horizontal.size):
            points = range(column, self._points, horizontal.size)
            values = [
                k.load(after.buffer, after.offset((p, tile, channel)), k.lanes) for p in points
            ]
            mixed.append(transform_output(vertical.output, values))
        for row, values_in_row in enumerate(zip(*mixed, strict=True)):
            with k.when(top + row < down.steps):
                yield (n, top + row, x), transform_output(horizontal.output, values_in_row)

    def _store(
        self, k: Kernel, epilogue: Epilogue, first: Sequence[Expr], raws: list[Expr], lanes: int
    ) -> None:
        """One row of a tile, as far as the image goes."""
        (n, channel, y, x), width = first, self.image.along.steps
        if epilogue.is_planar:
            for length in sorted({len(raws), width % len(raws)} - {0}):
                with k.when(e.equal(e.minimum(width - x, len(raws)), length)):
                    epilogue.store_row(self.image.position(n, channel, y, x), raws[:length], lanes)
            return
        for column, raw in enumerate(raws):
            with k.when(x + column < width):
                epilogue.store(self.image.position(n, channel, y, x + column), raw, lanes)


def _in_memory_order(
    k: Kernel, epilogue: Epilogue, tiles: Expr, channels: int
) -> Iterator[tuple[Expr, Expr, int]]:
    """Loop over tiles and vectors of channels, so that cache lines are finished one by one."""
    if epilogue.is_planar:
        for start, (lanes,) in each_group(k, channels, k.lanes):
            with k.loop(tiles) as tile:
                yield tile, start, lanes
    else:
        with k.loop(tiles) as tile:
            for start, (lanes,) in each_group(k, channels, k.lanes):
                yield tile, start, lanes


def _reach(
    slide: WindowAxis, matrices: Transform, tile: Expr
) -> list[tuple[Expr, Callable[[Expr], Expr]]]:
    """Each input position under a tile, held inside the image, with what zeroes it if padding.

    A position beyond the padding only feeds outputs that are dropped, so any value serves.
    """
    reach = []
    for tap in range(matrices.size):
        at = slide.source(tile * matrices.outputs, tap)
        first, stop = (slide.source(step, tap) for step in (0, slide.steps))
        places = range(first, stop, slide.stride * matrices.outputs)
        beyond = places[bisect.bisect_left(places, slide.extent) :]
        meets_padding = first < 0 or any(p < slide.extent + slide.after for p in beyond[:1])
        keep = 0 - e.cast(e.within(at, slide.extent), DType.INT32)

        def mask(value: Expr, keep: Expr = keep) -> Expr:
            return e.bitcast(e.bitcast(value, DType.INT32) & keep, DType.FLOAT32)

        reach.append((e.clamp(at, 0, slide.extent - 1), mask if meets_padding else lambda x: x))
    return reach


class WinogradF2(Winograd):
    algorithm = "winograd_f2"
    outputs = 2


class WinogradF3(Winograd):
    algorithm = "winograd_f3"
    outputs = 3


class WinogradF4(Winograd):
    algorithm = "winograd_f4"
    outputs = 4
