"""Values, nodes and graphs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, final

import numpy as np

from packager.ir.dtype import DType
from packager.ir.layout import Layout, row_major
from packager.ir.sizes import Dimension, Measured, Requirement, is_ranged

FUSED = "Fused"
LAYOUT_TRANSFORM = "LayoutTransform"
WIDEN = "Widen"  # a Cast that is never folded, so that its half constant is stored as half
SIZES, COUNTING = "Sizes", "Counting"  # Shape and Range, where the sizes are ranged
LAST_ROW = "LastRow"  # for --last-row
# These have no kernel. packager/topi/operators/control.py says what they mean.
MEASURE, BRANCH, MERGE, LOOP_START, REPEAT = "Measure", "Branch", "Merge", "LoopStart", "Repeat"
SEED = "Seed"
CHECKED = "Checked"  # a copy that fails the run where a condition is false


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.size

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@final
@dataclass(eq=False)
class Value:
    """A tensor. Its shape is always the model's; `layout` orders its axes in memory."""

    name: str
    type: TensorType
    data: np.ndarray | None = None  # of a constant; never written to
    layout: Layout = ()
    source: str | None = None  # the tensor of the model's main graph that it equals, for `verify`

    def __post_init__(self) -> None:
        self.layout = self.layout or row_major(len(self.shape))

    @staticmethod
    def constant(name: str, data: np.ndarray) -> Value:
        return Value(name, TensorType(DType.of(data), data.shape), data)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype


@dataclass(frozen=True, eq=False)
class Node:
    """One operator, or with `op == FUSED` the several in `body` that one kernel computes."""

    op: str
    name: str
    inputs: tuple[Value | None, ...]  # None for an optional input that is left out
    outputs: tuple[Value, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)  # hashable values
    body: tuple[Node, ...] = ()
    algorithms: tuple[str, ...] = ()  # the templates that may compute it; none: the generic tier

    @property
    def operands(self) -> list[Value]:
        return [value for value in self.inputs if value is not None]

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def members(self) -> tuple[Node, ...]:
        return self.body or (self,)

    @property
    def anchor(self) -> Node | None:
        """The member that a template computes, if any."""
        return next((member for member in self.members if member.algorithms), None)

    @property
    def is_ranged(self) -> bool:
        """Whether its work depends on the run's sizes."""
        shapes = [value.shape for value in (*self.operands, *self.outputs)]
        return is_ranged([*shapes, *self.attrs.values()]) or any(m.is_ranged for m in self.body)

    def substitute(self, new: Mapping[Value, Value]) -> Node:
        """This node with some of its inputs and outputs exchanged."""
        if not any(value in new for value in (*self.inputs, *self.outputs)):
            return self
        return replace(
            self,
            inputs=tuple(value and new.get(value, value) for value in self.inputs),
            outputs=tuple(new.get(value, value) for value in self.outputs),
            body=tuple(member.substitute(new) for member in self.body),
        )


def fused(members: Sequence[Node]) -> Node:
    """One node for `members`, whose outputs are the last one's."""
    if len(members) == 1:
        return members[0]
    made = {value for member in members for value in member.outputs}
    inputs = dict.fromkeys(v for member in members for v in member.operands if v not in made)
    lead = next((member for member in members if member.algorithms), members[0])
    return Node(FUSED, lead.name, tuple(inputs), members[-1].outputs, body=tuple(members))


@dataclass(frozen=True)
class State:
    """One of a graph's inputs, and the output that is its value in the next run."""

    input: Value
    output: str
    # The axis that grows, if one does. The input's is a dimension, which starts at 0.
    axis: int | None = None
    capacity: int = 0  # the most along that axis, after a run as before it

    @property
    def full_type(self) -> TensorType:
        """At its capacity."""
        extents = enumerate(self.input.shape)
        shape = tuple(self.capacity if axis == self.axis else n for axis, n in extents)
        return TensorType(self.input.dtype, shape)


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Value, ...]
    outputs: Mapping[str, Value]  # by the model's names, which outlast any rewrite
    nodes: tuple[Node, ...]  # each after those that it reads from
    dimensions: tuple[Dimension, ...] = ()  # the ranged ones, by index
    requirements: tuple[Requirement, ...] = ()  # of their sizes together, which a run checks
    states: tuple[State, ...] = ()  # they are among the inputs and outputs too
    # By output: the strings that its integers stand for, or the keys of its columns of floats.
    labels: Mapping[str, tuple[int | str, ...]] = field(default_factory=dict, kw_only=True)
    measured: tuple[Measured, ...] = ()  # by index, which goes on from that of `dimensions`

    @property
    def has_control(self) -> bool:
        """Whether a run measures sizes, or may skip or repeat nodes."""
        return any(node.op in (MEASURE, BRANCH) for node in self.nodes)

    @property
    def fed_inputs(self) -> list[Value]:
        """Those that a run's caller gives."""
        carried = {state.input for state in self.states}
        return [value for value in self.inputs if value not in carried]

    @property
    def returned_outputs(self) -> dict[str, Value]:
        """Those that a run's caller gets."""
        carried = {state.output for state in self.states}
        return {name: value for name, value in self.outputs.items() if name not in carried}

    def producers(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    def consumers(self) -> defaultdict[Value, list[Node]]:
        users: defaultdict[Value, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for value in dict.fromkeys(node.operands):
                users[value].append(node)
        return users

    def values(self) -> Iterator[Value]:
        """Every value once, those inside fused nodes too."""
        members = [member for node in self.nodes for member in node.members]
        used = (value for member in members for value in (*member.operands, *member.outputs))
        return iter(dict.fromkeys((*self.inputs, *used, *self.outputs.values())))

    def rewritten(self, nodes: Iterable[Node], new: Mapping[Value, Value] | None = None) -> Graph:
        """The graph of `nodes`, less those that no output needs. `new` renames outputs.

        A Measure and a Branch stay, since what needs them does not read their outputs.
        """
        outputs = {name: (new or {}).get(value, value) for name, value in self.outputs.items()}
        needed = set(outputs.values())
        kept = []
        for node in reversed(list(nodes)):
            if not needed.isdisjoint(node.outputs) or node.op in (MEASURE, BRANCH):
                kept.append(node)
                needed.update(node.operands)
        return replace(self, outputs=outputs, nodes=tuple(reversed(kept)))
