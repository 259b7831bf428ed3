"""Large products with constant weights, cut into blocks that fit the caches.

A block of A stays in L2, and each group's weights stay in L1 while the block's tiles pass. A task
may copy its block first, so that the micro-kernel reads it as one stream whatever its strides.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr, Index
from packager.kernel.memory import Buffer
from packager.kernel.sums import longest_run
from packager.target import Target
from packager.topi.cpu import cost
from packager.topi.cpu.epilogue import Epilogue
from packager.topi.cpu.gemm import FLOAT, Accumulators, Panels, tile_shapes
from packager.topi.cpu.tile_output import Placing, prefetch_tile, store_tile
from packager.topi.cpu.tiles import each_group, each_tile_from, tile_runs, tile_sizes
from packager.topi.window import WindowAxis

RUN = 8  # floats of one row that lie together in the copy; the depth is a multiple of it
_RELATIVE_STEP = 0.93  # of a step's time in `dense`, whose loop is unrolled less
_TILE_CYCLES = 30


@dataclass(frozen=True)
class BlockedSchedule:
    rows: int  # of the register tile
    vectors: int
    block: int  # tiles in a task
    groups: int  # of channels in a task
    depth: int  # of one pass over a task's outputs
    copies: int  # 1 to copy each block of A, 0 to read it where it lies


@dataclass(frozen=True)
class Operands:
    a: Callable[[Index, Index], tuple[Buffer, Expr]]  # by row and depth, along which it lies
    b: Panels
    epilogue: Epilogue
    position: Placing  # in the output, by row and channel


_Tile: TypeAlias = tuple[Expr, Expr, int]  # its number in the block, its first row, its rows


def _even_cuts(total: int, counts: Sequence[int]) -> list[int]:
    return sorted({math.ceil(total / count) for count in counts})


@dataclass(frozen=True)
class BlockedProduct:
    target: Target
    rows: int
    depth: int
    channels: int
    row_stride: int | None  # in A, if even

    def space(self) -> Iterator[BlockedSchedule]:
        for cut in self._cuts():
            for copies in (1,) if self.row_stride is None else (0, 1):
                yield BlockedSchedule(*cut, copies)

    def _cuts(self) -> Iterator[tuple[int, int, int, int, int]]:
        target = self.target
        for vectors, most in tile_shapes(target, self.channels):
            width = vectors * target.lanes
            if width % target.panel and target.panel % width:
                continue  # groups would share cache lines
            groups = math.ceil(self.channels / width)
            for rows in tile_sizes(self.rows, min(most, 14))[-2:]:
                tiles = math.ceil(self.rows / rows)
                for depth in self._depths(width):
                    fitting = max(1, int(0.6 * target.l2_bytes / (rows * depth * FLOAT)))
                    fewest = math.ceil(tiles / fitting)
                    counts = {fewest, *(fewest + -fewest % n for n in (2, 4, 8)), 2 * fewest}
                    for block in _even_cuts(tiles, sorted(counts)):
                        for each in _even_cuts(groups, (1, 2, 4, 8, 16, 32)):
                            sums = block * rows * each * width * FLOAT
                            if depth == self.depth or each == 1 or sums <= target.l2_bytes:
                                yield rows, vectors, block, each, depth

    def _depths(self, width: int) -> list[int]:
        """Those at which a group's weights take up to half of L1, all of it, or twice it."""
        runs, filling = self.depth // RUN, self.target.l1_bytes / (RUN * width * FLOAT)
        passes = [math.ceil(runs / (share * filling)) for share in (0.5, 0.8, 2)]
        # A pass is one float32 sum, and so are the passes together.
        most = longest_run(self.depth)
        fewest = math.ceil(self.depth / most)
        return [cut * RUN for cut in _even_cuts(runs, [min(max(n, fewest), most) for n in passes])]

    def cycles(self, s: BlockedSchedule) -> float:
        target, width = self.target, s.vectors * self.target.lanes
        tiles, passes = math.ceil(self.rows / s.rows), math.ceil(self.depth / s.depth)
        whole, rest = divmod(math.ceil(self.channels / target.lanes), s.vectors)
        blocks, chunks = math.ceil(tiles / s.block), math.ceil((whole + bool(rest)) / s.groups)
        rows = self.rows / tiles
        in_l1 = s.depth * width * FLOAT <= 0.8 * target.l1_bytes

        def tile_cycles(vectors: int) -> float:
            # Weights that come from L2 do so in step with the loop, which hides most of the wait.
            near, far = (cost.step_cycles(target, rows, vectors, held) for held in (True, in_l1))
            steps = self.depth * (0.7 * near + 0.3 * far) * _RELATIVE_STEP
            return steps + passes * (1.5 * rows * vectors + _TILE_CYCLES)

        arithmetic = tiles * cost.across_channels(target, self.channels, s.vectors, tile_cycles)
        # Each group's first tile waits for its weights to come from L2.
        arithmetic += blocks * self.depth * self.channels * FLOAT / target.l2_bytes_per_cycle / 2
        held = s.block * s.rows * (s.depth + (passes > 1) * s.groups * width) * FLOAT
        arithmetic *= 1 + 0.05 * max(0.0, held / target.l2_bytes - 0.5)
        a_bytes, b_bytes = (self.depth * n * FLOAT for n in (self.rows, self.channels))
        moved = a_bytes + b_bytes * (1 + blocks) / 2 + self.rows * self.channels * FLOAT
        if a_bytes / blocks > 0.7 * target.l2_bytes:
            moved += (chunks - 1) * a_bytes / 2
        # A thread keeps its copy from one task to the next if that holds the whole depth.
        copies = s.copies * (chunks if passes > 1 else min(chunks, max(1.0, 2 / blocks)))
        copying = copies * a_bytes * 6 / target.l2_bytes_per_cycle
        arithmetic *= 1 if s.copies else self._many_streams(s)
        memory = moved / target.stream_bytes_per_cycle
        total = cost.overlapped(arithmetic, memory, exposed=0.2) + copying
        tasks = blocks * chunks
        # The last tasks may be short, and a core that falls behind holds the others up.
        padded = tasks * s.block * s.groups / (tiles * (whole + rest / s.vectors))
        return cost.in_tasks(total, tasks) * math.pow(padded, 0.3) * (1 + 0.1 / tasks)

    def _many_streams(self, s: BlockedSchedule) -> float:
        """The slowdown from reading each row where it lies. Narrow tiles use up lines sooner."""
        assert self.row_stride is not None
        rows = s.rows - 2  # with two of the cache's ways to spare
        thrashes = cost.rows_collide(self.target, rows, self.row_stride)
        return 1.3 if thrashes else 1 + 0.1 / s.vectors**2

    def write(self, k: Kernel, schedule: BlockedSchedule, operands: Operands) -> None:
        _Writer(k, self, schedule, operands).write()


class _Writer:
    def __init__(
        self, k: Kernel, product: BlockedProduct, s: BlockedSchedule, operands: Operands
    ) -> None:
        self.k, self.product, self.s, self.operands = k, product, s, operands
        self.runs = tile_runs(WindowAxis(product.rows, steps=product.rows), s.rows)
        self.width = s.vectors * k.lanes
        self.groups = math.ceil(product.channels / self.width)
        self.passes = math.ceil(product.depth / s.depth)
        self.chunks = math.ceil(self.groups / s.groups)
        self.blocks = math.ceil(math.ceil(product.rows / s.rows) / s.block)
        self.block, chunk = k.parallel(self.blocks, self.chunks)
        self.first_group = chunk * s.groups
        self.stop_group = e.minimum(self.first_group + s.groups, self.groups)
        self.copy = k.scratch((s.block * s.copies, s.depth // RUN, s.rows, RUN))
        self.sums = k.scratch((s.groups * (self.passes > 1), s.block, s.rows, self.width))

    def write(self) -> None:
        k = self.k
        with k.loop(self.passes) as number:
            if self.s.copies:
                is_copied = e.within(k.previous_task - self.block * self.chunks, self.chunks)
                with k.when(~is_copied | (self.passes > 1)):
                    for tile in self._tiles():
                        self._copy_tile(tile, number)
            with k.loop(self.stop_group, self.first_group) as group:
                for channel, counts in each_group(k, self.product.channels, self.width, group):
                    for tile in self._tiles():
                        self._prefetch_rows(tile, number, group)
                        self._write_tile(tile, number, group, channel, counts)

    def _tiles(self) -> Iterator[_Tile]:
        first = self.block * self.s.block
        for tile, start, run in each_tile_from(self.k, self.runs, first, self.s.block):
            yield tile - first, start, run.size

    def _runs_in(self, number: Expr) -> Index:
        """Of a pass. The last may be shorter."""
        depth, each = self.product.depth // RUN, self.s.depth // RUN
        return e.minimum(each, depth - number * each) if depth % each else each

    def _copy_tile(self, tile: _Tile, number: Expr) -> None:
        k, (slot, start, rows) = self.k, tile
        lanes = min(k.lanes, RUN)
        with k.loop(self._runs_in(number)) as run:
            for row in range(rows):
                depth = number * self.s.depth + run * RUN
                k.prefetch(*self.operands.a(start + row + rows, depth), level=1)
                for step in range(0, RUN, lanes):
                    value = k.load(*self.operands.a(start + row, depth + step), lanes)
                    k.store(self.copy.buffer, self.copy.offset((slot, run, row, step)), value)

    def _prefetch_rows(self, tile: _Tile, number: Expr, group: Expr) -> None:
        """Over the groups of a pass, all that the next pass will read of A."""
        k, s, (_, start, rows) = self.k, self.s, tile
        line = k.target.cache_line // FLOAT
        lines = math.ceil(s.depth / line / s.groups)
        if self.passes == 1 or lines > 4:
            return
        depth = (number + 1) % self.passes * s.depth + (group - self.first_group) * lines * line
        for row in range(rows):
            for ahead in range(0, lines * line, line):
                k.prefetch(*self.operands.a(start + row, depth + ahead))

    def _write_tile(
        self, tile: _Tile, number: Expr, group: Expr, channel: Expr, counts: Sequence[int]
    ) -> None:
        k, (slot, start, rows), epilogue = self.k, tile, self.operands.epilogue
        is_last = e.equal(number, self.passes - 1)

        def position(row: Index, within: Index) -> Sequence[Index]:
            return self.operands.position(start + row, channel + within)

        with k.when(is_last):
            prefetch_tile(k, epilogue, rows, counts, position)
        sums = Accumulators(k, rows, len(counts), self.s.depth)
        self._multiply(sums, tile, number, group, channel)
        if self.passes > 1:
            first = self.sums.offset((group - self.first_group, slot, 0, 0))
            cell = lambda row, n: first + (row * self.width + n * k.lanes)
            sums.carry(self.sums.buffer, cell, number > 0, ~is_last)
        with k.when(is_last):
            store_tile(k, epilogue, sums, counts, position)

    def _multiply(
        self, sums: Accumulators, tile: _Tile, number: Expr, group: Expr, channel: Expr
    ) -> None:
        k, s, b, (slot, start, _) = self.k, self.s, self.operands.b, tile
        line, panel = k.target.cache_line // FLOAT, k.target.panel
        # Each of the block's tiles prefetches a share of the weights that come next.
        pace = math.ceil(RUN * panel / max(1, s.block - (self.blocks > 1)))
        next_channel, next_depth = self._following(number, group)
        cursors = [
            b.offset(0, next_channel + within, next_depth) + slot * (s.depth // RUN * pace)
            for within in range(0, self.width, panel)
        ]

        def a(run: Expr, first: int, row: int, step: Expr) -> tuple[Buffer, Expr]:
            if not s.copies:
                return self.operands.a(start + row, number * s.depth + run * RUN + first + step)
            return self.copy.buffer, self.copy.offset((slot, run, row, first + step))

        def weights(depth: Expr, vector: int, step: Expr) -> Expr:
            return b.vector(0, channel + vector * k.lanes, depth + step)

        steps = k.lanes if k.target.multiplies_by_lane else 1
        with k.loop(self._runs_in(number)) as run:
            for first in range(0, RUN, steps):
                depth = number * s.depth + run * RUN + first
                sums.accumulate(steps, partial(a, run, first), partial(weights, depth), None)
            for cursor in cursors:
                for ahead in range(0, pace, line):
                    k.prefetch(b.buffer, cursor + run * pace + ahead)

    def _following(self, number: Expr, group: Expr) -> tuple[Expr, Expr]:
        """The channel and depth at which the next weights start."""
        ends_pass = e.equal(group + 1, self.stop_group)
        is_repeated = ends_pass & (number + 1 < self.passes)
        restarts = e.equal(group + 1, self.groups) & (self.block + 1 < self.blocks)
        following = e.select(is_repeated, self.first_group, e.select(restarts, 0, group + 1))
        next_pass = e.select(ends_pass, (number + 1) % self.passes, number)
        return following * self.width, next_pass * self.s.depth
