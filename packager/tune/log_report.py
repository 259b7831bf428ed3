"""Tells the user which records of the tuning logs a build skipped, and why."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from packager.errors import PackagerError
from packager.support.notices import logger
from packager.tune.evidence import SkipReason
from packager.tune.log_file import Log
from packager.tune.records import Record

_RETUNE = "tune again with: packager tune MODEL.onnx -o NEW.log"
_MAX_EXAMPLES = 4


class LogReport:
    """Each record must have been used or skipped before the report is emitted."""

    def __init__(self, logs: Sequence[Log], is_strict: bool) -> None:
        self._logs, self._is_strict = logs, is_strict
        self._used: set[Record] = set()
        self._skipped: dict[Record, SkipReason] = {}

    def use(self, record: Record) -> None:
        self._used.add(record)

    def skip(self, record: Record, reason: SkipReason) -> None:
        self._skipped[record] = reason

    def emit(self, threads: int | None) -> None:
        """Warns, or raises under --strict-log. `threads` is the count that the build followed."""
        if from_tvm := ", ".join(str(log.path) for log in self._logs if log.tvm_records):
            logger.warning(
                "skipped the TVM records in %s: their schedules describe other kernels\n  %s",
                from_tvm,
                _RETUNE,
            )
        faults = []
        for log in self._logs:
            groups = self._groups(log)
            if lines := _explain(log, groups, threads):
                logger.warning("in %s, skipped:\n  %s", log.path, "\n  ".join(lines))
            stale = [reason.value for reason in groups if reason.is_stale]
            if stale := stale + [SkipReason.FORMAT.value] * bool(log.newer_records):
                faults.append(f"{log.path} is stale: it has records {', '.join(stale)}")
            elif self._used.isdisjoint(log.records):
                faults.append(f"{log.path} is unused: it has no record that this build can use")
                if not (self._is_strict or log.tvm_records):
                    logger.warning("%s", faults[-1])
        if self._is_strict and faults:
            raise PackagerError(f"{'; '.join(faults)}\n  leave out --strict-log, or {_RETUNE}")

    def _groups(self, log: Log) -> dict[SkipReason, list[Record]]:
        groups = defaultdict(list)
        for record in log.records:
            if record not in self._used:
                groups[self._skipped[record]].append(record)
        return {reason: groups[reason] for reason in SkipReason if reason in groups}


def _explain(
    log: Log, groups: Mapping[SkipReason, Sequence[Record]], threads: int | None
) -> list[str]:
    lines = []
    for reason, records in groups.items():
        details = _examples(_detail(record, reason) for record in records)
        if reason is SkipReason.THREADS:
            details += f"; --tuned-for-threads is {threads}"
        remark = f" ({details})" if details else ""
        lines.append(f"{_count(len(records), 'record')} {reason.value}{remark}")
    if log.newer_records:
        lines.append(f"{_count(log.newer_records, 'record')} {SkipReason.FORMAT.value}")
    if log.damaged_lines:
        count = _count(len(log.damaged_lines), "torn or damaged line")
        lines.append(f"{count} (at line {_examples(map(str, log.damaged_lines))})")
        if not log.is_utf8:
            lines.append("part of the log is not UTF-8: convert each log before you join them")
    return lines


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _detail(record: Record, reason: SkipReason) -> str:
    match reason:
        case SkipReason.TARGET:
            return record.target
        case SkipReason.THREADS:
            return str(record.threads)
        case SkipReason.FAILED:
            return "" if record.ratio else record.status
        case SkipReason.WORKLOAD | SkipReason.BASELINE:
            return ""
    return record.candidate.algorithm


def _examples(texts: Iterable[str]) -> str:
    """Text from a log is cut short, and cannot hold a control character."""
    distinct = [ascii(text[:40])[1:-1] for text in dict.fromkeys(texts) if text]
    return ", ".join(distinct[:_MAX_EXAMPLES] + ["..."] * (len(distinct) > _MAX_EXAMPLES))
