"""Marks the kernels that a GPU's reduction template computes, whatever was fused into them."""

from __future__ import annotations

from dataclasses import replace

from packager.ir.graph import Graph, Node
from packager.topi.cuda.reduction import Reduction, has_rows


def select_reductions(graph: Graph) -> Graph:
    return graph.rewritten(map(_marked, graph.nodes))


def _marked(node: Node) -> Node:
    reduction = next(filter(Reduction.needs, node.members), None)
    if reduction is None or node.anchor or not has_rows(node):
        return node
    marked = replace(reduction, algorithms=(Reduction.algorithm,))
    if not node.body:
        return marked
    return replace(node, body=tuple(marked if each is reduction else each for each in node.body))
