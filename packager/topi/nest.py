"""An output's definition as a nest of loops, which the generic tier of each device starts from."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from packager.ir.layout import from_strides, long_axes
from packager.kernel import access
from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.kernel.memory import Buffer, View
from packager.topi.tensor import Tensor

_LONGEST_TRANSPOSED = 40  # terms of an expression that a transposing tile repeats for each lane


@dataclass(frozen=True)
class Nest:
    """One output as loops over `variables`, outermost first."""

    variables: tuple[Expr, ...]
    value: Expr
    buffer: Buffer
    offset: Expr

    @staticmethod
    def of(tensor: Tensor, view: View) -> Nest:
        """Adjacent axes collapse into one loop where every access's strides allow it."""
        long = long_axes(from_strides(view.strides), view.shape)
        # A ranged axis of at most one element needs its loop, for the runs in which it has none.
        order = [
            *(n for n, extent in enumerate(view.shape) if extent != 1 and n not in long),
            *long,
        ]
        apart = Nest._grouped(tensor, view, [[axis] for axis in order])
        groups: list[list[int]] = []
        for n, axis in enumerate(order):
            if n and apart._can_merge(*apart.variables[n - 1 : n + 1]):
                groups[-1].append(axis)
            else:
                groups.append([axis])
        return apart if len(groups) == len(order) else Nest._grouped(tensor, view, groups)

    @staticmethod
    def _grouped(tensor: Tensor, view: View, groups: Sequence[Sequence[int]]) -> Nest:
        position = [e.index(0)] * tensor.rank
        variables = []
        for group in groups:
            extents = [tensor.shape[axis] for axis in group]
            variables.append(e.variable(math.prod(extents)))
            for axis, i in zip(group, e.unravel(variables[-1], extents), strict=True):
                position[axis] = i
        return Nest(tuple(variables), tensor.stored(position), view.buffer, view.offset(position))

    def _can_merge(self, outer: Expr, inner: Expr) -> bool:
        terms = list(e.walk(self.value, lambda term: () if term.op == "load" else term.args))
        if outer in terms or inner in terms:
            return False
        for offset in [self.offset, *(term.args[0] for term in terms if term.op == "load")]:
            step = access.stride_along(offset, inner)
            if step is None or access.stride_along(offset, outer) != step * inner.payload:
                return False
        return True

    def work(self, weight: Callable[[Expr], int]) -> int:
        """The sum of each term's weight, times how many different values the term takes."""
        total = 0
        for term in e.walk(self.value, access.usual_operands):
            varying = term.args[0].free if term.op == "reduce" else term.free
            total += weight(term) * math.prod(variable.payload for variable in varying)
        return total

    def substitute(self, values: dict[Expr, Expr]) -> Nest:
        value, offset = (access.substitute(part, values) for part in (self.value, self.offset))
        return Nest(self.variables, value, self.buffer, offset)


def nests_of(outputs: Sequence[Tensor], views: Sequence[View]) -> list[Nest]:
    """Of the outputs that are not empty."""
    return [
        Nest.of(tensor, view) for tensor, view in zip(outputs, views, strict=True) if tensor.size
    ]


def transposed_variable(nest: Nest, vector: Expr) -> Expr | None:
    """The variable along which the inputs are contiguous, if more so than along `vector`."""
    terms = list(e.walk(nest.value))
    if len(terms) > _LONGEST_TRANSPOSED or any(term.op == "reduce" for term in terms):
        return None
    if any(term.op == "guard" and term.args[0].free != {vector} for term in terms):
        return None  # one on `vector` alone is the same along a row of a tile
    offsets = [term.args[0] for term in terms if term.op == "load"]

    def gathers(variable: Expr) -> int:
        return sum(access.stride_along(offset, variable) not in (0, 1) for offset in offsets)

    def reads_along(variable: Expr) -> bool:
        return any(access.stride_along(offset, variable) == 1 for offset in offsets)

    candidates = [v for v in nest.variables if reads_along(v) and gathers(v) < gathers(vector)]
    return min(candidates, key=gathers, default=None)
