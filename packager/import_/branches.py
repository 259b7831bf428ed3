"""Branches of which a run takes one, and the Merges of what they give."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from packager.import_.call import Item, OperatorCall
from packager.import_.refusals import BlockedError, Refused, sure_failure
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
    outcomes, refused = {}, {}
    for guard, branch in zip(taken, branches, strict=True):
        try:
            with call.builder.trial(), call.builder.guarded(guard, call.name):
                outcomes[guard] = branch()
        except BlockedError as blocked:
            refused[guard] = blocked.refused
    failures = {guard: why for guard, each in refused.items() if (why := sure_failure(each))}
    if not outcomes or len(failures) < len(refused):
        raise BlockedError(Refused(None, tuple(refused.values())))
    for guard, reason in failures.items():
        rule_out(call, guard, reason)
    counts = set(map(len, outcomes.values()))
    require(len(counts) == 1, "its branches differ in their number of outputs")
    if (lone := _lone_branch(call, outcomes)) is not None:
        rule_out(call, 1 - lone, "the rest of the model does not fit the ranks that it gives")
        return list(outcomes[lone])
    columns = zip(call.outputs, zip(*outcomes.values(), strict=True), strict=False)
    return [
        _merged(call.giving(name), switch, list(outcomes), each) if name else None
        for name, each in columns
    ]


def _lone_branch(call: OperatorCall, outcomes: Mapping[int, Sequence[Item]]) -> int | None:
    """Of branches that differ in rank, the guard of the only one with which the model is valid."""
    ranks = {
        tuple(len(x.shape) for x in each if isinstance(x, Value)) for each in outcomes.values()
    }
    fitting = [n for n, each in outcomes.items() if len(ranks) > 1 and call.fits(each)]
    return fitting[0] if len(fitting) == 1 else None


def as_guard(call: OperatorCall, condition: Value) -> int:
    """A single bool as a size of 1 or 0."""
    known = call.builder.contents(condition)
    guard: int = call.measure(condition, "the condition", 1) if known is None else known.item()
    return guard


def rule_out(call: OperatorCall, guard: int, reason: str) -> None:
    """For a subgraph that is sure to fail. Only a run that gets to it may fail."""
    require(sizes.equal(guard, 0), f"this run needs a subgraph that cannot run: {reason}")
    name = call.name.rpartition("/")[2]  # the same for each call of a function
    call.builder.notes.append(
        f"{call.op} node {name!r} has a subgraph that cannot run: {reason}\n"
        "  a run that needs it fails: check the shapes that the flags give, or correct the model"
    )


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
    ranks, loose = {len(value.shape) for value in values}, call.builder.loose_ranks
    if len(ranks) == len({x.dtype for x in values}) == 1 and loose.keys().isdisjoint(values):
        return _joined(call, switch, taken, values)
    reason = f"its branches differ in the rank or type of {call.outputs[0]!r}"
    refusal = needs_constant(call, switch, reason)
    padded = [call.reshape(x, (1,) * (max(ranks) - len(x.shape)) + x.shape) for x in values]
    if len({value.type for value in padded}) > 1:
        raise refusal
    result = _joined(call, switch, taken, padded)
    loose[result] = f"{call.op} node {call.name!r}: {refusal}"
    return result


def _joined(
    call: OperatorCall, switch: Value, taken: Sequence[int], values: Sequence[Value]
) -> Value:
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
