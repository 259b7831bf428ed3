"""What the GPU's templates share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from packager.ir.dtype import DType
from packager.ir.graph import Node, Value
from packager.kernel.builder import Kernel
from packager.kernel.gpu.builder import GpuKernel
from packager.target import Target
from packager.topi.cuda.gemm import Gemm
from packager.topi.cuda.operands import (
    MatrixOperand,
    pack_columns,
    pack_words,
    packed_operand,
    word_operand,
)
from packager.topi.cuda.tiles import (
    ByteTensorTiles,
    ByteTiles,
    FloatTiles,
    GemmSchedule,
    TensorTiles,
    Tf32Tiles,
    Tiles,
)
from packager.topi.template import Schedule, Template
from packager.topi.tensor import Routine, Tensor
from packager.topi.workload import Workload

_WIDE_RANGES = (DType.FLOAT32, DType.BFLOAT16, DType.FLOAT8_E8M0FNU)


def are_float_tensors(*values: Value) -> bool:
    return all(v.dtype in (DType.FLOAT32, DType.FLOAT16) and v.type.size for v in values)


def has_gemm_types(node: Node) -> bool:
    """Floats, perhaps with narrow weights, or the codes of a quantised layer."""
    x, w = node.operands[:2]
    has_narrow_weights = w.data is not None and w.dtype.size <= 2 and bool(w.type.size)
    if node.attrs.get("to") == DType.INT32.value:
        return x.dtype is DType.INT8 and bool(x.type.size) and has_narrow_weights
    return are_float_tensors(x) and (are_float_tensors(w) or has_narrow_weights)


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
        stage = self.workload.stages[number - arguments]
        source = stage.inputs[0]
        return (
            source if stage.op == "Cast" and source is not None and source < arguments else number
        )

    def is_computed(self, slot: int) -> bool:
        """Whether operators that are fused before the template's own give it that input."""
        return self.argument(slot) >= len(self.workload.inputs)

    def is_constant(self, slot: int) -> bool:
        return not self.is_computed(slot) and super().is_constant(slot)

    @cached_property
    def inputs(self) -> list[Tensor]:
        """As the operator takes them: widened, if they are stored as half."""
        tensors = self.workload.tensors()
        assert not isinstance(tensors, Routine)
        return [tensors[number] for number in self.stage.inputs if number is not None]

    def tiles_for(self, slots: Iterable[int]) -> type[Tiles]:
        """For products of these inputs. A constant that is not half was found not to fit it."""
        factors = [(self.view(slot).buffer.dtype, self.is_constant(slot)) for slot in slots]
        precision, has_tensor_cores = self.target.precision, self.gpu.has_tensor_cores
        if factors[0][0] is DType.INT8:
            return ByteTensorTiles if has_tensor_cores else ByteTiles
        in_half = all(
            dtype is DType.FLOAT16
            or (precision == "fp16" and not (is_constant and dtype in _WIDE_RANGES))
            for dtype, is_constant in factors
        )
        if in_half and has_tensor_cores:
            return TensorTiles
        return Tf32Tiles if precision == "tf32" else FloatTiles


class GemmTemplate(CudaTemplate[GemmSchedule]):
    @property
    @abstractmethod
    def gemm(self) -> Gemm: ...

    @property
    def tiles(self) -> type[Tiles]:
        return self.tiles_for((0, 1))

    def pack_b(self, matrices: np.ndarray) -> np.ndarray:
        return pack_columns(matrices) if self.tiles.packing == 1 else pack_words(matrices)

    def packed_b(self, matrices: int, depth: int, columns: int) -> MatrixOperand:
        operand = packed_operand if self.tiles.packing == 1 else word_operand
        return operand(self.view(1).buffer, matrices, depth, columns)

    @property
    def flops(self) -> int:
        g = self.gemm
        return 2 * g.matrices * g.rows * g.columns * g.depth

    @cached_property
    def sized_gemm(self) -> Gemm:
        """For schedules and estimates."""
        return replace(self.gemm, ranged=self.ranged.gemm) if self.workload.ranged else self.gemm

    def space(self) -> Iterator[GemmSchedule]:
        return self.sized_gemm.space()

    def cycles(self, schedule: GemmSchedule) -> float:
        return self.sized_gemm.cycles(schedule)

    def write_launches(self, k: GpuKernel, schedule: GemmSchedule) -> None:
        self.gemm.write(k, schedule)
