"""Time single operators, at the sizes that real models use, beside the peers.

python -m benchmarks.operators [PATTERN] [--threads 1,2] [--peers onnxruntime]
"""

from __future__ import annotations

import argparse
import re
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.bundles import Bundles
from benchmarks.peers import Feed
from benchmarks.race import UNTUNED, Race, race
from benchmarks.speed import add_race_arguments, chosen_peers, report_race
from benchmarks.tables import method, setting, speed_table
from packager.commands.console.exits import exit_status

_Case = tuple[onnx.ModelProto, Feed]


def _normal(*shape: int, scale: float = 1) -> np.ndarray:
    return (np.random.default_rng(shape).standard_normal(shape) * scale).astype(np.float32)


def _case(op: str, operands: Mapping[str, np.ndarray], **attrs: Any) -> _Case:
    """Operands whose names are in upper case are constants."""
    feed = {name: array for name, array in operands.items() if name.islower()}
    graph = helper.make_graph(
        [helper.make_node(op, list(operands), ["y"], **attrs)],
        op,
        [
            helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, a.shape)
            for n, a in feed.items()
        ],
        [helper.make_empty_tensor_value_info("y")],
        [numpy_helper.from_array(a, name) for name, a in operands.items() if name not in feed],
    )
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 22)], ir_version=10
    ), feed


def _grid_sample(shape: Sequence[int], points: Sequence[int] = (), **attrs: Any) -> _Case:
    """At scattered `points`, or else a warp by about two pixels."""
    batch, _, *extents = shape
    if points:
        grid = _normal(batch, *points, len(extents), scale=0.5)
    else:
        lines = np.meshgrid(*(np.linspace(-1, 1, n, dtype="f") for n in extents), indexing="ij")
        grid = np.stack(lines[::-1], -1) + _normal(batch, *extents, len(extents)) * 4 / extents[-1]
    return _case("GridSample", {"x": _normal(*shape), "grid": grid}, **attrs)


def _deform_conv(channels: int, side: int, offset_group: int = 1) -> _Case:
    operands = {
        "x": _normal(1, channels, side, side),
        "W": _normal(channels, channels, 3, 3, scale=0.05),
        "offset": _normal(1, 18 * offset_group, side, side),
        "B": _normal(channels),
        "mask": _normal(1, 9 * offset_group, side, side),
    }
    return _case("DeformConv", operands, pads=[1] * 4, offset_group=offset_group)


def _recurrent(op: str, steps: int, batch: int, size: int, directions: int = 1) -> _Case:
    rows = {"LSTM": 4, "GRU": 3}[op] * size
    operands = {
        "x": _normal(steps, batch, size),
        "W": _normal(directions, rows, size, scale=size**-0.5),
        "R": _normal(directions, rows, size, scale=-0.5 * size**-0.5),
        "B": _normal(directions, 2 * rows),
    }
    attrs: dict[str, Any] = {"linear_before_reset": 1} if op == "GRU" else {}  # as PyTorch's
    attrs["direction"] = "forward" if directions == 1 else "bidirectional"
    return _case(op, operands, hidden_size=size, **attrs)


def _volume(op: str, shape: Sequence[int], weights: Sequence[int], **attrs: Any) -> _Case:
    attrs.setdefault("pads", [taps // 2 for taps in weights[2:]] * 2)
    return _case(op, {"x": _normal(*shape), "W": _normal(*weights, scale=0.05)}, **attrs)


CASES: Mapping[str, Callable[[], _Case]] = {
    "warp_image": partial(_grid_sample, (1, 3, 384, 512), padding_mode="border"),
    "warp_features": partial(_grid_sample, (1, 64, 96, 128)),
    "warp_volume": partial(_grid_sample, (1, 32, 16, 64, 64)),
    "warp_nearest": partial(_grid_sample, (1, 3, 384, 512), mode="nearest"),
    "warp_cubic": partial(_grid_sample, (1, 16, 96, 128), mode="cubic"),
    "sample_attention": partial(_grid_sample, (8, 32, 80, 80), (300, 4)),
    "sample_correlation": partial(_grid_sample, (2852, 1, 23, 31), (9, 9), align_corners=1),
    "deform_64": partial(_deform_conv, 64, 96),
    "deform_256": partial(_deform_conv, 256, 32),
    "deform_groups": partial(_deform_conv, 64, 64, 8),
    "deform_thin_groups": partial(_deform_conv, 64, 64, 16),
    "lstm_1x256": partial(_recurrent, "LSTM", 100, 1, 256),
    "lstm_4x256": partial(_recurrent, "LSTM", 100, 4, 256),
    "lstm_8x512": partial(_recurrent, "LSTM", 50, 8, 512),
    "lstm_32x256": partial(_recurrent, "LSTM", 50, 32, 256),
    "lstm_64x64": partial(_recurrent, "LSTM", 100, 64, 64),
    "bilstm_16x128": partial(_recurrent, "LSTM", 100, 16, 128, 2),
    "gru_8x512": partial(_recurrent, "GRU", 50, 8, 512),
    "gru_32x256": partial(_recurrent, "GRU", 50, 32, 256),
    "bigru_16x128": partial(_recurrent, "GRU", 100, 16, 128, 2),
    "conv3d": partial(_volume, "Conv", (1, 64, 8, 28, 28), (64, 64, 3, 3, 3)),
    "conv3d_strided": partial(
        _volume, "Conv", (1, 64, 8, 56, 56), (128, 64, 3, 3, 3), strides=[2] * 3
    ),
    "conv3d_spatial": partial(_volume, "Conv", (1, 64, 8, 28, 28), (144, 64, 1, 3, 3)),
    "conv3d_temporal": partial(_volume, "Conv", (1, 144, 8, 28, 28), (64, 144, 3, 1, 1)),
    "conv3d_depthwise": partial(
        _volume, "Conv", (1, 108, 16, 28, 28), (108, 1, 3, 3, 3), group=108
    ),
    "conv3d_transposed": partial(
        _volume, "ConvTranspose", (1, 64, 16, 16, 16), (64, 32, 3, 3, 3), strides=[2] * 3
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Time single operators beside the peers.")
    parser.add_argument("pattern", nargs="?", default="", help=f"picks from: {' '.join(CASES)}")
    add_race_arguments(parser)
    parser.add_argument("--bundles", type=Path, metavar="DIR", help="keep and reuse bundles here")
    parser.add_argument("--build-only", action="store_true", help="time nothing")
    options = parser.parse_args()
    names = [name for name in CASES if re.search(options.pattern, name)]
    if not names:
        parser.error(f"no case matches {options.pattern!r}")

    peers = chosen_peers(options.peers or ["onnxruntime", "openvino"])
    races: dict[int, dict[str, Race]] = {threads: {} for threads in options.threads}
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.bundles or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        for name in names:
            (model, feed), path = CASES[name](), folder / f"{name}.onnx"
            onnx.save(model, path)
            ours = {UNTUNED: Bundles(folder).untuned(path)}
            for threads, results in () if options.build_only else races.items():
                results[name] = race(path, ours, peers, threads, options.rounds, feed)
                report_race(name, threads, results[name])
    if not options.build_only:
        print(f"{setting('host', peers)}.\n\n{method(options.rounds)}")
        print(speed_table({"Operators": races}))


if __name__ == "__main__":
    sys.exit(exit_status(main))
