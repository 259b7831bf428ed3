"""params.bin outgrows the model only where that clearly pays, and the build then says why."""

import re

import numpy as np
import onnx
import pytest
from command_line import succeeds
from support import Net

from packager.runtime.manifest import read_manifest


def build(net, y, folder, *flags):
    onnx.save(net.model(y), folder / "net.onnx")
    said = succeeds(
        "build", folder / "net.onnx", "-o", folder / "out", "--target=x86-64-v3", *flags
    )
    return said.err, read_manifest(folder / "out")


def layer(net, channels, side):
    x = net.input("x", net.randn(1, channels, side, side))
    return net.op("GlobalMaxPool", net.conv(x, channels, channels, [3, 3], pads=[1] * 4))


def dequantised(net):
    """By hand, since the weights behind a DequantizeLinear stay narrow."""
    codes = net.const(net.rng.integers(-99, 99, (512, 1024)), np.int8)
    weights = net.op("Mul", net.op("Cast", codes, to=onnx.TensorProto.FLOAT), net.const(0.01))
    return net.op("MatMul", net.input("x", net.randn(1, 512)), weights)


def narrow(net):
    return net.op("MatMul", net.input("x", net.randn(2, 40_000)), net.weight(40_000, 2))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda net: layer(net, 128, 28), "Winograd"),
        (dequantised, "dequantised"),
        (narrow, "padding"),
    ],
)
def test_the_note_names_the_cause_and_a_flag_that_works(tmp_path, make, cause):
    net = Net()
    y = make(net)
    stored = sum(array.nbytes for array in net.constants.values())
    note, manifest = build(net, y, tmp_path)
    assert manifest["params_bytes"] > 3 * stored
    assert (
        f"note: params.bin takes {manifest['params_bytes'] / 1e6:.1f} MB" in note and cause in note
    )
    (name,) = re.findall(r"--disable-pass (\w+)", note)
    note, manifest = build(net, y, tmp_path, "--disable-pass", name)
    assert manifest["params_bytes"] < 1.01 * stored and "params.bin" not in note


def test_a_heavy_layer_on_a_small_image_stays_direct(tmp_path):
    """Winograd would save a sixth of its time, for three quarters more bytes."""
    net = Net()
    note, manifest = build(net, layer(net, 512, 7), tmp_path)
    assert [n["algorithm"] for n in manifest["nodes"] if "Conv" in n["ops"]] == ["direct"]
    assert "params.bin" not in note
