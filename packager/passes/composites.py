"""Recognises the operators that older opsets lacked, from their decompositions by exporters."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from packager.ir.graph import Graph, Node, Value
from packager.passes.queries import Uses
from packager.topi.registry import Trait, has_trait

# A tuple is an operator and its operands, a list is a choice, a number is that constant, and a
# string names any value. A reduction keeps its axes, which are the same each time.
_Pattern: TypeAlias = tuple[Any, ...] | list[Any] | float | str
_Found: TypeAlias = Mapping[str, Any]


def _square(x: _Pattern) -> _Pattern:
    return [("Pow", x, 2), ("Mul", x, x)]


def _product(a: _Pattern, b: _Pattern, c: _Pattern) -> _Pattern:
    return [("Mul", ("Mul", a, b), c), ("Mul", ("Mul", a, c), b), ("Mul", ("Mul", b, c), a)]


def _inverse(x: _Pattern) -> _Pattern:
    return [("Reciprocal", x), ("Div", 1, x)]


def _quotient(a: _Pattern, b: _Pattern) -> _Pattern:
    return [("Div", a, b), ("Mul", a, _inverse(b))]


def _rms(x: _Pattern) -> _Pattern:
    return ("Sqrt", ("Add", ("ReduceMean", _square(x)), "epsilon"))


def _gated(curve: _Pattern) -> _Pattern:
    return _product("x", 0.5, ("Add", curve, 1))


_CUBE: _Pattern = [("Pow", "x", 3), ("Mul", _square("x"), "x")]
_CUBIC: _Pattern = ("Add", "x", ("Mul", _CUBE, 0.044715))
_ERF: _Pattern = ("Erf", [("Div", "x", math.sqrt(2)), ("Mul", "x", math.sqrt(0.5))])
_TANH: _Pattern = ("Tanh", ("Mul", _CUBIC, math.sqrt(2 / math.pi)))

_MEAN: _Pattern = ("ReduceMean", "x")
_CENTRED: _Pattern = ("Sub", "x", _MEAN)
_GAIN: _Pattern = _quotient("scale", _rms(_CENTRED))
# Without its maximum subtracted, it would overflow where Softmax does not.
_LOWERED: _Pattern = ("Sub", "x", ("ReduceMax", "x"))
_EXPS: _Pattern = ("Exp", _LOWERED)

_SOFTMAXES = {
    "Softmax": _quotient(_EXPS, ("ReduceSum", _EXPS)),
    "LogSoftmax": ("Sub", _LOWERED, ("Log", ("ReduceSum", _EXPS))),
}
_GELUS = {"none": _gated(_ERF), "tanh": _gated(_TANH)}
# In this order, as the first is also the second of x less its mean.
_NORMALIZATIONS = {
    "LayerNormalization": [
        _quotient(_CENTRED, _rms(_CENTRED)),
        ("Add", ("Mul", "x", _GAIN), ("Sub", "bias", ("Mul", _MEAN, _GAIN))),  # TensorFlow's
    ],
    "RMSNormalization": _quotient("x", _rms("x")),
}


def recognize_composites(graph: Graph) -> Graph:
    """What a replaced operator was made of stays only if something else reads it."""
    uses = Uses(graph)
    producers = uses.producers
    open_ended: dict[Value, Node] = {}  # normalisations that can still take a scale or a bias
    nodes = []
    for node in graph.nodes:
        found = _normalization(node, producers) or _with_parameter(node, open_ended)
        if found and uses.only_reader(node.output):
            open_ended[node.output] = found
        nodes.append(found or _gelu(node, producers) or _softmax(node, producers) or node)
    return graph.rewritten(nodes)


def _gelu(node: Node, producers: Mapping[Value, Node]) -> Node | None:
    for form, pattern in _GELUS.items():
        for found in _decompositions(pattern, node, producers):
            return replace(node, op="Gelu", inputs=(found["x"],), attrs={"approximate": form})
    return None


def _softmax(node: Node, producers: Mapping[Value, Node]) -> Node | None:
    for op, pattern in _SOFTMAXES.items():
        for found in _decompositions(pattern, node, producers):
            axes = found["axes"]
            if _are_last(axes) or len(axes) == 1:  # in opset 11, a row is all axes from one on
                attrs = {"opset": 11 if _are_last(axes) else 13, "axis": axes[0]}
                return replace(node, op=op, inputs=(found["x"],), attrs=attrs)
    return None


def _normalization(node: Node, producers: Mapping[Value, Node]) -> Node | None:
    for op, pattern in _NORMALIZATIONS.items():
        for found in _decompositions(pattern, node, producers):
            x, epsilon = found["x"], _number(found["epsilon"])
            if epsilon is not None and _are_last(found["axes"]):
                one = Value.constant(f"{node.name}.scale", np.ones((), x.dtype.numpy))
                attrs = {"axis": found["axes"][0], "epsilon": epsilon}
                parameters = (found["scale"], found["bias"]) if "scale" in found else (one,)
                return replace(node, op=op, inputs=(x, *parameters), attrs=attrs)
    return None


def _with_parameter(node: Node, open_ended: Mapping[Value, Node]) -> Node | None:
    """The normalisation before a Mul or Add, with the other operand as its scale or bias."""
    if node.op not in ("Mul", "Add"):
        return None
    for value, parameter in (node.operands, node.operands[::-1]):
        source = open_ended.get(value)
        if source is None or parameter.data is None or value.type != node.output.type:
            continue
        x, scale, *bias = source.operands
        if node.op == "Mul" and not bias and _number(scale) == 1:
            return replace(source, inputs=(x, parameter), outputs=node.outputs)
        if node.op == "Add" and not bias and source.op == "LayerNormalization":
            return replace(source, inputs=(x, scale, parameter), outputs=node.outputs)
    return None


def _decompositions(
    pattern: _Pattern, node: Node, producers: Mapping[Value, Node]
) -> Iterator[_Found]:
    """Each way in which the node computes `pattern`, of an x with the type of its output."""
    if node.output.dtype.is_float:
        for found in _matches(pattern, node.output, producers, {}):
            if found["x"].type == node.output.type:
                yield found


def _matches(
    pattern: _Pattern, value: Value, producers: Mapping[Value, Node], found: _Found
) -> Iterator[_Found]:
    if isinstance(pattern, str):
        yield from _named(pattern, value, found)
    elif isinstance(pattern, list):
        for choice in pattern:
            yield from _matches(choice, value, producers, found)
    elif not isinstance(pattern, tuple):
        if _is_constant(value, pattern):
            yield found
    elif node := producers.get(value):
        op, *operands = pattern
        if op == node.op and op.startswith("Reduce"):
            if axes := _kept_axes(node):
                for agreed in _named("axes", axes, found):
                    yield from _all_match(operands, node.operands, producers, agreed)
        elif op == node.op:
            yield from _all_match(operands, node.operands, producers, found)
            if has_trait(node, Trait.COMMUTATIVE):
                yield from _all_match(operands[::-1], node.operands, producers, found)


def _all_match(
    patterns: Sequence[_Pattern],
    values: Sequence[Value],
    producers: Mapping[Value, Node],
    found: _Found,
) -> Iterator[_Found]:
    if not patterns:
        yield found
        return
    for partial in _matches(patterns[0], values[0], producers, found):
        yield from _all_match(patterns[1:], values[1:], producers, partial)


def _named(name: str, thing: object, found: _Found) -> Iterator[_Found]:
    if found.get(name, thing) == thing:
        yield {**found, name: thing}


def _number(value: Value) -> float | None:
    return None if value.data is None or value.data.size != 1 else float(value.data.item())


def _is_constant(value: Value, number: float) -> bool:
    """Whole numbers must be exact, and the others right to the last place."""
    given = _number(value)
    if given is None or number % 1 == 0 or not value.dtype.is_float:
        return given == number
    epsilon = float(np.spacing(value.dtype.numpy.type(1)))
    # By now, a float16 model's small constants are float32.
    return math.isclose(given, number, rel_tol=epsilon) or given == float(np.float16(number))


def _kept_axes(node: Node) -> list[int]:
    """Counted from the end, those that a reduction names, if it keeps them."""
    rank, is_kept = len(node.output.shape), node.attrs.get("keepdims", 1)
    return sorted({axis % rank - rank for axis in node.attrs.get("axes") or () if is_kept})


def _are_last(axes: Sequence[int]) -> bool:
    return len(axes) == -axes[0]
