"""What `lower_quantization` puts around integer convolutions and matmuls."""

from __future__ import annotations

from collections.abc import Sequence

from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.kernel.maths.floats import bits_of
from packager.topi.arguments import numbered_type
from packager.topi.operators.quantization import dynamic_grid, quantized
from packager.topi.operators.reductions import reduced
from packager.topi.registry import Kind, Trait, elementwise, operator
from packager.topi.tensor import Tensor, broadcast_shape, compute

RESCALE, REQUANTIZE, RECODE = "Rescale", "Requantize", "Recode"
SUBTRACT_PRODUCT, ROW_EXTREMES, DYNAMIC_GRID = "SubtractProduct", "RowExtremes", "DynamicGrid"
OTHER_SIGN = {DType.UINT8: DType.INT8, DType.INT8: DType.UINT8}
_TRAITS = Trait.BROADCASTS | Trait.QUANTIZED


@elementwise(RESCALE, dtype=DType.FLOAT32, traits=_TRAITS)
def rescale(x: Expr, scale: Expr, shift: Expr) -> Expr:
    return e.fma(e.cast(x, DType.FLOAT32), scale, shift)


@operator(REQUANTIZE, kind=Kind.ELEMENTWISE, traits=_TRAITS)
def requantize(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    zero_point: Tensor,
    low: Tensor | None = None,
    high: Tensor | None = None,
) -> Tensor:
    """Rescale to steps, and round those to a code, within the limits if it has them."""
    dtype = zero_point.dtype
    limits = (low[()], high[()]) if low and high else None

    def element(*i: Expr) -> Expr:
        steps = rescale(x.broadcast(i), scale.broadcast(i), shift.broadcast(i))
        return quantized(steps, zero_point[()], dtype, limits)

    return compute(broadcast_shape(x.shape, scale.shape, shift.shape), dtype, element)


@operator(RECODE, kind=Kind.ELEMENTWISE)
def recode(x: Tensor) -> Tensor:
    """Between uint8 and int8, keeping the order: the same codes, for a zero point 128 away."""
    dtype = OTHER_SIGN[x.dtype]
    return compute(x.shape, dtype, lambda *i: e.bitcast(e.bitcast(x[i], DType.UINT8) ^ 128, dtype))


@elementwise(SUBTRACT_PRODUCT, traits=Trait.BROADCASTS)
def subtract_product(x: Expr, a: Expr, b: Expr) -> Expr:
    """Takes a zero point's share out of int32 sums."""
    return x - e.cast(a, DType.INT32) * e.cast(b, DType.INT32)


@operator(ROW_EXTREMES, kind=Kind.REDUCTION)
def row_extremes(x: Tensor, *, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The bits of each row's least and greatest float32, which as integers compare quicker.

    The first is of use only if the row has a negative number, and the second a positive one.
    """
    return (
        reduced("max", x, axes, lambda i: e.bitcast(x[i], DType.UINT32), DType.UINT32),
        reduced("max", x, axes, lambda i: bits_of(x[i]), DType.INT32),
    )


@operator(DYNAMIC_GRID, kind=Kind.REDUCTION)
def grid_of_rows(lows: Tensor, highs: Tensor, *, to: int) -> tuple[Tensor, Tensor]:
    """DynamicQuantizeLinear's scale and zero point, from RowExtremes."""
    low, high = (
        e.bitcast(reduced("max", x, range(x.rank), x.__getitem__)[[0] * x.rank], DType.FLOAT32)
        for x in (lows, highs)
    )
    scale, zero_point = dynamic_grid(low, high)
    dtype = numbered_type(to)
    moved = e.cast(zero_point, DType.INT32) + dtype.lowest
    return compute((), DType.FLOAT32, lambda: scale), compute((), dtype, lambda: moved)
