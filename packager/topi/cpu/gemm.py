"""The matrix-product micro-kernel that convolutions and dense layers share."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from packager.kernel import access
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr, Index
from packager.kernel.memory import Buffer
from packager.kernel.sums import BLOCK, BlockedSums
from packager.target import Target

FLOAT = 4  # bytes
_STEP_FMAS = 48  # in one trip of the innermost loop, at least, so that counting costs little
_MOST_VECTORS = 8

# Given a row or a vector's number, and the depth: where A's scalar lies, or B's vector.
Locator: TypeAlias = Callable[[int, Expr], tuple[Buffer, Expr]]
Reader: TypeAlias = Callable[[int, Expr], Expr]


def pack_panels(matrices: np.ndarray, target: Target) -> np.ndarray:
    """[..., channel, depth] as [..., panel, depth, channel in panel], padded with zeros."""
    *outer, channels, depth = matrices.shape
    whole, rest = divmod(channels, target.panel)
    packed = np.zeros((*outer, whole + bool(rest), depth, target.panel), np.float32)
    panels, front = packed.swapaxes(-1, -2), channels - rest
    panels[..., :whole, :, :] = matrices[..., :front, :].reshape(*outer, whole, target.panel, depth)
    panels[..., whole:, :rest, :] = matrices[..., None, front:, :]
    return packed


class Panels:
    """Reads the matrices that `pack_panels` wrote."""

    def __init__(self, k: Kernel, buffer: Buffer, channels: int, depth: int) -> None:
        self.k, self.buffer, self.depth = k, buffer, depth
        self.matrix_size = math.ceil(channels / k.target.panel) * k.target.panel * depth

    def offset(self, matrix: Index, channel: Expr, depth: Index = 0) -> Expr:
        panel = self.k.target.panel
        start = matrix * self.matrix_size + channel // panel * (panel * self.depth)
        return start + depth * panel + channel % panel

    def vector(self, matrix: Index, channel: Expr, depth: Index) -> Expr:
        return self.k.load(self.buffer, self.offset(matrix, channel, depth), self.k.lanes)


class Lookahead:
    """Prefetches the weights that come next, evenly over the work on the present ones.

    In a whole model, weights arrive cold. Params lie in the order of use, so after a kernel's
    last weights this runs on into those of the next kernel.
    """

    def __init__(
        self,
        k: Kernel,
        buffer: Buffer,
        start: Expr,
        length: int,
        steps: int,
        streams: Sequence[int] = (0,),
    ) -> None:
        """Within `steps`, fetches `length` floats at each of `streams`, counted from `start`."""
        self._k, self._buffer, self._streams = k, buffer, streams
        self._cursor = k.local(start)
        self._pace = length / steps

    def advance(self, steps: int) -> None:
        cursor, length = self._k.get(self._cursor), math.ceil(self._pace * steps)
        for offset in range(0, length, self._k.target.cache_line // FLOAT):
            for stream in self._streams:
                self._k.prefetch(self._buffer, cursor + (stream + offset))
        self._k.set(self._cursor, cursor + length)


class Accumulators:
    """A register tile of the product: `rows` by `vectors`."""

    def __init__(self, k: Kernel, rows: int, vectors: int, depth: int) -> None:
        """`depth` is that of all the calls of `accumulate` together."""
        self._k, self.rows, self.vectors = k, rows, vectors
        self._sums = [[k.local(k.vector(0)) for _ in range(vectors)] for _ in range(rows)]
        self._blocks = BlockedSums(k, list(itertools.chain(*self._sums)), depth)

    def get(self, row: int, vector: int) -> Expr:
        return self._blocks.total(self._sums[row][vector])

    def carry(
        self, buffer: Buffer, offset: Callable[[int, int], Expr], resumes: Expr, goes_on: Expr
    ) -> None:
        """Between passes over parts of the depth, keep the sums in memory, by row and vector."""
        k, cells = self._k, list(itertools.product(range(self.rows), range(self.vectors)))
        with k.when(resumes):
            for row, n in cells:
                earlier = k.load(buffer, offset(row, n), k.lanes)
                k.set(self._sums[row][n], k.get(self._sums[row][n]) + earlier)
        with k.when(goes_on):
            for row, n in cells:
                k.store(buffer, offset(row, n), self.get(row, n))

    def accumulate(
        self,
        depth: int,
        a: Locator,
        b: Reader,
        lookahead: Lookahead | None,
        rows: Sequence[int] | None = None,
        step_fmas: int = _STEP_FMAS,
    ) -> None:
        """Add A·B to the tile, or to some of its rows."""
        k = self._k
        chosen = range(self.rows) if rows is None else rows
        probe = e.variable(depth)
        is_contiguous = access.stride_along(a(chosen[0], probe)[1], probe) == 1
        by_lane = k.target.multiplies_by_lane and is_contiguous and depth >= k.lanes

        def steps(first: Expr, count: int) -> None:
            has_runs = by_lane and count == k.lanes
            runs = {row: k.load(*a(row, first), k.lanes) for row in chosen if has_runs}
            for step in range(count):
                weights = [b(vector, first + step) for vector in range(self.vectors)]
                for row in chosen:
                    if has_runs:
                        scalar = e.shuffle(runs[row], runs[row], [step] * k.lanes)
                    else:
                        scalar = k.load(*a(row, first + step))
                    for total, weight in zip(self._sums[row], weights, strict=True):
                        k.set(total, e.fma(scalar, weight, k.get(total)))
                k.fence()
            if lookahead:
                lookahead.advance(count)

        filling = 2 ** int(math.log2(1.5 * step_fmas / self.rows / self.vectors))
        unroll = k.lanes if by_lane else depth if depth < 4 else min(4, filling)
        trips, rest = divmod(depth, unroll)
        each = BLOCK // unroll if self._blocks.is_blocked else max(trips, 1)
        with k.loop(math.ceil(trips / each)) as block:
            taken = e.minimum(each, trips - block * each)
            with k.loop(taken) as trip:
                steps((block * each + trip) * unroll, unroll)
            self._blocks.count(taken * unroll + rest)
        if rest:
            steps(e.index(depth - rest), rest)


def tile_shapes(target: Target, channels: int) -> Iterator[tuple[int, int]]:
    """Each number of vectors that a register tile can have, with the most rows that then fit."""
    # ARMv7's loads take no offset, so each row and each panel needs an address register.
    most_rows, most_vectors = (4, 2) if target.is_32_bit else (target.registers // 2, _MOST_VECTORS)
    for vectors in range(1, min(most_vectors, math.ceil(channels / target.lanes)) + 1):
        free = target.registers - vectors  # after the weights
        if target.multiplies_by_lane:
            rows = (free - 1) // (vectors + 1)  # each holds its run of A too
        else:
            rows = (free - (1 if target.has_fma else 2)) // vectors  # the scalar, and a product
        if rows:
            yield vectors, min(rows, most_rows)


def odd_lines(target: Target, floats: int) -> int:
    """Rounded up to an odd number of cache lines: rows so far apart spread over all the sets."""
    line = target.cache_line // FLOAT
    return (math.ceil(floats / line) | 1) * line
