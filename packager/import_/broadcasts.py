"""Broadcasting that only a run can decide."""

from __future__ import annotations

from collections.abc import Sequence

from packager.import_.builder import GraphBuilder
from packager.import_.call import Item, OperatorCall
from packager.ir import sizes
from packager.ir.graph import Value
from packager.topi.operators.computed import STRETCHED
from packager.topi.registry import OPERATORS, Kind, Trait


def _broadcasts(op: str) -> bool:
    """By numpy's rule. Weights and scales go along an axis of their own instead."""
    if (entry := OPERATORS.get(op)) is None or entry.kind is not Kind.ELEMENTWISE:
        return False
    traits = entry.traits if isinstance(entry.traits, Trait) else entry.traits({})
    return not traits & (Trait.WEIGHTS | Trait.QUANTIZED)


def stretched(call: OperatorCall, inputs: Sequence[Item]) -> Sequence[Item]:
    """An elementwise operator's inputs. A measured extent may be 1, or else the others' own."""
    if not (call.builder.measurements.found and _broadcasts(call.op)):
        return inputs
    shapes = [item.shape for item in inputs if isinstance(item, Value)]
    wanted = {
        axis: shape[axis]
        for shape in shapes
        for axis in range(-len(shape), 0)
        if shape[axis] != 1 and not sizes.measured_in(shape[axis])
    }

    def stretch(x: Value) -> Value:
        for axis in range(-len(x.shape), 0):
            own = x.shape[axis]
            if axis in wanted and sizes.measured_in(own) and sizes.equal(own, 1) is not False:
                x = call.emit(STRETCHED, x, axis=len(x.shape) + axis, extent=wanted[axis])
        return x

    return [stretch(item) if isinstance(item, Value) else item for item in inputs]


def ignores_rank(builder: GraphBuilder, op: str, inputs: Sequence[object]) -> bool:
    """Whether a node gives the same, however many leading axes of 1 its loose inputs have."""
    values = [item for item in inputs if isinstance(item, Value)]
    sure = [value for value in values if value not in builder.loose_ranks]
    if op == "CastLike":
        return sure[:1] == values[:1]
    rank = max((len(value.shape) for value in sure), default=-1)
    return _broadcasts(op) and all(len(value.shape) <= rank for value in values)
