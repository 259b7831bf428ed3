"""An all-reduce: threads of one block split a reduction's terms, and all get its result."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from packager.ir import sizes
from packager.kernel import access
from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.kernel.gpu.builder import GpuKernel
from packager.kernel.gpu.hardware import WARP
from packager.kernel.gpu.vectors import emit_vector, smallest_stride, vector_width
from packager.kernel.lanes import fold_lanes
from packager.kernel.sums import BlockedSums
from packager.kernel.vectorize import Emitter, unguarded_reductions

MAX_UNROLLED_TRIPS = 8  # trips; the compiler then keeps in registers what a later pass reads again


def outermost_reductions(value: Expr, bound: frozenset[Expr]) -> list[Expr]:
    """The reductions that `value` is sure to need and that depend only on `bound`, inner first."""
    return [term for term in unguarded_reductions(value) if term.free <= bound]


@dataclass(frozen=True)
class Terms:
    """A reduction over a single variable, which follows memory as far as it can."""

    kind: str
    body: Expr
    variable: Expr
    width: int

    @staticmethod
    def of(reduction: Expr) -> Terms:
        (kind, variables), body = reduction.payload, reduction.args[0]
        ordered = sorted(variables, key=lambda variable: -smallest_stride(body, variable))
        extents = [variable.payload for variable in ordered]
        flat = e.variable(math.prod(extents))
        body = access.substitute(body, dict(zip(ordered, e.unravel(flat, extents), strict=True)))
        return Terms(kind, body, flat, vector_width(body, flat))

    @property
    def vectors(self) -> int:
        terms: int = self.variable.payload
        return terms // self.width


@dataclass(frozen=True)
class Team:
    """`size` threads that are `spacing` apart in a block of `threads`. All are powers of two."""

    k: GpuKernel
    thread: Expr
    threads: int
    size: int
    spacing: int = 1

    @property
    def member(self) -> Expr:
        return self.thread // self.spacing % self.size

    @property
    def number(self) -> Expr:
        """Of this team in its block."""
        return self.thread // (self.spacing * self.size) * self.spacing + self.thread % self.spacing

    def distribute(
        self, count: int, part: e.Index = 0, parts: int = 1
    ) -> Iterator[tuple[Expr, Expr]]:
        """Distribute `count` items, of which `parts` teams take one part each.

        Yields this thread's item and whether it has one. If not, the item is still a valid one.
        """
        trips = math.ceil(count / (self.size * parts))

        def item(trip: e.Index) -> tuple[Expr, Expr]:
            number = (e.index(part) * trips + trip) * self.size + self.member
            return e.minimum(number, count - 1), number < count

        if not sizes.is_ranged(trips) and trips <= MAX_UNROLLED_TRIPS:
            yield from map(item, range(trips))
        else:
            with self.k.loop(trips) as trip:
                yield item(trip)

    def reduce(self, emitter: Emitter, terms: Terms, part: e.Index = 0, parts: int = 1) -> Expr:
        """Every thread of the block must come here. The order of the terms is fixed."""
        k, combine = self.k, access.COMBINE[terms.kind]
        neutral = access.identity(terms.kind, terms.body.dtype)
        total = k.local(e.splat(neutral, terms.width))
        trips = math.ceil(terms.vectors / (self.size * parts))
        blocks = BlockedSums(k, [total] if terms.kind == "sum" else [], trips)
        for number, is_own in self.distribute(terms.vectors, part, parts):
            value = emit_vector(
                emitter, terms.body, terms.variable, number * terms.width, terms.width
            )
            k.set(total, combine(k.get(total), e.select(is_own, value, neutral)))
            blocks.count(1)
        return self.combined(terms.kind, fold_lanes(terms.kind, blocks.total(total)))

    def combined(self, kind: str, value: Expr) -> Expr:
        """Of every member's value. All of a warp must come here, or of a larger team's block."""
        k, combine = self.k, access.COMBINE[kind]
        in_warp = min(self.size, max(WARP // self.spacing, 1))
        for step in range(in_warp.bit_length() - 1):
            value = combine(value, k.exchange(value, self.spacing << step))
        if in_warp == self.size:
            return value
        warps = self.size // in_warp
        staged = k.shared([warps, self.threads // self.size], value.dtype)
        with k.when(e.equal(self.member % in_warp, 0)):
            k.store(staged.buffer, staged.offset((self.member // in_warp, self.number)), value)
        k.barrier()
        values = [k.load(staged.buffer, staged.offset((n, self.number))) for n in range(warps)]
        return functools.reduce(combine, values)
