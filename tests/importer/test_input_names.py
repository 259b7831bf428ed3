"""`--input-names` starts a model at tensors inside it."""

import json

import numpy as np
import onnx
import pytest
from command_line import cli, refusal, succeeds
from onnx_text import parse
from support import run

# The first operator is one that no engine has, and nothing declares what it gives.
DECODED = """model (uint8[bytes] file, float[batch, 4] bias, int64[batch] ids)
    => (float[batch, 4] y) <float[3, 4] table = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12}> {
    pixels = vendor.Decode(file)
    positive = Relu(pixels)
    rows = Gather(table, ids)
    shifted = Add(bias, rows)
    y = Mul(positive, shifted)
}"""
HALVES = """model (float[batch, 6] x) => (float[batch, 3] y) {
    left, right = Split<axis = 1, num_outputs = 2>(x)
    y = Sub(left, right)
}"""


@pytest.fixture
def decoded(tmp_path):
    onnx.save(parse(DECODED, vendor=1), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def inputs_of(bundle):
    inputs = json.loads((bundle / "graph.json").read_text())["inputs"]
    return [(port["name"], port["dtype"], port["shape"]) for port in inputs]


def test_each_refusal_gives_the_next_flag_and_the_result_verifies(decoded, tmp_path):
    build = "build", decoded, "-o", tmp_path / "out", "--dim=batch=2"
    assert "--input-names" in (message := refusal(*build)) and "gives 'pixels'" in message
    assert "--input-names pixels:float32" in refusal(*build, "--input-names=pixels")
    build += ("--input-names=pixels:float32",)
    assert "--input-shapes" in refusal(*build)
    succeeds(*build, "--input-shapes=pixels:[2,4]")

    expected = [("pixels", "float32", [2, 4]), ("bias", "float32", [2, 4]), ("ids", "int64", [2])]
    assert inputs_of(tmp_path / "out") == expected
    assert "warning" not in succeeds("verify", decoded, tmp_path / "out").err
    model = onnx.load(decoded)
    model.graph.node[1].op_type = "Abs"
    onnx.save(model, decoded)
    assert "Decode" not in (ending := cli("verify", decoded, tmp_path / "out")).err
    assert ending.status == 1 and "Abs" in ending.err


def test_a_shape_is_inferred_and_other_outputs_of_the_node_stay():
    model, x = parse(HALVES), np.arange(12, dtype=np.float32).reshape(2, 6)
    before, left = model.SerializeToString(), np.full((2, 3), 100, np.float32)
    result = run(model, {"left": left, "x": x}, input_names=["left"], dim={"batch": [1, 2]})
    np.testing.assert_array_equal(result.outputs["y"], left - x[:, 3:])
    assert model.SerializeToString() == before


def test_flags_may_name_an_input_that_is_gone():
    ones = np.ones((5, 3), np.float32)
    options = {"input_names": ["right", "left"], "input_shapes": {"x": [5, 6]}}
    result = run(parse(HALVES), {"right": ones, "left": 3 * ones}, **options)
    assert [port["name"] for port in result.graph["inputs"]] == ["right", "left"]
    np.testing.assert_array_equal(result.outputs["y"], 2 * ones)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("shifte", "the nearest names are: 'shifted'"),
        ("rows,rows", "names 'rows' twice"),
        ("shifted,rows", "'rows', which the outputs do not need"),
    ],
)
def test_a_wrong_name_is_refused(decoded, tmp_path, names, message):
    assert message in refusal("build", decoded, "-o", tmp_path / "out", "--input-names", names)


def test_inspect_lists_the_tensors(decoded):
    tensors = json.loads(succeeds("inspect", decoded, "--tensors", "--json").out)["tensors"]
    listed = {t["name"]: (t["operator"], t["dtype"], t["shape"]) for t in tensors}
    assert listed["pixels"] == ("vendor.Decode", "?", None)
    assert listed["rows"] == ("Gather", "float32", ["batch", 4])
    assert "shifted" in succeeds("inspect", decoded, "--tensors").out
    assert "shifted" not in succeeds("inspect", decoded).out
