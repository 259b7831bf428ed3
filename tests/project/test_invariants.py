"""What holds for the whole compiler, whatever the model."""

import graphlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from source_tree import imports
from support import Net, assert_close, dynamic_linking, reference

import packager

PACKAGE = Path(packager.__file__).parent
LOADER = ("errors", "runtime")
# Each part imports only from those before it.
LAYERS = (
    *LOADER,
    *("support", "target", "ir", "kernel", "topi", "backends", "import_", "passes"),
    *("plan", "emit", "remote", "tune", "pipeline", "building", "tuning", "onnx_backend"),
    *("__init__", "commands", "cli", "__main__"),
)
# Libraries that only some parts may import.
HOMES = {
    "llvmlite": {"kernel", "target", "tune"},
    "onnx": {"import_", "tune", "pipeline", "building", "tuning", "onnx_backend", "commands"},
    "onnxruntime": {"commands"},
}


def layer_of(module):
    _, layer, *_ = (*module.split("."), "")
    return layer if layer in LAYERS else "__init__"


def test_imports_point_one_way():
    wrong = []
    for path in sorted(PACKAGE.rglob("*.py")):
        layer = Path(path.relative_to(PACKAGE).parts[0]).stem
        for module in imports(path):
            top = module.partition(".")[0]
            assert top, f"{path} has a relative import"
            if top == "packager":
                is_allowed = LAYERS.index(layer_of(module)) <= LAYERS.index(layer)
            elif layer in LOADER:
                is_allowed = top in {*sys.stdlib_module_names, "numpy", "cffi", "ml_dtypes"}
            else:
                is_allowed = layer in HOMES.get(top, LAYERS)
            if not is_allowed:
                wrong.append(f"{path.relative_to(PACKAGE)} imports {module}")
    assert not wrong


def test_no_module_is_part_of_an_import_cycle():
    modules = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in PACKAGE.rglob("*.py")
    }
    needs = {}
    for name, path in modules.items():
        used = {each if each in modules else each.rpartition(".")[0] for each in imports(path)}
        needs[name] = used & modules.keys() - {name}
    order = list(graphlib.TopologicalSorter(needs).static_order())  # raises CycleError
    assert order.index("packager.ir.graph") < order.index("packager.pipeline")


def every_kind_of_kernel():
    net = Net()
    x = net.op("Relu", net.conv(net.input("x", net.randn(2, 3, 57, 61)), 3, 32, [3, 3]))
    x = net.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2])
    branches = (
        net.batchnorm(net.conv(x, 32, 40, [3, 3], pads=[1] * 4), 40),
        net.op("Sigmoid", net.conv(x, 32, 32, [3, 3], pads=[1] * 4, group=32)),
        net.op("Tanh", net.conv(x, 32, 24, [3, 3], pads=[1] * 4, group=2)),
    )
    x = net.conv(net.op("Concat", *branches, axis=1), 96, 70, [1, 1])
    features = net.op("Flatten", net.op("GlobalAveragePool", x))
    table = net.op("Tanh", net.op("MatMul", net.weight(70, 90), net.weight(90, 300)))
    scores = net.op("Softmax", net.op("MatMul", features, table))
    return net.model(scores, net.op("ReduceMean", net.op("Erf", x))), net.feeds


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    packager.build(every_kind_of_kernel()[0], folder)
    return folder


def test_the_same_model_gives_the_same_bytes(bundle, tmp_path):
    """Elsewhere, from a file, with another hash order, and on one core."""
    (tmp_path / "other place").mkdir()
    onnx.save(every_kind_of_kernel()[0], tmp_path / "other place/model.onnx")
    subprocess.run(
        [sys.executable, "-m", "packager", "build", "other place/model.onnx", "-o", "out"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONHASHSEED": "12345", "TMPDIR": str(tmp_path)},
        preexec_fn=lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]),
        check=True,
    )
    assert len(list(bundle.iterdir())) == 7
    for path in bundle.iterdir():
        assert (tmp_path / "out" / path.name).read_bytes() == path.read_bytes(), path.name


def test_results_depend_neither_on_the_threads_nor_on_earlier_runs(bundle):
    model, feeds = every_kind_of_kernel()
    with packager.load(bundle, threads=1) as alone:
        first = alone.run(feeds)
    for name, expected in reference(model, feeds).items():
        assert_close(first[name], expected)
    for threads in (1, 2, 3, 7):
        with packager.load(bundle, threads=threads) as shared:
            shared.run({"x": np.full_like(feeds["x"], np.nan)})
            for name, array in shared.run(feeds).items():
                assert array.tobytes() == first[name].tobytes()


@pytest.mark.parametrize("target", ["x86-64-v2", "x86-64-v4"])
def test_generated_code_needs_only_glibc_2_17_and_no_libm(target, tmp_path):
    packager.build(every_kind_of_kernel()[0], tmp_path, target=target)
    defined, needed, strings = dynamic_linking(tmp_path / "libmodel.so")
    assert all(name.startswith("model_") for name in defined)
    assert not needed & {"expf", "tanhf", "erff", "fmaf", "fmaxf"}
    glibc = {"libc.so.6", "libm.so.6", "libpthread.so.0", "libdl.so.2", "ld-linux-x86-64.so.2"}
    assert {name for name in strings if ".so" in name} - glibc == {"libmodel.so"}
    assert max(int(name.split(".")[1]) for name in strings if name.startswith("GLIBC_")) <= 17
