"""Local rewrites that leave less to compute."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from packager.ir import sizes
from packager.ir.graph import Graph, Node, Value
from packager.passes.queries import margins_of, permutation
from packager.passes.transposes import sink_transposes
from packager.topi.registry import Trait, has_trait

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
    pad = producers.get(node.operands[0]) if node.op == "Conv" else None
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


_RULES: tuple[_Rule, ...] = (_drop_copy, _merge_reshapes, _merge_transposes, _pad_in_conv)


def simplify(graph: Graph) -> Graph:
    """Sink Transposes, apply `_RULES`, and eliminate common subexpressions."""
    same: dict[Value, Value] = {}
    producers: dict[Value, Node] = {}
    seen: dict[Hashable, Node] = {}
    for original in sink_transposes(graph).nodes:
        result = _rewritten(original.substitute(same), producers)
        if isinstance(result, Value):
            same[original.output] = result
            continue
        result = _extend_concat(result, seen)
        first = seen.setdefault(_cse_key(result), result)
        if first is result:
            producers.update(dict.fromkeys(result.outputs, result))
        else:
            same.update(zip(result.outputs, first.outputs, strict=True))
    return graph.rewritten(seen.values(), same)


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
