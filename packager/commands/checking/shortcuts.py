"""Keeps onnxruntime from the shortcuts by which its results depart from the model's."""

from __future__ import annotations

import functools

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from packager.commands.checking.opsets import all_nodes
from packager.commands.checking.slices import names_read
from packager.import_.survey import nested_nodes

# A reference should not round a matmul's input, nor evict from a cache that a bundle lets grow.
_SWITCHES = {"MatMulNBits": "accuracy_level", "GroupQueryAttention": "sliding_window_cache"}
# The slots of each weight, and of its zero point.
_WEIGHTS = {
    **dict.fromkeys(("MatMulInteger", "DynamicQuantizeMatMul"), ((1, 3),)),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv", "QGemm"), ((3, 5),)),
    "MatMulIntegerToFloat": ((1, 5),),
    "QAttention": ((1, 7),),
    "DynamicQuantizeLSTM": ((1, 9), (2, 11)),
}
_SUFFIX, _SIGN_BIT = "/packager.unsigned", 128


def turn_off_shortcuts(model: onnx.ModelProto) -> None:
    """In place."""
    for node in (each for each in all_nodes(model) if each.op_type in _SWITCHES):
        for attribute in (each for each in node.attribute if each.name == _SWITCHES[node.op_type]):
            attribute.i = 0
    _make_weights_unsigned(model.graph)


def _make_weights_unsigned(graph: onnx.GraphProto) -> None:
    """On x86 without VNNI, its products of unsigned activations and signed weights saturate.

    Its own remedy, `session.x64quantprecision`, works only together with its fusions.
    """
    signed = {t.name: t for t in graph.initializer if t.data_type == TensorProto.INT8}
    nodes, unsigned, replaced = list(nested_nodes(graph.node)), _unsigned_tensors(graph), set()

    @functools.cache
    def converted(name: str) -> str:
        replaced.add(name)
        _add_unsigned(
            graph, signed[name] if name else numpy_helper.from_array(np.array(0, np.int8))
        )
        return name + _SUFFIX

    for node in nodes:
        if node.op_type.startswith("DynamicQ") or not unsigned.isdisjoint(node.input):
            for weight, zero in _WEIGHTS.get(node.op_type, ()):
                node.input.extend([""] * (zero + 1 - len(node.input)))
                if {node.input[weight], node.input[zero]} - {""} <= signed.keys():
                    for slot in (weight, zero):
                        node.input[slot] = converted(node.input[slot])
    replaced -= {name for node in graph.node for name in names_read(node)}
    replaced -= {info.name for info in (*graph.input, *graph.output)}
    for position in reversed(range(len(graph.initializer))):
        if graph.initializer[position].name in replaced:
            del graph.initializer[position]


def _unsigned_tensors(graph: onnx.GraphProto) -> set[str]:
    """Enough of them to tell a node's activations, by themselves or by their zero point."""
    found = {t.name for t in graph.initializer if t.data_type == TensorProto.UINT8}
    found |= {x.name for x in graph.input if x.type.tensor_type.elem_type == TensorProto.UINT8}
    dynamic = (node for node in nested_nodes(graph.node) if node.op_type == "DynamicQuantizeLinear")
    return found | {name for node in dynamic for name in node.output[::2]}


def _add_unsigned(graph: onnx.GraphProto, tensor: TensorProto) -> None:
    name = tensor.name + _SUFFIX
    if not tensor.external_data:
        codes = numpy_helper.to_array(tensor).view(np.uint8) ^ np.uint8(_SIGN_BIT)
        graph.initializer.append(numpy_helper.from_array(np.asarray(codes), name))
        return
    # Each run converts it, since the model may be too large to hold its data.
    graph.initializer.append(
        numpy_helper.from_array(np.array(_SIGN_BIT, np.int32), f"{name}.offset")
    )
    steps = [
        helper.make_node("Cast", [tensor.name], [f"{name}.wide"], to=TensorProto.INT32),
        helper.make_node("Add", [f"{name}.wide", f"{name}.offset"], [f"{name}.moved"]),
        helper.make_node("Cast", [f"{name}.moved"], [name], to=TensorProto.UINT8),
    ]
    for position, step in enumerate(steps):
        graph.node.insert(position, step)
