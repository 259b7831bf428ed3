"""Chooses a build's schedules from tuning logs. A log is advice: no record can break a build."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path

from packager.errors import PackagerError
from packager.support.arguments import check_count
from packager.target import Target
from packager.topi.selection import Choice, Chooser, default_choice
from packager.topi.shared_algorithms import shared_choices
from packager.topi.used_features import kernel_target
from packager.topi.workload import Workload
from packager.tune.evidence import Evidence, SkipReason, skip_reason
from packager.tune.keys import workload_key
from packager.tune.log_file import read_log
from packager.tune.log_report import LogReport
from packager.tune.records import Record
from packager.tune.space import ScheduleSpace, candidate_of


class Advice:
    def __init__(self, logs: Sequence[Path], threads: int | None, is_strict: bool) -> None:
        check_count("tuned_for_threads", threads)
        self._logs = [read_log(path) for path in logs]
        if not self._logs and (is_strict or threads):
            flag = "--strict-log" if is_strict else "--tuned-for-threads"
            raise PackagerError(f"{flag} needs a tuning log\n  name one with --tuning-log")
        self._threads, self._report = threads, LogReport(self._logs, is_strict)
        self._applicable: dict[tuple[Workload, Target], tuple[list[Record], ScheduleSpace]] = {}

    def chooser(self, workloads: Iterable[Workload], target: Target, default: Chooser) -> Chooser:
        """Follows the logs where they apply, and logs what was skipped."""
        if not self._logs:
            return default
        tuned = self._tuned(workloads, [target], default)
        self._report.emit(self._threads)
        return lambda workload, target: tuned.get((workload, target)) or default(workload, target)

    def shared_chooser(
        self, groups: Iterable[tuple[Workload, ...]], targets: Sequence[Target]
    ) -> Chooser:
        """The same for a bundle's variants, which take one algorithm for a group of workloads.

        It is one that won for some of them. The others take their best schedule for it.
        """
        group_of = {workload: group for group in groups for workload in group}
        tuned = self._tuned(group_of, targets, default_choice)
        self._report.emit(self._threads)

        @cache
        def choices(group: tuple[Workload, ...]) -> dict[tuple[Workload, Target], Choice]:
            winners = {task: tuned[task] for task in product(group, targets) if task in tuned}
            preferred = {choice.algorithm for choice in winners.values()}
            chosen = dict(shared_choices(group, targets, preferred))
            for task, winner in winners.items():
                is_followed = winner.algorithm == chosen[task].algorithm
                chosen[task] = winner if is_followed else self._runner_up(chosen[task], task[1])
            return chosen

        return lambda workload, target: choices(group_of[workload])[workload, target]

    def _tuned(
        self, workloads: Iterable[Workload], targets: Sequence[Target], default: Chooser
    ) -> dict[tuple[Workload, Target], Choice]:
        """The winners, where the logs have any."""
        if not self._logs:
            return {}
        keys = {workload: workload_key(workload) for workload in workloads if workload.anchor}
        names = {
            (workload, target): (key, kernel_target(workload, target).name)
            for workload, key in keys.items()
            for target in targets
        }
        records = self._records_by_key(set(names.values()), {target.name for target in targets})
        tasks = {
            task: (records[name], ScheduleSpace(*task))
            for task, name in names.items()
            if name in records
        }
        counts = Counter(
            record.threads
            for own, space in tasks.values()
            for record in own
            if record.ratio and record.candidate in space.points
        )
        self._threads = self._threads or max(sorted(counts), key=counts.__getitem__, default=None)
        self._applicable = {
            task: (self._applicable_records(*both), both[1]) for task, both in tasks.items()
        }
        choices = {
            task: self._choose(applicable, space, default(*task))
            for task, (applicable, space) in self._applicable.items()
        }
        return {task: choice for task, choice in choices.items() if choice.source == "tuned"}

    def _runner_up(self, default: Choice, target: Target) -> Choice:
        """The best that the records know of the default's algorithm."""
        records, space = self._applicable[default.workload, target]
        own = [record for record in records if record.candidate.algorithm == default.algorithm]
        return self._choose(own, space, default)

    def _records_by_key(
        self, wanted: set[tuple[str, str]], targets: set[str]
    ) -> Mapping[tuple[str, str], list[Record]]:
        """`wanted` has each kernel's key, with the name of its own target."""
        keys, targets = {key for key, _ in wanted}, targets | {name for _, name in wanted}
        by_key = defaultdict(list)
        for record in (record for log in self._logs for record in log.records):
            if (record.workload, record.target) in wanted:
                by_key[record.workload, record.target].append(record)
            elif record.target in targets and record.workload not in keys:
                self._report.skip(record, SkipReason.WORKLOAD)
            else:
                self._report.skip(record, SkipReason.TARGET)
        return by_key

    def _applicable_records(self, records: Sequence[Record], space: ScheduleSpace) -> list[Record]:
        applicable = []
        for record in records:
            if self._threads not in (None, record.threads):
                self._report.skip(record, SkipReason.THREADS)
            elif reason := skip_reason(record.candidate, space):
                self._report.skip(record, reason)
            else:
                applicable.append(record)
        return applicable

    def _choose(
        self, applicable: Sequence[Record], space: ScheduleSpace, default: Choice
    ) -> Choice:
        if not applicable:
            return default
        evidence = Evidence(applicable, candidate_of(default))
        winner = evidence.winner()
        for record in applicable:
            if winner and evidence.ratio(record):
                self._report.use(record)
            else:
                is_incomparable = record.ratio and not evidence.ratio(record)
                self._report.skip(
                    record, SkipReason.BASELINE if is_incomparable else SkipReason.FAILED
                )
        if winner is None:
            return default
        return replace(space.choices[space.points[winner.candidate]], source="tuned")
