"""Turns a definition's scalar expression into statements that compute a vector of it."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.kernel import access
from packager.kernel import expr as e
from packager.kernel.builder import Kernel, Local, Mask
from packager.kernel.expr import Expr
from packager.kernel.lanes import any_lane, fold_lanes
from packager.kernel.maths.gates import gated, gated_operands
from packager.kernel.sums import BlockedSums

_PARTIAL_RESULTS = 4  # independent accumulators of a reduction, to hide the latency of an add


@dataclass(frozen=True)
class Emitter:
    """Emits expressions at one place in a kernel, each at most once.

    Whatever depends on the variable `lane` becomes a vector, with one lane for each of the
    variable's values. The rest stays scalar.
    """

    k: Kernel
    known: ChainMap[Expr, Expr]
    lane: Expr | None = None
    guarded: Expr | None = None  # the lanes that enclosing guards let through

    @staticmethod
    def at(k: Kernel, known: Mapping[Expr, Expr] | None = None) -> Emitter:
        return Emitter(k, ChainMap(dict(known or {})))

    def inside(self) -> Emitter:
        """An emitter for a nested block, whose values must not be used outside it."""
        return replace(self, known=self.known.new_child())

    def across(self, lane: Expr) -> Emitter:
        inner = replace(self.inside(), lane=lane, guarded=None)
        inner.known[lane] = e.iota(self.k.lanes)
        return inner

    def vector(self, root: Expr) -> Expr:
        return e.splat(self.emit(root), self.k.lanes)

    def emit(self, root: Expr) -> Expr:
        known = self.known
        for expr in e.walk(root, self._eager_operands, known.__contains__):
            if expr not in known:  # a reduction may have emitted it meanwhile
                known[expr] = self._emit_one(expr)
        return known[root]

    def hoist(self, root: Expr, bound: frozenset[Expr]) -> None:
        """Emit now the reductions and fallbacks in `root` that need only the variables `bound`."""
        for term in e.walk(root, access.unguarded_operands):
            if term.op in ("reduce", "fallback") and term.free <= bound:
                self.emit(term)

    def _eager_operands(self, expr: Expr) -> Sequence[Expr]:
        if expr.op == "load" and (run := self._run_of(expr)) is not None:
            return [atom for atom in e.linear_form(expr.args[0])[0] if atom is not run]
        return access.eager_operands(expr)

    def _run_of(self, load: Expr) -> Expr | None:
        """The term of its offset by which the lanes read adjacent elements, if they do.

        That is the lane itself, or its quotient where several lanes share a packed byte.
        """
        if self.lane is None:
            return None
        if access.stride_along(load.args[0], self.lane) == 1:
            return self.lane
        if load.dtype is not DType.UINT8 or self.guarded is not None or self.k.target.gpu:
            return None
        varying = {a: w for a, w in e.linear_form(load.args[0])[0].items() if self.lane in a.free}
        shared = (self.lane // count for count in (2, 4) if count < self.k.lanes)
        return next((run for run in shared if varying == {run: 1}), None)

    def _emit_one(self, expr: Expr) -> Expr:
        if expr.op == "guard":
            return self._guard(expr)
        if expr.op == "fallback":
            return self._fallback(expr)
        if expr.op == "check":
            return self._check(expr)
        if expr.op in ("load", "reduce") and self.lane is not None and self.lane not in expr.free:
            return self._uniform(expr)
        if expr.op == "load":
            return self._load(expr)
        if expr.op == "reduce":
            return self._reduce(expr)
        if operands := gated_operands(expr):
            return gated(self.known[operands[0]], self.known[operands[1]], self.k.target)
        args = [self.known[arg] for arg in expr.args]
        if all(new is old for new, old in zip(args, expr.args, strict=True)):
            return expr
        return access.rebuild(expr, args)

    def _uniform(self, expr: Expr) -> Expr:
        """A load or reduction that all lanes share. It is safe if any one of them wants it."""
        scalar = replace(self, lane=None, guarded=None)
        if self.guarded is None:
            return scalar.emit(expr)
        result = self._placeholder(expr)
        with self.k.when(any_lane(self.guarded)):
            self.k.set(result, scalar.inside().emit(expr))
        return self.k.get(result)

    def _load(self, expr: Expr) -> Expr:
        if self.lane is None:
            return self.k.load(expr.payload, self.known[expr.args[0]])
        if (run := self._run_of(expr)) is not None:
            atoms, constant = e.linear_form(expr.args[0])
            terms = [(self.known[atom], w) for atom, w in atoms.items() if atom is not run]
            offset = e.weighted_sum(terms, constant)
            if run is not self.lane:
                count, lanes = run.payload, self.k.lanes
                few = self.k.load(
                    expr.payload, offset, lanes // count, -(-self.lane.payload // count)
                )
                return e.shuffle(few, few, [lane // count for lane in range(lanes)])
        else:
            offset = e.splat(self.known[expr.args[0]], self.k.lanes)
        mask: Mask = self.lane.payload if self.guarded is None else self.guarded
        return self.k.load(expr.payload, offset, self.k.lanes, mask)

    def _active(self) -> Expr:
        assert self.lane is not None
        return e.iota(self.k.lanes) < self.lane.payload if self.guarded is None else self.guarded

    def _placeholder(self, expr: Expr) -> Local:
        lanes = self.k.lanes if self.lane in expr.free else 1
        return self.k.local(e.splat(e.const(0, expr.dtype), lanes))

    def _guard(self, expr: Expr) -> Expr:
        condition = self.known[expr.args[0]]
        sides = ((condition, expr.args[1]), (~condition, expr.args[2]))
        if condition.lanes > 1:
            chosen, otherwise = (
                replace(self.inside(), guarded=self._active() & lanes).emit(side)
                for lanes, side in sides
            )
            return e.select(condition, chosen, otherwise)
        result = self._placeholder(expr)
        for taken, side in sides:
            with self.k.when(taken):
                self.k.set(result, self.inside().emit(side))
        return self.k.get(result)

    def _fallback(self, expr: Expr) -> Expr:
        condition, usual = (self.known[arg] for arg in expr.args[:2])
        result = self._placeholder(expr)
        self.k.set(result, usual)
        is_needed = any_lane(~condition & self._active()) if condition.lanes > 1 else ~condition
        with self.k.when(is_needed):
            self.k.set(result, e.select(condition, usual, self.inside().emit(expr.args[2])))
        return self.k.get(result)

    def _check(self, expr: Expr) -> Expr:
        condition = self.known[expr.args[0]]
        broken = ~condition if self.lane is None else any_lane(~condition & self._active())
        with self.k.when(broken):
            self.k.fail(expr.payload)
        return condition

    def _reduce(self, expr: Expr) -> Expr:
        kind, variables = expr.payload
        body = expr.args[0]
        for inner in unguarded_reductions(body):
            if inner.free <= expr.free:
                self.emit(inner)
        if self.lane is None and self.k.target.gpu is None:
            along = contiguous_variable(body, variables)
            if along is not None:
                return self._reduce_along(kind, body, along, variables)
        lanes = 1 if self.lane is None else self.k.lanes
        total = self.k.local(e.splat(access.identity(kind, expr.dtype), lanes))
        terms = math.prod(variable.payload for variable in variables)
        blocks = BlockedSums(self.k, [total] if kind == "sum" else [], terms)
        with self.k.loop_over(variables):
            self.inside()._accumulate(kind, total, body)
            blocks.count(1)
        return blocks.total(total)

    def _reduce_along(self, kind: str, body: Expr, along: Expr, variables: Sequence[Expr]) -> Expr:
        """A scalar result, from vectors that run along one of the reduction's own variables."""
        k = self.k
        neutral = access.identity(kind, body.dtype)
        count = min(_PARTIAL_RESULTS, -(-sizes.upper(along.payload) // k.lanes))
        totals = [k.local(e.splat(neutral, k.lanes)) for _ in range(count)]
        outer = [variable for variable in variables if variable is not along]
        terms = math.prod(v.payload for v in outer) * math.ceil(along.payload / (count * k.lanes))
        blocks = BlockedSums(k, totals if kind == "sum" else [], terms)

        def add_vector(total: Local, start: Expr, length: int) -> None:
            lane = e.variable(length)
            term = access.substitute(body, {along: start + lane})
            if length != k.lanes:
                live = e.iota(k.lanes) < length
                value = e.select(live, self.across(lane).emit(term), neutral)
                k.set(total, access.COMBINE[kind](k.get(total), value))
            else:
                self.across(lane)._accumulate(kind, total, term)

        def add_run(start: Expr, length: int) -> None:
            for total, first in zip(totals, range(0, sizes.upper(length), k.lanes), strict=False):
                with k.unless_zero(sizes.maximum(length - first, 0)):
                    add_vector(total, start + first, sizes.minimum(k.lanes, length - first))
            blocks.count(1)

        runs, rest = divmod(along.payload, count * k.lanes)
        with self.k.loop_over(outer):
            if runs:
                with k.loop(runs) as run:
                    add_run(run * count * k.lanes, count * k.lanes)
            add_run(e.index(along.payload - rest), rest)
        result = blocks.total(totals[0])
        for total in totals[1:]:
            result = access.COMBINE[kind](result, blocks.total(total))
        return fold_lanes(kind, result)

    def _accumulate(self, kind: str, total: Local, term: Expr) -> None:
        if kind == "sum" and term.op == "mul":
            left, right = (self.emit(factor) for factor in term.args)
            self.k.set(total, e.fma(left, right, self.k.get(total)))
        else:
            self.k.set(total, access.COMBINE[kind](self.k.get(total), self.emit(term)))


def unguarded_reductions(root: Expr) -> list[Expr]:
    """The reductions that evaluating `root` is sure to need, inner ones first."""
    return [expr for expr in e.walk(root, access.unguarded_operands) if expr.op == "reduce"]


def contiguous_variable(body: Expr, variables: Sequence[Expr]) -> Expr | None:
    """The longest of `variables` along which `body` can be computed with plain vector loads."""
    offsets = [load.args[0] for load in access.loads(body)]
    for variable in sorted(variables, key=lambda variable: -sizes.typical(variable.payload)):
        strides = {access.stride_along(offset, variable) for offset in offsets}
        if sizes.typical(variable.payload) >= 4 and 1 in strides and strides <= {0, 1}:
            return variable
    return None
