"""Decides where each tensor is stored, and so which nodes need a kernel at all.

A node whose output is a strided view of its input needs none. Nor does a Concat whose inputs
are written straight into its output, which is also how a state is appended to. Nor does the
Merge of branches that write their results so.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from packager.ir.graph import MERGE, SEED, Graph, Node, Value
from packager.ir.layout import dense_strides, honours
from packager.ir.sizes import Measured, renamed, upper
from packager.plan.control import Flow, last_measured, lower_control, operand_guards
from packager.plan.plan import IN_TURN, Control, Region
from packager.plan.twins import Renaming, with_shared_size, without_numbers
from packager.topi.registry import Kind, kind_of
from packager.topi.views import even_readings
from packager.topi.workload import Workload, distinct_inputs

_MOST_PARTS = 128  # of a Concat in one kernel, since LLVM takes quadratic time in its branches


@dataclass(frozen=True, eq=False)
class Allocation:
    """Memory that holds `value`, and any views of it."""

    region: Region
    value: Value
    index: int = 0  # which input, output or state


@dataclass(frozen=True)
class Placement:
    allocation: Allocation
    offset: int  # elements
    strides: tuple[int, ...]


@dataclass(frozen=True)
class KernelCall:
    node: Node
    workload: Workload
    placements: tuple[Placement, ...]  # of the workload's arguments
    control: Control = IN_TURN
    renaming: Renaming | None = None

    @property
    def first_size(self) -> int:
        """Where in the run's list of sizes the kernel's list starts."""
        return self.renaming.meant.index - self.renaming.read.index if self.renaming else 0

    def own_size(self, size: int) -> int:
        """Of one that comes from the workload."""
        own: int = renamed(size, *self.renaming) if self.renaming else size
        return own


def appendable_states(graph: Graph) -> frozenset[str]:
    """The outputs of those whose input can stay where it is."""
    producers = graph.producers()
    return frozenset(
        state.output
        for state in graph.states
        if (node := producers.get(new := graph.outputs[state.output])) and node.op == "Concat"
        if node.inputs[0] is state.input and node.attrs["axis"] % len(new.shape) == state.axis
    )


def plan_calls(graph: Graph, appended: Collection[str], *, share: bool) -> list[KernelCall]:
    """The kernel calls, in order. Without `share`, every tensor has memory of its own.

    `appended` are some of `appendable_states`.
    """
    flow = lower_control(graph)
    graph, placements = flow.graph, _control_placements(flow)
    for number, value in enumerate(graph.fed_inputs):
        placements[value] = whole_of(Allocation(Region.INPUT, value, number))
    outputs = {name: (Region.OUTPUT, n) for n, name in enumerate(graph.returned_outputs)}
    for number, state in enumerate(graph.states):
        memory = Allocation(Region.STATE, Value(state.input.name, state.full_type), number)
        if state.output in appended:
            placements[state.input] = placements[graph.outputs[state.output]] = whole_of(memory)
        else:
            placements[state.input] = whole_of(replace(memory, value=state.input))
            outputs[state.output] = Region.NEXT_STATE, number
    producers = graph.producers()
    nodes = [node for node in graph.nodes if node.op != SEED]
    for name, (region, number) in outputs.items():
        written = value = graph.outputs[name]
        if value in placements or value not in producers:  # an input, a constant or a repeat
            written = Value(name, value.type)
            nodes.append(Node("Identity", name, (value,), (written,)))
        placements[written] = whole_of(Allocation(region, written, number))
    # Backwards, so that a Concat is placed before it hands out parts of it.
    copies = [_parts_in_place(node, placements, flow, share) for node in nodes[::-1]]
    calls: list[KernelCall] = []
    ends: dict[Node, int] = {}
    twins: dict[object, Measured] = {}
    for node in (node for each in copies[::-1] for node in each[::-1]):
        if share and (view := _as_view(node, placements)):
            placements[node.output] = view
        elif any(value.type.size for value in node.outputs):
            arguments = {
                v: _placement(v, placements) for v in (*distinct_inputs(node), *node.outputs)
            }
            strides = {value: placement.strides for value, placement in arguments.items()}
            workload, renaming = with_shared_size(Workload.of(node, strides), twins)
            back_to = ends[flow.loops[node]] if node in flow.loops else None
            control = Control(flow.guard(node), flow.measures.get(node.output), back_to)
            calls.append(KernelCall(node, workload, (*arguments.values(),), control, renaming))
            ends[node] = len(calls)
    plain = without_numbers([call.workload for call in calls]) if graph.measured else {}
    return (
        [replace(c, workload=plain.get(c.workload, c.workload)) for c in calls] if plain else calls
    )


def _control_placements(flow: Flow) -> dict[Value, Placement]:
    placements: dict[Value, Placement] = {}
    for copy, variable in flow.variables.items():
        whole = _placement(variable, placements)
        placements[copy] = replace(whole, strides=_strides_within(whole, copy))
    for value, dimension in flow.measures.items():
        placements[value] = Placement(Allocation(Region.SIZES, value), dimension.index, ())
    for node in flow.graph.nodes:
        if node.op == SEED:
            placements[node.output] = whole_of(Allocation(Region.SEED, node.output))
    return placements


def whole_of(allocation: Allocation) -> Placement:
    return Placement(allocation, 0, dense_strides(allocation.value.layout, allocation.value.shape))


def _placement(value: Value, placements: dict[Value, Placement]) -> Placement:
    if value not in placements:
        placements[value] = whole_of(
            Allocation(Region.ARENA if value.data is None else Region.PARAMS, value)
        )
    return placements[value]


def _strides_within(whole: Placement, part: Value) -> tuple[int, ...]:
    return tuple(s if upper(n) > 1 else 0 for s, n in zip(whole.strides, part.shape, strict=True))


def _parts_in_place(
    node: Node, placements: dict[Value, Placement], flow: Flow, share: bool
) -> list[Node]:
    """Place the inputs of a Concat or a Merge in its output. Returns the copies still needed."""
    if node.op not in ("Concat", MERGE):
        return [node]
    axis: int | None = node.attrs.get("axis")
    is_append = node.output in flow.appends or (
        node.output in placements and placements[node.output] is placements.get(node.operands[0])
    )
    if not (share or is_append or axis is None or len(node.inputs) > _MOST_PARTS):
        return [node]
    whole = _placement(node.output, placements)
    sizes = [value.shape for value in (*node.operands, node.output)], whole.offset, whole.strides
    last_size = last_measured(sizes)
    copies, offset = [], whole.offset
    needs = operand_guards(node, flow.guards_of(node))
    for number, (part, guards) in enumerate(zip(node.operands, needs, strict=True)):
        strides = _strides_within(whole, part)
        placement = Placement(whole.allocation, offset, strides)
        offset += 0 if axis is None else part.shape[axis] * whole.strides[axis]
        if is_append and number == 0:
            continue
        has_own_memory = not share or part in placements or part.data is not None
        is_too_early = not flow.is_written_within(part, guards, last_size)
        if has_own_memory or is_too_early or not honours(strides, part.layout, part.shape):
            copy = Value(node.output.name, part.type, layout=node.output.layout)
            copies.append(replace(node, inputs=(part,), outputs=(copy,), op="Identity", attrs={}))
            placements[copy], flow.guards[copies[-1]] = placement, guards
        else:
            placements[part] = placement
    return copies


def _as_view(node: Node, placements: dict[Value, Placement]) -> Placement | None:
    output, inputs = node.output, distinct_inputs(node)
    if output in placements or any(kind_of(member) is not Kind.MOVEMENT for member in node.members):
        return None
    strides: Mapping[Value, tuple[int, ...]] = {
        v: _placement(v, placements).strides for v in inputs
    }
    for reading in even_readings(Workload.of(node, strides)):
        if reading.is_whole_output and honours(reading.strides, output.layout, output.shape):
            source = placements[inputs[reading.input]]
            return Placement(source.allocation, source.offset + reading.offset, reading.strides)
    return None
