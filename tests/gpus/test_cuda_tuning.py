"""`packager tune --target cuda`, and pycuda's arrays. Nothing here depends on who is faster."""

import subprocess
import sys
from contextlib import closing
from unittest import mock

import gpu
import onnx
import pytest
import real_pycuda
from command_line import cli
from faulty_templates import GPU_FAULTS, FaultyOnGpu
from gpu_model import lookup_model
from paths import HELPERS
from stateful_models import CACHE, DIM, check_runs, decoder, token_feeds, tokens
from support import Net, check
from tuning_support import PADDED, lines_of, tasks_of, tuned_nodes

import packager
from packager import PackagerError
from packager.backends import CUDA
from packager.runtime.manifest import read_manifest
from packager.topi.selection import CUDA_TEMPLATES
from packager.tune.measure.gpu_harness import STALL_PTX
from packager.tune.measure.local import LocalRunner
from packager.tune.records import Status

SHORT = {"target": "cuda", "cost_model": "random", "trials": 2}


@pytest.fixture(params=["small", pytest.param("real", marks=pytest.mark.slow)])
def pycuda(request, driver, monkeypatch):
    """Puts one on the path, which the tuner's child processes take over."""
    is_real = request.param == "real"
    monkeypatch.syspath_prepend(real_pycuda.built() if is_real else HELPERS / "small_pycuda")


def one_matmul():
    net = Net()
    y = net.op("MatMul", net.input("x", net.randn(9, 16)), net.const(net.randn(16, 16)))
    return net.model(net.op("Relu", y)), net.feeds


MODEL, FEEDS = one_matmul()


def run_python(script, *arguments):
    """With this process's path. pycuda's contexts last until their process ends."""
    command = [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!r}\n{script}"]
    subprocess.run([*command, *arguments], check=True)


def test_tune_then_build(pycuda, tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")
    log, flags = tmp_path / "a.log", ("--target", "cuda", "--precision", "fp16", "--trials", 2)
    # Whatever the times, one candidate then goes through every stage.
    with (
        mock.patch.dict("packager.tune.evidence.WINS_BELOW", search=1e9, confirm=1e9, model=1e9),
        mock.patch("packager.tune.session._SLOWER_MODEL", 1e9),
    ):
        ending = cli("tune", tmp_path / "model.onnx", "-o", log, "--threads", 4, *flags)
        assert ending.status == 0, ending.err
        options = {"target": "cuda", "tuning_log": log, "strict_log": True}
        graph = check(MODEL, FEEDS, 5e-3, precision="fp16", **options).graph
    assert "whole model: " in ending.out
    assert " MatMul+Relu 9x16 -> 9x16 " in ending.out
    [where] = {line["cpu"] for line in lines_of(log)}
    assert f"measuring on {where} (sm_" in ending.err
    assert [line["stage"] for line in lines_of(log)] == [*["search"] * 2, *["confirm"] * 2, "model"]
    facts = {(line["status"], line["target"], line["threads"]) for line in lines_of(log)}
    assert facts == {("ok", "cuda", 1)}
    [final] = lines_of(log, "model")
    assert tuned_nodes(graph) == [("dense_cuda", final["schedule"])]
    with pytest.raises(PackagerError, match="no record that this build can use"):
        packager.build(MODEL, tmp_path / "out", precision="fp32", **options)


@pytest.mark.slow
def test_faults_are_logged_as_such_and_the_search_goes_on(pycuda, stand_in, tmp_path):
    with (
        mock.patch.dict(CUDA_TEMPLATES, dense_cuda=FaultyOnGpu),
        mock.patch.dict("packager.tune.session.WINS_BELOW", confirm=0),  # to skip the checks
    ):
        packager.autotune(MODEL, tmp_path / "a.log", **SHORT | {"trials": 10})
    lines = lines_of(tmp_path / "a.log")
    assert {GPU_FAULTS[line["schedule"]["kind"]]: line["status"] for line in lines} == {
        "none": "ok",
        "crashes": "crash",
        "one wrong": "wrong",
        "strays": "wrong",
        "none again": "ok",
    }


@pytest.mark.slow
@pytest.mark.parametrize(("target", "precision"), [("cuda", "fp32"), ("cuda-sm_80", "fp16")])
def test_sound_kernels_pass_the_check(driver, monkeypatch, target, precision):
    driver.require(61 if target == "cuda" else 80)
    monkeypatch.syspath_prepend(real_pycuda.built())
    net = Net()
    x = net.conv(net.input("x", net.randn(1, 3, 20, 20)), 3, 32, [3, 3], strides=[2, 2], **PADDED)
    x = net.op("Add", net.conv(x, 32, 32, [3, 3], group=32, **PADDED), x)
    x = net.op("Relu", net.conv(x, 32, 64, [3, 3]))  # Winograd without padding
    a = net.input("a", net.randn(2, 5, 23))
    backwards = net.op("Slice", a, *map(net.ints, (-1, -99, 1, -1)))
    scores = net.op("Softmax", net.op("MatMul", backwards, net.op("Transpose", a, perm=[0, 2, 1])))
    b = net.input("b", net.randn(2, 9, 16))
    weights = net.op("Softmax", net.op("MatMul", b, net.op("Transpose", b, perm=[0, 2, 1])))
    pooled = net.op("Flatten", net.op("GlobalAveragePool", x))
    model = net.model(
        net.op("MatMul", pooled, net.weight(64, 10)), scores, net.op("MatMul", weights, b)
    )
    tasks = tasks_of(model, target=target, threads=1, precision=precision)
    with closing(LocalRunner(CUDA)) as runner:
        outcomes = [
            o for _, o in runner.measure([t.job(t.space.algorithm_defaults) for t in tasks])
        ]
    assert [outcome for outcome in outcomes if outcome.status != Status.OK] == []
    unused = {"winograd_f4_cuda"} if precision == "fp16" else set()
    assert {o.config.template.algorithm for o in outcomes} == CUDA_TEMPLATES.keys() - unused


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        ({"devices": 0}, "needs a GPU, and none can be opened: cuInit failed"),
        (
            {"arch": 61, "version": 10010},
            r"cannot run code for cuda-sm_75: it lacks a GPU of sm_75 \(.* is sm_61\), "
            r"a driver for CUDA 10\.2 \(its own is for 10\.1\)",
        ),
        ({"memory": 2048}, r"is out of memory: cannot allocate \d+ bytes for a trial"),
    ],
    ids=["no GPU", "too old", "full"],
)
def test_a_machine_that_cannot_tune(pycuda, stand_in, tmp_path, machine, message):
    stand_in.configure(**machine)
    log = tmp_path / "a.log"
    with pytest.raises(PackagerError, match=message):
        packager.autotune(MODEL, log, **SHORT | {"target": "cuda-sm_75"})
    assert not (log.exists() and log.read_text())


def test_no_driver(pycuda, monkeypatch, tmp_path):
    (tmp_path / "libcuda.so.1").touch()  # found first, so this holds where there is a driver too
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    with pytest.raises(PackagerError, match="needs NVIDIA's driver, which cannot be loaded"):
        packager.autotune(MODEL, tmp_path / "a.log", **SHORT)


@pytest.mark.slow
def test_a_decoder_with_ranges_and_state(driver, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(HELPERS / "small_pycuda")
    log, options = tmp_path / "a.log", {"state": CACHE, "dim": DIM, "target": "cuda"}
    with (
        mock.patch.dict("packager.tune.evidence.WINS_BELOW", search=1e9, confirm=1e9, model=1e9),
        mock.patch("packager.tune.session._SLOWER_MODEL", 1e9),
    ):
        report = packager.autotune(decoder(), log, cost_model="random", trials=2, **options)
        packager.build(decoder(), tmp_path / "out", tuning_log=log, **options)
    assert "whole model: " in report
    assert {line["status"] for line in lines_of(log)} == {"ok"}
    assert tuned_nodes(read_manifest(tmp_path / "out"))
    with packager.load(tmp_path / "out") as bundle:
        check_runs(bundle, decoder(), token_feeds(tokens(14), [12, 1, 1]))


def test_no_pycuda(monkeypatch, tmp_path):
    (tmp_path / "pycuda.py").touch()  # hides one that is installed
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(PackagerError, match=r"(?s)needs pycuda.*aot-packager\[cuda\]"):
        packager.autotune(MODEL, tmp_path / "a.log", **SHORT)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "cuda", "runner": "env"}, "--runner and --ssh cannot tune for a GPU"),
        ({"target": "cuda", "precision": "bf16"}, "has no bf16 precision"),
    ],
)
def test_what_cannot_be_combined(tmp_path, options, message):
    with pytest.raises(PackagerError, match=message):
        packager.autotune(MODEL, tmp_path / "a.log", **options)


def test_a_sample_is_taken_again_if_the_gpu_did_not_wait_for_it(pycuda):
    run_python("""
from unittest import mock
from pycuda.driver import Event
from packager.tune.measure.gpu_harness import GpuHarness

harness, set_caches, kernel = GpuHarness(), mock.Mock(), mock.MagicMock()
with mock.patch.object(Event, "query", side_effect=[True, True, False]):
    assert harness.time(kernel, [[]], set_caches) > 0
assert set_caches.call_count == 3
with mock.patch.object(Event, "query", return_value=True):  # as when launches block
    assert harness.time(kernel, [[]], set_caches) > 0
""")


def test_ptxas_takes_the_stall():
    assert list(gpu.ptxas(STALL_PTX, "sm_61")) == ["stall"]


@pytest.mark.slow
@pytest.mark.parametrize(("start", "copies"), [("autoprimaryctx", 0), ("autoinit", 3)])
def test_gpuarrays(driver, monkeypatch, tmp_path, start, copies):
    monkeypatch.syspath_prepend(real_pycuda.built())
    packager.build(lookup_model(), tmp_path, target="cuda")
    script = f"""
import ctypes, numpy as np, packager, pycuda.{start}
from pycuda import driver, gpuarray
from gpu import IS_REAL
from gpu_model import assert_looked_up, lookup_feed

def copies():
    count = ctypes.CDLL("libcuda.so.1").stand_in_calls
    return np.array([count(b"cuMemcpyAsync"), count(b"cuMemcpyHtoDAsync_v2")])

feed = lookup_feed()
for stream in [None, driver.Stream()][: 2 - bool({copies})]:
    inputs = {{name: gpuarray.to_gpu_async(a, stream=stream) for name, a in feed.items()}}
    total = gpuarray.empty((3, 8), np.float32)
    with packager.load(sys.argv[1], stream=stream) as model:
        before = IS_REAL or copies()
        results = model.run(inputs, out={{"total": total}})
        assert IS_REAL or list(copies() - before) == [{copies}, 0]
    assert results["total"] is total
    assert_looked_up(results | {{"total": total.get()}}, feed)
"""
    run_python(script, tmp_path)
