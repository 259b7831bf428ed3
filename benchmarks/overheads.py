"""Time what surrounds the kernels: a call through the Python loader, and an unchanged build.

    python -m benchmarks.overheads [MODEL.onnx ...]

The loader's cost is its time for a model of one addition, less that of the kernel.
"""

from __future__ import annotations

import argparse
import importlib.util
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx.parser

import packager
from benchmarks.models import fixed_dimensions
from benchmarks.tables import markdown
from packager.commands.console.exits import exit_status
from packager.commands.running.timing import cpu_name, seconds_of
from packager.runtime.manifest import read_manifest
from packager.runtime.model import profile

_TINY = """
    <ir_version: 10, opset_import: ["": 18]>
    tiny (float[n, 8] x) => (float[n, 8] y) { y = Add(x, x) }
"""
_CALLS, _ROUNDS, _BUILDS = 2000, 15, 5


def _loader_rows(folder: Path) -> list[list[str]]:
    model = onnx.parser.parse_model(_TINY)
    packager.build(model, folder / "one", dim={"n": 1})
    packager.build(model, folder / "six", dim={"n": [6, 5, 4, 3, 2, 1]})
    packager.build(model, folder / "range", dim={"n": "1..512"})
    one, six, ranged = (packager.load(folder / name, threads=1) for name in ("one", "six", "range"))
    x: Any = np.ones((1, 8), np.float32)
    y: Any = np.empty_like(x)
    calls: dict[str, Callable[[], object]] = {
        "numpy": partial(one.run, {"x": x}),
        "numpy, with `out`": partial(one.run, {"x": x}, {"y": y}),
        "numpy, the last of six shapes": partial(six.run, {"x": x}),
        "numpy, a ranged shape": partial(ranged.run, {"x": x}),
    }
    if importlib.util.find_spec("torch"):
        import torch

        x, y = torch.from_numpy(x), torch.from_numpy(y)
        calls["torch"] = partial(one.run, {"x": x})
        calls["torch, with `out`"] = partial(one.run, {"x": x}, {"y": y})

    def microseconds(call: Callable[[], object]) -> float:
        return seconds_of(lambda: [call() for _ in range(_CALLS)]) / _CALLS * 1e6

    rounds = [[microseconds(call) for call in calls.values()] for _ in range(_ROUNDS)]
    kernel = statistics.median(sum(profile(one, {"x": x})) for _ in range(_CALLS)) * 1e6
    medians = np.median(rounds, axis=0)
    return [[name, f"{each - kernel:.1f}"] for name, each in zip(calls, medians, strict=True)]


def _build_row(model: Path, folder: Path) -> list[str]:
    """The whole command, with Python's start."""
    sizes = [f"--dim={name}={size}" for name, size in fixed_dimensions(model).items()]
    command = [sys.executable, "-m", "packager", "build", str(model), "-o", str(folder), *sizes]
    build = partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
    build()
    seconds = [seconds_of(build) for _ in range(_BUILDS)]
    size = read_manifest(folder)["params_bytes"] / 1e6
    return [model.stem, f"{size:.0f}", f"{seconds[0]:.2f}", f"{statistics.median(seconds):.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the loader, and unchanged builds.")
    parser.add_argument("models", type=Path, nargs="*", metavar="MODEL.onnx")
    models = parser.parse_args().models
    print(f"{cpu_name()}\n")
    with tempfile.TemporaryDirectory() as folder:
        print(markdown(["tensors", "µs added to a run"], _loader_rows(Path(folder))))
        if rows := [_build_row(model, Path(folder, "model")) for model in models]:
            print("\n" + markdown(["model", "params, MB", "first no-op, s", "median, s"], rows))


if __name__ == "__main__":
    sys.exit(exit_status(main))
