"""Bundles that a release built keep working. Each is `small_model()`, for `--target x86-64`."""

import json
import platform
from pathlib import Path

import numpy as np
import onnx
import pytest
from command_line import cli
from small_model import SHAPE, small_model

import packager

pytestmark = [
    pytest.mark.skipif(platform.machine() != "x86_64", reason="runs the bundles natively"),
    pytest.mark.parametrize("bundle", [Path(__file__).parent / "data/bundle_0.1.0"]),
]


def test_it_opens_and_runs(bundle):
    x, bias = np.arange(60, dtype=np.float32).reshape(SHAPE), np.float32([10, 20, 30, 40, 50])
    with packager.load(bundle, threads=2) as model:
        assert [each.inputs for each in model.signatures] == [model.inputs]
        outputs = model.run({"x": x, "bias": bias})
    np.testing.assert_array_equal(outputs["total"], x + bias)
    np.testing.assert_array_equal(outputs["scaled"], x * 3 * np.arange(1, 6))


def test_the_commands_take_it(bundle, tmp_path, monkeypatch):
    for seconds in ("SECONDS", "WARM_UP_SECONDS", "PROBE_SECONDS"):
        monkeypatch.setattr(f"packager.commands.bench.{seconds}", 0)
    model = small_model()
    model.ir_version = 10
    onnx.save(model, tmp_path / "small.onnx")
    assert "matches" in cli("verify", tmp_path / "small.onnx", bundle).out
    assert "kernels for x86-64-v2" in cli("inspect", bundle).out
    assert len(json.loads(cli("bench", bundle, "--profile", "--json").out)["kernels"]) == 2
