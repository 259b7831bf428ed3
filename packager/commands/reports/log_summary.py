"""`packager inspect LOG`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from packager.commands.console.terminal import plural, print_json, print_table
from packager.commands.reports.log_plot import write_plots
from packager.tune.evidence import Evidence
from packager.tune.gains import GAIN_COLUMNS, best_trial, gain_cells, gain_of
from packager.tune.keys import label_of
from packager.tune.log_file import Log, read_log
from packager.tune.records import Record


def inspect_log(path: Path, as_json: bool, html: Path | None) -> None:
    log = read_log(path)
    tasks = _tasks(log.records)
    if html:
        write_plots(html, path, tasks)
    if as_json:
        print_json(_as_json(log, tasks))
        return
    print(f"{plural(len(log.records), 'record')} for {plural(len(tasks), 'task')}")
    if log.damaged_lines:
        print(plural(len(log.damaged_lines), "torn or damaged line"))
    if log.newer_records:
        print(f"{plural(log.newer_records, 'record')} in a newer format: upgrade Packager")
    if log.tvm_records:
        print(f"{plural(log.tvm_records, 'TVM record')}, of no use here: run `packager tune`")
    rows = [
        (label_of(r.workload), r.target, str(r.threads), *gain_cells(gain_of(task)))
        for task in tasks
        for r in task.records[:1]
    ]
    if rows:
        print()
        print_table([("task", "target", "threads", *GAIN_COLUMNS), *rows], "<<>>>>>><")


def _tasks(records: Sequence[Record]) -> list[Evidence]:
    """Without the model, the default is taken to be the one that was last compared with."""
    groups = defaultdict(list)
    for record in records:
        groups[record.target, record.threads, record.workload].append(record)
    return [Evidence(group, group[-1].baseline.candidate) for group in groups.values()]


def _as_json(log: Log, tasks: Sequence[Evidence]) -> dict[str, object]:
    return {
        "records": len(log.records),
        "damaged_lines": log.damaged_lines,
        "newer_records": log.newer_records,
        "tvm_records": log.tvm_records,
        "tasks": [_task_as_json(task) for task in tasks],
    }


def _task_as_json(task: Evidence) -> dict[str, object]:
    record, gain, trial = task.records[0], gain_of(task), best_trial(task)
    return {
        "workload": record.workload,
        "target": record.target,
        "threads": record.threads,
        "trials": gain.trials,
        "failures": gain.failures,
        "default_ms": gain.default_seconds and gain.default_seconds * 1e3,
        "tuned_ms": gain.best_seconds and gain.best_seconds * 1e3,
        "algorithm": gain.best and gain.best.algorithm,
        "schedule": gain.best and dict(gain.best.knobs),
        "stage": gain.stage,
        "best_trial_speedup": trial and trial[1],
        "why_default": gain.remark or None,
    }
