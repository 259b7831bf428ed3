"""The sizes at which `verify` tries a variant with ranges."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from packager.runtime.manifest import states_of
from packager.runtime.ranges import Dimension, Ranges
from packager.support.history import earlier_sizes
from packager.support.run_sizes import nearest_sizes, usual_sizes

_VECTOR_WIDTHS = (4, 8, 16)  # floats, in any CPU's register
_MOST_EDGES = 18  # sizes of a dimension
_MOST_CORNERS = 6  # with one dimension at its top and the others at their bottom
_EARLIER_RUNS = 3  # for a state of a fixed size


@dataclass(frozen=True)
class Trial:
    sizes: Mapping[str, int]
    earlier: Sequence[Mapping[str, int]] = ()  # of the runs before it, which fill the state


def trials(variant: Mapping[str, Any], given: Mapping[str, int]) -> list[Trial]:
    ranges, found = Ranges.of(variant), list[Trial]()
    for wanted in _trial_sizes(variant, given):
        earlier, sizes = earlier_sizes(ranges, wanted, given)
        if states_of(variant) and not ranges.growing:
            earlier = [sizes] * _EARLIER_RUNS
        if ranges.allows(sizes) and all(sizes != each.sizes for each in found):
            found.append(Trial(sizes, earlier))
    return found


def _trial_sizes(variant: Mapping[str, Any], given: Mapping[str, int]) -> list[dict[str, int]]:
    """The typical ones first, then the ends of the ranges, then sizes around the edges of tiles.

    The dimensions go through their edges side by side, since all combinations would be too many.
    """
    ranges = Ranges.of(variant)
    found = [usual_sizes(ranges, given)]
    free = [each for each in ranges.dimensions if each.name not in given]
    if not free:
        return found
    low, high = {d.name: d.low for d in free}, {d.name: d.high for d in free}
    wanted = [low, high, *(low | {each.name: each.high} for each in free[:_MOST_CORNERS])]
    tiles = _tile_sizes(variant)
    edges = {each.name: _edges(each, tiles) for each in free}
    wanted += (
        # Shifted, so that an image is not always square.
        {name: own[(step + shift) % len(own)] for shift, (name, own) in enumerate(edges.items())}
        for step in range(max(map(len, edges.values())))
    )
    for each in wanted:
        if (sizes := nearest_sizes(ranges, low | each | dict(given), given)) and sizes not in found:
            found.append(sizes)
    return found


def _tile_sizes(variant: Mapping[str, Any]) -> list[int]:
    """Any knob may be one. The most used come first."""
    knobs = (value for node in variant["nodes"] for value in node["schedule"].values())
    counts = Counter(value for value in knobs if isinstance(value, int) and value > 1)
    return list(dict.fromkeys([*_VECTOR_WIDTHS[::-1], *(size for size, _ in counts.most_common())]))


def _edges(dimension: Dimension, tiles: list[int]) -> list[int]:
    """Where a model takes only every 32nd size, its smallest tensors grow by one with each."""
    low, high, step = dimension.low, dimension.high, dimension.period
    step = step if step < high - low else 1
    sizes = (
        edge + side * step
        for tile in tiles
        for edge in [(low // (tile * step) + 1) * tile * step]
        for side in (-1, 0, 1)
    )
    inner = dict.fromkeys(size for size in (low + step, *sizes) if low < size < high)
    return list(inner)[:_MOST_EDGES] or [low, high]
