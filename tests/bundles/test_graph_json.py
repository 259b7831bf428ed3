"""graph.json as other tools read it, rewrite it and damage it."""

import json
import re
import shutil

import numpy as np
import onnx
import pytest
from command_line import cli
from mutations import assert_clear, damaged_bytes, damaged_json, runs, strict_json, succeeded
from onnx_text import parse
from watching import contents

import packager

MODEL = """
    g (float[n, 4] x, float[n, 4] z, float[4] bound) => (float[n, 4] y, float[n, 4] gap)
    <float[4, 4] w = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, %d}> {
        h = MatMul(x, w)  k = MatMul(h, w)  y = Min(k, bound)  gap = Sub(x, z)
    }
"""
BOUND = [np.inf, -np.inf, np.nan, 2.0]
FLAGS = {"dim": {"n": [1, 2]}, "const": {"bound": BOUND}, "name": "net"}
WEIGHTS = np.arange(1, 17).reshape(4, 4)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graph")
    for name, last in (("net", 16), ("other", 99)):
        model = parse(MODEL % last)
        model.ir_version = 10
        onnx.save(model, folder / f"{name}.onnx")
    packager.build(folder / "net.onnx", folder / "out", **FLAGS)
    return folder


@pytest.fixture
def bundle(built, tmp_path):
    return shutil.copytree(built / "out", tmp_path / "out")


def feed(rows):
    x = np.arange(rows * 4, dtype=np.float32).reshape(rows, 4)
    return {"x": x, "z": x * 3}


def assert_right(outputs, rows):
    x = feed(rows)["x"]
    assert list(outputs) == ["y", "gap"]
    np.testing.assert_array_equal(outputs["y"], np.minimum(x @ WEIGHTS @ WEIGHTS, BOUND))
    np.testing.assert_array_equal(outputs["gap"], -2 * x)


def test_it_is_strict_json_whatever_the_constants(built, bundle):
    spelled = {"bound": ["Infinity", "-Infinity", "NaN", 2]}
    graph = strict_json((bundle / "graph.json").read_text())
    assert graph["constants"] == graph["build"]["flags"]["const"] == spelled
    assert strict_json(cli("inspect", bundle, "--json").out)["constants"] == spelled
    assert not packager.build(built / "net.onnx", bundle, **FLAGS)


def _indented(text):
    return json.dumps(json.loads(text), indent="\t", sort_keys=True)


def _numbers_as(template):
    return lambda text: re.sub(r"(?<=[ \[])(\d+)(?=[,\]}\n])", template, text).encode()


FORMS = {
    "git on Windows": lambda text: text.replace("\n", "\r\n").encode(),
    "Notepad": lambda text: _indented(text).replace("\n", "\r\n").encode("utf-8-sig"),
    "one line": lambda text: json.dumps(json.loads(text), separators=",:").encode(),
    "points": _numbers_as(r"\1.0"),
    "exponents": _numbers_as(r"\1e+0"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_reformatted_one_runs_and_a_build_restores_it(built, bundle, form):
    text = (bundle / "graph.json").read_text()
    assert FORMS[form](text) != text.encode()
    (bundle / "graph.json").write_bytes(FORMS[form](text))
    assert_right(packager.load(bundle).run(feed(2)), 2)
    assert cli("inspect", bundle).out == cli("inspect", built / "out").out
    assert "matches" in cli("verify", built / "net.onnx", bundle).out
    if form == "Notepad":
        (bundle / "net.h").write_bytes((bundle / "net.h").read_text().encode("utf-8-sig"))
        assert packager.build(built / "net.onnx", bundle, **FLAGS)
        assert contents(bundle) == contents(built / "out")


def test_one_that_is_not_utf_8_is_refused_and_a_build_restores_it(built, bundle):
    text = (bundle / "graph.json").read_text()
    for encoding in ("utf-32", "utf-16-le", "utf-16"):
        (bundle / "graph.json").write_bytes(text.encode(encoding))
        with pytest.raises(packager.DeploymentError, match=r"not UTF-8 text\n.*save it as UTF-8"):
            packager.load(bundle)
    assert (
        'holds the bundle "net"'
        in cli("build", built / "other.onnx", "-o", bundle, "--dim=n=1").err
    )
    assert packager.build(built / "net.onnx", bundle, **FLAGS)
    assert contents(bundle) == contents(built / "out")


@pytest.mark.parametrize("site", [(), ("--runner", "env")])
def test_names_that_were_swapped_are_refused_wherever_it_runs(bundle, site):
    text = (bundle / "graph.json").read_text()
    swapped = re.sub('"[xz]"', lambda name: '"z"' if name[0] == '"x"' else '"x"', text)
    (bundle / "graph.json").write_text(swapped)
    assert "are not those of the library" in cli("run", bundle, *site).err


def test_a_merge_conflict_is_placed(bundle):
    text = (bundle / "graph.json").read_text()
    (bundle / "graph.json").write_text(text.replace("\n", "\n<<<<<<< HEAD\n", 1))
    assert "is not JSON (at line 2)" in cli("inspect", bundle).err


def test_a_bare_nan_is_not_json(bundle):
    text = (bundle / "graph.json").read_text()
    (bundle / "graph.json").write_text(text.replace('"NaN"', "NaN"))
    assert "is not JSON" in cli("inspect", bundle).err


def damaged_graphs(rng, count, bundle):
    content = (bundle / "graph.json").read_bytes()
    graph = json.loads(content)
    # Half of the time, spare what signatures_crc32 covers, so more damage gets past the reader.
    covered = ("target", "dim", "inputs", "outputs", "variants")
    unchecked = {key: value for key, value in graph.items() if key not in covered}
    for _ in range(count):
        if rng.random() < 0.15:
            damaged = damaged_bytes(rng, content)
        else:
            part = rng.choice((graph, unchecked))
            spared = {key: value for key, value in graph.items() if key not in part}
            damaged = json.dumps(damaged_json(rng, part) | spared).encode()
        (bundle / "graph.json").write_bytes(damaged)
        yield damaged


@runs(quick=300, long=10_000)
def test_fuzzed_it_loads_and_runs_right_or_is_refused(bundle, rng, count):
    refusals = 0
    for _ in damaged_graphs(rng, count, bundle):
        rows = rng.choice((1, 2))
        try:
            with packager.load(bundle, 1) as model:
                assert_right(model.run(feed(rows)), rows)
        except packager.PackagerError as error:
            assert_clear(str(error))
            refusals += 1
    assert 0.2 < refusals / count < 0.8


@pytest.fixture
def no_timing(monkeypatch):
    for name in ("bench.SECONDS", "bench.WARM_UP_SECONDS", "reports.bundle_page._SECONDS"):
        monkeypatch.setattr(f"packager.commands.{name}", 0)
    monkeypatch.setattr("packager.commands.bench.PROBE_SECONDS", 0)


@runs(quick=30, long=1500)
def test_fuzzed_each_command_is_right_or_refuses(built, bundle, tmp_path, no_timing, rng, count):
    np.savez(inputs := tmp_path / "in.npz", **feed(2))
    outputs, successes = tmp_path / "out.npz", 0
    for number, _ in enumerate(damaged_graphs(rng, count, bundle)):
        if succeeded(ending := cli("inspect", bundle, "--json")):
            strict_json(ending.out)
        succeeded(cli("inspect", bundle, "--html", tmp_path / "page.html", "--threads", 1))
        site = ("--runner", "env") if number % 50 == 49 else ()
        if succeeded(cli("run", bundle, "--inputs", inputs, "--outputs", outputs, *site)):
            assert_right(dict(np.load(outputs)), 2)
            successes += 1
        succeeded(cli("bench", bundle, "--threads", 1, *["--profile"] * (number % 40 == 39)))
        succeeded(cli("verify", built / "net.onnx", bundle, "--dim", "n=2"))
        # A mismatch makes it follow the memory plan.
        succeeded(cli("verify", built / "other.onnx", bundle))
    assert 0.2 < successes / count < 0.8


@runs(quick=3, long=100)
def test_fuzzed_a_build_over_it_repairs_it_or_changes_nothing(built, bundle, rng, count):
    repairs = 0
    for _ in damaged_graphs(rng, count, bundle):
        before = contents(bundle)
        try:
            packager.build(built / "net.onnx", bundle, **FLAGS)
        except packager.PackagerError as error:
            assert "graph.json is not from a Packager build" in str(error)
            assert contents(bundle) == before
        else:
            assert contents(bundle) == contents(built / "out")
            repairs += 1
    assert repairs > 0.9 * count
