"""Below the limits, long graphs and heavy weights build, and give the right results."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from support import LEVELS, Net, assert_close, check, reference, run

import packager
from packager.plan.weights import PackedWeights

SLOW = pytest.mark.slow
NODES = 10_000
SHAPE = (1, 8, 4, 4)


def elementwise(net, x, step):
    if step % 3:
        return net.op("Add", x, net.const(step % 5 / 8 - 0.25))
    return net.op("Neg", x)


def views(net, x, step):
    if step % 2:
        return net.op("Transpose", x, perm=[0, 1, 3, 2])
    return net.op("Reshape", x, net.ints(1, 8, 2, 8) if step % 4 else net.ints(*SHAPE))


def convolutions(net, x, step):
    """Each mixes the channels by a rotation, so that the values neither grow nor fade."""
    rotation = np.linalg.qr(net.randn(8, 8))[0]
    return net.op("Conv", x, net.const(rotation.reshape(8, 8, 1, 1)))


def mixed(net, x, step):
    match step % 7:
        case 0:
            return convolutions(net, x, step)
        case 1:
            return net.op("Concat", x, x, axis=1)
        case 2:
            return net.op("Slice", x, net.ints(4), net.ints(12), net.ints(1))
        case 3:
            return net.op("MatMul", x, net.const(np.linalg.qr(net.randn(4, 4))[0]))
        case 4:
            return net.op("Max", x, net.const(-1000))
    return views(net, x, 1) if step % 7 == 5 else elementwise(net, x, step)


KINDS = {link.__name__: link for link in (elementwise, views, convolutions, mixed)}


def chain(kind, length):
    net = Net()
    x = net.input("x", net.randn(*SHAPE))
    last = net.const(net.randn(*SHAPE)) if kind == "constants" else x
    for step in range(length):
        last = KINDS.get(kind, elementwise)(net, last, step)
    return net.model(net.op("Add", x, last) if kind == "constants" else last), net.feeds


CHAINS = (*KINDS, "constants")


@pytest.mark.parametrize("kind", ["elementwise", "views", "constants"])
def test_a_chain_longer_than_pythons_stack_builds(kind):
    model, feeds = chain(kind, 1100)
    assert_close(*run(model, feeds).outputs.values(), *reference(model, feeds).values(), 1e-3)


@SLOW
@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("kind", CHAINS)
def test_a_chain_of_10_000_nodes(kind, level):
    model, feeds = chain(kind, NODES)
    result = run(model, feeds, opt_level=level)
    assert_close(*result.outputs.values(), *reference(model, feeds).values(), 1e-3)


@SLOW
@pytest.mark.parametrize("kind", CHAINS)
def test_a_chain_of_10_000_nodes_for_a_gpu(kind, driver):
    model, feeds = chain(kind, NODES)
    result = run(model, feeds, target="cuda")
    assert_close(*result.outputs.values(), *reference(model, feeds).values(), 1e-3)


def test_weights_that_are_packed_again_give_the_same_bundle(tmp_path, monkeypatch):
    net = Net()
    x = net.conv(net.input("x", net.randn(1, 32, 16, 16)), 32, 300, [3, 3], pads=[1] * 4)
    model = net.model(net.conv(x, 300, 24, [1, 1]))
    result = run(model, net.feeds)
    assert result.algorithms[1].startswith("winograd")
    assert_close(*result.outputs.values(), *reference(model, net.feeds).values())
    made = []
    monkeypatch.setattr("packager.plan.weights._SPARE_BYTES", 0)
    monkeypatch.setattr(
        "packager.plan.program.PackedWeights", lambda n: made.append(PackedWeights(n)) or made[0]
    )
    assert run(model, net.feeds).graph["bundle_id"] == result.graph["bundle_id"]
    assert any(callable(param.source) for param in made[0].params)


def test_a_layer_that_is_most_of_a_heavy_model_is_not_enlarged(monkeypatch):
    net = Net()
    model = net.model(net.conv(net.input("x", net.randn(1, 32, 16, 16)), 32, 64, [3, 3]))
    assert any(name.startswith("winograd") for name in check(model, net.feeds).algorithms)
    monkeypatch.setattr("packager.passes.algorithms._ALWAYS_FITS", 1000)
    assert "direct" in check(model, net.feeds).algorithms


def test_a_heavy_layer_of_few_outputs_is_not_padded(monkeypatch):
    net = Net()
    model = net.model(net.op("MatMul", net.input("x", net.randn(3, 500)), net.weight(500, 2)))
    assert "dense" in check(model, net.feeds).algorithms
    monkeypatch.setattr("packager.passes.algorithms._ALWAYS_FITS", 1000)
    result = check(model, net.feeds)
    assert "dense" not in result.algorithms
    assert result.graph["params_bytes"] < 2 * 500 * 2 * 4


@pytest.mark.parametrize("target", ["host", "armv7", "aarch64"])
def test_embedded_weights_are_filled_in_after_linking(target, tmp_path):
    net = Net()
    model = net.model(net.op("MatMul", net.input("x", net.randn(1, 1000)), net.weight(1000, 1100)))
    packager.build(model, tmp_path, target=target, embed_params=True)
    assert (tmp_path / "params.bin").read_bytes() in (tmp_path / "libmodel.so").read_bytes()
    if target == "host":
        (tmp_path / "params.bin").unlink()
        with packager.load(tmp_path) as bundle:
            assert_close(*bundle.run(net.feeds).values(), *reference(model, net.feeds).values())


class HeavyNet(Net):
    """Its weights go straight into a file beside the model."""

    def __init__(self, folder):
        super().__init__()
        self.path, self.tensors = folder / "model.onnx", []

    def heavy(self, *shape):
        """The name of a weight, and its values. No two of its rows are alike."""
        name = f"w{len(self.tensors)}"
        values = np.memmap(self.path.with_name(name), np.float32, "w+", shape=shape)
        self.rng.random(dtype=np.float32, out=values)
        values -= 0.5
        tensor = TensorProto(name=name, data_type=1, dims=shape, data_location=TensorProto.EXTERNAL)
        tensor.external_data.add(key="location", value=name)
        self.tensors.append(tensor)
        return name, values

    def save(self, output):
        model = self.model(output)
        model.graph.initializer.extend(self.tensors)
        onnx.save(model, self.path)
        return self.path


def gather(net):
    table, values = net.heavy(560_000, 1000)
    rows = np.array([0, 300_000, 559_999, -2])
    return net.op("Gather", table, net.input("x", rows)), values[rows]


def product(x, matrix):
    """In float64, a part at a time."""
    return np.concatenate([x @ part.astype(np.float64).T for part in np.array_split(matrix, 64)], 1)


def matmul(net):
    x, (matrix, values) = net.randn(3, 8000), net.heavy(70_001, 8000)
    return net.op("MatMul", net.input("x", x), net.op("Transpose", matrix)), product(x, values)


def conv(net):
    x, (filters, values) = net.randn(1, 4000, 3, 3), net.heavy(15_001, 4000, 3, 3)
    expected = product(x.reshape(1, -1), values.reshape(len(values), -1))
    return net.op("Conv", net.input("x", x), filters), expected[..., None, None]


def layers(net):
    expected = net.randn(2, 7000)
    x = net.input("x", expected)
    for _ in range(12):
        matrix, values = net.heavy(7000, 7000)
        x = net.op("Gemm", x, matrix, transB=1, alpha=1 / 24)
        expected = product(expected, values) / 24
    return x, expected


@SLOW
@pytest.mark.parametrize("make", [gather, matmul, conv, layers])
def test_over_2_gib_of_weights(make, tmp_path):
    net = HeavyNet(tmp_path)
    output, expected = make(net)
    try:
        packager.build(net.save(output), tmp_path / "out")
        assert (tmp_path / "out/params.bin").stat().st_size > 1 << 31
        with packager.load(tmp_path / "out") as model:
            assert_close(model.run(net.feeds)[output], expected)
    finally:  # pytest keeps its folders
        for path in (*tmp_path.glob("w*"), *tmp_path.glob("out/params.bin")):
            path.unlink()
