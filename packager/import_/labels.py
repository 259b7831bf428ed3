"""A bundle has neither strings nor maps, so the importer keeps their text aside, as labels.

A tensor of strings becomes indices into its labels. A sequence of maps becomes the tensor of
their values, with a label for each column.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from packager.import_.builder import GraphBuilder
from packager.import_.call import Item, OperatorCall, tensors
from packager.import_.tensors import read_strings, read_tensor
from packager.ir.graph import Graph, Value
from packager.topi.tensor import OperatorError, require

# Their output has the labels of their first input.
_MOVE_STRINGS = (
    *("ArrayFeatureExtractor", "Concat", "Expand", "Flatten", "Gather", "GatherElements"),
    *("GatherND", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"),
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
    if not any(_labelled(builder, inputs)):
        return False
    if op == "Identity" or (op == "Cast" and attributes["to"].i == onnx.TensorProto.STRING):
        return True
    if op != "SequenceConstruct":
        count = len(inputs) if op == "Concat" else int(op in (*_MOVE_STRINGS, *_READ_STRINGS))
        maps = [x for x in _labelled(builder, inputs) if x.dtype.is_float]
        require_none(builder, [*maps, *inputs[count:]], "it reads")
    return False


def _labelled(builder: GraphBuilder, items: Sequence[Item]) -> Iterator[Value]:
    values = (x for item in items for x in (item if isinstance(item, tuple) else [item]))
    return (x for x in values if x in builder.labels)


def require_none(builder: GraphBuilder, items: Sequence[Item], subject: str) -> None:
    if found := next(_labelled(builder, items), None):
        raise OperatorError(
            f"{subject} {'maps' if found.dtype.is_float else 'strings'}, which a bundle can only "
            "give as an output\n  cut the model before it with --output-names"
        )


def with_shared_labels(call: OperatorCall, items: Sequence[Item]) -> list[Item]:
    """Tensors of strings become indices into one list, so that they can be joined."""
    builder, parts = call.builder, list(_labelled(call.builder, items))
    if not parts:
        return list(items)
    require(len(parts) == len(items), "it joins strings and numbers")
    shared = tuple(dict.fromkeys(text for x in parts for text in builder.labels[x]))
    numbers = {text: number for number, text in enumerate(shared)}
    tables = (call.constant([numbers[text] for text in builder.labels[x]], x.dtype) for x in parts)
    results = [call.emit("Gather", table, x) for table, x in zip(tables, parts, strict=True)]
    builder.labels.update(dict.fromkeys(results, shared))
    return [*results]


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
