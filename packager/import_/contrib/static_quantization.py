"""The QOperator form: each operator is DequantizeLinear, a standard operator, QuantizeLinear."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from packager.import_.call import Item, OperatorCall
from packager.import_.contrib.registry import contrib
from packager.import_.contrib.steps import (
    CONV,
    WINDOW,
    attributes_but,
    on_image,
    require_rank,
    require_single,
)
from packager.ir.dtype import DType
from packager.ir.graph import Value
from packager.topi.tensor import require

_POOL = f"{WINDOW} kernel_shape:ints! ceil_mode:int"
_UNARY = "X:A X_scale:T X_zero_point:A? Y_scale:T Y_zero_point:A?"
_BINARY = "A:A A_scale:T A_zero_point:A? B:A B_scale:T B_zero_point:A? C_scale:T C_zero_point:A?"


def dequantized(call: OperatorCall, x: Value, scale: Value | None, zero: Value | None) -> Value:
    require(scale and scale.dtype.is_float, f"it has no scale for {x.type}")
    require(x.dtype.is_integer, f"its input {x.type} is not quantised")
    require(not zero or zero.dtype is x.dtype, f"{x.type} has a zero point of another type")
    require_single("scale or zero point", scale, zero)
    return call.emit("DequantizeLinear", x, scale, zero or call.constant(0, x.dtype))


def _quantized(
    call: OperatorCall, y: Value, dtype: DType, scale: Value | None, zero: Value | None
) -> Value:
    require_single("output's scale or zero point", scale, zero)
    return call.emit("QuantizeLinear", y, scale, zero or call.constant(0, dtype))


def _all_dequantized(call: OperatorCall, triples: Sequence[Any]) -> list[Value]:
    fits = len(triples) % 3 == 0 and all(triples[::3])
    require(fits, "each input needs a tensor, a scale and a zero point")
    return [dequantized(call, *triples[n : n + 3]) for n in range(0, len(triples), 3)]


@contrib("QuantizeLinear", "x:T y_scale:T y_zero_point:Codes?", "axis:int")
@contrib("DequantizeLinear", "x:Codes x_scale:T x_zero_point:Codes?", "axis:int")
def standard(call: OperatorCall, *inputs: Value | None) -> Sequence[Item]:
    """They had 16-bit and 4-bit codes before ONNX's did."""
    return [call.emit(call.op, *inputs, **call.attrs)]


@contrib("QLinearAdd", _BINARY)
@contrib("QLinearMul", _BINARY)
@contrib("QLinearSigmoid", _UNARY)
@contrib("QLinearLeakyRelu", _UNARY, "alpha:float")
@contrib("QLinearSoftmax", _UNARY, "axis:int opset:int!")
@contrib("QLinearReduceMean", _UNARY, "axes:ints! keepdims:int!")
@contrib("QLinearAveragePool", _UNARY, f"{_POOL} count_include_pad:int channels_last:int")
@contrib("QLinearGlobalAveragePool", _UNARY, "channels_last:int")
def qlinear(call: OperatorCall, x: Value, *others: Value | None) -> Sequence[Item]:
    op, attrs = call.op.removeprefix("QLinear"), attributes_but(call, "channels_last")
    if op == "Softmax":
        attrs.setdefault("axis", -1)

    def computed(first: Value) -> Value:
        y = call.emit(op, *_all_dequantized(call, (first, *others[:-2])), **attrs)
        return _quantized(call, y, x.dtype, *others[-2:])

    return [on_image(call, x, computed, call.attrs.get("channels_last", 0))]


@contrib("QLinearConcat", "Y_scale:T Y_zero_point:A inputs:Any*", "axis:int!")
def qlinear_concat(
    call: OperatorCall, scale: Value, zero: Value, *triples: Value | None
) -> Sequence[Item]:
    y = call.emit("Concat", *_all_dequantized(call, triples), **call.attrs)
    return [_quantized(call, y, zero.dtype, scale, zero)]


@contrib(
    "QLinearWhere",
    "condition:Bool X:A x_scale:T x_zero_point:A Y:A y_scale:T y_zero_point:A"
    " z_scale:T z_zero_point:A",
)
def qlinear_where(call: OperatorCall, condition: Value, *others: Value) -> Sequence[Item]:
    *triples, scale, zero = others
    y = call.emit("Where", condition, *_all_dequantized(call, triples))
    return [_quantized(call, y, zero.dtype, scale, zero)]


@contrib(
    "QLinearConv",
    "x:A x_scale:T x_zero_point:A w:B w_scale:T w_zero_point:B y_scale:T y_zero_point:C B:Index?",
    f"{CONV} channels_last:int",
)
def qlinear_conv(call: OperatorCall, x: Value, *others: Value | None) -> Sequence[Item]:
    """The weights have their channels first either way."""
    if bias := others[-1]:
        require(bias.dtype is DType.INT32, f"its bias is {bias.type}, not int32")

    def conv(image: Value) -> Value:
        return call.emit(call.op, image, *others, **attributes_but(call, "channels_last"))

    return [on_image(call, x, conv, call.attrs.get("channels_last", 0))]


@contrib("NhwcMaxPool", "x:Any", f"{_POOL} dilations:ints")
def nhwc_max_pool(call: OperatorCall, x: Value) -> Sequence[Item]:
    def pooled(image: Value) -> Value:
        return call.emit("MaxPool", image, **call.attrs)

    return [on_image(call, x, pooled, channels_last=True)]


@contrib(
    "QGemm",
    "A:A a_scale:T a_zero_point:A B:B b_scale:T b_zero_point:B C:Index? y_scale:T? y_zero_point:C?",
    "alpha:float transA:int transB:int",
)
def quantized_gemm(
    call: OperatorCall,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None,
    y_scale: Value | None,
    y_zero: Value | None,
) -> Sequence[Item]:
    """C is added to the integer sums, so alpha scales it too."""
    require((y_scale is None) == (y_zero is None), "it needs y_scale and y_zero_point, or neither")
    require_rank(a, "A", 2)
    a = dequantized(call, a, a_scale, a_zero)
    b = call.emit("DequantizeLinear", b, b_scale, b_zero, axis=int(not call.attrs.get("transb")))
    if c is not None:
        c = call.emit("Mul", call.cast(c, a.dtype), call.emit("Mul", a_scale, b_scale))
    y = call.emit("Gemm", a, b, c, **call.attrs, beta=call.attrs.get("alpha", 1.0))
    return [_quantized(call, y, y_zero.dtype, y_scale, y_zero) if y_zero else y]
