"""Which memory each kernel call reads and writes, and where the model's own tensors are."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from packager.ir.graph import Graph, Value
from packager.ir.sizes import measured_in, upper
from packager.plan.plan import BufferInfo, Dataflow, Region, StepFlow, TensorView
from packager.plan.storage import Allocation, KernelCall, Placement, whole_of
from packager.topi.workload import distinct_inputs

_UNLISTED = (Region.PARAMS, Region.SIZES, Region.SEED)


def trace_dataflow(
    graph: Graph, calls: Sequence[KernelCall], arena: Mapping[Allocation, int]
) -> Dataflow:
    allocations = (placement.allocation for call in calls for placement in call.placements)
    in_use = dict.fromkeys(
        allocation for allocation in allocations if allocation.region not in _UNLISTED
    )
    numbers = {allocation: number for number, allocation in enumerate(in_use)}
    writers: defaultdict[Allocation, list[int]] = defaultdict(list)
    producers: dict[Value, int] = {}
    visible: dict[str, TensorView] = {}

    def show(value: Value, placement: Placement) -> None:
        if graph.measured and measured_in((value.shape, placement.offset, placement.strides)):
            return
        if value.source and value.type.size and writers[placement.allocation]:
            where = (
                numbers[placement.allocation],
                placement.offset * value.dtype.size,
                placement.strides,
            )
            found = TensorView(
                value.source, value.dtype, value.shape, *where, writers[placement.allocation][-1]
            )
            visible.setdefault(value.source, found)

    steps = []
    for number, call in enumerate(calls):
        arguments = dict.fromkeys((*distinct_inputs(call.node), *call.node.outputs))
        placements = {
            v: p for v, p in zip(arguments, call.placements, strict=True) if p.allocation in numbers
        }
        reads = {v: placement for v, placement in placements.items() if v not in call.node.outputs}
        writes = {v: placement for v, placement in placements.items() if v in call.node.outputs}
        after: set[int] = set()
        for value, placement in reads.items():
            # A view, or a Concat whose parts were written in place, has no call of its own.
            after.update(
                [producers[value]] if value in producers else writers[placement.allocation]
            )
            if call.control.guard == 1:
                show(value, placement)
        for value, placement in writes.items():
            producers[value] = number
            writers[placement.allocation].append(number)
            if call.control.guard == 1:
                show(value, placement)
        read, written = ({numbers[p.allocation] for p in each.values()} for each in (reads, writes))
        steps.append(StepFlow(sorted(read), sorted(written), sorted(after)))
    for allocation in numbers:
        if allocation.region is Region.OUTPUT:  # no call need read or write all of it
            show(allocation.value, whole_of(allocation))
    output_names = list(graph.returned_outputs)
    return Dataflow(
        [_buffer(allocation, output_names, arena) for allocation in numbers],
        steps,
        sorted(visible.values(), key=lambda tensor: tensor.node),
    )


def _buffer(
    allocation: Allocation, output_names: Sequence[str], arena: Mapping[Allocation, int]
) -> BufferInfo:
    value = allocation.value
    name = output_names[allocation.index] if allocation.region is Region.OUTPUT else value.name
    return BufferInfo(
        name, allocation.region.name.lower(), arena.get(allocation, 0), upper(value.type.nbytes)
    )
