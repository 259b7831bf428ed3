"""`packager verify` excuses a discrete difference at a near-tie, and nowhere else."""

import numpy as np
import onnx
import pytest
from command_line import cli
from support import Net, reference

import packager

STEP = np.float32(0.02), np.uint8(128)
HEADS = {
    "uint8 image": lambda n, y: n.op(
        "Cast", n.op("Clip", n.op("Mul", y, n.const(99)), n.const(0), n.const(255)), to=2
    ),
    "labels": lambda n, y: n.op("Cast", n.op("ArgMax", n.op("Sin", y), axis=1), to=2),
    "threshold": lambda n, y: n.op("Greater", y, n.const(0.5)),
    "indices of the top": lambda n, y: n.op("TopK", y, n.ints(9), out=["v", "i"])[1],
    "the top of many ties": lambda n, y: n.op(
        "TopK",
        n.op("Reshape", n.op("Sigmoid", n.op("Mul", y, n.const(4))), n.ints(-1)),
        n.ints(300),
        out=["v", "i"],
    )[1],
    "quantised": lambda n, y: n.op(
        "DequantizeLinear",
        n.op("QuantizeLinear", y, *(step := [n.const(each, each.dtype) for each in STEP])),
        *step,
    ),
}


def model(head, error):
    """A relative error in the weights, if within the tolerance, stands for rounding."""
    net = Net()
    weights = net.randn(16, 24, scale=0.25) * (1 + net.randn(16, 24, scale=error))
    y = net.op("MatMul", net.input("x", net.randn(8000, 16)), net.const(weights))
    return net.model(head(net, y)), net.feeds


def verify(head, error, folder, *flags):
    changed, feeds = model(head, error)
    onnx.save(changed, folder / "model.onnx")
    np.savez(folder / "in.npz", **feeds)
    flags = "--inputs", folder / "in.npz", *flags
    return cli("verify", folder / "model.onnx", folder / "out", *flags)


@pytest.mark.parametrize(
    "name", [n if n == "labels" else pytest.param(n, marks=pytest.mark.slow) for n in HEADS]
)
def test_near_ties_pass_and_other_weights_fail(name, tmp_path):
    head = HEADS[name]
    packager.build(model(head, 0)[0], tmp_path / "out")
    (exact,), (near,) = (reference(*model(head, error)).values() for error in (0, 2e-4))
    assert (exact != near).any()
    outcome = verify(head, 2e-4, tmp_path)
    assert outcome.status == 0
    assert "distance" in outcome.out if name == "quantised" else "near-ties" in outcome.err
    # A saturated score stays within the tolerance of 1 until the weights are wholly different.
    assert verify(head, 2 if "ties" in name else 0.05, tmp_path).status == 1
    assert verify(head, 2e-4, tmp_path, "--tolerance=1e-8").status == 1


def test_one_step_of_a_quantiser_is_named(tmp_path):
    packager.build(model(HEADS["quantised"], 0)[0], tmp_path / "out")
    near = verify(HEADS["quantised"], 2e-5, tmp_path, "--tolerance=1e-8").err
    assert ("one step of a quantiser" in near, "lower -O" in near) == (True, False)
    assert "one step" not in verify(HEADS["quantised"], 0.1, tmp_path).err
