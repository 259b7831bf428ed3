"""What a log has won for each workload, and the table of it that ends a run."""

from __future__ import annotations

import statistics
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rich.console import Console
from rich.table import Table
from rich.text import Text

from packager.tune.evidence import WINS_BELOW, Evidence
from packager.tune.measure.runner import Race
from packager.tune.records import Candidate, TrialStage
from packager.tune.tasks import Task

GAIN_COLUMNS = ("trials", "failed", "default ms", "tuned ms", "gain", "schedule")
_REPEATED = {
    TrialStage.MODEL: "in the whole model",
    TrialStage.CONFIRM: "when measured again",
    TrialStage.SEARCH: "over all its trials",
}


@dataclass(frozen=True)
class Gain:
    trials: int
    failures: dict[str, int]  # by status
    best: Candidate | None  # what a build takes; None if nothing was timed
    default_seconds: float | None
    best_seconds: float | None
    remark: str  # why the default stays, if it does
    stage: TrialStage | None = None  # of the records that `best` rests on


def gain_of(evidence: Evidence) -> Gain:
    records, winner = evidence.records, evidence.winner()
    trials = sum(record.stage is TrialStage.SEARCH for record in records)
    failures = dict(Counter(str(record.status) for record in records if not record.ratio))
    if winner is None:
        return Gain(trials, failures, None, None, None, _why_default(evidence))
    defaults = {
        stage: [
            record.timing.seconds / ratio
            for record in records
            if record.stage is stage and record.timing.seconds and (ratio := evidence.ratio(record))
        ]
        for stage in reversed(TrialStage)
    }
    default = statistics.median(next(filter(None, defaults.values())))
    remark = _why_default(evidence) if winner.candidate == evidence.default else ""
    return Gain(
        trials, failures, winner.candidate, default, default * winner.ratio, remark, winner.stage
    )


def _why_default(evidence: Evidence) -> str:
    others = [record for record in evidence.records if record.candidate != evidence.default]
    own = [record for record in evidence.records if record.candidate == evidence.default]
    if own and not own[-1].ratio:
        return f"the default itself failed ({own[-1].status}: {own[-1].error})"
    if not others:
        return "nothing else was tried"
    if not any(record.ratio for record in others):
        return f"every other candidate failed ({others[-1].status}: {others[-1].error})"
    if not (trial := best_trial(evidence)) or trial[1] <= 1:
        return "nothing was faster"
    candidate, speedup = trial
    if 1 / speedup >= WINS_BELOW[TrialStage.SEARCH]:
        return f"the best trial, {speedup:.2f}x, is within the noise"
    return f"the best trial, {speedup:.2f}x, {_why_not_taken(evidence, candidate)}"


def best_trial(evidence: Evidence) -> tuple[Candidate, float] | None:
    """The search's fastest single measurement of another schedule, and its speedup."""
    trials = [
        (record.candidate, 1 / ratio)
        for record in evidence.records
        if record.stage is TrialStage.SEARCH and record.candidate != evidence.default
        if (ratio := evidence.ratio(record))
    ]
    return max(trials, key=lambda trial: trial[1], default=None)


def _why_not_taken(evidence: Evidence, candidate: Candidate) -> str:
    """Why a build does not take a schedule that won a trial."""
    for record in evidence.records:
        if record.candidate == candidate and not record.ratio:
            return f"failed later ({record.status}: {record.error})"
    for stage, how in _REPEATED.items():
        for each in evidence.ranking(stage):
            if each.candidate == candidate and each.ratio >= WINS_BELOW[stage]:
                return f"was {1 / each.ratio:.2f}x {how}"
    return "has not passed the later checks"


def gain_cells(gain: Gain) -> list[str]:
    """Under GAIN_COLUMNS."""
    times = ["-"] * 3
    if gain.default_seconds and gain.best_seconds:
        times = [f"{seconds * 1e3:.3f}" for seconds in (gain.default_seconds, gain.best_seconds)]
        times.append(f"{gain.default_seconds / gain.best_seconds:.2f}x")
    schedule = f"default: {gain.remark}" if gain.remark else str(gain.best)
    return [str(gain.trials), str(sum(gain.failures.values())), *times, schedule]


def gains_text(tasks: Sequence[Task], race: Race | None) -> str:
    gains = {task: gain_of(task.evidence()) for task in tasks}
    table = Table("#", "task", "calls", *GAIN_COLUMNS, box=None, pad_edge=False)
    for column in table.columns:
        column.justify = "left" if column.header in ("task", "schedule") else "right"
    for number, (task, gain) in enumerate(gains.items(), 1):
        cells = str(number), task.label, str(len(task.steps)), *gain_cells(gain)
        table.add_row(*map(Text, cells))  # not markup
    lines = _plain_lines(table)
    before = sum(len(task.steps) * (gain.default_seconds or 0) for task, gain in gains.items())
    after = sum(len(task.steps) * (gain.best_seconds or 0) for task, gain in gains.items())
    if after:
        lines += ["", f"measured kernels: {_comparison(before, after)}"]
    if race:
        lines.append(f"whole model: {_comparison(*race.whole)}")
    return "\n".join(lines)


def _plain_lines(table: Table) -> list[str]:
    """With no colour and no wrapping, whatever the terminal is."""
    console = Console(width=sys.maxsize, force_terminal=False)
    lines = console.render_lines(table, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]


def _comparison(untuned: float, tuned: float) -> str:
    return f"{untuned * 1e3:.3f} ms untuned, {tuned * 1e3:.3f} ms tuned: {untuned / tuned:.2f}x"
