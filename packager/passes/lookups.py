"""Keeps a quantised embedding table as codes, of which a run dequantises only what it gathers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from packager.ir.graph import WIDEN, Graph, Node, Value, fused
from packager.passes.queries import variables_of

_ON_THE_WAY = ("Cast", WIDEN, "Identity", "Reshape")


def with_private_tables(graph: Graph) -> tuple[Graph, set[Node]]:
    """Each lookup gets nodes of its own that dequantise its table. Those must not be folded."""
    nodes, private = [], set()
    for node, table in _with_tables(graph):
        nodes += [*table, node]
        private.update(table)
    return graph.rewritten(nodes) if private else graph, private


def fuse_lookups(graph: Graph) -> Graph:
    pairs = _with_tables(graph)
    return graph.rewritten(
        fused([*table, *node.members]) if table else node for node, table in pairs
    )


def _with_tables(graph: Graph) -> Iterator[tuple[Node, list[Node]]]:
    """Each node, changed to read copies of the nodes that give its tables, and those copies."""
    variables = variables_of(graph)
    producers = {member.output: member for node in graph.nodes for member in node.members}
    for node in graph.nodes:
        gathers = (m.operands for m in node.members if m.op == "Gather" and not node.anchor)
        read = (x for x, at in gathers if at in variables or at not in node.operands)
        tables = dict.fromkeys(x for x in read if x in node.operands and x not in variables)
        steps = dict.fromkeys(step for x in tables for step in _dequantization(x, producers))
        copies = {step.output: replace(step.output) for step in steps}
        yield node.substitute(copies), [step.substitute(copies) for step in steps]


def _dequantization(value: Value, producers: dict[Value, Node]) -> list[Node]:
    """The nodes that lead to it from codes of a byte or less, if there are such."""
    steps: list[Node] = []
    while (node := producers.get(value)) and node.op in (*_ON_THE_WAY, "DequantizeLinear"):
        steps, value = [node, *steps], node.operands[0]
        if node.op == "DequantizeLinear":
            return steps if value.dtype.size == 1 else []
    return []
