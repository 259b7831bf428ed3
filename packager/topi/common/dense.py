"""Reads the operands and attributes of a MatMul or Gemm for a template."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from packager.ir.graph import Node
from packager.kernel import expr as e
from packager.kernel.expr import Expr, Index
from packager.kernel.memory import View
from packager.topi.operators.linear import scale_and_shift
from packager.topi.operators.weight_blocks import BLOCK_MATMUL
from packager.topi.template import Template
from packager.topi.tensor import Position


def is_matmul(node: Node) -> bool:
    """A MatMul's operands may be vectors instead."""
    return node.op in ("MatMul", "Gemm", BLOCK_MATMUL) and all(
        len(x.shape) > 1 for x in node.operands[:2]
    )


def has_packable_b(node: Node) -> bool:
    b = node.operands[1]
    return b.data is not None and len(b.shape) == 2


class MatmulOperands:
    """The operator as a batch of GEMMs `a @ b`, with no transposes left to do."""

    def __init__(self, template: Template[Any]) -> None:
        attrs = template.attrs
        self.a, self.b = (
            _transposed(template.view(slot)) if attrs.get(flag) else template.view(slot)
            for slot, flag in enumerate(("transa", "transb"))
        )
        *outer, self.columns = template.stage.outputs[0].shape
        self.depth, self.column_axis = self.a.shape[-1], len(outer)
        # With a single B, A's batch axes fold into M.
        is_single = len(self.b.shape) == 2
        self.batch_shape, self.row_shape = ([], outer) if is_single else (outer[:-1], outer[-1:])
        self.is_b_packed = is_single and template.is_constant(1)
        self._c = template.optional(2) if template.stage.op == "Gemm" else None
        self._alpha, self._beta = attrs.get("alpha", 1), attrs.get("beta", 1)

    def position(self, matrix: Index, row: Index, column: Index) -> Position:
        """In the output, or with K for the column, in A."""
        batch = e.unravel(e.index(matrix), self.batch_shape)
        return (*batch, *e.unravel(e.index(row), self.row_shape), e.index(column))

    def a_offset(self, matrix: Index, row: Index, depth: Index) -> Expr:
        return _broadcast_offset(self.a, self.position(matrix, row, depth))

    def b_offset(self, matrix: Expr, depth: Index, column: Index) -> Expr:
        return _broadcast_offset(self.b, (*e.unravel(matrix, self.batch_shape), depth, column))

    def finish(self, raw: Expr, position: Position) -> Expr:
        c = self._c and self._c.broadcast(position)
        return scale_and_shift(raw, c, self._alpha, self._beta)


def _transposed(view: View) -> View:
    shape, strides = ((*x[:-2], x[-1], x[-2]) for x in (view.shape, view.strides))
    return View(view.buffer, shape, strides)


def _broadcast_offset(view: View, position: Sequence[Index]) -> Expr:
    """An axis of size 1 has a stride of 0, so only the rank needs care."""
    return view.offset(position[len(position) - len(view.shape) :])
