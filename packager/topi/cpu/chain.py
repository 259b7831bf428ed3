"""A convolution, a depthwise convolution or pooling, and a pointwise convolution, as one kernel.

That is MobileNet's expand, depthwise and project. The wide tensors between them stay in the
thread's cache. The first or the last may be missing, and in place of the last the kernel can give
the mean of each output row, which starts a squeeze-and-excite. There are two loop nests:

    band > 0                                        band == 0
    parallel for band of output rows:               parallel for group of channels:
        for row in band:                                expand the whole image
            for group of channels:                      for row in the image:
                expand new rows into a line buffer          depthwise
                depthwise
            project the row
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from packager.ir import sizes
from packager.ir.graph import Node, TensorType
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr, Index
from packager.kernel.memory import View
from packager.kernel.sums import block_rounding
from packager.target import Target
from packager.topi.common.convolution import CHANNELS
from packager.topi.cpu import cost
from packager.topi.cpu.depthwise import Depthwise
from packager.topi.cpu.direct import Direct
from packager.topi.cpu.gemm import padded_stride
from packager.topi.cpu.gemm_loops import Tile
from packager.topi.cpu.panels import PanelPrefetcher
from packager.topi.cpu.pooling import Pooling
from packager.topi.cpu.sliding import SlidingTemplate, Strip
from packager.topi.cpu.tiles import each_group, each_tile, halvings, tile_runs
from packager.topi.parts import Part, spans, unplaced
from packager.topi.template import Needs, Template
from packager.topi.wide_sums import headroom
from packager.topi.workload import Workload

_GROUP_VECTORS = 4  # in a group of channels, where no GEMM sets its width
_MAX_PLANE = 1 << 17  # pixels that scratch memory is set aside for, at the top of a range


@dataclass(frozen=True)
class ChainSchedule:
    rows: int  # of the first convolution's register tile
    vectors: int  # in that tile, and so in the group of channels that goes through at a time
    # Output rows in a task, which takes all channels one row at a time. With 0, a task takes
    # one group of channels through the whole image.
    band: int
    last_vectors: int  # of the last convolution's register tile; 0 if there is none


@dataclass(frozen=True)
class _LineBuffer(View):
    """A ring of an image's latest `depth` rows, with a plane for each `width` channels."""

    width: int
    depth: int
    group_stride: int

    def offset(self, position: Sequence[Index]) -> Expr:
        _, channel, row, column = map(e.index, position)
        slot = row if sizes.is_sure(self.depth >= self.shape[2]) else row % self.depth
        place = super().offset((0, channel % self.width, slot, column))
        return channel // self.width * self.group_stride + place


class _RowByRow(Direct):
    @cached_property
    def is_one_line(self) -> bool:
        return False


@dataclass(frozen=True)
class _Links:
    """The templates of the three operators, each over its own part of the workload."""

    first: Direct | None
    window: SlidingTemplate
    last: Direct | None


class Chain(Template[ChainSchedule]):
    algorithm = "chain"

    def __init__(self, workload: Workload, target: Target) -> None:
        super().__init__(workload, target)
        parts = spans(workload)[: 1 - len(workload.outputs) or None]
        at = int(self.attrs.get("group", 1) == 1)  # the window's place
        self._first, self._window = parts[0] if at else None, parts[at]
        self._last = parts[-1] if parts[at + 1 :] else None
        self._window_template = Depthwise if workload.stages[parts[at][0]].op == "Conv" else Pooling

    @classmethod
    def needs(cls, node: Node) -> Needs | None:
        """Of the chain's first operator."""
        return Depthwise.needs(node) or Direct.needs(node)

    def _type(self, stages: range) -> TensorType:
        return self.workload.stages[stages[-1]].outputs[0]

    def _linked(self, before: View | None, after: View | None, *, by_rows: bool) -> _Links:
        """`before` and `after` are the window's input and output, where those are in scratch."""
        whole, output = self.workload, self.workload.output_views[0]
        first = last = None
        if self._first and before:
            part = Part.of_stages(whole, self._first, None, before)
            first = (_RowByRow if by_rows else Direct)(part, self.target)
        if self._last:
            last = _RowByRow(Part.of_stages(whole, self._last, after, output), self.target)
        part = Part.of_stages(whole, self._window, before, after or output)
        return _Links(first, self._window_template(part, self.target), last)

    @cached_property
    def _unplaced_links(self) -> dict[bool, _Links]:
        """The links without memory, for sizes and estimates. The key is `by_rows`."""
        before = unplaced(self._type(self._first), CHANNELS) if self._first else None
        after = unplaced(self._type(self._window), CHANNELS) if self._last else None
        return {rows: self._linked(before, after, by_rows=rows) for rows in (False, True)}

    @property
    def _templates(self) -> list[Direct | SlidingTemplate]:
        links = self._unplaced_links[True]
        return [each for each in (links.first, links.window, links.last) if each]

    @property
    def flops(self) -> int:
        return sum(template.flops for template in self._templates)

    def pack_argument(self, number: int, weights: np.ndarray) -> np.ndarray:
        return next(t for t in self._templates if number in t.stage.inputs[1:2]).pack(weights)

    def space(self) -> Iterator[ChainSchedule]:
        links = self._unplaced_links[True]
        image = links.window.image
        lasts = list(dict(links.last.register_tiles())) if links.last else [0]
        bands = halvings(image.down.steps)
        plane = image.down.extent * image.along.extent * image.source.buffer.dtype.size
        by_groups = links.first and not links.last and self._largest_plane <= _MAX_PLANE
        for band in (0, *bands) if by_groups else bands:
            first = self._unplaced_links[band > 0].first
            for vectors, rows in first.register_tiles() if first else [(_GROUP_VECTORS, 1)]:
                if band or plane * vectors * self.target.lanes <= self.target.l2_bytes:
                    yield from (ChainSchedule(rows, vectors, band, last) for last in lasts)

    @property
    def _largest_plane(self) -> int:
        """In pixels, of the first convolution's output."""
        assert self._first is not None
        return sizes.upper(math.prod(self.ranged._type(self._first).shape[2:]))

    def _last_rows(self, vectors: int) -> int:
        last = self.typical._unplaced_links[True].last
        assert last is not None
        return dict(last.register_tiles())[vectors]

    def cycles(self, schedule: ChainSchedule) -> float:
        target, links = self.target, self._unplaced_links[schedule.band > 0]
        image, width = links.window.image, schedule.vectors * target.lanes
        down = image.down
        total = links.window.arithmetic(links.window.best_columns)
        groups = math.ceil(image.channels / width)
        tasks = image.batch * (math.ceil(down.steps / schedule.band) if schedule.band else groups)
        written, size = self.workload.outputs[0].type.nbytes, image.source.buffer.dtype.size
        read = self.workload.inputs[self.argument(0)].type.nbytes
        weights = sum(a.type.nbytes for a in self.workload.inputs if a.is_constant)

        if schedule.band:  # no time to prefetch the weights, and each thread reads them all
            ring = down.span * image.along.extent * image.channels * size
            reloaded = weights * (1.5 + down.steps * cost.l2_misses(target, weights + ring))
        else:
            held = down.extent * image.along.extent * width * size
            reloaded = 0.5 * read + groups * (read + held) * cost.l2_misses(target, read + held)
            reloaded += 0.5 * written * cost.l2_misses(target, 2 * written)
        if links.first:
            expand = links.first.arithmetic(schedule.rows, schedule.vectors)
            halo_rows = max(0, down.span - down.stride) if schedule.band else 0
            # Each thread but one recomputes its upper halo, and so does a stolen task.
            total += expand * (1 + halo_rows * min(tasks - 1, 2) / down.extent)
        if links.last:
            vectors = schedule.last_vectors
            total += links.last.arithmetic(self._last_rows(vectors), vectors)
        total += (0.3 * (read + written) + reloaded) / target.stream_bytes_per_cycle
        return cost.in_tasks(total, tasks, self.threads)

    def rounding(self, schedule: ChainSchedule) -> Hashable:
        return block_rounding(
            schedule,
            *(math.prod(t.view(1).shape[1:]) for t in self._templates if isinstance(t, Direct)),
            0,
        )

    def write(self, k: Kernel, schedule: ChainSchedule) -> None:
        image, width = self._unplaced_links[True].window.image, schedule.vectors * k.lanes
        groups = math.ceil(image.channels / width)
        before = after = None
        if self._first:
            shape, dtype = self._type(self._first).shape, self._type(self._first).dtype
            depth = image.down.span if schedule.band else shape[2]
            plane = depth * shape[3] * width
            buffer = k.scratch((groups if schedule.band else 1, plane), dtype).buffer
            strides = (0, 1, shape[3] * width, width)
            before = _LineBuffer(
                buffer, shape, strides, width, depth, plane if schedule.band else 0
            )
        if self._last:
            shape, dtype = self._type(self._window).shape, self._type(self._window).dtype
            pixel = padded_stride(k.target, image.channels, dtype)
            after = View(k.scratch((shape[3], pixel), dtype).buffer, shape, (0, 1, 0, pixel))
        links = self._linked(before, after, by_rows=schedule.band > 0)
        if schedule.band:
            self._write_band(k, links, schedule)
        else:
            self._write_group(k, links, schedule)

    def _write_group(self, k: Kernel, links: _Links, schedule: ChainSchedule) -> None:
        first, image, width = links.first, links.window.image, schedule.vectors * k.lanes
        assert first is not None
        gemm, panels, epilogue = first.gemm, first.panels(k), first.epilogue(k)
        n, group = k.parallel(image.batch, math.ceil(image.channels / width))
        pixels = image.down.extent * image.along.extent
        lines, start = (1, n * pixels) if first.is_one_line else (image.down.extent, e.index(0))
        runs = tile_runs(first.along_image, schedule.rows)
        steps = lines * sum(run.count for run in runs) * gemm.depth
        for channel, counts in each_group(k, image.channels, width, group):
            following = (channel + width + k.target.panel - 1) // k.target.panel * k.target.panel
            upcoming = panels.offset(0, following)
            prefetcher = PanelPrefetcher(panels, upcoming, width * gemm.depth, steps)
            links.window.prefetch_weights(k, channel, sum(counts))
            with k.loop(lines) as line:
                for at, run in each_tile(k, runs):
                    tile = Tile(e.index(0), n * lines + line, start + at, run, channel, counts)
                    first.write_tile(k, tile, epilogue, prefetcher)
            with k.loop(image.down.steps) as row:
                self._write_window_row(k, links.window, (n, channel, row), sum(counts), (width, 0))

    def _write_band(self, k: Kernel, links: _Links, schedule: ChainSchedule) -> None:
        first, image, last = links.first, links.window.image, links.last
        down, width = image.down, schedule.vectors * k.lanes
        n, band = k.parallel(image.batch, math.ceil(down.steps / schedule.band))
        top = band * schedule.band
        # The thread's last task may have left the rows above in the line buffer.
        continues = e.equal(k.previous_task + 1, k.task) & (band > 0)
        with k.loop(e.minimum(top + schedule.band, down.steps), top) as row:
            start = down.source(row, 0)
            kept = e.select(continues | (row > top), max(0, down.span - down.stride), 0)
            new = (e.minimum(start + down.span, down.extent), e.maximum(start + kept, 0))
            for channel, counts in each_group(k, image.channels, width):
                if first:
                    with k.loop(*new) as made:
                        line = n * down.extent + made
                        _multiply_line(k, first, line, schedule.rows, channel, counts)
                self._write_window_row(k, links.window, (n, channel, row), sum(counts), (0, 1))
            if last:
                rows = self._last_rows(schedule.last_vectors)
                width = schedule.last_vectors * k.lanes
                for channel, counts in each_group(k, last.gemm.columns, width):
                    _multiply_line(k, last, n * down.steps + row, rows, channel, counts)

    def _write_window_row(
        self,
        k: Kernel,
        window: SlidingTemplate,
        place: tuple[Expr, Expr, Expr],
        channels: int,
        onward: tuple[int, int],
    ) -> None:
        """One row of some channels. The next call is `onward` by (channels, rows), for prefetch."""
        (n, first, row), image, epilogue = place, window.image, window.epilogue(k)
        runs = tile_runs(image.along, self.typical._unplaced_links[True].window.best_columns)
        means, scale = self.workload.output_views[1:], headroom(image.along.steps)
        for offset, (count,) in each_group(k, channels, k.lanes):
            channel, total = first + offset, k.local(k.vector(0))
            for start, run in each_tile(k, runs):
                strip = Strip(k, image, n, row, start, run, channel, count)
                with k.when(e.equal(channel % window.line, 0)):
                    strip.prefetch(epilogue, *onward)
                values = window.write_strip(strip, epilogue)
                for value in values if means else ():
                    k.set(total, e.fma(value, scale, k.get(total)))
            for view in means:
                mean = k.get(total) / (image.along.steps * scale)
                k.store(view.buffer, view.offset((n, channel, row, 0)), mean, count)


def _multiply_line(
    k: Kernel, conv: Direct, line: Expr, rows: int, channel: Expr, counts: Sequence[int]
) -> None:
    epilogue = conv.epilogue(k)
    for start, run in each_tile(k, tile_runs(conv.gemm.along, rows)):
        conv.write_tile(k, Tile(e.index(0), line, start, run, channel, counts), epilogue)
