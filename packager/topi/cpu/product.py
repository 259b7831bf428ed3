"""The loops around the micro-kernel, for every template that is one tiled matrix product."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr, Index
from packager.kernel.sums import longest_run
from packager.topi.cpu import cost
from packager.topi.cpu.epilogue import Epilogue
from packager.topi.cpu.gemm import FLOAT, Accumulators, Lookahead, Panels, tile_shapes
from packager.topi.cpu.tile_output import prefetch_tile, store_tile
from packager.topi.cpu.tiles import Blocks, Run, each_group, tile_runs, tile_sizes
from packager.topi.template import Template
from packager.topi.window import WindowAxis

_TILE_CYCLES = 40  # to set up a tile and leave its loop
_SLICE_STEPS = 24  # as costly as to put a tile's sums away and fetch them again
_UNHIDDEN = 0.5  # the share of a wait for cold weights that the other thread cannot fill
_MOST_SLICED_ROWS = 512  # in a block whose sums wait in scratch memory
_SURE_STEPS = 0.85  # the share that is taken even where taps fall on padding

# The values of `order`. Tuning logs hold the numbers.
BY_BLOCK = 0  # a task has one group of channels, and tasks run through a block's groups first
BY_GROUP = 1  # likewise, but through a group's blocks first
ALL_CHANNELS = 2  # a task has all channels of its tiles
SLICED = 3  # as BY_BLOCK, but the block goes through one slice of the depth after another


@dataclass(frozen=True)
class ProductSchedule:
    rows: int  # of the register tile
    vectors: int
    block: int  # tiles in a task
    order: int


@dataclass(frozen=True)
class Product:
    """`matrices` products, each of `lines` times `along.steps` rows."""

    lines: int
    along: WindowAxis
    channels: int
    depth: int
    row_stride: int | None  # in A, if even
    row_floats: int  # what one more row adds to the part of A that is read
    matrices: int = 1


@dataclass(frozen=True)
class Tile:
    matrix: Expr
    line: Expr
    start: Expr  # along the line
    run: Run
    channel: Expr
    counts: Sequence[int]  # of channels in each vector
    slice: tuple[Expr, int] | None = None  # which part of the depth, of how many; None for all


class ProductTemplate(Template[ProductSchedule]):
    @cached_property
    @abstractmethod
    def product(self) -> Product: ...

    @abstractmethod
    def panels(self, k: Kernel) -> Panels | None:
        """The packed weights, if B is constant."""

    @abstractmethod
    def epilogue(self, k: Kernel) -> Epilogue: ...

    @abstractmethod
    def position(self, tile: Tile, row: Index, channel: Index) -> Sequence[Index]:
        """Where in the output an element of a tile goes."""

    @abstractmethod
    def multiply(
        self, k: Kernel, tile: Tile, sums: Accumulators, lookahead: Lookahead | None
    ) -> None: ...

    @property
    def flops(self) -> int:
        p = self.product
        return 2 * p.matrices * p.lines * p.along.steps * p.channels * p.depth

    @cached_property
    def slices(self) -> int:
        """Into how many equal parts `multiply` would cut the depth, for SLICED."""
        return 1

    def register_tiles(self) -> Iterator[tuple[int, int]]:
        """Vectors and rows, each number of vectors with its most rows last."""
        p = self.product
        for vectors, most in tile_shapes(self.target, p.channels):
            # Rows at uneven distances each need a register for their address.
            sizes = tile_sizes(p.along.steps, most if p.row_stride is not None else min(most, 8))
            yield from ((vectors, rows) for rows in sizes[len(sizes) // 2 :])

    def space(self) -> Iterator[ProductSchedule]:
        p = self.product
        for vectors, rows in self.register_tiles():
            has_groups = vectors * self.target.lanes < p.channels
            tiles = math.ceil(p.along.steps / rows)
            for block in Blocks.sizes(p.lines, tiles):
                yield ProductSchedule(rows, vectors, block, BY_BLOCK)
                if has_groups and block < p.lines * tiles:
                    yield ProductSchedule(rows, vectors, block, BY_GROUP)
                if has_groups:
                    yield ProductSchedule(rows, vectors, block, ALL_CHANNELS)
                if (
                    1 < self.slices <= longest_run(p.depth)
                    and 1 < block <= _MOST_SLICED_ROWS // rows
                ):
                    yield ProductSchedule(rows, vectors, block, SLICED)

    def arithmetic(self, most_rows: int, vectors: int, reused_weights: int | None = None) -> float:
        """One product's cycles, if memory keeps up. By default a group's weights are reused."""
        p, target = self.product, self.target
        tiles = math.ceil(p.along.steps / most_rows)
        rows = p.along.steps / tiles
        reused_weights = reused_weights or vectors * target.lanes * p.depth * FLOAT
        in_l1 = reused_weights + rows * p.row_floats * FLOAT < 0.75 * target.l1_bytes

        def tile_cycles(count: int) -> float:
            step = cost.step_cycles(target, rows, count, in_l1)
            return p.depth * step + 1.5 * rows * count + _TILE_CYCLES

        return p.lines * tiles * cost.across_channels(target, p.channels, vectors, tile_cycles)

    def cycles(self, schedule: ProductSchedule) -> float:
        p, target = self.product, self.target
        blocks = Blocks(p.lines, math.ceil(p.along.steps / schedule.rows), schedule.block)
        rows, tiles = p.along.steps / blocks.tiles, blocks.lines * blocks.tiles
        groups = math.ceil(p.channels / (schedule.vectors * target.lanes))
        all_weights = p.channels * p.depth * FLOAT
        slices = self.slices if schedule.order == SLICED else 1
        group_weights = schedule.vectors * target.lanes * p.depth * FLOAT // slices
        reused_weights = all_weights if schedule.order == ALL_CHANNELS else group_weights
        tile_input = rows * p.row_floats * FLOAT
        arithmetic = self.arithmetic(schedule.rows, schedule.vectors, reused_weights)
        arithmetic *= 1 + (slices - 1) * _SLICE_STEPS / p.depth
        if cost.rows_collide(target, schedule.rows, p.row_stride or 0):
            arithmetic *= 1.3

        # Bytes from beyond L2: whatever does not stay there between two uses comes again.
        all_input, block_input = tiles * tile_input, schedule.block * tile_input
        misses = partial(cost.l2_misses, target, steepness=2)
        if schedule.order in (BY_BLOCK, SLICED):
            again = (blocks.count - 1) * all_weights * misses(all_weights + block_input)
            again += (groups - 1) * all_input * misses(block_input + 2 * group_weights)
        elif schedule.order == BY_GROUP:
            again = (groups - 1) * all_input * misses(all_input + 2 * group_weights)
        else:
            again = all_weights  # the first tile waits for them: there is no time to prefetch
        if schedule.order != ALL_CHANNELS:  # the next group's are prefetched beside these
            again += all_weights * misses(3 * group_weights)
        again += tiles * all_weights * misses(reused_weights + tile_input)
        # Two threads share out one operand, and each reads all of the other.
        by_channels = schedule.order == BY_GROUP or blocks.count == 1
        again += 0.5 * (all_input if by_channels else all_weights)
        output = tiles * rows * p.channels * FLOAT
        if schedule.order != ALL_CHANNELS and groups > 1:
            # Written in pieces, which prefetchers miss.
            again += 0.5 * output * misses(2 * output)
        memory = (all_weights + all_input + output + again) / target.stream_bytes_per_cycle

        tasks = p.matrices * blocks.count * (1 if schedule.order == ALL_CHANNELS else groups)
        # The first block meets all the weights cold, unless each group goes through every block.
        cold = all_weights / target.stream_bytes_per_cycle
        waiting = 0 if by_channels else _UNHIDDEN * max(0, cold - arithmetic / blocks.count)
        total = p.matrices * (cost.overlapped(arithmetic, memory) + waiting)
        return cost.in_tasks(total, tasks)

    def write(self, k: Kernel, schedule: ProductSchedule) -> None:
        p = self.product
        runs = tile_runs(p.along, schedule.rows)
        blocks = Blocks(p.lines, sum(run.count for run in runs), schedule.block)
        width = schedule.vectors * k.lanes
        groups = math.ceil(p.channels / width)
        epilogue = self.epilogue(k)
        if schedule.order == ALL_CHANNELS:
            matrix, block = k.parallel(p.matrices, blocks.count)
            for line, start, run in blocks.each_tile(k, block, runs):
                for channel, counts in each_group(k, p.channels, width):
                    self.write_tile(k, Tile(matrix, line, start, run, channel, counts), epilogue)
            return
        if schedule.order == SLICED:
            self._write_sliced(k, schedule, blocks, runs, epilogue)
            return
        if schedule.order == BY_BLOCK:
            matrix, block, group = k.parallel(p.matrices, blocks.count, groups)
            steps, share = blocks.size * p.depth, e.index(0)
        else:
            matrix, group, block = k.parallel(p.matrices, groups, blocks.count)
            steps, share = blocks.size * p.depth * blocks.count, block
        panels = self.panels(k)
        for channel, counts in each_group(k, p.channels, width, group):
            lookahead = None
            if panels and p.matrices * groups > 1 and steps > p.depth:
                length = width * p.depth
                following = channel + (len(counts) * k.lanes + k.target.panel - 1)
                first = panels.offset(matrix, following - following % k.target.panel)
                first += share * (length // blocks.count)
                lookahead = Lookahead(k, panels.buffer, first, length, steps)
            for line, start, run in blocks.each_tile(k, block, runs):
                tile = Tile(matrix, line, start, run, channel, counts)
                self.write_tile(k, tile, epilogue, lookahead)

    def _write_sliced(
        self,
        k: Kernel,
        schedule: ProductSchedule,
        blocks: Blocks,
        runs: Sequence[Run],
        epilogue: Epilogue,
    ) -> None:
        p, panels, panel = self.product, self.panels(k), k.target.panel
        assert panels is not None
        width, slices = schedule.vectors * k.lanes, self.slices
        depth = p.depth // slices
        matrix, block, group = k.parallel(p.matrices, blocks.count, math.ceil(p.channels / width))
        held = k.scratch((blocks.size, schedule.rows, schedule.vectors, k.lanes))
        touched = math.ceil((width + panel - math.gcd(width, panel)) / panel)
        streams = [n * panel * p.depth for n in range(touched)]

        def cell(number: Expr, row: int, vector: int) -> Expr:
            return held.offset((number, row, vector, 0))

        for channel, counts in each_group(k, p.channels, width, group):
            with k.loop(slices) as part:
                laps, following = (part + 1) // slices, (part + 1) % slices
                first = (channel + laps * sum(counts)) // panel * panel
                upcoming = panels.offset(matrix, first, following * depth)
                steps = math.ceil(_SURE_STEPS * blocks.size * depth)
                ahead = Lookahead(k, panels.buffer, upcoming, panel * depth, steps, streams)
                slot = k.local(e.index(0))
                for line, start, run in blocks.each_tile(k, block, runs):
                    tile = Tile(matrix, line, start, run, channel, counts, (part, slices))
                    sums, number = Accumulators(k, run.size, len(counts), depth), k.get(slot)
                    position = partial(self.position, tile)
                    with k.when(e.equal(part, slices - 1)):
                        prefetch_tile(k, epilogue, run.size, counts, position)
                    self.multiply(k, tile, sums, ahead)
                    sums.carry(held.buffer, partial(cell, number), part > 0, part < slices - 1)
                    with k.when(e.equal(part, slices - 1)):
                        store_tile(k, epilogue, sums, counts, position)
                    k.set(slot, number + 1)

    def write_tile(
        self, k: Kernel, tile: Tile, epilogue: Epilogue, lookahead: Lookahead | None = None
    ) -> None:
        position = partial(self.position, tile)
        prefetch_tile(k, epilogue, tile.run.size, tile.counts, position)
        sums = Accumulators(k, tile.run.size, len(tile.counts), self.product.depth)
        self.multiply(k, tile, sums, lookahead)
        store_tile(k, epilogue, sums, tile.counts, position)
