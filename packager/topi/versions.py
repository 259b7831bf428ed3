"""Further schedules of one kernel, for the runs that its main schedule serves badly.

That one is for the typical sizes on a few threads. A run takes the first version that applies. All
read the same packed weights, and those for more threads also round as the main one does.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from packager.errors import PackagerError
from packager.ir import sizes
from packager.target import Target
from packager.topi.selection import Choice, candidates
from packager.topi.template import Template

_MANY_THREADS = {16: 0.5, 64: 0.5}
_THREAD_STEPS = (4, 8, 16, 64)
_MIN_SHARED_CYCLES = 100_000  # less gains nothing from many threads
_WIDE_GAIN = 1.2
_WIDE_UP_TO = 4  # times the typical size: beyond, the main schedule has tasks enough
# Sizes to judge the main schedule at, as multiples of the typical one, going outwards.
_SMALLER, _LARGER = (1 / 4, 1 / 24), (4, 24)
_SIZED_GAIN = 1.2


@dataclass(frozen=True)
class Version:
    choice: Choice
    applies: int = 1  # a size that is 1 or 0
    min_threads: int = 1


def other_versions(main: Choice, target: Target) -> list[Version]:
    if main.template is None or target.gpu:
        return []
    sized = (_for_sizes(main, target, scales) for scales in (_SMALLER, _LARGER))
    # Sizes first: the last version rounds as the main schedule does, and these need not.
    return list(filter(None, (*sized, _for_many_threads(main, main.template))))


def _elements(main: Choice) -> int:
    return main.workload.outputs[0].type.size


def _for_many_threads(main: Choice, template: Template[Any]) -> Version | None:
    def cycles(schedule: Any, threads: Mapping[int, float]) -> float:
        return template.on_threads(threads).cycles(schedule)

    # A tuned schedule is for the thread count that the user asked for.
    if main.source == "tuned" or template.cycles(main.schedule) < _MIN_SHARED_CYCLES:
        return None
    wide, rounding = template.on_threads(_MANY_THREADS), template.rounding(main.schedule)
    alike = (each for each in template.space() if template.rounding(each) == rounding)
    best = min(alike, key=wide.cycles)
    if wide.cycles(main.schedule) < _WIDE_GAIN * wide.cycles(best):
        return None
    wins = (n for n in _THREAD_STEPS if cycles(best, {n: 1}) < cycles(main.schedule, {n: 1}))
    applies = sizes.indicator(_elements(main) <= _WIDE_UP_TO * sizes.typical(_elements(main)))
    return Version(replace(main, schedule=best), applies, next(wins))


def _for_sizes(main: Choice, target: Target, scales: Sequence[float]) -> Version | None:
    elements, served = _elements(main), [sizes.typical(_elements(main))]
    poor: list[tuple[dict[str, Template[Any]], Choice]] = []
    for point in _points(main, scales):
        templates = {
            each.algorithm: each
            for each in candidates(main.workload.at(point), target)
            if isinstance(each, type(main.template)) or isinstance(main.template, type(each))
        }
        options = (Choice(main.workload, t, each) for t in templates.values() for each in t.space())
        best = min(options, key=lambda option: _cycles(templates, option), default=None)
        if best and (poor or _cycles(templates, main) > _SIZED_GAIN * _cycles(templates, best)):
            poor.append((templates, best))
        if len(poor) <= 1:
            served.append(sizes.at(elements, point))
    if not poor:
        return None

    def worst_slowdown(choice: Choice) -> float:
        return max(
            _cycles(templates, choice) / _cycles(templates, best) for templates, best in poor
        )

    edge = math.isqrt(served[-2] * served[-1])
    applies = sizes.indicator(elements <= edge if scales[0] < 1 else elements > edge)
    return Version(min((best for _, best in poor), key=worst_slowdown), applies)


def _cycles(templates: Mapping[str, Template[Any]], choice: Choice) -> float:
    return max(templates[choice.algorithm].cycles(choice.schedule), 1)


def _points(main: Choice, scales: Sequence[float]) -> Iterator[dict[int, int]]:
    """Sizes of the dimensions at which the output has about these multiples of its typical size."""
    elements, dimensions = _elements(main), main.workload.dimensions
    seen = {0, sizes.typical(elements)}
    for scale in scales if sizes.is_ranged(elements) else ():
        free = sum(
            each.typical != (max(each.low, 1) if scale < 1 else each.high) for each in dimensions
        )
        point = {
            each.index: each.nearest(each.typical * scale ** (1 / max(free, 1)))
            for each in dimensions
        }
        if sizes.at(elements, point) not in seen and _is_valid(main, point):
            seen.add(sizes.at(elements, point))
            yield point


def _is_valid(main: Choice, point: Mapping[int, int]) -> bool:
    """Not so if it breaks a requirement of several dimensions, or leaves a tensor empty."""
    fixed = main.workload.at(point)
    try:
        fixed.define()
    except PackagerError:
        return False
    return all(each.type.size > 0 for each in fixed.inputs)
