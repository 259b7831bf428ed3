"""What a run may spend, and how its time is shared between the search and the checks after it."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

_GRACE = 1.04  # times the budget: whatever is still under way then is given up
_MAX_FOR_CHECKS, _MAX_FOR_MODEL = 1 / 2, 1 / 3  # of the time from the first trial on
_RACE_SHARE, _RACE_SECONDS = 0.08, 5.0  # of the budget, and at most
_RUNS_PER_RACE = 24  # at least, of one bundle or the other
# Until they are measured.
_TRIAL_SECONDS = 0.5
_THOROUGH_SECONDS = 0.25  # more than a trial


class OutOfTimeError(Exception):
    """The run's time is up. That says nothing of the candidate that was being measured."""


@dataclass(frozen=True)
class Deadline:
    at: float = math.inf  # by time.monotonic

    @property
    def left(self) -> float:
        return self.at - time.monotonic()

    def check(self) -> None:
        if self.left <= 0:
            raise OutOfTimeError


NEVER = Deadline()


@dataclass(frozen=True)
class Budget:
    trials: int | None
    seconds: float | None
    start: float  # by time.monotonic

    def after(self, share: float) -> Deadline:
        return Deadline(self.start + share * self.seconds) if self.seconds else NEVER


@dataclass
class _MeanTime:
    """A running mean of how long something takes."""

    seconds: float = 0.0
    count: int = 0

    def add(self, seconds: float, count: int = 1) -> None:
        self.seconds += seconds
        self.count += count

    def each(self, guess: float) -> float:
        return self.seconds / self.count if self.seconds and self.count else guess


class TimeAllocator:
    """Predicts how long the checks will take, from this run's times so far."""

    def __init__(self, budget: Budget, tasks: int, machines: int, compiles_on_open: bool) -> None:
        self.end, self.deadline = budget.after(1), budget.after(_GRACE)
        self.trials, self.repeats = _MeanTime(), _MeanTime()
        self._build_seconds: float | None = None
        self._tasks, self._machines, self._compiles_on_open = tasks, machines, compiles_on_open
        self._span = self.end.left
        self._race = min(_RACE_SECONDS, _RACE_SHARE * (budget.seconds or math.inf))

    @property
    def trial_seconds(self) -> float:
        return self.trials.each(_TRIAL_SECONDS)

    def time_a_build(self, build: Callable[[Deadline], object]) -> None:
        """Make the first of the two bundles early, unless or until it proves too slow."""
        if self._build_seconds is None and self.for_model(0):
            start, self._build_seconds = time.monotonic(), math.inf
            with suppress(OutOfTimeError):
                build(Deadline(min(start + _MAX_FOR_MODEL * self._span / 2, self.end.at)))
                self._build_seconds = time.monotonic() - start

    def for_model(self, run_seconds: float) -> float:
        """To build and race bundles that run for so long. 0 if the budget is too small for it."""
        seconds = self._model_seconds(run_seconds)
        return seconds if seconds <= _MAX_FOR_MODEL * self._span else 0

    def may_fit_model(self, run_seconds: float) -> bool:
        """Whether it is worth a start. A race can make do with less than was kept for it."""
        return self.deadline.left >= self._model_seconds(run_seconds) / 2

    def for_checks(self, finalists: int, model_seconds: float) -> float:
        repeat = self.repeats.each(self.trial_seconds + _THOROUGH_SECONDS / self._machines)
        return min(finalists * repeat + model_seconds, _MAX_FOR_CHECKS * self._span)

    def _model_seconds(self, run_seconds: float) -> float:
        builds, each = 1, self._build_seconds
        if each is None:
            builds, each = 2, self._tasks * self._machines * self.trial_seconds
        builds += 2 * self._compiles_on_open  # each of the two bundles once more
        return builds * each + max(self._race, _RUNS_PER_RACE * run_seconds)
