"""What `packager inspect` and the tuner's table say of a log."""

import json
import re
from dataclasses import replace

import pytest
from command_line import cli
from tuning_support import (
    ANSOR,
    CONV,
    conv_task,
    edited_line,
    lines_of,
    other_points,
    tasks_of,
    timed,
    write_log,
)

from packager.tune.gains import gains_text
from packager.tune.log_file import read_log
from packager.tune.measure.runner import Outcome
from packager.tune.records import Status, TrialStage


@pytest.fixture(scope="module")
def task():
    return tasks_of(CONV, target="x86-64-v2")[0]


@pytest.fixture
def log(task, tmp_path):
    """The default, a winner at every stage, a loser and a timeout."""
    best, slow, hung = other_points(task, "winograd_f2")[:3]
    records = [
        timed(task, task.default, 1),
        timed(task, best, 0.75),
        timed(task, slow, 1.5),
        task.record(TrialStage.SEARCH, Outcome(task.config(hung), Status.TIMEOUT)),
        timed(task, best, 0.76, TrialStage.CONFIRM),
        timed(task, best, 0.8, TrialStage.MODEL),
    ]
    return write_log(tmp_path / "history", records)


def test_the_table_of_gains_is_plain_text_on_any_terminal(log, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "dumb", "COLUMNS": "20"}.items():
        monkeypatch.setenv(name, value)
    [task] = tasks_of(CONV, target="x86-64-v2", records=read_log(log).records)
    task.label = "[bold]a[/bold] :smile: " + "long " * 50 + "name"
    header, row, *_ = gains_text([task], None).splitlines()
    columns = "calls  trials  failed  default ms  tuned ms   gain  schedule"
    assert header == f"#  {'task':{len(task.label)}}  {columns}"
    cells = "      1       4       1       1.000     0.800  1.25x  winograd_f2 "
    assert row.startswith(f"1  {task.label}{cells}")


def test_inspect_summarises_a_log_as_json(task, log):
    summary = json.loads(cli("inspect", log, "--json").out)
    assert (summary["records"], summary["damaged_lines"]) == (6, [])
    assert summary["tasks"] == [
        {
            "workload": task.key,
            "target": "x86-64-v2",
            "threads": 2,
            "trials": 4,
            "failures": {"timeout": 1},
            "default_ms": pytest.approx(1),
            "tuned_ms": pytest.approx(0.8),
            "algorithm": "winograd_f2",
            "schedule": lines_of(log, "model")[0]["schedule"],
            "stage": "model",
            "best_trial_speedup": pytest.approx(1.33, abs=0.01),
            "why_default": None,
        }
    ]


def test_inspect_summarises_and_plots_a_log(log, tmp_path):
    page = tmp_path / "plot.html"
    log.write_text(
        log.read_text() + edited_line(workload="<script>\x1b") + ANSOR + "{", "utf-8-sig"
    )
    ending = cli("inspect", log, "--html", page)
    assert ending.status == 0
    assert ending.out.startswith("7 records for 2 tasks\n1 torn or damaged line\n1 TVM record")
    row = "Conv+Relu 3x3 1x16x8x8 -> 1x24x8x8 x86-64-v2 2 4 1 1.000 0.800 1.25x winograd_f2"
    assert row in " ".join(ending.out.split())
    assert "\x1b" not in ending.out
    html = page.read_text()
    groups = re.findall(r'(?s)<g class="(default|trial|failed)">(.*?)</g>', html)
    dots = sorted(kind for kind, body in groups for _ in range(body.count("<use")))
    assert dots == ["default", "failed", "trial", "trial", "trial"]
    assert (html.count("<svg"), html.count("<script")) == (2, 0)
    assert "best trial 1.33 times the default's speed; a build gets 1.25" in html
    for arguments in ([log, "--html", log], [tmp_path, "--html", page]):
        assert cli("inspect", *arguments).status == 1
    assert len(read_log(log).records) == 7


@pytest.mark.parametrize(
    ("trial", "later", "why"),
    [
        (1.5, {}, "nothing was faster"),
        (0.98, {}, "the best trial, 1.02x, is within the noise"),
        (0.25, {TrialStage.CONFIRM: 1.25}, "the best trial, 4.00x, was 0.80x when measured again"),
        (
            0.25,
            {TrialStage.CONFIRM: 0.5, TrialStage.MODEL: 1},
            "4.00x, was 1.00x in the whole model",
        ),
        (
            0.25,
            {TrialStage.CONFIRM: 0.5, TrialStage.MODEL: None},
            "4.00x, failed later (rejected: slower)",
        ),
    ],
)
def test_inspect_says_why_the_best_trial_is_not_taken(trial, later, why, tmp_path):
    point, page = other_points(conv_task())[0], tmp_path / "plot.html"
    records = [
        timed(conv_task(), conv_task().default, 0.2),
        timed(conv_task(), point, trial),
    ]  # noise, a trial
    for stage, ratio in later.items():
        record = timed(conv_task(), point, ratio or 1, stage)
        records.append(record if ratio else replace(record, status="rejected", error="slower"))
    log = write_log(tmp_path / "a.log", records)
    [summary] = json.loads(cli("inspect", log, "--json", "--html", page).out)["tasks"]
    assert summary["best_trial_speedup"] == pytest.approx(1 / trial)
    for shown in (summary["why_default"], cli("inspect", log).out, html := page.read_text()):
        assert why in shown
    assert f"best trial {max(1, 1 / trial):.2f} times" in html
    assert html.count('class="link"') == len(later)
