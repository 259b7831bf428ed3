"""Cuts the keys of a token's attention into spans, where its heads are too few for the threads.

A task takes one span, with a softmax of its own, and leaves its peak, its total and its mean of the
values. The merge weighs each mean by the span's share of the whole softmax.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from packager.ir import sizes
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr, Index
from packager.kernel.maths.mathlib import decay
from packager.kernel.memory import View
from packager.topi.cpu.attention import Attention, larger
from packager.topi.cpu.epilogue import Epilogue
from packager.topi.cpu.gemm import FLOAT_BYTES, Accumulators
from packager.topi.cpu.tile_output import store_tile
from packager.topi.cpu.tiles import each_group
from packager.topi.tensor import Position

_TASKS_ENOUGH = 16
_LEAST_KEYS = 128  # with fewer, the merge costs what the threads gain
_KEYS_IN_PAIR = 512  # spans come in pairs, so that two threads get equal shares of any heads
_MERGED_VECTORS = 4


def _unsplit_tasks(template: Attention) -> int:
    return math.prod(template.heads) // template.group * template.rows


def _most_spans(template: Attention) -> int:
    return 2 * math.ceil(_TASKS_ENOUGH / 2 / max(sizes.lower(_unsplit_tasks(template)), 1))


def span_count(template: Attention) -> int:
    """It follows from the sizes alone, so that no schedule or thread count changes a result."""
    if not template.has_plain_weights:
        return 1
    keys = template.extents[1]
    is_short = sizes.indicator(keys < _LEAST_KEYS)
    has_enough = sizes.indicator(_unsplit_tasks(template) >= _TASKS_ENOUGH)
    spans = sizes.minimum(2 * math.ceil(keys / _KEYS_IN_PAIR), _most_spans(template))
    return sizes.maximum(spans * (1 - sizes.maximum(is_short, has_enough)), 1)


class SpanResults:
    """For each head, query and span: a mean of the values, then the peak and the total."""

    def __init__(self, k: Kernel, template: Attention) -> None:
        self.k, self.template = k, template
        self._spans = span_count(template)
        self._peak = math.ceil(template.extents[3] / k.lanes) * k.lanes
        line = k.target.cache_line // FLOAT_BYTES  # no two tasks share one
        length = math.ceil((self._peak + 2) / line) * line
        most_rows = min(sizes.upper(_unsplit_tasks(template)), _TASKS_ENOUGH - 1) * template.group
        self.buffer = k.common_scratch((most_rows, _most_spans(template), length)).buffer
        self._view = View.dense(self.buffer, (*template.heads, template.rows, self._spans, length))

    def offset(self, row: Position, span: Index, channel: Index) -> Expr:
        """A row is a head and a query."""
        return self._view.offset((*row, span, channel))

    def put_softmax(self, row: Position, span: Expr, peak: Expr, total: Expr) -> None:
        for number, value in enumerate((peak, total)):
            self.k.store(self.buffer, self.offset(row, span, self._peak + number), value)

    def merge(self) -> None:
        k, template, perm = self.k, self.template, self.template.attrs["perm"]
        epilogue = Epilogue(k, template.workload, len(perm) - 1)
        shares = k.stack((_most_spans(template),))
        row = tuple(map(e.axis, (*template.heads, template.rows)))

        def write_tile(start: Expr, counts: Sequence[int]) -> None:
            def mean(n: int, span: Expr) -> Expr:
                return k.load(self.buffer, self.offset(row, span, start + n * k.lanes), k.lanes)

            def position(_: Index, channel: Index) -> Sequence[Index]:
                return [(*row, start + channel)[axis] for axis in perm]

            acc = Accumulators(k, 1, len(counts), self._spans)
            acc.accumulate(self._spans, lambda _, span: (shares.buffer, span), mean, None, unroll=1)
            store_tile(k, epilogue, acc, counts, position)

        with k.loop_over([axis for axis in row if axis.op == "var"]):
            self._share_out(row, shares)
            for start, counts in each_group(k, template.extents[3], _MERGED_VECTORS * k.lanes):
                write_tile(start, counts)

    def _share_out(self, row: Position, shares: View) -> None:
        k = self.k

        def softmax(span: Index, number: int) -> Expr:
            return k.load(self.buffer, self.offset(row, span, self._peak + number))

        peak, total = k.local(softmax(0, 0)), k.local(e.const(0, self.buffer.dtype))
        with k.loop(self._spans, 1) as span:
            k.set(peak, larger(softmax(span, 0), k.get(peak)))
        with k.loop(self._spans) as span:
            weight = softmax(span, 1) * decay(softmax(span, 0) - k.get(peak))
            k.store(shares.buffer, span, weight)
            k.set(total, k.get(total) + weight)
        with k.loop(self._spans) as span:
            share = k.load(shares.buffer, span) / k.get(total)
            if self.template.attrs["on_weights"]:  # which clear NaNs
                share = e.select(e.is_nan(share), 0, share)
            k.store(shares.buffer, span, share)
