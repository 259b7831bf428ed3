"""Makes copies of the nodes that measure sizes and steer loops, and finds when each node runs."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from packager.ir.graph import BRANCH, LOOP_START, MEASURE, MERGE, REPEAT, Graph, Node, Value
from packager.ir.sizes import Measured, indicator, measured_in
from packager.topi.operators.computed import DYNAMIC_SLICE
from packager.topi.operators.control import STORE_ROW
from packager.topi.registry import Kind, kind_of

Guards = frozenset[int]  # sizes that are 1 or 0. A node runs only if all are 1.


@dataclass
class Flow:
    graph: Graph  # with no control flow but Merges, and with nodes that `rewritten` would drop
    guards: dict[Node, Guards] = field(default_factory=dict)  # of those that have any
    # A copy's result, and the variable of a loop that it overwrites.
    variables: dict[Value, Value] = field(default_factory=dict)
    appends: set[Value] = field(default_factory=set)  # Concats that extend a variable in place
    measures: dict[Value, Measured] = field(default_factory=dict)
    # The last node of a loop, and the last before it.
    loops: dict[Node, Node] = field(default_factory=dict)
    # The guards of a value's producer, and the highest index of a size measured before it.
    written: dict[Value, tuple[Guards, int]] = field(default_factory=dict)

    def guards_of(self, node: Node) -> Guards:
        return self.guards.get(node, Guards())

    def guard(self, node: Node) -> int:
        """A template is skipped too where an extent of its output is measured to be 0."""
        extents = node.output.shape if node.anchor and measured_in(node.output.shape) else ()
        return math.prod((*self.guards_of(node), *{indicator(n > 0) for n in extents}))

    def is_written_within(self, value: Value, guards: Guards, last_size: int) -> bool:
        """Whether it is computed only under these guards, and once that size is measured."""
        own, known = self.written.get(value, (Guards(), -1))
        return own >= guards and last_size <= known


def last_measured(sizes: object) -> int:
    """Its index, or -1 if there is none."""
    return max((each.index for each in measured_in(sizes)), default=-1)


def operand_guards(node: Node, guards: Guards) -> list[Guards]:
    """When a node with these guards needs each of its operands."""
    if node.op == MERGE:
        return [guards | {each} for each in node.attrs["taken"]]
    if node.op == REPEAT:
        count = node.attrs["variables"]
        return [guards] * count + [guards | {node.attrs["going"]}] * (len(node.inputs) - count)
    return [guards] * len(node.operands)


def _guards(graph: Graph) -> dict[Node, Guards]:
    """Those that all of a node's readers share. So they hold wherever a pass has moved it."""
    needed = dict.fromkeys(graph.outputs.values(), Guards())
    found, known = {}, last_measured([each.size for each in graph.measured])
    for node in reversed(graph.nodes):
        if node.op == MEASURE:
            known = node.attrs["dimension"].index - 1
        if "within" in node.attrs:
            guards = Guards(node.attrs["within"])
        else:
            wanted = [needed[value] for value in node.outputs if value in needed] or [Guards()]
            guards = Guards(n for n in Guards.intersection(*wanted) if last_measured(n) <= known)
        found[node] = guards
        for value, own in zip(node.operands, operand_guards(node, guards), strict=True):
            needed[value] = needed.get(value, own) & own
    return found


def lower_control(graph: Graph) -> Flow:
    if not graph.has_control:
        return Flow(graph)
    lowering = _Lowering(graph)
    for node, guards in reversed(_guards(graph).items()):
        lowering.add(node.substitute(lowering.finals), guards)
    outputs = {name: lowering.finals.get(value, value) for name, value in graph.outputs.items()}
    return replace(lowering.flow, graph=replace(graph, nodes=(*lowering.nodes,), outputs=outputs))


class _Lowering:
    def __init__(self, graph: Graph) -> None:
        self.flow = Flow(graph)
        self.nodes: list[Node] = []
        self.finals: dict[Value, Value] = {}  # a variable's last value is the variable
        self._producers: dict[Value, Node] = {}
        self._starts: dict[Value, Node] = {}
        self._views: set[Value] = set()  # that may lie in a variable's memory
        self._known = -1

    def add(self, node: Node, guards: Guards) -> None:
        if node.op == MEASURE:
            self._append(replace(node, op="Identity", attrs={}), guards)
            self.flow.measures[node.output] = node.attrs["dimension"]
            self._known = node.attrs["dimension"].index
        elif node.op == LOOP_START:
            for initial, variable in zip(node.operands, node.outputs, strict=True):
                self.flow.variables[self._copy(node, initial, guards)] = variable
            self._starts[node.outputs[-1]] = self.nodes[-1]
            self._views.update(node.outputs)
        elif node.op == REPEAT:
            self._repeat(node, guards | {node.attrs["going"]})
        elif node.op != BRANCH:
            self._append(node, guards)
            is_movement = all(kind_of(member) is Kind.MOVEMENT for member in node.members)
            if is_movement and node.op != "Concat" and not self._views.isdisjoint(node.operands):
                self._views.update(node.outputs)

    def _repeat(self, node: Node, guards: Guards) -> None:
        count, operands = node.attrs["variables"], node.operands
        variables, following = operands[:count], operands[count : 2 * count]
        for row, stack in zip(operands[2 * count :], node.outputs[count:], strict=True):
            attrs = {"shape": stack.shape}
            self._append(Node(STORE_ROW, node.name, (row, variables[-1]), (stack,), attrs), guards)
            self.flow.variables[stack] = stack
        for number, (old, new) in enumerate(zip(variables, following, strict=True)):
            if number not in node.attrs["checked"] and self._extends(new, old):
                self.flow.variables[new] = old
                self.flow.appends.add(new)
        changes = [  # by way of a copy, if another change could overwrite it first
            (old, self._copy(node, new, guards) if new in self._views else new)
            for old, new in zip(variables, following, strict=True)
            if new is not old and self.flow.variables.get(new) is not old
        ]
        for variable, value in changes:
            if value not in following:  # that copy needs memory of its own, or it would be a view
                self.flow.variables[value] = value
            self.flow.variables[self._copy(node, value, guards)] = variable
        self.flow.loops[self.nodes[-1]] = self._starts[variables[-1]]
        self.finals.update(zip(node.outputs, variables, strict=False))

    def _extends(self, new: Value, variable: Value) -> bool:
        """Whether it is the filled part of the variable, and then more."""
        concat = self._producers.get(new)
        if concat is None or concat.op != "Concat" or new.layout != variable.layout:
            return False
        front = self._producers.get(concat.operands[0])
        return (
            front is not None
            and (front.op, front.operands) == (DYNAMIC_SLICE, [variable])
            and front.attrs.get("stride", 1) == 1
            and front.attrs["axis"] == concat.attrs["axis"] % len(new.shape)
        )

    def _copy(self, node: Node, source: Value, guards: Guards) -> Value:
        copy = Value(source.name, source.type)
        self._append(Node("Identity", node.name, (source,), (copy,)), guards)
        return copy

    def _append(self, node: Node, guards: Guards) -> None:
        self.nodes.append(node)
        self._producers.update(dict.fromkeys(node.outputs, node))
        self.flow.guards[node] = guards
        self.flow.written.update(dict.fromkeys(node.outputs, (guards, self._known)))
