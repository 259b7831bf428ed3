"""One line of a tuning log. docs/formats.md specifies the format."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, TypeAlias

FORMAT_KEY = "packager_log"
FORMAT_VERSION = 1

Knobs: TypeAlias = tuple[tuple[str, int], ...]  # sorted by name

_LARGEST = 1e30  # so that no ratio of two numbers overflows


class TrialStage(StrEnum):
    """Why a measurement was made. Each stage is better evidence than the one before."""

    SEARCH = "search"
    CONFIRM = "confirm"
    MODEL = "model"


class Status(StrEnum):
    OK = "ok"
    COMPILE_ERROR = "compile_error"
    CRASH = "crash"
    TIMEOUT = "timeout"
    WRONG = "wrong"
    REJECTED = "rejected"  # the whole model ran slower with it


@dataclass(frozen=True, order=True)
class Candidate:
    algorithm: str
    template_version: int
    knobs: Knobs

    def __str__(self) -> str:
        return " ".join([self.algorithm, *(f"{name}={value}" for name, value in self.knobs)])


@dataclass(frozen=True)
class Timing:
    candidate: Candidate
    estimate: float | None = None  # the template's, in cycles
    seconds: float | None = None


@dataclass(frozen=True)
class Record:
    workload: str
    target: str
    threads: int
    timing: Timing
    baseline: Timing  # of the default schedule, which ran alternately with the candidate
    stage: TrialStage = TrialStage.SEARCH
    status: str = Status.OK  # a later release may know more kinds of failure
    error: str = ""
    flops: float | None = None
    cpu: str = ""

    @property
    def candidate(self) -> Candidate:
        return self.timing.candidate

    @property
    def ratio(self) -> float | None:
        """The candidate's time over the baseline's, or None if it failed."""
        if self.status != Status.OK or not self.timing.seconds or not self.baseline.seconds:
            return None
        return self.timing.seconds / self.baseline.seconds


def to_line(record: Record) -> str:
    fields = {
        FORMAT_KEY: FORMAT_VERSION,
        "stage": record.stage,
        "status": record.status,
        "error": record.error or None,
        **_timing_fields(record.timing),
        "baseline": _timing_fields(record.baseline),
        "target": record.target,
        "threads": record.threads,
        "cpu": record.cpu or None,
        "flops": record.flops,
        "workload": record.workload,
    }
    return json.dumps(_without_none(fields), allow_nan=False) + "\n"


def _timing_fields(timing: Timing) -> dict[str, object]:
    return _without_none(
        {
            "algorithm": timing.candidate.algorithm,
            "template_version": timing.candidate.template_version,
            "schedule": dict(timing.candidate.knobs),
            "seconds": timing.seconds,
            "estimate": timing.estimate,
        }
    )


def _without_none(fields: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}


def from_fields(fields: Mapping[str, Any]) -> Record:
    """Raises ValueError unless all that a choice rests on is there. Other keys are ignored."""
    record = Record(
        workload=_text(fields.get("workload")),
        target=_text(fields.get("target")),
        threads=_integer(fields.get("threads")),
        timing=_timing(fields),
        baseline=_timing(_object(fields.get("baseline"))),
        stage=TrialStage(_text(fields.get("stage"))),
        status=_text(fields.get("status")),
        error=_remark(fields.get("error")),
        flops=_positive(fields.get("flops")),
        cpu=_remark(fields.get("cpu")),
    )
    if record.threads < 1 or (record.status == Status.OK and record.ratio is None):
        raise ValueError(fields)
    return record


def _timing(fields: Mapping[str, Any]) -> Timing:
    schedule = _object(fields.get("schedule"))
    knobs = tuple(sorted((name, _integer(value)) for name, value in schedule.items()))
    algorithm, version = _text(fields.get("algorithm")), _integer(fields.get("template_version"))
    return Timing(
        Candidate(algorithm, version, knobs),
        _positive(fields.get("estimate")),
        _positive(fields.get("seconds")),
    )


def _object(value: object) -> Mapping[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(value)
    return value


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(value)
    return value


def _remark(value: object) -> str:
    return value if isinstance(value, str) else ""


def _integer(value: Any) -> int:
    """Some JSON tools write 2 as 2.0."""
    if type(value) not in (int, float) or not abs(value) < _LARGEST or value != int(value):
        raise ValueError(value)
    return int(value)


def _positive(value: Any) -> float | None:
    return value if type(value) in (int, float) and 1 / _LARGEST < value < _LARGEST else None
