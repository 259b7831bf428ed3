"""Inputs and outputs of bfloat16 and the narrow types, which onnxruntime cannot exchange as arrays.

They pass as float32, which holds each of their values.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from packager.commands.checking.half_models import element_types
from packager.import_.cuts import inferred_types
from packager.ir.dtype import DType
from packager.runtime.manifest import ML_DTYPES

_SUFFIX = "/packager.port"
_NUMBERS = {dtype.value for dtype in DType if str(dtype) in ML_DTYPES}
_CONVERTED = {*_NUMBERS, TensorProto.FLOAT16}


def small_types(model: onnx.ModelProto) -> dict[str, np.dtype[Any]]:
    """Of the tensors that have those types, and in a model that has any, those of float16."""
    if _NUMBERS.isdisjoint(element_types(model)):
        return {}
    numbers = {name: i.type.tensor_type.elem_type for name, i in inferred_types(model).items()}
    return {name: DType(n).numpy for name, n in numbers.items() if n in _CONVERTED}


def pass_as_float32(graph: onnx.GraphProto, types: Mapping[str, np.dtype[Any]]) -> dict[str, str]:
    """In place. Returns the new names of the inputs."""
    renamed, weights = {}, {tensor.name for tensor in graph.initializer}
    for value in graph.input:
        if (number := value.type.tensor_type.elem_type) in _NUMBERS and value.name not in weights:
            renamed[value.name] = outer = value.name + _SUFFIX
            graph.node.insert(0, helper.make_node("Cast", [outer], [value.name], to=number))
            value.name, value.type.tensor_type.elem_type = outer, TensorProto.FLOAT
    for value in graph.output:
        if value.name in types and types[value.name].name in ML_DTYPES:
            outer = f"{value.name}{_SUFFIX}.out"
            graph.node.append(helper.make_node("Cast", [value.name], [outer], to=TensorProto.FLOAT))
            value.name = outer
    return renamed
