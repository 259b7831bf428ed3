"""What the records of one workload prove, in whatever order and number they come."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum

from packager.topi.selection import ALL_TEMPLATES
from packager.tune.records import Candidate, Record, TrialStage
from packager.tune.space import ScheduleSpace

# A candidate replaces the default only below this share of its time. The best of many quick
# trials is partly luck, so it has to win by more.
WINS_BELOW = {TrialStage.SEARCH: 0.97, TrialStage.CONFIRM: 0.99, TrialStage.MODEL: 0.99}


class SkipReason(Enum):
    """Why a record is skipped."""

    TARGET = "for another target"
    WORKLOAD = "for kernels that this build does not have"
    THREADS = "for another thread count"
    NOT_ALLOWED = "for an algorithm that this opt level or --disable-pass rules out"
    FAILED = "of failed trials"
    BASELINE = "compared only with another default than this build's"
    TEMPLATE = "for an unknown template"
    VERSION = "for another template version"
    KNOBS = "with missing or unknown knobs"
    SPACE = "with values outside the schedule space"
    FORMAT = "in a newer log format"

    @property
    def is_stale(self) -> bool:
        """Whether another release wrote the record."""
        return self in (
            SkipReason.TEMPLATE,
            SkipReason.VERSION,
            SkipReason.KNOBS,
            SkipReason.SPACE,
            SkipReason.FORMAT,
        )


@dataclass(frozen=True)
class Winner:
    candidate: Candidate
    ratio: float  # its time over the default's
    stage: TrialStage  # of the records that say so


def skip_reason(candidate: Candidate, space: ScheduleSpace) -> SkipReason | None:
    """Why a candidate is not in today's space."""
    if candidate in space.points:
        return None
    if candidate.algorithm not in ALL_TEMPLATES:
        return SkipReason.TEMPLATE
    if candidate.template_version != ALL_TEMPLATES[candidate.algorithm].version:
        return SkipReason.VERSION
    if candidate.algorithm not in space.knob_names:
        return SkipReason.NOT_ALLOWED
    if [name for name, _ in candidate.knobs] != space.knob_names[candidate.algorithm]:
        return SkipReason.KNOBS
    return SkipReason.SPACE


class Evidence:
    """Records of one workload, target and thread count, judged against `default`."""

    def __init__(self, records: Sequence[Record], default: Candidate) -> None:
        self.records, self.default = records, default
        links = defaultdict(list)
        for record in records:
            if record.candidate == default and record.ratio:
                links[record.baseline.candidate].append(record.ratio)
            elif record.baseline.candidate == default and record.ratio:
                links[record.candidate].append(1 / record.ratio)
        self._default_over = {baseline: statistics.median(r) for baseline, r in links.items()}

    def ratio(self, record: Record) -> float | None:
        """The record's time over the default's, if it has a time and the two can be compared.

        Its own baseline may be another opt level's default, or an earlier release's. That serves
        if it was timed against this default, or else if both come from one template.
        """
        baseline, default = record.baseline.candidate, self.default
        if record.ratio is None or baseline == default:
            return record.ratio
        if baseline in self._default_over:
            return record.ratio / self._default_over[baseline]
        templates = {(each.algorithm, each.template_version) for each in (baseline, default)}
        return record.ratio if len(templates) == 1 else None

    def ranking(self, stage: TrialStage) -> list[Winner]:
        """The candidates timed at a stage, best first. One that ever failed is left out."""
        failed = {record.candidate for record in self.records if record.ratio is None}
        ratios = defaultdict(list)
        for record in self._at(stage):
            if record.candidate not in failed and (ratio := self.ratio(record)):
                ratios[record.candidate].append(ratio)
        medians = sorted((statistics.median(each), key) for key, each in ratios.items())
        return [Winner(candidate, ratio, stage) for ratio, candidate in medians]

    def challengers(self, stage: TrialStage) -> list[Winner]:
        """The part of the ranking that beats the default."""
        return [each for each in self.ranking(stage) if each.ratio < WINS_BELOW[stage]]

    def winner(self) -> Winner | None:
        """By the latest stage that was reached. None if nothing was timed."""
        if not any(map(self.ranking, TrialStage)):
            return None
        stage = next(stage for stage in reversed(TrialStage) if any(self._at(stage)))
        return next(iter(self.challengers(stage)), Winner(self.default, 1.0, stage))

    def _at(self, stage: TrialStage) -> Iterable[Record]:
        return (
            record
            for record in self.records
            if record.stage is stage and (record.ratio is None or self.ratio(record))
        )
