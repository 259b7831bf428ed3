"""Takes a template's sums through the operators fused after it, and into memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from packager.ir.dtype import DType
from packager.kernel import access
from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.kernel.gpu import GpuKernel
from packager.kernel.team import vector_width
from packager.kernel.vectorize import Emitter
from packager.topi.tensor import Position, Routine, compute, placed
from packager.topi.workload import Workload

Store: TypeAlias = Callable[[Expr], None]  # takes a vector of sums


class Epilogue:
    def __init__(
        self,
        workload: Workload,
        axis: int,
        run: int,
        finish: Callable[[Expr, Position], Expr],
    ) -> None:
        """Vectors lie along `axis`, within runs of `run`. `finish` adds the operator's bias."""
        assert workload.anchor is not None
        own = workload.anchor.outputs[0]
        self._axis, self._view = axis, workload.output_views[0]
        self._own = compute(own.shape, own.dtype, lambda *i: finish(_sum_at(i), i))
        result = workload.define(self._own)
        assert not isinstance(result, Routine)
        self._result = result[0]
        position = [e.variable(extent) for extent in own.shape]
        along = position[axis] = e.variable(run)
        sample, sums = self._result.stored(position), _sum_at(self._own.normalized(position))
        self.operations = sum(term.dtype.is_float for term in e.walk(sample))
        loads = _early_loads(sample, sums)
        self.channel_loads = sum(load.free <= {along} for load in loads)  # such as a bias
        self.element_loads = len(loads) - self.channel_loads  # such as a residual
        is_dense = access.stride_along(self._view.offset(position), along) == 1
        self.width = vector_width(sample, along, given=sums) if is_dense else 1

    def begin(self, k: GpuKernel, position: Position, lanes: int) -> Store:
        """Load what the outputs that start at `position` need besides their sums.

        The sooner this comes, the less there is to wait for. `lanes` divides `width`.
        """
        lane = e.axis(lanes)
        at = self._own.normalized(placed(position, [self._axis], [position[self._axis] + lane]))
        value, given = self._result.stored(at), _sum_at(at)
        with k.vectors(lanes):
            emitter = Emitter.at(k).across(lane) if lane.free else Emitter.at(k)
            for load in _early_loads(value, given):
                emitter.emit(load)

        def store(sums: Expr) -> None:
            emitter.known[given] = sums
            with k.vectors(lanes):
                k.store(self._view.buffer, self._view.offset(position), emitter.vector(value))

        return store


def _sum_at(position: Position) -> Expr:
    """Stands for what the template computed."""
    return e.node("sum", DType.FLOAT32, position)


def _early_loads(value: Expr, sums: Expr) -> list[Expr]:
    """Those that are sure to happen, and whose addresses the sums have no part in."""
    loads = (term for term in e.walk(value, access.eager_operands) if term.op == "load")
    return [load for load in loads if sums not in e.walk(load)]
