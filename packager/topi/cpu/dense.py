"""MatMul and Gemm. A constant B is packed; any other is read where it lies."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from packager.ir.dtype import DType
from packager.ir.graph import Node
from packager.kernel import access
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr, Index
from packager.kernel.memory import Buffer, View
from packager.topi.cpu.blocked import RUN, BlockedProduct, Operands
from packager.topi.cpu.epilogue import Epilogue
from packager.topi.cpu.gemm import Accumulators, Lookahead, Panels, pack_panels
from packager.topi.cpu.product import Product, ProductTemplate, Tile
from packager.topi.operators.linear import scale_and_shift
from packager.topi.template import Needs
from packager.topi.window import Slide

_MANY_COLUMNS = 64  # from here, A is read often enough to repay a copy that lies along the depth
_MANY_ROWS = 16  # with fewer, the time goes to reading the weights however the loops are cut


class Dense(ProductTemplate):
    algorithm = "dense"

    @classmethod
    def needs(cls, node: Node) -> Needs | None:
        if node.op not in ("MatMul", "Gemm"):
            return None
        a, b = node.operands[:2]
        if not all(t.dtype is DType.FLOAT32 and len(t.shape) > 1 and t.type.size for t in (a, b)):
            return None
        columns = len(node.output.shape) - 1
        depth = len(a.shape) - (2 if node.attrs.get("transa") else 1)
        inputs = {0: depth} if node.output.shape[-1] >= _MANY_COLUMNS else {}
        if b.data is not None and len(b.shape) == 2:
            return Needs(columns, inputs, packed_input=1)
        return Needs(columns, {**inputs, 1: 0 if node.attrs.get("transb") else len(b.shape) - 1})

    def _matrix(self, slot: int, transposed: str) -> View:
        view = self.view(slot)
        if self.attrs.get(transposed):
            return View(view.buffer, _swapped(view.shape), _swapped(view.strides))
        return view

    @cached_property
    def _a(self) -> View:
        return self._matrix(0, "transa")

    @cached_property
    def _b(self) -> View:
        return self._matrix(1, "transb")

    @cached_property
    def _axes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The output's axes that pick a product, and those that are its rows."""
        outer = self.stage.outputs[0].shape[:-1]
        return ((), outer) if len(self._b.shape) == 2 else (outer[:-1], outer[-1:])

    @cached_property
    def product(self) -> Product:
        matrices, rows = map(math.prod, self._axes)
        depth, channels = self._b.shape[-2:]
        row = e.variable(rows)
        offset = _broadcast_offset(self._a, (*self._outer(e.index(0), row), 0))
        stride = access.stride_along(offset, row)
        return Product(1, Slide(rows, steps=rows), channels, depth, stride, depth, matrices)

    def pack(self, weights: np.ndarray) -> np.ndarray:
        return pack_panels(weights if self.attrs.get("transb") else weights.T, self.target)

    def panels(self, k: Kernel) -> Panels | None:
        b = self._b
        if len(b.shape) == 2 and self.workload.inputs[b.buffer.position].is_constant:
            return Panels(k, b.buffer, self.product.channels, self.product.depth)
        return None

    def epilogue(self, k: Kernel) -> Epilogue:
        c, alpha, beta = self.optional(2), self.attrs.get("alpha", 1), self.attrs.get("beta", 1)
        return Epilogue(
            k,
            self.workload,
            len(self.stage.outputs[0].shape) - 1,
            lambda raw, i: scale_and_shift(raw, c and c.broadcast(i), alpha, beta),
        )

    def _outer(self, matrix: Expr, row: Expr) -> tuple[Expr, ...]:
        return (*e.unravel(matrix, self._axes[0]), *e.unravel(row, self._axes[1]))

    def position(self, tile: Tile, row: Index, channel: Index) -> Sequence[Index]:
        return (*self._outer(tile.matrix, tile.start + row), tile.channel + channel)

    def multiply(
        self, k: Kernel, tile: Tile, sums: Accumulators, lookahead: Lookahead | None
    ) -> None:
        panels = self.panels(k)
        rows = [self._outer(tile.matrix, tile.start + row) for row in range(sums.rows)]

        def a(row: int, depth: Expr) -> tuple[Buffer, Expr]:
            return self._a.buffer, _broadcast_offset(self._a, (*rows[row], depth))

        def b(vector: int, depth: Expr) -> Expr:
            channel = tile.channel + vector * k.lanes
            if panels:
                return panels.vector(0, channel, depth)
            offset = _broadcast_offset(self._b, (*rows[0][:-1], depth, channel))
            return k.load(self._b.buffer, offset, k.lanes, tile.counts[vector])

        sums.accumulate(self.product.depth, a, b, lookahead)


class BlockedDense(Dense):
    """Dense with another loop nest, and so other knobs."""

    algorithm = "dense_blocked"
    alternative_to = Dense

    @classmethod
    def needs(cls, node: Node) -> Needs | None:
        needs = Dense.needs(node)
        if needs is None or needs.packed_input is None or 0 not in needs.input_axes:
            return None
        depth = node.operands[0].shape[needs.input_axes[0]]
        rows = math.prod(node.output.shape[:-1])
        return needs if rows >= _MANY_ROWS and depth % RUN == 0 else None

    @cached_property
    def _blocked(self) -> BlockedProduct:
        p = self.product
        return BlockedProduct(self.target, p.along.steps, p.depth, p.channels, p.row_stride)

    def space(self) -> Iterator[Any]:
        return self._blocked.space()

    def cycles(self, schedule: Any) -> float:
        return self._blocked.cycles(schedule)

    def write(self, k: Kernel, schedule: Any) -> None:
        def a(row: Index, depth: Index) -> tuple[Buffer, Expr]:
            return self._a.buffer, _broadcast_offset(self._a, position(row, depth))

        def position(row: Index, column: Index) -> Sequence[Index]:
            return (*self._outer(e.index(0), e.index(row)), column)

        panels = self.panels(k)
        assert panels is not None
        self._blocked.write(k, schedule, Operands(a, panels, self.epilogue(k), position))


def _swapped(axes: tuple[int, ...]) -> tuple[int, ...]:
    return (*axes[:-2], axes[-1], axes[-2])


def _broadcast_offset(view: View, position: Sequence[Index]) -> Expr:
    """An axis of size 1 has a stride of 0, so only the rank needs care."""
    return view.offset(position[len(position) - len(view.shape) :])
