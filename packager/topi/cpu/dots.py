"""The instructions that a micro-kernel multiplies and adds with.

Each adds `depth` products along K to every 32-bit lane. So a lane of either operand holds `depth`
elements, and the packed weights are the same for all rows of one depth.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from packager.ir.dtype import DType
from packager.ir.graph import Node
from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.kernel.maths.floats import bits_of
from packager.target import Target

# Of the sums so far, A and B. Operands of several elements to a lane come in the sums' type.
MultiplyAdd: TypeAlias = Callable[[Expr, Expr, Expr], Expr]


@dataclass(frozen=True)
class Dot:
    name: str
    a: DType  # the activations' type
    sums: DType
    depth: int
    passes: tuple[MultiplyAdd, ...]  # a step goes over the register tile with each in turn
    feature: str | None = None  # that the CPU must have
    cost: float = 1  # in float32 multiply-adds of a vector
    temporaries: int = 0  # registers, beyond those of a plain multiply-add
    rows: int = 1  # of A that one instruction takes
    exact: Dot | None = None  # for the steps whose weights would let this one saturate
    widen: Callable[[Expr], Expr] = lambda sums: sums  # once a block's steps are done


def _as_bytes(words: Expr) -> Expr:
    return e.reinterpret(words, DType.INT8)


def _as_shorts(words: Expr) -> Expr:
    return e.reinterpret(words, DType.INT16)


def _vnni(total: Expr, a: Expr, b: Expr) -> Expr:
    name = f"x86.avx512.vpdpbusd.{32 * total.lanes}"
    return e.intrinsic(name, DType.INT32, total.lanes, total, _as_bytes(a), _as_bytes(b))


def _add_pairs(total: Expr, a: Expr, b: Expr) -> Expr:
    return e.pinned(total + e.pair_products(a, b))


def _maddubs(total: Expr, a: Expr, b: Expr) -> Expr:
    pairs = e.pair_products(_as_bytes(a), _as_bytes(b))
    return _add_pairs(total, pairs, e.splat(e.const(1, DType.INT16), pairs.lanes))


def _vnni_shorts(total: Expr, a: Expr, b: Expr) -> Expr:
    name = f"x86.avx512.vpdpwssd.{32 * total.lanes}"
    return e.intrinsic(name, DType.INT32, total.lanes, total, _as_shorts(a), _as_shorts(b))


def _maddwd(total: Expr, a: Expr, b: Expr) -> Expr:
    return _add_pairs(total, _as_shorts(a), _as_shorts(b))


def _maddubs_in_shorts(total: Expr, a: Expr, b: Expr) -> Expr:
    """16 bits hold the sums of 8 steps, if `a` has 4 bits."""
    shorts = _as_shorts(total) + e.pair_products(_as_bytes(a), _as_bytes(b))
    return e.pinned(e.reinterpret(shorts, DType.INT32))


def _summed_shorts(total: Expr) -> Expr:
    shorts = _as_shorts(total)
    return e.pair_products(shorts, e.splat(e.const(1, DType.INT16), shorts.lanes))


def _swapped(*passes: MultiplyAdd) -> tuple[MultiplyAdd, ...]:
    """For signed activations and unsigned weights."""
    return tuple(lambda total, a, b, each=each: each(total, b, a) for each in passes)


def _even_bytes(total: Expr, a: Expr, b: Expr) -> Expr:
    return _add_pairs(total, _as_shorts(e.pinned(a)) & 0xFF, _as_shorts(b) << 8 >> 8)


def _odd_bytes(total: Expr, a: Expr, b: Expr) -> Expr:
    return _add_pairs(total, e.reinterpret(a, DType.UINT16) >> 8, _as_shorts(b) >> 8)


def _neon(name: str, total: Expr, a: Expr, b: Expr) -> Expr:
    name = f"aarch64.neon.{name}.v4i32.v16i8"
    return e.intrinsic(name, DType.INT32, total.lanes, total, _as_bytes(a), _as_bytes(b))


def _sdot(total: Expr, a: Expr, b: Expr) -> Expr:
    return _neon("sdot", total, b, a)  # only the last operand can be a lane


def _widened_bytes(total: Expr, a: Expr, b: Expr) -> Expr:
    """What NEON does with smull, saddlp and addp."""
    pairs = []
    for half in (range(8), range(8, 16)):
        x, w = (e.cast(e.shuffle(v, v, half), DType.INT16) for v in map(_as_bytes, (a, b)))
        pairs.append(e.pair_sums(x * w))
    even, odd = (e.shuffle(pairs[0], pairs[1], range(first, 8, 2)) for first in (0, 1))
    return e.pinned(total + e.pinned(even + odd))


def _bfloat_dot(name: str, total: Expr, a: Expr, b: Expr) -> Expr:
    pairs = (e.reinterpret(words, DType.BFLOAT16) for words in (b, a))
    return e.intrinsic(name, DType.FLOAT32, total.lanes, total, *pairs)


def _even_bfloats(total: Expr, a: Expr, b: Expr) -> Expr:
    return _fma(total, *(e.bitcast(bits_of(words) << 16, DType.FLOAT32) for words in (a, b)))


def _odd_bfloats(total: Expr, a: Expr, b: Expr) -> Expr:
    return _fma(total, *(e.bitcast(bits_of(words) & -(1 << 16), DType.FLOAT32) for words in (a, b)))


def _fmlal(total: Expr, a: Expr, b: Expr) -> Expr:
    """It reads the low half of each operand."""
    halves = (e.shuffle(each, each, range(8)) for each in (b, a))
    return e.intrinsic("aarch64.neon.fmlal.v4f32.v8f16", DType.FLOAT32, 4, total, *halves)


def _fma(total: Expr, a: Expr, b: Expr) -> Expr:
    return e.fma(a, b, total)


_U8, _S8, _BF16, _I32, _F32 = DType.UINT8, DType.INT8, DType.BFLOAT16, DType.INT32, DType.FLOAT32
_S16 = DType.INT16
_DPBF16PS = partial(_bfloat_dot, "x86.avx512bf16.dpbf16ps.512")
_BFDOT = partial(_bfloat_dot, "aarch64.neon.bfdot.v4f32.v8bf16")

FMA = Dot("fma", _F32, _F32, 1, (_fma,))
_MADDWD = Dot("vpmaddwd", _U8, _I32, 4, (_even_bytes, _odd_bytes), cost=3, temporaries=2)
# Best first. The activations are unsigned on x86 and signed on ARM.
DOTS = (
    FMA,
    Dot("vpdpbusd", _U8, _I32, 4, (_vnni,), "avx512vnni"),
    Dot("vpdpbusd", _U8, _I32, 4, (_vnni,), "avxvnni"),
    Dot("vpmaddubsw", _U8, _I32, 4, (_maddubs,), "ssse3", cost=2, temporaries=2, exact=_MADDWD),
    _MADDWD,
    Dot("smmla", _S8, _I32, 8, (partial(_neon, "smmla"),), "i8mm", temporaries=2, rows=2),
    Dot("sdot", _S8, _I32, 4, (_sdot,), "dotprod"),
    Dot("smull", _S8, _I32, 4, (_widened_bytes,), cost=6, temporaries=3),
    Dot("fmlal", DType.FLOAT16, _F32, 1, (_fmlal,), "fp16fml"),
    Dot("vdpbf16ps", _BF16, _F32, 2, (_DPBF16PS,), "avx512bf16"),
    Dot("bfdot", _BF16, _F32, 2, (_BFDOT,), "bf16"),
    Dot("fma", _BF16, _F32, 2, (_even_bfloats, _odd_bfloats), cost=2.5, temporaries=1),
)
# On x86, for signed activations and unsigned weights in blocks: with bytes, 32 weights of 4 bits.
BLOCK_DOTS = (
    Dot("vpdpbusd", _S8, _I32, 4, _swapped(_vnni), "avx512vnni", temporaries=1),
    Dot("vpdpbusd", _S8, _I32, 4, _swapped(_vnni), "avxvnni", temporaries=1),
    Dot(
        "vpmaddubsw",
        _S8,
        _I32,
        4,
        _swapped(_maddubs_in_shorts),
        "ssse3",
        1.25,
        1,
        widen=_summed_shorts,
    ),
    replace(_MADDWD, a=_S8, passes=_swapped(*_MADDWD.passes)),
    Dot("vpdpwssd", _S16, _I32, 2, (_vnni_shorts,), "avx512vnni", temporaries=1),
    Dot("vpdpwssd", _S16, _I32, 2, (_vnni_shorts,), "avxvnni", temporaries=1),
    Dot("vpmaddwd", _S16, _I32, 2, (_maddwd,), cost=1.25, temporaries=1),
)


def has_dot(node: Node) -> bool:
    """For a convolution or matmul: whether a row of the table gives its sums from its input.

    The passes narrow an input only as the table has it, and float32 takes any weights.
    """
    a, sums = node.operands[0].dtype, node.output.dtype
    return any(dot.a is a and dot.sums is sums for dot in DOTS)


def dot_for(a: DType, target: Target, run: int, *, pairs_fit: bool = False) -> Dot:
    """`run` is the number of A's elements that are contiguous along K."""
    dot = next(
        dot
        for dot in DOTS
        if dot.a is a and _has(target, dot.feature) and (dot.depth == 1 or run % dot.depth == 0)
    )
    return replace(dot, exact=None) if pairs_fit else dot


def block_dot_for(a: DType, target: Target) -> Dot:
    if target.architecture != "x86_64":  # 4-bit codes are signed bytes too
        return dot_for(a, target, run=4)
    return next(dot for dot in BLOCK_DOTS if dot.a is a and _has(target, dot.feature))


def _has(target: Target, feature: str | None) -> bool:
    """At the target's own width."""
    return feature in (None, *target.features) and (feature != "avxvnni" or target.lanes <= 8)


def multiply_add_lanes(total: Expr, x: Expr, w: Expr, target: Target) -> Expr:
    """One product to each lane, for a depthwise convolution. All three have the sums' type.

    Integers must fit 16 bits, and on x86 `x` must not be negative.
    """
    if total.dtype.is_float or target.architecture != "x86_64":
        return e.fma(x, w, total)
    if _has(target, "avx512vnni") or _has(target, "avxvnni"):
        return _vnni_shorts(total, x, w)
    return _maddwd(total, x, w)
