"""The command that writes the performance page."""

import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from paths import ROOT

from benchmarks.chart import chart, draw
from benchmarks.race import TUNED, UNTUNED, Race
from benchmarks.tables import speed_table


def race(ours, **more):
    return Race({UNTUNED: [ours], "ncnn": [9.0], "onnxruntime": [1.0], **more}, 0.0)


def test_the_table_has_each_thread_count_and_the_geometric_means():
    races = {1: {"a": race(0.5), "b": race(0.125)}, 2: {"a": race(2.0), "b": race(0.5)}}
    *_, means, first, _ = speed_table({"Models": races}).splitlines()

    assert "| **4.00** / **1.00** |" in means
    assert first.startswith("| a | 500 / 2000 | 1000 / 1000 | 9000 / 9000 | 2.00 / 0.50 |")


def test_the_chart_draws_a_loss_as_long_as_a_win():
    groups = {"Models": {1: {"win": race(0.5, **{TUNED: [0.4]}), "$loss$ & <co>": race(2.0)}}}
    (axes,) = draw(groups, "Some CPU").axes

    win, loss = (bar.get_window_extent() for bar in axes.patches)
    assert win.xmin == pytest.approx(loss.xmax)
    assert win.width == pytest.approx(loss.width)
    assert win.width > 10
    assert "$loss$ & <co>" in ElementTree.fromstring(chart(groups, "Some CPU")).itertext()


@pytest.mark.slow
def test_a_report_goes_on_where_it_stopped_and_keeps_the_prose(tmp_path):
    for name in ("resnet18", "mine"):
        shutil.copy(ROOT / "examples/digits/digits.onnx", tmp_path / f"{name}.onnx")
    page = tmp_path / "page.md"
    prose = "Before.\n<!-- benchmarks.report: speed -->stale<!-- end of speed -->\nAfter.\n"
    page.write_text(prose)

    def report(*more):
        command = [sys.executable, "-m", "benchmarks.report", tmp_path, "resnet18", "mine", *more]
        command += ["--legacy", tmp_path, "--work", tmp_path / "work", "--document", page]
        command += ["--threads=1", "--rounds=1", "--peers=onnxruntime", "--parts=speed,footprint"]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    stopped = report("--time-budget", "0.001")
    assert (stopped.returncode, page.read_text()) == (1, prose)
    assert "models/resnet18:" in stopped.stderr
    assert "run the same command again" in stopped.stderr

    resumed = report()
    assert resumed.returncode == 0, resumed.stderr
    assert re.findall(r"^(\w+/\w+):", resumed.stderr, re.M) == ["models/mine", "legacy/resnet18"]
    text = page.read_text()
    assert re.match(r"Before\.\n.*\(page\.svg\).*Legacy.*\nAfter\.\n.*peak memory", text, re.S)
    assert "stale" not in text
    assert text.count("| resnet18 |") == 3
    assert "mine" in page.with_suffix(".svg").read_text()

    assert report().returncode == 0
    assert page.read_text() == text
