"""Further schedules of one kernel, for the runs that its main schedule serves badly.

That one is for the typical sizes on a few threads. A run takes the first version that applies. All
read the same packed weights, and those for other thread counts also round as the main one does.
"""

from __future__ import annotations

import itertools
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
_LARGER_WITH_STATE = (*_LARGER, 256)  # the typical run may be a token, and the largest a prompt
_FEW_ROWS = 3  # that the version for one row serves
_SIZED_GAIN = 1.2
_FORGONE = 0.05  # of a model's time at such sizes, by the versions that are not worth their code


@dataclass(frozen=True)
class Version:
    choice: Choice
    applies: int = 1  # a size that is 1 or 0
    min_threads: int = 1


def other_versions(
    mains: Sequence[tuple[Choice, int]], target: Target, *, has_state: bool, has_threads: bool
) -> list[list[Version]]:
    """For each of a model's kernels, given with its number of calls."""
    single = (_for_one_row(main, target) if has_state else None for main, _ in mains)
    larger_scales = _LARGER_WITH_STATE if has_state else _LARGER
    smaller, larger = (_for_sizes(mains, target, scales) for scales in (_SMALLER, larger_scales))
    wide = (
        _for_many_threads(m, m.template) if m.template and has_threads else None for m, _ in mains
    )
    # Sizes first: the versions for threads round as the main schedule does, and these need not.
    return [
        [*filter(None, each), *_for_one_thread(main)]
        for (main, _), *each in zip(mains, single, smaller, larger, wide, strict=True)
    ]


def _elements(main: Choice) -> int:
    return main.workload.outputs[0].type.size


def _may_vary_by_threads(main: Choice, template: Template[Any]) -> bool:
    """A tuned schedule is for the thread count that the user asked for."""
    return main.source != "tuned" and template.cycles(main.schedule) >= _MIN_SHARED_CYCLES


def _rounding_alike(main: Choice, template: Template[Any]) -> Iterator[Any]:
    rounding = template.rounding(main.schedule)
    return (each for each in template.space() if template.rounding(each) == rounding)


def _for_many_threads(main: Choice, template: Template[Any]) -> Version | None:
    def cycles(schedule: Any, threads: Mapping[int, float]) -> float:
        return template.on_threads(threads).cycles(schedule)

    if not _may_vary_by_threads(main, template):
        return None
    wide = template.on_threads(_MANY_THREADS)
    best = min(_rounding_alike(main, template), key=wide.cycles)
    if wide.cycles(main.schedule) < _WIDE_GAIN * wide.cycles(best):
        return None
    wins = (n for n in _THREAD_STEPS if cycles(best, {n: 1}) < cycles(main.schedule, {n: 1}))
    applies = sizes.indicator(_elements(main) <= _WIDE_UP_TO * sizes.typical(_elements(main)))
    return Version(replace(main, schedule=best), applies, next(wins))


def _for_one_thread(main: Choice) -> list[Version]:
    """After the main schedule again, which keeps the runs on more."""
    template = main.template
    if not (template and template.tasks_repeat_work and _may_vary_by_threads(main, template)):
        return []
    alone = template.on_threads({1: 1})
    best = min(_rounding_alike(main, template), key=alone.cycles)
    if alone.cycles(main.schedule) < _WIDE_GAIN * alone.cycles(best):
        return []
    return [Version(main, min_threads=2), Version(replace(main, schedule=best))]


def _for_one_row(main: Choice, target: Target) -> Version | None:
    """Most runs of a model with state are of one token, whatever the typical size."""
    rows = main.template.ranged.rows if main.template else None
    if rows is None or sizes.typical(rows) <= _FEW_ROWS or sizes.lower(rows) > _FEW_ROWS:
        return None
    point = _scaled(main, rows, 0)
    best = _Point.of(main, target, point).best if _is_valid(main, point) else None
    return Version(best, sizes.indicator(rows <= _FEW_ROWS)) if best else None


def _for_sizes(
    mains: Sequence[tuple[Choice, int]], target: Target, scales: Sequence[float]
) -> list[Version | None]:
    versions: list[Version | None] = [None] * len(mains)
    total, savings = 0.0, []
    for number, (main, calls) in enumerate(mains):
        if not (points := list(_points(main, scales))):
            total += calls * main.template.cycles(main.schedule) if main.template else 0
            continue
        judged = [_Point.of(main, target, points[-1])]
        farthest = judged[0].templates
        total += calls * _cycles(farthest, main)
        if judged[0].slowdown(main) <= _SIZED_GAIN:
            continue
        judged[:0] = (_Point.of(main, target, point) for point in points[:-1])
        if version := _for_points(main, judged, is_smaller=scales[0] < 1):
            saved = _cycles(farthest, main) - _cycles(farthest, version.choice)
            savings.append((calls * saved, number, version))
    forgone = 0.0
    for saved, number, version in sorted(savings, key=lambda each: each[:2]):
        forgone += max(saved, 0)
        if forgone > _FORGONE * total:
            versions[number] = version
    return versions


def _for_points(main: Choice, judged: Sequence[_Point], *, is_smaller: bool) -> Version | None:
    elements = _elements(main)
    poor = list(itertools.dropwhile(lambda point: point.slowdown(main) <= _SIZED_GAIN, judged))
    bests = (point.best for point in poor if point.best)
    choice = min(bests, key=lambda each: max(point.slowdown(each) for point in poor))
    # It takes over halfway to the first size at which it is faster.
    wins = (n for n, point in enumerate(judged) if point.slowdown(choice) < point.slowdown(main))
    if (first := next(wins, None)) is None:
        return None
    served = [sizes.typical(elements), *(point.elements for point in judged)]
    edge = math.isqrt(served[first] * served[first + 1])
    applies = sizes.indicator(elements <= edge if is_smaller else elements > edge)
    return Version(choice, applies)


@dataclass(frozen=True)
class _Point:
    """A workload at one set of sizes."""

    elements: int
    templates: Mapping[str, Template[Any]]
    best: Choice | None

    @staticmethod
    def of(main: Choice, target: Target, given: Mapping[int, int]) -> _Point:
        templates = {
            each.algorithm: each
            for each in candidates(main.workload.at(given), target)
            if isinstance(each, type(main.template)) or isinstance(main.template, type(each))
        }
        options = (Choice(main.workload, t, each) for t in templates.values() for each in t.space())
        best = min(options, key=lambda option: _cycles(templates, option), default=None)
        return _Point(sizes.at(_elements(main), given), templates, best)

    def slowdown(self, choice: Choice) -> float:
        return _cycles(self.templates, choice) / _cycles(self.templates, self.best or choice)


def _cycles(templates: Mapping[str, Template[Any]], choice: Choice) -> float:
    return max(templates[choice.algorithm].cycles(choice.schedule), 1)


def _points(main: Choice, scales: Sequence[float]) -> Iterator[dict[int, int]]:
    """Sizes of the dimensions at which the output has about these multiples of its typical size."""
    elements = _elements(main)
    seen = {0, sizes.typical(elements)}
    for scale in scales if main.template and sizes.is_ranged(elements) else ():
        point = _scaled(main, elements, scale)
        if sizes.at(elements, point) not in seen and _is_valid(main, point):
            seen.add(sizes.at(elements, point))
            yield point


def _scaled(main: Choice, size: int, scale: float) -> dict[int, int]:
    """Sizes of the dimensions at which `size` is about that multiple of its typical value."""
    own = sizes.dimensions_in(size)
    free = sum(each.typical != (max(each.low, 1) if scale < 1 else each.high) for each in own)
    share = scale ** (1 / max(free, 1))
    return {
        each.index: each.nearest(each.typical * (share if each in own else 1))
        for each in main.workload.dimensions
    }


def _is_valid(main: Choice, point: Mapping[int, int]) -> bool:
    """Not so if it breaks a requirement of several dimensions, or leaves a tensor empty."""
    fixed = main.workload.at(point)
    try:
        fixed.define()
    except PackagerError:
        return False
    return all(each.type.size > 0 for each in fixed.inputs)
