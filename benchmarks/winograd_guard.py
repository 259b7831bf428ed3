"""Count how often Winograd's guard fires on photographs, and time what it costs.

python -m benchmarks.winograd_guard MODELS_DIR [NAME ...] --photographs DIR

For the count, each convolution is built by itself, with NaN in place of what the guard would
compute directly, and is given the input that it has under onnxruntime. For the cost, the model
alternates with a build in which every tile passes untested.
"""

from __future__ import annotations

import argparse
import math
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
from PIL import Image

import packager
from benchmarks.models import NETWORKS, add_model_arguments, find_models
from benchmarks.portable import time_rounds
from benchmarks.tables import markdown
from packager.commands.checking.reference import reference_outputs
from packager.commands.console.exits import exit_status
from packager.commands.console.terminal import plural
from packager.commands.running.timing import cpu_name
from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.runtime.manifest import read_manifest
from packager.topi.common.winograd_guard import Axes, TileOutputs, TileScreen

_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet
_THREADS = (1, 2)


@contextmanager
def marking_guarded_tiles() -> Iterator[None]:
    """Within this, builds give NaN for every output that the guard takes from Winograd."""

    def mark(k: Kernel, axes: Axes, sums: TileOutputs, *_: Any) -> None:
        with k.loop(math.prod(t.outputs for _, t in axes)) as output:
            nan = e.splat(e.const(math.nan, DType.FLOAT32), sums.lanes)
            k.store(sums.buffer, sums.offset(output), nan)

    with (
        mock.patch("packager.topi.cpu.winograd_guard.convolve_directly", mark),
        mock.patch("packager.topi.cuda.winograd.convolve_directly", mark),
    ):
        yield


def _as_input(photograph: Path, side: int) -> np.ndarray:
    pixels = np.asarray(Image.open(photograph).convert("RGB").resize((side, side))) / 255
    return np.ascontiguousarray(((pixels - _MEAN) / _DEVIATION).transpose(2, 0, 1)[None], "f")


def _convolutions_apart(model: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[str, str]]:
    """Its convolutions of several taps, and which of the model's tensors each new input is."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {info.name: info.type for info in (*graph.input, *graph.value_info, *graph.output)}
    taps = {weights.name: math.prod(weights.dims[2:]) for weights in graph.initializer}
    nodes = [n for n in graph.node if n.op_type == "Conv" and taps.get(n.input[1], 1) > 1]
    sources = {f"{node.output[0]} input": node.input[0] for node in nodes}
    for node, name in zip(nodes, sources, strict=True):
        node.input[0], node.name = name, node.output[0]
    inputs = [onnx.ValueInfoProto(name=new, type=types[old]) for new, old in sources.items()]
    outputs = [onnx.ValueInfoProto(name=node.output[0]) for node in nodes]
    apart = onnx.helper.make_graph(nodes, "apart", inputs, outputs, graph.initializer)
    return onnx.helper.make_model(apart, opset_imports=model.opset_import), sources


def _count(path: Path, photographs: list[Path], target: str) -> list[str]:
    model = onnx.load(path)
    (image,) = model.graph.input
    apart, sources = _convolutions_apart(model)
    inner = sorted(set(sources.values()) - {image.name})
    guarded = pixels = 0
    with tempfile.TemporaryDirectory() as folder:
        with marking_guarded_tiles():
            packager.build(apart, folder, target=target)
        nodes = read_manifest(Path(folder))["nodes"]
        layers = [node["name"] for node in nodes if node["algorithm"].startswith("winograd")]
        with packager.load(folder) as bundle:
            for photograph in photographs if layers else ():
                feed = {
                    image.name: _as_input(photograph, image.type.tensor_type.shape.dim[2].dim_value)
                }
                known = feed | reference_outputs(path, feed, inner, constants={})
                outputs = bundle.run({new: known[old] for new, old in sources.items()})
                guarded += sum(np.isnan(outputs[name][:, 0]).sum() for name in layers)
                pixels += sum(outputs[name][:, 0].size for name in layers)
    return [str(len(layers)), f"{guarded:,} of {pixels:,}"]


def _costs(path: Path, target: str, rounds: int) -> list[float]:
    """Time with the guard over time without, for each number of threads."""
    with tempfile.TemporaryDirectory() as folder:
        guarded, unguarded = bundles = Path(folder, "guarded"), Path(folder, "unguarded")
        packager.build(path, guarded, target=target)
        with mock.patch.object(TileScreen, "is_safe", lambda *_: e.const(True, DType.BOOL)):
            packager.build(path, unguarded, target=target)
        times = (np.array(time_rounds(bundles, threads, rounds)) for threads in _THREADS)
        return [float(np.median(each[:, 0] / each[:, 1])) for each in times]


def main() -> None:
    parser = argparse.ArgumentParser(description="Count how often Winograd's guard fires.")
    add_model_arguments(parser)
    parser.add_argument("--photographs", type=Path, required=True, help="a folder of images")
    parser.add_argument("--rounds", type=int, default=100)
    arguments = parser.parse_intermixed_args()
    photographs = sorted(arguments.photographs.iterdir())
    rows, costs = [], []
    for path in find_models(arguments.folder, arguments.names or NETWORKS):
        costs.append(_costs(path, arguments.target, arguments.rounds))
        count = _count(path, photographs, arguments.target)
        rows.append([path.stem, *count, *(f"{cost:.3f}" for cost in costs[-1])])
    means = (f"{statistics.geometric_mean(column):.3f}" for column in zip(*costs, strict=True))
    header = ["model", "Winograd layers", "output pixels guarded"]
    header += (f"time, {plural(threads, 'thread')}" for threads in _THREADS)
    print(f"{cpu_name()}, {plural(len(photographs), 'photograph')}\n")
    print(markdown(header, [*rows, ["geometric mean", "", "", *means]]))


if __name__ == "__main__":
    sys.exit(exit_status(main))
