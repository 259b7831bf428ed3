"""The operators fused after a template's own, as an expression of what the template computed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from packager.kernel import expr as e
from packager.kernel.expr import Expr, Index
from packager.topi.tensor import Position, compute, placed
from packager.topi.workload import Workload

# Completes the template's own operator at a position, as by adding its bias.
Finish: TypeAlias = Callable[[Expr, Position], Expr]


class Element(NamedTuple):
    value: Expr  # to store
    raw: Expr  # the term in it that stands for what the template computed


class FusedOutput:
    """A kernel's output, whose vectors run along `axis`."""

    def __init__(self, workload: Workload, axis: int, finish: Finish) -> None:
        assert workload.anchor is not None
        own = workload.anchor.outputs[0]
        self.axis, self.view = axis, workload.output_views[0]
        self._raw_type = own.dtype.arithmetic
        self._own = compute(own.shape, own.dtype, lambda *i: finish(self._raw(i), i))
        self._result = workload.result(self._own)

    def element(self, position: Sequence[Index]) -> Element:
        at = self._own.normalized(position)
        return Element(self._result.stored(at), self._raw(at))

    def in_lane(self, first: Sequence[Index], lane: Expr) -> Element:
        """Of the vector that starts at `first`."""
        return self.element(placed(first, [self.axis], [first[self.axis] + lane]))

    def _raw(self, position: Position) -> Expr:
        return e.node("raw", self._raw_type, position)
