"""No damage to a tuning log breaks a command, and a full disk does it none."""

import json
import re
import shutil

import onnx
import pytest
from command_line import cli
from handmade import run_python
from mutations import damaged_bytes, damaged_json, runs, strict_json, succeeded
from support import assert_close, reference
from tuning_support import one_conv, other_points, tasks_of, timed, write_log

import packager
from packager.errors import PackagerError
from packager.topi.selection import default_choice
from packager.tune.advice import Advice
from packager.tune.log_file import read_log
from packager.tune.records import TrialStage

MODEL, FEEDS = one_conv(kernel=1)


@pytest.fixture(scope="module")
def task():
    [task] = tasks_of(MODEL, threads=1)
    return task


@pytest.fixture
def log(task, tmp_path):
    """One winner, at every stage, and some losers."""
    onnx.save(MODEL, tmp_path / "m.onnx")
    winner, *losers = other_points(task)[:3]
    records = [timed(task, task.default, 1.0), *(timed(task, point, 1.5) for point in losers)]
    return write_log(
        tmp_path / "a.log", records + [timed(task, winner, 0.5, s) for s in TrialStage]
    )


def damaged_logs(rng, count, log):
    content = log.read_bytes()
    records = list(map(json.loads, content.splitlines()))
    for _ in range(count):
        share, kept = rng.choice((0.2, 1)), rng.sample(records, rng.randint(1, len(records)))
        lines = (damaged_json(rng, each) if rng.random() < share else each for each in kept)
        text = "".join(f"{json.dumps(line)}\n" for line in lines).encode()
        log.write_bytes(damaged_bytes(rng, text) if rng.random() < 0.3 else text)
        yield log.read_bytes()


@runs(quick=40, long=1500)
def test_fuzzed_it_is_inspected_and_gives_only_valid_schedules(task, log, tmp_path, rng, count):
    workload, target, tuned = task.problem.workload, task.problem.target, 0
    for _ in damaged_logs(rng, count, log):
        succeeded(cli("inspect", log))
        if succeeded(ending := cli("inspect", log, "--json", "--html", tmp_path / "page.html")):
            strict_json(ending.out)
            assert not re.search('<i>|[ "MHV](nan|inf)\\b', (tmp_path / "page.html").read_text())
        try:
            choice = Advice([log], None, False).chooser([workload], target, default_choice)
        except PackagerError as error:
            assert "is not a tuning log" in str(error)
            continue
        schedule = choice(workload, target).schedule
        assert schedule in [each.schedule for each in task.space.choices]
        tuned += schedule != default_choice(workload, target).schedule
    assert 0.1 < tuned / count < 0.9


@runs(quick=3, long=100)
def test_fuzzed_a_build_is_right_or_refuses(log, tmp_path, rng, count):
    [(name, expected)], builds = reference(MODEL, FEEDS).items(), 0
    for _ in damaged_logs(rng, count, log):
        flags = ["--tuning-log", log, *["--strict-log"] * (rng.random() < 0.2)]
        if succeeded(cli("build", tmp_path / "m.onnx", "-o", tmp_path / "out", *flags)):
            assert_close(packager.load(tmp_path / "out").run(FEEDS)[name], expected)
            builds += 1
    assert builds > count / 2


@pytest.mark.slow
@runs(quick=4, long=12)
def test_fuzzed_the_tuner_goes_on_from_it_or_refuses(log, tmp_path, rng, count):
    resumed = 0
    for content in damaged_logs(rng, count, log):
        model = rng.choice(("xgboost", "random"))
        flags = ("--threads", 1, "--trials", 6, "--cost-model", model)
        ending = cli("tune", tmp_path / "m.onnx", "-o", log, *flags)
        assert log.read_bytes().startswith(content)
        if succeeded(ending):
            assert read_log(log).records
            resumed += "going on from" in ending.err
    assert resumed > count / 4


def test_a_long_run_of_digits_in_a_shape_is_read_at_once(log):
    log.write_text(log.read_text().replace("float32[1,", f"float32[{'9' * 500},"))
    assert "6 records for 1 task" in cli("inspect", log).out


def test_a_full_disk_leaves_no_part_of_a_record(log, tmp_path):
    script = """
        import resource, sys
        from pathlib import Path
        from packager.errors import PackagerError
        from packager.tune.log_file import LogWriter

        log = Path(sys.argv[1])
        with LogWriter(log) as writer:
            resource.setrlimit(resource.RLIMIT_FSIZE, (log.stat().st_size + 50,) * 2)
            try:
                writer.append(writer.earlier.records[0])
            except PackagerError as error:
                print(error)
    """
    copy = shutil.copy(log, tmp_path / "copy.log")
    assert "a disk with room" in run_python(script, copy)
    assert copy.read_bytes() == log.read_bytes()
