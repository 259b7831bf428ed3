"""What several passes ask of a graph or a node."""

from __future__ import annotations

from packager.ir.graph import Graph, Node, Value
from packager.topi.operators.padding import pad_margins
from packager.topi.operators.softmax import softmax_axes
from packager.topi.registry import Kind, Trait, has_trait, kind_of, may_fail


class Uses:
    """The producer and the readers of each value of a graph."""

    def __init__(self, graph: Graph) -> None:
        self.producers, self.readers = graph.producers(), graph.consumers()
        self.outputs = set(graph.outputs.values())

    def only_reader(self, value: Value) -> Node | None:
        """The one node that needs the value. None if the model's caller does too."""
        readers = self.readers[value]
        return readers[0] if len(readers) == 1 and value not in self.outputs else None


def is_variable(node: Node) -> bool:
    """Whether its results can differ between runs even if its inputs are constants."""
    return node.is_ranged or (not node.body and has_trait(node, Trait.PLANNED))


def variables_of(graph: Graph) -> set[Value]:
    """The model's inputs, and all that depends on them or on their sizes."""
    variables = set(graph.inputs)
    for node in graph.nodes:
        if not variables.isdisjoint(node.operands) or is_variable(node):
            variables.update(node.outputs)
    return variables


def permutation(transpose: Node) -> tuple[int, ...]:
    return tuple(transpose.attrs.get("perm") or reversed(range(len(transpose.output.shape))))


def margins_of(pad: Node) -> list[tuple[int, int]]:
    return pad_margins(len(pad.output.shape), pad.attrs["pads"], pad.attrs.get("axes"))


def ignores_axes(node: Node) -> bool:
    """Whether it commutes with a Transpose of its operands."""
    is_unary = kind_of(node) is Kind.ELEMENTWISE and len(node.operands) == 1
    return is_unary or has_trait(node, Trait.BROADCASTS)


def checks_data(node: Node) -> bool:
    """Whether it can fail a run, for an index or a divisor that the run gives it."""
    indices = (v for v in node.operands[1:] if v.data is None and not v.dtype.is_float)
    return may_fail(node) and any(indices)


def is_row_softmax(node: Node) -> bool:
    if node.op != "Softmax":
        return False
    rank = len(node.output.shape)
    return softmax_axes(rank, node.attrs["opset"], node.attrs.get("axis")) == [rank - 1]
