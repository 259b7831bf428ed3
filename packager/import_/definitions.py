"""Fits a node of any opset to its operator's one definition."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx.defs import OpSchema

from packager.import_.call import OperatorCall
from packager.import_.schemas import default_attributes
from packager.ir.graph import Value
from packager.topi.arguments import fixed
from packager.topi.registry import OPERATORS
from packager.topi.tensor import require


def plain(value: Any) -> Any:
    """An attribute's value in the hashable form that nodes hold."""
    if isinstance(value, list):
        return tuple(map(plain, value))
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def add_defined(
    call: OperatorCall, schema: OpSchema, operands: Sequence[Value | None]
) -> Sequence[Value]:
    entry, attrs = OPERATORS[call.op], dict(call.attrs)
    formal = [parameter.name.lower() for parameter in schema.inputs]
    inputs: list[Value | None] = []
    for position, value in enumerate(operands):
        parameter = formal[min(position, len(formal) - 1)]
        if parameter not in entry.keywords:
            inputs.append(value)
        elif value is not None:
            numbers = call.numbers(value, parameter)
            if parameter in ("axis", "axes"):
                numbers = tuple(map(fixed, numbers))
            is_list = entry.keywords[parameter] or value.shape
            attrs[parameter] = numbers if is_list else numbers[0]
    for parameter in entry.inputs[len(inputs) :]:  # attributes that later became inputs
        inputs.append(None)
        if parameter in attrs and inputs[0] is not None:
            with np.errstate(over="ignore"):
                data = np.asarray(attrs.pop(parameter)).astype(inputs[0].dtype.numpy)
            inputs[-1] = Value.constant(parameter, data)
    if unknown := [name for name in attrs if name not in entry.keywords]:
        defaults = {name.lower(): a for name, a in default_attributes(schema).items()}
        for name in unknown:
            default = name in defaults and [plain(onnx.helper.get_attribute_value(defaults[name]))]
            reason = f"its attribute {name} is not supported\n  export the model without it"
            require([attrs.pop(name)] == default, reason)
    outputs = list(call.outputs)
    while len(outputs) > 1 and not outputs[-1]:
        outputs.pop()
    for keyword, setting in (("opset", call.opset), ("outputs", len(outputs))):
        if keyword in entry.keywords:
            attrs[keyword] = setting
    return call.builder.add(call.op, call.name, inputs, attrs, outputs)
