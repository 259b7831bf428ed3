"""Checks that a graph is well formed, and that a pass left the model's interface alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator, MutableSet, Sequence
from typing import TypeAlias

from packager.errors import PackagerError
from packager.ir import sizes
from packager.ir.graph import MEASURE, Graph, Node, TensorType, Value

Infer: TypeAlias = Callable[[Node], Sequence[TensorType]]
Interface: TypeAlias = tuple[list[tuple[str, TensorType]], list[tuple[str, TensorType]]]


def interface(graph: Graph) -> Interface:
    return (
        [(value.name, value.type) for value in graph.inputs],
        [(name, value.type) for name, value in graph.outputs.items()],
    )


def faults(
    graph: Graph, expected: Interface, infer: Infer, typed: MutableSet[Node]
) -> Iterator[str]:
    """Describe whatever is wrong. `infer` works out a node's output types afresh.

    `typed` collects the nodes whose types were checked, since a pass leaves most as they are.
    """
    if interface(graph) != expected:
        yield "the model's inputs or outputs changed"
    defined = set(graph.inputs)
    yield from _node_faults(graph.nodes, defined, infer, typed, is_narrowed=not graph.has_control)
    yield from _order_faults(graph)
    for name, value in graph.outputs.items():
        if value.data is None and value not in defined:
            yield f"nothing computes the output {name!r}"
    for value in graph.values():
        if sorted(value.layout) != list(range(len(value.shape))):
            yield f"{value.name!r} is {value.type} but has the layout {value.layout}"
        if value.data is not None and Value.constant("", value.data).type != value.type:
            yield f"the constant {value.name!r} does not hold {value.type}"


def _order_faults(graph: Graph) -> Iterator[str]:
    pending = set(graph.measured)
    for node in graph.nodes if pending else ():
        shapes = [value.shape for member in node.members for value in member.outputs]
        if not pending.isdisjoint(sizes.measured_in(shapes)):
            yield f"{node.op} node {node.name!r} has a size that is not measured yet"
        if node.op == MEASURE:
            pending.remove(node.attrs["dimension"])


def _node_faults(
    nodes: Sequence[Node],
    defined: set[Value],
    infer: Infer,
    typed: MutableSet[Node],
    *,
    is_narrowed: bool,
) -> Iterator[str]:
    for node in nodes:
        label = f"{node.op} node {node.name!r}"
        for value in node.operands:
            if value.data is None and value not in defined:
                yield f"{label} reads {value.name!r} before anything computes it"
        if node.body:
            inner = set(node.operands)
            yield from _node_faults(node.body, inner, infer, typed, is_narrowed=is_narrowed)
            if not inner.issuperset(node.outputs):
                yield f"{label} does not compute its outputs"
        elif node not in typed:
            typed.add(node)
            yield from _type_faults(node, label, infer, is_narrowed=is_narrowed)
        if not defined.isdisjoint(node.outputs):
            yield f"{label} computes a value that exists already"
        defined.update(node.outputs)


def _type_faults(node: Node, label: str, infer: Infer, *, is_narrowed: bool) -> Iterator[str]:
    """`is_narrowed`: the importer has narrowed the ranges by all that any node needs of one."""
    try:
        with sizes.collect_requirements() as found:
            inferred = infer(node)
    except PackagerError as error:
        yield f"{label} is not valid: {error}"
        return
    for each in found if is_narrowed else ():
        dimension, *others = sizes.dimensions_in(each.condition.gap)
        if not others and dimension.allowed is not None:
            yield f"{label} is not valid at every size: {each.reason}"
    for value, actual in zip(node.outputs, inferred, strict=False):
        if value.type != actual:
            yield f"{label} gives {actual}, where the graph has {value.type}"
