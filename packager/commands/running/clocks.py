"""Times an open model where it runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np

from packager.commands.running.timing import cpu_name, repeat, seconds_of
from packager.runtime.model import Model, profile
from packager.support.history import replay


class Clock(Protocol):
    """Repeats a run where the model is, until both the time and the count are reached."""

    @property
    def cpu(self) -> str: ...

    @property
    def is_emulated(self) -> bool: ...

    def time_runs(self, seconds: float, at_least: int) -> Sequence[float]: ...

    def time_steps(self, seconds: float, at_least: int) -> Sequence[Sequence[float]]: ...


@runtime_checkable
class Remote(Clock, Protocol):
    def load_beside(self, path: Path, threads: int) -> Model: ...


class _LocalClock:
    is_emulated = False

    def __init__(
        self, model: Model, feed: Mapping[str, np.ndarray], out: Mapping[str, np.ndarray]
    ) -> None:
        self._run = lambda: model.run(feed, out=out)
        self._profile = lambda: profile(model, feed)
        self.cpu = cpu_name()

    def time_runs(self, seconds: float, at_least: int) -> Sequence[float]:
        return repeat(lambda: seconds_of(self._run), seconds, at_least)

    def time_steps(self, seconds: float, at_least: int) -> Sequence[Sequence[float]]:
        return repeat(self._profile, seconds, at_least)


def clock_of(
    model: Model, feed: Mapping[str, np.ndarray], history: Sequence[Mapping[str, np.ndarray]] = ()
) -> Clock:
    replay(model, history)
    measured = {
        i.name for each in model.signatures for i in each.outputs if i.max_elements is not None
    }
    outputs = {name: array for name, array in model.run(feed).items() if name not in measured}
    return model if isinstance(model, Remote) else _LocalClock(model, feed, outputs)
