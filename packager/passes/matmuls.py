"""Exposes the matmuls inside Einsum, ConvTranspose, DeformConv, LSTM, GRU and RNN.

As MatMul nodes they get a template, which the operators' own definitions do not.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from string import ascii_letters
from typing import Any

from packager.ir.graph import Graph, Node, Value
from packager.ir.sizes import typical
from packager.topi.operators.convolution import OVERLAP_ADD, transposed_window
from packager.topi.operators.deformed import DEFORMED_PATCHES
from packager.topi.operators.einsum import Labels, parse_equation
from packager.topi.registry import infer

_MAX_FACTORS = 64  # of an Einsum whose order is searched for


@dataclass
class _Replacement:
    """The nodes that replace one. They all keep its name."""

    original: Node
    nodes: list[Node] = field(default_factory=list)

    def add(self, op: str, *inputs: Value | None, **attrs: Any) -> Value:
        node = Node(op, self.original.name, inputs, (), attrs)
        output = Value(self.original.output.name, infer(node)[0])
        self.nodes.append(replace(node, outputs=(output,)))
        return output

    def reshape(self, value: Value, *shape: int) -> Value:
        return value if value.shape == shape else self.add("Reshape", value, shape=shape)

    def finish(self, result: Value) -> list[Node]:
        node = self.original
        attrs = {"shape": node.output.shape}
        return [*self.nodes, Node("Reshape", node.name, (result,), node.outputs, attrs)]


@dataclass(frozen=True, eq=False)
class _Factor:
    value: Value
    labels: Labels


def _summed(new: _Replacement, factors: Sequence[_Factor], labels: Labels) -> _Factor:
    """The product of `factors`, summed over all axes but `labels`."""
    first = factors[0]
    if len(factors) == 1 and first.labels == labels:
        return first
    if len(factors) == 1 and sorted(first.labels) == sorted(labels):
        order = tuple(map(first.labels.index, labels))
        return _Factor(new.add("Transpose", first.value, perm=order), labels)
    used = dict.fromkeys(label for factor in factors for label in factor.labels)
    letters = dict(zip(used, ascii_letters, strict=False))
    *left, right = ("".join(letters[n] for n in t) for t in (*(f.labels for f in factors), labels))
    values = [factor.value for factor in factors]
    return _Factor(new.add("Einsum", *values, equation=f"{','.join(left)}->{right}"), labels)


def _contracted(
    new: _Replacement, a: _Factor, b: _Factor, kept: Labels, extents: Mapping[str, int]
) -> _Factor:
    if a.value.data is not None and b.value.data is None:
        a, b = b, a  # a constant is packed only on the right
    both = [label for label in dict.fromkeys(a.labels) if label in b.labels]
    batch, depth = ([n for n in both if (n in kept) == stays] for stays in (True, False))
    rows, columns = (
        [n for n in dict.fromkeys(factor.labels) if n in kept and n not in both]
        for factor in (a, b)
    )
    if not depth or not (rows or columns):
        return _summed(new, [a, b], kept)

    def matrices(factor: _Factor, down: Sequence[str], across: Sequence[str]) -> Value:
        ordered = _summed(new, [factor], (*batch, *down, *across)).value
        sizes = (math.prod(extents[label] for label in group) for group in (down, across))
        return new.reshape(ordered, *(extents[label] for label in batch), *sizes)

    product = new.add("MatMul", matrices(a, rows, depth), matrices(b, depth, columns))
    labels = (*batch, *rows, *columns)
    return _Factor(new.reshape(product, *(extents[label] for label in labels)), labels)


def _decompose_einsum(node: Node) -> list[Node]:
    """Two factors at a time, always those with the smallest product."""
    if len(node.operands) > _MAX_FACTORS:
        return [node]
    new = _Replacement(node)
    equation = parse_equation(node.attrs["equation"], [value.shape for value in node.operands])
    extents = equation.extents
    output = tuple(label for label in equation.output if extents[label] != 1)
    factors = []
    for value, labels in zip(node.operands, equation.inputs, strict=True):
        # Without the axes of one element, nothing broadcasts any more.
        long = tuple(label for label, n in zip(labels, value.shape, strict=True) if n != 1)
        factors.append(_Factor(new.reshape(value, *(extents[label] for label in long)), long))

    def kept(pair: Sequence[_Factor]) -> Labels:
        later = [label for factor in factors if factor not in pair for label in factor.labels]
        own = {label for factor in pair for label in factor.labels}
        return tuple(label for label in dict.fromkeys((*output, *later)) if label in own)

    while len(factors) > 1:
        pairs = itertools.combinations(factors, 2)
        pair = min(
            pairs, key=lambda pair: typical(math.prod(extents[label] for label in kept(pair)))
        )
        product = _contracted(new, *pair, kept(pair), extents)
        factors = [product, *(factor for factor in factors if factor not in pair)]
    return new.finish(_summed(new, factors, output).value)


def _decompose_conv_transpose(node: Node) -> list[Node]:
    new, attrs = _Replacement(node), dict(node.attrs)
    x, w, *bias = node.operands
    if attrs.pop("group", 1) > 1:
        return [node]
    attrs.pop("kernel_shape", None)
    (channels, _, *taps), spatial = w.shape, range(2, len(w.shape))
    window = tuple(transposed_window(x.shape[2:], taps, **attrs))
    pixels, weights = (new.add("Transpose", v, perm=(0, *spatial, 1)) for v in (x, w))
    product = new.add("MatMul", pixels, new.reshape(weights, channels, -1))
    patches = new.add("Transpose", product, perm=(0, spatial[-1], *(d - 1 for d in spatial)))
    last = replace(node, op=OVERLAP_ADD, inputs=(patches, *bias), attrs={"window": window})
    return [*new.nodes, last]


def _decompose_deform_conv(node: Node) -> list[Node]:
    new, attrs = _Replacement(node), dict(node.attrs)
    x, w, offset, bias, mask = (*node.inputs, None, None)[:5]
    assert x and w
    (batch, filters), groups = node.output.shape[:2], attrs.pop("group", 1)
    attrs["kernel_shape"], depth = w.shape[2:], math.prod(w.shape[1:])
    patches = new.add(DEFORMED_PATCHES, x, offset, mask, **attrs)
    weights = new.reshape(w, groups, filters // groups, depth)
    result = new.add("MatMul", weights, new.reshape(patches, batch, groups, depth, -1))
    if bias is not None:
        result = new.add("Add", result, new.reshape(bias, groups, filters // groups, 1))
    return new.finish(result)


def _project_input(node: Node) -> list[Node]:
    """The input's share of the gates does not depend on the previous time step."""
    new = _Replacement(node)
    x, w, *others = node.inputs
    if w is None:
        return [node]
    weights = new.add("Transpose", new.reshape(w, -1, w.shape[-1]))
    projected = new.add("MatMul", x, weights)
    return [*new.nodes, replace(node, inputs=(projected, None, *others))]


_DECOMPOSITIONS: Mapping[str, Callable[[Node], list[Node]]] = {
    "Einsum": _decompose_einsum,
    "ConvTranspose": _decompose_conv_transpose,
    "DeformConv": _decompose_deform_conv,
    **dict.fromkeys(("LSTM", "GRU", "RNN"), _project_input),
}


def _decompose(node: Node) -> list[Node]:
    if node.op not in _DECOMPOSITIONS or not all(
        v.type.size for v in (*node.operands, *node.outputs)
    ):
        return [node]
    return _DECOMPOSITIONS[node.op](node)


def expose_products(graph: Graph) -> Graph:
    return graph.rewritten(part for node in graph.nodes for part in _decompose(node))
