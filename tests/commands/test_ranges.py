"""Every command on bundles with ranged dimensions."""

import json
import re
import sys

import numpy as np
import onnx
import pytest
from command_line import cli, parsed, refusal, succeeds
from onnx import numpy_helper
from onnx_text import parse
from paths import ROOT
from support import assert_close, reference
from toolchains import output_of

import packager

ENCODER = """g (int64[batch, tokens] ids) => (float[batch, tokens, 24] y) {
    x = Gather(table, ids)
    h = MatMul(x, w)
    r = Relu(h)
    y = MatMul(r, v)
}"""
RANGES = "--dim", "batch=1..4", "--dim", "tokens=1..40@12"


def saved(folder, text, **shapes):
    model, rng = parse(text), np.random.default_rng(0)
    for name, shape in shapes.items():
        data = rng.standard_normal(shape).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(data, name))
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def as_json(*arguments):
    return json.loads(succeeds(*arguments, "--json").out)


def sizes_tried(report):
    return [each["dim"] for each in report["outputs"]]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    return saved(folder, ENCODER, table=(50, 16), w=(16, 32), v=(32, 24))


@pytest.fixture(scope="module")
def bundle(model):
    summary = succeeds("build", model, "-o", model.parent / "out", *RANGES).out
    assert "kernels for batch=1..4@2 tokens=1..40@12," in summary
    return model.parent / "out"


@pytest.fixture(autouse=True)
def brief_timings(monkeypatch):
    for name in ("WARM_UP_SECONDS", "SECONDS", "PROBE_SECONDS"):
        monkeypatch.setattr(f"packager.commands.bench.{name}", 0.01)
    monkeypatch.setattr("packager.commands.reports.bundle_page._SECONDS", 0.01)


@pytest.mark.parametrize(
    ("flag", "text", "value"),
    [
        ("dim", "n=1..512", {"n": "1..512"}),
        ("dim", "n = 0 .. 9 @ 4", {"n": "0..9@4"}),
        ("dim", "b=1,8 n=1..512@64,k=3", {"b": (1, 8), "n": "1..512@64", "k": (3,)}),
        ("input_shapes", "x:[1, 32 .. 96,8..9@8]", {"x": (1, "32..96", "8..9@8")}),
        ("input_shapes", "x:1..8x3x32..96@64 y:2", {"x": ("1..8", 3, "32..96@64"), "y": (2,)}),
        ("input_shapes", '{"x": [1, "2..5"]}', {"x": (1, "2..5")}),
    ],
)
def test_ranges_are_read_as_people_type_them(flag, text, value):
    for command in (("build", "m", "-o", "o"), ("tune", "m", "-o", "o"), ("inspect", "m")):
        assert parsed(*command, f"--{flag.replace('_', '-')}", text)[flag] == value


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("build m -o o --dim n=9..1", "out of order"),
        ("build m -o o --dim n=1..9@10", "out of order"),
        ("build m -o o --dim n=1..", "such as 1..512@64"),
        ("build m -o o --dim n=1-9", "range such as 1..512"),
        ("build m -o o --dim n=1,4..8", "one range, or a list"),
        ("build m -o o --input-shapes x:[1,9..3]", "out of order"),
        ("bench o --dim n=1..8", "runs at one size"),
    ],
)
def test_wrong_ranges_are_wrong_usage(line, message):
    outcome = cli(*line.split())
    assert outcome.status == 2
    assert message in outcome.err


def test_an_unchanged_build_shows_its_ranges_without_numpy(model, bundle):
    script = (
        "import sys, packager.cli as c; c.main(sys.argv[1:]); assert 'numpy' not in sys.modules"
    )
    arguments = "build", model, "-o", bundle, *RANGES, "--json"
    report = json.loads(output_of(sys.executable, "-c", script, *arguments, cwd=ROOT))
    (variant,) = report["variants"]
    spans = [(d["name"], d["low"], d["high"], d["typical"]) for d in variant["dimensions"]]
    assert (report["built"], spans) == (False, [("batch", 1, 4, 2), ("tokens", 1, 40, 12)])


def test_run_takes_typical_or_given_sizes_or_those_of_its_inputs(model, bundle, tmp_path):
    assert "typical size, batch=2 tokens=12" in succeeds("run", bundle).err
    report = as_json("run", bundle, "--dim", "tokens=7")
    assert (report["dim"], report["outputs"][0]["shape"]) == ({"batch": 2, "tokens": 7}, [2, 7, 24])
    feed, file = {"ids": np.arange(33).reshape(3, 11)}, tmp_path / "in.npz"
    np.savez(file, **feed)
    succeeds("run", bundle, "--inputs", file, "--outputs", tmp_path / "y.npy")
    assert_close(np.load(tmp_path / "y.npy"), reference(model, feed)["y"])
    assert sizes_tried(as_json("verify", model, bundle, "--inputs", file)) == [
        {"batch": 3, "tokens": 11}
    ]
    assert "rules out" in refusal("run", bundle, "--inputs", file, "--dim", "tokens=7")
    assert '"tokens" must be 1 to 40' in refusal("run", bundle, "--dim", "tokens=41")
    assert "batch=1..4@2" in refusal("run", bundle, "--dim", "length=4")
    np.savez(file, ids=np.zeros((5, 1), np.int64))
    assert '"batch" is 5, and must be 1 to 4' in refusal("run", bundle, "--inputs", file)


def test_bench_gives_rates_only_where_it_knows_the_work(bundle):
    outcome = succeeds("bench", bundle, "--profile", "--dim", "tokens=5,12", "--json")
    other, typical = json.loads(outcome.out)["variants"]
    assert "left out except at the typical sizes" in outcome.err
    assert (other["gflop_per_s"], other["roofline"]) == (None, None)
    assert other["kernels"][-1]["output_shape"] == [2, 5, 24]
    assert {(k["gflop_per_s"], k["roofline_ms"]) for k in other["kernels"]} == {(None, None)}
    last = typical["kernels"][-1]
    assert last["gflop_per_s"] * last["median_ms"] * 1e6 == pytest.approx(2 * 24 * 32 * 24)
    assert last["roofline_ms"] > 0
    assert "with batch=2 tokens=5 " in succeeds("bench", bundle, "--profile", "--dim=tokens=5").out


def test_inspect_shows_the_ranges(bundle, tmp_path):
    out = succeeds("inspect", bundle, "--html", tmp_path / "page.html", "--dim", "tokens=9").out
    assert re.search(r"tokens +1 to 40; typically 12", out)
    assert "[batch, tokens, 24]" in out
    page = (tmp_path / "page.html").read_text()
    assert all(text in page for text in ("tokens=1..40@12", "with batch=2 tokens=9", "[2, 9, 24]"))
    assert "is for a model" in refusal("inspect", bundle, "--input-shapes", "ids:[1,2]")


def test_verify_tries_the_ends_the_typical_size_and_tile_edges(model, bundle):
    tried = [tuple(dim.values()) for dim in sizes_tried(as_json("verify", model, bundle))]
    assert tried[:5] == [(2, 12), (1, 1), (4, 40), (4, 1), (1, 40)]
    assert {7, 8, 9, 15, 16, 17} <= {tokens for _, tokens in tried}
    assert len(tried) < 30
    chosen = sizes_tried(as_json("verify", model, bundle, "--dim", "tokens=3"))
    assert {(dim["batch"], dim["tokens"]) for dim in chosen} == {(n, 3) for n in (1, 2, 3, 4)}


def test_verify_names_the_sizes_that_fail_and_the_first_layer(tmp_path):
    text = """g (float[n, 16] x) => (float[n, 24] y) <int64[1] zero = {0}> {
        n = Shape<end = 1>(x)
        rows = Slice(positions, zero, n)
        placed = Add(x, rows)
        h = MatMul(placed, w)
        y = Relu(h)
    }"""
    path = saved(tmp_path, text, positions=(20, 16), w=(16, 24))
    succeeds("build", path, "-o", tmp_path / "out", "--dim", "n=1..20", "-O1")
    changed = onnx.load(path)
    table = next(each for each in changed.graph.initializer if each.name == "positions")
    data = numpy_helper.to_array(table).copy()
    data[16] += 1
    table.CopyFrom(numpy_helper.from_array(data, "positions"))
    onnx.save(changed, path)
    outcome = cli("verify", path, tmp_path / "out")
    failed = re.findall(r"n=(\d+)", re.search("sizes tried: (.*)", outcome.err)[1])
    assert outcome.status == 1
    assert {17, 20} <= set(map(int, failed)) <= {17, 18, 19, 20}
    assert re.search(r'its tensor "placed" has \S+ at \[16, ', outcome.err)


def test_verify_keeps_to_what_the_model_takes(tmp_path):
    """The indices point into a ranged axis, and the two lengths share a table."""
    text = """g (float[past, 4] old, float[new, 4] x, int64[3] picks) => (float[3, 4] y)
        <int64[1] zero = {0}> {
        all = Concat<axis = 0>(old, x)
        n = Shape<end = 1>(all)
        rows = Slice(positions, zero, n)
        placed = Add(all, rows)
        y = Gather(placed, picks)
    }"""
    path = saved(tmp_path, text, positions=(12, 4))
    succeeds("build", path, "-o", tmp_path / "out", "--dim", "past=0..11@9 new=1..12@8")
    outcome = succeeds("verify", path, tmp_path / "out", "--json")
    tried = [(dim["past"], dim["new"]) for dim in sizes_tried(json.loads(outcome.out))]
    assert {(0, 1), (11, 1), (0, 12)} <= set(tried)
    assert max(map(sum, tried)) == 12
    assert "skipped" not in outcome.err
    assert sum(as_json("run", tmp_path / "out")["dim"].values()) <= 12
    assert "does not take past=9 new=9" in refusal("run", tmp_path / "out", "--dim=past=9,new=9")
    assert "checked before each run" in succeeds("inspect", tmp_path / "out").out


def test_lists_and_ranges_mix(model, tmp_path):
    flags = "--dim", "batch=1,3 tokens=1..6", "-O0"
    assert "2 shapes with tokens=1..6@2" in succeeds("build", model, "-o", tmp_path, *flags).out
    tried = {tuple(dim.values()) for dim in sizes_tried(as_json("verify", model, tmp_path))}
    assert tried == {(batch, tokens) for batch in (1, 3) for tokens in range(1, 7)}
    assert as_json("run", tmp_path, "--dim", "batch=3 tokens=5")["dim"] == {"batch": 3, "tokens": 5}


@pytest.mark.slow
def test_a_build_uses_what_tune_found_for_its_ranges(model, tmp_path):
    log, search = tmp_path / "log", ("--trials", "12", "--threads", "1", "--cost-model", "random")
    outcome = succeeds("tune", model, "-o", log, *RANGES, *search)
    assert "2x12x16" in outcome.out or "24x16" in outcome.out
    assert "warning" not in outcome.err
    records = [json.loads(line) for line in log.read_text().splitlines()]
    assert {record["status"] for record in records} <= {"ok", "rejected"}
    assert all(re.search(r"1\.\.(40@12|160@24)", record["workload"]) for record in records)

    # So that the result does not rest on timing, one schedule is made the clear winner.
    winner = next(r for r in records if r["schedule"] != r["baseline"]["schedule"])
    winner |= {"stage": "model", "status": "ok", "seconds": winner["baseline"]["seconds"] / 2}
    log.write_text(json.dumps(winner) + "\n")
    build = "build", model, "-o", tmp_path / "out", "--tuning-log", log, "--strict-log"
    assert as_json(*build, *RANGES)["variants"][0]["tuned"] == 1
    succeeds("verify", model, tmp_path / "out")
    refusal(*build, "--dim", "batch=2 tokens=12")
    with packager.load(tmp_path / "out") as opened:
        assert opened.inputs[0].max_shape == (4, 40)
