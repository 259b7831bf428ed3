"""Computes at build time whatever depends on constants alone."""

from __future__ import annotations

from packager.ir.graph import WIDEN, Graph, Node, Value
from packager.passes.lookups import with_private_tables
from packager.passes.queries import is_variable, variables_of
from packager.topi.folding import FoldingBudget, fold
from packager.topi.registry import Trait, has_trait

# Limits, in elements, on a constant that is larger than what it was folded from.
_MAX_ELEMENTS = 1 << 28
_MAX_REPEATED = 1 << 16  # beyond this, reading the small original beats storing the copies


def fold_constants(graph: Graph) -> Graph:
    return fold_all_but(graph)


def fold_all_but(graph: Graph, *ops: str) -> Graph:
    graph, tables = with_private_tables(graph)
    weights = _weights_and_their_sources(graph)
    budget = FoldingBudget()
    budget.earn(sum(value.type.nbytes for value in graph.values() if value.data is not None))
    last_reader = {value: node for node in graph.nodes for value in node.operands}
    kept = set(graph.outputs.values())
    folded: dict[Value, Value] = {}
    nodes = []
    for original in graph.nodes:
        node = original.substitute(folded)
        if (
            node.op in ops
            or original in tables
            or not (_is_foldable(node, node.output in weights) and budget.spend(node))
        ):
            nodes.append(node)
            kept.update(original.operands)
            continue
        results = fold(node, [value and value.data for value in node.inputs])
        for value, data in zip(node.outputs, results, strict=True):
            folded[value] = Value.constant(value.name, data)
        for value in original.operands:  # or a long chain would hold every step's result
            if value in folded and value not in kept and last_reader[value] is original:
                budget.release(folded.pop(value).type.nbytes)
    return graph.rewritten(nodes, folded)


def _weights_and_their_sources(graph: Graph) -> set[Value]:
    """These are worth storing whole, since only constant weights can be packed."""
    variables = variables_of(graph)
    weights: set[Value] = set()
    for node in reversed(graph.nodes):
        if not weights.isdisjoint(node.outputs):
            weights.update(node.operands)
        elif has_trait(node, Trait.WEIGHTS):
            weights.update(set(node.operands[1:]) - variables)
    return weights


def _is_foldable(node: Node, is_weight: bool) -> bool:
    if node.op == WIDEN or is_variable(node):
        return False
    most = _MAX_REPEATED if has_trait(node, Trait.REPEATS) and not is_weight else _MAX_ELEMENTS
    limit = max([most, *(value.type.size for value in node.operands)])
    return all(value.data is not None for value in node.operands) and all(
        value.type.size <= limit for value in node.outputs
    )
