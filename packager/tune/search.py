"""Decides what to measure next: which task, and which of its schedules."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from packager.tune.cost_models import CostModel
from packager.tune.records import Record, TrialStage
from packager.tune.tasks import Task

_PARENTS = 8  # the best measured schedules, from which each evolution starts
_IMMIGRANTS = 24  # random ones beside them
_SURVIVORS, _CHILDREN, _GENERATIONS = 24, 3, 4
_JITTER = 0.02  # on predictions, so that a batch is not all near-copies of one schedule
_NOVELTY = 0.1  # off a prediction, for each value of a knob that is new to the task
_EXPLORED = 1 / 8  # the share of trials that ignores the cost model
_REAL_GAIN = 0.99  # a smaller step is as likely noise
_DESCEND_AFTER = 16  # trials without a gain
_USUAL_GAIN = 0.15  # expected of an untouched task
_GAIN_HALF_LIFE = 24  # trials, counting those since the last gain twice
_CYCLES_PER_SECOND = 3e9  # until something is measured


class _TaskState:
    """The progress of one task's search."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.ratios: dict[int, float] = {}  # time over the default's; infinite for a failure
        self.claimed: set[int] = set()  # measured, or being measured
        self.best = 1.0
        self.stalled = 0  # trials since the last gain
        self.default_seconds: float | None = None
        self.is_abandoned = False

    def note(self, point: int, ratio: float | None, seconds: float | None) -> None:
        self.claimed.add(point)
        self.ratios[point] = math.inf if ratio is None else ratio
        self.stalled = 0 if self.ratios[point] < self.best * _REAL_GAIN else self.stalled + 1
        self.best = min(self.best, self.ratios[point])
        if ratio and seconds:
            self.default_seconds = seconds / ratio

    def leaders(self, count: int) -> list[int]:
        ratios = {self.task.default: 1.0} | self.ratios
        return sorted(ratios, key=ratios.__getitem__)[:count]


class Search:
    def __init__(
        self,
        tasks: Sequence[Task],
        model: CostModel,
        rng: np.random.Generator,
        early_stopping: int | None = None,
    ) -> None:
        """Goes on from the records that the tasks have."""
        self._model, self._rng, self._early_stopping = model, rng, early_stopping
        self._states = {task: _TaskState(task) for task in tasks}
        for task, state in self._states.items():
            evidence = task.evidence()
            for record in task.records:
                point, ratio = task.space.points[record.candidate], evidence.ratio(record)
                # A default that failed gets another chance, as its task can do nothing without it.
                is_failure = record.ratio is None and point != task.default
                if record.stage is TrialStage.SEARCH and (ratio or is_failure):
                    state.note(point, ratio, record.timing.seconds)

    @property
    def trials(self) -> int:
        return sum(len(state.ratios) for state in self._states.values())

    @property
    def trials_left(self) -> int:
        """If no task found a gain any more."""
        return sum(map(self._remaining, self._states.values()))

    def best_ratio(self, task: Task) -> float:
        """The least time so far, over the default's."""
        return self._states[task].best

    def observe(self, task: Task, record: Record) -> None:
        state, point = self._states[task], task.space.points[record.candidate]
        state.note(point, record.ratio, record.timing.seconds)
        state.is_abandoned |= record.ratio is None and point == task.default
        self._model.learn(record)

    def propose(self, most: int, *, is_ending: bool = False) -> tuple[Task, list[int]] | None:
        """New schedules of the task with the largest expected gain. None if all tasks are over."""
        states = [state for state in self._states.values() if self._remaining(state)]
        if not states:
            return None
        speed = self._cycles_per_second()
        state = max(states, key=lambda state: _expected_gain(state, speed))
        task, count = state.task, min(most, self._remaining(state))
        points: list[int] = []

        def take(offered: Iterable[int], limit: int) -> None:
            for point in offered:
                if len(points) < limit and point not in state.claimed:
                    points.append(point)
                    state.claimed.add(point)

        # Each algorithm's default also lets the log serve an opt level that allows only that one.
        take([task.default, *task.space.algorithm_defaults], count)
        if is_ending or state.stalled >= _DESCEND_AFTER:
            take(self._ranked(task, task.space.neighbours(state.leaders(1)[0])), count)
        if len(points) < count:
            population = self._evolve(state)
            guided = count - self._rng.binomial(count - len(points), _EXPLORED)
            take(_diversified(state, population), guided)
            take(self._rng.permutation(list(population)).tolist(), count)
        take(self._rng.permutation(len(task.space)).tolist(), count)  # when little is left
        return task, points

    def _remaining(self, state: _TaskState) -> int:
        remaining = 0 if state.is_abandoned else len(state.task.space) - len(state.claimed)
        if self._early_stopping is None:
            return remaining
        running = len(state.claimed) - len(state.ratios)
        return max(0, min(remaining, self._early_stopping - state.stalled - running))

    def _cycles_per_second(self) -> float:
        speeds = [
            task.space.estimates[task.default] / state.default_seconds
            for task, state in self._states.items()
            if state.default_seconds
        ]
        return float(statistics.median(speeds or [_CYCLES_PER_SECOND]))

    def _evolve(self, state: _TaskState) -> dict[int, float]:
        """Every schedule that the evolution met, with its score."""
        task, space = state.task, state.task.space
        parents = state.leaders(_PARENTS)
        newcomers = [*parents, *space.algorithm_defaults]
        newcomers += self._rng.integers(len(space), size=_IMMIGRANTS).tolist()
        scores = self._scores(task, newcomers)
        for _ in range(_GENERATIONS):
            survivors = [*parents, *sorted(scores, key=scores.__getitem__)[:_SURVIVORS]]
            children = [self._mutate(task, point) for point in survivors * _CHILDREN]
            scores |= self._scores(task, [child for child in children if child not in scores])
        return scores

    def _mutate(self, task: Task, point: int) -> int:
        for _ in range(self._rng.geometric(0.6)):
            if neighbours := task.space.neighbours(point):
                point = neighbours[self._rng.integers(len(neighbours))]
        return point

    def _scores(self, task: Task, points: Sequence[int]) -> dict[int, float]:
        if not (distinct := list(dict.fromkeys(points))):
            return {}
        scores = self._model.predict(task, distinct) + self._rng.normal(0, _JITTER, len(distinct))
        return dict(zip(distinct, scores.tolist(), strict=True))

    def _ranked(self, task: Task, points: Sequence[int]) -> list[int]:
        scores = self._scores(task, points)
        return sorted(scores, key=scores.__getitem__)


def _diversified(state: _TaskState, scores: Mapping[int, float]) -> Iterator[int]:
    """Best first, but a knob's value that no trial has had yet counts in a schedule's favour.

    Or a wrong estimate would have a whole batch repeat one mistake.
    """

    def settings(point: int) -> set[object]:
        candidate = state.task.space.candidates[point]
        return {(candidate.algorithm, knob) for knob in candidate.knobs}

    tried = set().union(*map(settings, state.claimed))
    left = {point: settings(point) for point in scores if point not in state.claimed}
    while left:
        best = min(left, key=lambda point: scores[point] - _NOVELTY * len(left[point] - tried))
        tried |= left.pop(best)
        yield best


def _expected_gain(state: _TaskState, cycles_per_second: float) -> float:
    """The task's time in the model, times the share that more trials may yet take off it."""
    task = state.task
    seconds = state.default_seconds or task.space.estimates[task.default] / cycles_per_second
    share = (_USUAL_GAIN + (1 - state.best) / 2) / (
        1 + (len(state.claimed) + state.stalled) / _GAIN_HALF_LIFE
    )
    return float(len(task.steps) * seconds * state.best * share)
