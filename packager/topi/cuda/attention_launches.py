"""The launches of a fused attention: its blocks, and then the merge of any splits.

grid over head of K and V, block of queries, part of V's channels, split:
    load Q into shared memory
    for step in the split's share of the keys, less any hidden: # causal.py
        load later steps' K and V into shared memory            # staging.py
        scores = Q · Kᵀ, scaled and masked                      # attention_warps.py
        raise each query's peak, and shrink its sums to match   # online_softmax.py
        sums += exp(scores - peak) · V
    merge the slices in shared memory, then the epilogue
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.ir.graph import TensorType
from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.kernel.gpu.builder import GpuKernel
from packager.kernel.gpu.team import Team
from packager.kernel.gpu.vectors import vector_width
from packager.kernel.lanes import lanes_of, packed
from packager.kernel.vectorize import Emitter
from packager.topi.cuda.attention_warps import AttentionSchedule
from packager.topi.cuda.causal import CausalScreen
from packager.topi.cuda.online_softmax import OnlineSoftmax, Partials
from packager.topi.cuda.staging import Pipeline, Stager
from packager.topi.operators.attention import apply_ops
from packager.topi.tensor import Position, Tensor

if TYPE_CHECKING:
    from packager.topi.cuda.attention import Attention

MERGING_THREADS = 128


class AttentionLaunches:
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
        item = k.launch_each(self.is_split * math.prod(extents), MERGING_THREADS)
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
