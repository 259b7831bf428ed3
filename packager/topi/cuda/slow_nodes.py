"""Tells the user which operators lost their templates to a range."""

from __future__ import annotations

from collections.abc import Iterable

from packager.errors import quote
from packager.ir import sizes
from packager.ir.graph import Node
from packager.topi.common.dense import is_matmul
from packager.topi.cuda.template import are_float_tensors, has_ranged_b


def slow_nodes_warning(kernels: Iterable[Node]) -> str | None:
    slow = [
        node
        for kernel in kernels
        for node in kernel.members
        if (is_matmul(node) or node.op == "Conv")
        and are_float_tensors(node.operands[0])
        and has_ranged_b(node)
    ]
    if not slow:
        return None
    first = slow[0]
    shapes = [n.operands[1].shape[0 if n.op == "Conv" else -2 :] for n in slow]
    names = dict.fromkeys(quote(each.name) for each in sizes.dimensions_in(shapes))
    return (
        "on a GPU, matmuls with a ranged K or N and convolutions with ranged filters run on slow "
        f"kernels, such as {first.op} node {quote(first.name)}\n"
        f"  for the fast ones, give {' and '.join(names)} a list of sizes"
    )
