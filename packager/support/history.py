"""The earlier runs that fill a bundle's state, before the run that a command is after."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from packager.errors import PackagerError
from packager.runtime.expressions import symbols_in
from packager.runtime.manifest import describe_dim, states_of
from packager.runtime.model import Model, freeze_state
from packager.runtime.ranges import Dimension, Ranges
from packager.runtime.signature import is_integral

_LONG_RUNS = 16  # at most, unless the user asks for a length that takes more
_SHORT_RUNS = 3  # at the end, as tokens follow a prompt


def earlier_sizes(
    ranges: Ranges, sizes: Mapping[str, int], given: Collection[str]
) -> tuple[list[dict[str, int]], dict[str, int]]:
    """Those of each run that leads from an empty state to a run at `sizes`, and then its own.

    A state's length that is not `given` is less, if runs cannot add up to it.
    """
    wanted = {each.name: sizes[each.name] for each in ranges.growing}
    is_exact = any(name in given for name in wanted)
    runs = _runs(ranges, sizes, wanted, None if is_exact else _LONG_RUNS)
    reached = lengths_after(ranges, runs[-1]) if runs else dict.fromkeys(wanted, 0)
    if missed := {n: size for n, size in wanted.items() if n in given and reached[n] != size}:
        raise PackagerError(
            f"no runs of the bundle fill its state to {describe_dim(missed)}\n"
            f"  give a length that they add up to, such as {describe_dim(reached)}"
        )
    return runs, {**sizes, **reached}


def _runs(
    ranges: Ranges, sizes: Mapping[str, int], wanted: Mapping[str, int], most: int | None
) -> list[dict[str, int]]:
    runs: list[dict[str, int]] = []
    held, steps = dict.fromkeys(wanted, 0), list(_steps(ranges, sizes))

    def add_first(choices: Sequence[Mapping[str, int]], limits: Mapping[str, int]) -> bool:
        for run in ({**step, **held} for step in choices):
            after = lengths_after(ranges, run)
            is_within = all(held[name] <= after[name] <= limits[name] for name in held)
            if is_within and after != held and ranges.allows(run):
                runs.append(run)
                held.update(after)
                return True
        return False

    least = lengths_after(ranges, {**steps[-1], **held})
    prompt = {name: size - _SHORT_RUNS * least[name] for name, size in wanted.items()}
    while (most is None or len(runs) < most) and add_first(steps, prompt):
        pass
    for _ in range(_SHORT_RUNS):
        add_first(steps[::-1], wanted)
    return runs


def _steps(ranges: Ranges, sizes: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """`sizes`, with the dimensions that add to the state going down from their top."""
    adding = adding_dimensions(ranges)
    for size in range(max((each.high for each in adding), default=1), 0, -1):
        step = {each.name: min(max(size, each.low), each.high) for each in adding}
        if all(each.allows(step[each.name]) for each in adding):
            yield {**sizes, **step}


def adding_dimensions(ranges: Ranges) -> list[Dimension]:
    """Those of the inputs by which a run makes the state longer."""
    read = {symbol for each in ranges.growing for symbol in symbols_in(str(each.length))}
    return [each for each in ranges.dimensions if each.state is None and each.symbol in read]


def lengths_after(ranges: Ranges, sizes: Mapping[str, int]) -> dict[str, int]:
    """Of the state's dimensions, after a run at these sizes."""
    return {each.name: ranges.evaluate(each.length, sizes) for each in ranges.growing}


def states_after(variant: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
    """Their shapes by name, after a run of a variant whose sizes are fixed."""
    return {
        state["name"]: tuple(
            state["length"] if axis == state.get("axis") else extent
            for axis, extent in enumerate(state["shape"])
        )
        for state in states_of(variant)
    }


def unmasked(variant: Mapping[str, Any], feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """With ones in each mask over the state. Fused attention operators take only its sum."""
    ranges, result = Ranges.of(variant), dict(feed)
    for port in variant["inputs"]:
        if is_integral(feed[port["name"]].dtype) and any(map(ranges.follows_state, port["shape"])):
            result[port["name"]] = np.ones_like(feed[port["name"]])
    return result


def replay(model: Model, history: Sequence[Mapping[str, np.ndarray]]) -> None:
    """From then on, each run starts from the state that these leave."""
    model.reset()
    for feed in history:
        model.run(feed)
    freeze_state(model)
