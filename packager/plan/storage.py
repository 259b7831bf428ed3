"""Decides where each tensor is stored, and so which nodes need a kernel at all.

A node whose output is a strided view of its input needs none. Nor does a Concat whose inputs
are written straight into its output.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from packager.ir.graph import Graph, Node, Value
from packager.ir.layout import dense_strides, honours
from packager.ir.sizes import upper
from packager.plan.plan import Region
from packager.topi.registry import Kind, kind_of
from packager.topi.views import even_readings
from packager.topi.workload import Workload, distinct_inputs

_MOST_PARTS = 128  # of a Concat in one kernel, since LLVM takes quadratic time in its branches


@dataclass(frozen=True, eq=False)
class Allocation:
    """Memory that holds `value`, and any views of it."""

    region: Region
    value: Value
    index: int = 0  # which input or output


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


def plan_calls(graph: Graph, *, share: bool) -> list[KernelCall]:
    """The kernel calls, in order. Without `share`, every tensor has memory of its own."""
    placements = {v: whole_of(Allocation(Region.INPUT, v, n)) for n, v in enumerate(graph.inputs)}
    producers = graph.producers()
    nodes = list(graph.nodes)
    for number, (name, value) in enumerate(graph.outputs.items()):
        written = value
        if value in placements or value not in producers:  # an input, a constant or a repeat
            written = Value(name, value.type)
            nodes.append(Node("Identity", name, (value,), (written,)))
        placements[written] = whole_of(Allocation(Region.OUTPUT, written, number))
    # Backwards, so that a Concat is placed before it hands out parts of it.
    nodes = [part for node in nodes[::-1] for part in _concat_in_place(node, placements, share)][
        ::-1
    ]
    calls = []
    for node in nodes:
        if share and (view := _as_view(node, placements)):
            placements[node.output] = view
        elif any(value.type.size for value in node.outputs):
            arguments = {
                v: _placement(v, placements) for v in (*distinct_inputs(node), *node.outputs)
            }
            workload = Workload.of(
                node, {v: placement.strides for v, placement in arguments.items()}
            )
            calls.append(KernelCall(node, workload, tuple(arguments.values())))
    return calls


def whole_of(allocation: Allocation) -> Placement:
    return Placement(allocation, 0, dense_strides(allocation.value.layout, allocation.value.shape))


def _placement(value: Value, placements: dict[Value, Placement]) -> Placement:
    if value not in placements:
        placements[value] = whole_of(
            Allocation(Region.ARENA if value.data is None else Region.PARAMS, value)
        )
    return placements[value]


def _concat_in_place(node: Node, placements: dict[Value, Placement], share: bool) -> list[Node]:
    """Give a Concat's inputs their placements in its output. Returns the copies still needed."""
    if node.op != "Concat" or (not share and len(node.inputs) <= _MOST_PARTS):
        return [node]
    whole, axis = _placement(node.output, placements), node.attrs["axis"]
    copies, start = [], 0
    for part in node.operands:
        strides = tuple(
            s if upper(n) > 1 else 0 for s, n in zip(whole.strides, part.shape, strict=True)
        )
        placement = Placement(whole.allocation, whole.offset + start * whole.strides[axis], strides)
        start += part.shape[axis]
        has_own_memory = not share or part in placements or part.data is not None
        if has_own_memory or not honours(strides, part.layout, part.shape):
            copy = Value(node.output.name, part.type, layout=node.output.layout)
            copies.append(replace(node, inputs=(part,), outputs=(copy,), op="Identity", attrs={}))
            placements[copy] = placement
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
