"""The command line, as a user meets it."""

import contextlib
import io
import json
import logging
import os
import pty
import re
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from command_line import cli, refusal, succeeds
from onnx import TensorProto, helper, numpy_helper
from paths import ROOT

from packager import commands
from packager.commands.checking.comparison import compare
from packager.commands.console import progress
from packager.runtime.version import VERSION

COMMAND = [sys.executable, "-m", "packager"]
HIDE_CURSOR, SHOW_CURSOR, ERASE_LINE = b"\x1b[?25l", b"\x1b[?25h", b"\x1b[2K"
WEIGHTS = np.random.default_rng(0).standard_normal((4, 6)).astype(np.float32)
X = np.random.default_rng(1).standard_normal((2, 4)).astype(np.float32)
Y = np.maximum(X.astype(np.float64) @ WEIGHTS, 0)


def save_model(path, nodes, inputs, outputs, weights=WEIGHTS, **save_options):
    graph = helper.make_graph(
        nodes,
        "graph",
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in inputs.items()],
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in outputs.items()],
        [numpy_helper.from_array(weights, "w")],
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])
    onnx.save(model, path, **save_options)
    return path


def save_dense(path, weights=WEIGHTS, **save_options):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["h"]), helper.make_node("Relu", ["h"], ["y"])]
    return save_model(
        path, nodes, {"x": ["batch", 4]}, {"y": ["batch", 6]}, weights, **save_options
    )


def manifest_of(bundle):
    return json.loads((bundle / "graph.json").read_text())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("a model") / "dense.onnx"
    return save_dense(path, save_as_external_data=True, size_threshold=0, location="dense.data")


@pytest.fixture(scope="module")
def bundle(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("a bundle")
    succeeds("build", model, "-o", path, "--dim", "batch=2")
    return path


def test_version():
    result = subprocess.run([*COMMAND, "--version"], capture_output=True, text=True, check=True)
    assert result.stdout == f"packager {VERSION}\n"


@pytest.mark.parametrize("shapes", ["x:[3,4]", "3x4"])
def test_build_passes_its_flags_on(model, tmp_path, shapes):
    out, dump = tmp_path / "out", tmp_path / "dump"
    options = ["-O2", "--target", "x86-64-v2", "--name", "net", "--disable-pass", "fuse"]
    outcome = succeeds(
        "compile", model, "-o", out, "--input-shapes", shapes, "--dump-ir", dump, *options
    )
    manifest = manifest_of(out)
    assert (manifest["opt_level"], manifest["target"]) == (2, "x86-64-v2")
    assert manifest["inputs"][0]["shape"] == [3, 4]
    assert ["Relu"] in [node["ops"] for node in manifest["nodes"]]
    assert any(dump.iterdir())
    assert str(out / "libnet.so") in outcome.out
    assert "\r" not in outcome.err


def test_build_refuses_bad_input(model, tmp_path):
    out = tmp_path / "out"
    assert "--dim batch=" in refusal("build", model, "-o", out)
    assert "absent.onnx" in refusal("build", tmp_path / "absent.onnx", "-o", out)
    assert "x86-64-v3" in refusal("build", model, "-o", out, "--dim", "batch=1", "--target", "z80")
    assert not out.exists()


def test_a_log_gets_progress_only_now_and_then(monkeypatch, capsys):
    monkeypatch.setattr(progress, "monotonic", iter(range(11)).__next__)
    with progress.show_progress() as show:
        for done in range(1, 11):
            show("compiling", done, 10)
    assert capsys.readouterr().err == "compiling 4/10\ncompiling 8/10\n"


def test_a_terminal_gets_a_bar_and_ctrl_c_ends_the_build(tmp_path):
    digits = ROOT / "examples/digits/digits.onnx"
    screen, terminal = pty.openpty()
    with subprocess.Popen(
        [*COMMAND, "build", digits, "-o", tmp_path / "out"],
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # CI may ignore it
    ) as process:
        os.close(terminal)
        shown = b""
        while b"importing" not in shown:
            shown += os.read(screen, 4096)
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(OSError):  # how a terminal says that the last writer has gone
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert process.returncode == 130
    assert shown.rindex(SHOW_CURSOR) > shown.rindex(HIDE_CURSOR)
    assert shown.endswith(ERASE_LINE + b"error: interrupted\r\n")
    assert b"Traceback" not in shown
    assert not (tmp_path / "out" / "graph.json").exists()


def test_names_stay_text_in_the_bar_and_above_it(monkeypatch):
    name, warning = "[bold]x[/] :smile: {0} 'y'", "[/red] :smile: 12 " * 9
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    screen.isatty = lambda: True
    with progress.show_progress() as show:
        show(f"{name}\x07", 1, 2)
        logging.getLogger("packager").warning(warning)
    assert f"{name}\\x07 1/2" in screen.getvalue()
    assert f"{ERASE_LINE.decode()}warning: {warning}\n" in screen.getvalue()


def test_an_unchanged_build_loads_no_large_library_even_on_a_terminal(tmp_path):
    nodes = [helper.make_node("Mul", ["x", "k"], ["y"])]
    model = save_model(tmp_path / "m.onnx", nodes, {"x": ["n"], "k": [1]}, {"y": ["n"]})
    arguments = ["build", model, "-o", tmp_path / "out", "--dim", "n=2", "--const", "k=[2]"]
    succeeds(*arguments)
    script = (
        "import sys; from packager.cli import main; sys.stderr.isatty = lambda: True; main(); "
        "print({'rich', 'numpy', 'onnx', 'filelock', 'psutil'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, *arguments]
    printed = subprocess.check_output(command, env=os.environ | {"TERM": "xterm"}, text=True)
    assert re.fullmatch(r".* is up to date.*\nset\(\)\n", printed)


def test_random_inputs_are_announced_and_repeatable(bundle, tmp_path):
    for threads in (1, 2):
        path = tmp_path / f"{threads}.npy"
        assert "random" in succeeds("run", bundle, "--threads", threads, "--outputs", path).err
    assert np.load(tmp_path / "1.npy").any()
    np.testing.assert_array_equal(np.load(tmp_path / "1.npy"), np.load(tmp_path / "2.npy"))


def test_print_top(bundle, tmp_path):
    np.save(tmp_path / "x.npy", X)
    out = succeeds("run", bundle, "--inputs", tmp_path / "x.npy", "--print-top", 3).out
    rows = np.array([line.split() for line in out.splitlines() if line.split()[0].isdigit()], float)
    np.testing.assert_array_equal(rows[:, 0], np.argsort(-Y, kind="stable")[:, :3].ravel())
    np.testing.assert_allclose(rows[:, 1], -np.sort(-Y)[:, :3].ravel(), atol=1e-4)


def test_a_failed_write_leaves_the_old_outputs(bundle, tmp_path):
    outputs = tmp_path / "o.npz"
    outputs.write_text("old")
    script = (
        "import resource, sys; from packager.cli import main; "
        "from packager.commands.running import array_files as f; write = f.write_arrays; "
        "f.write_arrays = lambda *a: (resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99)), "
        "write(*a)); sys.exit(main())"
    )
    command = [sys.executable, "-c", script, "run", bundle, "--outputs", outputs]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert f"error: cannot write {outputs}" in result.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"o.npz": "old"}


@pytest.mark.parametrize("name", ["graph.json", "params.bin", "libdense.so", "dense.h"])
def test_outputs_never_replace_a_file_of_the_bundle(bundle, name):
    assert "would overwrite" in refusal("run", bundle, "--outputs", bundle / name)


def test_outputs_can_go_to_a_pipe(bundle, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        succeeds("run", bundle, "--outputs", tmp_path / "pipe")
        assert np.load(io.BytesIO(pipe.read()))["y"].shape == (2, 6)
    assert stat.S_ISFIFO((tmp_path / "pipe").stat().st_mode)


def test_bench_profiles_each_kernel(bundle):
    nodes = manifest_of(bundle)["nodes"]
    result = json.loads(succeeds("bench", bundle, "--threads", 2, "--profile", "--json").out)
    assert (result["format_version"], result["threads"]) == (1, 2)
    assert 0 < result["min_ms"] <= result["median_ms"] <= result["p90_ms"]
    assert sum(kernel["share"] for kernel in result["kernels"]) == pytest.approx(1)
    for kernel, node in zip(result["kernels"], nodes, strict=True):
        assert kernel["algorithm"] == node["algorithm"]
        assert kernel["gflop_per_s"] * kernel["median_ms"] * 1e6 == pytest.approx(node["flops"])

    text = succeeds("bench", bundle, "--profile").out
    assert all(word in text for word in ("GFLOP/s", "median", nodes[0]["algorithm"]))


def test_verify_tells_a_match_from_a_mismatch(model, bundle, tmp_path):
    assert "matches onnxruntime" in succeeds("verify", model, bundle).out
    succeeds("verify", save_dense(tmp_path / "near.onnx", WEIGHTS * 1.0005), bundle)
    outcome = cli("verify", save_dense(tmp_path / "far.onnx", WEIGHTS * 1.002), bundle)
    assert outcome.status == 1
    assert outcome.out.splitlines()[1].split() == ["y", "2.0e-03", "MISMATCH"]
    assert 'output "y"' in outcome.err


def test_verify_says_when_the_model_is_another(model, bundle, tmp_path):
    def verify(path):
        outcome = cli("verify", path, bundle, "--json")
        notes = [line for line in outcome.err.splitlines() if "hash" in line]
        return outcome.status, json.loads(outcome.out)["same_model"], notes

    def note(path):
        return [f"note: {path} is not the file that {bundle} was built from: its hash differs"]

    copy = shutil.copytree(model.parent, tmp_path / "copy") / model.name
    assert verify(copy) == (0, True, [])
    near = save_dense(tmp_path / "near.onnx", WEIGHTS * 1.0005)
    assert verify(near) == (0, False, note(near))
    copy.with_suffix(".data").write_bytes((WEIGHTS * 2).tobytes())
    assert verify(copy) == (1, False, note(copy.with_suffix(".data")))
    assert "build it again from this one" in cli("verify", copy, bundle).err


def test_verify_follows_constants_and_cuts(model, tmp_path):
    nodes = [
        helper.make_node("Mul", ["x", "gain"], ["scaled"]),
        helper.make_node("MatMul", ["scaled", "w"], ["inner"]),
        helper.make_node("Unknown", ["inner", "late"], ["y"], domain="com.example"),
    ]
    inputs = {"x": [2, 4], "gain": [1], "late": [2, 6]}
    whole, out = save_model(tmp_path / "whole.onnx", nodes, inputs, {"y": [2, 6]}), tmp_path / "out"
    succeeds("build", whole, "-o", out, "--const", "gain=2.5", "--output-names", "inner")
    assert [tensor["name"] for tensor in manifest_of(out)["outputs"]] == ["inner"]
    assert "matches onnxruntime" in succeeds("verify", whole, out).out
    assert 'tensor "inner"' in refusal("verify", model, out)


def test_verify_names_its_extra(model, bundle, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "aot-packager[verify]" in refusal("verify", model, bundle)


@pytest.mark.parametrize(
    ("actual", "expected", "agree"),
    [
        ([1000.0, 0.9], [1000.0, 0.0], True),
        ([1000.0, 1.1], [1000.0, 0.0], False),
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1.0], True),
        ([np.inf, 2.0], [np.inf, 1.0], False),
        ([np.nan, 1.0], [0.0, 1.0], False),
        ([0.0, 1.0], [np.nan, 1.0], False),
        ([np.nan], [np.inf], False),
        ([-np.inf], [np.inf], False),
        ([0.0], [0.0], True),
        ([1e-30], [0.0], False),
        ([2**60 + 1], [2**60], False),
        ([1], [1.0], False),
        ([[1.0]], [1.0], False),
        ([], [], True),
        (1.0, 2.0, False),
        ([-1e9, 0.5], [-1e9, 0.0], False),
        ([-1e9, -1e9, 2.0], [-1e9, -1e9, 1.0], False),
        ([-1e9 + 64, 1.0], [-1e9, 1.0], True),
        ([-1e300, 1.7e308, 2.0], [-1e300, 1.7e308, 1.0], False),
        ([1.0, 2e-9], [1.0, 6e-8], True),  # a saturated Sigmoid
    ],
)
def test_comparison(actual, expected, agree):
    assert (compare(np.array(actual), np.array(expected)).fault is None) == agree


def test_inspect_a_bundle(bundle):
    manifest = manifest_of(bundle)
    assert json.loads(succeeds("inspect", bundle, "--json").out) == manifest
    text = succeeds("inspect", bundle).out
    assert all(word in text for word in ("[2, 4]", "MatMul", manifest["nodes"][0]["algorithm"]))


def test_inspect_a_model(model, tmp_path):
    survey = json.loads(succeeds("inspect", model, "--json").out)
    assert survey["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["batch", 4]}]
    assert (survey["operators"], survey["refusals"]) == ({"MatMul": 1, "Relu": 1}, [])
    assert "--dim batch=" in succeeds("inspect", model).out

    node = helper.make_node("Unknown", ["x"], ["y"], name="mystery", domain="com.example")
    refused = save_model(tmp_path / "refused.onnx", [node], {"x": [1]}, {"y": [1]})
    assert "mystery" in succeeds("inspect", refused).out.partition("would refuse")[2]


@pytest.mark.parametrize("command", ["run", "bench", "inspect"])
def test_a_folder_without_a_bundle_is_refused(command, tmp_path):
    assert str(tmp_path) in refusal(command, tmp_path)


@pytest.mark.parametrize("command", ["run", "bench", "inspect"])
def test_using_a_bundle_does_not_load_the_compiler(command, bundle):
    script = (
        "import sys; from packager.cli import main; assert main() == 0; "
        "assert not {'onnx', 'llvmlite', 'onnxruntime', 'psutil', 'rich'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, command, bundle], check=True)


def test_a_closed_pipe_is_silent(bundle):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*COMMAND, "inspect", bundle], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (1, b"")


def test_a_full_standard_output_is_named(bundle):
    with Path("/dev/full").open("wb") as full:
        result = subprocess.run([*COMMAND, "inspect", bundle], stdout=full, stderr=subprocess.PIPE)
    assert result.returncode == 1
    assert b"cannot write the output: No space left on device\n  free some" in result.stderr


def test_the_commands_import_one_way():
    """A command imports no other, and each folder only those before it."""
    root = Path(commands.__file__).parent
    order = ["console", "running", "checking", "reports"]
    for path in root.rglob("*.py"):
        own = path.relative_to(root).parts[0]
        allowed = order[: order.index(own) + 1] if own in order else order
        imported = re.findall(r"packager\.commands(?:\.| import )(\w+)", path.read_text())
        assert set(imported) <= set(allowed), path
