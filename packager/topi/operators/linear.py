"""MatMul and Gemm."""

from __future__ import annotations

from typing import TypeVar

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.access import reduce
from packager.kernel.expr import Expr
from packager.topi.arguments import numbered_type, require_broadcast
from packager.topi.registry import Kind, Trait, operator
from packager.topi.tensor import Tensor, broadcast_shape, compute, require

_T = TypeVar("_T")
# Times 255, a sum of two weights up to this fits the int16 that x86's vpmaddubsw adds in.
MOST_PAIR = 128
_TRAITS = Trait.GEMM | Trait.WEIGHTS | Trait.HALF_WEIGHTS


@operator("MatMul", kind=Kind.STENCIL, traits=_TRAITS)
def matmul(a: Tensor, b: Tensor, *, to: int = 0, pairs_fit: int = 0, in_bytes: int = 0) -> Tensor:
    """The attributes are our own. `to` and `pairs_fit` mean what they do for Conv, and `in_bytes`
    permits a pass to round A to 8 bits."""
    dtype = numbered_type(to) if to else a.dtype
    require(
        a.rank and b.rank and sizes.equal(a.shape[-1], b.shape[-2:][0]),
        f"{a.type} cannot be multiplied by {b.type}",
    )
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else ()

    def element(*i: Expr) -> Expr:
        outer, row, column = (
            i[: len(batch)],
            i[len(batch) :][: len(rows)],
            i[len(i) - len(columns) :],
        )
        return reduce(
            "sum",
            a.shape[-1:],
            lambda k: product(
                a.broadcast((*outer, *row, k)), b.broadcast((*outer, k, *column)), dtype
            ),
        )

    return compute((*batch, *rows, *columns), dtype, element)


@operator("Gemm", kind=Kind.STENCIL, traits=_TRAITS)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transa: int = 0,
    transb: int = 0,
    to: int = 0,
) -> Tensor:
    """From opset 29 on, A may be a vector or a batch of matrices."""
    require(a.rank and b.rank == 2, f"{a.type} cannot be multiplied by the matrix {b.type}")
    dtype = numbered_type(to) if to else a.dtype
    *rows, depth = _swapped(a.shape, transa)
    b_depth, columns = _swapped(b.shape, transb)
    require(sizes.equal(depth, b_depth), f"{a.type} cannot be multiplied by {b.type}")
    shape = (*rows, columns)
    if c is not None:
        require_broadcast(c, shape, "its C is larger than A·B")

    def element(*i: Expr) -> Expr:
        def term(k: Expr) -> Expr:
            return product(
                a[_swapped((*i[:-1], k), transa)], b[_swapped((k, i[-1]), transb)], dtype
            )

        return scale_and_shift(reduce("sum", [depth], term), c and c.broadcast(i), alpha, beta)

    return compute(shape, dtype, element)


def product(x: Expr, weight: Expr, dtype: DType) -> Expr:
    """A term of a sum of that type, whose factors may be narrower."""
    return e.cast(x, dtype.arithmetic) * e.cast(weight, dtype.arithmetic)


def _swapped(axes: tuple[_T, ...], transposed: int) -> tuple[_T, ...]:
    return axes[:-2] + axes[-2:][::-1] if transposed else axes


def scale_and_shift(total: Expr, c: Expr | None, alpha: float, beta: float) -> Expr:
    """What Gemm does with its product."""
    if not total.dtype.is_float and (alpha % 1 or beta % 1):
        total = e.cast(total, DType.FLOAT64)
    if c is None or beta == 0:
        return total * alpha
    return total * alpha + e.cast(c, total.dtype) * beta
