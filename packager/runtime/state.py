"""Which of a run's shapes follow the length of the model's state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from packager.runtime.ranges import Ranges
from packager.runtime.signature import Signature


@dataclass(frozen=True)
class StateAxes:
    """A mask is longer with each token. Only the library checks such an axis, so that the loader
    can reuse for each token what it has worked out for the first."""

    of_inputs: Sequence[tuple[int, int]]  # an input's number, and its axis
    shaping: Sequence[str]  # the states whose lengths the outputs' shapes need, if any do

    @staticmethod
    def of(variant: Mapping[str, Any]) -> StateAxes | None:
        if not (ranges := Ranges.of(variant)).growing:
            return None
        of_inputs, of_outputs = (
            [
                (number, axis)
                for number, port in enumerate(variant[role])
                for axis, size in enumerate(port["shape"])
                if ranges.follows_state(size)
            ]
            for role in ("inputs", "outputs")
        )
        return StateAxes(of_inputs, [str(each.state) for each in ranges.growing if of_outputs])

    def left_out(self, shapes: Sequence[tuple[int, ...] | None]) -> tuple[object, ...]:
        rest: list[tuple[object, ...] | None] = list(shapes)
        for number, axis in self.of_inputs:
            if shape := rest[number]:
                rest[number] = (*shape[:axis], None, *shape[axis + 1 :])
        return tuple(rest)

    def reopened(self, sized: Signature, ranged: Signature) -> Signature:
        """`sized`, with those axes as `ranged` names them."""
        inputs = list(sized.inputs)
        for number, axis in self.of_inputs:
            shape = list(inputs[number].shape)
            shape[axis] = ranged.inputs[number].shape[axis]
            inputs[number] = replace(inputs[number], shape=tuple(shape))
        return replace(sized, inputs=tuple(inputs))
