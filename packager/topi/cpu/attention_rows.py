"""Fused attention for one query at a time, as a decoder's token needs against its KV cache.

    parallel for heads that share their keys and values, span of keys, query:
        scores[head, key] = Q · K               # a tile of dot products along the depth
        softmax over the keys
        for block of keys:
            output[head, channel] += scores · V # micro-kernel, and at last the epilogue
    merge the spans, if there are several       # key_spans.py

It is bound by memory, so K and V are read where they lie, and once for all those heads. Vectors run
along the depth, then along the keys, then along the channels.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.ir.graph import Node
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr, Index
from packager.kernel.lanes import fold_lanes, lane_sums
from packager.kernel.maths.mathlib import decay
from packager.kernel.memory import Buffer
from packager.kernel.sums import MAX_UNBLOCKED_TERMS, BlockedSums
from packager.kernel.vectorize import Emitter
from packager.topi.cpu import cost
from packager.topi.cpu.attention import FEW_QUERIES, Attention, AttentionNest, larger
from packager.topi.cpu.epilogue import Epilogue, interleave
from packager.topi.cpu.gemm import FLOAT_BYTES, Accumulators, register_tile_shapes
from packager.topi.cpu.key_spans import SpanResults, span_count
from packager.topi.cpu.tile_output import store_tile
from packager.topi.cpu.tiles import each_group
from packager.topi.loops import each_vector
from packager.topi.operators.attention import repeated_heads
from packager.topi.template import Needs
from packager.topi.tensor import Tensor, from_view

_MAX_HEADS = 8
_SOFTMAX_CYCLES = 40  # for a vector of scores, with its sums across lanes
_KEYS_AHEAD = 256  # floats of K, by which it is prefetched
_MAX_TILE_KEYS = 4  # as many as the narrowest vector has lanes
_UNROLLED_VECTORS = 8  # of the depth
_KEY_BLOCK = 16  # whose values stay in L1 for all tiles of channels
_LEAST_SCALE = 2.0**-8
_LOWEST = float(np.finfo(np.float32).min)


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
        return cost.in_tasks(tasks * each, tasks * span_count(self), self.threads)

    def rounding(self, schedule: Any) -> Hashable:
        return None

    def write(self, k: Kernel, schedule: Any) -> None:
        _RowNest(k, self, schedule).write()


class _RowNest(AttentionNest):
    def __init__(self, k: Kernel, template: Attention, schedule: RowSchedule) -> None:
        super().__init__(k, template)
        self.rows, self.value_width = schedule.heads, schedule.value_vectors * k.lanes
        *outer, heads = template.heads or (1,)
        group, spans = template.group, span_count(template)
        *self.batch, self.source, self.span, self.part, self.query = k.parallel(
            *outer, heads // group, spans, group // self.rows, self.queries
        )
        self.results = None if spans == 1 else SpanResults(k, template)
        self.is_split = e.index(spans) > 1
        self.vectors = math.ceil(self.keys / k.lanes)
        self.first_vector, self.end_vector = (
            e.assumed_below((self.span + n) * self.vectors // spans, self.vectors + n)
            for n in (0, 1)
        )
        self.first_key = self.first_vector * k.lanes
        self.end_key = e.minimum(self.end_vector * k.lanes, self.keys)
        # The scores' register tile: with it, a vector of each query and one of a key.
        room = (k.target.registers - 1 - (not k.target.has_fma)) // self.rows - 1
        self.tile_keys = min(1 << max(room, 1).bit_length() - 1, _MAX_TILE_KEYS)
        self.scaled_queries = k.scratch((self.rows, math.ceil(self.depth / k.lanes) * k.lanes))
        self.products = k.scratch((self.rows, k.lanes // self.tile_keys, k.lanes))
        self.scores = k.scratch((self.rows, self.vectors * k.lanes))
        self.sums = k.scratch((self.rows, math.ceil(self.channels / k.lanes) * k.lanes))
        self.key_block = max(_KEY_BLOCK, math.ceil(sizes.upper(self.keys) / MAX_UNBLOCKED_TERMS))

    def _head(self, row: Index = 0) -> tuple[Expr, ...]:
        number = self.source * self.template.group + self.part * self.rows + row
        return (*self.batch, number)[: len(self.template.heads)]

    def write(self) -> None:
        k = self.k
        if not self.results:
            self._write_task()
            return
        with k.when(~k.is_merge):
            with k.when(self.is_split):
                k.ask_for_merge()
            self._write_task()
        with k.when(k.is_merge):
            self.results.merge()

    def _write_task(self) -> None:
        k, template = self.k, self.template
        queries = self.with_ops("on_queries", template.inputs[0])
        if self._only_scales_keys():  # as the queries are fewer, they take the scale
            queries = self.with_ops("on_keys", queries)
            self.key_tensor = repeated_heads(template.inputs[1], template.group)
        self._prefetch(1, self.first_key, 0, _KEYS_AHEAD)
        with k.loop(self.rows) as row:
            for start, lane in each_vector(k, self.depth):
                value = self.run(queries, (*self._head(row), self.query, start), -1, lane.payload)
                k.store(self.scaled_queries.buffer, self.scaled_queries.offset((row, start)), value)
        with k.loop(self.end_vector, self.first_vector) as vector:
            self._score(vector * k.lanes)
        with k.loop(e.minimum(e.index(self.keys), _KEY_BLOCK)) as key:
            self._prefetch(2, self.first_key + key, 0, self.channels)
        self._softmax()
        self._weigh_values()

    def _only_scales_keys(self) -> bool:
        """By one constant, which is too close to 1 to take a query out of float32's range."""
        template = self.template
        match template.attrs["on_keys"]:
            case [("Mul", _, (-1, slot) | (slot, -1))] if slot >= 0:
                factor = template.workload.inputs[template.argument(slot)]
                is_plain = len(factor.type.shape) <= template.inputs[0].rank
                if factor.scalar and factor.type.dtype is DType.FLOAT32 and is_plain:
                    return bool(_LEAST_SCALE <= np.frombuffer(factor.scalar, np.float32)[0] <= 1)
        return False

    def _prefetch(self, slot: int, key: Index, start: Index, count: int) -> None:
        """The lines that begin among so many floats, counted on from that key's row of K or V.

        They go in the order of memory and a few at a time, or the hardware's prefetcher stops.
        """
        line, length = self.k.target.cache_line // FLOAT_BYTES, self.template.extents[slot + 1]
        _, known = e.linear_form(e.index(start))
        for within in range(-known % line, count, line):
            row, column = key + (start + within) // length, (start + within) % length
            self.prefetch(slot, self._head(), *((column, row) if slot == 1 else (row, column)))

    def _score(self, first: Expr) -> None:
        """Of a vector of keys. Lanes past the last key repeat it."""
        k, queries, products = self.k, self.scaled_queries, self.products
        rows, tiles = range(self.rows), k.lanes // self.tile_keys
        with k.loop(tiles) as tile:
            keys = [first + tile * self.tile_keys + n for n in range(self.tile_keys)]
            totals = [[k.local(k.vector(0)) for _ in keys] for _ in rows]
            for start, counts in each_group(k, self.depth, _UNROLLED_VECTORS * k.lanes):
                for n, count in enumerate(counts):
                    at = start + n * k.lanes
                    self._prefetch(1, keys[0], _KEYS_AHEAD + at * len(keys), count * len(keys))
                    of_rows = [
                        k.reload(queries.buffer, queries.offset((row, at)), k.lanes) for row in rows
                    ]
                    for number, key in enumerate(keys):
                        position = (*self._head(), at, e.minimum(key, self.keys - 1))
                        run = self.run(self.key_tensor, position, -2, count)
                        for query, of_keys in zip(of_rows, totals, strict=True):
                            earlier = k.get(of_keys[number])
                            summed = e.fma(run, query, earlier)
                            if count < k.lanes:  # a scale may have made NaN of the other lanes
                                summed = e.select(e.iota(k.lanes) < count, summed, earlier)
                            k.set(of_keys[number], summed)
                    k.fence()
            for row in rows:
                partial_sums = lane_sums([k.get(total) for total in totals[row]])
                k.store(products.buffer, products.offset((row, tile, 0)), partial_sums)
        for row in rows:
            held = [
                k.load(products.buffer, products.offset((row, n, 0)), k.lanes) for n in range(tiles)
            ]
            self._put(row, first, lane_sums(held, self.tile_keys))

    def _get(self, row: int, first: Expr) -> Expr:
        return self.k.load(self.scores.buffer, self.scores.offset((row, first)), self.k.lanes)

    def _put(self, row: int, first: Expr, value: Expr) -> None:
        self.k.store(self.scores.buffer, self.scores.offset((row, first)), value)

    def _applied(
        self,
        ops: str,
        first: Expr,
        lane: Expr,
        values: Sequence[Expr],
        inputs: Sequence[Tensor] = (),
    ) -> list[Expr]:
        """To a vector of scores or of probabilities for each head."""
        positions = ((*self._head(row), self.query, first + lane) for row in range(self.rows))
        results, held = zip(
            *(self.template.held_with_ops(ops, at, inputs) for at in positions), strict=True
        )
        emitter = Emitter.at(self.k, dict(zip(held, values, strict=True))).across(lane)
        return [emitter.vector(result) for result in results]

    def _each_form_of_inputs(self) -> Iterator[Sequence[Tensor]]:
        """A mask has its queries innermost. In a run of one query, it needs no gather."""
        template, alone = self.template, list(self.template.inputs)
        for slot in range(3, len(alone)) if sizes.is_ranged(self.queries) else ():
            view = template.view(slot)
            if view.strides[-1:] == (self.queries,):
                alone[slot] = from_view(replace(view, strides=(*view.strides[:-1], 1)))
        if all(map(operator.is_, alone, template.inputs)):
            yield alone
            return
        with self.k.when(e.equal(e.index(self.queries), 1)):
            yield alone
        with self.k.when(e.index(self.queries) > 1):
            yield template.inputs

    def _softmax(self) -> None:
        """Of all the heads at once, which then share a mask's loads and hide each other's waits."""
        k, rows = self.k, range(self.rows)
        own = (self.first_vector, self.end_vector) if self.results else None
        # Finite, so that a span that is masked throughout has a total of zero.
        highest = [k.local(k.vector(_LOWEST)) for _ in rows]
        for inputs in self._each_form_of_inputs():
            for first, lane in each_vector(k, self.keys, own):
                scores = [self._get(row, first) for row in rows]
                for row, score in enumerate(
                    self._applied("on_scores", first, lane, scores, inputs)
                ):
                    if lane.payload != k.lanes:
                        score = e.select(e.iota(k.lanes) < lane.payload, score, -math.inf)
                    self._put(row, first, score)
                    k.set(highest[row], larger(score, k.get(highest[row])))
        peaks = [k.get(k.local(fold_lanes("max", k.get(each)))) for each in highest]
        totals = [k.local(k.vector(0)) for _ in rows]
        blocks = BlockedSums(k, totals, self.vectors)
        with k.loop(self.end_vector, self.first_vector) as vector:
            powers = [decay(self._get(row, vector * k.lanes) - peaks[row]) for row in rows]
            interleave(k, powers)
            for row, power in enumerate(powers):
                self._put(row, vector * k.lanes, power)
                k.set(totals[row], k.get(totals[row]) + power)
            blocks.count(1)
        sums = [fold_lanes("sum", blocks.total(each)) for each in totals]
        if self.results:
            with k.when(self.is_split):
                for row, peak, total in zip(rows, peaks, sums, strict=True):
                    self.results.put_softmax((*self._head(row), self.query), self.span, peak, total)
            # Such a span's weights are zero, and only the merge knows whether they should be NaN.
            sums = [e.select(self.is_split & e.equal(each, 0), 1, each) for each in sums]
        factors = [k.get(k.local(1 / each)) for each in sums]
        for first, lane in each_vector(k, self.keys, own):
            weights = [self._get(row, first) * factors[row] for row in rows]
            for row, weight in enumerate(self._applied("on_weights", first, lane, weights)):
                self._put(row, first, weight)

    def _weigh_values(self) -> None:
        """A block of keys at a time, so that every tile of channels has some to prefetch."""
        k, sums, perm = self.k, self.sums, self.template.attrs["perm"]
        epilogue = Epilogue(k, self.template.workload, len(perm) - 1)

        def write_tile(first: Expr, start: Expr, counts: Sequence[int]) -> None:
            has_later = first + self.key_block < self.end_key
            ahead = e.select(has_later, e.index(self.key_block), 0)

            def position(row: Index, channel: Index) -> Sequence[Index]:
                plain = (*self._head(row), self.query, start + channel)
                return [plain[axis] for axis in perm]

            def weight(row: int, key: Expr) -> tuple[Buffer, Expr]:
                return self.scores.buffer, self.scores.offset((row, first + key))

            def value(n: int, key: Expr) -> Expr:
                share = start * self.key_block + key * sum(counts) + n * k.lanes
                self._prefetch(2, first + ahead, share, counts[n])
                at = (*self._head(), first + key, start + n * k.lanes)
                return self.run(self.value_tensor, at, -1, counts[n])

            acc = Accumulators(k, self.rows, len(counts), self.key_block)
            acc.accumulate(e.clamp(self.end_key - first, 0, self.key_block), weight, value, None)
            cell = lambda row, n: sums.offset((row, start + n * k.lanes))
            acc.carry_partial_sums(sums.buffer, cell, first > self.first_key, has_later)
            with k.when(~has_later & ~self.is_split):
                store_tile(k, epilogue, acc, counts, position)
            if self.results:
                with k.when(~has_later & self.is_split):
                    for row, n in itertools.product(range(self.rows), range(len(counts))):
                        own = (*self._head(row), self.query)
                        at = self.results.offset(own, self.span, start + n * k.lanes)
                        k.store(self.results.buffer, at, acc.get(row, n))

        with k.loop((self.end_key - self.first_key - 1) // self.key_block + 1) as block:
            for start, counts in each_group(k, self.channels, self.value_width):
                write_tile(self.first_key + block * self.key_block, start, counts)
