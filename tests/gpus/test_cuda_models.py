"""Whole CUDA bundles, as they are shipped, against independent references."""

import re
import subprocess
import sys

import float64
import gpu
import numpy as np
import pytest
from edge_cases import CASES
from networks import mobilenet_v2, resnet18, retinaface, tensorflow_mobilenet, transformer
from node_cases import CPU_ONLY, share
from paths import ROOT
from random_graphs import random_graph
from support import Net, assert_close, check, reference, run, slow_unless
from test_cuda_kernels import target_for
from test_cuda_kernels_assembly import target_of
from tuning_support import as_node, other_points, timed, tuned_nodes, write_log

import packager
from packager.pipeline import LoweringOptions, device_of, lower
from packager.tune.records import TrialStage
from packager.tune.tasks import find_tasks

TOLERANCES = {"fp32": 1e-3, "fp16": 2e-2}  # of a whole model, as in `packager verify`


@pytest.fixture(autouse=True)
def assembled(driver, monkeypatch, tmp_path_factory):
    """A real driver assembles what it loads. For the stand-in, ptxas does so after the test."""
    folder = tmp_path_factory.mktemp("ptx")
    monkeypatch.setenv("CUDA_STAND_IN_KEEP", str(folder))
    yield
    modules = [path.read_text() for path in folder.iterdir()]
    assert modules or gpu.IS_REAL
    for ptx in modules:
        for name, usage in gpu.ptxas(ptx, re.search(r"\.target (\w+)", ptx)[1]).items():
            assert not usage.spilled, name


@pytest.mark.parametrize(
    ("level", "architecture"), [(3, 61), slow_unless(False, 3, 90), slow_unless(False, 0, 75)]
)
@pytest.mark.parametrize("name", [slow_unless(n % 2 == 0, name) for n, name in enumerate(CASES)])
def test_edge_case(driver, name, level, architecture):
    net = Net(list(name.encode()))
    check(CASES[name](net), net.feeds, opt_level=level, **target_for(driver, architecture))


@pytest.mark.parametrize("seed", [slow_unless(seed < 2, seed) for seed in range(60)])
def test_random_graph(driver, seed):
    check(*random_graph(seed), **target_for(driver, (61, 75, 90)[seed % 3]))


@pytest.mark.parametrize(("precision", "architecture"), [("fp32", 61), ("fp16", 75)])
def test_the_demo_model(driver, tmp_path, precision, architecture):
    model = ROOT / "examples/digits/digits.onnx"
    packager.build(model, tmp_path, precision=precision, **target_for(driver, architecture))
    with packager.load(tmp_path) as bundle:
        for row in np.loadtxt(model.with_name("held_out.csv"), "f4", delimiter=",", max_rows=4):
            feeds = {"image": row[:-1].reshape(1, 1, 8, 8)}
            scores = bundle.run(feeds)["scores"]
            assert_close(scores, reference(model, feeds)["scores"], TOLERANCES[precision])
            assert scores.argmax() == row[-1]


def check_network(driver, model, feeds, precision, architecture):
    options = {"precision": precision, **target_for(driver, architecture)}
    result = check(model, feeds, TOLERANCES[precision], **options)
    for node in result.graph["nodes"]:
        assert node["algorithm"] != "generic" or not {"Conv", "Gemm", "MatMul"} & set(node["ops"])
    return result


@pytest.mark.parametrize(
    ("precision", "architecture"),
    [("fp32", 61), ("fp16", 90), slow_unless(False, "fp32", 90), slow_unless(False, "fp16", 75)],
)
def test_a_small_transformer(driver, precision, architecture):
    result = check_network(driver, *transformer(2, 19), precision, architecture)
    assert {"dense_cuda", "attention_cuda", "reduction_cuda"} <= set(result.algorithms)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "architecture"), [("fp32", 61), ("fp16", 90)])
@pytest.mark.parametrize(
    ("network", "sizes"),
    [
        (resnet18, [224]),
        (mobilenet_v2, [224]),
        (retinaface, [107, 75, 2]),
        (tensorflow_mobilenet, [96, 72, 3, 4]),
    ],
)
def test_an_image_network(driver, network, sizes, precision, architecture):
    check_network(driver, *network(*sizes), precision, architecture)


@pytest.mark.parametrize(
    ("shape", "filters", "is_tuned"),
    [
        ((1, 16, 13, 13), 24, True),
        *(slow_unless(False, (1, 80, 73, 73), 192, is_tuned) for is_tuned in (False, True)),
    ],
)
def test_an_unpadded_winograd_convolution_from_a_tuning_log(tmp_path, shape, filters, is_tuned):
    net = Net()
    x, w = net.randn(*shape), net.randn(filters, shape[1], 3, 3)
    attrs = {"strides": [1, 1], "dilations": [1, 1], "pads": [0] * 4}
    y = net.op("Conv", net.input("x", x), net.const(w), **attrs)
    model, target = net.model(y), target_of(61)
    calls = lower(model, LoweringOptions(device=device_of(target))).calls
    (task,) = find_tasks(calls, target, 1)
    point = min(other_points(task, "winograd_f4_cuda"), key=task.space.estimates.__getitem__)
    records = [timed(task, point, 0.5, TrialStage.CONFIRM)] * is_tuned
    log = write_log(tmp_path / "log", records) if is_tuned else None
    result = run(model, net.feeds, target="cuda-sm_61", tuning_log=log)

    assert tuned_nodes(result.graph) == list(map(as_node, records))
    assert any(name.startswith("winograd") for name in result.algorithms)
    assert_close(result.outputs[y], float64.conv(x, w, **attrs))


@pytest.mark.parametrize("one_in", [48, slow_unless(False, 1)])
def test_onnxs_cases(one_in):
    """In a process of their own, since its children could not use a driver that this one has."""
    cases = share(one_in, 0)
    chosen = ["-k", f"^({'|'.join(case.name for case in cases)})$"] * (one_in > 1)
    command = [sys.executable, "-m", "conformance", "--target", "cuda", "--verbose", *chosen]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    passed = set(re.findall(r"^(?:pass|near miss): (\S+)", done.stdout, re.M))
    needed = {c.name for c in cases if not c.out_of_scope and not c.name.startswith(CPU_ONLY)}
    assert needed <= passed, done.stdout
