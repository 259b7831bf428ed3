"""A warp's two products in attention: Q·Kᵀ, and its weights times V.

A few neighbouring lanes share each query, and hold its scores and its output in registers. Q, K
and V are in shared memory, with a row for each query or key.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.expr import Expr, Index
from packager.kernel.gpu.builder import GpuKernel
from packager.kernel.gpu.hardware import WARP, WIDEST_ACCESS
from packager.kernel.lanes import lanes_of, packed
from packager.kernel.memory import View
from packager.topi.cuda.tiles import FloatTiles, GemmSchedule, TensorTiles, Tf32Tiles, Tiles

Scores: TypeAlias = list[list[Expr]]  # for each of a thread's rows, a vector for each of its keys
_ZERO = e.const(0, DType.FLOAT32)


@dataclass(frozen=True)
class AttentionSchedule:
    rows: int  # the queries of a block, of all heads that share their keys
    keys: int  # of a step
    unit_rows: int  # of a warp
    slices: int  # warps that split each step's keys
    stages: int = 1  # steps that shared memory holds
    splits: int = 1  # blocks that split the steps; a further launch merges their results

    @property
    def threads(self) -> int:
        return WARP * self.slices * self.rows // self.unit_rows

    @property
    def slice_keys(self) -> int:
        return self.keys // self.slices


class Warp(ABC):
    """One thread's part. `rows`, `keys` and `channels` say where its vectors start in a tile."""

    tiles: ClassVar[type[Tiles]]  # those of a GEMM with the same instructions
    unit_rows: ClassVar[Sequence[int]]
    slice_keys: ClassVar[Sequence[int]]
    row_lanes: ClassVar[int]  # that share a query
    key_width: ClassVar[int]  # of a vector of scores
    channel_width: ClassVar[int]  # of a vector of outputs
    channel_step: ClassVar[int]  # divides a tile's channels

    def __init__(self, k: GpuKernel, s: AttentionSchedule, thread: Expr, channels: int) -> None:
        self.k, self.schedule = k, s
        down, self.slice, self.lane = e.unravel(thread, (s.rows // s.unit_rows, s.slices, WARP))
        self.top, self.first_key = down * s.unit_rows, self.slice * s.slice_keys
        group, self.member = e.unravel(self.lane, (WARP // self.row_lanes, self.row_lanes))
        self.rows = [self.top + group + n for n in range(0, s.unit_rows, WARP // self.row_lanes)]
        self.keys = [self.first_key + n for n in self._starts(s.slice_keys, self.key_width)]
        self.channels = self._starts(channels, self.channel_width)
        zeros = e.splat(_ZERO, self.channel_width)
        self.sums = [[k.local(zeros) for _ in self.channels] for _ in self.rows]

    def _starts(self, length: int, width: int) -> list[Expr]:
        return [self.member * width + n for n in range(0, length, self.row_lanes * width)]

    @staticmethod
    def extra_bytes(s: AttentionSchedule) -> int:
        """Of shared memory."""
        return 0

    @classmethod
    def as_gemms(cls, s: AttentionSchedule, depth: int, channels: int) -> list[GemmSchedule]:
        """A step's products, for their cost."""
        down, along = (
            (1, 1) if cls.tiles.unit_threads > 1 else (WARP // cls.row_lanes, cls.row_lanes)
        )
        rows = s.unit_rows // down
        return [
            GemmSchedule(s.rows, s.keys, depth, rows, s.slice_keys // along, 1),
            GemmSchedule(s.rows, channels, s.keys, rows, channels // along, s.slices),
        ]

    @abstractmethod
    def scores(self, queries: View, keys: View, slot: Index, depth: int) -> Scores: ...

    @abstractmethod
    def weigh(self, weights: Scores, values: View, slot: Index) -> None:
        """Add to `sums`."""


class FloatWarp(Warp):
    tiles = FloatTiles
    unit_rows = (4, 8, 16)
    slice_keys = (8, 16, 32)
    row_lanes, key_width, channel_width, channel_step = 8, 1, 4, 32

    def __init__(self, k: GpuKernel, s: AttentionSchedule, thread: Expr, channels: int) -> None:
        super().__init__(k, s, thread, channels)
        self._weights = k.shared((s.rows, s.keys | 8))

    @staticmethod
    def extra_bytes(s: AttentionSchedule) -> int:
        return 4 * s.rows * (s.keys | 8)

    def _four(self, view: View, *at: Index) -> Expr:
        return self.k.load(view.buffer, view.offset(at), 4)

    def scores(self, queries: View, keys: View, slot: Index, depth: int) -> Scores:
        k = self.k
        totals = [[k.local(_ZERO) for _ in self.keys] for _ in self.rows]
        with k.loop(depth // 4) as trip:
            rights = [lanes_of(self._four(keys, slot, key, 4 * trip)) for key in self.keys]
            for row, locals_ in zip(self.rows, totals, strict=True):
                left = lanes_of(self._four(queries, 0, row, 4 * trip))
                for right, local in zip(rights, locals_, strict=True):
                    total = k.get(local)
                    for a, b in zip(left, right, strict=True):
                        total = e.fma(a, b, total)
                    k.set(local, total)
        return [list(map(k.get, locals_)) for locals_ in totals]

    def weigh(self, weights: Scores, values: View, slot: Index) -> None:
        """A lane needs all of a row's weights, so they go through shared memory."""
        k, shared = self.k, self._weights
        for row, own in zip(self.rows, weights, strict=True):
            for key, weight in zip(self.keys, own, strict=True):
                k.store(shared.buffer, shared.offset((row, key)), weight)
        k.barrier()
        with k.loop(self.schedule.slice_keys // 4) as trip:
            first = self.first_key + 4 * trip
            lefts = [lanes_of(self._four(shared, row, first)) for row in self.rows]
            for n, channel in enumerate(self.channels):
                rights = [self._four(values, slot, first + key, channel) for key in range(4)]
                for left, locals_ in zip(lefts, self.sums, strict=True):
                    total = k.get(locals_[n])
                    for a, b in zip(left, rights, strict=True):
                        total = e.fma(a, b, total)
                    k.set(locals_[n], total)


class HalfWarp(Warp):
    """The sums of one `mma.sync` lie just as the A of the next must."""

    tiles: ClassVar[type[TensorTiles]] = TensorTiles
    unit_rows = (16, 32)
    slice_keys: ClassVar[Sequence[int]] = (16, 32, 64)
    row_lanes, key_width, channel_width, channel_step = 4, 2, 2, 16

    def _add_product(
        self, a: Sequence[Expr], b: Sequence[Expr], sums: Scores, row: int, n: int
    ) -> None:
        """To vector `n` of two rows."""
        addends = [*lanes_of(sums[row][n]), *lanes_of(sums[row + 1][n])]
        results = self.k.multiply_matrices(self.tiles.dtype, a, b, addends)
        sums[row][n], sums[row + 1][n] = packed(results[:2]), packed(results[2:])

    def scores(self, queries: View, keys: View, slot: Index, depth: int) -> Scores:
        k, lane, count = self.k, self.lane, WIDEST_ACCESS // self.tiles.dtype.size
        scores = [[e.splat(_ZERO, 2) for _ in self.keys] for _ in self.rows]
        for first in range(0, depth, 2 * count):
            column = first + lane // 16 * count
            lefts = {
                row: self.tiles.fragment(k, queries, (0, self.top + 8 * row + lane % 16, column))
                for row in range(0, len(self.rows), 2)
            }
            for n in range(0, len(self.keys), 2):
                key = self.first_key + 8 * (n + lane // 16) + lane % 8
                rights = self.tiles.fragment(k, keys, (slot, key, first + lane // 8 % 2 * count))
                for row, left in lefts.items():
                    self._add_product(left, rights[:2], scores, row, n)
                    self._add_product(left, rights[2:], scores, row, n + 1)
        return scores

    def weigh(self, weights: Scores, values: View, slot: Index) -> None:
        sums = [list(map(self.k.get, locals_)) for locals_ in self.sums]
        for first in range(0, len(self.keys), 4 // self.tiles.dtype.size):
            rows = range(0, len(self.rows), 2)
            lefts = {row: self._left(weights[row : row + 2], first) for row in rows}
            for n in range(0, len(self.channels), 2):
                rights = self._rights(values, slot, self.first_key + 8 * first, 8 * n)
                for row, left in lefts.items():
                    self._add_product(left, rights[:2], sums, row, n)
                    self._add_product(left, rights[2:], sums, row, n + 1)
        for local, vector in zip(itertools.chain(*self.sums), itertools.chain(*sums), strict=True):
            self.k.set(local, vector)

    def _left(self, pair: Scores, first: int) -> Sequence[Expr]:
        vectors = (row[n] for n in (first, first + 1) for row in pair)
        return [e.reinterpret(e.cast(vector, DType.FLOAT16), DType.INT32) for vector in vectors]

    def _rights(self, values: View, slot: Index, key: Expr, channel: int) -> Sequence[Expr]:
        """The words of two instructions' B, of eight channels each."""
        at = (slot, key + self.lane % 16, channel + self.lane // 16 * 8)
        return self.k.load_matrices(values.buffer, values.offset(at), transposed=True)


class Tf32Warp(HalfWarp):
    """A lane's two neighbouring keys stand for the instruction's steps t and t + 4."""

    tiles = Tf32Tiles
    slice_keys = (16, 32)

    def _left(self, pair: Scores, first: int) -> Sequence[Expr]:
        return self.tiles.rounded([lanes_of(row[first])[n] for n in (0, 1) for row in pair])

    def _rights(self, values: View, slot: Index, key: Expr, channel: int) -> Sequence[Expr]:
        row, column = key + 2 * self.member, channel + self.lane // 4
        places = [(slot, row + n, column + 8 * half) for half in (0, 1) for n in (0, 1)]
        return self.tiles.rounded([self.k.load(values.buffer, values.offset(at)) for at in places])


WARPS: Mapping[type[Tiles], type[Warp]] = {w.tiles: w for w in (FloatWarp, HalfWarp, Tf32Warp)}
