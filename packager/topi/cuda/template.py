"""What the GPU's templates share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator

from packager.ir.dtype import DType
from packager.ir.graph import Value
from packager.kernel import access
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr
from packager.kernel.gpu import GpuKernel
from packager.kernel.memory import View
from packager.kernel.team import vector_width
from packager.kernel.vectorize import Emitter
from packager.target import Target
from packager.topi.cuda.product import Product
from packager.topi.cuda.tiles import ProductSchedule
from packager.topi.template import Schedule, Template
from packager.topi.tensor import Position, Routine, Tensor, compute, placed
from packager.topi.workload import Workload


def are_float_tensors(*values: Value) -> bool:
    return all(v.dtype in (DType.FLOAT32, DType.FLOAT16) and v.type.size for v in values)


class CudaTemplate(Template[Schedule]):
    def __init__(self, workload: Workload, target: Target) -> None:
        assert target.gpu is not None
        super().__init__(workload, target)
        self.gpu = target.gpu

    def write(self, k: Kernel, schedule: Schedule) -> None:
        assert isinstance(k, GpuKernel)
        self.write_launches(k, schedule)

    @abstractmethod
    def write_launches(self, k: GpuKernel, schedule: Schedule) -> None: ...

    def view(self, slot: int) -> View:
        """One of the operator's inputs as it is stored, which may be as half."""
        return self.workload.views[self._argument(slot)]

    def optional(self, slot: int) -> Tensor | None:
        is_given = slot < len(self.stage.inputs) and self.stage.inputs[slot] is not None
        return self.workload.input_tensors[self._argument(slot)] if is_given else None

    def _argument(self, slot: int) -> int:
        number, arguments = self.stage.inputs[slot], len(self.workload.inputs)
        assert number is not None
        if number >= arguments:
            widening = self.workload.stages[number - arguments]
            assert widening.op == "Cast" and widening.inputs[0] is not None
            return widening.inputs[0]
        return number


class ProductTemplate(CudaTemplate[ProductSchedule]):
    @property
    @abstractmethod
    def product(self) -> Product: ...

    @property
    def flops(self) -> int:
        p = self.product
        return 2 * p.matrices * p.rows * p.columns * p.depth

    def space(self) -> Iterator[ProductSchedule]:
        return self.product.space()

    def cycles(self, schedule: ProductSchedule) -> float:
        return self.product.cycles(schedule)

    def write_launches(self, k: GpuKernel, schedule: ProductSchedule) -> None:
        self.product.write(k, schedule)


class Epilogue:
    """Takes a template's sums through the operators fused after it, and into memory."""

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
        sample = self._result.stored(position)
        self.operations = sum(term.dtype.is_float for term in e.walk(sample))
        self.width = 1
        if access.stride_along(self._view.offset(position), along) == 1:
            sums = _sum_at(self._own.normalized(position))
            self.width = vector_width(sample, along, given=sums)

    def store(self, k: GpuKernel, position: Position, sums: Expr) -> None:
        """Finish the outputs that start at `position`: `width` of them, or a divisor of that."""
        lane = e.axis(sums.lanes)
        at = self._own.normalized(placed(position, [self._axis], [position[self._axis] + lane]))
        emitter = Emitter.at(k, {_sum_at(at): sums})
        with k.vectors(sums.lanes):
            value = (emitter.across(lane) if lane.free else emitter).vector(self._result.stored(at))
        k.store(self._view.buffer, self._view.offset(position), value)


def _sum_at(position: Position) -> Expr:
    """Stands for what the template computed."""
    return e.node("sum", DType.FLOAT32, position)
