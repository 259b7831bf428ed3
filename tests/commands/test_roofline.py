"""`bench --profile` puts each kernel beside what the CPU can do."""

import json
import re

import pytest
from command_line import cli
from support import Net

import packager
from packager.commands import bench
from packager.commands.running.roofline import Roofline


def test_a_square_matmul_is_bound_by_arithmetic_and_one_row_by_memory(tmp_path):
    net = Net()
    square = net.op("MatMul", net.input("x", net.randn(256, 256)), net.weight(256, 256))
    row = net.op("MatMul", net.input("v", net.randn(1, 2048)), net.weight(2048, 2048))
    packager.build(net.model(square, row), tmp_path, disable_pass=["winograd"])
    result = json.loads(cli("bench", tmp_path, "--threads", 1, "--profile", "--json").out)
    roofline, (first, second) = result["roofline"], result["kernels"]
    assert (first["bound"], second["bound"]) == ("arithmetic", "memory")
    assert first["roofline_ms"] == pytest.approx(2 * 256**3 / roofline["peak_gflop_per_s"] / 1e6)
    weights = 4 * 2048**2 / roofline["weights_gb_per_s"]
    tensors = 4 * 2 * 2048 / roofline["tensors_gb_per_s"]
    assert second["roofline_ms"] == pytest.approx((weights + tensors) / 1e6)


@pytest.fixture(scope="module")
def winograd_and_matmul(tmp_path_factory):
    net, folder = Net(), tmp_path_factory.mktemp("roofline")
    conv = net.conv(net.input("x", net.randn(1, 64, 24, 24)), 64, 64, [3, 3], pads=[1] * 4)
    matmul = net.op("MatMul", net.input("v", net.randn(16, 16)), net.weight(16, 16))
    packager.build(net.model(conv, matmul), folder)
    return folder


@pytest.mark.parametrize(
    ("roofline", "note", "unit"),
    [
        (Roofline(1e-4, 1e9, 1e9), "skipped", "x"),
        (Roofline(1e9, 1e-4, 1e-4), "cache", "x"),
        (Roofline(1e6, 1e9, 1e9), None, "%"),
    ],
)
def test_what_outruns_its_roofline_gets_a_speedup_and_the_reason(
    winograd_and_matmul, roofline, note, unit, monkeypatch
):
    monkeypatch.setattr("packager.commands.running.benchmark.measure_roofline", lambda *_: roofline)
    monkeypatch.setattr(bench, "SECONDS", 0)
    monkeypatch.setattr(bench, "WARM_UP_SECONDS", 0)
    command = ("bench", winograd_and_matmul, "--threads", 1, "--profile")
    kernels = json.loads(cli(*command, "--json").out)["kernels"]
    notes = {kernel["algorithm"].partition("_")[0]: kernel["note"] for kernel in kernels}
    assert (notes["winograd"], notes["dense"]) == ("winograd", note)
    table = cli(*command).out
    assert re.search(r"[0-9]x +\w+ +\[w\] +winograd", table)
    assert re.search(rf"[0-9]{unit} +\w+ +{f'.{note[0]}. +' if note else ''}dense", table)
    assert "\n[w] Winograd does fewer multiplications" in table
    assert ("Faster than its roofline" in table) == bool(note)
