"""The loops of depthwise convolution and pooling, which never mix channels.

parallel for block of tiles:
    for tile in block:              # `columns` neighbouring outputs of one row
        for vector of channels:
            `compute` the tile, then the epilogue
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr, Index
from packager.kernel.memory import MemorySpace
from packager.topi.cpu import cost
from packager.topi.cpu.epilogue import Epilogue, Result
from packager.topi.cpu.image import Image
from packager.topi.cpu.tiles import Blocks, TileRun, each_group, tile_runs, tile_sizes
from packager.topi.template import Template

_TILE_CYCLES = 12
_WIDEST_EASY_TILE, _CROWDED_LINE_CYCLES = 8, 0.12


@dataclass(frozen=True)
class SlidingSchedule:
    columns: int  # of the register tile, which has one vector of channels
    block: int  # tiles in a task


@dataclass(frozen=True)
class Strip:
    """The input under one register tile."""

    k: Kernel
    image: Image
    n: Expr
    row: Expr  # of the output
    start: Expr
    run: TileRun
    channel: Expr
    count: int

    @cached_property
    def readers(self) -> Mapping[int, list[tuple[int, int]]]:
        """For each input column that is not padding, the outputs and taps that read it."""
        along, found = self.image.along, dict[int, list[tuple[int, int]]]()
        for tap, outputs in enumerate(self.run.inside):
            for output in outputs:
                column = along.source(output, tap)
                found.setdefault(column, []).append((output, tap))
        return dict(sorted(found.items()))

    def tap_rows(self) -> Iterator[Expr]:
        """Loop over the rows of the window that are not padding."""
        return self.image.tap_rows(self.k, self.n, self.row)

    def prefetch(self, epilogue: Epilogue, channels: int, rows: int, columns: int = 0) -> None:
        """What the tile at that offset will touch, less what the tile above it has loaded."""
        image, (deep, down, along) = self.image, self.image.window
        channel, row, start = self.channel + channels, self.row + rows, self.start + columns
        new_rows = [
            plane * down.taps + tap
            for plane in range(max(0, deep.taps - deep.stride), deep.taps)
            for tap in range(max(0, down.taps - down.stride), down.taps)
        ]
        for tap_row in new_rows if image.source.buffer.space is MemorySpace.ARGUMENT else ():
            for column in range(self.run.size * along.stride):
                at = image.offset(self.n, channel, row, tap_row, start * along.stride + column)
                self.k.prefetch(image.source.buffer, at)
        for column in range(self.run.size):
            epilogue.prefetch(self.image.position(self.n, channel, row, start + column))

    def position(self, column: int) -> tuple[Index, ...]:
        """Of one of the tile's outputs."""
        return self.image.position(self.n, self.channel, self.row, self.start + column)

    def load(self, tap_row: Expr, column: int, padding: Expr | None = None) -> Expr:
        """In the input's own type. The padding is zero by default."""
        k, source, along = self.k, self.image.source, self.image.along
        x = self.start * along.stride + column
        offset = self.image.offset(self.n, self.channel, self.row, tap_row, x)
        if not self.run.meets_padding:
            return k.load(source.buffer, offset, k.lanes, self.count)
        pixel = k.local(
            e.splat(e.const(0, source.buffer.dtype) if padding is None else padding, k.lanes)
        )
        with k.when(e.within(x, along.extent)):
            k.set(pixel, k.load(source.buffer, offset, k.lanes, self.count))
        return k.get(pixel)


class SlidingTemplate(Template[SlidingSchedule]):
    @cached_property
    @abstractmethod
    def image(self) -> Image: ...

    @abstractmethod
    def registers(self, columns: int) -> int:
        """How many a tile of that width needs."""

    @abstractmethod
    def epilogue(self, k: Kernel) -> Epilogue: ...

    @abstractmethod
    def compute(self, k: Kernel, strip: Strip) -> list[Expr]:
        """One vector for each output of the tile."""

    @property
    def _lines(self) -> int:
        return self.image.batch * self.image.down.steps

    @property
    def line(self) -> int:
        """The input's elements in a cache line."""
        return self.target.cache_line // self.image.source.buffer.dtype.size

    def prefetch_weights(self, k: Kernel, first: Expr, channels: int) -> None:
        """Prefetch those of some channels, if the window has any."""

    def _tile_widths(self) -> list[int]:
        available = self.target.registers
        choices = tile_sizes(self.image.along.steps, available // 2)
        return [size for size in choices if size == 1 or self.registers(size) <= available]

    @cached_property
    def best_columns(self) -> int:
        return min(self._tile_widths(), key=self.arithmetic)

    def space(self) -> Iterator[SlidingSchedule]:
        for columns in self._tile_widths():
            for block in Blocks.choices(self._lines, math.ceil(self.image.along.steps / columns)):
                yield SlidingSchedule(columns, block)

    def arithmetic(self, most_columns: int) -> float:
        """The cycles, if it is compute-bound."""
        rows, along = self.image.window_rows, self.image.along
        tiles = math.ceil(along.steps / most_columns)
        columns = along.steps / tiles
        loads = (columns - 1) * min(along.stride, along.taps) + 2 * along.taps
        row = max(columns * along.taps / 2, loads / 2, 4 * along.taps) + loads / 4
        vectors = math.ceil(self.image.channels / self.target.lanes)
        return self._lines * tiles * vectors * (rows * row + columns + _TILE_CYCLES)

    def cycles(self, schedule: SlidingSchedule) -> float:
        tiles = math.ceil(self.image.along.steps / schedule.columns)
        tasks = Blocks(self._lines, tiles, schedule.block).count
        # A wider tile has more cache misses at once than can be outstanding.
        lines = math.prod(self.image.source.shape) / self.line
        crowding = _CROWDED_LINE_CYCLES * lines * max(0, schedule.columns - _WIDEST_EASY_TILE)
        work = self.arithmetic(schedule.columns) + crowding
        return cost.in_tasks(work, tasks, self.threads)

    def write(self, k: Kernel, schedule: SlidingSchedule) -> None:
        image, epilogue = self.image, self.epilogue(k)
        runs = tile_runs(image.along, schedule.columns)
        blocks = Blocks.of(self._lines, runs, schedule.block)
        (block,) = k.parallel(blocks.count)
        for line, start, run in blocks.each_tile(k, block, runs):
            n, row = e.unravel(line, (image.batch, image.down.steps))
            for channel, (count,) in each_group(k, image.channels, k.lanes):
                strip = Strip(k, image, n, row, start, run, channel, count)
                if image.outgrows(k.target, image.channels):
                    with k.when(e.equal(channel % self.line, 0)):
                        strip.prefetch(epilogue, 0, 0, run.size)
                self.write_strip(strip, epilogue)

    def write_strip(self, strip: Strip, epilogue: Epilogue) -> list[Expr]:
        """Returns the values stored."""
        results = [
            Result(strip.position(column), raw, strip.count)
            for column, raw in enumerate(self.compute(strip.k, strip))
        ]
        return epilogue.store_all(results)
