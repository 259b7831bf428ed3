"""Fused attention, a block of queries at a time, so that the score matrix is never materialised.

    parallel for head, block of queries:
        pack the head's K and V, unless the thread's last task did
        pack the block's Q, transposed
        scores[key, query] = K · Qᵀ             # micro-kernel
        softmax over the keys
        output[query, channel] = scoresᵀ · V    # micro-kernel, then the epilogue

Vectors run along the queries. A softmax is then the same arithmetic in every lane, with no
horizontal sums, and the keys need no transposing. With a causal mask and ranged keys, a task stops
at the last key that one of its queries sees.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import or_
from typing import Any

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.ir.graph import Node
from packager.kernel import access
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr, Index
from packager.kernel.lanes import any_lane, transpose
from packager.kernel.maths.floats import bits_of
from packager.kernel.maths.mathlib import decay
from packager.kernel.memory import View
from packager.kernel.sums import BlockedSums, block_rounding
from packager.kernel.vectorize import Emitter
from packager.topi.common.attention import MASKED, MODERATE, AttentionTemplate
from packager.topi.cpu import cost
from packager.topi.cpu.epilogue import Epilogue, interleave
from packager.topi.cpu.gemm import FLOAT_BYTES, Accumulators, register_tile_shapes
from packager.topi.cpu.tile_output import prefetch_tile, store_tile
from packager.topi.cpu.tiles import each_group, each_tile, tile_runs
from packager.topi.operators.attention import ATTENTION, apply_ops, repeated_heads
from packager.topi.template import Needs
from packager.topi.tensor import Position, Tensor
from packager.topi.window import WindowAxis

FEW_QUERIES = 8  # fewer do not fill the vectors
_MAX_ROWS = 12
_MAX_VECTORS = 4
_TILE_CYCLES = 30
_UNROLLED_FMAS = 96  # it has few loops, so they can be unrolled further than a convolution's
_SOFTMAX_CYCLES = 12  # for a vector of scores, with two pipes
_PREFETCH_ROWS = 8  # rows: each is a stream of its own, too short for the hardware's prefetcher


@dataclass(frozen=True)
class AttentionSchedule:
    query_vectors: int  # in a task, and in the register tile of the scores
    value_vectors: int  # in the register tile of the output


class Attention(AttentionTemplate[AttentionSchedule]):
    algorithm = "attention"

    @classmethod
    def needs(cls, node: Node) -> Needs | None:
        if node.op != ATTENTION:
            return None
        ranks = [len(value.shape) for value in node.operands]
        axes = {0: ranks[0] - 1, 1: ranks[1] - 2, 2: ranks[2] - 1}
        for slot, value in enumerate(node.operands[3:], 3):
            if (
                ranks[slot] > 1 and sizes.upper(value.shape[-2]) > 1
            ):  # a mask that differs between queries
                axes[slot] = ranks[slot] - 2
        return Needs(len(node.output.shape) - 1, axes)

    @property
    def cache_bytes(self) -> int:
        """Of one head's keys and values."""
        _, keys, depth, channels = self.extents
        return keys * (depth + channels) * FLOAT_BYTES

    @cached_property
    def skips_keys(self) -> bool:
        """Whether a task looks for the keys that a causal mask hides from all its queries."""
        return sizes.is_ranged(self.extents[1]) and self.may_hide_keys and self.has_plain_weights

    @cached_property
    def has_plain_weights(self) -> bool:
        """Whether they are the softmax's own, but for NaNs that become zero."""
        on_weights = self.attrs["on_weights"]
        if [(op, operands[::2]) for op, _, operands in on_weights] == [
            ("IsNaN", (-1,)),
            ("Where", (-1, -2)),
        ]:  # as PyTorch clears a row that is masked throughout
            return self.workload.inputs[self.argument(on_weights[1][2][1])].scalar == bytes(4)
        return not on_weights

    def most_rows(self, vectors: int) -> int:
        return min(
            _MAX_ROWS,
            dict(register_tile_shapes(self.target, vectors * self.target.lanes))[vectors],
        )

    def space(self) -> Iterator[AttentionSchedule]:
        queries, _, _, channels = self.extents
        for query_vectors, _ in register_tile_shapes(self.target, queries):
            for value_vectors, _ in register_tile_shapes(self.target, channels):
                if max(query_vectors, value_vectors) <= _MAX_VECTORS:
                    yield AttentionSchedule(query_vectors, value_vectors)

    def cycles(self, schedule: AttentionSchedule) -> float:
        target, (queries, keys, depth, channels) = self.target, self.extents

        def groups(total: int, vectors: int) -> list[int]:
            whole, rest = divmod(total, vectors * target.lanes)
            return [vectors * target.lanes] * whole + [rest] * bool(rest)

        def gemm(rows: int, columns: int, steps: int) -> float:
            vectors = math.ceil(columns / target.lanes)
            tiles = math.ceil(rows / self.most_rows(vectors))
            in_l1 = steps * columns * FLOAT_BYTES < target.l1_bytes / 2
            step = cost.step_cycles(target, rows / tiles, vectors, in_l1)
            return tiles * (steps * step + _TILE_CYCLES) + rows * vectors

        tasks = groups(queries, schedule.query_vectors)
        total = 0.0
        for count in set(tasks):
            softmax = keys * math.ceil(count / target.lanes) * _SOFTMAX_CYCLES * 2
            reading = keys * (depth + channels) * FLOAT_BYTES / target.l2_bytes_per_cycle / 2
            output = sum(gemm(count, n, keys) for n in groups(channels, schedule.value_vectors))
            scores = keys * count * FLOAT_BYTES  # read three times, in L2 if they crowd L1
            crowding = min(1.0, max(0.0, 2 * scores / target.l1_bytes - 1))
            reading += 3 * crowding * scores / target.l2_bytes_per_cycle
            each = gemm(keys, count, depth) + softmax / target.vector_pipes + output + reading
            total += tasks.count(count) * (each + cost.TASK_CYCLES)
        heads = math.prod(self.heads)
        if queries < FEW_QUERIES:  # only then does packing count, against `attention_rows`
            total += self.cache_bytes / self.group / target.stream_bytes_per_cycle
        return heads * total * cost.imbalance(heads * len(tasks), self.threads)

    def rounding(self, schedule: AttentionSchedule) -> Hashable:
        return block_rounding(schedule, *self.ranged.extents[1:3])

    def write(self, k: Kernel, schedule: AttentionSchedule) -> None:
        _BlockNest(k, self, schedule).write()


def larger(a: Expr, b: Expr) -> Expr:
    """One instruction. It may drop a NaN, which reaches the whole row through the sum anyway."""
    return e.select(b < a, a, b)


class AttentionNest:
    """How a loop nest reads the operands. A head is a position along the queries' batch axes."""

    def __init__(self, k: Kernel, template: Attention) -> None:
        self.k, self.template = k, template
        self.queries, self.keys, self.depth, self.channels = template.extents
        keys, self.value_tensor = (repeated_heads(x, template.group) for x in template.inputs[1:3])
        self.key_tensor = self.with_ops("on_keys", keys)

    def with_ops(self, attribute: str, start: Tensor) -> Tensor:
        return apply_ops(start, self.template.attrs[attribute], self.template.inputs)

    def held_with_ops(self, attribute: str, position: Position, lane: Expr, value: Expr) -> Expr:
        """For a vector of scores or of probabilities. The position is in terms of `lane`."""
        result, held = self.template.held_with_ops(attribute, position)
        return Emitter.at(self.k, {held: value}).across(lane).vector(result)

    def run(self, x: Tensor, first: Position, axis: int, count: int) -> Expr:
        """So many neighbours along an axis."""
        lane, position = e.variable(count), list(first)
        position[axis] += lane
        return Emitter.at(self.k).across(lane).vector(x.broadcast(position))

    def prefetch(self, slot: int, head: Position, *position: Index, level: int = 1) -> None:
        view = self.template.view(slot)
        if slot and self.template.group > 1:
            head = (*head[:-1], head[-1] // self.template.group)
        self.k.prefetch(view.buffer, view.offset((*head, *position)[-len(view.shape) :]), level)


class _BlockNest(AttentionNest):
    def __init__(self, k: Kernel, template: Attention, schedule: AttentionSchedule) -> None:
        super().__init__(k, template)
        self.width = schedule.query_vectors * k.lanes
        self.value_width = schedule.value_vectors * k.lanes
        self.blocks = math.ceil(self.queries / self.width)
        self.head_number, self.block = k.parallel(math.prod(template.heads), self.blocks)
        self.head = e.unravel(self.head_number, template.heads)
        depth = self.depth + -self.depth % k.lanes
        value_groups = math.ceil(self.channels / self.value_width)
        self.packed_keys = k.scratch((self.keys, depth))
        self.packed_values = k.scratch((value_groups, self.keys, self.value_width))
        self.packed_queries = k.scratch((depth, self.width))
        self.scores = k.scratch((self.keys, self.width))
        self.value_scale = k.scratch((1,)).buffer  # what `packed_values` was divided by
        self.factors = k.stack((self.width,)).buffer  # each query's deferred softmax scale
        self.needed: Index = self.keys  # by this task's queries: the rest are masked
        self.largest_packed = k.scratch((k.lanes,), DType.INT32) if template.skips_keys else None

    def write(self) -> None:
        k, group = self.k, self.template.group
        # A thread keeps the keys and values of a head from one of its tasks to the next.
        first_task = self.head_number // group * group * self.blocks
        with k.when(~e.within(k.previous_task - first_task, group * self.blocks)):
            self._pack_keys_and_values()
        for first, counts in each_group(k, self.queries, self.width, self.block):
            self._pack_queries(first, counts)
            if self.largest_packed:
                self.needed = self._needed_keys(first, counts, self.largest_packed)
            self._score(len(counts))
            self._softmax(first, counts)
            self._weigh_values(first, sum(counts))

    def _pack_keys_and_values(self) -> None:
        k = self.k

        def key_vector(key: Expr, start: Expr, count: int) -> Expr:
            self.prefetch(1, self.head, start, key + _PREFETCH_ROWS)
            return self.run(self.key_tensor, (*self.head, start, key), -2, count)

        def value_vector(key: Expr, start: Expr, count: int) -> Expr:
            self.prefetch(2, self.head, key + _PREFETCH_ROWS, start)
            return self.run(self.value_tensor, (*self.head, key, start), -1, count)

        zero = e.splat(e.const(0, DType.INT32), k.lanes)  # as bits, which are quicker
        largest, largest_key = k.local(zero), self.largest_packed and k.local(zero)
        with k.loop(self.keys) as key:
            for start, counts in each_group(k, self.depth, _MAX_VECTORS * k.lanes):
                for n, count in enumerate(counts):
                    at = self.packed_keys.offset((key, start + n * k.lanes))
                    value = key_vector(key, start + n * k.lanes, count)
                    k.store(self.packed_keys.buffer, at, value)
                    if largest_key:
                        k.set(largest_key, e.maximum(k.get(largest_key), bits_of(abs(value))))
            for start, counts in each_group(k, self.channels, self.value_width):
                for n, count in enumerate(counts):
                    at = self.packed_values.offset((start // self.value_width, key, n * k.lanes))
                    value = value_vector(key, start + n * k.lanes, count)
                    k.store(self.packed_values.buffer, at, value)
                    k.set(largest, e.maximum(k.get(largest), bits_of(abs(value))))
        if self.largest_packed and largest_key:
            k.store(self.largest_packed.buffer, 0, e.maximum(k.get(largest), k.get(largest_key)))
        self._scale_huge_values(k.get(largest))

    def _needed_keys(self, first: Expr, counts: Sequence[int], largest_packed: View) -> Expr:
        """Up to the last that the mask lets one of these queries see. Later ones would weigh
        exactly zero, provided that every query sees some key, and all numbers are moderate."""
        k, queries = self.k, self.packed_queries
        largest = k.local(k.load(largest_packed.buffer, 0, k.lanes))
        with k.loop(self.depth) as step:
            for n in range(len(counts)):
                value = k.load(queries.buffer, queries.offset((step, n * k.lanes)), k.lanes)
                k.set(largest, e.maximum(k.get(largest), bits_of(abs(value))))
        needed, floors = k.local(e.index(1)), [k.local(k.vector(-math.inf)) for _ in counts]
        bound = 2 * MODERATE**2 * self.depth
        lives = [e.iota(k.lanes) < count for count in counts]
        with k.loop(self.keys) as key:
            is_seen = []
            for n, floor in enumerate(floors):
                lane = e.variable(counts[n])
                at = (*self.head, first + n * k.lanes + lane, key)
                a, b = (
                    self.held_with_ops("on_scores", at, lane, k.vector(end))
                    for end in (-bound, bound)
                )
                is_seen.append(lives[n] & ~((a < MASKED) & (b < MASKED)))
                k.set(floor, larger(e.select(a < b, a, b), k.get(floor)))
            k.set(needed, e.select(any_lane(reduce(or_, is_seen)), key + 1, k.get(needed)))
        is_blind = (live & ~(k.get(f) > MASKED / 2) for live, f in zip(lives, floors, strict=True))
        is_wild = k.get(largest) > bits_of(k.vector(MODERATE))
        count = e.select(any_lane(reduce(or_, is_blind, is_wild)), self.keys, k.get(needed))
        return e.assumed_below(e.maximum(k.get(k.local(count)), 1), self.keys + 1)

    def _scale_huge_values(self, largest_bits: Expr) -> None:
        """Values are summed with weights of up to 1 each, so the sum can overflow where their
        mean does not. Only then are they scaled down, as that would cost tiny ones digits."""
        k, copy, scale = (
            self.k,
            self.packed_values,
            2.0 ** (sizes.upper(self.keys).bit_length() + 1),
        )
        limit = bits_of(k.vector(2.0**128 / scale))
        k.store(self.value_scale, 0, e.const(1, DType.FLOAT32))
        with k.when(any_lane(largest_bits >= limit)):
            k.store(self.value_scale, 0, e.const(scale, DType.FLOAT32))
            with k.loop(math.prod(copy.shape) // k.lanes) as vector:
                value = k.load(copy.buffer, vector * k.lanes, k.lanes)
                k.store(copy.buffer, vector * k.lanes, value * (1 / scale))

    def _pack_queries(self, first: Expr, counts: Sequence[int]) -> None:
        """Transposed. Lanes past the last query repeat it."""
        k, queries = self.k, self.with_ops("on_queries", self.template.inputs[0])

        def run(query: Expr, start: Expr, count: int) -> Expr:
            self.prefetch(0, self.head, query + self.width, start)
            return self.run(queries, (*self.head, query, start), -1, count)

        with k.loop(len(counts)) as vector:
            rows = [first + vector * k.lanes + lane for lane in range(k.lanes)]
            for start, (count,) in each_group(k, self.depth, k.lanes):
                square = [run(e.minimum(row, self.queries - 1), start, count) for row in rows]
                for step, column in enumerate(transpose(square)[:count]):
                    at = self.packed_queries.offset((start + step, vector * k.lanes))
                    k.store(self.packed_queries.buffer, at, column)

    def _tiles(self, rows: Any, vectors: int, depth: int) -> Iterator[tuple[Expr, Accumulators]]:
        runs = tile_runs(WindowAxis(rows, steps=rows), self.template.most_rows(vectors))
        for start, run in each_tile(self.k, runs):
            yield start, Accumulators(self.k, run.size, vectors, depth)

    def _score(self, vectors: int) -> None:
        k, keys, queries = self.k, self.packed_keys, self.packed_queries

        def multiply(key: Expr, acc: Accumulators) -> None:
            acc.accumulate(
                self.depth,
                lambda row, step: (keys.buffer, keys.offset((key + row, step))),
                lambda n, step: k.load(
                    queries.buffer, queries.offset((step, n * k.lanes)), k.lanes
                ),
                None,
                unrolled_fmas=_UNROLLED_FMAS,
            )

        for key, acc in self._tiles(self.needed, vectors, self.depth):
            multiply(key, acc)
            for row in range(acc.rows):
                for n in range(vectors):
                    self._set_score(key + row, n, acc.get(row, n))

    def _get_score(self, key: Expr, vector: int) -> Expr:
        at = self.scores.offset((key, vector * self.k.lanes))
        return self.k.load(self.scores.buffer, at, self.k.lanes)

    def _set_score(self, key: Expr, vector: int, value: Expr) -> None:
        self.k.store(self.scores.buffer, self.scores.offset((key, vector * self.k.lanes)), value)

    def _each_score(self, vectors: int) -> Iterator[list[tuple[Expr, int]]]:
        """Loop over the scores, as many vectors at a time as the registers can interleave."""
        each = max(1, (self.k.target.registers // 4 + 2) // vectors)
        with self.k.loop(self.needed // each) as trip:
            yield [(trip * each + key, n) for key in range(each) for n in range(vectors)]
        if sizes.is_ranged(self.keys):
            with self.k.loop(self.needed, self.needed - self.needed % each) as key:
                yield [(key, n) for n in range(vectors)]
        elif rest := range(self.keys - self.keys % each, self.keys):
            yield [(e.index(key), n) for key in rest for n in range(vectors)]

    def _softmax(self, first: Expr, counts: Sequence[int]) -> None:
        k, vectors = self.k, len(counts)
        on_scores, on_weights = (self.template.attrs[name] for name in ("on_scores", "on_weights"))

        def with_ops(attribute: str, key: Expr, vector: int, value: Expr) -> Expr:
            lane = e.variable(counts[vector])
            position = (*self.head, first + vector * k.lanes + lane, key)
            return self.held_with_ops(attribute, position, lane, value)

        maxima = [k.local(k.vector(-math.inf)) for _ in counts]
        for batch in self._each_score(vectors):
            highest: dict[int, Expr] = {}
            for key, n in batch:
                score = with_ops("on_scores", key, n, self._get_score(key, n))
                if on_scores:
                    self._set_score(key, n, score)
                highest[n] = larger(score, highest[n]) if n in highest else score
            for n, score in highest.items():
                k.set(maxima[n], larger(score, k.get(maxima[n])))
        totals = [k.local(k.vector(0)) for _ in counts]
        blocks = BlockedSums(k, totals, self.keys)
        for batch in self._each_score(vectors):
            exps = [decay(self._get_score(key, n) - k.get(maxima[n])) for key, n in batch]
            interleave(k, exps)
            for (key, n), power in zip(batch, exps, strict=True):
                self._set_score(key, n, power)
                k.set(totals[n], k.get(totals[n]) + power)
            blocks.count(len(batch) // vectors)
        factors = [k.local(1 / blocks.total(total)) for total in totals]
        for n, factor in enumerate(factors):
            deferred = k.vector(1) if on_weights else k.get(factor)
            k.store(
                self.factors,
                first % self.width + n * k.lanes,
                deferred * k.load(self.value_scale, 0),
            )
        if not on_weights:
            return
        for batch in self._each_score(vectors):
            for key, n in batch:
                weight = self._get_score(key, n) * k.get(factors[n])
                self._set_score(key, n, with_ops("on_weights", key, n, weight))

    def _weigh_values(self, first: Expr, queries: int) -> None:
        k, values, perm = self.k, self.packed_values, self.template.attrs["perm"]

        def normalized(raw: Expr, at: Position) -> Expr:
            return raw * access.load(self.factors, at[perm.index(len(perm) - 2)] % self.width)

        epilogue = Epilogue(k, self.template.workload, len(perm) - 1, normalized)

        def write_tile(query: Expr, start: Expr, counts: Sequence[int], acc: Accumulators) -> None:
            def position(row: Index, channel: Index) -> Sequence[Index]:
                plain = (*self.head, first + query + row, start + channel)
                return [plain[axis] for axis in perm]

            def value(n: int, key: Expr) -> Expr:
                at = values.offset((start // self.value_width, key, n * k.lanes))
                return k.load(values.buffer, at, k.lanes)

            prefetch_tile(k, epilogue, acc.rows, counts, position)
            acc.accumulate(
                self.needed,
                lambda row, key: (self.scores.buffer, self.scores.offset((key, query + row))),
                value,
                None,
                unrolled_fmas=_UNROLLED_FMAS,
            )
            store_tile(k, epilogue, acc, counts, position)

        for start, counts in each_group(k, self.channels, self.value_width):
            for query, acc in self._tiles(queries, len(counts), self.keys):
                write_tile(query, start, counts, acc)
