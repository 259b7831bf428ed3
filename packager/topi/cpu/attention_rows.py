"""Fused attention for one query at a time, as a decoder's token needs against its KV cache.

    parallel for heads that share their keys and values, query:
        scores[head, key] = Q · K               # dot products along the depth
        softmax over the keys
        output[head, channel] = scores · V      # micro-kernel, then the epilogue

It is bound by memory, so K and V are read where they lie, and once for all those heads. Vectors run
along the depth, then along the keys, then along the channels.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from packager.ir import sizes
from packager.ir.graph import Node
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr, Index
from packager.kernel.lanes import fold_lanes, lane_sums
from packager.kernel.maths.mathlib import decay
from packager.kernel.sums import BlockedSums, block_rounding
from packager.topi.cpu import cost
from packager.topi.cpu.attention import FEW_QUERIES, Attention, AttentionNest, larger
from packager.topi.cpu.epilogue import Epilogue
from packager.topi.cpu.gemm import FLOAT_BYTES, Accumulators, register_tile_shapes
from packager.topi.cpu.tile_output import store_tile
from packager.topi.cpu.tiles import each_group
from packager.topi.loops import each_vector
from packager.topi.template import Needs

_MAX_HEADS = 8
_SOFTMAX_CYCLES = 40  # for a vector of scores, with its sums across lanes
_PREFETCH_BYTES = 2048


@dataclass(frozen=True)
class RowSchedule:
    heads: int  # in a task, and the rows of the output's register tile
    value_vectors: int


class RowAttention(Attention):
    algorithm = "attention_rows"
    alternative_to = Attention

    @classmethod
    def needs(cls, node: Node) -> Needs | None:
        needs = Attention.needs(node)
        return needs if needs and sizes.lower(node.operands[0].shape[-2]) < FEW_QUERIES else None

    def space(self) -> Iterator[Any]:
        for vectors, most in register_tile_shapes(self.target, self.extents[3]):
            for heads in range(1, min(most, _MAX_HEADS) + 1):
                if self.group % heads == 0:
                    yield RowSchedule(heads, vectors)

    def cycles(self, schedule: Any) -> float:
        target, (queries, keys, depth, channels) = self.target, self.extents

        def step(vectors: int) -> float:
            return cost.step_cycles(target, schedule.heads, vectors, weights_in_l1=False)

        scoring = (schedule.heads + 1) * math.ceil(depth / target.lanes) / target.vector_pipes
        weighing = cost.across_columns(target, channels, schedule.value_vectors, step)
        arithmetic = keys * (scoring + weighing + schedule.heads * _SOFTMAX_CYCLES / target.lanes)
        tasks, stored = math.prod(self.heads) // schedule.heads * queries, self.cache_bytes
        reads = self.group // schedule.heads * queries
        # A task that finds its head in L2 hides no other's wait for memory.
        cold = (1 + (reads - 1) * cost.l2_misses(target, stored)) / reads
        waiting = cost.overlapped(arithmetic, stored / target.stream_bytes_per_cycle)
        each = cold * waiting + (1 - cold) * arithmetic
        return cost.in_tasks(tasks * each, tasks, self.threads)

    def rounding(self, schedule: Any) -> Hashable:
        return block_rounding(schedule, self.ranged.extents[1])

    def write(self, k: Kernel, schedule: Any) -> None:
        _RowNest(k, self, schedule).write()


class _RowNest(AttentionNest):
    def __init__(self, k: Kernel, template: Attention, schedule: RowSchedule) -> None:
        super().__init__(k, template)
        self.rows, self.value_width = schedule.heads, schedule.value_vectors * k.lanes
        *outer, heads = template.heads or (1,)
        group = template.group
        *self.batch, self.source, self.part, self.query = k.parallel(
            *outer, heads // group, group // self.rows, self.queries
        )
        self.vectors = math.ceil(self.keys / k.lanes)
        self.scaled_queries = k.scratch((self.rows, math.ceil(self.depth / k.lanes) * k.lanes))
        self.products = k.scratch((self.rows, k.lanes, k.lanes))
        self.scores = k.scratch((self.rows, self.vectors * k.lanes))

    def _head(self, row: Index = 0) -> tuple[Expr, ...]:
        number = self.source * self.template.group + self.part * self.rows + row
        return (*self.batch, number)[: len(self.template.heads)]

    def write(self) -> None:
        k, queries = self.k, self.with_ops("on_queries", self.template.inputs[0])
        with k.loop(self.rows) as row:
            for start, lane in each_vector(k, self.depth):
                value = self.run(queries, (*self._head(row), self.query, start), -1, lane.payload)
                k.store(self.scaled_queries.buffer, self.scaled_queries.offset((row, start)), value)
        with k.loop(self.vectors) as vector:
            self._score(vector * k.lanes)
        with k.loop(self.rows) as row:
            self._softmax(row)
        self._weigh_values()

    def _prefetch_row(self, slot: int, key: Expr, length: int) -> None:
        ahead = key + math.ceil(_PREFETCH_BYTES / (length * FLOAT_BYTES))
        for start in range(0, length, self.k.target.cache_line // FLOAT_BYTES):
            self.prefetch(slot, self._head(), *((start, ahead) if slot == 1 else (ahead, start)))

    def _score(self, first: Expr) -> None:
        """Of a vector of keys. Lanes past the last key repeat it."""
        k, queries, products = self.k, self.scaled_queries, self.products
        with k.loop(k.lanes) as lane:
            key = e.minimum(first + lane, self.keys - 1)
            self._prefetch_row(1, key, self.depth)
            # The values too, since weighing them is too quick to hide their wait.
            for channel in range(0, self.channels, k.target.cache_line // FLOAT_BYTES):
                self.prefetch(2, self._head(), key, channel, level=2)
            totals = [k.local(k.vector(0)) for _ in range(self.rows)]
            for start, counts in each_group(k, self.depth, 8 * k.lanes):
                for n, count in enumerate(counts):
                    at = start + n * k.lanes
                    run = self.run(self.key_tensor, (*self._head(), at, key), -2, count)
                    for row, total in enumerate(totals):
                        query = k.load(queries.buffer, queries.offset((row, at)), k.lanes)
                        summed = e.fma(run, query, k.get(total))
                        if count < k.lanes:  # a scale may have made NaN of the other lanes
                            summed = e.select(e.iota(k.lanes) < count, summed, k.get(total))
                        k.set(total, summed)
            for row, total in enumerate(totals):
                k.store(products.buffer, products.offset((row, lane, 0)), k.get(total))
        with k.loop(self.rows) as head:
            square = [
                k.load(products.buffer, products.offset((head, n, 0)), k.lanes)
                for n in range(k.lanes)
            ]
            k.store(self.scores.buffer, self.scores.offset((head, first)), lane_sums(square))

    def _softmax(self, row: Expr) -> None:
        k = self.k

        def get(first: Expr) -> Expr:
            return k.load(self.scores.buffer, self.scores.offset((row, first)), k.lanes)

        def put(first: Expr, value: Expr) -> None:
            k.store(self.scores.buffer, self.scores.offset((row, first)), value)

        def with_ops(attribute: str, first: Expr, lane: Expr, value: Expr) -> Expr:
            position = (*self._head(row), self.query, first + lane)
            return self.held_with_ops(attribute, position, lane, value)

        highest = k.local(k.vector(-math.inf))
        for first, lane in each_vector(k, self.keys):
            score = with_ops("on_scores", first, lane, get(first))
            if lane.payload != k.lanes:
                score = e.select(e.iota(k.lanes) < lane.payload, score, -math.inf)
            put(first, score)
            k.set(highest, larger(score, k.get(highest)))
        peak, total = fold_lanes("max", k.get(highest)), k.local(k.vector(0))
        blocks = BlockedSums(k, [total], self.vectors)
        with k.loop(self.vectors) as vector:
            power = decay(get(vector * k.lanes) - peak)
            put(vector * k.lanes, power)
            k.set(total, k.get(total) + power)
            blocks.count(1)
        factor = k.get(k.local(1 / fold_lanes("sum", blocks.total(total))))
        for first, lane in each_vector(k, self.keys):
            put(first, with_ops("on_weights", first, lane, get(first) * factor))

    def _weigh_values(self) -> None:
        k, perm = self.k, self.template.attrs["perm"]
        epilogue = Epilogue(k, self.template.workload, len(perm) - 1)

        def write_tile(start: Expr, counts: Sequence[int]) -> None:
            def position(row: Index, channel: Index) -> Sequence[Index]:
                plain = (*self._head(row), self.query, start + channel)
                return [plain[axis] for axis in perm]

            def value(n: int, key: Expr) -> Expr:
                if n == 0:  # whole rows, so that later tiles find theirs in the cache
                    self._prefetch_row(2, key, self.channels)
                at = (*self._head(), key, start + n * k.lanes)
                return self.run(self.value_tensor, at, -1, counts[n])

            acc = Accumulators(k, self.rows, len(counts), self.keys)
            weight = lambda row, key: (self.scores.buffer, self.scores.offset((row, key)))
            acc.accumulate(self.keys, weight, value, None)
            store_tile(k, epilogue, acc, counts, position)

        for start, counts in each_group(k, self.channels, self.value_width):
            write_tile(start, counts)
