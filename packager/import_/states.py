"""Makes states of paired inputs and outputs, once their shapes are known."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace

import onnx

from packager.errors import PackagerError, escape, quote
from packager.import_.inputs import UNNAMED, Bindings, Shape, declared_shape, fed_inputs
from packager.import_.ranges import Ranges
from packager.import_.state_names import decoder_patterns, pair_names, state_flags
from packager.ir import sizes
from packager.ir.graph import Graph, State, Value
from packager.ir.sizes import Dimension
from packager.topi.registry import is_copy

_USUAL_RANGE = "0..2048"
_NEXT_RUN = "a state's output is the next run's input"


def state_pairs(graph: onnx.GraphProto, bindings: Bindings) -> dict[str, str]:
    """Each state's output by its input."""
    pairs = pair_names(bindings.state, *_port_names(graph, bindings))
    if fixed := next((name for name in pairs if name in bindings.const), None):
        raise PackagerError(f"--const fixes {quote(fixed)}, which --state carries\n  give only one")
    return pairs


def guess_patterns(graph: onnx.GraphProto, bindings: Bindings) -> dict[str, str]:
    """For a model that looks like a decoder, and was given no state."""
    patterns = {} if bindings.state else decoder_patterns(*_port_names(graph, bindings))
    try:
        return patterns if state_pairs(graph, replace(bindings, state=patterns)) else {}
    except PackagerError:
        return {}


def _port_names(graph: onnx.GraphProto, bindings: Bindings) -> tuple[list[str], dict[str, None]]:
    outputs = dict.fromkeys((*(info.name for info in graph.output), *bindings.output_names))
    return [info.name for info in fed_inputs(graph)], outputs


def with_states(
    graph: Graph, pairs: Mapping[str, str], model: onnx.GraphProto, ranges: Ranges
) -> Graph:
    """Raises if an output could not be its input in the next run."""
    inputs, producers = {value.name: value for value in graph.inputs}, graph.producers()
    declared = {info.name: declared_shape(info) for info in model.input}
    outputs = dict(graph.outputs)
    states = []
    for name, output in pairs.items():
        # So that the passes and the plan see a Concat that an exporter put a copy behind.
        while (node := producers.get(outputs[output])) and is_copy(node):
            outputs[output] = node.operands[0]
        states.append(_state(inputs[name], output, outputs[output], declared[name], ranges))
    needs = (
        *graph.requirements,
        *(n for each in states for n in _room(each, outputs[each.output])),
    )
    graph = replace(graph, outputs=outputs, states=tuple(states), requirements=needs)
    graph = graph.rewritten(graph.nodes)
    if not graph.returned_outputs:
        raise PackagerError(
            "--state takes all the model's outputs, so a run would give nothing\n"
            "  add another with --output-names"
        )
    _check_dimensions(graph)
    return graph


def _room(state: State, new: Value) -> Iterator[sizes.Requirement]:
    """A length that depends on the data cannot be checked before the run."""
    if state.axis is not None and sizes.measured_in(length := new.shape[state.axis]):
        reason = (
            f"the state would overflow: {quote(state.input.name)} holds at most {state.capacity}"
        )
        yield sizes.Requirement(sizes.Condition(state.capacity - length), reason)


def _state(past: Value, output: str, new: Value, declared: Shape | None, ranges: Ranges) -> State:
    def refusal(fix: str) -> PackagerError:
        return PackagerError(
            f"--state pairs input {quote(past.name)}, which is {past.type}, with output "
            f"{quote(output)}, which is {new.type}\n  {fix}"
        )

    if past.dtype != new.dtype or len(past.shape) != len(new.shape):
        raise refusal(f"{_NEXT_RUN}, so the two need one type and rank")
    changing = [axis for axis, n in enumerate(past.shape) if n != new.shape[axis]]
    if not changing:
        return State(past, output)
    axis = changing[0]
    if len(changing) > 1 or isinstance(declared[axis] if declared else UNNAMED, int):
        raise refusal(f"{_NEXT_RUN}, so the two may differ only along one open axis")
    dimension = _as_dimension(past.shape[axis], ranges)
    if dimension is None or ranges.given(dimension).low:
        flag = _range_flag(past, axis, declared)
        raise refusal(f"axis {axis} starts empty and grows, so give its capacity, as in {flag}")
    if dimension.low:
        raise refusal(f"a state starts empty, and then {ranges.reason(dimension)}")
    return State(past, output, axis, ranges.given(dimension).high)


def _as_dimension(size: int, ranges: Ranges) -> Dimension | None:
    return next((each for each in ranges.dimensions if each.size == size), None)


def _range_flag(past: Value, axis: int, declared: Shape | None) -> str:
    if declared and declared[axis] != UNNAMED:
        return escape(shlex.join(["--dim", f"{declared[axis]}={_USUAL_RANGE}"]))
    shape = [_USUAL_RANGE if n == axis else str(sizes.upper(s)) for n, s in enumerate(past.shape)]
    return escape(shlex.join(["--input-shapes", f"{past.name}:[{','.join(shape)}]"]))


def _check_dimensions(graph: Graph) -> None:
    """A run learns each from a state that grows along it, or else from an input."""
    growing: dict[Dimension, tuple[State, int]] = {}
    for state in graph.states:
        if state.axis is not None:
            (dimension,) = sizes.dimensions_in(state.input.shape[state.axis])
            length = graph.outputs[state.output].shape[state.axis]
            first, expected = growing.setdefault(dimension, (state, length))
            if length != expected:
                raise PackagerError(
                    f"{quote(dimension.name)} would become {expected} in {quote(first.output)}, "
                    f"but {length} in {quote(state.output)}\n"
                    "  export the model with a dimension for each length"
                )
    known = {n for value in graph.fed_inputs for n in value.shape}
    for state in graph.states:
        kept = [n for axis, n in enumerate(state.input.shape) if axis != state.axis]
        for each in sizes.dimensions_in(kept):
            if each in growing:
                raise PackagerError(
                    f"{quote(each.name)} grows in {quote(growing[each][0].output)}, but not in "
                    f"{quote(state.output)}\n  leave that one out of --state"
                )
            if each.size not in known:
                raise PackagerError(
                    f"only the state has an axis of the size {quote(each.name)}, and it does not "
                    "grow, so a run could not tell it\n  give it one size"
                )


def state_hint(
    graph: Graph, model: onnx.GraphProto, bindings: Bindings, ranges: Ranges
) -> str | None:
    """For a decoder that is built without its state."""
    patterns = guess_patterns(model, bindings)
    pairs = state_pairs(model, replace(bindings, state=patterns))
    inputs = {value.name: value for value in graph.inputs}
    if not pairs or not (pairs.keys() <= inputs.keys() and {*pairs.values()} <= {*graph.outputs}):
        return None
    fix = f"to keep it in the bundle, add {state_flags(patterns)}"
    try:
        with_states(graph, pairs, model, ranges)
    except PackagerError:
        info = next(info for info in model.input if info.name in pairs)
        past, new, declared = (
            inputs[info.name],
            graph.outputs[pairs[info.name]],
            declared_shape(info),
        )
        axes = zip(past.shape, new.shape, declared or (), strict=False)
        open_ = [n for n, (a, b, name) in enumerate(axes) if a != b and isinstance(name, str)]
        if len(open_) != 1 or sizes.lower(past.shape[open_[0]]) == 0 != past.shape[open_[0]]:
            return None  # no range would help
        fix += f", and give its length as {_range_flag(past, open_[0], declared)}"
    return f"the model looks like a decoder, whose KV cache each run would copy in and out\n  {fix}"
