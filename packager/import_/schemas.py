"""What the onnx package knows of an operator: its signature in each opset, and its body."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import onnx
from onnx import AttributeProto, TensorProto, helper
from onnx.checker import ValidationError
from onnx.defs import OpSchema
from onnx.shape_inference import InferenceError

from packager.import_ import contrib, withdrawn
from packager.import_.call import Item
from packager.ir.dtype import DType
from packager.ir.graph import Value
from packager.ir.sizes import RangeError, is_ranged
from packager.topi.tensor import OperatorError, require

OLDEST_OPSET = 7
_OPTION = OpSchema.FormalParameterOption
_OWN_NAMES = {DType.FLOAT32: "float", DType.FLOAT64: "double"}  # where ONNX's differ from ours
# How many values, from 0 up, these attributes have. Runtimes differ on what any other means,
# where they read the other switches alike, as zero or not.
_CHOICES = {
    **dict.fromkeys(("allowzero", "ceil_mode", "interleaved", "keepdims", "largest"), 2),
    **dict.fromkeys(("noop_with_empty_axes", "periodic", "training_mode"), 2),
    **dict.fromkeys(("channels_last", "mask_index_type", "quant_type", "unidirectional"), 2),
    "qk_matmul_output_mode": 4,
}
# Their schemas allow unchecked attributes, which onnx's Python API does not show.
_TAKE_ANY_ATTRIBUTE = ("LayerNormalization",)
_OWN_SCHEMAS = {"": withdrawn.SCHEMAS, contrib.DOMAIN: contrib.SCHEMAS}


@functools.cache
def find_schema(op: str, domain: str, opset: int) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op, opset, domain)
    except (onnx.defs.SchemaError, TypeError):  # the latter for an opset that is no C int
        return _OWN_SCHEMAS.get(domain, {}).get(op) if opset > 0 else None


def has_body(schema: OpSchema) -> bool:
    untyped: Any = schema  # onnx's stubs lack all that concerns bodies
    return bool(untyped.has_function or untyped.has_context_dependent_function)


def default_attributes(schema: OpSchema) -> dict[str, AttributeProto]:
    return {name: a.default_value for name, a in schema.attributes.items() if a.default_value.type}


def schema_body(
    schema: OpSchema,
    opset: int,
    node: onnx.NodeProto,
    attributes: Mapping[str, AttributeProto],
    inputs: Sequence[Item],
) -> onnx.FunctionProto:
    """The operator's definition in terms of others. Some depend on the node and its types."""
    untyped: Any = schema
    is_dependent = untyped.has_context_dependent_function
    versions = (
        untyped.context_dependent_function_opset_versions
        if is_dependent
        else untyped.function_opset_versions
    )
    version = max((v for v in versions if v <= opset), default=min(versions))
    if not is_dependent:
        return onnx.FunctionProto.FromString(untyped.get_function_with_opset_version(version))
    # An input that the caller of an enclosing function left out still has its name here.
    names = ["" if item is None else name for name, item in zip(node.input, inputs, strict=True)]
    resolved = helper.make_node(node.op_type, names, node.output, domain=schema.domain)
    for name, attribute in attributes.items():
        resolved.attribute.append(attribute)
        resolved.attribute[-1].name = name
    types = [
        _type_proto(item).SerializeToString() if isinstance(item, Value) else b"" for item in inputs
    ]
    try:
        content = untyped.get_context_dependent_function_with_opset_version(
            version, resolved.SerializeToString(), types
        )
    except (InferenceError, ValidationError, RuntimeError) as error:
        raise OperatorError(str(error).removeprefix("[ShapeInferenceError] ")) from None
    function = onnx.FunctionProto.FromString(content)
    shapes = [item.shape for item in inputs if isinstance(item, Value)]
    if not function.node and is_ranged(shapes):
        raise RangeError("ONNX does not define it for these ranged inputs", *chain(*shapes))
    require(function.node, "ONNX does not define it for these inputs and attributes")
    return function


def _type_proto(value: Value) -> onnx.TypeProto:
    shape = [str(n) if is_ranged(n) else n for n in value.shape]
    return helper.make_tensor_type_proto(value.dtype.value, shape)


def meaningful_attributes(
    schema: OpSchema, attributes: Mapping[str, AttributeProto]
) -> dict[str, AttributeProto]:
    """Without those that onnx's checker allows and runtimes ignore."""

    def is_ignored(name: str, attribute: AttributeProto) -> bool:
        if name == "auto_pad" and attribute.type == AttributeProto.STRING and not attribute.s:
            return name in schema.attributes
        is_free = name.startswith("__") or schema.name in _TAKE_ANY_ATTRIBUTE
        return is_free and name not in schema.attributes

    return {name: each for name, each in attributes.items() if not is_ignored(name, each)}


def check_node(
    schema: OpSchema,
    inputs: Sequence[Item],
    outputs: int,
    attributes: Mapping[str, AttributeProto],
) -> None:
    """Refuse a node that does not fit its operator's signature."""
    if not schema.domain:
        later = find_schema(schema.name, "", max(schema.since_version, OLDEST_OPSET))
        require(
            later and later.since_version == schema.since_version,
            f"it is from before opset {OLDEST_OPSET}\n"
            "  update the model with onnx.version_converter, or export it again",
        )
    for what, count, least, most in (
        ("inputs", len(inputs), schema.min_input, schema.max_input),
        ("outputs", outputs, schema.min_output, schema.max_output),
    ):
        require(count >= least, f"it needs at least {least} {what}, and has {count}")
        require(count <= most, f"it can have at most {most} {what}, and has {count}")
    declared = schema.attributes
    for name, attribute in attributes.items():
        require(name in declared, f"it has no attribute {name!r} in this opset")
        kind: Any = declared[name].type
        require(attribute.type == kind.value, f"its attribute {name} must be {kind.name.lower()}")
        if count := _CHOICES.get(name, 0):
            choices = " or ".join(map(str, range(count)))
            require(0 <= attribute.i < count, f"its attribute {name} must be {choices}")
    for name, formal in declared.items():
        require(name in attributes or not formal.required, f"it lacks the attribute {name}")
    _check_types(schema, inputs)


def _check_types(schema: OpSchema, inputs: Sequence[Item]) -> None:
    formals = schema.inputs
    bound: dict[str, DType] = {}
    for position, item in enumerate(inputs):
        formal = formals[min(position, len(formals) - 1)]
        allowed, label = formal.types, f"its input {formal.name}"
        if item is None:
            may_be_empty = any(name.startswith("optional") for name in allowed)
            require(formal.option == _OPTION.Optional or may_be_empty, f"{label} is missing")
        elif isinstance(item, tuple):
            require(any("seq(" in name for name in allowed), f"{label} cannot be a sequence")
        else:
            is_allowed = not _family_names(item.dtype).isdisjoint(allowed)
            require(is_allowed, f"{label} cannot be {item.type}")
            if formal.is_homogeneous and "(" not in formal.type_str:
                first = bound.setdefault(formal.type_str, item.dtype)
                require(first is item.dtype, f"its inputs mix {first} and {item.dtype}")


@functools.cache
def _family_names(dtype: DType) -> set[str]:
    """Widths are not held against a model: a definition works for the whole family."""
    names = {f"tensor({_OWN_NAMES.get(d, d)})" for d in DType if _family(d) == _family(dtype)}
    if dtype.is_narrow:  # what takes strings too does no arithmetic
        names = {f"tensor({TensorProto.DataType.Name(dtype.value).lower()})", "tensor(string)"}
    return names | {f"optional({name})" for name in names}


def _family(dtype: DType) -> tuple[bool, ...]:
    return dtype.is_float, dtype.is_integer, dtype.is_narrow
