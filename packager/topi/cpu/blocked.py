"""Cache-blocked GEMM, as in BLIS, for a large MatMul with constant weights.

    parallel for block of M, chunk of N:    # MC = `block` tiles, NC = `groups` column groups
        for k_block in K:                   # KC = `depth`
            pack A[block, k_block]          # if `copies`; it stays in L2
            for group in chunk:             # its panels of B stay in L1, widened if they are narrow
                for tile in block:
                    micro-kernel, then the epilogue after the last k_block

Packing A lets the micro-kernel read it as one stream, whatever its strides.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr, Index
from packager.kernel.memory import Buffer, View
from packager.kernel.sums import serial_terms
from packager.target import Target
from packager.topi.cpu import cost
from packager.topi.cpu.epilogue import Epilogue
from packager.topi.cpu.gemm import (
    FLOAT_BYTES,
    Accumulators,
    LoadOfB,
    held_rows,
    register_tile_shapes,
)
from packager.topi.cpu.gemm_loops import GemmShape
from packager.topi.cpu.panels import PackedPanels, PanelReader
from packager.topi.cpu.tile_output import OutputPosition, prefetch_tile, store_tile
from packager.topi.cpu.tiles import Blocks, each_group, each_tile_from, tile_runs, tile_sizes
from packager.topi.window import WindowAxis

KR = 8  # 32-bit words of one row that are contiguous in packed A; K is a multiple of it
_RELATIVE_STEP = 0.93  # of a step's time in `dense`, whose loop is unrolled less
_TILE_CYCLES = 30
_FEWEST_WIDENED_TILES = 3  # in a block, to repay storing the widened panels


@dataclass(frozen=True)
class BlockedSchedule:
    rows: int  # of the register tile
    vectors: int
    block: int  # tiles in a task
    groups: int  # of columns in a task
    depth: int  # of a K block
    copies: int  # 1 to pack each block of A, 0 to read it in place


@dataclass(frozen=True)
class GemmOperands:
    a: Callable[[Index, Index], tuple[Buffer, Expr]]  # by row and K, contiguous along K
    b: PackedPanels
    epilogue: Epilogue
    position: OutputPosition  # in the output, by row and column


_Tile: TypeAlias = tuple[Expr, Expr, int]  # its number in the block, its first row, its rows


def _even_cuts(total: int, counts: Sequence[int]) -> list[int]:
    return sorted({math.ceil(total / count) for count in counts})


class BlockedGemm:
    def __init__(self, target: Target, shape: GemmShape, output: DType) -> None:
        self.target, self.shape, self.dot, self.output = target, shape, shape.dot, output
        self.rows, self.depth, self.columns = shape.along.steps, shape.depth, shape.columns
        self.size = shape.dot.a.size  # of an element of A
        self.run = KR * FLOAT_BYTES // self.size  # of K, in one trip of the inner loop

    def space(self) -> Iterator[BlockedSchedule]:
        for cut in self._cuts():
            for copies in (1,) if self.shape.row_stride is None else (0, 1):
                yield BlockedSchedule(*cut, copies)

    def _cuts(self) -> Iterator[tuple[int, int, int, int, int]]:
        target = self.target
        for vectors, most in register_tile_shapes(target, self.columns, self.dot):
            width = vectors * target.lanes
            if width % target.panel and target.panel % width:
                continue  # groups would share cache lines
            groups = math.ceil(self.columns / width)
            for rows in tile_sizes(self.rows, min(most, 14))[-2:]:
                tiles = math.ceil(self.rows / rows)
                for depth in self._depths(width):
                    fitting = max(1, int(0.6 * target.l2_bytes / (rows * depth * self.size)))
                    fewest = math.ceil(tiles / fitting)
                    counts = {fewest, *(fewest + -fewest % n for n in (2, 4, 8)), 2 * fewest}
                    for block in _even_cuts(tiles, sorted(counts)):
                        for each in _even_cuts(groups, (1, 2, 4, 8, 16, 32)):
                            c_bytes = block * rows * each * width * FLOAT_BYTES
                            if depth == self.depth or each == 1 or c_bytes <= target.l2_bytes:
                                yield rows, vectors, block, each, depth

    def _depths(self, width: int) -> list[int]:
        """The K blocks at which a group's panels take up to half of L1, all of it, or twice it."""
        trips, filling = self.depth // self.run, self.target.l1_bytes / (KR * width * FLOAT_BYTES)
        k_blocks = [math.ceil(trips / (share * filling)) for share in (0.5, 0.8, 2)]
        # Each K block is one serial float32 sum, and so is their total.
        most = serial_terms(self.depth)
        fewest = math.ceil(self.depth / most)
        return [
            cut * self.run
            for cut in _even_cuts(trips, [min(max(n, fewest), most) for n in k_blocks])
        ]

    def cycles(self, s: BlockedSchedule, threads: Mapping[int, float]) -> float:
        target, width = self.target, s.vectors * self.target.lanes
        tiles, k_blocks = math.ceil(self.rows / s.rows), math.ceil(self.depth / s.depth)
        whole, rest = divmod(math.ceil(self.columns / target.lanes), s.vectors)
        blocks, chunks = math.ceil(tiles / s.block), math.ceil((whole + bool(rest)) / s.groups)
        rows = self.rows / tiles
        in_l1 = s.depth * width * self.size <= 0.8 * target.l1_bytes
        widening = self.shape.widening / (s.block / 2 if s.block >= _FEWEST_WIDENED_TILES else 1)

        def tile_cycles(vectors: int) -> float:
            # Weights that come from L2 do so in step with the loop, which hides most of the wait.
            from_l1, from_l2 = (
                cost.step_cycles(target, rows, vectors, hit, self.dot, widening)
                for hit in (True, in_l1)
            )
            steps = self.shape.steps * (0.7 * from_l1 + 0.3 * from_l2) * _RELATIVE_STEP
            return steps + k_blocks * (1.5 * rows * vectors + _TILE_CYCLES)

        arithmetic = tiles * cost.across_columns(target, self.columns, s.vectors, tile_cycles)
        # Each group's first tile waits for its weights to come from L2.
        arithmetic += blocks * self.depth * self.columns * self.size / target.l2_bytes_per_cycle / 2
        partial_sums = (k_blocks > 1) * s.groups * width * FLOAT_BYTES
        footprint = s.block * s.rows * (s.depth * self.size + partial_sums)
        arithmetic *= 1 + 0.05 * max(0.0, footprint / target.l2_bytes - 0.5)
        a_bytes, b_bytes = self.rows * self.shape.row_bytes, self.columns * self.shape.column_bytes
        moved = a_bytes + b_bytes * (1 + blocks) / 2 + self.rows * self.columns * self.output.size
        if a_bytes / blocks > 0.7 * target.l2_bytes:
            moved += (chunks - 1) * a_bytes / 2
        # A thread keeps its packed A from one task to the next if that holds all of K.
        copies = s.copies * (chunks if k_blocks > 1 else min(chunks, max(1.0, 2 / blocks)))
        copying = copies * a_bytes * 6 / target.l2_bytes_per_cycle
        arithmetic *= 1 if s.copies else self._unpacked_slowdown(s)
        memory = moved / target.stream_bytes_per_cycle
        total = cost.overlapped(arithmetic, memory, exposed=0.2) + copying
        tasks = blocks * chunks
        # The last tasks may be short, and a core that falls behind holds the others up.
        padded = tasks * s.block * s.groups / (tiles * (whole + rest / s.vectors))
        return cost.in_tasks(total, tasks, threads) * math.pow(padded, 0.3) * (1 + 0.1 / tasks)

    def _unpacked_slowdown(self, s: BlockedSchedule) -> float:
        """The slowdown from reading A's rows in place. Narrow tiles use up lines sooner."""
        rows = s.rows - 2  # with two of the cache's ways to spare
        thrashes = self.shape.rows_collide(self.target, rows)
        return 1.3 if thrashes else 1 + 0.1 / s.vectors**2

    def write(self, k: Kernel, schedule: BlockedSchedule, operands: GemmOperands) -> None:
        _BlockedNest(k, self, schedule, operands).write()


class _BlockedNest:
    def __init__(
        self, k: Kernel, gemm: BlockedGemm, s: BlockedSchedule, operands: GemmOperands
    ) -> None:
        self.k, self.gemm, self.s, self.operands = k, gemm, s, operands
        self.runs = tile_runs(WindowAxis(gemm.rows, steps=gemm.rows), s.rows)
        self.width = s.vectors * k.lanes
        self.groups = math.ceil(gemm.columns / self.width)
        self.k_blocks = math.ceil(gemm.depth / s.depth)
        self.chunks = math.ceil(self.groups / s.groups)
        blocks = Blocks.of(1, self.runs, s.block)
        self.blocks, self.block_tiles = blocks.pieces, blocks.piece_tiles
        slots = s.block + blocks.spare
        self.block, chunk = k.parallel(self.blocks, self.chunks)
        self.first_group = chunk * s.groups
        self.stop_group = e.minimum(self.first_group + s.groups, self.groups)
        self.packed_a = k.scratch(
            (slots * s.copies, s.depth // gemm.run, s.rows, gemm.run), gemm.dot.a
        )
        held = (s.groups * (self.k_blocks > 1), slots, held_rows(s.rows, gemm.dot), self.width)
        self.partial_sums = k.scratch(held, gemm.dot.sums)
        widens = operands.b.widens and s.block >= _FEWEST_WIDENED_TILES
        self.widened_b = k.scratch((s.depth, self.width)) if widens else None

    def write(self) -> None:
        k = self.k
        with k.loop(self.k_blocks) as k_block:
            if self.s.copies:
                is_packed = e.within(k.previous_task - self.block * self.chunks, self.chunks)
                with k.when(~is_packed | (self.k_blocks > 1)):
                    for tile in self._tiles():
                        self._pack_tile(tile, k_block)
            with k.loop(self.stop_group, self.first_group) as group:
                for column, counts in each_group(k, self.gemm.columns, self.width, group):
                    if self.widened_b:
                        self._widen_panels(self.widened_b, k_block, column, len(counts))
                    for tile in self._tiles():
                        self._prefetch_rows(tile, k_block, group)
                        self._write_tile(tile, k_block, group, column, counts)

    def _tiles(self) -> Iterator[_Tile]:
        first = self.block * self.block_tiles
        for tile, start, tile_run in each_tile_from(self.k, self.runs, first, self.block_tiles):
            yield tile - first, start, tile_run.size

    def _trips_in(self, k_block: Expr) -> Index:
        """Of the inner loop, in a K block. The last block may be shorter."""
        depth, each = self.gemm.depth // self.gemm.run, self.s.depth // self.gemm.run
        return e.minimum(each, depth - k_block * each) if depth % each else each

    def _widen_panels(self, widened: View, k_block: Expr, column: Expr, vectors: int) -> None:
        k = self.k
        with k.loop(self._trips_in(k_block)) as trip:
            for step, n in itertools.product(range(self.gemm.run), range(vectors)):
                depth = trip * self.gemm.run + step
                value = self.operands.b.vector(
                    0, column + n * k.lanes, k_block * self.s.depth + depth
                )
                k.store(widened.buffer, widened.offset((depth, n * k.lanes)), value)

    def _pack_tile(self, tile: _Tile, k_block: Expr) -> None:
        k, packed, (slot, start, rows) = self.k, self.packed_a, tile
        run = self.gemm.run
        lanes = min(k.lanes, KR) * run // KR
        with k.loop(self._trips_in(k_block)) as trip:
            for row in range(rows):
                depth = k_block * self.s.depth + trip * run
                k.prefetch(*self.operands.a(start + row + rows, depth), level=1)
                for step in range(0, run, lanes):
                    value = k.load(*self.operands.a(start + row, depth + step), lanes)
                    k.store(packed.buffer, packed.offset((slot, trip, row, step)), value)

    def _prefetch_rows(self, tile: _Tile, k_block: Expr, group: Expr) -> None:
        """The next K block of A, spread over the groups of this one."""
        k, s, (_, start, rows) = self.k, self.s, tile
        line = k.target.cache_line // self.gemm.size
        lines = math.ceil(s.depth / line / s.groups)
        if self.k_blocks == 1 or lines > 4:
            return
        depth = (k_block + 1) % self.k_blocks * s.depth + (group - self.first_group) * lines * line
        for row in range(rows):
            for ahead in range(0, lines * line, line):
                k.prefetch(*self.operands.a(start + row, depth + ahead))

    def _write_tile(
        self, tile: _Tile, k_block: Expr, group: Expr, column: Expr, counts: Sequence[int]
    ) -> None:
        k, (slot, start, rows), epilogue = self.k, tile, self.operands.epilogue
        is_last = e.equal(k_block, self.k_blocks - 1)

        def position(row: Index, within: Index) -> Sequence[Index]:
            return self.operands.position(start + row, column + within)

        with k.when(is_last):
            prefetch_tile(k, epilogue, rows, counts, position)
        acc = Accumulators(k, rows, len(counts), self.s.depth, self.gemm.dot)
        self._multiply(acc, tile, k_block, group, column)
        if self.k_blocks > 1:
            first = self.partial_sums.offset((group - self.first_group, slot, 0, 0))
            cell = lambda row, n: first + (row * self.width + n * k.lanes)
            acc.carry_partial_sums(self.partial_sums.buffer, cell, k_block > 0, ~is_last)
        with k.when(is_last):
            store_tile(k, epilogue, acc, counts, position)

    def _multiply(
        self, acc: Accumulators, tile: _Tile, k_block: Expr, group: Expr, column: Expr
    ) -> None:
        k, s, b, (slot, start, _) = self.k, self.s, self.operands.b, tile
        line, panel, run = k.target.cache_line // b.buffer.dtype.size, k.target.panel, self.gemm.run
        # Each of the block's tiles prefetches a share of the weights that come next.
        pace = math.ceil(b.length(run * panel) / max(1, s.block - (sizes.typical(self.blocks) > 1)))
        aheads = range(0, pace, line)
        if sizes.is_ranged(self.block_tiles):  # with fewer tiles, as far as the same lines reach
            needed = math.ceil(b.length(run * panel) / sizes.maximum(self.block_tiles, 1))
            pace = sizes.minimum(sizes.maximum(needed, pace), len(aheads) * line)
        next_column, next_depth = self._next_panels(k_block, group)
        cursors = [
            b.offset(0, next_column + within, next_depth) + slot * (s.depth // run * pace)
            for within in range(0, self.width, panel)
        ]

        def a(trip: Expr, first: int, row: int, step: Expr) -> tuple[Buffer, Expr]:
            if not s.copies:
                return self.operands.a(start + row, k_block * s.depth + trip * run + first + step)
            return self.packed_a.buffer, self.packed_a.offset((slot, trip, row, first + step))

        def weights(first: Expr) -> LoadOfB:
            if (copy := self.widened_b) is None:
                return PanelReader(b, 0, column, k_block * s.depth + first)
            return lambda n, at: k.load(
                copy.buffer, copy.offset((first + at, n * k.lanes)), k.lanes
            )

        dot = self.gemm.dot
        steps = dot.depth * (k.lanes if k.target.multiplies_by_lane and dot.rows == 1 else 1)
        steps = run if dot.cost > 1 else steps  # long steps need no unrolling
        with k.loop(self._trips_in(k_block)) as trip:
            for first in range(0, run, steps):
                acc.accumulate(steps, partial(a, trip, first), weights(trip * run + first), None)
            for cursor in cursors:
                for ahead in aheads:
                    k.prefetch(b.buffer, cursor + trip * pace + ahead)

    def _next_panels(self, k_block: Expr, group: Expr) -> tuple[Expr, Expr]:
        """The column and K at which the next panels start."""
        ends_k_block = e.equal(group + 1, self.stop_group)
        is_repeated = ends_k_block & (k_block + 1 < self.k_blocks)
        restarts = e.equal(group + 1, self.groups) & (self.block + 1 < self.blocks)
        following = e.select(is_repeated, self.first_group, e.select(restarts, 0, group + 1))
        next_k_block = e.select(ends_k_block, (k_block + 1) % self.k_blocks, k_block)
        return following * self.width, next_k_block * self.s.depth
