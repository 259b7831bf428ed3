"""Operators of ONNX's domain that old exports use, and that the onnx package has no schema for.

Most were experimental until ONNX withdrew them with opset 10. The two layer normalisations are
what onnxruntime's optimiser writes into that domain. All mean what they do in onnxruntime.
"""

from __future__ import annotations

from collections.abc import Sequence

from onnx.defs import OpSchema

from packager.import_.call import Item, OperatorCall, handles
from packager.ir.graph import Value
from packager.ir.sizes import equal
from packager.topi.arguments import require_all
from packager.topi.tensor import require

_TYPE, _OPTION = OpSchema.AttrType, OpSchema.FormalParameterOption
_FLOATS = ["tensor(float)"]  # `check_node` takes a type for its whole family
_TYPES = {
    "T": _FLOATS,
    "V": _FLOATS,
    "Index": ["tensor(int64)"],
    "Any": [*_FLOATS, "tensor(int64)", "tensor(bool)"],
}


def _schema(
    name: str,
    inputs: Sequence[str] = ("X:T",),
    outputs: int = 1,
    required: Sequence[str] = (),
    **attributes: OpSchema.AttrType,
) -> OpSchema:
    """An input is `name:type`, with a `?` after it if it is optional."""

    def formal(text: str) -> OpSchema.FormalParameter:
        option = _OPTION.Optional if text.endswith("?") else _OPTION.Single
        label, type_ = text.removesuffix("?").split(":")
        return OpSchema.FormalParameter(label, type_, param_option=option)

    return OpSchema(
        name,
        "",
        1,
        inputs=list(map(formal, inputs)),
        outputs=list(map(formal, ["Y:Any", *["statistic:Any?"] * (outputs - 1)])),
        type_constraints=[(label, types, "") for label, types in _TYPES.items()],
        attributes=[
            OpSchema.Attribute(label, type_, required=label in required)
            for label, type_ in attributes.items()
        ],
    )


_LAYER_NORM = {"axis": _TYPE.INT, "epsilon": _TYPE.FLOAT, "stash_type": _TYPE.INT}
# Each holds in every opset in which ONNX has no operator of that name.
SCHEMAS = {
    schema.name: schema
    for schema in (
        _schema("Affine", alpha=_TYPE.FLOAT, beta=_TYPE.FLOAT),
        _schema("Crop", required=["border"], border=_TYPE.INTS, scale=_TYPE.INTS),
        _schema("DynamicSlice", ["data:Any", "starts:Index", "ends:Index", "axes:Index?"]),
        _schema("ImageScaler", scale=_TYPE.FLOAT, bias=_TYPE.FLOATS),
        _schema("LayerNormalization", ["X:T", "Scale:T", "B:T?"], 3, (), **_LAYER_NORM),
        _schema(
            "MeanVarianceNormalization", across_channels=_TYPE.INT, normalize_variance=_TYPE.INT
        ),
        _schema(
            "ParametricSoftplus", required=["alpha", "beta"], alpha=_TYPE.FLOAT, beta=_TYPE.FLOAT
        ),
        _schema("Scale", scale=_TYPE.FLOAT),
        _schema("ScaledTanh", required=["alpha", "beta"], alpha=_TYPE.FLOAT, beta=_TYPE.FLOAT),
        _schema("SimplifiedLayerNormalization", ["X:T", "scale:V"], 1, (), **_LAYER_NORM),
        _schema("ThresholdedRelu", alpha=_TYPE.FLOAT),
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
    return [call.emit("RMSNormalization", x, scale, **call.attrs)]
