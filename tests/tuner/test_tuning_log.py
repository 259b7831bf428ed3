"""A log is advice: whatever it holds, the build is right, and says what it did with it."""

import codecs
import json
import os
import random
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import onnx
import pytest
from command_line import cli, refusal
from paths import DATA
from support import LEVELS, Net, check
from tuning_support import (
    PADDED,
    as_node,
    one_conv,
    other_points,
    tasks_of,
    timed,
    tuned_nodes,
    write_log,
)

import packager
from packager.ir.dtype import DType
from packager.ir.graph import TensorType
from packager.target import resolve_target
from packager.topi.selection import default_choice
from packager.topi.workload import Argument, Workload
from packager.topi.workload import TrialStage as Operator
from packager.tune.advice import Advice
from packager.tune.keys import workload_key
from packager.tune.log_file import LogWriter, read_log
from packager.tune.records import Status, TrialStage, to_line

VERSION_1 = DATA / "version1.log"
MODEL, FEEDS = one_conv()


def _conv(net, x, cin, cout, *kernel, **attrs):
    pads = [size // 2 for size in kernel] * 2
    return net.op("Relu", net.conv(x, cin, cout, kernel, pads=pads, **attrs))


def googlenet_style(net, x):
    pooled = net.op("MaxPool", x, kernel_shape=[3, 3], **PADDED)
    branches = [
        _conv(net, x, 16, 9, 1, 1),
        _conv(net, _conv(net, x, 16, 12, 1, 1), 12, 18, 3, 3),
        _conv(net, pooled, 16, 5, 1, 1),
    ]
    return _conv(net, net.op("Concat", *branches, axis=1), 32, 16, 1, 1)


def inception_style(net, x):
    factored = _conv(net, _conv(net, x, 16, 10, 1, 7), 10, 20, 7, 1)
    pooled = net.op("AveragePool", x, kernel_shape=[3, 3], **PADDED)
    return net.conv(net.op("Concat", factored, pooled, axis=1), 36, 24, [3, 3])


def mobilenet_style(net, x):
    wide = net.op("Clip", net.conv(x, 16, 36, [1, 1]), net.const(0), net.const(6))
    narrow = net.conv(_conv(net, wide, 36, 36, 3, 3, group=36), 36, 16, [1, 1])
    return _conv(net, net.op("Add", x, narrow), 16, 16, 3, 3, group=16, strides=[2, 2])


def resnet_style(net, x):
    inner = _conv(net, x, 16, 24, 3, 3, strides=[2, 2])
    inner = net.batchnorm(net.conv(inner, 24, 24, [3, 3], **PADDED), 24)
    y = net.op("Relu", net.op("Add", inner, net.conv(x, 16, 24, [1, 1], strides=[2, 2])))
    return net.op("MatMul", net.op("Flatten", net.op("GlobalAveragePool", y)), net.weight(24, 10))


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(s, marks=pytest.mark.slow) for s in range(1, 6))]
)
@pytest.mark.parametrize("style", [googlenet_style, inception_style, mobilenet_style, resnet_style])
def test_any_subset_of_a_log_builds_at_every_level(style, seed, tmp_path):
    net, rng = Net(seed), random.Random(seed)
    model = net.model(style(net, net.input("x", net.randn(1, 16, 9, 10))))
    by_level = {level: tasks_of(model, level) for level in LEVELS}
    keys = {level: {task.key for task in each} for level, each in by_level.items()}
    assert all(bool(keys[level]) == (level > 0) for level in LEVELS)
    tasks = {task.key: task for each in by_level.values() for task in each}
    records = [
        timed(task, point, rng.uniform(0.3, 0.9))
        for task in tasks.values()
        for others in [other_points(task)]  # with wide vectors, a small layer has few
        for point in [*rng.sample(others, min(2, len(others))), *task.space.favourites]
    ]
    for level in LEVELS:
        kept = rng.sample(sorted(tasks), len(tasks) * 3 // 4)
        subset = [record for record in records if record.workload in kept and rng.random() < 0.7]
        rng.shuffle(subset)
        log = write_log(tmp_path / "subset.log", subset)
        graph = check(model, net.feeds, opt_level=level, tuning_log=log).graph
        fitting = keys[level] & {record.workload for record in subset}
        assert bool(tuned_nodes(graph)) == bool(fitting)


@cache
def task():
    return tasks_of(MODEL)[0]


def winner():
    return timed(task(), other_points(task())[0], 0.5)


def good():
    """The winner's line, after that of a slower candidate."""
    return to_line(timed(task(), other_points(task())[1], 0.9)) + to_line(winner())


def edited(**changes):
    return json.dumps(json.loads(to_line(winner())) | changes) + "\n"


def schedule():
    return dict(winner().candidate.knobs)


AUTOTVM_1 = '{"i": ["llvm", "topi_nn_conv2d", [], {}, [], {"i": 7}], "r": [[0.1], 0], "v": 0.1}\n'
AUTOTVM_2 = '{"input": ["llvm", "conv2d.x86", [], {}], "config": {"index": 3}, "result": [[1]]}\n'
ANSOR = '{"i": [["[\\"3f\\"]", "llvm"], [[], [["SP", 2, 0]]]], "r": [[0.1], 0], "v": "v0.6"}\n'
META_SCHEDULE = (
    '[0,[[[["GetBlock",[],["conv","main"],["b0"]]],[[3,[2,4]]]],[1e+10],{"kind":"llvm"},'
    '[["TENSOR","float32",[1,16]]]]]\n'
)
META_WORKLOAD = '["10293847561029384756","ugEAAAAAAAB7CiAgInJvb3QiOiAxLCAK"]\n'

# What the file holds, and what the build says of it.
USELESS = {
    "another target": (lambda: edited(target="aarch64"), "1 record for another target (aarch64)"),
    "another model": (
        lambda: to_line(timed(tasks_of(one_conv(size=9)[0])[0], 0, 0.5)),
        "1 record for kernels that this build does not have",
    ),
    "template version": (lambda: edited(template_version=0), "for another template version"),
    "unknown template": (lambda: edited(algorithm="fft\x1b"), r"unknown template (fft\x1b)"),
    "missing knob": (
        lambda: edited(schedule=dict(list(schedule().items())[1:])),
        "with missing or unknown knobs",
    ),
    "unknown knob": (lambda: edited(schedule=schedule() | {"z": 1}), "missing or unknown knobs"),
    "outside the space": (
        lambda: "".join(edited(schedule=dict.fromkeys(schedule(), n)) for n in (-1, 10**9)),
        "2 records with values outside the schedule space",
    ),
    "only failures": (
        lambda: edited(status="crash") + edited(status="melted", seconds=None),
        "2 records of failed trials (crash, melted)",
    ),
    "newer format": (lambda: edited(packager_log=2), "1 record in a newer log format"),
    "wrong types": (
        lambda: (
            edited(seconds=float("nan"))
            + edited(seconds=-1)
            + edited(threads="2")
            + edited(schedule=dict.fromkeys(schedule(), "__import__('os').abort()"))
            + edited(baseline=[])
            + '{"packager_log": 1, "schedule": '
            + "[" * 100_000
        ),
        "6 torn or damaged lines",
    ),
    "empty": (lambda: "", "is unused"),
    "only comments": (lambda: "# nothing yet\n\n", "is unused"),
    "only a torn line": (lambda: good()[:9], "1 torn or damaged line (at line 1)"),
    "AutoTVM 0.1": (lambda: AUTOTVM_1 * 3, "TVM records"),
    "AutoTVM 0.2": (lambda: "# tuned\n" + AUTOTVM_2 * 3, "TVM records"),
    "auto-scheduler": (lambda: ANSOR * 3, "TVM records"),
    "MetaSchedule": (lambda: META_SCHEDULE * 3, "TVM records"),
    "MetaSchedule's workloads": (lambda: META_WORKLOAD * 3, "TVM records"),
}
UNTIDY = {
    "torn last line": lambda: (good() + good()[:70]).encode(),
    "no last newline": lambda: good().strip().encode(),
    "blank lines and comments": lambda: ("# by Zoë\n\n  \n" + good() + "\n  # end").encode(),
    "CRLF": lambda: good().replace("\n", "\r\n").encode(),
    "byte-order mark": lambda: to_line(winner()).encode("utf-8-sig"),
    "UTF-16": lambda: good().replace("\n", "\r\n").encode("utf-16"),
    "UTF-16, big-endian": lambda: codecs.BOM_UTF16_BE + good().encode("utf-16-be"),
    "joined after a torn line": lambda: (good()[:70] + to_line(winner())).encode(),
    "joined in two encodings": lambda: b"# a\n" + to_line(winner()).encode("utf-16"),
    "joined with a TVM log": lambda: (ANSOR + good()).encode(),
    "joined with MetaSchedule's": lambda: (META_SCHEDULE.strip() + good()).encode(),
    "rewritten by a JSON tool": lambda: json.dumps(
        json.loads(edited(note=[1]), parse_int=float), sort_keys=True, separators=(",", ":")
    ).encode(),
}
QUICK_AT_3 = [3, *(pytest.param(level, marks=pytest.mark.slow) for level in (0, 1, 2))]


@pytest.mark.parametrize("level", QUICK_AT_3)
@pytest.mark.parametrize("kind", USELESS)
def test_a_useless_log_builds_with_defaults_and_says_why(kind, level, tmp_path, caplog):
    (log := tmp_path / "a.log").write_text(USELESS[kind][0]())
    assert not tuned_nodes(check(MODEL, FEEDS, opt_level=level, tuning_log=log).graph)
    assert caplog.text.count(USELESS[kind][1]) == 1 if level == 3 else caplog.text


@pytest.mark.parametrize("kind", USELESS)
def test_strict_log_refuses_a_useless_log(kind, tmp_path):
    (log := tmp_path / "a.log").write_text(USELESS[kind][0]())
    with pytest.raises(packager.PackagerError, match=r"a\.log is (stale|unused)"):
        packager.build(MODEL, tmp_path / "out", tuning_log=log, strict_log=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("level", QUICK_AT_3)
@pytest.mark.parametrize("kind", UNTIDY)
def test_an_untidy_log_is_used(kind, level, tmp_path):
    (log := tmp_path / "a.log").write_bytes(UNTIDY[kind]())
    graph = check(MODEL, FEEDS, opt_level=level, tuning_log=log, strict_log=level == 3).graph
    assert level < 3 or tuned_nodes(graph) == [as_node(winner())]


@pytest.mark.parametrize("level", LEVELS)
def test_all_those_logs_together_build_at_every_level(level, tmp_path, caplog):
    contents = [make().encode() for make, _ in USELESS.values()]
    logs = []
    for number, content in enumerate(contents + [make() for make in UNTIDY.values()]):
        logs.append(tmp_path / f"{number}.log")
        logs[-1].write_bytes(content)
    check(MODEL, FEEDS, opt_level=level, tuning_log=logs)
    assert caplog.text.count("packager tune MODEL.onnx") == 1


def chosen(tmp_path, records, level=3, threads=None):
    """What a build would take for the convolution: its source and its point at level 3."""
    workload = tasks_of(MODEL, level)[0].problem.workload
    advice = Advice([write_log(tmp_path / "a.log", records)], threads, is_strict=False)
    target = resolve_target("host")
    choice = advice.chooser([workload], target, default_choice)(workload, target)
    schedules = [(each.algorithm, each.schedule) for each in task().space.choices]
    return choice.source, schedules.index((choice.algorithm, choice.schedule))


def test_later_stages_overrule_earlier_ones_in_any_order(tmp_path):
    a, b = other_points(task())[:2]
    search = [timed(task(), a, 0.5), timed(task(), b, 0.8)]
    confirm = [timed(task(), a, 0.9, TrialStage.CONFIRM), timed(task(), b, 0.8, TrialStage.CONFIRM)]
    cases = [
        (search, a),
        (search + confirm, b),
        ([*search, *confirm, timed(task(), b, 1.1, TrialStage.MODEL)], task().default),
        ([*search, replace(search[0], status=Status.WRONG)], b),
        ([timed(task(), a, 0.98)], task().default),  # which is within a quick trial's noise
        ([timed(task(), a, 1.5)], task().default),
    ]
    for records, expected in cases:
        for order in (1, -1):
            assert chosen(tmp_path, records[::order]) == ("tuned", expected)


def test_the_thread_count_with_the_most_records_is_used(tmp_path, caplog):
    a, b = other_points(task())[:2]
    records = [replace(timed(task(), a, 0.5), threads=1), *[timed(task(), b, 0.8)] * 2]
    assert chosen(tmp_path, records) == ("tuned", b)
    assert "1 record for another thread count (1; --tuned-for-threads is 2)" in caplog.text
    assert chosen(tmp_path, records, threads=1) == ("tuned", a)
    assert chosen(tmp_path, records, threads=4) == ("default", task().default)


def test_a_record_must_beat_the_default_of_this_opt_level(tmp_path, caplog):
    model, feeds = one_conv(channels=64, size=24)
    [fast], [plain] = tasks_of(model), tasks_of(model, 2)
    assert fast.space.candidates[fast.default].algorithm.startswith("winograd")
    fast.key = plain.key  # one layer at both levels, as when its neighbours are convolutions
    target = resolve_target("host")

    def choice(records, allowed):
        workload = replace(plain.problem.workload, stages=allowed.problem.workload.stages)
        advice = Advice([write_log(tmp_path / "a.log", records)], None, is_strict=False)
        return advice.chooser([workload], target, default_choice)(workload, target)

    better = plain.space.candidates[other_points(plain)[0]]
    assert choice([timed(plain, other_points(plain)[0], 0.8)], fast).source == "default"
    assert "compared only with another default" in caplog.text
    points = fast.space.points
    records = [
        timed(fast, other_points(fast, "winograd_f2")[0], 0.5),
        timed(fast, points[plain.space.candidates[plain.default]], 2.0),
        timed(fast, points[better], 1.5),
    ]
    graph = check(model, feeds, opt_level=2, tuning_log=write_log(tmp_path / "b", records)).graph
    assert tuned_nodes(graph) == [as_node(records[2])]
    assert "that this opt level or --disable-pass rules out (winograd_f2)" in caplog.text


def test_a_log_serves_another_model_with_the_same_layer(tmp_path):
    net = Net(seed=5)
    shared = net.op("Relu", net.conv(net.input("image", FEEDS["x"]), 16, 24, [3, 3], **PADDED))
    first = _conv(net, shared, 24, 8, 1, 1)
    [layer, _] = tasks_of(net.model(first))
    record = timed(layer, other_points(layer)[0], 0.5)
    other = net.model(_conv(net, shared, 24, 5, 1, 1))
    graph = check(other, net.feeds, tuning_log=write_log(tmp_path / "a.log", [record])).graph
    assert tuned_nodes(graph) == [as_node(record)]


@pytest.fixture
def model_file(tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_the_command_reports_what_was_tuned_and_passed_over(model_file, tmp_path):
    (tmp_path / "a.log").write_text(good())
    (tmp_path / "b.log").write_text(good() + edited(template_version=0))
    build = ["build", model_file, "-o", tmp_path / "out", "--tuning-log", tmp_path / "a.log"]
    build += ["--tuning-records", tmp_path / "b.log"]
    ending = cli(*build)
    assert (ending.status, ending.out.splitlines()[-1]) == (0, "tuned 1 of 1 tunable kernel")
    assert "b.log, passed over:\n  1 record for another template version" in ending.err
    ending = cli(*build, "--strict-log")
    assert ending.status == 1
    assert "b.log is stale" in ending.err


def test_what_is_no_log_is_an_error(model_file, tmp_path):
    (tmp_path / "notes.txt").write_text("# notes\nbuy milk\n")
    (tmp_path / "graph.json").write_text(json.dumps({"nodes": [1]}, indent=2))
    (tmp_path / "other.jsonl").write_text('{"loss": 0.3}\n{}\n[1]\n')
    cases = dict.fromkeys(["model.onnx", "notes.txt", "graph.json", "other.jsonl"], "is not a tun")
    for name, message in (cases | {"missing.log": "No such file", "": "Is a directory"}).items():
        ending = cli("build", model_file, "-o", tmp_path / "out", "--tuning-log", tmp_path / name)
        assert (ending.status, ending.out) == (1, "")
        assert message in ending.err
    ending = cli("build", model_file, "-o", tmp_path / "out", "--strict-log")
    assert (ending.status, "needs a tuning log" in ending.err) == (1, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_log_cut_anywhere_can_be_appended_to(encoding, tmp_path):
    whole, log = good().encode(encoding), tmp_path / "a.log"
    first = len(good().splitlines()[0].encode(encoding))
    for size in [0, *range(4, first - 1, 7), *range(first, len(whole) - 3, 7)]:
        log.write_bytes(whole[:size])
        with LogWriter(log) as writer:
            writer.append(winner())
        records = read_log(log).records
        assert (len(records), records[-1]) == (1 + (size >= first), winner())
        assert log.read_text(encoding if size else "utf-8").endswith(to_line(winner()))


@pytest.mark.parametrize("content", [META_SCHEDULE, META_WORKLOAD])
def test_metaschedules_files_are_inspected_and_never_appended_to(content, tmp_path):
    (log := tmp_path / "database.json").write_text(content * 2)
    assert "2 TVM records" in cli("inspect", log).out
    with pytest.raises(packager.PackagerError, match="is a TVM log"):
        LogWriter(log)


@pytest.mark.parametrize("writer", [None, ["yes"], ["tr", "\\0", "x"]], ids=["device", "y", "x"])
def test_an_endless_log_or_line_is_refused(writer, model_file, tmp_path):
    with (
        Path("/dev/zero").open("rb") as zeros,
        subprocess.Popen(writer or ["true"], stdin=zeros, stdout=subprocess.PIPE) as source,
    ):
        log = tmp_path / "endless.log"
        log.symlink_to(f"/dev/fd/{source.stdout.fileno()}" if writer else "/dev/zero")
        for command in (["build", model_file, "-o", tmp_path / "o", "--tuning-log"], ["inspect"]):
            assert "over 128 MB, the limit for a pipe or a device" in refusal(*command, log)


def test_a_log_can_come_through_a_pipe():
    with subprocess.Popen(["cat", VERSION_1], stdout=subprocess.PIPE) as source:
        piped = read_log(Path(f"/dev/fd/{source.stdout.fileno()}"))
    assert piped.records == read_log(VERSION_1).records


def test_each_record_and_each_new_name_is_synced(tmp_path, monkeypatch):
    log, line, synced = tmp_path / "a" / "b" / "c.log", to_line(winner()), []

    def note(descriptor):
        path = Path(f"/proc/self/fd/{descriptor}").resolve()
        synced.append(path if path.is_dir() else path.read_text())

    monkeypatch.setattr(os, "fsync", note)
    for _ in range(2):
        with LogWriter(log) as writer:
            writer.append(winner())
    assert synced == [*log.parents[:3], line, line * 2]


def test_a_log_that_cannot_be_synced_can_be_written():
    with LogWriter(Path(os.devnull)) as writer:
        writer.append(winner())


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
    point, page = other_points(task())[0], tmp_path / "plot.html"
    records = [timed(task(), task().default, 0.2), timed(task(), point, trial)]  # noise, a trial
    for stage, ratio in later.items():
        record = timed(task(), point, ratio or 1, stage)
        records.append(record if ratio else replace(record, status="rejected", error="slower"))
    log = write_log(tmp_path / "a.log", records)
    [summary] = json.loads(cli("inspect", log, "--json", "--html", page).out)["tasks"]
    assert summary["best_trial_speedup"] == pytest.approx(1 / trial)
    for shown in (summary["why_default"], cli("inspect", log).out, html := page.read_text()):
        assert why in shown
    assert f"best trial {max(1, 1 / trial):.2f} times" in html
    assert html.count('class="link"') == len(later)


def test_a_build_with_a_log_does_not_need_the_tune_extra(model_file, tmp_path):
    (log := tmp_path / "a.log").write_text(good())
    script = (
        "import sys; sys.modules.update(xgboost=None, distributed=None, dask=None)\n"
        "from packager.cli import main; sys.exit(main(sys.argv[1:]))"
    )

    def without_extra(*arguments):
        command = [sys.executable, "-c", script, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    built = without_extra("build", model_file, "-o", tmp_path / "out", "--tuning-log", log)
    assert "tuned 1 of 1" in built.stdout
    for flags in ([], ["--cost-model", "random", "--scheduler", "127.0.0.1:1"]):
        refused = without_extra("tune", model_file, "-o", log, *flags)
        assert (refused.returncode, "aot-packager[tune]" in refused.stderr) == (1, True)


def version_1_workload(**spelled_out):
    """Written by hand, as passes may come to give the model another one."""
    x, w, b, y = (
        TensorType(DType.FLOAT32, shape)
        for shape in ((1, 16, 8, 8), (24, 16, 3, 3), (24,), (1, 24, 8, 8))
    )
    attrs = tuple(sorted({"pads": (1, 1, 1, 1), **spelled_out}.items()))
    return Workload(
        (Argument(x, (0, 1, 128, 16)), Argument(w, (144, 9, 3, 1), True), Argument(b, (1,), True)),
        (Argument(y, (0, 1, 192, 24)),),
        (
            Operator("Conv", attrs, (0, 1, 2), (y,), ("direct",)),
            Operator("Relu", (), (3,), (y,), ()),
        ),
    )


def test_a_layer_has_one_key_however_its_exporter_spells_it():
    plain = workload_key(version_1_workload())
    neutral = {"auto_pad": "NOTSET", "dilations": (1, 1), "group": 1, "kernel_shape": (3, 3)}
    assert workload_key(version_1_workload(**neutral)) == plain
    assert workload_key(version_1_workload(dilations=(1, 2))) != plain


def test_a_version_1_log_keeps_its_meaning():
    summary = json.loads(cli("inspect", VERSION_1, "--json").out)
    assert (summary["records"], summary["damaged_lines"]) == (6, [])
    assert summary["tasks"] == [
        {
            "workload": workload_key(version_1_workload()),
            "target": "x86-64-v2",
            "threads": 2,
            "trials": 4,
            "failures": {"timeout": 1},
            "default_ms": pytest.approx(0.02),
            "tuned_ms": pytest.approx(0.016),
            "algorithm": "winograd_f2",
            "schedule": {"groups": 1, "rows": 4, "tiles": 8, "vectors": 3},
            "stage": "model",
            "best_trial_speedup": pytest.approx(1.33, abs=0.01),
            "why_default": None,
        }
    ]
    check(MODEL, FEEDS, target="x86-64-v2", tuning_log=VERSION_1)


def test_inspect_summarises_and_plots_a_log(tmp_path):
    log, page = tmp_path / "history", tmp_path / "plot.html"
    log.write_text(VERSION_1.read_text() + edited(workload="<script>\x1b") + ANSOR + "{", "utf-16")
    ending = cli("inspect", log, "--html", page)
    assert ending.status == 0
    assert ending.out.startswith("7 records for 2 tasks\n1 torn or damaged line\n1 TVM record")
    row = "Conv+Relu 3x3 1x16x8x8 -> 1x24x8x8 x86-64-v2 2 4 1 0.020 0.016 1.25x winograd_f2"
    assert row in " ".join(ending.out.split())
    assert "\x1b" not in ending.out
    html = page.read_text()
    parts = ("<svg", '"own"', '"trial"', '"failed"', "<script")
    assert [html.count(part) for part in parts] == [2, 1, 3, 1, 0]
    assert "best trial 1.33 times the default's speed; a build gets 1.25" in html
    for arguments in ([log, "--html", log], [tmp_path, "--html", page]):
        assert cli("inspect", *arguments).status == 1
    assert len(read_log(log).records) == 7
