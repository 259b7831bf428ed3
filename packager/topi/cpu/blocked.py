"""Cache-blocked GEMM, as in BLIS, for a large MatMul with constant weights.

    parallel for block of M, chunk of N:    # MC = `block` tiles, NC = `groups` column groups
        for k_block in K:                   # KC = `depth`
            pack A[block, k_block]          # if `copies`; it stays in L2
            for group in chunk:             # its panels of B stay in L1
                for tile in block:
                    micro-kernel, then the epilogue after the last k_block

Packing A lets the micro-kernel read it as one stream, whatever its strides.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from packager.ir import sizes
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr, Index
from packager.kernel.memory import Buffer
from packager.kernel.sums import serial_terms
from packager.target import Target
from packager.topi.cpu import cost
from packager.topi.cpu.epilogue import Epilogue
from packager.topi.cpu.gemm import FLOAT_BYTES, Accumulators, PackedPanels, register_tile_shapes
from packager.topi.cpu.tile_output import OutputPosition, prefetch_tile, store_tile
from packager.topi.cpu.tiles import Blocks, each_group, each_tile_from, tile_runs, tile_sizes
from packager.topi.window import WindowAxis

KR = 8  # floats of one row that are contiguous in packed A; K is a multiple of it
_RELATIVE_STEP = 0.93  # of a step's time in `dense`, whose loop is unrolled less
_TILE_CYCLES = 30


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


@dataclass(frozen=True)
class BlockedGemm:
    target: Target
    rows: int
    depth: int
    columns: int
    row_stride: int | None  # of A; None if its rows are unevenly spaced

    def space(self) -> Iterator[BlockedSchedule]:
        for cut in self._cuts():
            for copies in (1,) if self.row_stride is None else (0, 1):
                yield BlockedSchedule(*cut, copies)

    def _cuts(self) -> Iterator[tuple[int, int, int, int, int]]:
        target = self.target
        for vectors, most in register_tile_shapes(target, self.columns):
            width = vectors * target.lanes
            if width % target.panel and target.panel % width:
                continue  # groups would share cache lines
            groups = math.ceil(self.columns / width)
            for rows in tile_sizes(self.rows, min(most, 14))[-2:]:
                tiles = math.ceil(self.rows / rows)
                for depth in self._depths(width):
                    fitting = max(1, int(0.6 * target.l2_bytes / (rows * depth * FLOAT_BYTES)))
                    fewest = math.ceil(tiles / fitting)
                    counts = {fewest, *(fewest + -fewest % n for n in (2, 4, 8)), 2 * fewest}
                    for block in _even_cuts(tiles, sorted(counts)):
                        for each in _even_cuts(groups, (1, 2, 4, 8, 16, 32)):
                            c_bytes = block * rows * each * width * FLOAT_BYTES
                            if depth == self.depth or each == 1 or c_bytes <= target.l2_bytes:
                                yield rows, vectors, block, each, depth

    def _depths(self, width: int) -> list[int]:
        """The K blocks at which a group's panels take up to half of L1, all of it, or twice it."""
        trips, filling = self.depth // KR, self.target.l1_bytes / (KR * width * FLOAT_BYTES)
        k_blocks = [math.ceil(trips / (share * filling)) for share in (0.5, 0.8, 2)]
        # Each K block is one serial float32 sum, and so is their total.
        most = serial_terms(self.depth)
        fewest = math.ceil(self.depth / most)
        return [
            cut * KR for cut in _even_cuts(trips, [min(max(n, fewest), most) for n in k_blocks])
        ]

    def cycles(self, s: BlockedSchedule, threads: Mapping[int, float]) -> float:
        target, width = self.target, s.vectors * self.target.lanes
        tiles, k_blocks = math.ceil(self.rows / s.rows), math.ceil(self.depth / s.depth)
        whole, rest = divmod(math.ceil(self.columns / target.lanes), s.vectors)
        blocks, chunks = math.ceil(tiles / s.block), math.ceil((whole + bool(rest)) / s.groups)
        rows = self.rows / tiles
        in_l1 = s.depth * width * FLOAT_BYTES <= 0.8 * target.l1_bytes

        def tile_cycles(vectors: int) -> float:
            # Weights that come from L2 do so in step with the loop, which hides most of the wait.
            from_l1, from_l2 = (
                cost.step_cycles(target, rows, vectors, hit) for hit in (True, in_l1)
            )
            steps = self.depth * (0.7 * from_l1 + 0.3 * from_l2) * _RELATIVE_STEP
            return steps + k_blocks * (1.5 * rows * vectors + _TILE_CYCLES)

        arithmetic = tiles * cost.across_columns(target, self.columns, s.vectors, tile_cycles)
        # Each group's first tile waits for its weights to come from L2.
        arithmetic += (
            blocks * self.depth * self.columns * FLOAT_BYTES / target.l2_bytes_per_cycle / 2
        )
        footprint = s.block * s.rows * (s.depth + (k_blocks > 1) * s.groups * width) * FLOAT_BYTES
        arithmetic *= 1 + 0.05 * max(0.0, footprint / target.l2_bytes - 0.5)
        a_bytes, b_bytes = (self.depth * n * FLOAT_BYTES for n in (self.rows, self.columns))
        moved = a_bytes + b_bytes * (1 + blocks) / 2 + self.rows * self.columns * FLOAT_BYTES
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
        assert self.row_stride is not None
        rows = s.rows - 2  # with two of the cache's ways to spare
        thrashes = cost.rows_collide(self.target, rows, self.row_stride)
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
        self.packed_a = k.scratch((slots * s.copies, s.depth // KR, s.rows, KR))
        self.partial_sums = k.scratch((s.groups * (self.k_blocks > 1), slots, s.rows, self.width))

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
                    for tile in self._tiles():
                        self._prefetch_rows(tile, k_block, group)
                        self._write_tile(tile, k_block, group, column, counts)

    def _tiles(self) -> Iterator[_Tile]:
        first = self.block * self.block_tiles
        for tile, start, tile_run in each_tile_from(self.k, self.runs, first, self.block_tiles):
            yield tile - first, start, tile_run.size

    def _trips_in(self, k_block: Expr) -> Index:
        """Of KR steps each, in a K block. The last block may be shorter."""
        depth, each = self.gemm.depth // KR, self.s.depth // KR
        return e.minimum(each, depth - k_block * each) if depth % each else each

    def _pack_tile(self, tile: _Tile, k_block: Expr) -> None:
        k, packed, (slot, start, rows) = self.k, self.packed_a, tile
        lanes = min(k.lanes, KR)
        with k.loop(self._trips_in(k_block)) as trip:
            for row in range(rows):
                depth = k_block * self.s.depth + trip * KR
                k.prefetch(*self.operands.a(start + row + rows, depth), level=1)
                for step in range(0, KR, lanes):
                    value = k.load(*self.operands.a(start + row, depth + step), lanes)
                    k.store(packed.buffer, packed.offset((slot, trip, row, step)), value)

    def _prefetch_rows(self, tile: _Tile, k_block: Expr, group: Expr) -> None:
        """The next K block of A, spread over the groups of this one."""
        k, s, (_, start, rows) = self.k, self.s, tile
        line = k.target.cache_line // FLOAT_BYTES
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
        acc = Accumulators(k, rows, len(counts), self.s.depth)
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
        line, panel = k.target.cache_line // FLOAT_BYTES, k.target.panel
        # Each of the block's tiles prefetches a share of the weights that come next.
        pace = math.ceil(KR * panel / max(1, s.block - (sizes.typical(self.blocks) > 1)))
        next_column, next_depth = self._next_panels(k_block, group)
        cursors = [
            b.offset(0, next_column + within, next_depth) + slot * (s.depth // KR * pace)
            for within in range(0, self.width, panel)
        ]

        def a(trip: Expr, first: int, row: int, step: Expr) -> tuple[Buffer, Expr]:
            if not s.copies:
                return self.operands.a(start + row, k_block * s.depth + trip * KR + first + step)
            return self.packed_a.buffer, self.packed_a.offset((slot, trip, row, first + step))

        def weights(depth: Expr, vector: int, step: Expr) -> Expr:
            return b.vector(0, column + vector * k.lanes, depth + step)

        steps = k.lanes if k.target.multiplies_by_lane else 1
        with k.loop(self._trips_in(k_block)) as trip:
            for first in range(0, KR, steps):
                depth = k_block * s.depth + trip * KR + first
                acc.accumulate(steps, partial(a, trip, first), partial(weights, depth), None)
            for cursor in cursors:
                for ahead in range(0, pace, line):
                    k.prefetch(b.buffer, cursor + trip * pace + ahead)

    def _next_panels(self, k_block: Expr, group: Expr) -> tuple[Expr, Expr]:
        """The column and K at which the next panels start."""
        ends_k_block = e.equal(group + 1, self.stop_group)
        is_repeated = ends_k_block & (k_block + 1 < self.k_blocks)
        restarts = e.equal(group + 1, self.groups) & (self.block + 1 < self.blocks)
        following = e.select(is_repeated, self.first_group, e.select(restarts, 0, group + 1))
        next_k_block = e.select(ends_k_block, (k_block + 1) % self.k_blocks, k_block)
        return following * self.width, next_k_block * self.s.depth
