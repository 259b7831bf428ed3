"""The float model behind a quantised one, from which `verify` measures distances."""

import numpy as np
import onnx
import pytest
from contrib_cases import CASES, floats, grid, ms, stored
from support import Net, assert_close, reference

from packager.commands.checking.float_models import DITHER, DITHER_SIZE, ROUNDS
from packager.commands.checking.reference import Reference


def _unrounded_and_rounded(net, outputs, path):
    onnx.save(net.model(*outputs, opset=21), path)
    model = Reference(path, net.feeds, outputs, {}, is_unrounded=True)
    return model.run(net.feeds), model.run(net.feeds | {ROUNDS: np.ones((), np.float32)})


@pytest.mark.parametrize("name", ["unsigned_qlinear_operators", "signed_qlinear_operators"])
def test_each_operator_of_codes_has_a_twin_that_does_not_round(name, tmp_path):
    net = Net(1)
    outputs = CASES[name][0](net)
    (pooled,) = (node for node in net.nodes if node.op_type == "NhwcMaxPool")
    pooled.input[0] = outputs[0]  # which has a twin, as the model's input has not

    exact, rounded = _unrounded_and_rounded(net, outputs, tmp_path / "model.onnx")

    for node, codes in reference(net.model(*outputs, opset=21), net.feeds).items():
        assert (exact[node] != np.rint(exact[node])).any(), node
        np.testing.assert_allclose(exact[node], codes, rtol=0, atol=0.51, err_msg=node)
        assert np.mean(rounded[node] != codes) < 0.01, node


@pytest.mark.parametrize("is_by_gate", [False, True])
def test_the_twin_of_an_lstm_is_the_float_lstm_of_its_weights(is_by_gate, tmp_path):
    net, plain = Net(), Net()
    x = net.input("x", net.randn(6, 2, 12))
    plain.input("x", net.feeds[x])
    codes = [stored(net, np.int8, 2, depth, 32) for depth in (12, 8)]
    scales = net.rng.uniform(0.002, 0.008, (2, 2, 32) if is_by_gate else (2, 2))
    grids = [name for each in scales for name in grid(net, each, 0 * each, np.int8)]
    bias = floats(net, 2, 64, scale=0.3)
    attrs = {"hidden_size": 8, "direction": "bidirectional", "out": ["y", "", "c"]}
    ms(net, "DynamicQuantizeLSTM", x, *codes, bias, "", "", "", "", *grids, **attrs)
    weights = (
        plain.const((net.constants[name] * scale.reshape(2, 1, -1)).swapaxes(1, 2))
        for name, scale in zip(codes, scales, strict=True)
    )
    plain.op("LSTM", x, *weights, plain.const(net.constants[bias]), **attrs)

    exact, rounded = _unrounded_and_rounded(net, ["y", "c"], tmp_path / "model.onnx")

    quantised = reference(net.model("y", "c"), net.feeds)
    for name, expected in reference(plain.model("y", "c"), net.feeds).items():
        assert_close(exact[name], expected, 1e-5)
        ours, theirs = (np.std(each[name] - expected) for each in (rounded, quantised))
        assert 0.5 * theirs < ours < 2 * theirs


@pytest.mark.parametrize("opset", [10, 22])
@pytest.mark.parametrize("shape", [(), (2, 0, 3), (3, DITHER_SIZE)])
def test_noise_moves_codes_by_a_step_in_any_opset(opset, shape, tmp_path):
    net = Net()
    y = net.op("QuantizeLinear", net.input("x", np.full(shape, 7, np.float32)), *grid(net, 1.0, 0))
    onnx.save(net.model(y, opset=opset), tmp_path / "model.onnx")
    model = Reference(tmp_path / "model.onnx", net.feeds, [y], {}, is_unrounded=True)
    noise = np.where(np.arange(DITHER_SIZE) % 2, 1, -1).astype(np.float32)
    codes = model.run(net.feeds | {ROUNDS: np.ones((), np.float32), DITHER: noise})[y]
    assert codes.shape == shape and set(codes.flat) <= {6, 8}
    assert codes.size < 2 or codes.mean() == pytest.approx(7, abs=0.01)
