"""Makes onnxruntime give maps, sequences and strings as a bundle does."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx

from packager.commands.checking.opsets import all_nodes
from packager.import_.cuts import tensor_names
from packager.import_.model_file import opsets_of
from packager.import_.outputs import element_of
from packager.import_.schemas import OLDEST_OPSET


def drop_zip_maps(model: onnx.ModelProto) -> None:
    """In place. What was a sequence of maps is then the tensor of their values."""
    dropped: set[str] = set()
    for node in all_nodes(model):
        if node.op_type == "ZipMap" or (node.op_type == "Identity" and node.input[0] in dropped):
            node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output, node.name))
            dropped.update(node.output)
    for info in (*model.graph.output, *model.graph.value_info):
        if info.name in dropped:
            info.ClearField("type")
    if dropped and "" not in opsets_of(model.opset_import):
        model.opset_import.append(onnx.helper.make_opsetid("", OLDEST_OPSET))


def add_elements(graph: onnx.GraphProto, outputs: Sequence[str]) -> None:
    """In place. Makes those of a bundle's outputs that are elements of a sequence."""
    known = tensor_names(graph)
    for name in outputs:
        if name not in known and (element := element_of(name)) and element[0] in known:
            position = onnx.numpy_helper.from_array(np.array(element[1]), f"{name}/packager.at")
            graph.initializer.append(position)
            graph.node.append(
                onnx.helper.make_node("SequenceAt", [element[0], position.name], [name])
            )


def as_indices(strings: np.ndarray, labels: Sequence[object]) -> np.ndarray:
    """-1 for one that is no label."""
    numbers = {label: number for number, label in enumerate(labels)}
    return np.array([numbers.get(each, -1) for each in strings.flat], np.int64).reshape(
        strings.shape
    )
