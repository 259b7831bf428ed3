"""The GEMM micro-kernel that convolution, MatMul and attention share, and its packed weights.

C[M, N] += A[M, K] · B[K, N], where M is `rows`, N is `columns` and K is `depth`. The micro-kernel
keeps a register tile of C, `rows` by `vectors` (BLIS's MR by NR), and adds outer products to it:

    for step in depth:                  # unrolled a few times
        b = B[step, tile's columns]     # `vectors` loads, usually from packed panels
        for row in rows:                # unrolled in full
            acc[row] += broadcast(A[row, step]) * b
        prefetch a little of the next panels

A is read in place, through a callback, which is how a convolution is an implicit GEMM.
`gemm_loops.py` and `blocked.py` have the loops around the micro-kernel.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from packager.ir import sizes
from packager.kernel import access
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr, Index
from packager.kernel.memory import Buffer
from packager.kernel.sums import BLOCK_TERMS, BlockedSums
from packager.target import Target

FLOAT_BYTES = 4  # bytes
_UNROLLED_FMAS = 48  # the K loop is unrolled to about this many, to hide its overhead
_MAX_VECTORS = 8

AddressOfA: TypeAlias = Callable[[int, Expr], tuple[Buffer, Expr]]  # by the tile's row, and K
LoadOfB: TypeAlias = Callable[[int, Expr], Expr]  # by the tile's vector, and K


def pack_panels(matrices: np.ndarray, target: Target) -> np.ndarray:
    """Pack [..., N, K] as [..., N / panel, K, panel], padded with zeros.

    The target sets the panel's width, so every register tile reads the same packed weights.
    """
    *outer, columns, depth = matrices.shape
    whole, rest = divmod(columns, target.panel)
    packed = np.zeros((*outer, whole + bool(rest), depth, target.panel), np.float32)
    panels, front = packed.swapaxes(-1, -2), columns - rest
    panels[..., :whole, :, :] = matrices[..., :front, :].reshape(*outer, whole, target.panel, depth)
    panels[..., whole:, :rest, :] = matrices[..., None, front:, :]
    return packed


class PackedPanels:
    """Addresses B, or a batch of them, as `pack_panels` packed it."""

    def __init__(self, k: Kernel, buffer: Buffer, columns: int, depth: int) -> None:
        self.k, self.buffer, self.depth = k, buffer, depth
        self.matrix_size = math.ceil(columns / k.target.panel) * k.target.panel * depth

    def offset(self, matrix: Index, column: Expr, depth: Index = 0) -> Expr:
        panel = self.k.target.panel
        start = matrix * self.matrix_size + column // panel * (panel * self.depth)
        return start + depth * panel + column % panel

    def vector(self, matrix: Index, column: Expr, depth: Index) -> Expr:
        return self.k.load(self.buffer, self.offset(matrix, column, depth), self.k.lanes)


class PanelPrefetcher:
    """Prefetches the next panels into L2, spread evenly over the K steps of the current ones.

    In a whole model, weights arrive cold. Params are stored in the order of use, so after a
    kernel's last panel this runs on into the next kernel's weights.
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
        """Over `steps` K steps, fetches `length` floats from `start` plus each of `streams`."""
        self._k, self._buffer, self._streams = k, buffer, streams
        self._cursor = k.local(start)
        self._floats_per_step = length / sizes.typical(steps)

    def advance(self, steps: int) -> None:
        cursor, length = self._k.get(self._cursor), math.ceil(self._floats_per_step * steps)
        for offset in range(0, length, self._k.target.cache_line // FLOAT_BYTES):
            for stream in self._streams:
                self._k.prefetch(self._buffer, cursor + (stream + offset))
        self._k.set(self._cursor, cursor + length)


class Accumulators:
    """A register tile of C: `rows` by `vectors` vectors of columns."""

    def __init__(self, k: Kernel, rows: int, vectors: int, depth: int) -> None:
        """`depth` is the total K of all calls to `accumulate`: a long sum is blocked."""
        self._k, self.rows, self.vectors = k, rows, vectors
        self._registers = [[k.local(k.vector(0)) for _ in range(vectors)] for _ in range(rows)]
        self._blocked_sums = BlockedSums(k, list(itertools.chain(*self._registers)), depth)

    def get(self, row: int, vector: int) -> Expr:
        return self._blocked_sums.total(self._registers[row][vector])

    def carry_partial_sums(
        self, buffer: Buffer, offset: Callable[[int, int], Expr], has_earlier: Expr, has_later: Expr
    ) -> None:
        """With K cut into blocks: add the earlier blocks' partial sums, and store the new ones."""
        k, cells = self._k, list(itertools.product(range(self.rows), range(self.vectors)))
        with k.when(has_earlier):
            for row, n in cells:
                earlier = k.load(buffer, offset(row, n), k.lanes)
                k.set(self._registers[row][n], k.get(self._registers[row][n]) + earlier)
        with k.when(has_later):
            for row, n in cells:
                k.store(buffer, offset(row, n), self.get(row, n))

    def accumulate(
        self,
        depth: int,
        a: AddressOfA,
        b: LoadOfB,
        prefetcher: PanelPrefetcher | None,
        rows: Sequence[int] | None = None,
        unrolled_fmas: int = _UNROLLED_FMAS,
    ) -> None:
        """The micro-kernel: add A·B to the tile, or to `rows` of it where others read padding."""
        k = self._k
        active = range(self.rows) if rows is None else rows
        probe, longest = e.variable(depth), sizes.upper(depth)
        is_contiguous = access.stride_along(a(active[0], probe)[1], probe) == 1
        # NEON loads a vector of A along K once, and each FMA takes its scalar from a lane.
        by_lane = k.target.multiplies_by_lane and is_contiguous and longest >= k.lanes

        def unrolled_steps(first: Expr, count: int) -> None:
            loads_vectors = by_lane and count == k.lanes
            a_vectors = {row: k.load(*a(row, first), k.lanes) for row in active if loads_vectors}
            for step in range(count):
                b_vectors = [b(vector, first + step) for vector in range(self.vectors)]
                for row in active:
                    if loads_vectors:
                        scalar = e.shuffle(a_vectors[row], a_vectors[row], [step] * k.lanes)
                    else:
                        scalar = k.load(*a(row, first + step))
                    for total, b_vector in zip(self._registers[row], b_vectors, strict=True):
                        k.set(total, e.fma(scalar, b_vector, k.get(total)))
                k.fence()  # or LLVM hoists the next step's loads, and the tile spills
            if prefetcher:
                prefetcher.advance(count)

        wanted_unroll = 2 ** int(math.log2(1.5 * unrolled_fmas / self.rows / self.vectors))
        unroll = k.lanes if by_lane else longest if longest < 4 else min(4, wanted_unroll)
        trips, rest = divmod(depth, unroll)
        block_trips = (
            BLOCK_TERMS // unroll if self._blocked_sums.is_blocked else max(longest // unroll, 1)
        )
        with k.loop(math.ceil(trips / block_trips)) as block:
            count = e.minimum(block_trips, trips - block * block_trips)
            with k.loop(count) as trip:
                unrolled_steps((block * block_trips + trip) * unroll, unroll)
            self._blocked_sums.count(count * unroll + rest)
        if sizes.is_ranged(rest):
            with k.loop(depth, depth - rest) as step:
                unrolled_steps(step, 1)
        elif rest:
            unrolled_steps(e.index(depth - rest), rest)


def register_tile_shapes(target: Target, columns: int) -> Iterator[tuple[int, int]]:
    """The register tiles that fit the target: each count of vectors, with its most rows."""
    # ARMv7's loads take no offset, so each row and each panel needs an address register.
    most_rows, most_vectors = (4, 2) if target.is_32_bit else (target.registers // 2, _MAX_VECTORS)
    for vectors in range(1, min(most_vectors, math.ceil(columns / target.lanes)) + 1):
        free = target.registers - vectors  # after B's vectors
        if target.multiplies_by_lane:
            rows = (free - 1) // (vectors + 1)  # each row also holds a vector of A
        else:
            rows = (free - (1 if target.has_fma else 2)) // vectors  # A's scalar, and a temporary
        if rows:
            yield vectors, min(rows, most_rows)


def padded_stride(target: Target, floats: int) -> int:
    """A row stride of an odd number of cache lines, which avoids conflict misses."""
    line = target.cache_line // FLOAT_BYTES
    return (math.ceil(floats / line) | 1) * line
