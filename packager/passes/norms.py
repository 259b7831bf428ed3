"""Fuses a normalisation into the matmuls that read it, where those mostly have few rows.

A launch then takes longer than each block of a matmul does to normalise the row for itself.
"""

from __future__ import annotations

import math
from dataclasses import replace

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.ir.graph import Graph, Node, Value, fused
from packager.kernel import expr as e
from packager.kernel.vectorize import unguarded_reductions
from packager.passes.queries import Uses, checks_data
from packager.topi.cuda.matvec import FEW_ROWS, Matvec
from packager.topi.registry import Kind, kind_of
from packager.topi.workload import Workload


def fuse_norms(graph: Graph) -> Graph:
    uses = Uses(graph)
    joined: dict[Node, Node] = {}
    for norm in graph.nodes:
        readers = uses.readers[norm.output]
        is_wanted = norm.output not in uses.outputs and readers
        if not (is_wanted and all(_only_multiplies(each, norm.output) for each in readers)):
            continue
        # Most runs of a model with state are of one token, whatever the typical size.
        rows = (sizes.lower if graph.states else sizes.typical)(math.prod(norm.output.shape[:-1]))
        if rows <= FEW_ROWS and _normalises_rows(norm):
            joined |= {each: _with_prologue(each, norm) for each in readers}
    return graph.rewritten(joined.get(node, node) for node in graph.nodes)


def _only_multiplies(kernel: Node, a: Value) -> bool:
    matmul, reads = kernel.anchor, sum(member.inputs.count(a) for member in kernel.members)
    if matmul is None or Matvec.algorithm not in matmul.algorithms or matmul.attrs.get("transa"):
        return False
    return matmul.inputs[0] is a and reads == 1 and a.dtype is DType.FLOAT32


def _normalises_rows(kernel: Node) -> bool:
    """Whether all that it reduces is its own row, once for the whole of that."""
    kinds = set(map(kind_of, kernel.members))
    if kinds - {Kind.ELEMENTWISE} != {Kind.REDUCTION} or len(kernel.outputs) > 1:
        return False
    *_, depth = position = list(map(e.variable, kernel.output.shape))
    reductions = unguarded_reductions(Workload.of(kernel).result().stored(position))
    lengths = {math.prod(each.payload for each in total.payload[1]) for total in reductions}
    is_by_row = lengths == {depth.payload} and all(depth not in total.free for total in reductions)
    return is_by_row and not any(map(checks_data, kernel.members))


def _with_prologue(kernel: Node, norm: Node) -> Node:
    own = {member.output: replace(member.output) for member in norm.members}
    return fused([member.substitute(own) for member in (*norm.members, *kernel.members)])
