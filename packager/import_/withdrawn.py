"""Operators of ONNX's domain that old exports use, and that the onnx package has no schema for.

Most were experimental until ONNX withdrew them with opset 10. The two layer normalisations are
what onnxruntime's optimiser writes into that domain. All mean what they do in onnxruntime.
"""

from __future__ import annotations

from collections.abc import Sequence

from packager.import_.call import Item, OperatorCall, handles
from packager.import_.signatures import make_schema
from packager.ir.graph import Value
from packager.ir.sizes import equal
from packager.topi.arguments import require_all
from packager.topi.tensor import require

_LAYER_NORM = "axis:int epsilon:float stash_type:int"
# Each holds in every opset in which ONNX has no operator of that name.
SCHEMAS = {
    schema.name: schema
    for schema in (
        make_schema("Affine", attributes="alpha:float beta:float"),
        make_schema("Crop", attributes="border:ints! scale:ints"),
        make_schema("DynamicSlice", "data:Any starts:Index ends:Index axes:Index?"),
        make_schema("ImageScaler", attributes="scale:float bias:floats"),
        make_schema("LayerNormalization", "X:T Scale:T B:T?", _LAYER_NORM, outputs=3),
        make_schema(
            "MeanVarianceNormalization", attributes="across_channels:int normalize_variance:int"
        ),
        make_schema("ParametricSoftplus", attributes="alpha:float! beta:float!"),
        make_schema("Scale", attributes="scale:float"),
        make_schema("ScaledTanh", attributes="alpha:float! beta:float!"),
        make_schema("SimplifiedLayerNormalization", "X:T scale:V", _LAYER_NORM, 2),
        make_schema("ThresholdedRelu", attributes="alpha:float"),
    )
}


@handles("Scale")
def scale(call: OperatorCall, x: Value) -> Sequence[Item]:
    return [call.emit("Mul", x, call.constant(call.attrs.get("scale", 1), x.dtype))]


@handles("Affine")
def affine(call: OperatorCall, x: Value) -> Sequence[Item]:
    numbers = call.attrs.get("alpha", 1), call.attrs.get("beta", 0)
    return [call.emit("ScaleShift", x, *(call.constant(n, x.dtype) for n in numbers))]


@handles("ImageScaler")
def image_scaler(call: OperatorCall, x: Value) -> Sequence[Item]:
    require(len(x.shape) == 4, f"the input {x.type} is no batch of images")
    bias = call.attrs.get("bias", ())
    fits = not bias or equal(len(bias), x.shape[1])
    require(fits, f"its bias does not have one element for each channel of {x.type}")
    numbers = call.attrs.get("scale", 1), [[[each]] for each in bias] or 0
    return [call.emit("ScaleShift", x, *(call.constant(n, x.dtype) for n in numbers))]


@handles("Crop")
def crop(call: OperatorCall, x: Value) -> Sequence[Item]:
    """`scale` is the height and width to keep, and overrides the right and bottom borders."""
    border, size = call.attrs["border"], call.attrs.get("scale", ())
    require(len(x.shape) == 4, f"the input {x.type} is no batch of images")
    require(len(border) == 4, "its border must be left, top, right and bottom")
    require(len(size) in (0, 2), "its scale must be a height and a width")
    (left, top, right, bottom), (height, width) = border, x.shape[2:]
    ends = (top + size[0], left + size[1]) if size else (height - bottom, width - right)
    fits = min(top, left) >= 0, top <= ends[0], ends[0] <= height, left <= ends[1], ends[1] <= width
    require_all(fits, f"what it keeps does not lie within {x.type}")
    return [call.emit("Slice", x, starts=(top, left), ends=ends, axes=(2, 3))]


@handles("DynamicSlice")
def dynamic_slice(call: OperatorCall, x: Value, *lists: Value | None) -> Sequence[Item]:
    given = zip(("starts", "ends", "axes"), lists, strict=False)
    return [call.emit("Slice", x, **{name: call.numbers(v, name) for name, v in given if v})]


@handles("SimplifiedLayerNormalization")
def simplified_layer_normalization(call: OperatorCall, x: Value, scale: Value) -> Sequence[Item]:
    outputs = call.outputs if call.outputs[-1] else call.outputs[:1]
    return call.builder.add("RMSNormalization", call.name, (x, scale), call.attrs, outputs)
