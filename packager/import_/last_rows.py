"""Keeps only the last row of the outputs that `--last-row` names."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from packager.errors import PackagerError, quote
from packager.import_.refusals import listed
from packager.ir import sizes
from packager.ir.graph import LAST_ROW, Graph, Node, TensorType, Value


def with_last_rows(graph: Graph, names: Collection[str]) -> Graph:
    """Rows are along the last axis but one, which stays with a size of 1."""
    outputs, nodes = dict(graph.outputs), list(graph.nodes)
    for name in dict.fromkeys(names):
        whole = _output_with_rows(graph, name)
        *outer, rows, columns = whole.shape
        if rows != 1:
            outputs[name] = Value(name, TensorType(whole.dtype, (*outer, 1, columns)))
            attrs = {"axis": -2, "period": rows}
            nodes.append(Node(LAST_ROW, name, (whole,), (outputs[name],), attrs))
    return replace(graph, outputs=outputs, nodes=tuple(nodes))


def _output_with_rows(graph: Graph, name: str) -> Value:
    if (value := graph.returned_outputs.get(name)) is None:
        reason = "--state carries" if name in graph.outputs else "is no output"
        raise PackagerError(
            f"--last-row names {quote(str(name))}, which {reason}\n"
            f"  the outputs are: {listed(graph.returned_outputs)}"
        )
    subject = f"--last-row names {quote(name)}, which is {value.type}"
    if len(value.shape) < 2:
        raise PackagerError(f"{subject}\n  name an output of two axes or more")
    if sizes.lower(value.shape[-2]) < 1:
        raise PackagerError(f"{subject} and may have no rows\n  start their range at 1")
    return value
