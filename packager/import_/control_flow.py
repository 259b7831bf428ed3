"""If, Loop and Scan. A branch is chosen and a loop unrolled, so the graph has no control flow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np

from packager.errors import PackagerError
from packager.import_.bodies import Body
from packager.import_.call import Item, OperatorCall, Tensors, handles, tensors
from packager.import_.refusals import BlockedError, Refused
from packager.import_.variants import DIVISIONS
from packager.ir.dtype import DType
from packager.ir.graph import Node, Value
from packager.ir.limits import OPEN_TRIPS, TRIPS
from packager.ir.sizes import collect_requirements, demand
from packager.topi.arguments import fixed
from packager.topi.folding import check_constants
from packager.topi.registry import may_fail
from packager.topi.tensor import OperatorError, normalize_axis, require

_SKIPPED = {"If": "its branch is not taken", "Loop": "the loop has stopped"}


@handles("If")
def if_(call: OperatorCall, condition: Value) -> Sequence[Item]:
    branches = call.attrs["then_branch"], call.attrs["else_branch"]
    require(condition.type.size == 1, f"its condition is {condition.type}, not a single bool")
    if call.builder.is_constant(condition):
        return call.run(branches[not call.number(condition, "condition")], (), "")
    return _both_branches(call, condition, branches)


def _both_branches(
    call: OperatorCall, condition: Value, branches: Sequence[Body]
) -> Sequence[Item]:
    """Compute both and select, where the branch that is not taken can do no harm."""
    switch = call.reshape(condition, ())
    outcomes, refused = [], []
    for branch, is_taken in zip(branches, (switch, call.emit("Not", switch)), strict=True):
        try:
            with _predicated(call, is_taken):
                outcomes.append(call.run(branch, (), ""))
        except BlockedError as blocked:
            refused.append(blocked.refused)
    if refused:
        raise BlockedError(Refused(None, tuple(refused)))
    then, otherwise = outcomes
    require(len(then) == len(otherwise), "its branches differ in their number of outputs")
    return _selected(call, switch, then, otherwise)


@contextmanager
def _predicated(call: OperatorCall, condition: Value) -> Iterator[None]:
    """For nodes that every run computes, though they count only where `condition` holds."""
    builder = call.builder
    outer, start = builder.predicate, len(builder.nodes)
    builder.predicate = call.emit("And", outer, condition) if outer else condition
    try:
        with collect_requirements() as needs:
            yield
    finally:
        builder.predicate = outer
    for need in needs:
        if not builder.depends_on_data(condition):  # the condition may be there to avoid them
            reason = f"some sizes do not fit even when {_SKIPPED[call.op]} ({need.reason})"
            raise _needs_constant(call, condition, reason)
        demand(need.condition, need.reason)
    for node in builder.nodes[start:]:
        if _can_fail(call, node):
            reason = f"{node.op} node {node.name!r} could fail when {_SKIPPED[call.op]}"
            raise _needs_constant(call, condition, reason)


def _can_fail(call: OperatorCall, node: Node) -> bool:
    """Run-time checks are about integers. That of a divisor heeds the predicate."""
    if not may_fail(node) or node.op in DIVISIONS:
        return False
    builder = call.builder
    if any(not v.dtype.is_float and not builder.is_constant(v) for v in node.operands):
        return True
    try:
        return not check_constants(node, builder.evaluate, builder.budget)
    except PackagerError:  # the model is not at fault, as the run may never get here
        return True


def _selected(
    call: OperatorCall, switch: Value, chosen: Sequence[Item], otherwise: Sequence[Item]
) -> list[Item]:
    results: list[Item] = []
    parts = "branches" if call.op == "If" else "trips"
    for number, (a, b) in enumerate(zip(chosen, otherwise, strict=True)):
        if not (isinstance(a, Value) and isinstance(b, Value)):
            raise _needs_constant(call, switch, f"its {parts} give sequences or optionals")
        if a.type != b.type:
            name = call.outputs[number] if number < len(call.outputs) else a.name
            reason = f"its {parts} differ in the shape or type of {name!r}"
            raise _needs_constant(call, switch, reason)
        results.append(a if a is b else call.emit("Where", switch, a, b))
    return results


def _needs_constant(call: OperatorCall, condition: Value, reason: str) -> OperatorError:
    return OperatorError(
        f"its condition must be known at build time, as {reason}{call.way_to_fix(condition)}"
    )


@handles("Loop")
def loop(
    call: OperatorCall, limit: Value | None = None, condition: Value | None = None, *initial: Item
) -> Sequence[Item]:
    """The body's condition counts even without a condition input.

    ONNX's text ignores it there, but that is how onnxscript writes `break`.
    """
    body: Body = call.attrs["body"]
    require(len(body.outputs) > len(initial), "its body has too few outputs")
    has_scan_outputs = len(body.outputs) > 1 + len(initial)
    trips = None if limit is None else fixed(call.number(limit, "trip count"))
    is_bounded = trips is not None and trips <= TRIPS.most
    going, state = condition or call.constant(True), list(initial)
    # With a condition that can change, the trip count may be only a bound that is never reached.
    is_counted = (_keeps_condition(body) and _truth(call, going)) or (is_bounded and not condition)
    if is_counted and trips is None:
        raise TRIPS.error("it never ends")
    if is_counted:
        TRIPS.check(trips or 0, "it repeats {} times")

    def trip(number: int) -> list[Item]:
        holds = call.constant(np.ones(going.shape, bool))
        return call.run(body, [call.constant(number, DType.INT64), holds, *state], f"[{number}]")

    rows = []
    running: Value | None = None  # whether the loop gets this far, once only the run can tell
    for number in call.trips(trips or 0) if is_counted else range(TRIPS.most + 1):
        if trips is not None and number >= trips:
            break
        if (goes_on := _truth(call, going)) is False:
            break
        if goes_on is None:
            if has_scan_outputs:
                raise _needs_constant(call, going, "it decides the size of its scan outputs")
            if not is_bounded:
                raise _needs_constant(call, going, f"it has no trip count of up to {TRIPS}")
            switch = call.reshape(going, ())
            running = call.emit("And", running, switch) if running else switch
        TRIPS.check(number + 1, "it repeats {} times or more")
        call.builder.open_trips += not is_counted
        OPEN_TRIPS.check(call.builder.open_trips, "with it, loops repeat {} times or more")
        with _predicated(call, running) if running else nullcontext():
            results = trip(number)
        (going,), carried = tensors(results[:1], "conditions"), results[1 : 1 + len(state)]
        state = _selected(call, running, carried, state) if running else carried
        rows.append(tensors(results[1 + len(state) :], "scan outputs"))
    if rows or not has_scan_outputs:
        return [*state, *(call.stack(column, 0) for column in zip(*rows, strict=True))]
    samples = tensors(trip(0)[1 + len(state) :], "scan outputs")
    return [*state, *(_stack_of_none(call, sample, 0) for sample in samples)]


def _truth(call: OperatorCall, condition: Value) -> bool | None:
    """None if only the run can tell."""
    is_bool = condition.type.size == 1 and condition.dtype is DType.BOOL
    require(is_bool, f"its condition is {condition.type}, not a single bool")
    known = call.builder.evaluate(condition)
    return None if known is None else bool(known.item())


def _keeps_condition(body: Body) -> bool:
    """Whether a Loop's body hands its condition on as it came, as that of a `for` does."""
    copies = set(body.inputs[1:2])
    for node in (each.proto for each in body.nodes):
        if node.op_type == "Identity" and not copies.isdisjoint(node.input):
            copies.update(node.output)
    return body.outputs[0] in copies


def _stack_of_none(call: OperatorCall, sample: Value, axis: int) -> Value:
    """What a loop that never runs has collected. A trip that is thrown away gives the `sample`."""
    shape = list(sample.shape)
    shape.insert(normalize_axis(axis, len(shape) + 1), 0)
    return call.fill(call.constant(0, sample.dtype), shape)


@handles("Scan")
def scan(call: OperatorCall, *inputs: Value | None) -> Sequence[Item]:
    if call.opset >= 9:
        return _scan(call, tensors(inputs, "inputs"))
    # Before opset 9, every input and output has a batch axis in front.
    lengths, batched = inputs[0], tensors(inputs[1:], "inputs")
    sizes = {tuple(map(fixed, value.shape[:1])) for value in batched}
    require(len(sizes) == 1 and sizes.isdisjoint([(), (0,)]), "its inputs need one batch size")
    require(len(batched[-1].shape) > 1, "its inputs need an axis to scan")
    is_whole = (
        lengths is None or (call.known(lengths, "lengths") == fixed(batched[-1].shape[1])).all()
    )
    require(is_whole, "its sequences must all have their full length")
    items = list(zip(*(call.unstack(value, 0) for value in batched), strict=True))
    results = [_scan(call, items[number]) for number in call.trips(len(items))]
    return [call.stack(column, 0) for column in zip(*results, strict=True)]


def _scan(call: OperatorCall, inputs: Tensors) -> Tensors:
    body: Body = call.attrs["body"]
    carried = len(inputs) - call.attrs["num_scan_inputs"]
    require(0 <= carried < len(inputs), "its num_scan_inputs does not fit its inputs")
    require(len(body.outputs) >= carried, "its body has too few outputs")
    state, scanned = inputs[:carried], inputs[carried:]

    def settings(name: str, length: int) -> Sequence[int]:
        given: Sequence[int] = call.attrs.get(name) or [0] * length
        require(len(given) == length, f"its {name} must have {length} entries")
        return given

    axes = [
        normalize_axis(axis, len(x.shape))
        for x, axis in zip(scanned, settings("scan_input_axes", len(scanned)), strict=True)
    ]
    lengths = {fixed(x.shape[axis]) for x, axis in zip(scanned, axes, strict=True)}
    require(len(lengths) == 1, "its inputs differ in length")
    TRIPS.check(max(lengths), "it repeats {} times")
    output_axes = settings("scan_output_axes", len(body.outputs) - carried)
    if not max(lengths):
        blanks = [
            call.fill(call.constant(0, x.dtype), x.shape[:axis] + x.shape[axis + 1 :])
            for x, axis in zip(scanned, axes, strict=True)
        ]
        samples = tensors(call.run(body, [*state, *blanks], "")[carried:], "results")
        pairs = zip(samples, output_axes, strict=True)
        return (*state, *(_stack_of_none(call, sample, axis) for sample, axis in pairs))
    backwards = settings("scan_input_directions" if call.opset >= 9 else "directions", len(scanned))
    columns = [
        call.unstack(x, axis)[:: -1 if flag else 1]
        for x, axis, flag in zip(scanned, axes, backwards, strict=True)
    ]
    rows = []
    for number in call.trips(max(lengths)):
        row = [column[number] for column in columns]
        results = tensors(call.run(body, [*state, *row], f"[{number}]"), "results")
        state = results[:carried]
        rows.append(results[carried:])
    backwards = settings("scan_output_directions", len(output_axes))
    collected = zip(zip(*rows, strict=True), output_axes, backwards, strict=True)
    return (*state, *(call.stack(c[:: -1 if flag else 1], axis) for c, axis, flag in collected))
