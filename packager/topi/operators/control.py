"""The nodes of measured sizes and of control flow. `packager.plan.control` makes copies of them.

The graph stays one list. A branch or a loop's body is the nodes after its Branch that only its
Merges, or its Repeat, need.
"""

from __future__ import annotations

from collections.abc import Sequence

from packager.ir.dtype import DType
from packager.ir.graph import BRANCH, LOOP_START, MEASURE, MERGE, REPEAT, TensorType
from packager.ir.sizes import Measured
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.memory import View
from packager.topi.arguments import sole_element
from packager.topi.registry import Kind, Trait, operator
from packager.topi.routine import WHOLE_LINES, Write, assign, read, tasks
from packager.topi.tensor import Routine, Tensor

STORE_ROW = "StoreRow"
_FLOW = Trait.PLANNED | Trait.CONTROL


def planned(*types: TensorType) -> Routine:
    return Routine(types, lambda *_: None)


@operator(MEASURE, kind=Kind.OPAQUE, traits=Trait.PLANNED)
def measure(size: Tensor, *, dimension: Measured, within: Sequence[int]) -> Routine:
    """From here on, the dimension is that number.

    It runs only if each size in `within` is 1. Otherwise the dimension is its least.
    """
    return planned(size.type)


@operator(BRANCH, kind=Kind.OPAQUE, traits=_FLOW)
def branch() -> Routine:
    """Marks where a branch or a loop's body starts, so that nothing is merged across it."""
    return planned(TensorType(DType.BOOL, ()))


@operator(MERGE, kind=Kind.OPAQUE, traits=_FLOW)
def merge(*results: Tensor, taken: Sequence[int], shape: Sequence[int]) -> Routine:
    """The one of the branches' results whose size in `taken` is 1."""
    return planned(TensorType(results[0].dtype, tuple(shape)))


@operator(LOOP_START, kind=Kind.OPAQUE, traits=_FLOW)
def loop_start(*initial: Tensor, shapes: Sequence[Sequence[int]]) -> Routine:
    """Gives the loop's variables, as each trip finds them. The last counts the trips."""
    pairs = zip(initial, shapes, strict=True)
    return planned(*(TensorType(x.dtype, tuple(shape)) for x, shape in pairs))


@operator(REPEAT, kind=Kind.OPAQUE, traits=_FLOW)
def repeat(
    *inputs: Tensor,
    variables: int,
    going: int,
    within: Sequence[int],
    stacks: Sequence[Sequence[int]],
    checked: Sequence[int],
) -> Routine:
    """Takes the variables, their next values, and a row of each scan output.

    It goes back to after their LoopStart for as long as `going` is 1. It gives the variables' last
    values, and the scan outputs in the shapes of `stacks`. A value may fill only part of its place.
    Those of the variables in `checked` are known to fit only at the end of a trip.
    """
    rows = zip(inputs[2 * variables :], stacks, strict=True)
    types = (TensorType(row.dtype, tuple(shape)) for row, shape in rows)
    return planned(*(x.type for x in inputs[:variables]), *types)


@operator(STORE_ROW, kind=Kind.OPAQUE)
def store_row(row: Tensor, trip: Tensor, *, shape: Sequence[int]) -> Routine:
    """It leaves the other rows as earlier trips wrote them."""

    def write(k: Kernel, outputs: Sequence[View]) -> None:
        for box in tasks(k, row.shape, row.size, run=WHOLE_LINES):
            at = read(k, e.cast(sole_element(trip, "trip"), DType.INDEX))
            entry = lambda *i, box=box, at=at: Write((at, *box.at(i)), row.stored(box.at(i)))
            assign(k, outputs[0], box.shape, entry)

    return Routine((TensorType(row.dtype, tuple(shape)),), write)
