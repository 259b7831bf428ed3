"""What the GPU's templates share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.ir.graph import Node, Value
from packager.kernel.builder import Kernel
from packager.kernel.gpu.builder import GpuKernel
from packager.target import Target
from packager.topi.cuda.gemm import Gemm
from packager.topi.cuda.tiles import FloatTiles, GemmSchedule, TensorTiles, Tiles
from packager.topi.template import Schedule, Template
from packager.topi.workload import Workload


def are_float_tensors(*values: Value) -> bool:
    return all(v.dtype in (DType.FLOAT32, DType.FLOAT16) and v.type.size for v in values)


def has_ranged_b(node: Node) -> bool:
    """Whether a matmul's K or N varies, or a convolution's filters. Only M and the batch may."""
    shape = node.operands[1].shape
    return sizes.is_ranged(shape if node.op == "Conv" else shape[-2:])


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

    def argument(self, slot: int) -> int:
        """An input that is stored as half is read as such, from behind the Cast that widens it."""
        number, arguments = super().argument(slot), len(self.workload.inputs)
        if number < arguments:
            return number
        widening = self.workload.stages[number - arguments]
        assert widening.op == "Cast" and widening.inputs[0] is not None
        return widening.inputs[0]


class GemmTemplate(CudaTemplate[GemmSchedule]):
    @property
    @abstractmethod
    def gemm(self) -> Gemm: ...

    @property
    def tiles(self) -> type[Tiles]:
        """Tensor cores take half. A constant that is still float32 was found not to fit it."""
        factors = (self.workload.inputs[self.argument(slot)] for slot in (0, 1))
        may_narrow = self.target.precision == "fp16"
        in_half = all(
            x.type.dtype is DType.FLOAT16 or (may_narrow and not x.is_constant) for x in factors
        )
        return TensorTiles if in_half and self.gpu.has_tensor_cores else FloatTiles

    @property
    def flops(self) -> int:
        g = self.gemm
        return 2 * g.matrices * g.rows * g.columns * g.depth

    def space(self) -> Iterator[GemmSchedule]:
        # Partial sums would take scratch memory for the largest sizes.
        return self.gemm.space(splits_for_speed=self.workload.ranged is None)

    def cycles(self, schedule: GemmSchedule) -> float:
        return self.gemm.cycles(schedule)

    def write_launches(self, k: GpuKernel, schedule: GemmSchedule) -> None:
        self.gemm.write(k, schedule)
