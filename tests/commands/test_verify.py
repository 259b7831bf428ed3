"""`packager verify` names the first layer that diverges."""

import json
import shutil

import emulation
import numpy as np
import onnx
import pytest
from command_line import cli
from networks import mobilenet_v2, resnet18, transformer
from random_graphs import random_graph
from support import Net

import packager
from packager.commands.checking.comparison import compare
from packager.commands.checking.divergence import inner_tensors
from packager.commands.checking.reference import reference_outputs
from packager.commands.running.cases import Case
from packager.runtime.manifest import read_manifest

LAYERS = ("first", "second", "third")


def three_layers(changed=(), batch=1):
    """The branch "aside" runs first, and leads to an output of its own."""
    net = Net()
    x = net.input("x", net.randn(batch, 8, 6, 5))

    def weight(layer, *shape):
        return net.const(net.randn(*shape, scale=0.3) * (1.5 if layer in changed else 1))

    aside = net.op("Conv", x, weight("aside", 8, 8, 1, 1), name="aside")
    net.op("Mul", net.op("MaxPool", aside, kernel_shape=[2, 2]), net.const(0), out="zeros")
    for layer in LAYERS:
        x = net.op("Conv", x, weight(layer, 8, 8, 3, 3), pads=[1] * 4, name=layer)
        x = net.op("Relu", x, name=f"after_{layer}", out=f"{layer}_result")
    return net.model("zeros", net.op("ReduceMean", x, axes=[2, 3], out="y"))


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verify")
    packager.build(three_layers(), folder)
    return folder


def verify(model, bundle, folder, *flags):
    onnx.save(model, folder / "model.onnx")
    return cli("verify", folder / "model.onnx", bundle, *flags)


def blamed(outcome):
    assert outcome.status == 1
    return [layer["name"] for layer in json.loads(outcome.out)["divergence"]["layers"]]


@pytest.mark.parametrize("number", range(3))
def test_the_first_of_the_changed_layers_is_named(bundle, number, tmp_path):
    layer, model = LAYERS[number], three_layers(changed=("aside", *LAYERS[number:]))
    outcome = verify(model, bundle, tmp_path)
    assert outcome.status == 1
    assert (
        f'the first layer that diverges is Conv "{layer}" + Relu "after_{layer}"\n' in outcome.err
    )
    assert f'its tensor "{layer}_result" has ' in outcome.err

    report = json.loads(verify(model, bundle, tmp_path, "--json").out)
    assert not report["matches"]
    assert [(o["name"], bool(o["fault"])) for o in report["outputs"]] == [("zeros", 0), ("y", 1)]
    assert report["divergence"]["error"] == pytest.approx(1 / 3, abs=1e-3)
    assert read_manifest(bundle)["nodes"][report["divergence"]["node"]]["name"] == layer


def test_a_match_as_json(bundle, tmp_path):
    outcome = verify(three_layers(), bundle, tmp_path, "--json")
    report = json.loads(outcome.out)
    assert (outcome.status, report["matches"], report["divergence"]) == (0, True, None)


def test_a_layer_without_a_kernel_is_named_too(tmp_path):
    def model(order):
        net = Net()
        rows = net.op("CumSum", net.input("x", net.randn(4, 4, 4)), net.const(0, np.int64))
        turned = net.op("Transpose", rows, perm=order, name="turn")
        return net.model(net.op("CumSum", turned, net.const(1, np.int64)))

    packager.build(model([1, 0, 2]), tmp_path / "out")
    assert blamed(verify(model([0, 1, 2]), tmp_path / "out", tmp_path, "--json")) == ["turn"]


def test_an_output_that_is_joined_in_place_is_named_too(tmp_path):
    def model(step):
        net = Net()
        x = net.input("x", net.randn(4, 4))
        parts = [net.op("Sin", x), net.op("Cos", x)]
        return net.model(net.op("Concat", *parts[::step], axis=0, name="join"))

    packager.build(model(1), tmp_path / "out")
    assert len(read_manifest(tmp_path / "out")["nodes"]) == 2
    assert blamed(verify(model(-1), tmp_path / "out", tmp_path, "--json")) == ["join"]


@pytest.mark.slow
def test_behind_a_runner(tmp_path):
    packager.build(three_layers(), tmp_path / "out", target="x86-64-v2")
    flags = ["--json", "--runner", emulation.runner("x86_64", "Nehalem")]
    assert (
        blamed(verify(three_layers(["second"]), tmp_path / "out", tmp_path, *flags))[0] == "second"
    )


def test_on_a_gpu_in_half_precision(driver, tmp_path):
    packager.build(three_layers(), tmp_path / "out", target="cuda", precision="fp16", opt_level=2)
    assert "float16" in {tensor["dtype"] for tensor in read_manifest(tmp_path / "out")["tensors"]}
    outcome = verify(three_layers(["second"]), tmp_path / "out", tmp_path, "--json")
    assert blamed(outcome)[0] == "second"


def test_a_half_model_is_not_blamed_for_the_rounding_of_onnxruntime(tmp_path):
    """It rounds `big` for the Reshape to read, and so loses x."""

    def model(gain):
        net = Net()
        x, offset = net.input("x", np.zeros((4, 6), np.float16)), net.const(1000, np.float16)
        half = net.op("Constant", value=onnx.numpy_helper.from_array(np.float16(0.5)))
        big = net.op("Softmax", net.op("Add", net.op("Mul", x, half), offset), axis=0)
        big = net.op("Transpose", net.op("Reshape", net.op("Add", big, offset), net.ints(6, 4)))
        sums = net.op("CumSum", net.op("Sub", big, offset), net.const(0, np.int64))
        return net.model(net.op("Mul", sums, net.const(gain, np.float16), name="gain"))

    packager.build(model(1), tmp_path / "out")
    assert verify(model(1), tmp_path / "out", tmp_path).status == 0
    assert blamed(verify(model(1.01), tmp_path / "out", tmp_path, "--json"))[-1] == "gain"


def test_a_mismatch_is_reported_even_if_it_cannot_be_traced(bundle, tmp_path):
    copy = shutil.copytree(bundle, tmp_path / "copy")
    graph = read_manifest(copy)
    graph["buffers"] = [buffer | {"offset": 1 << 40} for buffer in graph["buffers"]]
    (copy / "graph.json").write_text(json.dumps(graph))
    edited = verify(three_layers(["third"]), copy, tmp_path)
    assert (edited.status, "beyond the arena" in edited.err) == (1, True)


MODELS = {
    **{f"random {seed}": lambda seed=seed: random_graph(seed) for seed in range(24)},
    "transformer": lambda: transformer(2, 8),
    "resnet18": lambda: resnet18(64),
    "mobilenet_v2": lambda: mobilenet_v2(128),
}


@pytest.mark.parametrize(
    "name",
    [n if n == "random 0" else pytest.param(n, marks=pytest.mark.slow) for n in MODELS],
)
def test_no_tensor_of_a_right_bundle_could_be_blamed(name, tmp_path):
    """Passes must not leave a model's name on a tensor that holds something else."""
    model, feeds = MODELS[name]()
    onnx.save(model, tmp_path / "model.onnx")
    packager.build(model, tmp_path / "out")
    graph = read_manifest(tmp_path / "out")
    names = [tensor["name"] for tensor in graph["tensors"]]
    assert len(names) >= len(graph["nodes"]) / 2
    expected = reference_outputs(tmp_path / "model.onnx", feeds, names, {})
    with packager.load(tmp_path / "out") as opened:
        for tensor, actual in inner_tensors(opened, Case(graph, feeds), graph["tensors"]):
            assert compare(actual, expected[tensor["name"]]).fault is None
