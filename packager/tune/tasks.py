"""A model's distinct workloads, exactly as a build lowers them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from packager.ir.sizes import typical, upper
from packager.plan.arena import plan_arena
from packager.plan.program import packed_arguments
from packager.plan.storage import KernelCall
from packager.plan.weights import unpacked_bytes
from packager.target import Target
from packager.topi.selection import Choice, default_choice
from packager.tune.evidence import Evidence
from packager.tune.keys import label_of, workload_key
from packager.tune.measure.runner import Job, KernelConfig, Outcome, Problem
from packager.tune.records import Record, Timing, TrialStage
from packager.tune.space import ScheduleSpace, candidate_of


class Task:
    """One workload, with the records that apply to it."""

    def __init__(
        self, call: KernelCall, choice: Choice, steps: Sequence[int], threads: int, footprint: int
    ) -> None:
        """`choice` is the call's default."""
        assert choice.template is not None
        target = choice.template.target
        self.steps = steps  # the model's calls that have this workload
        self.key = workload_key(call.workload)
        self.label = label_of(self.key)
        self.space = ScheduleSpace(call.workload, target)
        self.default = self.space.points[candidate_of(choice)]
        self.flops = choice.flops
        self.problem = Problem(
            # Without its ranges and what it has cached, which cannot be pickled.
            replace(call.workload.at(), ranged=None),
            target,
            threads,
            packed_arguments(call.node, choice),
            footprint,
            self.config(self.default),
        )
        self.records: list[Record] = []

    def accepts(self, record: Record) -> bool:
        ours = (self.key, self.problem.target.name, self.problem.threads)
        theirs = (record.workload, record.target, record.threads)
        return ours == theirs and record.candidate in self.space.points

    def evidence(self) -> Evidence:
        return Evidence(self.records, self.space.candidates[self.default])

    def job(self, points: Sequence[int], *, is_thorough: bool = False) -> Job:
        return Job(self.problem, tuple(map(self.config, points)), is_thorough)

    def blank_record(self, point: int) -> Record:
        """All that is known of a candidate before it runs."""
        timing, baseline = (
            Timing(self.space.candidates[each], round(self.space.estimates[each]))
            for each in (point, self.default)
        )
        target, threads = self.problem.target, self.problem.threads
        return Record(self.key, target.name, threads, timing, baseline, flops=self.flops)

    def record(self, stage: TrialStage, outcome: Outcome) -> Record:
        template = self.space.templates[outcome.config.template.algorithm]
        choice = Choice(self.problem.workload, template, outcome.config.schedule)
        blank = self.blank_record(self.space.points[candidate_of(choice)])
        return replace(
            blank,
            timing=replace(blank.timing, seconds=_rounded(outcome.seconds)),
            baseline=replace(blank.baseline, seconds=_rounded(outcome.default_seconds)),
            stage=stage,
            status=outcome.status,
            error=outcome.error,
            cpu=outcome.cpu,
        )

    def config(self, point: int) -> KernelConfig:
        choice = self.space.choices[point]
        assert choice.template is not None
        return KernelConfig(type(choice.template), choice.schedule)


def find_tasks(
    calls: Sequence[KernelCall], target: Target, threads: int, records: Sequence[Record] = ()
) -> list[Task]:
    """Each task starts with those of `records` that fit it."""
    footprint = unpacked_bytes(calls) + _arena_bytes(calls)
    steps = defaultdict(list)
    for number, call in enumerate(calls):
        if call.workload.anchor:
            steps[workload_key(call.workload)].append(number)
    tasks = [
        Task(calls[numbers[0]], choice, numbers, threads, footprint)
        for numbers in steps.values()
        if (choice := default_choice(calls[numbers[0]].workload, target)).template
    ]
    for task in tasks:
        task.records.extend(filter(task.accepts, records))
    return tasks


def _arena_bytes(calls: Sequence[KernelCall]) -> int:
    """About what a run at the typical sizes uses, where the plan is for the largest."""
    allocations, planned = plan_arena(calls)
    lengths = [each.value.type.nbytes for each in allocations]
    return planned * sum(map(typical, lengths)) // max(1, sum(map(upper, lengths)))


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else float(f"{seconds:.5g}")
