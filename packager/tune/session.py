"""One run of the tuner: search, confirm the winners, then try them in the whole model."""

from __future__ import annotations

import math
import tempfile
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TypeAlias

from packager.backends import backend_of
from packager.errors import PackagerError
from packager.support.notices import logger
from packager.target import Target
from packager.topi.selection import Choice, Chooser, candidates, default_choice
from packager.topi.workload import Workload
from packager.tune.evidence import WINS_BELOW
from packager.tune.keys import workload_key
from packager.tune.log_file import LogWriter
from packager.tune.measure.budget import Budget, Deadline, OutOfTimeError, TimeAllocator
from packager.tune.measure.runner import Outcome, Race, RunError, Runner
from packager.tune.records import Candidate, Record, Status, TrialStage
from packager.tune.search import Search
from packager.tune.tasks import Task

BATCH = 8  # candidates that are compiled together, and measured before the cost model learns
_SMALLEST_BATCH = 3  # a small budget is spread over more tasks
_ENDING = 0.85  # of the budget: from here on, tasks search around their best
_FINALISTS = 3  # of each task
_SLOWER_MODEL = 1.01

Build: TypeAlias = Callable[[Chooser, Path, Deadline], None]


class _Bundles:
    """Builds the two bundles of the last check."""

    def __init__(self, build: Build, folder: Path) -> None:
        self._build, self._folder, self._has_untuned = build, folder, False

    def untuned(self, deadline: Deadline) -> Path:
        if not self._has_untuned:
            self._build(default_choice, self._folder / "untuned", deadline)
            self._has_untuned = True
        return self._folder / "untuned"

    def tuned(self, choose: Chooser, deadline: Deadline) -> Path:
        self._build(choose, self._folder / "tuned", deadline)
        return self._folder / "tuned"


class Session:
    def __init__(
        self,
        tasks: Sequence[Task],
        runner: Runner,
        log: LogWriter,
        progress: Callable[[str, int, int], None],
        budget: Budget,
    ) -> None:
        self._tasks, self._runner, self._log, self._progress = tasks, runner, log, progress
        self._budget = budget
        backend = backend_of(tasks[0].problem.target)
        self._time = TimeAllocator(budget, len(tasks), runner.machines, backend.compiles_on_open)

    def run(self, search: Search, build: Build) -> Race | None:
        """Returns the race of the whole model, if there was one."""
        race, undone = None, None
        with tempfile.TemporaryDirectory(prefix="packager-tune-") as folder:
            bundles = _Bundles(build, Path(folder))
            try:
                # What the checks leave of the time that was kept for them goes to more trials.
                while self._search(search, bundles) and self._budget.seconds:
                    self._confirm()
                self._confirm()
                race = self._try_in_model(bundles)
            except OutOfTimeError:
                if self._untried_winners():
                    undone = "the winners were tried in the whole model"
        if any(map(_is_unconfirmed, self._tasks)):
            undone = "all winners were measured again"
        elif not any(task.records for task in self._tasks):
            undone = "the first trial"
        if undone and self._budget.seconds:
            logger.warning(
                "the time budget ran out before %s\n  a larger one goes on from the log", undone
            )
        return race

    def _search(self, search: Search, bundles: _Bundles) -> bool:
        """Until the trials or the time for them are spent. Returns whether there was any."""
        most = self._budget.trials or search.trials + search.trials_left
        size = min(BATCH, max(_SMALLEST_BATCH, most // len(self._tasks)))
        pace, earlier = self._time.trials, search.trials
        while True:
            start, seconds = time.monotonic(), self._search_seconds()
            is_late = pace.seconds > _ENDING * (pace.seconds + seconds)
            is_ending = is_late or search.trials > _ENDING * most
            if not (batches := self._next_round(search, size, seconds, is_ending)):
                return search.trials > earlier
            running = sum(len(points) for _, points in batches)
            pace.count += running
            for task, record in self._measure(batches, TrialStage.SEARCH):
                search.observe(task, record)
                running -= 1
                elapsed = time.monotonic() - start
                each = (pace.seconds + elapsed) / pace.count
                left = min(self._trials_left(search), search.trials_left + running)
                left = max(0, min(left, (seconds - elapsed) / each))
                best = search.best_ratio(task)
                self._show(task, record, best, left * each, search.trials, int(left))
            pace.seconds += time.monotonic() - start
            if self._budget.seconds and any(_finalists(task) for task, _ in batches):
                self._time.time_a_build(bundles.untuned)

    def _next_round(
        self, search: Search, size: int, seconds: float, is_ending: bool
    ) -> list[tuple[Task, list[int]]]:
        """A batch for each machine."""
        left = min(self._trials_left(search), seconds / self._time.trial_seconds + 0.5)
        batches: list[tuple[Task, list[int]]] = []
        while left >= 1 and len(batches) < self._runner.machines:
            if not (batch := search.propose(int(min(size, left)), is_ending=is_ending)):
                break
            batches.append(batch)
            left -= len(batch[1])
        return batches

    def _trials_left(self, search: Search) -> float:
        return (self._budget.trials or math.inf) - search.trials

    def _search_seconds(self) -> float:
        """What is left, less the time for the checks of what has been found."""
        if not self._budget.seconds:
            return math.inf
        finalists = sum(len(_finalists(task)) for task in self._tasks)
        model = self._model_seconds() if finalists or self._untried_winners() else 0
        checks = self._time.for_checks(finalists + _FINALISTS, model)  # the last batch's too
        return self._time.end.left - checks

    def _model_seconds(self) -> float:
        return self._time.for_model(self._run_seconds())

    def _run_seconds(self) -> float:
        return sum(map(_seconds_in_model, self._tasks))

    def _confirm(self) -> None:
        """Measure each task's best again, for longer: the best of many trials was lucky too."""
        tasks = sorted(self._tasks, key=_seconds_in_model, reverse=True)  # should time run out
        batches = [(task, points) for task in tasks if (points := _finalists(task))]
        total = sum(len(points) for _, points in batches)
        if not self._has_time_to_confirm():
            return
        last = time.monotonic()
        with closing(self._measure(batches, TrialStage.CONFIRM)) as records:
            for done, _ in enumerate(records, 1):
                self._time.repeats.add(time.monotonic() - last)
                last = time.monotonic()
                self._progress("measuring the winners again", done, total)
                if not self._has_time_to_confirm():
                    return

    def _has_time_to_confirm(self) -> bool:
        if not self._budget.seconds:
            return True
        return self._time.end.left > (self._model_seconds() if self._untried_winners() else 0)

    def _untried_winners(self) -> dict[Task, Candidate]:
        return {task: best for task in self._tasks if (best := _untried_winner(task))}

    def _try_in_model(self, bundles: _Bundles) -> Race | None:
        """Race the tuned bundle with the untuned one, and log how each new winner did there."""
        if not (new := self._untried_winners()):
            return None
        if not self._time.may_fit_model(self._run_seconds()):
            raise OutOfTimeError
        winners = {task: w.candidate for task in self._tasks if (w := task.evidence().winner())}
        deadline, threads = self._time.deadline, self._tasks[0].problem.threads
        pair = bundles.untuned(deadline), bundles.tuned(_chooser(winners | new), deadline)
        self._progress("timing the tuned model against the untuned one", 0, 1)
        try:
            race = self._runner.race(*pair, threads, deadline)
        except PackagerError as error:
            logger.warning("the winners were not tried in the whole model: %s", error)
            return None
        except RunError as error:
            self._reject(new, f"the whole model failed: {error.args[1]}")
            return None
        self._judge(new, race)
        return race

    def _judge(self, new: Mapping[Task, Candidate], race: Race) -> None:
        times = {
            task: [sum(race.steps[step][side] for step in task.steps) for side in (0, 1)]
            for task in new
        }
        # A kernel can win at its neighbours' cost, which only the total shows.
        losses = sum(max(0, tuned - untuned) for untuned, tuned in times.values())
        if race.whole[1] - losses > race.whole[0] * _SLOWER_MODEL:
            self._reject(new, "the whole model ran slower")
            return
        for task, candidate in new.items():
            untuned, tuned = (seconds / len(task.steps) for seconds in times[task])
            config = task.config(task.space.points[candidate])
            self._append(
                task, TrialStage.MODEL, Outcome(config, Status.OK, tuned, untuned, cpu=race.cpu)
            )

    def _reject(self, new: Mapping[Task, Candidate], why: str) -> None:
        logger.warning("builds will not use the new winners: %s", why)
        for task, candidate in new.items():
            config = task.config(task.space.points[candidate])
            self._append(task, TrialStage.MODEL, Outcome(config, Status.REJECTED, error=why))

    def _measure(
        self, batches: Sequence[tuple[Task, Sequence[int]]], stage: TrialStage
    ) -> Generator[tuple[Task, Record]]:
        jobs = [
            task.job(points, is_thorough=stage is TrialStage.CONFIRM) for task, points in batches
        ]
        with closing(self._runner.measure(jobs, self._time.deadline)) as outcomes:
            for number, outcome in outcomes:
                task = batches[number][0]
                yield task, self._append(task, stage, outcome)

    def _append(self, task: Task, stage: TrialStage, outcome: Outcome) -> Record:
        record = task.record(stage, outcome)
        self._log.append(record)
        task.records.append(record)
        return record

    def _show(
        self, task: Task, record: Record, best: float, seconds_left: float, done: int, left: int
    ) -> None:
        speeds = record.status
        if record.ratio and record.timing.seconds:
            now = task.flops / record.timing.seconds / 1e9
            speeds = f"{now:.1f} GFLOP/s, best {now * record.ratio / best:.1f}"
        minutes, seconds = divmod(round(seconds_left), 60)
        name = f"task {self._tasks.index(task) + 1}/{len(self._tasks)}"
        self._progress(f"{name}: {speeds}; {minutes}:{seconds:02} left; trials", done, done + left)


def _is_unconfirmed(task: Task) -> bool:
    """Whether a build would take a schedule that has won only a quick trial."""
    winner = task.evidence().winner()
    return winner is not None and winner.stage is TrialStage.SEARCH and winner.ratio < 1


def _seconds_in_model(task: Task) -> float:
    """Untuned, by the latest measurement."""
    times = (record.baseline.seconds for record in reversed(task.records))
    return len(task.steps) * next(filter(None, times), 0.0)


def _finalists(task: Task) -> list[int]:
    evidence = task.evidence()
    confirmed = {each.candidate for each in evidence.ranking(TrialStage.CONFIRM)}
    return [
        task.space.points[each.candidate]
        for each in evidence.ranking(TrialStage.SEARCH)[:_FINALISTS]
        if each.ratio < WINS_BELOW[TrialStage.CONFIRM] and each.candidate not in confirmed
    ]


def _untried_winner(task: Task) -> Candidate | None:
    evidence = task.evidence()
    tried = {each.candidate for each in evidence.ranking(TrialStage.MODEL)}
    best = (each.candidate for each in evidence.challengers(TrialStage.CONFIRM)[:1])
    return next((candidate for candidate in best if candidate not in tried), None)


def _chooser(winners: Mapping[Task, Candidate]) -> Chooser:
    by_key = {task.key: task.space.choices[task.space.points[c]] for task, c in winners.items()}

    def choose(workload: Workload, target: Target) -> Choice:
        # Workloads with one key may still differ in their scalars and their allowed algorithms.
        if workload.anchor and (winner := by_key.get(workload_key(workload))):
            for template in candidates(workload, target):
                if template.algorithm == winner.algorithm:
                    return Choice(workload, template, winner.schedule)
        return default_choice(workload, target)

    return choose
