"""Other ways to write what a target has no instruction for, as kernels may call no library."""

from __future__ import annotations

from packager.ir.dtype import DType
from packager.ir.sizes import Dim
from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.kernel.maths.floats import with_sign
from packager.target import Target

_WORD = 2**31
# By the bytes in a register: the feature, and the intrinsics for bytes and for shorts.
_PAIR_PRODUCTS = {
    64: ("avx512bw", "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
    32: ("avx2", "avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
    16: (None, "ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd"),
}


def replacement(expr: Expr, target: Target) -> Expr | None:
    if expr.op in ("round", "floor", "ceil", "trunc") and not target.has_rounding:
        return _rounded(expr.op, expr.args[0])
    if expr.op == "pair_sums":
        name = "arm.neon.vpaddls" if target.is_32_bit else "aarch64.neon.saddlp"
        return e.intrinsic(f"{name}.v4i32.v8i16", expr.dtype, expr.lanes, *expr.args)
    if expr.op == "pair_products":
        return _pair_products(expr, target)
    if target.is_32_bit and expr.op in ("floordiv", "mod") and fits_word(expr.args[0]):
        return _divided_as_words(expr)
    if target.is_32_bit and expr.op == "cast" and expr.dtype.is_float and fits_word(expr.args[0]):
        return e.node("cast", expr.dtype, (_as(expr.args[0], DType.INT32),))
    return None


def _pair_products(expr: Expr, target: Target) -> Expr:
    """In halves, where the target's integer vectors are shorter than its float ones."""
    feature, *names = _PAIR_PRODUCTS[expr.lanes * expr.dtype.size]
    if feature in (None, *target.features):
        name = names[expr.dtype is DType.INT32]
        return e.intrinsic(f"x86.{name}", expr.dtype, expr.lanes, *expr.args)
    low, high = (
        e.pair_products(*(e.shuffle(x, x, range(first, first + expr.lanes)) for x in expr.args))
        for first in (0, expr.lanes)
    )
    return e.shuffle(low, high, range(expr.lanes))


def fits_word(index: Expr) -> bool:
    """Whether an index is known to fit 32 bits, with room to spare."""
    return (
        index.dtype is DType.INDEX and index.lanes == 1 and 2 * max(-index.low, index.high) < _WORD
    )


def _as(value: Expr, dtype: DType) -> Expr:
    return e.node("cast", dtype, (value,))


def _divided_as_words(expr: Expr) -> Expr | None:
    value, divisor = expr.args[0], expr.payload
    if isinstance(divisor, Dim) or divisor >= _WORD:
        return None
    borrowed = max(0, -(value.low // divisor))  # whole divisors that make the value positive
    word = _as(value + borrowed * divisor, DType.UINT32)
    operands = (word, e.const(divisor, DType.UINT32))
    if expr.op == "mod":
        return _as(e.node("rem", DType.UINT32, operands), DType.INDEX)
    return _as(e.node("div", DType.UINT32, operands), DType.INDEX) - borrowed


def _rounded(mode: str, x: Expr) -> Expr:
    # From here up a float has no fraction, so adding this much rounds it away, ties to even.
    whole = 2.0 ** (23 if x.dtype is DType.FLOAT32 else 52)
    nearest = with_sign(e.select(abs(x) < whole, (abs(x) + whole) - whole, abs(x)), x)
    down = e.select(nearest > x, nearest - 1, nearest)
    up = e.select(nearest < x, nearest + 1, nearest)
    results = {"round": nearest, "floor": down, "ceil": up, "trunc": e.select(x < 0, up, down)}
    return with_sign(abs(results[mode]), x)
