"""A pointwise convolution with an elementwise prologue, such as a gate or a BatchNorm.

The prologue is computed for one register tile at a time, so its result never leaves the cache.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property

from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr
from packager.kernel.memory import View
from packager.kernel.vectorize import Emitter
from packager.topi.common.convolution import CHANNELS
from packager.topi.cpu.direct import Pointwise
from packager.topi.cpu.gemm import Accumulators, padded_stride
from packager.topi.cpu.gemm_loops import ALL_COLUMNS, BY_BLOCK, GemmSchedule, Tile
from packager.topi.cpu.panels import PanelPrefetcher, PanelReader
from packager.topi.cpu.tiles import Blocks, each_group, tile_runs
from packager.topi.parts import Part, spans, unplaced
from packager.topi.tensor import Tensor


class Prepared(Pointwise):
    algorithm = "prepared_pointwise"

    def view(self, slot: int) -> View:
        if slot:
            return super().view(slot)
        return unplaced(self.workload.stages[spans(self.workload)[0][-1]].outputs[0], CHANNELS)

    @cached_property
    def _input(self) -> Tensor:
        return Part.of_stages(self.workload, spans(self.workload)[0], None, self.view(0)).result()

    def space(self) -> Iterator[GemmSchedule]:
        """A block's input is made once, so its column groups must be consecutive."""
        room = self.target.l2_bytes // self.gemm.row_bytes
        for schedule in super().space():
            held = schedule.rows * _held_tiles(schedule)
            if schedule.order in (BY_BLOCK, ALL_COLUMNS) and (held <= room or schedule.block == 1):
                yield schedule

    def write(self, k: Kernel, schedule: GemmSchedule) -> None:
        row = padded_stride(k.target, self.gemm.depth, self.gemm.dot.a)
        blocks = Blocks.of(1, tile_runs(self.gemm.along, schedule.rows), schedule.block)
        held = _held_tiles(schedule) + blocks.spare * (schedule.order == BY_BLOCK)
        self._tiles = k.scratch((held, schedule.rows, row), self.gemm.dot.a)
        self._schedule = schedule
        super().write(k, schedule)

    def _is_first_use(self, k: Kernel, tile: Tile) -> Expr:
        if self._schedule.order == ALL_COLUMNS:
            return e.equal(tile.column, 0)
        groups = math.ceil(self.gemm.columns / (self._schedule.vectors * k.lanes))
        return ~e.equal(k.previous_task // groups, k.task // groups)

    def multiply(
        self, k: Kernel, tile: Tile, acc: Accumulators, prefetcher: PanelPrefetcher | None
    ) -> None:
        tiles, depth, panels = self._tiles, self.gemm.depth, self.panels(k)
        slot = (tile.run.first + (tile.start - tile.run.start) // tile.run.size) % tiles.shape[0]
        with k.when(self._is_first_use(k, tile)):
            for channel, (count,) in each_group(k, depth, k.lanes):
                emitter = Emitter.at(k).across(lane := e.variable(count))
                for row in range(acc.rows):
                    n, y, x = self.pixel(tile.line, tile.start + row)
                    value = emitter.vector(self._input.stored((n, channel + lane, y, x)))
                    k.store(tiles.buffer, tiles.offset((slot, row, channel)), value)
        acc.accumulate(
            depth,
            lambda row, at: (tiles.buffer, tiles.offset((slot, row, at))),
            PanelReader(panels, 0, tile.column),
            prefetcher,
        )


def _held_tiles(schedule: GemmSchedule) -> int:
    return schedule.block if schedule.order == BY_BLOCK else 1
