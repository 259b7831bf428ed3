"""Makes a schema from a line of text, for an operator that the onnx package has none for."""

from __future__ import annotations

from onnx.defs import OpSchema

_OPTION = OpSchema.FormalParameterOption
_OPTIONS = {"?": _OPTION.Optional, "*": _OPTION.Variadic}
_FLOATS, _INTEGERS = ["tensor(float)"], ["tensor(int64)"]  # each stands for its whole family
_NARROW = (
    *("int4", "uint4", "float4e2m1"),
    *("float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz"),
)
_TYPES = {
    **dict.fromkeys(("T", "V"), _FLOATS),
    **dict.fromkeys(("Index", "Mask", "A", "B", "C"), _INTEGERS),
    "Codes": [*_INTEGERS, *(f"tensor({name})" for name in _NARROW)],
    "Cache": [*_FLOATS, *_INTEGERS, *(f"tensor({name})" for name in _NARROW)],
    "Bool": ["tensor(bool)"],
    "Any": [*_FLOATS, *_INTEGERS, "tensor(bool)"],
}


def make_schema(
    name: str, inputs: str = "X:T", attributes: str = "", outputs: int = 1, domain: str = ""
) -> OpSchema:
    """An input is `name:type`, then `?` if it is optional or `*` if it repeats.

    Inputs with the same type name have the same type, but for one that repeats. An attribute is
    `name:type` too, then `!` if it is required. All outputs but the first are optional.
    """
    return OpSchema(
        name,
        domain,
        1,
        inputs=list(map(_parameter, inputs.split())),
        outputs=list(map(_parameter, ["Y:Any", *["other:Any?"] * (outputs - 1)])),
        type_constraints=[(label, types, "") for label, types in _TYPES.items()],
        attributes=list(map(_attribute, attributes.split())),
    )


def _parameter(text: str) -> OpSchema.FormalParameter:
    name, type_ = text.rstrip("?*").split(":")
    option = _OPTIONS.get(text[-1], _OPTION.Single)
    return OpSchema.FormalParameter(
        name, type_, param_option=option, is_homogeneous=option != _OPTION.Variadic
    )


def _attribute(text: str) -> OpSchema.Attribute:
    name, type_ = text.removesuffix("!").split(":")
    kind = getattr(OpSchema.AttrType, type_.upper())
    return OpSchema.Attribute(name, kind, required=text.endswith("!"))
