"""Every way to compute one workload, across its algorithms, numbered."""

from __future__ import annotations

from dataclasses import fields
from functools import cached_property
from typing import Any

import numpy as np

from packager.target import Target
from packager.topi.selection import Choice, candidates
from packager.topi.template import Template
from packager.topi.workload import Workload
from packager.tune.records import Candidate


def candidate_of(choice: Choice) -> Candidate:
    assert choice.template is not None
    names = sorted(knob.name for knob in fields(choice.schedule))
    knobs = tuple((name, int(getattr(choice.schedule, name))) for name in names)
    return Candidate(choice.algorithm, choice.template.version, knobs)


class ScheduleSpace:
    """A point is a schedule's number. Equal schedules are one point."""

    def __init__(self, workload: Workload, target: Target) -> None:
        self.templates: dict[str, Template[Any]] = {
            template.algorithm: template for template in candidates(workload, target)
        }
        choices = (
            Choice(workload, template, schedule)
            for template in self.templates.values()
            for schedule in template.space()
        )
        distinct = {candidate_of(choice): choice for choice in choices}
        self.candidates, self.choices = list(distinct), list(distinct.values())
        self.points = {candidate: point for point, candidate in enumerate(distinct)}
        self._neighbours: dict[int, list[int]] = {}

    def __len__(self) -> int:
        return len(self.choices)

    @cached_property
    def knob_names(self) -> dict[str, list[str]]:
        """By algorithm."""
        examples = {candidate.algorithm: candidate for candidate in self.candidates}
        return {name: [knob for knob, _ in example.knobs] for name, example in examples.items()}

    @cached_property
    def estimates(self) -> np.ndarray:
        """The templates' own, in cycles."""
        cycles = [self.templates[c.algorithm].cycles(c.schedule) for c in self.choices]
        return np.maximum(np.array(cycles, np.float64), 1.0)

    @cached_property
    def algorithm_defaults(self) -> list[int]:
        """The point that each algorithm would take by default, most promising first."""
        best = (int(among[self.estimates[among].argmin()]) for among in self._members.values())
        return sorted(best, key=lambda point: self.estimates[point])

    def neighbours(self, point: int) -> list[int]:
        """The nearest points with one knob turned up or down, or with another algorithm.

        Knobs constrain each other, so the others move too if they have to.
        """
        if point not in self._neighbours:
            offsets = self._coordinates - self._coordinates[point]
            distances = np.nansum(np.abs(offsets), axis=1)
            own = self._members[self.candidates[point].algorithm]
            sides = [
                own[sign * offsets[own, knob] > 0]
                for knob in range(offsets.shape[1])
                for sign in (-1, 1)
            ]
            sides += [among for among in self._members.values() if among is not own]
            nearest = (int(side[distances[side].argmin()]) for side in sides if side.size)
            self._neighbours[point] = list(dict.fromkeys(nearest))
        return self._neighbours[point]

    @cached_property
    def _members(self) -> dict[str, np.ndarray]:
        algorithms = np.array([candidate.algorithm for candidate in self.candidates])
        return {name: np.flatnonzero(algorithms == name) for name in self.knob_names}

    @cached_property
    def _coordinates(self) -> np.ndarray:
        """On a scale that is logarithmic, as sizes are. NaN where an algorithm lacks a knob."""
        names = sorted({name for names in self.knob_names.values() for name in names})
        schedules = (dict(candidate.knobs) for candidate in self.candidates)
        values = [[schedule.get(name, np.nan) for name in names] for schedule in schedules]
        return np.arcsinh(np.array(values, np.float64))
