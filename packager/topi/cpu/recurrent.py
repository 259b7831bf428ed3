"""LSTM, GRU and RNN, with each time step's states × R as a GEMM over a block of sequences.

The operator's definition has the loops and the gates. Time steps depend on each other, so only
directions and blocks of sequences run in parallel, and each task reads all of R in every step.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from packager.ir.dtype import DType
from packager.ir.graph import Node
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr
from packager.kernel.memory import Buffer, View
from packager.kernel.sums import block_rounding
from packager.topi.cpu import cost
from packager.topi.cpu.gemm import FLOAT_BYTES, Accumulators, padded_stride, register_tile_shapes
from packager.topi.cpu.panels import PackedPanels, PanelPrefetcher, PanelReader, pack_panels
from packager.topi.cpu.tiles import each_group, each_tile, halvings, tile_runs, tile_sizes
from packager.topi.operators.recurrent import Recurrence, SequenceBlock
from packager.topi.template import Needs, Template
from packager.topi.window import WindowAxis

_R = 2  # the input's slot
_MAX_BLOCK = 64
_GATE_CYCLES = 20  # for a vector of one gate
_SHARED_CACHE_SPEEDUP = 4  # over streaming from memory: R stays in the last-level cache


@dataclass(frozen=True)
class RecurrentSchedule:
    rows: int  # of the register tile; each is one sequence
    vectors: int
    block: int  # sequences in a task


class Recurrent(Template[RecurrentSchedule]):
    algorithm = "recurrent"
    tasks_repeat_work = True

    @classmethod
    def needs(cls, node: Node) -> Needs | None:
        if node.op not in ("LSTM", "GRU", "RNN"):
            return None
        (_, w, r), y = node.inputs[:3], node.output
        applies = w is None and r is not None and r.data is not None and y.type.size
        if not applies or y.dtype is not DType.FLOAT32:
            return None
        return Needs(len(y.shape) - 1, packed_input=_R)

    @cached_property
    def _recurrence(self) -> Recurrence:
        recurrence = self.workload.define()
        assert isinstance(recurrence, Recurrence)
        return recurrence

    @property
    def _size(self) -> int:
        return self.view(_R).shape[2]

    @property
    def flops(self) -> int:
        layer = self._recurrence.layer
        return 2 * layer.steps * layer.batch * layer.r.size

    def pack(self, weights: np.ndarray) -> np.ndarray:
        """A matrix for each gate of each direction."""
        return pack_panels(weights.reshape(-1, self._size, self._size), self.target)

    def space(self) -> Iterator[RecurrentSchedule]:
        for block in halvings(self._recurrence.layer.batch):
            for vectors, most in register_tile_shapes(self.target, self._size):
                choices = tile_sizes(block, most) if block <= _MAX_BLOCK else []
                for rows in choices[len(choices) // 2 :]:
                    yield RecurrentSchedule(rows, vectors, block)

    def cycles(self, schedule: RecurrentSchedule) -> float:
        target, layer, size = self.target, self._recurrence.layer, self._size
        block = min(schedule.block, layer.batch)
        tiles, weights = math.ceil(block / schedule.rows), layer.gates * size * size * FLOAT_BYTES
        reused = weights if tiles == 1 else schedule.vectors * target.lanes * size * FLOAT_BYTES

        def tile_cycles(count: int) -> float:
            step = cost.step_cycles(target, block / tiles, count, reused < 0.6 * target.l1_bytes)
            return size * step + block / tiles * count * _GATE_CYCLES

        arithmetic = tiles * cost.across_columns(target, size, schedule.vectors, tile_cycles)
        rate = _SHARED_CACHE_SPEEDUP * target.stream_bytes_per_cycle
        memory = weights * cost.l2_misses(target, weights) / rate
        tasks = layer.r.shape[0] * math.ceil(layer.batch / schedule.block)
        work = tasks * layer.steps * cost.overlapped(layer.gates * arithmetic, memory)
        return cost.in_tasks(work, tasks, self.threads)

    def rounding(self, schedule: RecurrentSchedule) -> Hashable:
        return block_rounding((schedule.rows, schedule.vectors), self._size)

    def write(self, k: Kernel, schedule: RecurrentSchedule) -> None:
        row, multiply = padded_stride(k.target, self._size), partial(self._multiply, schedule)
        self._recurrence.write_blocks(k, self.workload.output_views, schedule.block, row, multiply)

    def _multiply(
        self, schedule: RecurrentSchedule, block: SequenceBlock, source: View, gates: range
    ) -> None:
        k, size, sums, x = block.k, self._size, block.products, self.view(0)
        panels = PackedPanels(k, self.view(_R).buffer, size, size)
        runs = tile_runs(WindowAxis(block.count, steps=block.count), schedule.rows)
        width, tiles = schedule.vectors * k.lanes, math.ceil(schedule.block / schedule.rows)
        overflows = block.layer.gates * size * size * FLOAT_BYTES > k.target.l2_bytes / 2
        groups = math.ceil(size / width)
        prefetches = overflows and tiles > 1  # a lone tile streams R, with no loads to spare
        # Every other step goes backwards, and so starts with what the last one left in cache.
        backwards = block.step % 2 if overflows else e.index(0)

        def place(number: Expr) -> tuple[Expr, Expr]:
            last = len(gates) * groups - 1
            turned = e.clamp(e.select(backwards > 0, last - number, number), 0, last)
            return gates.start + turned // groups, turned % groups

        def state(start: Expr, row: int, unit: Expr) -> tuple[Buffer, Expr]:
            return source.buffer, source.offset((start + row, unit))

        with k.loop(len(gates) * groups) as number:
            (gate, group), (next_gate, next_group) = place(number), place(number + 1)
            first, panel = block.direction * block.layer.gates, k.target.panel
            next_column = (next_group * width + panel - 1) // panel * panel
            following = panels.offset(first + next_gate, next_column)
            prefetcher = PanelPrefetcher(panels, following, width * size, tiles * size)
            for column, counts in each_group(k, size, width, group):
                for start, run in each_tile(k, runs):
                    acc = Accumulators(k, run.size, len(counts), size)
                    a, b = partial(state, start), PanelReader(panels, first + gate, column)
                    cells = list(itertools.product(range(run.size), range(len(counts))))
                    for row, n in cells:  # what the gates will add has left the cache
                        position = block.projected_at(start + row, gate, column + n * k.lanes)
                        k.prefetch(x.buffer, x.offset(position))
                    acc.accumulate(size, a, b, prefetcher if prefetches else None)
                    for row, n in cells:
                        at = sums.offset((start + row, gate, column + n * k.lanes))
                        k.store(sums.buffer, at, acc.get(row, n))
