"""Stores an embedding table once where a matmul has the same weights, as language models do.

The lookup then reads its rows from the matmul's packed panels.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from packager.backends import Device
from packager.ir.dtype import DType
from packager.ir.graph import Graph, Node, Value, fused
from packager.topi.cpu.panels import in_panels
from packager.topi.operators.activation_blocks import SCALED_MATMUL
from packager.topi.operators.panel_rows import PANEL_ROWS
from packager.topi.operators.weight_blocks import (
    BLOCK_MATMUL,
    SCALE_COLUMNS,
    pack_words,
    unsigned_codes,
)

_LEAST_ELEMENTS = 1 << 16  # a smaller table is not worth its strided reads
_SAMPLE = 32  # rows, which tell most tables apart


def tie_embeddings(graph: Graph, device: Device) -> Graph:
    matmuls = [node.anchor for node in graph.nodes if node.anchor and _packs_matrix(node.anchor)]

    def tied(node: Node) -> Node:
        if node.anchor or not any(member.op == "Gather" for member in node.members):
            return node
        tables = (x for x in node.operands if x.data is not None and len(x.shape) == 2)
        large = (x for x in tables if x.type.size >= _LEAST_ELEMENTS)
        readers = {x: found for x in large if (found := _reader(x, matmuls, device.panel))}
        if not readers:
            return node
        rows = {table: reader.output for table, reader in readers.items()}
        return fused([*readers.values(), *(member.substitute(rows) for member in node.members)])

    return graph.rewritten(map(tied, graph.nodes))


def _packs_matrix(node: Node) -> bool:
    """In panels that hold nothing else, and one element or word of a column for each step."""
    if node.op in ("MatMul", "Gemm"):
        a, b = node.operands[:2]
        return a.dtype is DType.FLOAT32 and b.data is not None and len(b.shape) == 2
    return node.op in (BLOCK_MATMUL, SCALED_MATMUL)


def _reader(table: Value, matmuls: Sequence[Node], panel: int) -> Node | None:
    """A node that gives the table from a constant that one of the matmuls has too."""
    for matmul in matmuls:
        for packed, attrs in _twins(table, matmul, panel):
            attrs |= {"shape": table.shape, "to": table.dtype.value}
            stored, rows = Value.constant(table.name, packed), Value(table.name, table.type)
            return Node(PANEL_ROWS, table.name, (stored,), (rows,), attrs)
    return None


def _twins(
    table: Value, matmul: Node, panel: int
) -> Iterator[tuple[np.ndarray, dict[str, object]]]:
    rows, weights = table.data, matmul.operands[1].data
    assert rows is not None and weights is not None
    by_column = weights if matmul.attrs.get("transb") else weights.T
    if len(by_column) != len(rows):
        return
    if _same(rows, by_column):
        yield in_panels(by_column, panel)[..., 0], {}
    if matmul.op not in (BLOCK_MATMUL, SCALED_MATMUL):
        return
    scales = matmul.operands[2 if matmul.op == BLOCK_MATMUL else 3].data
    if _same(in_panels(rows, SCALE_COLUMNS)[..., 0], scales):
        yield np.asarray(scales), {}
    bits, size = matmul.attrs["bits"], matmul.operands[0].dtype.size
    if not table.dtype.is_integer or table.dtype.bits != bits:
        return
    if _same(pack_words(unsigned_codes(rows.T), bits, size, DType.of(weights)), weights):
        yield in_panels(by_column, panel)[..., 0], {"bits": bits, "size": size}


def _same(a: np.ndarray, b: np.ndarray | None) -> bool:
    """To the bit."""
    if b is None or (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    a, b = (each.view(f"u{each.itemsize}") for each in (a, b))
    return np.array_equal(a[:_SAMPLE], b[:_SAMPLE]) and np.array_equal(a, b)
