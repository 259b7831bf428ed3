"""Finds where a definition's output is a strided view of its inputs."""

from __future__ import annotations

from dataclasses import dataclass

from packager.kernel import access
from packager.kernel import expr as e
from packager.topi.tensor import Routine
from packager.topi.workload import Workload


@dataclass(frozen=True)
class Reading:
    """An input's elements as a strided view, by the positions of the output."""

    input: int
    offset: int
    strides: tuple[int, ...]
    is_whole_output: bool  # the output is these elements and nothing else


def even_readings(workload: Workload) -> list[Reading]:
    """The loads of the first output that move by a fixed stride along each of its axes."""
    result = workload.define()
    if isinstance(result, Routine) or not result[0].size:
        return []
    position = [e.axis(extent) for extent in result[0].shape]
    element = result[0].stored(position)
    inputs = {view.buffer: number for number, view in enumerate(workload.views)}
    readings = []
    for load in access.loads(element):
        offset = load.args[0]
        strides = [access.stride_along(offset, i) for i in position]
        if load.payload in inputs and None not in strides:
            atoms, constant = e.linear_form(offset)
            constant += atoms.pop(e.UNIT, 0)
            is_whole = (
                load is element and len(workload.outputs) == 1 and set(atoms) <= set(position)
            )
            steps = tuple(stride or 0 for stride in strides)
            readings.append(Reading(inputs[load.payload], constant, steps, is_whole))
    return readings
