"""MatMul and Gemm. A constant B is packed; any other operand is read in place, with any strides."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from packager.ir.dtype import DType
from packager.ir.graph import Node
from packager.kernel.gpu.builder import GpuKernel
from packager.kernel.memory import Buffer, MemorySpace, View
from packager.topi.common.dense import MatmulOperands, has_packable_b, is_matmul
from packager.topi.cuda import cost
from packager.topi.cuda.epilogue import Epilogue
from packager.topi.cuda.gemm import Gemm
from packager.topi.cuda.generic import write_nest
from packager.topi.cuda.operands import (
    WORD,
    MatrixOperand,
    QuantizedOperand,
    bytes_of,
    pack_words,
    strided_operand,
    word_operand,
)
from packager.topi.cuda.sink import Sink
from packager.topi.cuda.template import GemmTemplate, has_gemm_types
from packager.topi.cuda.tiles import GemmSchedule, Tiles
from packager.topi.nest import Nest
from packager.topi.operators.weight_blocks import BLOCK_MATMUL
from packager.topi.template import Needs
from packager.topi.tensor import compute


class Dense(GemmTemplate):
    algorithm = "dense_cuda"

    @classmethod
    def needs(cls, node: Node) -> Needs | None:
        if not is_matmul(node) or not has_gemm_types(node):
            return None
        has_blocks = node.op == BLOCK_MATMUL and node.operands[2].shape[1] > 1
        if has_blocks and node.attrs["block_size"] * node.attrs["bits"] % WORD.bits:
            return None  # a word of codes must have one scale
        last = len(node.output.shape) - 1
        axes = {0: last} if "to" in node.attrs else {}
        return Needs(last, axes, packed_input=1 if has_packable_b(node) else None)

    def view(self, slot: int) -> View:
        return self._prepared if self.is_computed(slot) else super().view(slot)

    @cached_property
    def _prepared(self) -> View:
        """Where a launch of its own leaves a normalised A: at the start of the scratch memory."""
        dtype = DType.FLOAT16 if self.target.precision == "fp16" else DType.FLOAT32
        return View.dense(Buffer(dtype, MemorySpace.SCRATCH), self.inputs[0].shape)

    def cycles(self, schedule: GemmSchedule) -> float:
        preparing = cost.LAUNCH_CYCLES + 2 * cost.MEMORY_CYCLES
        return super().cycles(schedule) + preparing * self.is_computed(0)

    def write_launches(self, k: GpuKernel, schedule: GemmSchedule) -> None:
        if self.is_computed(0):
            a, view = self.inputs[0], self._prepared
            k.scratch(view.shape, view.buffer.dtype)
            write_nest(k, Nest.of(compute(a.shape, view.buffer.dtype, lambda *i: a[i]), view))
        super().write_launches(k, schedule)

    @cached_property
    def matrices(self) -> MatmulOperands:
        return MatmulOperands(self)

    @property
    def rows(self) -> int:
        return math.prod(self.matrices.row_shape)

    @property
    def _has_blocks(self) -> bool:
        return self.stage.op == BLOCK_MATMUL

    @property
    def tiles(self) -> type[Tiles]:
        """Weights in blocks have the range of their scales."""
        return self.tiles_for((0, 2 if self._has_blocks else 1))

    def pack(self, weights: np.ndarray) -> np.ndarray:
        if self._has_blocks:
            return pack_words(weights)
        return self.pack_b(weights.T if self.attrs.get("transb") else weights)

    def _b(self) -> MatrixOperand:
        m = self.matrices
        if not m.is_b_packed:
            return strided_operand(m.b, (m.depth, m.columns), m.b_offset)
        if not self._has_blocks:
            return self.packed_b(1, m.depth, m.columns)
        words = word_operand(m.b.buffer, 1, m.depth, m.columns, self.attrs["bits"])
        grids = [self.view(slot) for slot in (2, 3) if self.optional(slot)]
        return QuantizedOperand(
            **vars(replace(words, stored_bytes=words.stored_bytes + sum(map(bytes_of, grids)))),
            codes=m.b.buffer.dtype,
            block=self.attrs["block_size"],
            grids=grids,
            zero=self.attrs["zero"],
        )

    @cached_property
    def gemm(self) -> Gemm:
        m = self.matrices
        a = strided_operand(m.a, (self.rows, m.depth), m.a_offset)
        sink = Sink.through(Epilogue(self.workload, m.column_axis, m.columns, m.finish), m.position)
        count = math.prod(m.batch_shape)
        return Gemm(self.target, self.tiles, count, m.columns, a, self._b(), sink)
