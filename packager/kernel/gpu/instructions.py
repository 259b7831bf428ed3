"""Arithmetic that a GPU has one instruction for. Only for values that an Emitter is done with."""

from __future__ import annotations

from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.kernel.lanes import lanes_of, packed


def _each_lane(name: str, dtype: DType, *operands: Expr) -> Expr:
    lanes = max(operand.lanes for operand in operands)
    columns = (lanes_of(x) if x.lanes > 1 else [x] * lanes for x in operands)
    return packed([e.intrinsic(name, dtype, 1, *each) for each in zip(*columns, strict=True)])


def dot_bytes(a: Expr, b: Expr, sums: Expr) -> Expr:
    """`dp4a`: adds the products of two words' four signed bytes."""
    return _each_lane("nvvm.idp4a.s.s", DType.INT32, a, b, sums)


def as_tf32(word: Expr) -> Expr:
    """A float32's bits, rounded to tf32. Tensor cores would truncate, and so bias their sums."""
    return _each_lane("nvvm.f2tf32.rna", DType.INT32, e.bitcast(word, DType.FLOAT32))


def exp2(x: Expr) -> Expr:
    """Right to two units in the last place, or zero for a subnormal."""
    return _each_lane("nvvm.ex2.approx.ftz.f32", DType.FLOAT32, x)


def larger(a: Expr, b: Expr) -> Expr:
    """The maximum, which ignores a NaN."""
    return _each_lane("nvvm.fmax.f", DType.FLOAT32, a, b)
