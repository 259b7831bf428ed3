"""Compiles a job on all of this machine's cores, and only then has a child process measure it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from packager.tune.measure.budget import NEVER, Deadline
from packager.tune.measure.child import Child
from packager.tune.measure.programs import Program, Programs
from packager.tune.measure.runner import Job, Outcome, Problem, Race, RunError

# Limits in seconds. A trial may also take a multiple of the default's time.
_TRIAL_SECONDS, _TRIAL_DEFAULTS = 10.0, 200
ASK_SECONDS = 60  # for an answer about the machine
_PREPARE_SECONDS, _SLOWEST_FLOPS = 60, 1e8
_RACE_SECONDS = 1800
_RACE_SHARE = 0.7  # of the time until the deadline, since a race can only guess when it will end


class ChildRunner(ABC):
    """A `Runner`, given the child that holds a `Bench`."""

    machines = 1
    timeout_factor = 1  # a factor on the time limits

    def __init__(self, bench: Child) -> None:
        self._bench = bench
        self._programs: Programs | None = None

    @property
    @abstractmethod
    def cpu(self) -> str: ...

    @property
    def compilers(self) -> int:
        return self.cores

    @cached_property
    def cores(self) -> int:
        return int(self._bench.call("cores", limit=ASK_SECONDS))

    def measure(
        self, jobs: Sequence[Job], deadline: Deadline = NEVER
    ) -> Generator[tuple[int, Outcome]]:
        for number, job in enumerate(jobs):
            for outcome in self._measure(job, deadline):
                yield number, replace(outcome, cpu=self.cpu)

    def race(self, untuned: Path, tuned: Path, threads: int, deadline: Deadline = NEVER) -> Race:
        request = (untuned, tuned, threads, _RACE_SHARE * deadline.left)
        race: Race = self._bench.call("race", *request, limit=_RACE_SECONDS, deadline=deadline)
        return replace(race, cpu=self.cpu)

    def close(self) -> None:
        self._bench.stop()
        if self._programs:
            self._programs.close()

    def _measure(self, job: Job, deadline: Deadline) -> Iterator[Outcome]:
        problem = job.problem
        self._programs = self._programs or Programs(self.compilers)
        programs = self._programs.compile(problem, [None, problem.default, *job.configs], deadline)
        known = programs[None], programs[problem.default]
        limit = None  # None until the child has the problem
        # Candidates of one algorithm share their packed weights.
        algorithms = [config.template for config in job.configs]
        for config in sorted(job.configs, key=lambda config: algorithms.index(config.template)):
            try:
                limit = limit or self._prepare(problem, *known, deadline)
            except RunError as error:
                yield Outcome(problem.default, error.args[0], error=error.args[1])
                return
            try:
                request = (config, _compiled(programs[config]), job.is_thorough)
                seconds, default = self._bench.call(
                    "measure", *request, limit=limit, deadline=deadline
                )
            except RunError as error:
                limit = None
                yield Outcome(config, error.args[0], error=error.args[1])
            else:
                yield Outcome(config, seconds=seconds, default_seconds=default)

    def _prepare(
        self,
        problem: Problem,
        reference: Program | RunError,
        default: Program | RunError,
        deadline: Deadline,
    ) -> float:
        """Returns the time limit for each of the problem's candidates."""
        flops = problem.default.template(replace(problem.workload), problem.target).flops
        request = (problem, _compiled(reference), _compiled(default))
        limit = self.timeout_factor * (_PREPARE_SECONDS + flops / _SLOWEST_FLOPS)
        seconds: float = self._bench.call("prepare", *request, limit=limit, deadline=deadline)
        return self.timeout_factor * _TRIAL_SECONDS + _TRIAL_DEFAULTS * seconds


def _compiled(program: Program | RunError) -> Program:
    if isinstance(program, RunError):
        raise program
    return program
