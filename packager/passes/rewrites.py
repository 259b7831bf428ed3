"""Local rewrites that leave less to compute."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from packager.ir import sizes
from packager.ir.graph import Graph, Node, Value
from packager.ir.layout import dense_strides
from packager.passes.queries import margins_of, permutation
from packager.passes.transposes import sink_transposes
from packager.topi.operators.attention import ROTATE_HALF
from packager.topi.registry import Trait, has_trait
from packager.topi.views import Reading, even_readings
from packager.topi.workload import Workload

_Producers: TypeAlias = Mapping[Value, Node]
# A rule gives a node with the same outputs, a value that the output equals, or None.
_Rule: TypeAlias = Callable[[Node, _Producers], Node | Value | None]

_SMALL_CONSTANT = 64  # elements: up to here, constants are compared by content


def _drop_copy(node: Node, _: _Producers) -> Value | None:
    """An operator that, with these shapes, changes nothing."""
    if len(node.operands) != 1 or node.operands[0].type != node.output.type:
        return None
    return node.operands[0] if has_trait(node, Trait.NO_OP_IF_SAME_TYPE) else None


def _merge_reshapes(node: Node, producers: _Producers) -> Node | None:
    source = producers.get(node.operands[0]) if has_trait(node, Trait.RESHAPE) else None
    if source is None or not has_trait(source, Trait.RESHAPE):
        return None
    attrs = {"shape": node.output.shape, "allowzero": 1}
    return replace(node, op="Reshape", inputs=source.inputs, attrs=attrs)


def _merge_transposes(node: Node, producers: _Producers) -> Node | Value | None:
    if node.op != "Transpose":
        return None
    source = producers.get(node.operands[0])
    order = permutation(node)
    if source is not None and source.op == "Transpose":
        merged = tuple(permutation(source)[axis] for axis in order)
        return replace(node, inputs=source.inputs, attrs={"perm": merged})
    return node.operands[0] if order == tuple(sorted(order)) else None


def _pad_in_conv(node: Node, producers: _Producers) -> Node | None:
    """A Conv adds a border of zeros without a copy."""
    pad = producers.get(node.operands[0]) if node.op == "Conv" and "to" not in node.attrs else None
    if pad is None or pad.op != "Pad" or not _fills_with_zeros(pad):
        return None
    if sizes.is_ranged(margins_of(pad)):
        return None
    margins = np.array(margins_of(pad))
    auto_pad = node.attrs.get("auto_pad", "NOTSET")
    if margins[:2].any() or margins.min() < 0 or auto_pad not in ("NOTSET", "VALID"):
        return None
    own = node.attrs.get("pads") if auto_pad == "NOTSET" else None
    pads = tuple(np.add(margins[2:].T.ravel(), own or 0).tolist())
    attrs = {**node.attrs, "pads": pads, "auto_pad": "NOTSET"}
    return replace(node, inputs=(pad.inputs[0], *node.inputs[1:]), attrs=attrs)


def _fills_with_zeros(pad: Node) -> bool:
    source, *fill = pad.operands
    return (
        pad.attrs.get("mode", "constant") == "constant"
        and not pad.attrs.get("value")
        and all(value.data is not None and not value.data.any() for value in fill)
        and sizes.lower(source.type.size) > 0
    )


def _broadcast_scatter_indices(node: Node, producers: _Producers) -> Node | None:
    """PyTorch scatters whole rows by expanding their indices. Without that, rows are vectors."""
    source = producers.get(node.operands[1]) if node.op == "ScatterElements" else None
    if source is None or source.op != "Expand":
        return None
    inputs = (node.inputs[0], source.inputs[0], node.inputs[2])
    return replace(node, inputs=inputs, attrs={**node.attrs, "broadcasts": 1})


def _rotate_half(node: Node, producers: _Producers) -> Node | None:
    """Rotary embeddings have Concat(-x[..., half:], x[..., :half]), which would not fuse."""
    shape = node.output.shape
    if (
        node.op != "Concat"
        or len(node.inputs) != 2
        or node.attrs["axis"] not in (-1, len(shape) - 1)
    ):
        return None
    negation = producers.get(node.operands[0])
    if negation is None or negation.op != "Neg" or sizes.is_ranged(shape[-1]):
        return None
    slices = [producers.get(value) for value in (negation.operands[0], node.operands[1])]
    sources = {each.operands[0] if each and each.op == "Slice" else None for each in slices}
    if len(sources) > 1 or (x := sources.pop()) is None or x.shape != shape:
        return None
    whole, half = dense_strides(x.layout, shape), (*shape[:-1], shape[-1] // 2)
    for each, start in zip(filter(None, slices), (half[-1], 0), strict=True):
        is_half = even_readings(Workload.of(each)) == [Reading(0, start, whole, True)]
        if not is_half or each.output.shape != half:
            return None
    return replace(node, op=ROTATE_HALF, inputs=(x,), attrs={})


_RULES: tuple[_Rule, ...] = (
    _drop_copy,
    _merge_reshapes,
    _merge_transposes,
    _pad_in_conv,
    _broadcast_scatter_indices,
    _rotate_half,
)


def simplify(graph: Graph) -> Graph:
    """Sink Transposes, apply `_RULES`, and eliminate common subexpressions."""
    same: dict[Value, Value] = {}
    producers: dict[Value, Node] = {}
    seen: dict[Hashable, Node] = {}
    nodes = []
    for original in sink_transposes(graph).nodes:
        result = _rewritten(original.substitute(same), producers)
        if isinstance(result, Value):
            same[original.output] = result
            continue
        if has_trait(result, Trait.CONTROL):
            seen.clear()  # a run may skip what came before it
        result = _extend_concat(result, seen)
        first = seen.setdefault(_cse_key(result), result)
        if first is result:
            nodes.append(result)
            producers.update(dict.fromkeys(result.outputs, result))
        else:
            same.update(zip(result.outputs, first.outputs, strict=True))
    return graph.rewritten(nodes, same)


def _rewritten(node: Node, producers: _Producers) -> Node | Value:
    while result := next(filter(None, (rule(node, producers) for rule in _RULES)), None):
        if isinstance(result, Value):
            return result
        node = result
    return node


def _extend_concat(node: Node, seen: Mapping[Hashable, Node]) -> Node:
    """Concat(a, b, c) after Concat(a, b) extends it, so that both can be written in place."""
    if node.op != "Concat":
        return node
    head, *rest = node.inputs
    while len(rest) > 1 and (found := seen.get(_cse_key(replace(node, inputs=(head, rest[0]))))):
        head, rest = found.output, rest[1:]
    return replace(node, inputs=(head, *rest))


def _cse_key(node: Node) -> Hashable:
    def content(value: Value | None) -> Hashable:
        if value is None or value.data is None or value.data.size > _SMALL_CONSTANT:
            return value
        return value.type, value.data.tobytes()

    inputs = tuple(map(content, node.inputs))
    return node.op, inputs, tuple(sorted(node.attrs.items())), len(node.outputs)
