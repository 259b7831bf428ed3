"""Keeps what a float16 or bfloat16 model computes in float32, and rounds only its outputs.

Sums of squares and masked scores outgrow half where no input or output does. Weights, and mere
copies of half tensors, are exact as they are, so they stay half.
"""

from __future__ import annotations

import numpy as np

from packager.ir import sizes
from packager.ir.graph import WIDEN, Graph, Node, Value
from packager.passes.queries import variables_of
from packager.topi.registry import Trait, has_trait
from packager.topi.widening import as_float32, takes_float32, with_operands

# Elements. Up to here a constant, such as a bias or an exponent, is stored as float32.
_SMALL_CONSTANT = 1 << 13


def widen_half(graph: Graph) -> Graph:
    widener = _Widener(variables_of(graph), {graph.outputs[each.output] for each in graph.states})
    for node in graph.nodes:
        widener.add(node)
    for value in graph.outputs.values():
        widener.round(value)
    return graph.rewritten(widener.nodes)


class _Widener:
    def __init__(self, variables: set[Value], states: set[Value]) -> None:
        self._variables, self._states = variables, states
        self.nodes: list[Node] = []
        self._computed: dict[Value, Value] = {}  # the float32 that stands for a half value
        self._rounded: set[Value] = set()
        self._copies: dict[tuple[Value, str], Value] = {}

    def add(self, node: Node) -> None:
        is_append = node.op == "Concat" and node.output in self._states  # which must stay in place
        if is_append or not takes_float32(node, self._computed.__contains__):
            for value in node.operands:
                self.round(value)
            self.nodes.append(node)
            return
        wide = with_operands(node, lambda slot, value: self._operand(node, slot, value))
        pairs = zip(node.outputs, wide.outputs, strict=True)
        self._computed |= {old: new for old, new in pairs if new is not old}
        self.nodes.append(wide)

    def round(self, value: Value) -> None:
        """Make the value exist in its declared type too."""
        if value in self._computed and value not in self._rounded:
            self._rounded.add(value)
            self._convert("Cast", self._computed[value], value)

    def _operand(self, reader: Node, slot: int, value: Value) -> Value:
        if value in self._computed:
            return self._computed[value]
        is_constant = value not in self._variables
        is_read_at_run_time = reader.output in self._variables
        if (
            is_constant
            and is_read_at_run_time
            and has_trait(reader, Trait.HALF_WEIGHTS)
            and slot == 1
        ):
            return value
        is_large = sizes.upper(value.type.size) > _SMALL_CONSTANT
        op = WIDEN if is_constant and is_read_at_run_time and is_large else "Cast"
        if (value, op) not in self._copies:
            self._copies[value, op] = as_float32(value)
            if value.data is None or is_large:
                self._convert(op, value, self._copies[value, op])
            else:
                self._copies[value, op].data = value.data.astype(np.float32)
        return self._copies[value, op]

    def _convert(self, op: str, source: Value, result: Value) -> None:
        self.nodes.append(Node(op, source.name, (source,), (result,), {"to": result.dtype.value}))
