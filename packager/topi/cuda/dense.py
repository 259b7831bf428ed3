"""MatMul and Gemm. A constant B is packed; everything else is read however it lies."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from packager.ir.graph import Node
from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.kernel.memory import View
from packager.topi.cuda.epilogue import Epilogue
from packager.topi.cuda.product import Product, pack_columns, packed_operand
from packager.topi.cuda.sink import Sink
from packager.topi.cuda.staging import ALWAYS, Operand
from packager.topi.cuda.template import ProductTemplate, are_float_tensors
from packager.topi.operators.linear import scale_and_shift
from packager.topi.template import Needs
from packager.topi.tensor import Position


class Dense(ProductTemplate):
    algorithm = "dense_cuda"

    @classmethod
    def needs(cls, node: Node) -> Needs | None:
        if node.op not in ("MatMul", "Gemm"):
            return None
        a, b = node.operands[:2]
        if not are_float_tensors(a, b) or min(len(a.shape), len(b.shape)) < 2:
            return None
        is_packed = b.data is not None and len(b.shape) == 2
        return Needs(len(node.output.shape) - 1, packed_input=1 if is_packed else None)

    def pack(self, weights: np.ndarray) -> np.ndarray:
        return pack_columns(weights.T if self.attrs.get("transb") else weights)

    def _matrices(self, slot: int, transposed: str) -> View:
        view = self.view(slot)
        order = [
            *range(len(view.shape) - 2),
            *((-1, -2) if self.attrs.get(transposed) else (-2, -1)),
        ]
        return View(view.buffer, *(tuple(x[n] for n in order) for x in (view.shape, view.strides)))

    @cached_property
    def product(self) -> Product:
        a, b = self._matrices(0, "transa"), self._matrices(1, "transb")
        *outer, columns = self.stage.outputs[0].shape
        depth = a.shape[-1]
        # With a single B, all of A's matrices make one.
        batch, rows = ([], outer) if len(b.shape) == 2 else (outer[:-1], outer[-1:])
        c, alpha, beta = self.optional(2), self.attrs.get("alpha", 1), self.attrs.get("beta", 1)
        epilogue = Epilogue(
            self.workload,
            len(outer),
            columns,
            lambda sums, i: scale_and_shift(sums, c and c.broadcast(i), alpha, beta),
        )

        def position(matrix: Expr, row: Expr, column: Expr) -> Position:
            return (*e.unravel(matrix, batch), *e.unravel(row, rows), column)

        if len(b.shape) == 2 and self.is_constant(1):
            right = packed_operand(b.buffer, 1, depth, columns)
        else:
            right = _operand(b, depth, lambda matrix, *i: (*e.unravel(matrix, batch), *i))
        left = _operand(a, math.prod(rows), position)
        sink = Sink.through(epilogue, position)
        return Product(self.target, self.tiles, math.prod(batch), columns, left, right, sink)


def _operand(view: View, rows: int, position: Callable[..., Position]) -> Operand:
    def locate(*i: Expr) -> tuple[Expr, Expr]:
        # An axis of size 1 has a stride of 0, so broadcasting needs care only for the rank.
        return view.offset(position(*i)[-len(view.shape) :]), ALWAYS

    runs_down = view.strides[-2] == 1 != view.strides[-1]
    axis = -2 if runs_down else -1
    run = view.shape[axis] if view.strides[axis] == 1 else 1
    size = math.prod(view.shape) * view.buffer.dtype.size
    return Operand(view.buffer, (rows, view.shape[-1]), locate, run, size, runs_down)
