"""Cuts a workload of several templates' operators into one workload for each."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from functools import cached_property

from packager.ir.graph import TensorType
from packager.ir.layout import dense_strides, with_innermost
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.memory import Buffer, MemorySpace, View
from packager.kernel.vectorize import Emitter
from packager.topi.loops import each_vector
from packager.topi.workload import Argument, Stage, Workload


@dataclass(frozen=True)
class Part(Workload):
    """Some of a workload's stages. It has the same inputs, and then what the stage before gave."""

    places: tuple[View, ...] = ()

    @cached_property
    def views(self) -> tuple[View, ...]:
        return self.places

    @staticmethod
    def of_stages(whole: Workload, stages: range, source: View | None, result: View) -> Part:
        """Every stage must have one output. The first part of all has no `source`."""
        known = len(whole.inputs)
        skipped = max(0, stages.start - 1)

        def renumbered(stage: Stage) -> Stage:
            numbers = (n if n is None or n < known else n - skipped for n in stage.inputs)
            return replace(stage, inputs=tuple(numbers))

        def argument(stage: int, view: View) -> Argument:
            return Argument(whole.stages[stage].outputs[0], view.strides)

        before = () if source is None else (source,)
        return Part(
            (*whole.inputs, *(argument(stages.start - 1, view) for view in before)),
            (argument(stages[-1], result),),
            tuple(renumbered(whole.stages[number]) for number in stages),
            (*whole.views[:known], *before, result),
        )


def spans(workload: Workload) -> list[range]:
    """The stages of each template's operator and its epilogue, and of each further output."""
    count = len(workload.stages)
    anchors = [number for number, stage in enumerate(workload.stages) if stage.algorithms]
    starts = {0, *anchors, *range(count - len(workload.outputs) + 1, count), count}
    return list(itertools.starmap(range, itertools.pairwise(sorted(starts))))


def write_sequentially(k: Kernel, workload: Workload) -> None:
    """Each part from its definition, as one task. Substituted, their reductions would multiply."""
    parts, source = spans(workload), None
    outputs = dict(zip(parts[::-1], workload.output_views[::-1], strict=False))
    for stages in parts:
        type_ = workload.stages[stages[-1]].outputs[0]
        shape, result = type_.shape, outputs.get(stages) or _channels_last(k, type_)
        tensor = Part.of_stages(workload, stages, source, result).result()
        (batch, channels, *plane), source = shape, result
        n, *pixel = position = [e.axis(extent) for extent in (batch, *plane)]
        with k.loop_over([axis for axis in position if axis.op == "var"]):
            for start, lane in each_vector(k, channels):
                values = Emitter.at(k).across(lane).vector(tensor.stored((n, start + lane, *pixel)))
                k.store(result.buffer, result.offset((n, start, *pixel)), values, lane.payload)


def _channels_last(k: Kernel, type_: TensorType) -> View:
    return replace(unplaced(type_, 1), buffer=k.scratch(type_.shape, type_.dtype).buffer)


def unplaced(type_: TensorType, innermost: int) -> View:
    """A tensor between two parts, before it has memory: enough for sizes and estimates."""
    strides = dense_strides(with_innermost(innermost, len(type_.shape)), type_.shape)
    return View(Buffer(type_.dtype, MemorySpace.SCRATCH), type_.shape, strides)
