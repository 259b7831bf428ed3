"""Sizes at which a command can run a variant with ranges, and its graph.json at such sizes."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from packager.errors import PackagerError, quote
from packager.runtime.manifest import describe_dim
from packager.runtime.ranges import Dimension, Ranges

_STEPS = 64  # from the sizes that are wanted down to the least
_MOST_MOVES = 4096  # of one dimension


def typical_sizes(ranges: Ranges) -> dict[str, int]:
    """The model may not take them together."""
    return {each.name: each.typical for each in ranges.dimensions}


def usual_sizes(ranges: Ranges, given: Mapping[str, int]) -> dict[str, int]:
    """Those given, and the typical ones for the rest, or the nearest that the model takes."""
    for each in ranges.dimensions:
        if each.name in given and not each.allows(given[each.name]):
            raise PackagerError(
                f"the bundle was not built for {describe_dim({each.name: given[each.name]})}\n"
                f"  {quote(each.name)} must be {each.allowed}"
            )
    wanted = typical_sizes(ranges) | dict(given)
    if (sizes := nearest_sizes(ranges, wanted, given)) is None:
        alone = (replace(ranges, requirements=[each]) for each in ranges.requirements)
        reason = next(each.requirements[0]["reason"] for each in alone if not each.allows(wanted))
        raise PackagerError(
            f"the model does not take {describe_dim(wanted)}: {reason}\n"
            "  give other sizes with --dim"
        )
    return sizes


def nearest_sizes(
    ranges: Ranges, wanted: Mapping[str, int], kept: Collection[str]
) -> dict[str, int] | None:
    """Sizes that the model takes together, with those in `kept` unchanged, if any are found."""
    free = [each for each in ranges.dimensions if each.name not in kept]

    def lowered(step: int) -> dict[str, int]:
        return dict(wanted) | {
            each.name: next(_around(each, size - (size - each.low) * step // _STEPS), size)
            for each in free
            for size in [wanted[each.name]]
        }

    start = lowered(0)

    def moved(dimensions: Iterable[Dimension]) -> Iterator[dict[str, int]]:
        for each in dimensions:
            for size in itertools.islice(_around(each, start[each.name]), _MOST_MOVES):
                yield start | {each.name: size}

    emptier = moved(each for each in free if each.state is not None)
    candidates = itertools.chain(emptier, map(lowered, range(_STEPS + 1)), moved(free))
    return next(filter(ranges.allows, candidates), None)


def _around(dimension: Dimension, size: int) -> Iterator[int]:
    """The sizes that it takes, nearest first."""
    for distance in range(max(size - dimension.low, dimension.high - size) + 1):
        yield from filter(dimension.allows, dict.fromkeys((size + distance, size - distance)))


def fixed_at(variant: Mapping[str, Any], sizes: Mapping[str, int]) -> Mapping[str, Any]:
    """With a number for each extent, stride and offset. Flops stay those of the typical sizes."""
    if not (ranges := Ranges.of(variant)).dimensions:
        return variant

    def number(value: Any) -> Any:
        return (
            list(map(number, value)) if isinstance(value, list) else ranges.evaluate(value, sizes)
        )

    def fixed(key: str, *fields: str) -> list[dict[str, Any]]:
        return [
            each | {field: number(each[field]) for field in fields if field in each}
            for each in variant.get(key) or ()
        ]

    return {
        **variant,
        **{key: fixed(key, "shape") for key in ("inputs", "outputs")},
        "states": fixed("states", "shape", "length"),
        "nodes": fixed("nodes", "output_shape"),
        "tensors": fixed("tensors", "shape", "strides", "offset"),
    }
