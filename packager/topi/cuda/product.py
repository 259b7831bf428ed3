"""The matrix product that the dense, implicit-GEMM and Winograd templates share.

At batch 1 most layers have too few tiles for a large GPU. So the depth can be shared out too:
among the warps of a block, and among blocks. Sums are always added in the same order.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.expr import Expr, Index
from packager.kernel.gpu import WARP, GpuKernel, register_limit, round_up
from packager.kernel.memory import Buffer, View
from packager.kernel.team import Team
from packager.target import Target
from packager.target.description import Gpu
from packager.topi.cuda import cost
from packager.topi.cuda.staging import ALWAYS, Operand, Stager, Staging
from packager.topi.cuda.tiles import FloatTiles, ProductSchedule, TensorTiles, Tiles

_SIDES = (4, 8, 16, 32, 64, 128)
_SLICES = (1, 2, 4, 8, 16)
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_MOST_STAGES = 5
_MOST_THREADS = 256
_MOST_LOADS = 16  # of one operand in one step, for each thread
_OTHER_REGISTERS = 28
_FULLEST = 0.8  # the share of the registers that an estimate may count on
_FINISHING_THREADS = 128
_STEP_INSTRUCTIONS = 16
_START_INSTRUCTIONS = 80
_PACKED_COLUMNS = 8  # a row of packed weights has a multiple of this


@dataclass(frozen=True)
class Sink:
    """Where the results go."""

    width: int  # of the vectors that it takes, which divides the number of columns
    instructions: int  # for each element
    store: Callable[[GpuKernel, Expr, Expr, Expr, Expr], None]  # matrix, row, column and vector


def pack_columns(weights: np.ndarray) -> np.ndarray:
    """Matrices with the depth down and the output channels along, as `packed_operand` reads."""
    padding = round_up(weights.shape[-1], _PACKED_COLUMNS) - weights.shape[-1]
    return np.pad(weights, [(0, 0)] * (weights.ndim - 1) + [(0, padding)])


def packed_operand(buffer: Buffer, matrices: int, depth: int, columns: int) -> Operand:
    return dense_operand(View.dense(buffer, (matrices, depth, round_up(columns, _PACKED_COLUMNS))))


def dense_operand(view: View) -> Operand:
    _, rows, columns = view.shape
    size = math.prod(view.shape) * view.buffer.dtype.size
    return Operand(view.buffer, (rows, columns), lambda *i: (view.offset(i), ALWAYS), columns, size)


@dataclass(frozen=True)
class _Block:
    """What follows from a schedule's shapes, whatever its stages and splits."""

    threads: int
    a: Staging
    b: Staging
    registers: int
    stage_bytes: int
    instructions: float  # of a thread in a step
    unit_cycles: float

    @property
    def is_direct(self) -> bool:
        return self.a.is_direct and self.b.is_direct


@dataclass(frozen=True)
class Product:
    target: Target
    matrices: int
    columns: int
    a: Operand
    b: Operand
    sink: Sink

    @property
    def rows(self) -> int:
        return self.a.shape[0]

    @property
    def depth(self) -> int:
        return self.a.shape[1]

    @property
    def _gpu(self) -> Gpu:
        assert self.target.gpu is not None
        return self.target.gpu

    @cached_property
    def _tiles(self) -> type[Tiles]:
        is_half = self.b.buffer.dtype is DType.FLOAT16
        return TensorTiles if is_half and self._gpu.has_tensor_cores else FloatTiles

    @cached_property
    def _blocks(self) -> dict[tuple[int, ...], _Block]:
        """By the first six knobs."""
        tiles, blocks = self._tiles, {}
        least_rows, least_columns = tiles.unit_shapes[0]
        sides = (
            _sides(self.rows, least_rows),
            _sides(self.columns, max(least_columns, _PACKED_COLUMNS)),
        )
        for rows, columns, unit, slices, each in itertools.product(
            *sides, tiles.unit_shapes, _SLICES, tiles.slice_depths
        ):
            knobs = (rows, columns, slices * each, *unit, slices)
            threads = tiles.unit_threads * slices * (rows // unit[0]) * (columns // unit[1])
            is_least = each == tiles.slice_depths[0] and threads == WARP
            is_too_deep = slices * each >= 2 * self.depth and (slices, each) != (
                1,
                tiles.slice_depths[0],
            )
            if WARP <= threads <= _MOST_THREADS and (is_least or not is_too_deep):
                blocks[knobs] = self._block(ProductSchedule(*knobs), threads)
        return {
            knobs: block
            for knobs, block in blocks.items()
            if max(block.a.loads, block.b.loads) <= _MOST_LOADS
            and block.registers <= register_limit(self.target, block.threads) * _FULLEST
        }

    def _block(self, s: ProductSchedule, threads: int) -> _Block:
        tiles = self._tiles
        a = Staging(self.a, (s.rows, s.depth), tiles.dtype, threads, self.target)
        b = Staging(self.b, (s.depth, s.columns), tiles.dtype, threads, self.target)
        registers = tiles.registers(s) + a.registers + b.registers + _OTHER_REGISTERS
        size = sum(map(math.prod, self._slot_shapes(s))) * tiles.dtype.size
        instructions, unit = tiles.step_cost(s, self._gpu)
        addressing = a.instructions + b.instructions + _STEP_INSTRUCTIONS + 2 * self.a.locating
        instructions += 2 * addressing  # integers go at half the rate
        return _Block(threads, a, b, registers, size, instructions, unit + size / (4 * WARP))

    def _block_of(self, s: ProductSchedule) -> _Block:
        return self._blocks[s.rows, s.columns, s.depth, s.unit_rows, s.unit_columns, s.slices]

    def _slot_shapes(self, s: ProductSchedule) -> tuple[tuple[int, int], ...]:
        a, b, _ = self._tiles.paddings
        return (s.rows, s.depth + a), (s.depth, s.columns + b)

    def _grid(self, s: ProductSchedule) -> tuple[int, int, int, int]:
        down, along = math.ceil(self.rows / s.rows), math.ceil(self.columns / s.columns)
        return s.splits, self.matrices, down, along

    def _steps(self, depth: int, splits: int) -> int:
        """Of each block."""
        return math.ceil(self.depth / (depth * splits))

    def _ahead(self, s: ProductSchedule) -> int:
        """How many steps are fetched before the first is multiplied."""
        block, steps = self._block_of(s), self._steps(s.depth, s.splits)
        return steps if steps == s.stages and (block.is_direct or steps == 1) else s.stages - 1

    def space(self) -> Iterator[ProductSchedule]:
        for knobs, block in self._blocks.items():
            whole = ProductSchedule(*knobs)
            tiles, all_steps = math.prod(self._grid(whole)), self._steps(whole.depth, 1)
            fitting = self._gpu.shared_bytes_per_block // block.stage_bytes
            # What passes through the registers is only ever one step ahead.
            deepest = _MOST_STAGES if block.is_direct else 2
            for splits in _SPLITS:
                if splits > 1 and tiles * splits > 4 * self._gpu.multiprocessors:
                    break
                steps = self._steps(whole.depth, splits)
                if math.ceil(all_steps / steps) == splits:
                    for stages in range(min(steps, 2), min(steps, deepest, fitting) + 1):
                        yield replace(whole, stages=stages, splits=splits)

    def cycles(self, s: ProductSchedule) -> float:
        gpu, block, steps = self._gpu, self._block_of(s), self._steps(s.depth, s.splits)
        grid, outputs = self._grid(s), s.rows * s.columns
        finishing = 2 + s.slices + (self.sink.instructions if s.splits == 1 else 0)
        moved = block.a.moved_bytes + block.b.moved_bytes
        # The loads of a step are waited for unless the steps before it take as long.
        issuing = block.instructions * max(block.threads / 128, 1)
        step_cycles, ahead = max(issuing, block.unit_cycles, cost.moving(moved)), self._ahead(s)
        stalling = max(cost.MEMORY_CYCLES / ahead - step_cycles, 0) * (steps - ahead)
        turns = math.ceil(outputs / (block.threads * self.sink.width * cost.LOADS_IN_FLIGHT))
        waiting = (1 + turns) * cost.MEMORY_CYCLES + stalling
        sizes = (self.a.stored_bytes, self.b.stored_bytes)
        again = cost.uncached(gpu, min(sizes)) * (grid[2 if sizes[0] > sizes[1] else 3] - 1)
        all_outputs = self.matrices * self.rows * self.columns
        cycles = cost.Grid(
            math.prod(grid),
            block.threads,
            _START_INSTRUCTIONS + steps * block.instructions + outputs / block.threads * finishing,
            waiting + (steps + 2 * self._passes(s)) * 2 * cost.BARRIER_CYCLES,
            steps * moved + 4 * outputs,
            sizes[1] + again + cost.uncached(gpu, sizes[0] + 4 * all_outputs * s.splits),
            steps * block.unit_cycles + outputs * s.slices / 16,
            block.registers,
            s.stages * block.stage_bytes,
        ).cycles(gpu)
        if s.splits == 1:
            return cycles
        width = self.sink.width
        instructions = 20 + width * (s.splits + self.sink.instructions)
        moved = 4 * width * (s.splits + 1)
        return cycles + cost.each_item(
            gpu, all_outputs // width, _FINISHING_THREADS, instructions, moved
        )

    def write(self, k: GpuKernel, s: ProductSchedule) -> None:
        if s.splits == 1:
            self._write_blocks(k, s, lambda _: self.sink)
            return
        width = self.sink.width
        partial = k.scratch((s.splits, self.matrices, self.rows, self.columns))

        def sink_of(split: Expr) -> Sink:
            def store(_: GpuKernel, matrix: Expr, row: Expr, column: Expr, sums: Expr) -> None:
                k.store(partial.buffer, partial.offset((split, matrix, row, column)), sums)

            return Sink(width, 0, store)

        self._write_blocks(k, s, sink_of)
        extents = (self.matrices, self.rows, self.columns // width)
        item = k.launch_each(math.prod(extents), _FINISHING_THREADS)
        matrix, row, vector = e.unravel(item, extents)
        self.sink.store(
            k, matrix, row, vector * width, _total(k, partial, (matrix, row, vector * width), width)
        )

    def _write_blocks(
        self, k: GpuKernel, s: ProductSchedule, sink_of: Callable[[Expr], Sink]
    ) -> None:
        plan, grid = self._block_of(s), self._grid(s)
        block, thread = k.launch(math.prod(grid), plan.threads, self._register_cap(s))
        # Neighbouring blocks share a tile of the larger operand, so that it is read only once.
        if self.a.stored_bytes > self.b.stored_bytes:
            split, matrix, down, along = e.unravel(block, grid)
        else:
            split, matrix, along, down = e.unravel(block, (*grid[:2], grid[3], grid[2]))
        top, left, steps = down * s.rows, along * s.columns, self._steps(s.depth, s.splits)
        a, b = (k.shared((s.stages, *shape), self._tiles.dtype) for shape in self._slot_shapes(s))
        stagers = Stager(k, plan.a, thread, a), Stager(k, plan.b, thread, b)
        tiles = self._tiles(k, s, thread)

        def fetch(step: Expr) -> None:
            first = (split * steps + step) * s.depth
            stagers[0].fetch(matrix, top, first, step % s.stages)
            stagers[1].fetch(matrix, first, left, step % s.stages)

        def deposit(step: Expr) -> None:
            for stager in stagers:
                stager.deposit(step % s.stages)

        ahead = self._ahead(s)
        for early in map(e.index, range(ahead)):
            fetch(early)
            k.commit_copies()
            deposit(early)
        with k.loop(steps) as step:
            k.wait_for_copies(ahead - 1)
            k.barrier()  # this step has arrived, and the last one's slot is free
            is_needed, coming = step + ahead < steps, e.assumed_below(step + ahead, steps)
            with k.when(is_needed):
                fetch(coming)
            k.commit_copies()
            tiles.multiply(a, b, step % s.stages)
            with k.when(is_needed):
                deposit(coming)
        self._finish(
            tiles, Team(k, thread, plan.threads, plan.threads), (matrix, top, along), sink_of(split)
        )

    def _register_cap(self, s: ProductSchedule) -> int:
        """Left to itself, the assembler may take so many that fewer blocks run side by side."""
        gpu, block = self._gpu, self._block_of(s)
        available = gpu.registers_per_multiprocessor // block.threads
        wanted = math.ceil(math.prod(self._grid(s)) / gpu.multiprocessors)
        resident = min(wanted, available // round_up(int(block.registers / _FULLEST), 8))
        return available // max(resident, 1) // 8 * 8

    def _passes(self, s: ProductSchedule) -> int:
        """In how many parts the sums go through shared memory."""
        size = 4 * s.slices * s.rows * (s.columns + self._tiles.paddings[2])
        room = max(s.stages * self._block_of(s).stage_bytes, self._gpu.shared_bytes_per_block // 2)
        return min(
            1 << (math.ceil(size / room) - 1).bit_length(), s.unit_rows // self._tiles.group_rows
        )

    def _finish(self, tiles: Tiles, team: Team, origin: tuple[Expr, ...], sink: Sink) -> None:
        """Turn the sums in shared memory, so that slices meet and a warp stores whole rows."""
        k, s, (matrix, top, along) = tiles.k, tiles.schedule, origin
        passes = self._passes(s)
        rows, groups, vectors = s.rows // passes, tiles.groups // passes, s.columns // sink.width
        for part in range(passes):
            k.release_shared()
            board = k.shared((s.slices, rows, s.columns + tiles.paddings[2]))
            for group in range(part * groups, (part + 1) * groups):
                for row, column, sums in tiles.results(group):
                    k.store(
                        board.buffer, board.offset((tiles.slice, row - part * rows, column)), sums
                    )
            k.barrier()
            first = top + part * rows
            with k.when(first < self.rows):
                for item, is_own in team.turns(rows * vectors):
                    # Beyond the edge, threads store the last element again. With no branch
                    # between them, the loads of all turns are under way at once.
                    row = e.minimum(first + item // vectors, self.rows - 1)
                    vector = along * vectors + item % vectors
                    column = e.minimum(vector, self.columns // sink.width - 1) * sink.width
                    with k.when(is_own):
                        place = (row - first, column - along * s.columns)
                        sink.store(k, matrix, row, column, _total(k, board, place, sink.width))


def _total(k: GpuKernel, parts: View, position: tuple[Index, ...], width: int) -> Expr:
    """The sum over the first axis."""
    offsets = (parts.offset((n, *position)) for n in range(parts.shape[0]))
    return functools.reduce(operator.add, [k.load(parts.buffer, at, width) for at in offsets])


def _sides(extent: int, least: int) -> list[int]:
    """A block's sizes along one axis: none that half as much would do for, and none tiny."""
    enough = next((side for side in _SIDES if side >= max(extent, least)), _SIDES[-1])
    return [side for side in _SIDES if min(enough, 16) <= side <= enough]
