"""--last-row gives the last row of an output, and the last layers compute no other."""

import json

import numpy as np
import pytest
from narrow_cases import n_bit_matmul
from ranged_cases import opened
from stateful_models import CACHE, DIM, decoder, expected_runs, token_feeds, tokens
from support import Net, assert_close, reference, slow_unless

import packager
from packager.import_.inputs import Bindings
from packager.pipeline import LoweringOptions, lower

WIDTH, ROWS = 64, 5


def dense(net, x):
    return net.op("MatMul", x, net.weight(WIDTH, WIDTH))


def gemm(net, x):
    """As GPT-2 has it."""
    matrix = net.op("Reshape", x, net.ints(-1, WIDTH))
    y = net.op("Gemm", matrix, net.weight(WIDTH, WIDTH), net.const(net.randn(WIDTH)))
    return net.op("Reshape", y, net.op("Shape", x))


def int4(net, x):
    return n_bit_matmul(net, x, WIDTH, WIDTH, min)[0]


def dynamic_int8(net, x):
    names = [f"{x}.{len(net.nodes)}.{part}" for part in ("codes", "scale", "zero")]
    codes, scale, zero = net.op("DynamicQuantizeLinear", x, out=names)
    weights = net.const(net.rng.integers(-60, 60, (WIDTH, WIDTH)), np.int8)
    sums = net.op("Cast", net.op("MatMulInteger", codes, weights, zero), to=1)
    return net.op("Mul", sums, net.op("Mul", scale, net.const(0.004)))


def last_layer(linear):
    net = Net()
    x = net.input("x", net.randn(2, ROWS, WIDTH) * np.float32([[9], [1], [1], [1], [1]]))
    x = net.op("Add", x, linear(net, net.op("CumSum", x, net.const(1, np.int64))))
    normed = net.op("LayerNormalization", x, net.const(net.randn(WIDTH)))
    x = net.op("Add", x, linear(net, net.op("Tanh", linear(net, normed))))
    rms = net.op("Sqrt", net.op("ReduceMean", net.op("Mul", x, x), axes=[-1]))
    net.op("Identity", linear(net, net.op("Div", x, rms)), out="y")
    return net


def matmul_rows(model, dim, **bindings):
    """Of each matmul with constant weights, for one of the batch."""
    graph = lower(model, LoweringOptions(Bindings(dim=dim, **bindings))).graph
    anchors = [node.anchor for node in graph.nodes if node.anchor]
    outputs = [node.output for node in anchors if node.operands[1].data is not None]
    return [str(y.type.size // y.shape[-1] // dim["batch"]) for y in outputs]


@pytest.mark.parametrize(
    ("linear", "single"), [(dense, 4), (gemm, 4), (int4, 4), (dynamic_int8, 1)]
)
def test_only_the_last_row_is_computed(tmp_path, linear, single):
    net = last_layer(linear)
    model, dim = opened(net.model("y"), {"x": ("batch", "rows")}), {"batch": 2, "rows": "1..9"}
    assert matmul_rows(model, dim, last_row=["y"]) == ["rows"] * (4 - single) + ["1"] * single
    packager.build(model, tmp_path, dim=dim | {"batch": "1..2"}, last_row="y")
    with packager.load(tmp_path) as bundle:
        assert bundle.outputs[0].shape == ("batch", 1, WIDTH)
        for x in (net.feeds["x"], net.feeds["x"][1:, :1]):
            expected = reference(model, {"x": x})["y"][:, -1:]
            assert_close(bundle.run({"x": x})["y"], expected, 2e-4)


MIXERS = {
    "softmax over rows": lambda net, x: net.op("Softmax", x, axis=1),
    "mean of rows": lambda net, x: net.op("Sub", x, net.op("ReduceMean", x, axes=[1])),
    "norm over rows": lambda net, x: net.op("LayerNormalization", x, net.const([1]), axis=1),
    "reversed rows": lambda net, x: net.op("Slice", x, *map(net.ints, (-1, -99, 1, -1))),
    "weights on the left": lambda net, x: net.op("MatMul", net.weight(ROWS, ROWS), x),
    "other rows": lambda net, x: net.op("Reshape", x, net.ints(2, 2 * ROWS, -1)),
    "a bias for each row": lambda net, x: net.op("Add", x, net.const(net.randn(ROWS, 1))),
}


@pytest.mark.parametrize("mixer", MIXERS)
def test_operators_that_mix_rows_get_them_all(tmp_path, mixer):
    net = Net()
    x = dense(net, net.input("x", net.randn(2, ROWS, WIDTH)))
    model = net.model(net.op("Tanh", MIXERS[mixer](net, x), out="y"))
    packager.build(model, tmp_path, last_row=["y"])
    with packager.load(tmp_path) as bundle:
        assert_close(bundle.run(net.feeds)["y"], reference(model, net.feeds)["y"][:, -1:], 1e-5)


def test_another_output_keeps_all_its_rows_and_a_tied_table_is_stored_once(tmp_path):
    net = Net()
    table = net.randn(1030, 128)
    x = net.op("Gather", net.const(table), net.input("ids", np.int64([[3, 1029, 7]])), out="x")
    model = net.model(x, net.op("MatMul", x, net.const(table.T), out="y"))
    packager.build(model, tmp_path, last_row=["y"])
    assert json.loads((tmp_path / "graph.json").read_text())["params_bytes"] < 1.25 * table.nbytes
    expected = reference(model, net.feeds)
    with packager.load(tmp_path) as bundle:
        actual = bundle.run(net.feeds)
    assert_close(actual["x"], expected["x"], 0)
    assert_close(actual["y"], expected["y"][:, -1:], 1e-5)


@pytest.mark.parametrize("level", [slow_unless(level == 3, level) for level in range(4)])
def test_a_decoder_gives_the_last_token_s_logits(tmp_path, level):
    model, feeds = decoder(), token_feeds(tokens(9), (5, 1, 3))
    assert matmul_rows(model, DIM, state=CACHE, last_row=["logits"])[-4:] == ["1"] * 4
    packager.build(model, tmp_path, dim=DIM, state=CACHE, last_row="logits", opt_level=level)
    with packager.load(tmp_path) as bundle:
        for feed, expected in zip(feeds, expected_runs(model, feeds), strict=True):
            assert_close(bundle.run(feed)["logits"], expected["logits"][:, -1:], 1e-4)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("logit", "'logit', which is no output\n  the outputs are: .*logits"),
        ("present.0.key", "which --state carries"),
    ],
)
def test_only_an_output_has_a_last_row(tmp_path, name, message):
    with pytest.raises(packager.PackagerError, match=message.replace("'", ".")):
        packager.build(decoder(), tmp_path, dim=DIM, state=CACHE, last_row=name)


@pytest.mark.parametrize(("shape", "fix"), [([4], "two axes or more"), (["0..4", 3], "at 1")])
def test_an_output_needs_a_row(tmp_path, shape, fix):
    net = Net()
    y = net.op("Relu", net.input("x", net.randn(*[3] * len(shape))))
    model = opened(net.model(y), {"x": ("rows",)})
    with pytest.raises(packager.PackagerError, match=fix):
        packager.build(model, tmp_path, input_shapes={"x": shape}, last_row=y)
