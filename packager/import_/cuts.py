"""Makes tensors inside a model its inputs, for `--input-names`, and lists those that can be."""

from __future__ import annotations

import copy
import difflib
import math
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import onnx
from onnx import helper

from packager.errors import PackagerError, escape
from packager.import_.bodies import graph_body, weights_of
from packager.import_.inputs import Bindings, declared_shape, dimension_names, fed_inputs, is_size
from packager.import_.refusals import listed
from packager.ir.dtype import DType

_MAX_SHAPE_ELEMENTS = 64  # of a weight whose values shape inference may need
_TYPES = {str(dtype): dtype for dtype in DType if dtype is not DType.INDEX}


def check_tensor_names(graph: onnx.GraphProto, names: Sequence[str], flag: str) -> None:
    known = tensor_names(graph) if names else set()
    for name in names:
        if name in known:
            continue
        outputs = listed(info.name for info in graph.output)
        hint = f"its outputs are: {outputs}; `packager inspect MODEL.onnx --tensors` lists the rest"
        if node := next((node for node in graph.node if name and node.name == name), None):
            hint = f"that is a node, which gives: {listed(node.output)}"
        elif close := difflib.get_close_matches(str(name), sorted(known)):
            hint = f"the nearest names are: {listed(close)}"
        raise PackagerError(f"{flag} names {name!r}, but the model has no such tensor\n  {hint}")
    if len(set(names)) < len(names):
        raise PackagerError(
            f"{flag} names {max(names, key=list(names).count)!r} twice\n  give it once"
        )


def tensor_names(graph: onnx.GraphProto) -> set[str]:
    made = (name for node in graph.node for name in node.output if name)
    return {*made, *(info.name for info in graph.input), *weights_of(graph)}


def inferred_types(
    model: onnx.ModelProto, bindings: Bindings | None = None
) -> dict[str, onnx.ValueInfoProto]:
    """What the file declares of the main graph's tensors, and what ONNX can infer from that.

    Our own importer cannot tell, where an operator before them is one that it refuses.
    """
    source, bindings = model.graph, bindings or Bindings()
    graph = helper.make_graph(source.node, "", fed_inputs(source), source.output)
    graph.value_info.extend(source.value_info)
    own = _dimensions((*graph.input, *graph.value_info, *graph.output))
    for info in graph.input:
        given = bindings.input_shapes.get(info.name)
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            size = given[axis] if isinstance(given, Sequence) and axis < len(given) else None
            size = bindings.dim.get(dim.dim_param, size)
            if is_size(size) and size < 2**63 and not dim.HasField("dim_value"):
                dim.dim_value = size
    for tensor in source.initializer:  # the large ones only by their types, to spare a copy
        info = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        if math.prod(tensor.dims) <= _MAX_SHAPE_ELEMENTS and not tensor.external_data:
            graph.initializer.append(tensor)
            graph.value_info.append(info)
        else:
            graph.input.append(info)
    outline = helper.make_model(graph, opset_imports=model.opset_import, functions=model.functions)
    # If this fails, what is declared still holds, and the user is asked for the rest.
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        graph = onnx.shape_inference.infer_shapes(outline).graph
    types = {info.name: info for info in (*graph.value_info, *graph.output, *graph.input)}
    for info in types.values():
        for dim in info.type.tensor_type.shape.dim:
            if dim.dim_param and dim.dim_param not in own:  # a name that the inference made up
                dim.ClearField("dim_param")
    return types


def make_inputs(graph: onnx.GraphProto, infos: Mapping[str, onnx.ValueInfoProto]) -> None:
    """Put these first among the inputs, in place of what gave them."""
    taken = tensor_names(graph)
    for node in graph.node:  # which may have other outputs that are still needed
        for slot, name in enumerate(node.output):
            while name in infos and node.output[slot] in taken:
                node.output[slot] += "'"
    for field in (graph.initializer, graph.value_info):
        for position in reversed(range(len(field))):
            if field[position].name in infos:
                del field[position]
    _set_inputs(graph, [*infos.values(), *(i for i in graph.input if i.name not in infos)])


def cut_at_inputs(model: onnx.ModelProto, bindings: Bindings) -> Bindings:
    """Make the model take `input_names`, then those of its own inputs that it still needs.

    Returns the bindings less what is only for the inputs that are gone.
    """
    graph, known = model.graph, tensor_names(model.graph)
    wanted = [_name_and_type(text, known) for text in bindings.input_names]
    check_tensor_names(graph, [name for name, _ in wanted], "--input-names")
    types, own = inferred_types(model, bindings), [info.name for info in graph.input]
    dimensions = _dimensions(graph.input)
    make_inputs(graph, {n: _declaration(n, t, types.get(n), bindings) for n, t in wanted})
    body = graph_body(graph, bindings.output_names)
    read = {*body.outputs, *(name for node in body.nodes for name in node.reads)}
    for name, _ in wanted:
        if name not in read and name not in own:
            raise PackagerError(
                f"--input-names names {name!r}, which the outputs do not need\n  leave it out"
            )
    gone = set(own) - read - {name for name, _ in wanted}
    _set_inputs(graph, [info for info in graph.input if info.name not in gone])
    unused = set(dimensions) - set(_dimensions(graph.input))
    return replace(
        bindings,
        input_shapes={n: shape for n, shape in bindings.input_shapes.items() if n not in gone},
        dim={n: size for n, size in bindings.dim.items() if n not in unused},
        const={n: value for n, value in bindings.const.items() if n not in gone},
    )


def _dimensions(infos: Iterable[onnx.ValueInfoProto]) -> list[str]:
    return dimension_names(list(map(declared_shape, infos)))


def _set_inputs(graph: onnx.GraphProto, infos: Sequence[onnx.ValueInfoProto]) -> None:
    copies = list(map(copy.deepcopy, infos))
    del graph.input[:]
    graph.input.extend(copies)


def _name_and_type(text: str, known: Collection[str]) -> tuple[str, DType | None]:
    name, _, suffix = str(text).rpartition(":")
    return (name, _TYPES[suffix]) if text not in known and suffix in _TYPES else (text, None)


def _declaration(
    name: str, dtype: DType | None, found: onnx.ValueInfoProto | None, bindings: Bindings
) -> onnx.ValueInfoProto:
    element = dtype.value if dtype else found.type.tensor_type.elem_type if found else 0
    if not element:
        example = shlex.quote(f"{name}:float32")
        raise PackagerError(
            f"the model does not say what type of tensor {name!r} is\n"
            f"  give it, as in --input-names {escape(example)}"
        )
    info = helper.make_tensor_value_info(name, element, None)
    # A declared shape may be stale, so a given one need not fit it.
    is_given = name in bindings.input_shapes or "" in bindings.input_shapes
    if found and not is_given and declared_shape(found) is not None:
        info.type.tensor_type.shape.CopyFrom(found.type.tensor_type.shape)
    return info
