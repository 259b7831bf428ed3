"""A bundle has neither strings nor maps, so the importer keeps their text aside, as labels.

A tensor of strings becomes indices into its labels. A sequence of maps becomes the tensor of
their values, with a label for each column.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from packager.import_.builder import GraphBuilder
from packager.import_.call import Item, tensors
from packager.import_.tensors import read_strings, read_tensor
from packager.ir.graph import Graph, Value
from packager.topi.tensor import require

# Their output has elements of their first input.
_MOVE_STRINGS = (
    *("ArrayFeatureExtractor", "Expand", "Flatten", "Gather", "GatherElements", "GatherND"),
    *("Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"),
)
_READ_STRINGS = ("CategoryMapper", "LabelEncoder", "OneHotEncoder", "Shape", "Size")


def string_constant(builder: GraphBuilder, name: str, strings: np.ndarray) -> Value:
    numbers = {text: n for n, text in enumerate(dict.fromkeys(strings.flat))}
    indices = np.array([numbers[text] for text in strings.flat], np.int64)
    value = Value.constant(name, indices.reshape(strings.shape))
    builder.labels[value] = tuple(numbers)
    return value


def stored(
    builder: GraphBuilder,
    name: str,
    tensor: onnx.TensorProto | onnx.SparseTensorProto,
    model: Path | None,
) -> Value:
    """A tensor of the file `model`, of numbers or of strings."""
    if isinstance(tensor, onnx.TensorProto) and tensor.data_type == onnx.TensorProto.STRING:
        return string_constant(builder, name, read_strings(tensor))
    return Value.constant(name, read_tensor(tensor, model, builder.budget))


def are_copied(
    builder: GraphBuilder,
    op: str,
    inputs: Sequence[Item],
    attributes: Mapping[str, onnx.AttributeProto],
) -> bool:
    """Whether a node gives its strings or maps unchanged. Refuses one that computes with them."""
    for position, item in enumerate(inputs):
        if isinstance(item, Value) and item in builder.labels:
            if op == "Identity" or (op == "Cast" and attributes["to"].i == onnx.TensorProto.STRING):
                return True
            is_map = item.dtype.is_float
            require(
                not (is_map or position) and op in (*_MOVE_STRINGS, *_READ_STRINGS),
                f"it reads {'maps' if is_map else 'strings'}, which a bundle can only give as an "
                "output\n  cut the model before it with --output-names",
            )
    return False


def pass_on(
    builder: GraphBuilder, op: str, inputs: Sequence[Item], results: Sequence[Item]
) -> None:
    if op in _MOVE_STRINGS and isinstance(source := inputs[0], Value) and source in builder.labels:
        builder.labels.update(dict.fromkeys(tensors(results, "outputs"), builder.labels[source]))


def notes(graph: Graph) -> list[str]:
    return [
        f"output {name!r} is a sequence of maps, and the bundle gives the tensor of their values; "
        'graph.json has the keys as its "labels"'
        if graph.outputs[name].dtype.is_float
        else f"output {name!r} has strings, and the bundle gives indices; "
        'graph.json has the strings as its "labels"'
        for name in graph.labels
    ]
