"""What each release wrote keeps working.

Release 0.1.0 built `small_model()` for x86-64. Release 0.2.0 tuned and built its net.onnx with
`FLAGS`, so its bundle has two shapes for each of three CPU levels, and a tuned kernel.
Release 0.3.0 (commit 4b6b826) did the same with `THIRD_FLAGS`, for a Winograd convolution.
"""

import hashlib
import json
import platform
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from command_line import cli, succeeds
from handmade import C_FILES
from paths import DATA
from small_model import SHAPE, small_model
from support import Net, assert_close, reference
from toolchains import STRICT, gnu, output_of

import packager
from packager.runtime.manifest import read_manifest, variants_of
from packager.topi.selection import TEMPLATES

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="runs the bundles natively")

FIRST, SECOND = DATA / "bundle_0.1.0", DATA / "release_0.2.0/bundle"
MODEL, LOG = SECOND.with_name("net.onnx"), SECOND.with_name("net.log")
FLAGS = ("--target=x86-64", "--dim=batch=1,2", "--const=gain=2")
THIRD = DATA / "release_0.3.0/bundle"
THIRD_MODEL, THIRD_LOG = THIRD.with_name("net.onnx"), THIRD.with_name("net.log")
THIRD_FLAGS = ("--target=x86-64-v2", "--dim=batch=1,2")
DIGESTS = {
    "bundle_0.1.0": "e717f24b73e52c23a4484983673b6c9734695464beb1c1927c333e3a1edcf464",
    "version1.log": "2ac1a1fcb3d1fe428983358fa8125d3d0b5b7145fc842439ac5b5d1159e8fa98",
    "release_0.2.0": "348833efd6be6b5d7eefa463c793e37033ec2ca6f5d908c4233ca4d05423f3da",
    "release_0.3.0": "f574f059ad56e1d5fca454f58a6549df052cfdf596b1eb495e9f0e66c891b63d",
}


@pytest.mark.parametrize("name", DIGESTS)
def test_the_files_are_as_the_release_wrote_them(name):
    """A failure here is never mended by building them again."""
    digest, root = hashlib.sha256(), DATA / name
    for path in sorted(filter(Path.is_file, [root, *root.rglob("*")])):
        digest.update(path.name.encode() + path.read_bytes())
    assert digest.hexdigest() == DIGESTS[name]


def expected(x):
    return reference(MODEL, {"x": x, "gain": np.array(2, np.float32)})["y"]


def test_python_runs_the_first():
    x, bias = np.arange(60, dtype=np.float32).reshape(SHAPE), np.float32([10, 20, 30, 40, 50])
    with packager.load(FIRST, threads=2) as model:
        assert [each.inputs for each in model.signatures] == [model.inputs]
        outputs = model.run({"x": x, "bias": bias})
    np.testing.assert_array_equal(outputs["total"], x + bias)
    np.testing.assert_array_equal(outputs["scaled"], x * 3 * np.arange(1, 6))


def test_python_runs_each_shape_of_the_second():
    with packager.load(SECOND, threads=2) as model:
        assert [each.inputs[0].shape for each in model.signatures] == [(1, 4, 3, 5), (2, 4, 3, 5)]
        for batch in (1, 2):
            x = np.arange(60 * batch, dtype=np.float32).reshape(batch, 4, 3, 5) - 40
            np.testing.assert_array_equal(model.run({"x": x})["y"], expected(x))


def test_python_runs_each_shape_of_the_third():
    with packager.load(THIRD, threads=2) as model:
        assert [each.inputs[0].shape[0] for each in model.signatures] == [1, 2]
        for signature in model.signatures:
            feeds = {"x": Net().randn(*signature.inputs[0].shape)}
            assert_close(model.run(feeds)["y"], reference(THIRD_MODEL, feeds)["y"])


@pytest.mark.parametrize(
    ("bundle", "kernels"), [(FIRST, 2), (SECOND, 3), (THIRD, 5)], ids=["0.1.0", "0.2.0", "0.3.0"]
)
def test_every_command_takes_it(bundle, kernels, tmp_path, monkeypatch):
    for seconds in ("bench.SECONDS", "bench.WARM_UP_SECONDS", "reports.bundle_page._SECONDS"):
        monkeypatch.setattr(f"packager.commands.{seconds}", 0)
    monkeypatch.setattr("packager.commands.bench.PROBE_SECONDS", 0)
    model = bundle.with_name("net.onnx")
    if bundle == FIRST:
        (proto := small_model()).ir_version = 10
        onnx.save(proto, model := tmp_path / "small.onnx")

    assert "float32" in succeeds("run", bundle).out
    for place in ([], ["--runner=env"]):
        result = json.loads(succeeds("verify", model, bundle, "--json", *place).out)
        assert (result["matches"], result["same_model"]) == (True, bundle != FIRST or None)
    timing = json.loads(succeeds("bench", bundle, "--profile", "--json").out)
    assert len(timing["kernels"]) == kernels
    page = tmp_path / "page.html"
    heading = "kernels with batch=2" if bundle == THIRD else "kernels for x86-64-v2"
    assert heading in succeeds("inspect", bundle, "--html", page).out
    assert f"{kernels} kernels" in page.read_text()
    whole = json.loads((bundle / "graph.json").read_text())
    assert json.loads(succeeds("inspect", bundle, "--json").out) == whole


def test_verify_still_finds_the_layer_that_diverges(tmp_path):
    model = onnx.load(MODEL)
    model.graph.node[0].op_type = "Add"
    onnx.save(model, tmp_path / "other.onnx")
    assert 'diverges is Add "scale"' in cli("verify", tmp_path / "other.onnx", SECOND).err


@pytest.fixture(scope="module")
def rebuilt(tmp_path_factory):
    """Today's build, over a copy of the released one and with its log."""
    folder = shutil.copytree(SECOND, tmp_path_factory.mktemp("releases") / "bundle")
    succeeds("build", MODEL, "-o", folder, "--name=now", "--force", *FLAGS, "--tuning-log", LOG)
    return folder


def tuned(bundle):
    return [
        (variant["target"], variant["dim"], node["algorithm"], node["schedule"])
        for variant in variants_of(read_manifest(bundle))
        for node in variant["nodes"]
        if node["schedule_source"] == "tuned"
    ]


def whole_summary(log):
    summary = json.loads(succeeds("inspect", log, "--json").out)
    assert (summary["records"], summary["damaged_lines"]) == (log.read_text().count("\n"), [])
    return summary


def test_the_log_is_read_whole_and_gives_the_same_schedule(rebuilt):
    ((target, _, algorithm, schedule),) = tuned(SECOND)
    (task,) = whole_summary(LOG)["tasks"]
    assert (task["target"], task["algorithm"], task["schedule"]) == (target, algorithm, schedule)
    # A log is advice: once a template has a new version, its old records are passed over.
    version = json.loads(LOG.read_text().splitlines()[0])["template_version"]
    assert tuned(rebuilt) == (tuned(SECOND) if TEMPLATES[algorithm].version == version else [])


def test_the_third_log_is_read_whole_and_gives_the_same_schedules(tmp_path):
    assert len(whole_summary(THIRD_LOG)["tasks"]) == len(tuned(THIRD)) == 2
    log = "--tuning-log", THIRD_LOG, "--strict-log"
    succeeds("build", THIRD_MODEL, "-o", tmp_path, *THIRD_FLAGS, *log)
    assert tuned(tmp_path) == tuned(THIRD)


def test_a_c_program_mixes_the_releases(rebuilt, tmp_path):
    bundles = {"net": FIRST, "rel": SECOND, "now": rebuilt}
    paths = [f"{flag}{b}" for b in bundles.values() for flag in ("-I", "-L", "-Wl,-rpath,")]
    flags = *paths, *(f"-l{name}" for name in bundles), "-o", tmp_path / "app"
    output_of(gnu("gcc"), "-std=c99", *STRICT, C_FILES / "releases.c", *flags)
    total = expected(np.ones((2, 4, 3, 5), np.float32)).sum()
    assert list(map(float, output_of(tmp_path / "app").split())) == [120, total, total]


@pytest.mark.parametrize("order", [("rel", "now"), ("now", "rel")])
def test_the_c_plus_plus_headers_go_together(rebuilt, order):
    source = "".join(f'#include "{name}.hpp"\n' for name in order)
    source += "".join(
        f"auto {n}(float (&x)[60]) {{ return packager::models::{n}().run(x); }}\n" for n in order
    )
    flags = "-std=c++17", *STRICT, "-fsyntax-only", "-I", SECOND, "-I", rebuilt
    output_of(gnu("g++"), *flags, "-xc++", "-", input=source)
