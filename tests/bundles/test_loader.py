"""packager.load and the model that it returns."""

import copy
import json
import os
import pickle
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest
from handmade import plan, run_python
from small_model import SHAPE, small_model

import packager
from packager import PackagerError
from packager.emit.bundle import write_bundle
from packager.ir.dtype import DType
from packager.plan.plan import Port
from packager.runtime.manifest import read_manifest
from packager.runtime.model import profile, thread_count

X = np.arange(60, dtype=np.float32).reshape(SHAPE)
BIAS = np.float32([10, 20, 30, 40, 50])
INPUTS = {"x": X, "bias": BIAS}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loader")
    packager.build(small_model(3), folder / "three", name="net")
    packager.build(small_model(4), folder / "four", name="net")
    return folder


@pytest.fixture
def bundle(built, tmp_path):
    return shutil.copytree(built / "three", tmp_path / "a moved bündle")


@pytest.fixture
def model(built):
    with packager.load(built / "three", threads=2) as opened:
        yield opened


def check(outputs, x=X, factor=3):
    assert list(outputs) == ["total", "scaled"]
    np.testing.assert_array_equal(outputs["total"], x + BIAS)
    np.testing.assert_array_equal(outputs["scaled"], x * factor * np.arange(1, 6))


def refusal(function, *arguments, **keywords):
    """Return the message, which must be a cause and then an indented fix."""
    with pytest.raises(PackagerError) as raised:
        function(*arguments, **keywords)
    _, fix = str(raised.value).split("\n")
    assert fix.startswith("  ")
    return str(raised.value)


def unaligned(array):
    shifted = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    shifted[...] = array
    assert not shifted.flags.aligned
    return shifted


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def test_inputs_and_outputs_are_described(model):
    described = [(info.name, info.dtype, info.shape) for info in (*model.inputs, *model.outputs)]
    shapes = {"x": SHAPE, "bias": (5,), "total": SHAPE, "scaled": SHAPE}
    assert described == [(name, np.dtype("float32"), shape) for name, shape in shapes.items()]
    assert thread_count(model) == 2


def test_the_caller_owns_the_outputs(model):
    first = model.run({"bias": BIAS, "x": X})
    second = model.run(MappingProxyType(INPUTS | {"x": -X}))
    model.close()
    check(first)
    check(second, -X)
    assert all(array.flags.owndata and array.flags.writeable for array in first.values())


@pytest.mark.parametrize(
    "x",
    [
        np.asfortranarray(X),
        X[:, ::-1],
        np.repeat(X, 2, axis=3)[..., ::2],
        np.broadcast_to(np.float32(2), SHAPE),
        read_only(X),
        unaligned(X),
        X.astype(">f4"),
        memoryview(X),
    ],
)
def test_any_array_of_the_right_dtype_and_shape_works(model, x):
    before = np.array(x)
    check(model.run(INPUTS | {"x": x}), before)
    np.testing.assert_array_equal(x, before)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (X, "must be a dict of name to array, not ndarray"),
        ({"x": X}, 'missing input "bias"\n  the model\'s inputs are: "x", "bias"'),
        ({}, 'missing inputs "x", "bias"'),
        ({"X": X, "bias": BIAS}, 'unknown input "X"; missing input "x"'),
        (INPUTS | {"a\nb": X, 0: X}, 'unknown inputs "a\\nb", 0'),
        (INPUTS | {"x": X.astype(float)}, 'input "x" has dtype float64, expected float32'),
        (INPUTS | {"x": X.astype(">i4")}, "expected float32"),
        (INPUTS | {"x": X.astype(np.uint8)}, '.astype("float32")'),
        (INPUTS | {"x": X.tolist()}, "not list"),
        (INPUTS | {"x": None}, "not NoneType"),
        (INPUTS | {"x": [[1], [1, 2]]}, 'input "x" is not an array'),
        (INPUTS | {"bias": BIAS[:4]}, 'input "bias" has shape [4], expected [5]'),
        (INPUTS | {"x": X.reshape(60)}, "has shape [60], expected [1, 3, 4, 5]"),
        (INPUTS | {"x": X[0]}, "add the batch dimension"),
        (INPUTS | {"x": X.transpose(0, 2, 3, 1)}, "NHWC, and the model takes NCHW"),
        (INPUTS | {"x": X[0].transpose(1, 2, 0)}, ".transpose(2, 0, 1)[None]"),
        (INPUTS | {"x": X.transpose(0, 3, 1, 2)}, "NCHW, and the model takes NHWC"),
    ],
)
def test_a_wrong_input_is_refused(model, inputs, message):
    assert message in refusal(model.run, inputs)
    check(model.run(INPUTS))


@pytest.mark.parametrize("names", [(), ("scaled",), ("scaled", "total")])
def test_out_receives_the_outputs_that_it_names(model, names):
    out = {name: np.empty(SHAPE, np.float32) for name in names}
    outputs = model.run(INPUTS, out=out)
    check(outputs)
    assert all(outputs[name] is out[name] for name in names)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (np.zeros(SHAPE, np.float32), "outputs must be a dict"),
        ({"y": X.copy()}, 'unknown output "y"'),
        ({"total": X.tolist()}, "is of type list"),
        ({"total": np.zeros(SHAPE)}, '"total" has dtype float64, expected float32'),
        ({"total": X.astype(">f4")}, "has dtype >f4"),
        ({"total": np.zeros(60, np.float32)}, "has shape [60], expected [1, 3, 4, 5]"),
        ({"total": read_only(X)}, "is read-only"),
        ({"total": np.asfortranarray(X)}, "is not C-contiguous"),
        ({"total": unaligned(X)}, '"total" is not aligned'),
        (dict.fromkeys(("total", "scaled"), X.copy()), 'output "scaled" overlaps output "total"'),
    ],
)
def test_a_wrong_buffer_is_refused(model, out, message):
    assert message in refusal(model.run, INPUTS, out=out)


@pytest.mark.parametrize("bias", [slice(59, 64), slice(0, 10, 2)])
def test_a_buffer_may_not_overlap_an_input(model, bias):
    memory = np.ones(64, np.float32)
    out = {"total": memory[:60].reshape(SHAPE)}
    message = refusal(model.run, {"x": X, "bias": memory[bias]}, out=out)
    assert 'output "total" overlaps input "bias"' in message
    assert (memory == 1).all()


def test_threads_can_share_a_model(model):
    def run_often(offset):
        for _ in range(200):
            check(model.run(INPUTS | {"x": X + offset}), X + offset)

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(run_often, range(4)))


def test_profile_times_every_node(built, model):
    seconds = profile(model, INPUTS)
    assert len(seconds) == len(read_manifest(built / "three")["nodes"]) > 0
    assert all(time >= 0 for time in seconds)


def test_a_closed_model_refuses_to_run(model):
    model.close()
    model.close()
    assert "closed" in refusal(model.run, INPUTS)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_a_model_cannot_be_duplicated(model, duplicate):
    assert "packager.load" in refusal(duplicate, model)


@pytest.mark.parametrize("threads", [-1, 1.5, "2", True, 1025, 2**40])
def test_a_wrong_thread_count_is_refused(built, threads):
    assert f"cannot run on {threads!r} threads" in refusal(packager.load, built / "three", threads)


def test_closing_or_dropping_a_model_frees_everything(bundle):
    descriptors = len(list(Path("/proc/self/fd").iterdir()))
    with pytest.raises(PackagerError) as _kept_traceback, packager.load(bundle) as model:
        assert str(bundle) in Path("/proc/self/maps").read_text()
        model.run(INPUTS, out={"total": X})
    check(packager.load(bundle, threads=np.int64(3)).run(INPUTS))
    assert str(bundle) not in Path("/proc/self/maps").read_text()
    assert len(list(Path("/proc/self/fd").iterdir())) <= descriptors


def test_rebuilding_disturbs_no_open_model_and_gives_new_code(bundle):
    with packager.load(bundle) as old, packager.load(bundle) as twin:
        twin.close()
        packager.build(small_model(5), bundle, name="net")
        with packager.load(bundle) as new:
            check(new.run(INPUTS), factor=5)
            check(old.run(INPUTS))
        shutil.rmtree(bundle)
        check(old.run(INPUTS))


def test_the_same_relative_path_in_two_folders(built, monkeypatch):
    models = []
    for folder in ("three", "four"):
        monkeypatch.chdir(built / folder)
        models.append(packager.load("."))
    check(models[0].run(INPUTS), factor=3)
    check(models[1].run(INPUTS), factor=4)


def test_loading_imports_only_numpy_and_cffi(bundle):
    script = """
        import sys
        before = set(sys.modules)
        import numpy as np
        import packager
        with packager.load(sys.argv[1]) as model:
            model.run({info.name: np.zeros(info.shape, info.dtype) for info in model.inputs})
        added = set(sys.modules) - before
        print(*(name for name in added if hasattr(sys.modules[name], "__file__")))
    """
    modules = run_python(script, bundle).split()
    packages = {name.split(".")[0] for name in modules} - sys.stdlib_module_names
    packages = {name for name in packages if not name.startswith("_sysconfigdata")}
    assert packages == {"packager", "numpy", "cffi", "_cffi_backend", "pycparser"}
    assert not [name for name in modules if name.startswith(("packager.emit", "packager.ir"))]


def test_bfloat16_names_the_package_that_it_needs(tmp_path, monkeypatch):
    write_bundle(plan([Port("x", DType.BFLOAT16, (1,))]), tmp_path)
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    assert "pip install ml_dtypes" in refusal(packager.load, tmp_path)


def test_a_path_that_is_no_bundle(bundle):
    assert "does not exist" in refusal(packager.load, bundle / "absent")
    assert "is not a folder" in refusal(packager.load, bundle / "libnet.so")
    assert "has no graph.json" in refusal(packager.load, bundle.parent)
    assert "of type NoneType" in refusal(packager.load, None)


ARTIFACTS = ["libnet.so", "graph.json", "params.bin"]


@pytest.mark.parametrize("file", ARTIFACTS)
def test_a_mixed_bundle_is_refused(built, bundle, file):
    shutil.copy(built / "four" / file, bundle)
    assert "the bundle is mixed" in refusal(packager.load, bundle)
    assert str(bundle) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("file", ARTIFACTS)
def test_a_truncated_bundle_is_refused(bundle, file):
    size = (bundle / file).stat().st_size
    for length in (size - 2, *range(size - 3, 64, -509), 63, 20, 3, 0):
        os.truncate(bundle / file, length)
        assert f"{file} is truncated" in refusal(packager.load, bundle)


@pytest.mark.parametrize("file", ARTIFACTS)
@pytest.mark.parametrize(
    "put", [lambda path: None, lambda path: path.write_text("text " * 2000), Path.mkdir, os.mkfifo]
)
def test_a_missing_or_replaced_file_is_named(bundle, file, put):
    (bundle / file).unlink()
    put(bundle / file)
    assert file in refusal(packager.load, bundle)


@pytest.mark.parametrize(
    ("offset", "message"),
    [(0, "not a params file"), (8, "format version 2"), (12, "damaged"), (16, "damaged")],
)
def test_a_changed_params_header_is_refused(bundle, offset, message):
    content = bytearray((bundle / "params.bin").read_bytes())
    content[offset] += 1
    (bundle / "params.bin").write_bytes(content)
    assert message in refusal(packager.load, bundle)


def edit_graph(bundle, **changes):
    graph = json.loads((bundle / "graph.json").read_text())
    (bundle / "graph.json").write_text(json.dumps(graph | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 3}, "format version 3"),
        ({"format_version": "1"}, "does not describe a Packager bundle"),
        ({"name": "../net"}, '"name" is missing or invalid'),
        ({"name": "other"}, "libother.so is missing"),
        ({"bundle_id": None}, '"bundle_id"'),
        ({"signatures_crc32": None}, '"signatures_crc32"'),
        ({"buffers": None}, '"buffers"'),
        ({"nodes": [{}]}, '"nodes"'),
        ({"inputs": [{"name": "x", "dtype": "object", "shape": []}]}, '"inputs"'),
        ({"inputs": []}, "are not those of the library"),
        (
            {
                "outputs": [
                    {"name": n, "dtype": "float32", "shape": [1]} for n in ("total", "scaled")
                ]
            },
            "are not those of the library",
        ),
    ],
)
def test_an_edited_graph_is_refused(bundle, changes, message):
    edit_graph(bundle, **changes)
    assert message in refusal(packager.load, bundle)


def test_profile_refuses_a_graph_with_other_nodes(bundle):
    edit_graph(bundle, nodes=[])
    assert "lists 0 nodes" in refusal(profile, packager.load(bundle), INPUTS)


def test_a_reformatted_graph_loads(bundle):
    graph = json.loads((bundle / "graph.json").read_text()) | {"added_later": 1}
    text = json.dumps(graph, indent="\t", sort_keys=True).replace("\n", "\r\n")
    (bundle / "graph.json").write_bytes(text.encode("utf-8-sig"))
    check(packager.load(bundle).run(INPUTS))
