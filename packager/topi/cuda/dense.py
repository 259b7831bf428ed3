"""MatMul and Gemm. A constant B is packed; any other operand is read in place, with any strides."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from packager.ir import sizes
from packager.ir.graph import Node
from packager.kernel.expr import Expr
from packager.kernel.memory import View
from packager.topi.common.dense import MatmulOperands, has_packable_b, is_matmul
from packager.topi.cuda.epilogue import Epilogue
from packager.topi.cuda.gemm import Gemm, pack_columns, packed_operand
from packager.topi.cuda.sink import Sink
from packager.topi.cuda.staging import ALWAYS, MatrixOperand
from packager.topi.cuda.template import GemmTemplate, are_float_tensors, has_ranged_b
from packager.topi.template import Needs


class Dense(GemmTemplate):
    algorithm = "dense_cuda"

    @classmethod
    def needs(cls, node: Node) -> Needs | None:
        if not is_matmul(node) or not are_float_tensors(*node.operands[:2]) or has_ranged_b(node):
            return None
        return Needs(len(node.output.shape) - 1, packed_input=1 if has_packable_b(node) else None)

    def pack(self, weights: np.ndarray) -> np.ndarray:
        return pack_columns(weights.T if self.attrs.get("transb") else weights)

    @cached_property
    def gemm(self) -> Gemm:
        m = MatmulOperands(self)
        a = _operand(m.a, math.prod(m.row_shape), m.a_offset)
        if m.is_b_packed:
            b = packed_operand(m.b.buffer, 1, m.depth, m.columns)
        else:
            b = _operand(m.b, m.depth, m.b_offset)
        sink = Sink.through(Epilogue(self.workload, m.column_axis, m.columns, m.finish), m.position)
        return Gemm(self.target, self.tiles, math.prod(m.batch_shape), m.columns, a, b, sink)


def _operand(view: View, rows: int, offset: Callable[[Expr, Expr, Expr], Expr]) -> MatrixOperand:
    runs_down = view.strides[-2] == 1 != view.strides[-1]
    axis = -2 if runs_down else -1
    run = view.shape[axis] if view.strides[axis] == 1 else 1
    size = sizes.typical(math.prod(view.shape)) * view.buffer.dtype.size
    shape = (rows, view.shape[-1])
    return MatrixOperand(view.buffer, shape, lambda *i: (offset(*i), ALWAYS), run, size, runs_down)
