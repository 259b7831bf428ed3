"""The operations that Python has no operator for."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.kernel.expr.core import (
    Expr,
    Operand,
    as_size,
    const,
    equal,
    node,
    select,
    unify,
)


def fma(left: Operand, right: Operand, addend: Operand) -> Expr:
    """`left * right + addend`, rounded once where the target can."""
    a, b, c = unify(left, right, addend)
    return node("fma", a.dtype, (a, b, c), lanes=a.lanes) if a.dtype.is_float else a * b + c


def is_nan(value: Expr) -> Expr:
    return ~equal(value, value)


def all_of(conditions: Iterable[Expr]) -> Expr:
    result = const(True, DType.BOOL)
    for condition in conditions:
        result = result & condition
    return result


def maximum(left: Operand, right: Operand) -> Expr:
    """A NaN on either side gives NaN, here and in `minimum`."""
    return _extreme("max", *unify(left, right))


def minimum(left: Operand, right: Operand) -> Expr:
    return _extreme("min", *unify(left, right))


def clamp(value: Operand, low: Operand, high: Operand) -> Expr:
    return minimum(maximum(value, low), high)


def _extreme(op: str, a: Expr, b: Expr) -> Expr:
    if a.dtype.is_float and _is_number(a):
        a, b = b, a
    b_wins = a < b if op == "max" else b < a
    if a.dtype.is_float:
        extreme = select(b_wins, b, a)  # one instruction, which keeps a's NaN but not b's
        return extreme if _is_number(b) else select(is_nan(b), b, extreme)
    if a.dtype is DType.INDEX:
        for smaller, larger in ((a, b), (b, a)):
            if (smaller <= larger) is const(True, DType.BOOL):
                return larger if op == "max" else smaller
    if (x := as_size(a)) is not None and (y := as_size(b)) is not None and a.dtype is DType.INDEX:
        return const(sizes.maximum(x, y) if op == "max" else sizes.minimum(x, y), DType.INDEX)
    pick = max if op == "max" else min
    limit = pick(a.high, b.high)
    if op == "min" and sizes.is_ranged((a.limit, b.limit)):  # either is one: keep the likelier
        limit = min(a.limit, b.limit, key=sizes.typical)
    return node(op, a.dtype, (a, b), None, a.lanes, (pick(a.low, b.low), limit))


def _is_number(value: Expr) -> bool:
    scalar = value.args[0] if value.op == "splat" else value
    return scalar.op == "const" and not math.isnan(scalar.payload)


def intrinsic(name: str, dtype: DType, lanes: int, *operands: Expr) -> Expr:
    """One of LLVM's, which the target must have. Only for values that an Emitter is done with."""
    return node("intrinsic", dtype, operands, name, lanes)


def pair_products(a: Expr, b: Expr) -> Expr:
    """x86's sums of neighbouring products: of shorts as int32, or of unsigned and signed bytes as
    int16, which saturates."""
    dtype = DType.INT16 if a.dtype.size == 1 else DType.INT32
    return node("pair_products", dtype, (a, b), lanes=a.lanes // 2)


def pair_sums(shorts: Expr) -> Expr:
    """NEON's sums of neighbouring lanes, as int32."""
    return node("pair_sums", DType.INT32, (shorts,), lanes=shorts.lanes // 2)


def pinned(vector: Expr) -> Expr:
    """In a register, here. LLVM would regroup a chain of integer additions, and spill the tile."""
    return node("pinned", vector.dtype, (vector,), lanes=vector.lanes)


def likely(condition: Expr) -> Expr:
    return intrinsic("expect.i1", DType.BOOL, 1, condition, const(True, DType.BOOL))


def iota(lanes: int) -> Expr:
    """The vector of indices 0, 1, 2, ..."""
    return node("iota", DType.INDEX, lanes=lanes)


def shuffle(first: Expr, second: Expr, picks: Sequence[int]) -> Expr:
    """Pick lanes from the concatenation of two vectors. One pick gives a scalar."""
    return node("shuffle", first.dtype, (first, second), tuple(picks), len(picks))
