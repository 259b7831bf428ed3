"""Changes of element type."""

from __future__ import annotations

from packager.ir.dtype import DType
from packager.ir.graph import WIDEN
from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.topi.arguments import numbered_type
from packager.topi.registry import Kind, Trait, operator
from packager.topi.tensor import Tensor, compute, require


@operator("Cast", WIDEN, kind=Kind.ELEMENTWISE, traits=Trait.NO_OP_IF_SAME_TYPE)
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """`saturate` and `round_mode` concern only 8-bit floats."""
    return compute(x.shape, numbered_type(to), lambda *i: x.stored(i))


@operator("BitCast", kind=Kind.ELEMENTWISE, traits=Trait.TYPE_DEPENDENT)
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = numbered_type(to)
    require(dtype.size == x.dtype.size, f"{x.dtype} and {dtype} differ in width")

    def element(*i: Expr) -> Expr:
        # A bool is a byte only in memory.
        return x[i] if DType.BOOL in (x.dtype, dtype) else e.bitcast(x.stored(i), dtype)

    return compute(x.shape, dtype, element)
