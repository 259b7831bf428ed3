"""A build says when much of a model's arithmetic gets no template."""

import numpy as np
import onnx
import pytest
from command_line import cli
from support import Net

import packager


def _model(op, *shapes, dtype=np.float32, inputs=1, **attrs):
    """Its first operands are inputs, and the rest constants."""
    net = Net()
    arrays = [net.randn(*shape).astype(dtype) for shape in shapes]
    given = [net.input(f"x{number}", array) for number, array in enumerate(arrays[:inputs])]
    y = net.op(op, *given, *(net.const(array, dtype) for array in arrays[inputs:]), **attrs)
    net.nodes[-1].name = "heavy"
    return net.model(y)


FOUR_AXES = (1, 8, 4, 12, 12, 12), (8, 8, 1, 3, 3, 3)
IMAGE = (1, 16, 32, 32), (16, 16, 3, 3)
SQUARES = (128, 128), (128, 128)
SLOW = {
    "4-D": (_model("Conv", *FOUR_AXES), {}),
    "weights are not constant": (_model("Conv", *IMAGE, inputs=2), {}),
    "float64": (_model("MatMul", *SQUARES, dtype=np.float64), {}),
    "int32": (_model("Einsum", *SQUARES, dtype=np.int32, equation="ij,jk"), {}),
    "groups": (_model("ConvTranspose", IMAGE[0], (16, 4, 5, 5), group=4, strides=[2, 2]), {}),
    "vector": (_model("MatMul", (1024, 1024), (1024,), inputs=2), {}),
    "not all constant": (
        _model("ConvInteger", *IMAGE, inputs=2, dtype=np.uint8),
        {"target": "cuda-sm_80"},
    ),
    "select_templates": (_model("Conv", *IMAGE), {"disable_pass": ["select_templates"]}),
}


@pytest.mark.parametrize("reason", SLOW)
def test_strict_speed_names_the_node_and_the_reason(reason, tmp_path):
    model, options = SLOW[reason]
    with pytest.raises(packager.PackagerError, match=f'(?s)node "heavy.*{reason}.*--strict-speed'):
        packager.build(model, tmp_path / "out", strict_speed=True, **options)
    assert not (tmp_path / "out").exists()


def test_a_warning_becomes_an_error_even_over_an_unchanged_bundle(tmp_path):
    onnx.save(_model("Conv", *FOUR_AXES), tmp_path / "model.onnx")
    command = "build", tmp_path / "model.onnx", "-o", tmp_path / "out"
    warned = cli(*command)
    assert (warned.status, "warning: 100% of" in warned.err) == (0, True)
    before = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    refused = cli(*command, "--strict-speed")
    assert (refused.status, "error: 100% of" in refused.err) == (1, True)
    assert before == {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}


def _small_share():
    net = Net()
    large = net.op("MatMul", net.input("x", net.randn(512, 256)), net.weight(256, 256))
    a = net.input("a", net.randn(128, 128).astype(np.float64))
    return net.model(large, net.op("MatMul", a, net.const(net.randn(128, 64), np.float64)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "level"),
    [
        (_model("Conv", (1, 2, 3, 5, 5, 5), (2, 2, 3, 3, 3, 3)), 3),
        (_model("Conv", *FOUR_AXES), 0),
        (_model("Conv", *IMAGE), 1),
        (_model("ConvTranspose", *IMAGE), 3),
        (_model("MatMulInteger", *SQUARES, dtype=np.uint8), 3),
        (_small_share(), 3),
    ],
    ids=["tiny", "level 0", "template", "transposed", "integers", "small share"],
)
def test_what_is_not_worth_a_warning(model, level, tmp_path, caplog):
    assert packager.build(model, tmp_path / "out", opt_level=level, strict_speed=True)
    assert "slow" not in caplog.text
