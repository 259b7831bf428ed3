"""Winograd convolution: transform the input's tiles, a GEMM for each point, and transform back.

Each GEMM has M = tiles, N = filters and K = input channels, of each plane under a 3-D window. A
task keeps the transformed tiles in its thread's scratch memory, so that they stay in cache:

    parallel for block of tiles, block of filters:
        for tile in block:      input transform, unless the thread's last task did it
        for point in a tile:    results[point] = inputs[point] · weights[point]
        for tile in block:      output transform, then the epilogue
        for tile that the guard found unsafe:   direct convolution
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import ClassVar

import numpy as np

from packager.ir.dtype import DType
from packager.ir.graph import Node
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr
from packager.kernel.memory import View
from packager.kernel.sums import block_rounding
from packager.topi.common.convolution import CHANNELS, conv_flops
from packager.topi.common.cook_toom import is_accurate, weighted_planes
from packager.topi.common.winograd_weights import added_bytes, pack_with_scales
from packager.topi.cpu import cost
from packager.topi.cpu.epilogue import Epilogue
from packager.topi.cpu.gemm import (
    FLOAT_BYTES,
    Accumulators,
    padded_stride,
    register_tile_shapes,
)
from packager.topi.cpu.image import Image, conv_epilogue, image_axes, is_packable_conv
from packager.topi.cpu.panels import PackedPanels, PanelPrefetcher, PanelReader, pack_panels
from packager.topi.cpu.tiles import each_group, tile_sizes
from packager.topi.cpu.winograd_guard import Guard
from packager.topi.cpu.winograd_tiles import WinogradTiles
from packager.topi.template import Needs, Template

_MAX_TILES = 128  # in a block
_TILE_CYCLES = 25


@dataclass(frozen=True)
class WinogradSchedule:
    rows: int  # of the register tile; each is one Winograd tile
    vectors: int
    tiles: int  # in a block: a multiple of `rows`
    groups: int  # of `vectors` vectors, in a block of output channels


class Winograd(Template[WinogradSchedule]):
    outputs: ClassVar[int]  # of a tile, along each axis on which the kernel is longer than 1

    @classmethod
    def needs(cls, node: Node) -> Needs | None:
        if not is_packable_conv(node) or node.attrs.get("group", 1) != 1:
            return None
        weights = node.operands[1]
        if weights.dtype is not DType.FLOAT32:  # transformed, they would lose what they save
            return None
        axes = image_axes(weights.shape[2:])[-2:]
        taps = [weights.shape[2 + axis] for axis in axes]
        strides, dilations = (
            {given[axis] if (given := node.attrs.get(name)) else 1 for axis in axes}
            for name in ("strides", "dilations")
        )
        # With a stride, larger tiles enlarge the weights by more than they save.
        if strides != {1} and (cls.outputs, strides, set(taps)) != (2, {2}, {3}):
            return None
        if dilations != {1} or not is_accurate(cls.outputs, taps):
            return None
        return Needs(CHANNELS, {0: CHANNELS}, 1)

    @cached_property
    def image(self) -> Image:
        return Image.of(self, self.view(1).shape[2:])

    @cached_property
    def _tiles(self) -> WinogradTiles:
        return WinogradTiles(self.image, self.outputs)

    @property
    def _filters(self) -> int:
        return self.view(1).shape[0]

    @property
    def flops(self) -> int:
        return conv_flops(self)

    @property
    def added_bytes(self) -> int:
        return added_bytes(self.view(1), self.image.deep.taps * self._tiles.points)

    def pack(self, weights: np.ndarray) -> np.ndarray:
        if weights.ndim == 5:
            deep, down, along = (axis.taps for axis in self.image.window)
            planes = weights.reshape(*weights.shape[:2], deep, down, along).swapaxes(1, 2)
            weights = planes.reshape(self._filters, -1, down, along)
        return pack_with_scales(
            weights, [t for _, t in self._tiles.axes], self._transformed, axis=1
        )

    def _transformed(self, weights: np.ndarray) -> np.ndarray:
        (down, vertical), (along, horizontal) = self._tiles.axes
        taps = weights.reshape(*weights.shape[:2], down.taps, along.taps).transpose(2, 3, 0, 1)
        taps = taps.astype(np.float64, order="C")
        mixed = (weighted_planes(row, taps) for row in vertical.weight)
        points = (weighted_planes(row, planes) for planes in mixed for row in horizontal.weight)
        return np.stack([pack_panels(point.astype(np.float32), self.target) for point in points])

    def space(self) -> Iterator[WinogradSchedule]:
        total = math.prod(self._tiles.grid)
        for vectors, most in register_tile_shapes(self.target, self._filters):
            all_groups = math.ceil(self._filters / (vectors * self.target.lanes))
            sizes = tile_sizes(total, most)
            for rows in sizes[len(sizes) // 2 :]:
                for count in tile_sizes(math.ceil(total / rows), _MAX_TILES // rows):
                    for groups in tile_sizes(all_groups, min(all_groups, 16)):
                        yield WinogradSchedule(rows, vectors, rows * count, groups)

    def cycles(self, schedule: WinogradSchedule) -> float:
        target, points, depth = self.target, self._tiles.points, self._tiles.depth
        rows, total = schedule.rows, math.prod(self._tiles.grid)
        width = schedule.groups * schedule.vectors * target.lanes
        blocks, parts = math.ceil(total / schedule.tiles), math.ceil(self._filters / width)
        vectors = math.ceil(self._filters / target.lanes)
        group_weights = schedule.vectors * target.lanes * depth * FLOAT_BYTES
        in_l1 = schedule.tiles > 2 * rows and group_weights < 0.6 * target.l1_bytes

        def tile_cycles(count: int) -> float:
            step = cost.step_cycles(target, rows, count, in_l1)
            return depth * step + rows * count + _TILE_CYCLES

        tiles = points * math.ceil(total / rows)
        row_of_tiles = cost.across_columns(target, self._filters, schedule.vectors, tile_cycles)
        gemms = tiles * row_of_tiles
        weights = points * vectors * target.lanes * depth * FLOAT_BYTES
        inputs, results = (points * schedule.tiles * n * FLOAT_BYTES for n in (depth, width))
        misses = partial(cost.l2_misses, target, steepness=1.5)

        # The first block meets the weights cold. They count half again, for the room they take.
        first = cost.overlapped(gemms / blocks, 1.5 * weights / target.stream_bytes_per_cycle)
        reloading = weights * misses(weights + inputs + results) / target.stream_bytes_per_cycle
        later = cost.overlapped(gemms / blocks, reloading + weights / target.l2_bytes_per_cycle)
        # The image and the weights stream through the same cache, and push scratch memory out.
        crowding = misses(inputs + results + target.l2_bytes / 2)
        spilled = blocks * (inputs + parts * results) * crowding
        spilled += blocks * (parts - 1) * inputs * misses(inputs + results)
        per_point = 1 + sum(t.size for _, t in self._tiles.axes if t.size > 1) / 6
        input_transform = total * points * math.ceil(depth / target.lanes) * per_point
        input_transform *= (
            1 if blocks % 2 == 0 or blocks > 8 else 1 + 0.5 / blocks
        )  # two threads repeat it
        output_transform = total * points * vectors * per_point
        image = self.image.outputs * (depth + self._filters) * FLOAT_BYTES
        traffic = (0.3 * image + spilled) / target.stream_bytes_per_cycle
        work = first + (blocks - 1) * later + input_transform + output_transform + traffic
        return cost.in_tasks(work, blocks * parts, self.threads)

    def rounding(self, schedule: WinogradSchedule) -> Hashable:
        return block_rounding((schedule.rows, schedule.vectors), self._tiles.depth)

    def write(self, k: Kernel, schedule: WinogradSchedule) -> None:
        total = math.prod(self._tiles.grid)
        width = schedule.groups * schedule.vectors * k.lanes
        parts = math.ceil(self._filters / width)
        block, part = k.parallel(math.ceil(total / schedule.tiles), parts)
        first = block * schedule.tiles
        count = e.minimum(total - first, schedule.tiles)
        # The last plane's last vector is stored whole.
        spare = -self.image.channels % k.lanes
        inputs = self._scratch(k, schedule.tiles, self._tiles.depth + spare)
        results = self._scratch(k, schedule.tiles, width)
        verdicts = k.scratch((schedule.tiles,), DType.BOOL).buffer
        phase_taps = self.attrs.get("phase_taps", ())
        guard = Guard(self._tiles, self._panels(k), self._filters, phase_taps)

        # The thread's last task may have transformed this same block.
        with k.when(~e.equal(k.previous_task // parts, block)):
            with k.loop(count) as tile:
                is_safe = guard.is_safe(k, first + tile)
                k.store(verdicts, tile, is_safe)
                with k.when(is_safe):
                    self._tiles.transform_input(k, first + tile, inputs, tile)
                with k.when(~is_safe):
                    guard.copy_input(k, first + tile, inputs, tile)
            self._clear_spare_rows(k, inputs, count, -total % schedule.rows)
        epilogue = conv_epilogue(k, self)
        for channel, counts in each_group(k, self._filters, width, part):
            for point, tile, start, length in self._multiply(
                k, schedule, inputs, results, count, channel, sum(counts)
            ):
                if self.image.outgrows(k.target, self._filters):
                    tiles = [first + tile + row for row in range(schedule.rows)]
                    self._tiles.prefetch_outputs(k, epilogue, point, tiles, channel + start, length)
            for tile, start, lanes in _in_memory_order(k, epilogue, count, sum(counts)):
                with k.when(k.load(verdicts, tile)):
                    rows = self._tiles.transform_output(k, first + tile, results, tile, start)
                    for (n, y, x), raws in rows:
                        self._tiles.store_row(k, epilogue, (n, channel + start, y, x), raws, lanes)
        with k.loop(count) as tile, k.when(~k.load(verdicts, tile)):
            vectors = width // k.lanes
            stop = e.minimum((part + 1) * vectors, math.ceil(self._filters / k.lanes))
            with k.loop(stop, part * vectors) as vector:
                guard.write_directly(k, epilogue, first + tile, inputs, tile, vector)

    def _panels(self, k: Kernel) -> PackedPanels:
        return PackedPanels(k, self.view(1).buffer, self._filters, self._tiles.depth)

    def _scratch(self, k: Kernel, tiles: int, channels: int) -> View:
        """[point, tile, channel], with strides that avoid conflict misses."""
        row = padded_stride(k.target, channels)
        plane = (tiles | 1) * row
        buffer = k.scratch((self._tiles.points, plane)).buffer
        return View(buffer, (self._tiles.points, tiles, channels), (plane, row, 1))

    def _clear_spare_rows(self, k: Kernel, inputs: View, count: Expr, spare: int) -> None:
        """The last register tile multiplies them too, and stale subnormals would be slow."""
        if spare:
            stop = e.minimum(count + spare, inputs.shape[1])
            with k.loop(self._tiles.points) as point, k.loop(stop, count) as tile:
                for channel, _ in each_group(k, self._tiles.depth, k.lanes):
                    k.store(inputs.buffer, inputs.offset((point, tile, channel)), k.vector(0))

    def _multiply(
        self,
        k: Kernel,
        schedule: WinogradSchedule,
        inputs: View,
        results: View,
        count: Expr,
        channel: Expr,
        channels: int,
    ) -> Iterator[tuple[Expr, Expr, Expr, int]]:
        """Before each register tile, yields its point, first tile, first channel and width."""
        depth, rows = self._tiles.depth, schedule.rows
        panels = self._panels(k)
        width = schedule.vectors * k.lanes
        steps = depth * (schedule.tiles // rows) * math.ceil(channels / width)

        def write_tile(
            point: Expr, tile: Expr, start: Expr, vectors: int, prefetcher: PanelPrefetcher
        ) -> None:
            acc = Accumulators(k, rows, vectors, depth)
            acc.accumulate(
                depth,
                lambda row, at: (inputs.buffer, inputs.offset((point, tile + row, at))),
                PanelReader(panels, point, channel + start),
                prefetcher,
            )
            for row, n in itertools.product(range(rows), range(vectors)):
                at = results.offset((point, tile + row, start + n * k.lanes))
                k.store(results.buffer, at, acc.get(row, n))

        with k.loop(self._tiles.points) as point:
            wraps, following = (point + 1) // self._tiles.points, (point + 1) % self._tiles.points
            next_channel = (channel + wraps * channels) % self._filters
            first = panels.offset(following, next_channel)
            prefetcher = PanelPrefetcher(panels, first, channels * depth, steps)
            for start, counts in each_group(k, channels, width):
                with k.loop((count + rows - 1) // rows) as tile:
                    yield point, tile * rows, start, sum(counts)
                    write_tile(point, tile * rows, start, len(counts), prefetcher)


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


class WinogradF2(Winograd):
    algorithm = "winograd_f2"
    outputs = 2


class WinogradF3(Winograd):
    algorithm = "winograd_f3"
    outputs = 3


class WinogradF4(Winograd):
    algorithm = "winograd_f4"
    outputs = 4
