"""Tells the user which large matmuls and convolutions got no template, and why."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from packager.errors import quote
from packager.ir import sizes
from packager.ir.graph import Node
from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.topi import cpu, cuda
from packager.topi.common.convolution import CHANNELS
from packager.topi.common.dense import is_matmul
from packager.topi.nest import nests_of
from packager.topi.registry import Kind, Trait, has_trait, kind_of
from packager.topi.tensor import Routine
from packager.topi.workload import Workload

# The generic tier is some ten times slower, so this share of the arithmetic is a third of the time.
_LARGE_SHARE = 0.05
_MIN_MULTIPLY_ADDS = 1 << 20  # fewer take well under a millisecond anyhow
_MOST_REASONS = 3


@dataclass(frozen=True)
class _SlowNode:
    node: Node
    share: float  # of the model's multiply-adds


def slow_nodes_message(
    shapes: Iterable[Iterable[Node]], is_gpu: bool, disabled: Sequence[str]
) -> str | None:
    """`shapes` has the kernels for each set of shapes, and `disabled` the passes left out."""
    slow = max(map(_slow_nodes, shapes), key=_share)
    if not slow:
        return None
    alike: dict[str, list[Node]] = {}
    for each in slow:
        alike.setdefault(_reason(each.node, is_gpu), []).append(each.node)
    lines = [f"{_share(slow):.0%} of the model's multiply-adds run on slow generic kernels"]
    for reason, (first, *others) in list(alike.items())[:_MOST_REASONS]:
        more = f" and {len(others)} more" if others else ""
        lines.append(f"{first.op} node {quote(first.name)}{more}: {reason}")
    if disabled:
        lines.append(f"--disable-pass {','.join(disabled)} may be the cause")
    return "\n  ".join(lines)


def _share(slow: Iterable[_SlowNode]) -> float:
    return sum(each.share for each in slow)


def _slow_nodes(kernels: Iterable[Node]) -> list[_SlowNode]:
    """The largest first, or none if they matter neither at the typical nor at the top sizes."""
    nodes = [
        node
        for kernel in kernels
        for node in kernel.members
        if kind_of(node) is Kind.STENCIL and len(node.operands) > 1
    ]
    if all(node.algorithms for node in nodes):
        return []
    count, workloads = functools.cache(_multiply_adds), list(map(Workload.of, nodes))
    top = {each.index: each.high for workload in workloads for each in workload.dimensions}
    for given in (None, top):
        work = {node: count(each.at(given)) for node, each in zip(nodes, workloads, strict=True)}
        slow, total = {n: w for n, w in work.items() if w and not n.algorithms}, sum(work.values())
        if sum(slow.values()) >= max(_MIN_MULTIPLY_ADDS, _LARGE_SHARE * total):
            return [_SlowNode(n, slow[n] / total) for n in sorted(slow, key=lambda n: -slow[n])]
    return []


def _multiply_adds(workload: Workload) -> int:
    """By the operator's definition, so that whatever sums products counts."""

    def sums_products(term: Expr) -> bool:
        if term.op != "reduce":
            return False
        inside = e.walk(term.args[0], lambda x: () if x.op in ("load", "reduce") else x.args)
        return any(x.op in ("mul", "fma") for x in inside)

    result = workload.define()
    if isinstance(result, Routine):
        return 0
    return sum(nest.work(sums_products) for nest in nests_of(result, workload.output_views))


def _reason(node: Node, is_gpu: bool) -> str:
    x, w = node.operands[:2]
    device = "a GPU" if is_gpu else "a CPU"
    is_image = has_trait(node, Trait.IMAGE)
    if has_trait(node, Trait.QUANTIZED):
        if len(w.shape) > 5 and not is_gpu:
            return f"it is {len(w.shape) - 2}-D, and the templates are for up to 3-D"
        if any(value.data is None for value in node.operands[1:]):
            return "its weights, scales or zero points are not all constant"
        return "the integer templates do not take this form of quantisation"
    if not has_trait(node, Trait.GEMM):
        if is_image and node.attrs.get("group", 1) > 1:
            if is_gpu:
                return "it has groups, which a GPU's templates do not take for this operator"
            return "its groups are too narrow for the templates"
        return f"{device} has no template for it in this form"
    if (x.dtype.size > 4 and x.dtype.is_float) or not (x.dtype.is_float or "to" in node.attrs):
        return f"it computes in {x.dtype}; convert the model to float32"
    if any(each.needs(node) for each in (cuda if is_gpu else cpu).PLAIN_TEMPLATES):
        return "a template fits, but was not selected, as when packing would bloat its weights"
    if not (is_image or is_matmul(node)):
        return "an operand is a vector; reshape it to a matrix"
    if is_gpu and is_image and sizes.is_ranged(w.shape):
        return f"its filters are ranged; {_listing(w.shape)}"
    return _convolution_reason(node) if is_image and not is_gpu else f"it computes in {x.dtype}"


def _convolution_reason(conv: Node) -> str:
    """Why `packager.topi.cpu.image` refuses it."""
    x, w = conv.operands[:2]
    if len(x.shape) > 5:
        return f"it is {len(x.shape) - 2}-D, and the templates are for up to 3-D"
    if w.data is None:
        return "its weights are not constant; store them in the model, or fix them with --const"
    if sizes.is_ranged(x.shape[CHANNELS]):
        return f"its channels are ranged; {_listing(x.shape[CHANNELS])}"
    if any(sizes.lower(extent) < 1 for extent in (*x.shape[2:], *conv.output.shape[2:])):
        return "its image may be empty; raise the bottom of the range"
    return f"its window of {w.shape[-1]} taps is too long to unroll"


def _listing(shape: object) -> str:
    names = " and ".join(quote(each.name) for each in sizes.dimensions_in(shape))
    return f"give {names} a list of sizes"
