"""Linear quantisation, and quantised matmul and convolution."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias, Unpack

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.kernel.maths.floats import FORMATS, bits_of
from packager.topi.arguments import numbered_type, require_broadcast
from packager.topi.operators.casts import narrow_float
from packager.topi.operators.convolution import ConvAttributes, conv
from packager.topi.operators.linear import matmul
from packager.topi.operators.reductions import reduced
from packager.topi.registry import Kind, Trait, operator
from packager.topi.tensor import (
    Position,
    Tensor,
    compute,
    placed,
    require,
    require_equal,
)

# A scale or a zero point, as the value for each position of the tensor that it describes.
_Parameter: TypeAlias = Callable[[Position], Expr]


def _along(parameter: Tensor | None, x: Tensor, axis: int, block_size: int = 0) -> _Parameter:
    """One for the whole tensor, one for each index along `axis`, or one for each block."""
    if parameter is None:
        return lambda _: e.const(0, DType.INT32)
    require(block_size >= 0, f"its block_size {block_size} is negative")
    if parameter.size == 1 and not (block_size and parameter.rank > 1):
        return lambda _: parameter[[0] * parameter.rank]
    axis = x.axis(axis)
    shape = [x.shape[axis]]
    if block_size > 0:
        shape = [*x.shape[:axis], -(-x.shape[axis] // block_size), *x.shape[axis + 1 :]]
    misfit = f"a scale or zero point of {x.type} is {parameter.type}, not a scalar or {shape}"
    if block_size or parameter.rank > 1:
        misfit += f"\n  check its axis, {axis}, and its block_size, {block_size}"
    require_equal(parameter.shape, shape, misfit)
    if block_size > 0:
        return lambda i: parameter[placed(i, [axis], [i[axis] // block_size])]
    return lambda i: parameter[i[axis]]


def _grid(
    scale: Tensor, zero_point: Tensor | None, x: Tensor, axis: int, block_size: int
) -> tuple[_Parameter, _Parameter]:
    grid = _along(scale, x, axis, block_size), _along(zero_point, x, axis, block_size)
    if zero_point is not None and zero_point.size != 1:
        misfit = f"its zero point {zero_point.type} does not fit its scale {scale.type}"
        require_equal(zero_point.shape, scale.shape, misfit)
    return grid


def _of_matrix(parameter: Tensor | None, x: Tensor, axis: int) -> _Parameter:
    """One for each row (axis -2) or column (-1), maybe of each matrix of a batch."""
    if parameter is None or parameter.rank < 2 or parameter.size == 1:
        return _along(parameter, x, axis)
    misfit = f"a scale or zero point {parameter.type} does not fit {x.type}"
    require(sizes.equal(parameter.shape[-3 - axis], 1), misfit)
    require_broadcast(parameter, x.shape, misfit)
    return parameter.broadcast


def _centred(x: Tensor, zero_point: _Parameter) -> Tensor:
    exact = DType.FLOAT32 if x.dtype.is_float else DType.INT32
    return compute(x.shape, exact, lambda *i: e.cast(x[i], exact) - e.cast(zero_point(i), exact))


def quantized(
    steps: Expr, zero_point: Expr, dtype: DType, limits: tuple[Expr, Expr] | None = None
) -> Expr:
    """`steps` rounded to even, moved by the zero point and saturated. NaN gives the lowest."""
    zero, rounder = e.cast(zero_point, steps.dtype), FORMATS[steps.dtype].rounder
    ends = [e.cast(each, steps.dtype) for each in limits or ()] or (dtype.lowest, dtype.highest)
    low, high = (end - zero for end in ends)
    steps = e.select(steps > low, steps, low)
    steps = e.select(steps < high, steps, high)
    if zero.op == "const" and zero.payload % 2 == 0:  # which leaves ties as they are
        return e.cast(bits_of(steps + (rounder + zero.payload)), dtype)
    code = bits_of(steps + rounder)
    return e.cast(code + e.cast(zero_point, code.dtype), dtype)


def dynamic_grid(low: Expr, high: Expr) -> tuple[Expr, Expr]:
    """The scale and the uint8 zero point for a tensor with these extremes."""
    least, most, dtype = e.minimum(low, 0), e.maximum(high, 0), DType.UINT8
    scale = e.select(e.equal(least, most), 1, (most - least) / dtype.highest)
    return scale, quantized(-least / scale, e.const(0, dtype), dtype)


def _require_narrow(dtype: DType) -> None:
    is_code = dtype.size <= 2 if dtype.is_integer else dtype.is_narrow
    require(is_code and dtype is not DType.FLOAT8_E8M0FNU, f"it cannot quantise to {dtype}")


def _code(steps: Expr, zero_point: Expr, dtype: DType, saturate: int = 1) -> Expr:
    if dtype.is_integer:
        return quantized(steps, zero_point, dtype)
    zero = e.cast(zero_point, steps.dtype)
    return narrow_float(e.select(e.equal(zero, 0), steps, steps + zero), dtype, saturate)


@operator("QuantizeLinear", kind=Kind.ELEMENTWISE, traits=Trait.TYPE_DEPENDENT | Trait.QUANTIZED)
def quantize_linear(
    x: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    """`saturate` concerns only 8-bit floats."""
    given = y_zero_point.dtype if y_zero_point else DType.UINT8
    dtype = numbered_type(output_dtype) if output_dtype else given
    _require_narrow(dtype)
    require(not y_zero_point or given is dtype, f"its zero point is {given}, its output {dtype}")
    working = numbered_type(precision) if precision else y_scale.dtype
    working = working if working.is_float else DType.FLOAT64
    working = working.arithmetic if working.is_narrow else working
    scale, zero_point = _grid(y_scale, y_zero_point, x, axis, block_size)

    def rounded(value: Expr) -> Expr:
        return e.cast(e.cast(value, working), working.arithmetic)

    def element(*i: Expr) -> Expr:
        return _code(rounded(rounded(x[i]) / rounded(scale(i))), zero_point(i), dtype, saturate)

    return compute(x.shape, dtype, element)


@operator("DequantizeLinear", kind=Kind.ELEMENTWISE, traits=Trait.TYPE_DEPENDENT | Trait.QUANTIZED)
def dequantize_linear(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = numbered_type(output_dtype) if output_dtype else x_scale.dtype
    require(dtype.is_float and not dtype.is_narrow, f"it cannot dequantise to {dtype}")
    scale, zero_point = _grid(x_scale, x_zero_point, x, axis, block_size)
    steps, real = _centred(x, zero_point), dtype.arithmetic
    return compute(x.shape, dtype, lambda *i: e.cast(steps[i], real) * e.cast(scale(i), real))


@operator("DynamicQuantizeLinear", kind=Kind.REDUCTION, traits=Trait.QUANTIZED)
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = (reduced(kind, x, range(x.rank), x.__getitem__) for kind in ("min", "max"))
    origin, dtype = [0] * x.rank, DType.UINT8
    scale, zero_point = dynamic_grid(low[origin], high[origin])
    return (
        compute(x.shape, dtype, lambda *i: quantized(x[i] / scale, zero_point, dtype)),
        compute((), x.dtype, lambda: scale),
        compute((), dtype, lambda: zero_point),
    )


def _requantized(
    total: Tensor, scale: _Parameter, y_scale: _Parameter, y_zero: _Parameter, dtype: DType
) -> Tensor:
    """A `total`, whose unit is `scale`, in the output's quantisation."""
    _require_narrow(dtype)

    def element(*i: Expr) -> Expr:
        factor = scale(i) / y_scale(i)
        return _code(e.cast(total[i], factor.dtype) * factor, y_zero(i), dtype)

    return compute(total.shape, dtype, element)


@operator("MatMulInteger", kind=Kind.STENCIL, traits=Trait.QUANTIZED)
def matmul_integer(
    a: Tensor, b: Tensor, a_zero_point: Tensor | None = None, b_zero_point: Tensor | None = None
) -> Tensor:
    return matmul(
        _centred(a, _of_matrix(a_zero_point, a, -2)), _centred(b, _of_matrix(b_zero_point, b, -1))
    )


@operator("QLinearMatMul", kind=Kind.STENCIL, traits=Trait.QUANTIZED)
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
) -> Tensor:
    total = matmul_integer(a, b, a_zero_point, b_zero_point)
    row_axis = -2 if b.rank > 1 else -1
    rows, columns = _of_matrix(a_scale, total, row_axis), _of_matrix(b_scale, total, -1)
    scale, zero_point = (_of_matrix(p, total, row_axis) for p in (y_scale, y_zero_point))
    return _requantized(
        total, lambda i: rows(i) * columns(i), scale, zero_point, y_zero_point.dtype
    )


@operator("ConvInteger", kind=Kind.STENCIL, traits=Trait.QUANTIZED)
def conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero_point: Tensor | None = None,
    w_zero_point: Tensor | None = None,
    **attrs: Unpack[ConvAttributes],
) -> Tensor:
    return conv(
        _centred(x, _along(x_zero_point, x, 1)), _centred(w, _along(w_zero_point, w, 0)), **attrs
    )


@operator("QLinearConv", kind=Kind.STENCIL, traits=Trait.QUANTIZED)
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    b: Tensor | None = None,
    **attrs: Unpack[ConvAttributes],
) -> Tensor:
    require(sizes.equal(x_scale.size, 1), f"its input scale {x_scale.type} is not a scalar")
    if b is not None:
        require_equal(b.shape, w.shape[:1], f"its bias does not fit the weight {w.type}")
    product = conv_integer(x, w, x_zero_point, w_zero_point, **attrs)
    bias, of_x, of_w, scale, zero_point = (
        _along(p, product, 1) for p in (b, x_scale, w_scale, y_scale, y_zero_point)
    )
    total = compute(product.shape, DType.INT32, lambda *i: product[i] + bias(i))
    return _requantized(total, lambda i: of_x(i) * of_w(i), scale, zero_point, y_zero_point.dtype)
