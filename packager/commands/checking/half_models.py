"""Models in 16-bit floats, whose intermediates onnxruntime rounds where a bundle does not."""

from __future__ import annotations

import onnx
from onnx import TensorProto, helper

from packager.commands.checking.opsets import all_nodes

_HALF = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_SUFFIX = "/packager.half"


def element_types(model: onnx.ModelProto) -> set[int]:
    """Those that it names, from which operators take their own."""
    types = {value.type.tensor_type.elem_type for value in model.graph.input}
    types |= {tensor.data_type for tensor in model.graph.initializer}
    return types.union(*map(_types_made, all_nodes(model)))


def widen(model: onnx.ModelProto) -> None:
    """Make every half tensor float32, in place. Weights stay as they are stored, behind a Cast."""
    graphs = [model.graph]
    graphs += [each.g for node in all_nodes(model) for each in node.attribute if each.HasField("g")]
    for graph in graphs:
        del graph.value_info[:]
        for value in (*graph.input, *graph.output):
            if value.type.tensor_type.elem_type in _HALF:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
        _widen_results(graph)
        inputs = {value.name: value for value in graph.input}
        for tensor in (each for each in graph.initializer if each.data_type in _HALF):
            if tensor.name in inputs:  # as old exporters list the weights
                graph.input.remove(inputs[tensor.name])
            graph.node.insert(0, _widening(tensor.name))
            tensor.name += _SUFFIX
    for function in model.functions:
        del function.value_info[:]
        _widen_results(function)


def _widen_results(body: onnx.GraphProto | onnx.FunctionProto) -> None:
    for position, node in reversed(list(enumerate(body.node))):
        if _types_made(node).intersection(_HALF):
            body.node.insert(position + 1, _widening(node.output[0]))
            node.output[0] += _SUFFIX


def _types_made(node: onnx.NodeProto) -> set[int]:
    """Whatever its inputs are, as a Cast or a Constant may."""
    return {a.i if a.name in _TYPE_ATTRIBUTES else a.t.data_type for a in node.attribute}


def _widening(name: str) -> onnx.NodeProto:
    return helper.make_node("Cast", [name + _SUFFIX], [name], to=TensorProto.FLOAT)
