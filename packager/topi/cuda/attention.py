"""Fused attention, with an online softmax, so that no score ever leaves the multiprocessor.

The heads that share K and V are rows of one block, so a cache is read once. A decoder's token has
too few rows for a GPU. So the keys can be split too: among a block's warps, and among blocks.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from packager.ir import sizes
from packager.ir.graph import Node
from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.kernel.gpu.builder import GpuKernel
from packager.kernel.gpu.hardware import WARP, WIDEST_ACCESS, register_limit, round_up
from packager.kernel.sums import MAX_UNBLOCKED_TERMS
from packager.topi.common.attention import AttentionTemplate
from packager.topi.cuda import cost
from packager.topi.cuda.attention_launches import MERGING_THREADS, AttentionLaunches
from packager.topi.cuda.attention_warps import WARPS, AttentionSchedule, Warp
from packager.topi.cuda.causal import VOTE_BYTES
from packager.topi.cuda.epilogue import Epilogue
from packager.topi.cuda.operands import ALWAYS, MatrixOperand, bytes_of
from packager.topi.cuda.staging import MAX_LOADS, Staging, stage_counts, stalls
from packager.topi.cuda.template import CudaTemplate
from packager.topi.operators.attention import ATTENTION
from packager.topi.template import Needs
from packager.topi.tensor import Position

_LARGEST_HEAD = 256  # whose tiles fit any GPU's shared memory
_MOST_CHANNELS = 128  # of V in one block, whose sums fit the registers
_SPLITS = (1, 2, 4, 8, 16, 32)
_MAX_STAGES = 3
_MAX_THREADS = 256
_OTHER_REGISTERS = 56
_FULLEST = 0.85  # the share of the registers that an estimate may count on
_SOFTMAX_CYCLES = 200  # of a step's chain of shuffles and exponentials


def _only_clears_rows(node: Node) -> bool:
    """Whether the operators on the weights at most zero whole rows, such as those of NaN.

    They can then wait for a row's final factor. A weight is not known until the last key.
    """

    def is_zero(slot: int) -> bool:
        data = node.operands[slot].data if slot >= 0 else None
        return data is not None and not data.any()

    def is_by_row(slot: int) -> bool:
        return slot < 0 or node.operands[slot].shape[-1:] in ((), (1,))

    return all(
        op == "IsNaN" or (op == "Where" and is_zero(slots[1]) and slots[2] < 0)
        for op, _, slots in node.attrs["on_weights"]
    ) and all(is_by_row(slots[0]) for _, _, slots in node.attrs["on_weights"])


class Attention(CudaTemplate[AttentionSchedule], AttentionTemplate[AttentionSchedule]):
    algorithm = "attention_cuda"

    @classmethod
    def needs(cls, node: Node) -> Needs | None:
        if node.op != ATTENTION:
            return None
        (q, k, v, *_), attrs = node.operands, node.attrs
        # The scores take Q's and K's scales, which rules out a reciprocal.
        scalings = (*attrs["on_queries"], *attrs["on_keys"])
        if any(op == "Div" and operands[0] != -1 for op, _, operands in scalings):
            return None
        if max(q.shape[-1], v.shape[-1]) > _LARGEST_HEAD or not _only_clears_rows(node):
            return None
        axes = {0: len(q.shape) - 1, 1: len(k.shape) - 2, 2: len(v.shape) - 1}
        return Needs(len(node.output.shape) - 1, axes)

    @cached_property
    def warp(self) -> type[Warp]:
        return WARPS[self.tiles_for(range(3))]

    @cached_property
    def epilogue(self) -> Epilogue:
        return Epilogue(self.workload, len(self.heads) + 1, self.extents[3], lambda raw, _: raw)

    @cached_property
    def batch(self) -> tuple[int, ...]:
        """The extents that pick a head of K and V."""
        return (*self.heads[:-1], *(n // self.group for n in self.heads[-1:]))

    @property
    def all_rows(self) -> int:
        """That meet one head of K and V."""
        return self.extents[0] * self.group

    def query(self, matrix: Expr, row: Expr) -> Position:
        """The position of a row among the heads and the queries."""
        source = e.unravel(matrix, self.batch)
        head = (each * self.group + row % self.group for each in source[-1:])
        return *source[:-1], *head, row // self.group

    @property
    def parts(self) -> int:
        """The blocks that share V's channels. Each works out all the scores."""
        return math.ceil(self.extents[3] / _MOST_CHANNELS)

    @cached_property
    def lengths(self) -> tuple[int, int]:
        """Of a block's row of Q or K, and of V, as the instructions take them."""
        depth_step = 2 * WIDEST_ACCESS // self.warp.tiles.dtype.size
        _, _, depth, channels = self.extents
        own = math.ceil(channels / self.parts)
        return round_up(depth, depth_step), round_up(own, self.warp.channel_step)

    def _operand(self, slot: int) -> MatrixOperand:
        view, (_, keys, depth, channels) = self.view(slot), self.extents
        length = channels if slot == 2 else depth

        def locate(matrix: Expr, row: Expr, column: Expr) -> tuple[Expr, Expr]:
            source = e.unravel(matrix, self.batch)
            at = (
                (*self.query(matrix, row), column),
                (*source, column, row),
                (*source, row, column),
            )
            return view.offset(at[slot][-len(view.shape) :]), ALWAYS

        run = length if view.strides[-2 if slot == 1 else -1] == 1 else 1
        shape = keys if slot else self.all_rows, length
        return MatrixOperand(view.buffer, shape, locate, run, bytes_of(view))

    @cached_property
    def operands(self) -> list[MatrixOperand]:
        return list(map(self._operand, range(3)))

    def stagings(self, s: AttentionSchedule) -> list[Staging]:
        """Of Q, K and V."""
        depth, channels = self.lengths
        shapes = (s.rows, depth), (s.keys, depth), (s.keys, channels)
        return [
            Staging(operand, shape, self.warp.tiles.dtype, s.threads, self.target)
            for operand, shape in zip(self.operands, shapes, strict=True)
        ]

    def slot_shapes(self, s: AttentionSchedule) -> list[tuple[int, int, int]]:
        padding = WIDEST_ACCESS // self.warp.tiles.dtype.size
        depth, channels = (length + padding for length in self.lengths)
        return [(1, s.rows, depth), (s.stages, s.keys, depth), (s.stages, s.keys, channels)]

    def merging_shape(self, s: AttentionSchedule) -> tuple[int, int, int]:
        return s.slices, s.rows, self.warp.tiles.padded_sums(self.lengths[1])

    def _shared_bytes(self, s: AttentionSchedule) -> int:
        tiles = sum(map(math.prod, self.slot_shapes(s))) * self.warp.tiles.dtype.size
        slices, rows, channels = self.merging_shape(s)
        extra = self.warp.extra_bytes(s) + VOTE_BYTES * self.ranged.may_hide_keys
        return max(tiles + extra, 4 * slices * rows * (channels + 2))

    @property
    def sums_in_blocks(self) -> bool:
        """Whether a step's terms are added up by themselves. Narrow factors round more anyway."""
        is_long = sizes.upper(self.ranged.extents[1]) > MAX_UNBLOCKED_TERMS
        return is_long and self.warp.tiles.unit_threads == 1

    def _registers(self, s: AttentionSchedule) -> int:
        outputs = self.lengths[1] * (1 + self.sums_in_blocks)
        own = s.unit_rows * (outputs + 2 * s.slice_keys + 6 * self.warp.row_lanes) // WARP
        return own + sum(each.registers for each in self.stagings(s)[1:]) + _OTHER_REGISTERS

    def _judged_steps(self, s: AttentionSchedule) -> int:
        """Of each block. A token's cache goes on to fill up."""
        queries, keys, _, _ = self.extents
        if queries == 1:
            keys = (keys + sizes.upper(self.ranged.extents[1])) // 2
        return math.ceil(keys / (s.keys * s.splits))

    def space(self) -> Iterator[AttentionSchedule]:
        ranged, warp, rows = self.ranged, self.warp, self.all_rows
        keys = sizes.upper(ranged.extents[1])
        knobs = itertools.product(warp.unit_rows, (1, 2, 4, 8), warp.slice_keys, (1, 2, 4))
        for unit_rows, down, slice_keys, slices in knobs:
            s = AttentionSchedule(down * unit_rows, slices * slice_keys, unit_rows, slices)
            # Up to four warps are worth having just to share the loads.
            is_too_tall = s.rows >= 2 * rows and (unit_rows > warp.unit_rows[0] or s.threads > 128)
            is_too_long = s.keys >= 2 * keys and s.keys > warp.slice_keys[0]
            if s.threads > _MAX_THREADS or is_too_tall or is_too_long:
                continue
            stagings = ranged.stagings(s)[1:]
            room = register_limit(self.target, s.threads) * _FULLEST
            is_least = (unit_rows, down, s.keys) == (warp.unit_rows[0], 4, warp.slice_keys[0])
            is_light = max(each.loads for each in stagings) <= MAX_LOADS
            if is_least or (is_light and ranged._registers(s) <= room):
                yield from self._pipelined(s, stagings, math.ceil(keys / s.keys))

    def _pipelined(
        self, s: AttentionSchedule, stagings: Sequence[Staging], all_steps: int
    ) -> Iterator[AttentionSchedule]:
        blocks = math.prod(self.batch) * self.parts * math.ceil(self.all_rows / s.rows)
        has_ranged_rows = sizes.is_ranged(self.ranged.all_rows)
        may_split = self.all_rows <= s.rows or not has_ranged_rows
        for splits in _SPLITS:
            is_useful = splits <= all_steps and blocks * splits <= 4 * self.gpu.multiprocessors
            if splits > 1 and not (may_split and is_useful):
                break
            split = replace(s, splits=splits)
            most = all_steps if has_ranged_rows else math.ceil(all_steps / splits)
            for stages in stage_counts(self._judged_steps(split), most, stagings, _MAX_STAGES):
                staged = replace(split, stages=stages)
                if self._shared_bytes(staged) <= self.gpu.most_shared_bytes:
                    yield staged

    def cycles(self, s: AttentionSchedule) -> float:
        gpu, steps, (depth, channels) = self.gpu, self._judged_steps(s), self.lengths
        q, *stagings = self.stagings(s)
        products = [
            self.warp.tiles.step_cost(g, gpu) for g in self.warp.as_gemms(s, depth, channels)
        ]
        multiplying, unit = map(sum, zip(*products, strict=True))
        scoring = s.slice_keys * (7 + 3 * len(self.attrs["on_scores"]))
        softmax = s.unit_rows * (scoring + channels + 12 * self.warp.row_lanes) / WARP
        instructions = multiplying + softmax + 2 * sum(each.instructions for each in stagings)
        moved = sum(each.moved_bytes for each in stagings)
        step_cycles = max(instructions * max(s.threads / 128, 1), unit, cost.moving(moved))
        waiting = stalls(steps, s.stages, stagings, step_cycles)
        waiting += cost.MEMORY_CYCLES + (steps + 1) * (_SOFTMAX_CYCLES + 2 * cost.BARRIER_CYCLES)
        merging = s.rows * channels / s.threads * (3 + 4 * s.slices + self.epilogue.operations)
        matrices = math.prod(self.batch)
        cycles = cost.Grid(
            s.splits * matrices * self.parts * math.ceil(self.all_rows / s.rows),
            s.threads,
            100 + 2 * q.instructions + steps * instructions + merging,
            waiting,
            q.moved_bytes + steps * moved,
            sum(each.operand.stored_bytes for each in stagings),
            steps * unit,
            self._registers(s),
            self._shared_bytes(s),
        ).cycles(gpu)
        if s.splits == 1:
            return cycles
        width = self.epilogue.width
        vectors = matrices * self.all_rows * self.extents[3] // width
        merging, moved = 40 + s.splits * (8 + width), 4 * width * (s.splits + 1)
        return cycles + cost.each_item(gpu, vectors, MERGING_THREADS, merging, moved)

    def write_launches(self, k: GpuKernel, schedule: AttentionSchedule) -> None:
        AttentionLaunches(k, self, schedule).write()
