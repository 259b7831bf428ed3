"""Which memory each kernel call reads and writes, and where the model's own tensors show."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from packager.ir.graph import Graph, Value
from packager.plan.plan import BufferInfo, Dataflow, Region, StepFlow, Visible
from packager.plan.storage import Allocation, KernelCall, Placement, whole_of
from packager.topi.workload import distinct_inputs


def trace_dataflow(
    graph: Graph, calls: Sequence[KernelCall], arena: Mapping[Allocation, int]
) -> Dataflow:
    blocks = (place.block for call in calls for place in call.places)
    in_use = dict.fromkeys(block for block in blocks if block.region is not Region.PARAMS)
    numbers = {block: number for number, block in enumerate(in_use)}
    writers: defaultdict[Allocation, list[int]] = defaultdict(list)
    producers: dict[Value, int] = {}
    visible: dict[str, Visible] = {}

    def show(value: Value, place: Placement) -> None:
        if value.source and value.type.size and writers[place.block]:
            where = numbers[place.block], place.offset * value.dtype.size, place.strides
            found = Visible(
                value.source, value.dtype, value.shape, *where, writers[place.block][-1]
            )
            visible.setdefault(value.source, found)

    steps = []
    for number, call in enumerate(calls):
        arguments = dict.fromkeys((*distinct_inputs(call.node), *call.node.outputs))
        places = {v: p for v, p in zip(arguments, call.places, strict=True) if p.block in numbers}
        reads = {v: place for v, place in places.items() if v not in call.node.outputs}
        writes = {v: place for v, place in places.items() if v in call.node.outputs}
        after: set[int] = set()
        for value, place in reads.items():
            # A view, or a Concat whose parts were written in place, has no call of its own.
            after.update([producers[value]] if value in producers else writers[place.block])
            show(value, place)
        for value, place in writes.items():
            producers[value] = number
            writers[place.block].append(number)
            show(value, place)
        read, written = ({numbers[p.block] for p in each.values()} for each in (reads, writes))
        steps.append(StepFlow(sorted(read), sorted(written), sorted(after)))
    for block in numbers:
        if block.region is Region.OUTPUT:  # no call need read or write all of it
            show(block.value, whole_of(block))
    output_names = list(graph.outputs)
    return Dataflow(
        [_buffer(block, output_names, arena) for block in numbers],
        steps,
        sorted(visible.values(), key=lambda tensor: tensor.node),
    )


def _buffer(
    block: Allocation, output_names: Sequence[str], arena: Mapping[Allocation, int]
) -> BufferInfo:
    value = block.value
    name = output_names[block.index] if block.region is Region.OUTPUT else value.name
    return BufferInfo(name, block.region.name.lower(), arena.get(block, 0), value.type.nbytes)
