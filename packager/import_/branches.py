"""Branches of which a run takes one, and the Merges of what they give."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from packager.import_.call import Item, OperatorCall
from packager.import_.refusals import BlockedError, Refused
from packager.ir import sizes
from packager.ir.graph import MERGE, Value
from packager.topi.tensor import OperatorError, require


def each_branch(
    call: OperatorCall,
    switch: Value,
    taken: Sequence[int],
    branches: Sequence[Callable[[], Sequence[Item]]],
) -> list[Item]:
    """`taken` has a size for each, of which one is 1 and the others 0. `switch` decides them."""
    outcomes, refused = [], []
    for guard, branch in zip(taken, branches, strict=True):
        try:
            with call.builder.guarded(guard, call.name):
                outcomes.append(branch())
        except BlockedError as blocked:
            refused.append(blocked.refused)
    if refused:
        raise BlockedError(Refused(None, tuple(refused)))
    require(len(set(map(len, outcomes))) == 1, "its branches differ in their number of outputs")
    if (lone := _lone_branch(call, outcomes)) is not None:
        reason = "the nodes after it do not fit the ranks that one of its branches gives"
        require(sizes.equal(taken[lone], 1), f"{reason}, and this run takes that one")
        call.builder.notes.append(
            f"{call.op} node {call.name.rpartition('/')[2]!r}: {reason}\n"
            "  a run that takes that branch fails"
        )
        return list(outcomes[lone])
    columns = zip(call.outputs, zip(*outcomes, strict=True), strict=False)
    return [
        _merged(call.giving(name), switch, taken, each) if name else None for name, each in columns
    ]


def _lone_branch(call: OperatorCall, outcomes: Sequence[Sequence[Item]]) -> int | None:
    """Of branches that differ in rank, the only one with which the model is valid."""
    ranks = {tuple(len(x.shape) for x in each if isinstance(x, Value)) for each in outcomes}
    fitting = [n for n, each in enumerate(outcomes) if len(ranks) > 1 and call.fits(each)]
    return fitting[0] if len(fitting) == 1 else None


def needs_constant(call: OperatorCall, condition: Value, reason: str) -> OperatorError:
    return OperatorError(
        f"its condition must be known at build time, as {reason}{call.way_to_fix(condition)}"
    )


def _merged(call: OperatorCall, switch: Value, taken: Sequence[int], items: Sequence[Item]) -> Item:
    if all(item is items[0] for item in items):
        return items[0]
    values = [item for item in items if isinstance(item, Value)]
    if len(values) < len(items):
        raise needs_constant(call, switch, "its branches give sequences or optionals")
    if len({(value.dtype, len(value.shape)) for value in values}) > 1:
        reason = f"its branches differ in the rank or type of {call.outputs[0]!r}"
        raise needs_constant(call, switch, reason)
    is_alike = len({value.type for value in values}) == 1
    if is_alike and not any(map(call.is_computed, (switch, *values))):  # it may yet be a shape
        return call.emit("Where", call.reshape(switch, ()), *values)
    axes = enumerate(zip(*(value.shape for value in values), strict=True))
    shape = tuple(_merged_extent(call, taken, axis, extents) for axis, extents in axes)
    return call.emit(MERGE, *values, taken=tuple(taken), shape=shape)


def _merged_extent(
    call: OperatorCall, taken: Sequence[int], axis: int, extents: Sequence[int]
) -> int:
    if len(set(extents)) == 1:
        return extents[0]
    size = sum(guard * extent for guard, extent in zip(taken, extents, strict=True))
    dimensions = sizes.dimensions_in(size)
    if len(dimensions) == 1 and dimensions[0].allowed is not None and sizes.typical(size) > 0:
        return sizes.as_factor(size)
    # As a sum, it would have loose bounds.
    most, usual = (max(map(end, extents)) for end in (sizes.upper, sizes.typical))
    value = call.builder.shared(size, lambda: call.sizes(size))
    return call.measure(
        value, f"axis {axis}", most, low=max(min(map(sizes.lower, extents)), 0), typical=usual
    )
