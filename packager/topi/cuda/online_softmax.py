"""A softmax over keys that come a step at a time, and in parts that are merged later."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.expr import Expr, Index
from packager.kernel.gpu.builder import GpuKernel
from packager.kernel.gpu.hardware import WARP
from packager.kernel.gpu.instructions import exp2, larger
from packager.kernel.gpu.team import Team
from packager.kernel.lanes import lanes_of, packed
from packager.kernel.maths.mathlib import LN2
from packager.kernel.memory import View
from packager.topi.cuda.attention_warps import Scores, Warp


def _decay(x: Expr, peak: Expr, halvings: int = 0) -> Expr:
    """exp(x - peak) / 2**halvings. While all scores are -inf, so is the peak, and this is zero."""
    return exp2(e.fma(x - e.select(peak > -math.inf, peak, 0), 1 / LN2, -halvings))


@dataclass(frozen=True)
class Partials:
    """What each part of the keys gives a query. The first axis counts the parts."""

    sums: View  # of its weights times the values
    scales: View  # its peak, and the sum of its weights

    def store(self, k: GpuKernel, at: Sequence[Index], channel: Expr, sums: Expr) -> None:
        k.store(self.sums.buffer, self.sums.offset((*at, channel)), sums)

    def store_scales(self, k: GpuKernel, at: Sequence[Index], peak: Expr, total: Expr) -> None:
        k.store(self.scales.buffer, self.scales.offset((*at, 0)), packed([peak, total]))

    def merged(
        self, k: GpuKernel, at: Sequence[Index], channel: Expr, width: int
    ) -> tuple[Expr, Expr, Expr]:
        """The peak, the total and a vector of sums."""
        places = [(part, *at) for part in range(self.sums.shape[0])]
        pairs = [k.load(self.scales.buffer, self.scales.offset((*i, 0)), 2) for i in places]
        peaks, totals = zip(*map(lanes_of, pairs), strict=True)
        vectors = [k.load(self.sums.buffer, self.sums.offset((*i, channel)), width) for i in places]
        if len(places) == 1:
            return peaks[0], totals[0], vectors[0]
        peak = functools.reduce(larger, peaks)
        factors = [_decay(each, peak) for each in peaks]
        total, sums = (
            functools.reduce(operator.add, map(operator.mul, terms, factors))
            for terms in (totals, vectors)
        )
        return peak, total, sums


class OnlineSoftmax:
    """Keeps a warp's sums relative to the highest score that each query has had."""

    def __init__(self, warp: Warp, halvings: int, sums_in_blocks: bool) -> None:
        self._warp, self._halvings, self._sums_in_blocks = warp, halvings, sums_in_blocks
        self._peaks, self._totals = (
            [warp.k.local(e.const(start, DType.FLOAT32)) for _ in warp.rows]
            for start in (-math.inf, 0)
        )
        self._row = Team(warp.k, warp.lane, WARP, warp.row_lanes)

    def add(self, scores: Scores, values: View, slot: Index) -> None:
        """A NaN does not reach the peak, but it does reach the total."""
        warp, k = self._warp, self._warp.k
        weights, earlier = [], []
        for vectors, peak, total, sums in zip(
            scores, self._peaks, self._totals, warp.sums, strict=True
        ):
            before = k.get(peak)
            highest = functools.reduce(larger, itertools.chain(*map(lanes_of, vectors)), before)
            for step in range(warp.row_lanes.bit_length() - 1):
                highest = larger(highest, k.exchange(highest, 1 << step))
            factor = _decay(before, highest)
            weights.append([_decay(vector, highest, self._halvings) for vector in vectors])
            terms = itertools.chain(*map(lanes_of, weights[-1]))
            k.set(peak, highest)
            k.set(total, e.fma(k.get(total), factor, functools.reduce(operator.add, terms)))
            for local in sums:
                shrunk = k.get(local) * factor
                k.set(local, 0 if self._sums_in_blocks else shrunk)
                earlier += [(local, shrunk)] * self._sums_in_blocks
        warp.weigh(weights, values, slot)
        for local, shrunk in earlier:
            k.set(local, k.get(local) + shrunk)

    def store(self, staged: Partials) -> None:
        warp, k = self._warp, self._warp.k
        for row, peak, own, sums in zip(
            warp.rows, self._peaks, self._totals, warp.sums, strict=True
        ):
            total = self._row.combined("sum", k.get(own))
            with k.when(e.equal(warp.member, 0)):
                staged.store_scales(k, (warp.slice, row), k.get(peak), total)
            for channel, local in zip(warp.channels, sums, strict=True):
                staged.store(k, (warp.slice, row), channel, k.get(local))
