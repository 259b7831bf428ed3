"""Fused attention, with an online softmax, so that no score ever leaves the multiprocessor.

    grid over head of K and V, block of queries, part of V's channels, split:
        load Q into shared memory
        for step in the split's share of the keys, less any hidden: # causal.py
            load later steps' K and V into shared memory            # staging.py
            scores = Q · Kᵀ, scaled and masked                      # attention_warps.py
            raise each query's peak, and shrink its sums to match   # online_softmax.py
            sums += exp(scores - peak) · V
        merge the slices in shared memory, then the epilogue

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
from packager.ir.dtype import DType
from packager.ir.graph import Node, TensorType
from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.kernel.gpu.builder import GpuKernel
from packager.kernel.gpu.hardware import WARP, WIDEST_ACCESS, register_limit, round_up
from packager.kernel.gpu.team import Team
from packager.kernel.gpu.vectors import vector_width
from packager.kernel.lanes import lanes_of, packed
from packager.kernel.sums import MAX_UNBLOCKED_TERMS
from packager.kernel.vectorize import Emitter
from packager.topi.common.attention import AttentionTemplate
from packager.topi.cuda import cost
from packager.topi.cuda.attention_warps import WARPS, AttentionSchedule, Warp
from packager.topi.cuda.causal import VOTE_BYTES, CausalScreen
from packager.topi.cuda.epilogue import Epilogue
from packager.topi.cuda.online_softmax import OnlineSoftmax, Partials
from packager.topi.cuda.operands import ALWAYS, MatrixOperand, bytes_of
from packager.topi.cuda.staging import MAX_LOADS, Pipeline, Stager, Staging, stage_counts, stalls
from packager.topi.cuda.template import CudaTemplate
from packager.topi.operators.attention import ATTENTION, apply_ops
from packager.topi.template import Needs
from packager.topi.tensor import Position, Tensor

_LARGEST_HEAD = 256  # whose tiles fit any GPU's shared memory
_MOST_CHANNELS = 128  # of V in one block, whose sums fit the registers
_SPLITS = (1, 2, 4, 8, 16, 32)
_MAX_STAGES = 3
_MAX_THREADS = 256
_MERGING_THREADS = 128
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
        return cycles + cost.each_item(gpu, vectors, _MERGING_THREADS, merging, moved)

    def write_launches(self, k: GpuKernel, schedule: AttentionSchedule) -> None:
        _Launches(k, self, schedule).write()


class _Launches:
    def __init__(self, k: GpuKernel, template: Attention, s: AttentionSchedule) -> None:
        self.k, self.template, self.schedule = k, template, s
        self.matrices, self.rows = math.prod(template.batch), template.all_rows
        _, self.keys, _, self.channels = template.extents
        # A run with many queries does not split, as the partial results would need room.
        is_ranged = sizes.is_ranged(self.rows)
        is_few = sizes.indicator(self.rows <= s.rows) if is_ranged else 1
        self.is_split = is_few if s.splits > 1 else 0
        self.split_rows = s.rows if is_ranged else self.rows
        # Weights of up to 1 each could overflow a sum whose mean does not. Half cannot get there.
        is_half = template.warp.tiles.dtype is DType.FLOAT16
        self.halvings = 0 if is_half else sizes.upper(self.keys).bit_length()

    def write(self) -> None:
        k, s, width = self.k, self.schedule, self.template.epilogue.width
        if s.splits == 1:
            self._write_blocks(None)
            return
        shape = s.splits, self.matrices, self.split_rows
        partials = Partials(k.scratch((*shape, self.channels)), k.scratch((*shape, 2)))
        self._write_blocks(partials)
        extents = self.matrices, sizes.minimum(self.rows, self.split_rows), self.channels // width
        item = k.launch_each(self.is_split * math.prod(extents), _MERGING_THREADS)
        matrix, row, vector = e.unravel(item, extents)
        _, total, sums = partials.merged(k, (matrix, row), vector * width, width)
        self._store(matrix, row, vector * width, total, sums)

    def _write_blocks(self, partials: Partials | None) -> None:
        k, t, s = self.k, self.template, self.schedule
        splits, down = 1 + (s.splits - 1) * self.is_split, math.ceil(self.rows / s.rows)
        grid = self.matrices, down, t.parts, splits
        block, thread = k.launch(math.prod(grid), s.threads)
        matrix, down_tile, part, split = e.unravel(block, grid)
        if self._skips_steps:  # the longest blocks first
            down_tile = down - 1 - down_tile
        whole, shared = (math.ceil(self.keys / (s.keys * parts)) for parts in (1, s.splits))
        top, steps = down_tile * s.rows, shared * self.is_split + whole * (1 - self.is_split)
        steps = sizes.as_factor(steps) if sizes.is_ranged(self.is_split) else steps
        slots = [k.shared(shape, t.warp.tiles.dtype) for shape in t.slot_shapes(s)]
        stagings, zero, left = t.stagings(s), e.index(0), part * t.lengths[1]
        team = Team(k, thread, s.threads, s.threads)

        def first_key(step: Expr) -> Expr:
            return (split * steps + step) * s.keys

        queries = Stager(k, stagings[0], thread, slots[0], lambda _: (matrix, top, zero))
        queries.fetch(zero)
        stagers = [
            Stager(k, stagings[1], thread, slots[1], lambda step: (matrix, first_key(step), zero)),
            Stager(k, stagings[2], thread, slots[2], lambda step: (matrix, first_key(step), left)),
        ]
        pipeline = Pipeline(k, stagers, steps, s.stages)
        if not queries.is_async:
            queries.deposit(zero)
        warp = t.warp(k, s, thread, t.lengths[1])
        softmax = OnlineSoftmax(warp, self.halvings, t.sums_in_blocks)
        positions = [t.query(matrix, e.minimum(top + row, self.rows - 1)) for row in warp.rows]
        scale = self._scale()
        needed = None
        if self._skips_steps:
            screen = CausalScreen(
                warp,
                team,
                t.operands,
                matrix,
                lambda row: row // t.group + (self.keys - t.extents[0]),
                lambda row, key, x: self._masked(t.query(matrix, row), key, x * scale),
            )
            needed = screen.needed_steps(top, steps, e.equal(self.is_split, 0))
        with pipeline.loop(needed) as (step, slot):
            raw = warp.scores(slots[0], slots[1], slot, t.lengths[0])
            keys = [first_key(step) + key for key in warp.keys]
            scores = [
                [self._masked(at, key, x * scale) for key, x in zip(keys, row, strict=True)]
                for at, row in zip(positions, raw, strict=True)
            ]
            softmax.add(scores, slots[2], slot)
        k.release_shared()
        staged = Partials(k.shared(t.merging_shape(s)), k.shared((s.slices, s.rows, 2)))
        softmax.store(staged)
        k.barrier()
        self._finish(team, staged, (split, matrix, top, left), partials)

    @cached_property
    def _skips_steps(self) -> bool:
        s = self.schedule
        has_several = sizes.upper(self.rows) > s.rows and sizes.upper(self.keys) > s.keys
        return self.template.may_hide_keys and has_several and sizes.lower(self.is_split) == 0

    def _scale(self) -> Expr:
        """What Q and K are multiplied by."""
        t = self.template
        factor = Tensor(TensorType(DType.FLOAT32, ()), lambda _: e.const(1, DType.FLOAT32))
        for attribute in ("on_queries", "on_keys"):
            factor = apply_ops(factor, t.attrs[attribute], t.inputs)
        return Emitter.at(self.k).emit(factor[[0] * factor.rank])

    def _masked(self, query: Position, key: Expr, scores: Expr) -> Expr:
        """A vector of scores after their operators. Beyond the last key they are -inf."""
        k, t, width = self.k, self.template, scores.lanes
        if width > 1 and self._key_width % width:
            lanes = enumerate(lanes_of(scores))
            return packed([self._masked(query, key + n, score) for n, score in lanes])
        lane, nearest = e.axis(width), e.minimum(key // width, self.keys // width - 1) * width
        value, held = t.held_with_ops("on_scores", (*query, nearest + lane))
        with k.vectors(width):
            emitter = Emitter.at(k, {held: scores})
            result = (emitter.across(lane) if width > 1 else emitter).emit(value)
        return e.select(key < self.keys, e.splat(result, width), -math.inf)

    @cached_property
    def _key_width(self) -> int:
        """Of the vectors that the masks can be loaded in."""
        t = self.template
        position = tuple(map(e.variable, (*t.heads, *t.extents[:2])))
        value, held = t.held_with_ops("on_scores", position)
        return vector_width(value, position[-1], given=held)

    def _finish(
        self, team: Team, staged: Partials, origin: Sequence[Expr], partials: Partials | None
    ) -> None:
        k, (split, matrix, top, left), width = self.k, origin, self.template.epilogue.width
        extents = self.schedule.rows, min(self.channels, self.template.lengths[1]) // width
        for item, is_own in team.distribute(math.prod(extents)):
            row, vector = e.unravel(item, extents)
            channel = left + vector * width
            with k.when(is_own & (top + row < self.rows) & (channel < self.channels)):
                whole_row = e.assumed_below(top + row, self.rows)
                peak, total, sums = staged.merged(k, (row,), vector * width, width)
                if sizes.lower(self.is_split) == 0:
                    with k.when(e.equal(self.is_split, 0)):
                        self._store(matrix, whole_row, channel, total, sums)
                if partials:
                    with k.when(e.equal(self.is_split, 1)):
                        partials.store(k, (split, matrix, whole_row), channel, sums)
                        with k.when(e.equal(channel, 0)):
                            partials.store_scales(k, (split, matrix, whole_row), peak, total)

    def _store(self, matrix: Expr, row: Expr, channel: Expr, total: Expr, sums: Expr) -> None:
        t, query = self.template, self.template.query(matrix, row)
        factor = e.select(total > 0, 1 / total, math.nan)
        value, held = t.held_with_ops("on_weights", (*query, e.index(0)))
        factor = Emitter.at(self.k, {held: factor}).emit(value)
        result = e.select(e.equal(factor, 0), 0, sums * factor)
        plain = (*query, channel)
        t.epilogue.begin(self.k, tuple(plain[axis] for axis in t.attrs["perm"]), sums.lanes)(result)
