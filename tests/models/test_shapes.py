"""Several shapes in one bundle."""

import ctypes
import itertools
import json
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import emulation
import numpy as np
import onnx
import pytest
from command_line import cli
from handmade import C_FILES, plan, zig_cc
from onnx import numpy_helper
from onnx_text import feeds_for, parse, refusal
from support import assert_close, reference
from test_published_models import MINILM, download

import packager
from packager.emit.bundle import write_bundle
from packager.ir.dtype import DType
from packager.plan.plan import Port
from packager.runtime.manifest import read_manifest
from packager.runtime.model import profile, variant_index
from packager.tune.measure.race import race_bundles

SIZES = [{"batch": b, "length": n} for b, n in itertools.product((1, 4), (3, 9))]
ROWS = parse("""
    rows (float[batch, width] x) => (float[width, batch] y) {
        twice = Add(x, x)
        y = Transpose(twice)
    }""")


def with_weights(text, **shapes):
    model, rng = parse(text), np.random.default_rng(0)
    for name, shape in shapes.items():
        weights = rng.standard_normal(shape, np.float32) / 8
        model.graph.initializer.append(numpy_helper.from_array(weights, name))
    return model


MODEL = with_weights(
    """tokens (int64[batch, length] ids, float[32] gain) => (float[batch, length, 48] y) {
        embedded = Gather(table, ids)
        scaled = Mul(embedded, gain)
        y = MatMul(scaled, w)
    }""",
    table=(10, 32),
    w=(32, 48),
)
CONV = with_weights(
    """conv (float[1, 32, side, side] x) => (float[1, 32, side, side] y) {
        y = Conv<pads = [1, 1, 1, 1]>(x, w)
    }""",
    w=(32, 32, 3, 3),
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "tokens.onnx"
    onnx.save(MODEL, path)
    return path


@pytest.fixture(scope="module")
def bundle(path, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    outcome = cli("build", path, "-o", folder, "--dim", "batch=1,4,1", "--dim", "length=3,9")
    assert "for 4 shapes" in outcome.out, outcome.err
    return folder


def assert_right(opened, sizes, model=MODEL):
    feeds = feeds_for(model, **sizes)
    assert_close(opened.run(feeds)["y"], reference(model, feeds)["y"])


def test_graph_json_lists_each_combination(bundle):
    graph = json.loads((bundle / "graph.json").read_text())
    variants = graph["variants"]
    assert [variant["dim"] for variant in variants] == SIZES
    assert [v["outputs"][0]["shape"] for v in variants] == [[*s.values(), 48] for s in SIZES]
    assert all(graph[key] == variants[0][key] for key in ("target", "inputs", "outputs", "nodes"))
    assert graph["params_bytes"] == 4 * (10 * 32 + 32 * 48)


def test_a_run_picks_by_its_inputs(bundle):
    with packager.load(bundle, threads=2) as model:
        assert [each.inputs[0].shape for each in model.signatures] == [
            tuple(sizes.values()) for sizes in SIZES
        ]
        assert (model.inputs, model.outputs) == tuple(vars(model.signatures[0]).values())
        for sizes in (*SIZES, *SIZES[::-2]):
            assert_right(model, sizes)
        buffer = np.empty((4, 3, 48), np.float32)
        assert model.run(feeds_for(MODEL, **SIZES[2]), out={"y": buffer})["y"] is buffer
        with pytest.raises(packager.PackagerError, match=r"expected \[4, 9, 48\]"):
            model.run(feeds_for(MODEL, **SIZES[3]), out={"y": buffer})


def test_threads_can_run_different_shapes_on_one_model(bundle):
    feeds = [feeds_for(MODEL, **sizes) for sizes in SIZES]
    with packager.load(bundle, threads=2) as model, ThreadPoolExecutor(4) as executor:
        expected = [model.run(feed)["y"] for feed in feeds]
        results = list(executor.map(model.run, feeds * 100))
    for result, wanted in zip(results, expected * 100, strict=True):
        np.testing.assert_array_equal(result["y"], wanted)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"ids": np.zeros((2, 3), np.int64)},
            'input "ids" has shape [2, 3], which the model was not built for\n  build for it with '
            "--dim, or pass:\n    [1, 3]\n    [1, 9]\n    [4, 3]\n    [4, 9]",
        ),
        ({"ids": np.zeros(3, np.int64)}, "has shape [3], which the model was not built for"),
        ({"ids": np.zeros((4, 9), np.int32)}, 'input "ids" has dtype int32, expected int64'),
        ({"ids": None}, "not NoneType"),
        ({"ids": [[1], [1, 2]]}, 'input "ids" is not an array'),
        ({"gain": np.zeros(5, np.float32)}, 'input "gain" has shape [5], expected [32]'),
    ],
)
def test_any_other_input_is_refused(bundle, change, message):
    with packager.load(bundle) as model, pytest.raises(packager.PackagerError) as caught:
        model.run(feeds_for(MODEL, **SIZES[3]) | change)
    assert message in str(caught.value)


def test_a_kernels_failure_names_its_node_in_any_shape(bundle):
    feeds = feeds_for(MODEL, **SIZES[3])
    with packager.load(bundle) as model, pytest.raises(packager.PackagerError, match="Gather"):
        model.run(feeds | {"ids": feeds["ids"] + 10})


@pytest.mark.parametrize("role", ["inputs", "outputs"])
def test_an_edited_shape_never_reaches_a_kernel(bundle, tmp_path, role):
    for name in ("libtokens.so", "params.bin"):
        (tmp_path / name).write_bytes((bundle / name).read_bytes())
    graph = read_manifest(bundle)
    graph["variants"][3][role][0]["shape"][0] = 77
    (tmp_path / "graph.json").write_text(json.dumps(graph))
    with pytest.raises(packager.PackagerError, match="are not those of the library"):
        packager.load(tmp_path)


def test_shapes_that_would_take_different_algorithms_share_one(tmp_path):
    def build(name, sides):
        packager.build(CONV, tmp_path / name, target="x86-64-v2", dim={"side": sides})
        graph = read_manifest(tmp_path / name)
        nodes = (node for each in graph.get("variants", [graph]) for node in each["nodes"])
        return {node["algorithm"] for node in nodes if "Conv" in node["ops"]}, graph["params_bytes"]

    small, large, both = build("small", 2), build("large", 24), build("both", np.array([2, 24]))
    assert small[0] != large[0]
    assert len(both[0]) == 1
    assert both[1] <= max(small[1], large[1])


def test_shapes_may_differ_in_their_kernels_ranks_and_constants(tmp_path):
    model = parse("""
        g (float[n, 2] x, float[n, 2] mask) => (float[] y) {
            masked = Mul(x, mask)
            y = Squeeze(masked)
        }""")
    onnx.save(model, tmp_path / "g.onnx")
    packager.build(model, tmp_path / "out", dim={"n": (0, 1, 3)}, const={"mask": 2})
    with packager.load(tmp_path / "out") as opened:
        assert [each.outputs[0].shape for each in opened.signatures] == [(0, 2), (2,), (3, 2)]
        steps = [len(profile(opened, {"x": np.ones((n, 2), np.float32)})) for n in (0, 3)]
    assert steps[0] == 0 < steps[1]
    assert cli("verify", tmp_path / "g.onnx", tmp_path / "out").status == 0


def test_bad_sizes_are_refused():
    for sizes in ([], [1, -1], [1, 2.5], "12", [[1, 2]]):
        assert "a list of them" in refusal(ROWS, dim={"batch": sizes, "width": 1})
    fixed = {"dim": {"batch": [1, 2]}, "input_shapes": {"x": [1, 3]}}
    assert "with batch=2, --input-shapes gives 'x'" in refusal(ROWS, **fixed)
    model = parse("g (float[2] x, float[n] k) => (float[] y) { y = Concat<axis = 0>(x, k) }")
    assert "n=1 and n=2 give the inputs the same" in refusal(
        model, dim={"n": [1, 2]}, const={"k": 0}
    )
    assert cli("build", "m.onnx", "-o", "out", "--dim", "n=1,,2").status == 2


def test_a_portable_bundle_has_every_shape_for_every_level(tmp_path):
    packager.build(MODEL, tmp_path, target="x86-64", dim={"batch": [1, 4], "length": 3})
    graph = read_manifest(tmp_path)
    assert [(each["target"], each["dim"]["batch"]) for each in graph["variants"]] == [
        (f"x86-64-v{level}", batch) for level in (4, 3, 2) for batch in (1, 4)
    ]
    assert graph["params_bytes"] == 4 * (10 * 32 + 32 * 48)
    for level, cpu in ((1, "Haswell"), (2, "Nehalem")):
        with emulation.load(tmp_path, "x86_64", cpu) as model:
            assert variant_index(model) == level
            for sizes in (SIZES[2], SIZES[0], SIZES[2]):
                assert_right(model, sizes)
                assert len(profile(model, feeds_for(MODEL, **sizes))) == len(graph["nodes"])


def test_a_cuda_bundle_has_every_shape(driver, tmp_path):
    packager.build(MODEL, tmp_path, target="cuda", dim={"batch": [1, 4], "length": 9})
    assert len(read_manifest(tmp_path)["variants"]) == 2
    with packager.load(tmp_path) as model:
        for sizes in (SIZES[3], SIZES[1], SIZES[3]):
            assert_right(model, sizes)
        feeds = feeds_for(MODEL, **SIZES[3])
        out = {"y": driver.empty((4, 9, 48))}
        model.run({name: driver.upload(array) for name, array in feeds.items()}, out=out)
        assert_close(out["y"].get(), reference(MODEL, feeds)["y"])
        with pytest.raises(packager.PackagerError, match="Gather"):
            model.run(feeds | {"ids": feeds["ids"] + 10})


def test_a_c_program_asks_for_the_outputs_that_go_with_its_inputs(tmp_path):
    packager.build(ROWS, tmp_path, name="rows", dim={"batch": [1, 4], "width": [3, 5]})
    flags = ["-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror", f"-I{tmp_path}"]
    zig_cc(*flags, C_FILES / "use_shapes.c", f"-L{tmp_path}", "-lrows", "-o", tmp_path / "app")
    printed = subprocess.check_output(tmp_path / "app", env={"LD_LIBRARY_PATH": tmp_path}).decode()
    with packager.load(tmp_path) as model, pytest.raises(packager.PackagerError) as caught:
        model.run({"x": np.zeros((2, 3), np.float32)})
    shapes = itertools.product((1, 4), (3, 5))
    runs = "".join(f"{b}x{w} gives {w}x{b}, ending in {2 * (b * w - 1)}\n" for b, w in shapes)
    wrong_output = 'output "y" has shape [3, 1], expected [3, 4]\n'
    assert printed.startswith(runs + f"{caught.value}\n" * 2 + wrong_output)


def test_a_list_of_shapes_that_is_too_long_for_c_ends_in_an_ellipsis(tmp_path):
    plans = [plan([Port("x", DType.UINT8, (1000 + n,))]) for n in range(400)]
    write_bundle(replace(plans[0], variants=tuple(each.variants[0] for each in plans)), tmp_path)
    library = ctypes.CDLL(tmp_path / "libnet.so")
    library.net_last_error.restype = ctypes.c_char_p
    shape, outputs = ctypes.c_int64(7), ctypes.c_void_p()
    tensor = struct.pack("PiiPi", 0, DType.UINT8.value, 1, ctypes.addressof(shape), 0)
    assert library.net_outputs_for(tensor, ctypes.c_size_t(1), ctypes.byref(outputs)) == 1
    message = library.net_last_error().decode()
    assert "[1000]\n    [1001]" in message
    assert message.endswith("...")


@pytest.mark.slow
def test_minilm_stores_its_weights_once(tmp_path):
    path = download(MINILM, "model.onnx")
    packager.build(path, tmp_path / "one", dim={"batch_size": 1, "sequence_length": 64})
    packager.build(
        path, tmp_path / "six", dim={"batch_size": [1, 4, 8], "sequence_length": [64, 128]}
    )
    one, six = ((tmp_path / name / "params.bin").stat().st_size for name in ("one", "six"))
    assert six <= 1.1 * one
    assert cli("verify", path, tmp_path / "six").out.count(" ok ") == 6


def test_run_takes_the_shape_of_its_inputs_or_of_dim(bundle, tmp_path):
    first = cli("run", bundle)
    assert "[1, 3, 48]" in first.out
    assert "batch=1 length=3" in first.err
    assert "[4, 9, 48]" in cli("run", bundle, "--dim", "batch=4", "--dim", "length=9").out
    np.savez(tmp_path / "in.npz", **feeds_for(MODEL, **SIZES[2]))
    assert "[4, 3, 48]" in cli("run", bundle, "--inputs", tmp_path / "in.npz").out
    clash = cli("run", bundle, "--inputs", tmp_path / "in.npz", "--dim", "batch=1")
    assert (clash.status, "rules out" in clash.err) == (1, True)
    assert "batch=4 length=9" in cli("run", bundle, "--dim", "batch=2").err


def test_verify_and_inspect_cover_every_shape(path, bundle):
    labels = ["batch={batch} length={length}".format(**sizes) for sizes in SIZES]
    verified, inspected = cli("verify", path, bundle), cli("inspect", bundle)
    assert verified.status == 0
    assert all(f"ok      {label}" in verified.out for label in labels)
    assert all(f"kernels with {label}" in inspected.out for label in labels)


def test_bench_times_every_shape_that_dim_allows(bundle, monkeypatch):
    for seconds in ("SECONDS", "WARM_UP_SECONDS", "PROBE_SECONDS"):
        monkeypatch.setattr(f"packager.commands.bench.{seconds}", 0.01)
    result = json.loads(cli("bench", bundle, "--dim", "batch=4", "--profile", "--json").out)
    assert [each["dim"] for each in result["variants"]] == SIZES[2:]
    assert [each["kernels"][-1]["output_shape"][1] for each in result["variants"]] == [3, 9]
    assert result["median_ms"] == result["variants"][0]["median_ms"]


def test_the_tuners_race_times_the_kernels_of_every_shape(bundle, monkeypatch):
    monkeypatch.setattr("packager.tune.measure.race._SECONDS_A_LOAD", 0)
    kernels = sum(len(variant["nodes"]) for variant in read_manifest(bundle)["variants"])
    assert len(race_bundles(bundle, bundle, threads=1).steps) == kernels


@pytest.mark.slow
def test_tune_has_tasks_for_every_shape_and_a_build_uses_the_log(path, tmp_path):
    flags, log = ["--dim", "batch=4,16", "--dim", "length=9"], tmp_path / "a.log"
    tuned = cli("tune", path, "-o", log, "--trials", 12, "--cost-model", "random", *flags)
    assert tuned.status == 0, tuned.err
    assert all(f"MatMul {batch}x9x32" in tuned.out for batch in (4, 16))
    built = cli("build", path, "-o", tmp_path / "out", "--tuning-log", log, "--strict-log", *flags)
    assert all(f"tunable kernel with batch={batch}" in built.out for batch in (4, 16))
    assert cli("verify", path, tmp_path / "out").status == 0
