"""Graphs, subgraphs and functions as one thing: the nodes that the outputs need, in order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

import onnx

from packager.errors import PackagerError
from packager.ir.limits import SUBGRAPHS

Weight: TypeAlias = onnx.TensorProto | onnx.SparseTensorProto


@dataclass(frozen=True, eq=False)
class BodyNode:
    proto: onnx.NodeProto
    subgraphs: Mapping[str, Body]  # by attribute

    @cached_property
    def name(self) -> str:
        return self.proto.name or next(filter(None, self.proto.output), self.proto.op_type)

    @cached_property
    def reads(self) -> list[str]:
        captured = (name for body in self.subgraphs.values() for name in body.captured)
        return [*filter(None, self.proto.input), *captured]

    def __str__(self) -> str:
        return f"{self.proto.op_type} node {self.name!r}"


@dataclass(frozen=True, eq=False)
class Body:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]  # empty for one that nobody asked for
    weights: Mapping[str, Weight]
    nodes: tuple[BodyNode, ...]
    captured: tuple[str, ...]  # the names that it reads and does not define
    declared: tuple[onnx.ValueInfoProto, ...] = ()  # a graph's own outputs


def malformed(fault: str) -> PackagerError:
    return PackagerError(f"the model is malformed: {fault}\n  export it again")


def weights_of(graph: onnx.GraphProto) -> dict[str, Weight]:
    dense: dict[str, Weight] = {tensor.name: tensor for tensor in graph.initializer}
    return dense | {sparse.values.name: sparse for sparse in graph.sparse_initializer}


def graph_body(graph: onnx.GraphProto, outputs: Sequence[str] = (), depth: int = 0) -> Body:
    """`outputs` take the place of the graph's own, if any are given."""
    SUBGRAPHS.check(depth, "the model has a subgraph {} deep")
    inputs = [info.name for info in graph.input]
    outputs = outputs or [info.name for info in graph.output]
    if not all(outputs):
        raise malformed("an output has no name")
    body = _body(inputs, outputs, weights_of(graph), graph.node, depth)
    return replace(body, declared=tuple(graph.output))


def function_body(function: onnx.FunctionProto, wanted: Sequence[str]) -> Body:
    """Only the outputs for which the caller has a name in `wanted` are computed."""
    outputs = [name and own for name, own in zip(wanted, function.output, strict=False)]
    return _body(function.input, outputs, {}, function.node, 0)


def _body(
    inputs: Sequence[str],
    outputs: Sequence[str],
    weights: Mapping[str, Weight],
    nodes: Iterable[onnx.NodeProto],
    depth: int,
) -> Body:
    if len(set(inputs)) < len(inputs):
        raise malformed(f"two inputs are named {Counter(inputs).most_common(1)[0][0]!r}")
    given = {*inputs, *weights}
    body_nodes = [
        BodyNode(
            node,
            {a.name: graph_body(a.g, (), depth + 1) for a in node.attribute if a.HasField("g")},
        )
        for node in nodes
    ]
    producers: dict[str, BodyNode] = {}
    for node in body_nodes:
        for name in filter(None, node.proto.output):
            if name in producers or name in given:
                raise malformed(f"{node} gives {name!r}, which exists already")
            producers[name] = node
    needed = set(
        _topological_order((producers[name] for name in outputs if name in producers), producers)
    )
    # Starting from each node in turn keeps the file's order wherever that is a valid one.
    ordered = _topological_order((node for node in body_nodes if node in needed), producers)
    read = dict.fromkeys([*(name for node in ordered for name in node.reads), *outputs])
    captured = (name for name in read if name and name not in given and name not in producers)
    return Body(tuple(inputs), tuple(outputs), weights, tuple(ordered), tuple(captured))


def _topological_order(
    roots: Iterable[BodyNode], producers: Mapping[str, BodyNode]
) -> list[BodyNode]:
    """`roots` and the nodes that they depend on, each after those that it reads from."""
    done: dict[BodyNode, None] = {}
    path: set[BodyNode] = set()
    stack = [(node, False) for node in reversed(list(roots))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            path.remove(node)
            done[node] = None
        elif node in path:
            raise malformed(f"its graph has a cycle through {node}")
        elif node not in done:
            path.add(node)
            stack.append((node, True))
            stack += [
                (producers[name], False) for name in reversed(node.reads) if name in producers
            ]
    return list(done)
