"""The scale and zero point of an 8-bit tensor that has one of each."""

from __future__ import annotations

import math
from dataclasses import dataclass

from packager.ir.dtype import DType
from packager.ir.graph import Node, Value
from packager.passes.replacement import Replacement
from packager.topi.operators.requantization import OTHER_SIGN


@dataclass(frozen=True)
class Grid:
    scale: float
    zero: int
    dtype: DType

    @staticmethod
    def of(node: Node | None, op: str) -> Grid | None:
        """If the node is `op`, a QuantizeLinear or DequantizeLinear, of float32 activations."""
        if node is None or node.op != op or node.operands[0].data is not None:
            return None
        x, scale, *zero = node.operands
        real, codes = (x, node.output) if op == "QuantizeLinear" else (node.output, x)
        if codes.dtype not in OTHER_SIGN or {real.dtype, scale.dtype} != {DType.FLOAT32}:
            return None
        numbers = [v.data.item() for v in (scale, *zero) if v.data is not None and v.data.size == 1]
        if (
            len(numbers) <= len(zero)
            or not 0 < numbers[0] < math.inf
            or node.attrs.get("precision")
        ):
            return None
        return Grid(numbers[0], numbers[1] if zero else 0, codes.dtype)

    def as_type(self, dtype: DType) -> Grid:
        return Grid(self.scale, self.zero + int(dtype.lowest - self.dtype.lowest), dtype)

    def operands(self, new: Replacement) -> tuple[Value, Value]:
        return new.constant(self.scale, DType.FLOAT32), new.constant(self.zero, self.dtype)
