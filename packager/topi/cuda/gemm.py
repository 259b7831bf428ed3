"""The GEMM that the dense, implicit-GEMM and Winograd templates share.

C[M, N] = A[M, K] · B[K, N], where M is `rows`, N is `columns` and K is `depth`.

    grid over split, matrix, tile of C:
        for step in the split's share of K:
            load later steps' tiles of A and B into shared memory    # staging.py
            multiply this step's tiles into registers                # tiles.py
        add the slices in shared memory, then the epilogue           # sink.py

At batch 1 most layers have too few tiles for a large GPU. So K can be split too: among the warps
of a block (sliced-K), and among blocks (split-K). Sums are always added in the same order.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from packager.ir import sizes
from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.kernel.gpu.builder import GpuKernel
from packager.kernel.gpu.hardware import WARP, register_limit, round_up
from packager.kernel.gpu.team import MAX_UNROLLED_TRIPS, Team
from packager.kernel.memory import Buffer, View
from packager.kernel.sums import serial_terms
from packager.target import Target
from packager.target.description import Gpu
from packager.topi.cuda import cost
from packager.topi.cuda.sink import Finisher, Sink, total_of
from packager.topi.cuda.staging import ALWAYS, MatrixOperand, Pipeline, Stager, Staging, steps_ahead
from packager.topi.cuda.tiles import GemmSchedule, Tiles

_SIDES = (4, 8, 16, 32, 64, 128)
_SLICES = (1, 2, 4, 8, 16)
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_MAX_STAGES = 5
_MAX_THREADS = 256
_MAX_LOADS = 16  # of one operand in one step, for each thread
_OTHER_REGISTERS = 28
_FULLEST = 0.8  # the share of the registers that an estimate may count on
_MAX_EARLY_REGISTERS = 24
_FINISHING_THREADS = 128
_STEP_INSTRUCTIONS = 16
_START_INSTRUCTIONS = 80
_PACKED_COLUMNS = 8  # a row of packed weights has a multiple of this


def pack_columns(weights: np.ndarray) -> np.ndarray:
    """Pad the rows of [..., K, N] matrices, for `packed_operand` to read."""
    padding = round_up(weights.shape[-1], _PACKED_COLUMNS) - weights.shape[-1]
    return np.pad(weights, [(0, 0)] * (weights.ndim - 1) + [(0, padding)])


def packed_operand(buffer: Buffer, matrices: int, depth: int, columns: int) -> MatrixOperand:
    return dense_operand(View.dense(buffer, (matrices, depth, round_up(columns, _PACKED_COLUMNS))))


def dense_operand(view: View) -> MatrixOperand:
    _, rows, columns = view.shape
    size = math.prod(view.shape) * view.buffer.dtype.size
    return MatrixOperand(
        view.buffer, (rows, columns), lambda *i: (view.offset(i), ALWAYS), columns, size
    )


@dataclass(frozen=True)
class _ThreadBlock:
    """The resources that a schedule's tile shapes take, whatever its stages and splits."""

    threads: int
    a: Staging
    b: Staging
    registers: int
    stage_bytes: int
    instructions: float  # of a thread in a step
    unit_cycles: float

    @property
    def is_async(self) -> bool:
        return self.a.is_async and self.b.is_async


@dataclass(frozen=True)
class Gemm:
    target: Target
    tiles: type[Tiles]
    matrices: int
    columns: int
    a: MatrixOperand
    b: MatrixOperand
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
    def _blocks(self) -> dict[tuple[int, ...], _ThreadBlock]:
        """Those that are worth trying, by the first six knobs."""
        tiles, blocks = self.tiles, {}
        least_rows, least_columns = tiles.unit_shapes[0]
        sides = (
            _sides(sizes.typical(self.rows), least_rows),
            _sides(self.columns, max(least_columns, _PACKED_COLUMNS)),
        )
        for rows, columns, unit, slices, each in itertools.product(
            *sides, tiles.unit_shapes, _SLICES, tiles.slice_depths
        ):
            knobs = (rows, columns, slices * each, *unit, slices)
            threads = self._threads(GemmSchedule(*knobs))
            is_least = each == tiles.slice_depths[0] and threads == WARP
            is_too_deep = slices * each >= max(2 * self.depth, tiles.slice_depths[0] + 1)
            if WARP <= threads <= _MAX_THREADS and (is_least or not is_too_deep):
                blocks[knobs] = self._block(GemmSchedule(*knobs))
        return {
            knobs: block
            for knobs, block in blocks.items()
            if max(block.a.loads, block.b.loads) <= _MAX_LOADS and self._spare_registers(block) >= 0
        }

    def _spare_registers(self, block: _ThreadBlock) -> float:
        return register_limit(self.target, block.threads) * _FULLEST - block.registers

    def _stores_per_thread(self, s: GemmSchedule) -> int:
        """How many vectors of C a thread stores."""
        passes, at_once = self._passes(s), self.sink.width * self._block_of(s).threads
        return passes * math.ceil(s.rows * s.columns / (passes * at_once))

    def _early_registers(self, s: GemmSchedule) -> int:
        """For the sink's loads, if there is room to start them before the steps; otherwise 0."""
        sink, stores = self.sink, self._stores_per_thread(s)
        needed = sink.width * (sink.column_loads + stores * sink.element_loads)
        room = min(self._spare_registers(self._block_of(s)), _MAX_EARLY_REGISTERS)
        return needed if s.splits == 1 and stores <= MAX_UNROLLED_TRIPS and needed <= room else 0

    def _threads(self, s: GemmSchedule) -> int:
        units = (s.rows // s.unit_rows) * (s.columns // s.unit_columns)
        return self.tiles.unit_threads * s.slices * units

    def _block(self, s: GemmSchedule) -> _ThreadBlock:
        tiles, threads = self.tiles, self._threads(s)
        a = Staging(self.a, (s.rows, s.depth), tiles.dtype, threads, self.target)
        b = Staging(self.b, (s.depth, s.columns), tiles.dtype, threads, self.target)
        registers = tiles.registers(s) + a.registers + b.registers + _OTHER_REGISTERS
        size = sum(map(math.prod, self._slot_shapes(s))) * tiles.dtype.size
        instructions, unit = tiles.step_cost(s, self._gpu)
        addressing = a.instructions + b.instructions + _STEP_INSTRUCTIONS + 2 * self.a.locating
        instructions += 2 * addressing  # integers go at half the rate
        return _ThreadBlock(threads, a, b, registers, size, instructions, unit + size / (4 * WARP))

    def _block_of(self, s: GemmSchedule) -> _ThreadBlock:
        """The schedule may be for the typical sizes, where loads can be wider."""
        knobs = s.rows, s.columns, s.depth, s.unit_rows, s.unit_columns, s.slices
        return self._blocks.get(knobs) or self._block(s)

    def _slot_shapes(self, s: GemmSchedule) -> tuple[tuple[int, int], ...]:
        a, b, _ = self.tiles.paddings
        return (s.rows, s.depth + a), (s.depth, s.columns + b)

    def _grid(self, s: GemmSchedule) -> tuple[int, int, int, int]:
        down, along = math.ceil(self.rows / s.rows), math.ceil(self.columns / s.columns)
        return s.splits, self.matrices, down, along

    def _steps(self, depth: int, splits: int) -> int:
        """Of each block."""
        return math.ceil(self.depth / (depth * splits))

    def space(self, splits_for_speed: bool) -> Iterator[GemmSchedule]:
        for knobs, block in self._blocks.items():
            whole = GemmSchedule(*knobs)
            tiles, all_steps = math.prod(self._grid(whole)), self._steps(whole.depth, 1)
            fitting = self._gpu.shared_bytes_per_block // block.stage_bytes
            # Loads that are staged through registers are only ever one step ahead.
            deepest = _MAX_STAGES if block.is_async else 2
            # A thread adds its terms one after another, so a long K must be split.
            terms = math.ceil(self.depth / whole.slices)
            run = math.ceil(serial_terms(terms) * whole.slices / whole.depth)  # steps
            fewest = math.ceil(all_steps / run)
            for splits in (fewest * factor for factor in _SPLITS):
                is_useful = splits_for_speed and tiles * splits <= 4 * self._gpu.multiprocessors
                if splits > fewest and not is_useful:
                    break
                steps = self._steps(whole.depth, splits)
                if math.ceil(all_steps / steps) == splits:
                    for stages in range(min(steps, 2), min(steps, deepest, fitting) + 1):
                        yield replace(whole, stages=stages, splits=splits)

    def cycles(self, s: GemmSchedule) -> float:
        gpu, block, steps = self._gpu, self._block_of(s), self._steps(s.depth, s.splits)
        grid, outputs = self._grid(s), s.rows * s.columns
        finishing = 2 + s.slices + (self.sink.instructions if s.splits == 1 else 0)
        moved = block.a.moved_bytes + block.b.moved_bytes
        # The loads of a step are waited for unless the steps before it take as long.
        issuing = block.instructions * max(block.threads / 128, 1)
        step_cycles = max(issuing, block.unit_cycles, cost.moving(moved))
        ahead = steps_ahead(steps, s.stages) if block.is_async else 1
        early = self._early_registers(s)
        waiting = max(cost.MEMORY_CYCLES / ahead - step_cycles, 0) * (steps - ahead)
        if s.splits == 1 and not early and self.sink.column_loads + self.sink.element_loads:
            waiting += (
                math.ceil(self._stores_per_thread(s) / cost.LOADS_IN_FLIGHT) * cost.MEMORY_CYCLES
            )
        a, b = self.a.stored_bytes, self.b.stored_bytes
        reloaded = cost.uncached(gpu, min(a, b)) * (grid[2 if a > b else 3] - 1)
        all_outputs = self.matrices * self.rows * self.columns
        cycles = cost.Grid(
            math.prod(grid),
            block.threads,
            _START_INSTRUCTIONS + steps * block.instructions + outputs / block.threads * finishing,
            cost.MEMORY_CYCLES + waiting + (steps + 2 * self._passes(s)) * 2 * cost.BARRIER_CYCLES,
            steps * moved + 4 * outputs,
            b + reloaded + cost.uncached(gpu, a + 4 * all_outputs * s.splits),
            steps * block.unit_cycles + outputs * s.slices / 16,
            block.registers + early,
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

    def write(self, k: GpuKernel, s: GemmSchedule) -> None:
        if s.splits == 1:
            self._write_blocks(k, s, lambda _: self.sink)
            return
        width = self.sink.width
        partial = k.scratch((s.splits, self.matrices, self.rows, self.columns))
        self._write_blocks(k, s, lambda split: Sink.into(partial, width, split))
        extents = (self.matrices, self.rows, self.columns // width)
        item = k.launch_each(math.prod(extents), _FINISHING_THREADS)
        matrix, row, vector = e.unravel(item, extents)
        at = (matrix, row, vector * width)
        self.sink.begin(k, *at)(total_of(k, partial, at, width))

    def _write_blocks(self, k: GpuKernel, s: GemmSchedule, sink_of: Callable[[Expr], Sink]) -> None:
        resources, grid = self._block_of(s), self._grid(s)
        block, thread = k.launch(math.prod(grid), resources.threads, self._register_cap(s))
        # Neighbouring blocks share a tile of the larger operand, so that it is read only once.
        if self.a.stored_bytes > self.b.stored_bytes:
            split, matrix, down, along = e.unravel(block, grid)
        else:
            split, matrix, along, down = e.unravel(block, (*grid[:2], grid[3], grid[2]))
        top, left, steps = down * s.rows, along * s.columns, self._steps(s.depth, s.splits)
        a, b = (k.shared((s.stages, *shape), self.tiles.dtype) for shape in self._slot_shapes(s))

        def first(step: Expr) -> Expr:
            return (split * steps + step) * s.depth

        stagers = (
            Stager(k, resources.a, thread, a, lambda step: (matrix, top, first(step))),
            Stager(k, resources.b, thread, b, lambda step: (matrix, first(step), left)),
        )
        pipeline, tiles = Pipeline(k, stagers, steps, s.stages), self.tiles(k, s, thread)
        team, shape = (
            Team(k, thread, resources.threads, resources.threads),
            (self.rows, self.columns),
        )
        origin = (matrix, top, left)
        finisher = Finisher(tiles, team, sink_of(split), origin, shape, self._passes(s))
        if self._early_registers(s):
            finisher.load_early()
        with pipeline.loop() as slot:
            tiles.multiply(a, b, slot)
        finisher.finish()

    def _register_cap(self, s: GemmSchedule) -> int:
        """Left to itself, the assembler may take so many that occupancy drops."""
        gpu, block = self._gpu, self._block_of(s)
        available = gpu.registers_per_multiprocessor // block.threads
        wanted = math.ceil(sizes.typical(math.prod(self._grid(s))) / gpu.multiprocessors)
        needed = math.ceil((block.registers + self._early_registers(s)) / _FULLEST)
        resident = min(wanted, available // round_up(needed, 8))
        return available // max(resident, 1) // 8 * 8

    def _passes(self, s: GemmSchedule) -> int:
        """In how many parts the sums go through shared memory."""
        size = 4 * s.slices * s.rows * (s.columns + self.tiles.paddings[2])
        room = max(s.stages * self._block_of(s).stage_bytes, self._gpu.shared_bytes_per_block // 2)
        return min(
            1 << (math.ceil(size / room) - 1).bit_length(), s.unit_rows // self.tiles.group_rows
        )


def _sides(extent: int, least: int) -> list[int]:
    """A block's sizes along one axis: none that half as much would do for, and none tiny."""
    enough = next((side for side in _SIDES if side >= max(extent, least)), _SIDES[-1])
    return [side for side in _SIDES if min(enough, 16) <= side <= enough]
