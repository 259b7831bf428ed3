"""How long builds take, and how that grows with the graph."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnx

import packager
from benchmarks import graphs
from benchmarks.models import fixed_dimensions
from benchmarks.tables import ABSENT, markdown
from packager.commands.running.timing import seconds_of

GROWTH = 10


@dataclass(frozen=True)
class Growth:
    make: Callable[[int], onnx.ModelProto]
    size: int  # the smaller of the two
    label: str


GRAPHS = {
    "equal blocks": Growth(graphs.residual_network, 100, "500 nodes in equal blocks"),
    "blocks that all differ": Growth(
        partial(graphs.residual_network, differ=True), 4, "20 nodes in blocks that all differ"
    ),
    "transposes": Growth(graphs.transposed_epilogue, 40, "a MatMul, and 40 of Transpose and Add"),
    "ports": Growth(graphs.many_ports, 500, "500 inputs and outputs"),
    "sum": Growth(graphs.wide_sum, 500, "a Sum of 500 inputs"),
    "live tensors": Growth(graphs.live_tensors, 500, "500 tensors that are alive together"),
    "audio": Growth(graphs.resampled_audio, 441_000, "a linear Resize of 441,000 samples"),
    "rank": Growth(lambda n: graphs.resized_axes(n + 2), 1, "a linear Resize of rank 3, then 12"),
}


def command_seconds(model: Path, target: str) -> float:
    """Of `packager build` as a user types it, with Python's start."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "packager", "build", model, "-o", folder]
        command += ["--target", target]
        command += [f"--dim={name}={size}" for name, size in fixed_dimensions(model).items()]
        return seconds_of(partial(subprocess.run, command, check=True, capture_output=True))


def growth_seconds(growth: Growth, target: str) -> list[float]:
    """For a graph and one of `GROWTH` times the size. Imports are over by then."""

    def seconds(size: int) -> float:
        model = growth.make(size)
        with tempfile.TemporaryDirectory() as folder:
            return seconds_of(lambda: packager.build(model, folder, target=target))

    seconds(1)
    return [seconds(growth.size), seconds(GROWTH * growth.size)]


def build_table(commands: Mapping[str, float], growths: Mapping[str, Sequence[float]]) -> str:
    rows = [(name, f"{seconds:.1f}", ABSENT, ABSENT) for name, seconds in commands.items()]
    for name, (small, large) in growths.items():
        rows.append((GRAPHS[name].label, f"{small:.1f}", f"{large:.1f}", f"{large / small:.1f}"))
    return markdown(("graph", "build (s)", f"at {GROWTH} times the size (s)", "ratio"), rows)


if __name__ == "__main__":
    print(build_table({}, {name: growth_seconds(each, "host") for name, each in GRAPHS.items()}))
