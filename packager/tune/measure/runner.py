"""Where candidates run. The search knows only this interface."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from packager.target import Target
from packager.topi.template import Template
from packager.topi.workload import Workload
from packager.tune.measure.budget import Deadline
from packager.tune.records import Status


@dataclass(frozen=True)
class KernelConfig:
    """How to write one candidate's kernel."""

    template: type[Template[Any]]
    schedule: Any


@dataclass(frozen=True)
class Problem:
    """A workload, and the conditions in which the model runs it."""

    workload: Workload
    target: Target
    threads: int
    packed: tuple[int, ...]  # the arguments that the template packs
    footprint: int  # bytes that the model touches between two calls of this kernel
    default: KernelConfig


@dataclass(frozen=True)
class Job:
    problem: Problem
    configs: tuple[KernelConfig, ...]
    is_thorough: bool = False  # take several times as many samples


@dataclass(frozen=True)
class Outcome:
    config: KernelConfig
    status: Status = Status.OK
    seconds: float | None = None
    default_seconds: float | None = None
    error: str = ""
    cpu: str = ""


@dataclass(frozen=True)
class Race:
    """Two bundles of one model. Each pair of seconds is the untuned one's, then the tuned one's."""

    whole: tuple[float, float]
    steps: Sequence[tuple[float, float]]
    cpu: str = ""


class RunError(Exception):
    """Code under test failed. The arguments are a `Status` and what happened."""


class Runner(Protocol):
    """At a `deadline`, a method gives up with OutOfTimeError."""

    @property
    def cores(self) -> int:
        """The threads that a bundle would use there by default."""

    @property
    def machines(self) -> int:
        """How many jobs can run at once."""

    def measure(self, jobs: Sequence[Job], deadline: Deadline) -> Generator[tuple[int, Outcome]]:
        """Compile, check and time each config. Yields the job's number with each outcome.

        If the default fails, nothing can be compared with it: that outcome is its job's last.
        """

    def race(self, untuned: Path, tuned: Path, threads: int, deadline: Deadline) -> Race:
        """Time two bundles alternately, and more briefly if the deadline is near.

        Raises RunError if one crashes or hangs, and PackagerError if it refuses to run.
        """

    def close(self) -> None: ...
