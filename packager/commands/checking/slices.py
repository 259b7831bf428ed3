"""What depends on what in an ONNX model, and the part of it that a bundle was built from."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from packager.import_.cuts import inferred_types, make_inputs
from packager.import_.survey import nested_nodes


def start_at(
    model: onnx.ModelProto, inputs: Mapping[str, np.ndarray], constants: Mapping[str, Any]
) -> None:
    """For a bundle that `--input-names` began inside the model."""
    declared = {value.name for value in model.graph.input}
    infos = {
        name: onnx.helper.make_tensor_value_info(
            name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
        )
        for name, array in inputs.items()
        if name not in declared
    }
    if fixed := constants.keys() - declared:
        infos |= {name: info for name, info in inferred_types(model).items() if name in fixed}
    make_inputs(model.graph, infos)


def cut(graph: onnx.GraphProto, output_names: Sequence[str]) -> None:
    """Keep only what these tensors depend on: the bundle may lack the rest's inputs."""
    producers = {name: i for i, node in enumerate(graph.node) for name in node.output if name}
    needed, pending, kept = set(output_names), list(output_names), set()
    while pending:
        position = producers.get(pending.pop())
        if position is not None and position not in kept:
            kept.add(position)
            reads = list(names_read(graph.node[position]))
            needed.update(reads)
            pending += reads
    for position in reversed(range(len(graph.node))):
        if position not in kept:
            del graph.node[position]
    for position in reversed(range(len(graph.input))):
        if graph.input[position].name not in needed:
            del graph.input[position]
    for position in reversed(range(len(graph.initializer))):
        if graph.initializer[position].name not in needed:
            del graph.initializer[position]
    # Declared shapes may be stale, or replaced by --input-shapes. onnxruntime infers its own.
    del graph.value_info[:]
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in output_names)


def drop_unused_functions(model: onnx.ModelProto) -> None:
    """They may hold operators that onnxruntime lacks."""
    unused = {(f.domain, f.name, f.overload): n for n, f in enumerate(model.functions)}
    pending = [model.graph.node]
    while pending:
        for node in nested_nodes(pending.pop()):
            if (number := unused.pop((node.domain, node.op_type, node.overload), None)) is not None:
                pending.append(model.functions[number].node)
    for number in sorted(unused.values(), reverse=True):
        del model.functions[number]


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the node's inputs, and the names that its subgraphs may take from outside."""
    yield from node.input
    for attribute in node.attribute:
        for subgraph in (attribute.g, *attribute.graphs):
            yield from (value.name for value in subgraph.output)
            for inner in subgraph.node:
                yield from names_read(inner)


def varying_tensors(graph: onnx.GraphProto, inputs: Collection[str]) -> set[str]:
    """Those that depend on the inputs' values. The others are weights and shapes."""
    varying = set(inputs)
    for node in graph.node:
        if node.op_type not in ("Shape", "Size") and not varying.isdisjoint(names_read(node)):
            varying.update(name for name in node.output if name)
    return varying
