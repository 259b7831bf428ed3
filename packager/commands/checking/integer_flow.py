"""What a forward pass tells of a graph's integers: where they come from, and which are 0 or 1."""

from __future__ import annotations

from packager.commands.running.inputs import is_named_mask
from packager.ir.dtype import DType
from packager.ir.graph import LOOP_START, Graph, Node, Value
from packager.topi.registry import Trait, has_trait

ORDERING = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")
REARRANGING = (
    *("Transpose", "Expand", "Slice", "Tile", "Pad", "Trilu", "DepthToSpace", "SpaceToDepth"),
    *("Gather", "GatherElements", "GatherND", "ReverseSequence"),
)


class IntegerFlow:
    def __init__(self, graph: Graph) -> None:
        self._origins = {v: frozenset([v.name]) for v in graph.inputs if v.dtype.is_integer}
        self._masks = {v for v in graph.inputs if v.dtype.is_integer and is_named_mask(v.name)}
        self._tests: dict[Value, frozenset[Node]] = {}  # the orderings behind each bool
        self.last_trips: dict[Value, int] = {}  # by the counter of a loop with a constant limit
        counters = {node.outputs[-1] for node in graph.nodes if node.op == LOOP_START}
        for node in graph.nodes:
            if node.op == "Less" and node.operands[0] in counters:
                counter, limit = node.operands
                if limit.data is not None and limit.data.size:
                    self.last_trips.setdefault(counter, int(limit.data.max()) - 1)
            if node.op in ORDERING:
                self._tests[node.output] = frozenset([node])
            elif node.output.dtype is DType.BOOL:
                tests = (self._tests.get(value, ()) for value in node.operands)
                self._tests[node.output] = frozenset().union(*tests)
            elif node.output.dtype.is_integer:
                self._origins[node.output] = self.origins(*node.operands)
            if self._makes_mask(node):
                self._masks.add(node.output)

    def origins(self, *values: Value) -> frozenset[str]:
        """The inputs that reach them through integers alone."""
        return frozenset().union(*(self._origins.get(value, ()) for value in values))

    def is_mask(self, value: Value) -> bool:
        return value.dtype is DType.BOOL or value in self._masks

    def guards(self, condition: Value, value: Value) -> set[Node]:
        """The range checks in a condition that test what `value` is made from."""
        tests = self._tests.get(condition, ())
        return {test for test in tests if self.origins(*test.operands) & self.origins(value)}

    def _makes_mask(self, node: Node) -> bool:
        if node.op in ("Cast", "Identity", *REARRANGING) or has_trait(node, Trait.RESHAPE):
            return self.is_mask(node.operands[0])
        if node.op == "Sub" and (minuend := node.operands[0].data) is not None:
            return self.is_mask(node.operands[1]) and bool((minuend == 1).all())
        return node.op in ("Mul", "Concat") and all(map(self.is_mask, node.operands))
