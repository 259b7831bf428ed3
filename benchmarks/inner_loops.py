"""Builds one layer of each template for a target, and finds the inner loops in its assembly."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import packager
from packager.runtime.manifest import read_manifest

_MULTIPLY_ADD = re.compile(r"(fmla\s+v\d+\.4s|v(mla|fma)\.f32\s+q|vfmadd\d+ps)")
_STACK = re.compile(r"\bsp\b|\(%rsp")
_CALL = re.compile(r"(blx?|blr|callq?)\s")
_SAME_REGISTER_TWICE = re.compile(r"\s([%\w.]+), \1(,|$)")
_BY_LANE = re.compile(r"\.s\[\d\]$|d\d+\[\d\]$")


@dataclass(frozen=True)
class Loop:
    """A loop that has no branch within it."""

    label: str
    instructions: tuple[str, ...]

    @property
    def multiply_adds(self) -> list[str]:
        """Those on whole vectors."""
        return [line for line in self.instructions if _MULTIPLY_ADD.match(line)]

    @property
    def by_lane(self) -> list[str]:
        return [line for line in self.multiply_adds if _BY_LANE.search(line)]

    @property
    def spills(self) -> list[str]:
        return [line for line in self.instructions if _STACK.search(line)]

    @property
    def calls(self) -> list[str]:
        return [line for line in self.instructions if _CALL.match(line)]

    @property
    def stores(self) -> list[str]:
        return [line for line in self.instructions if re.match(r"v?st|vmov\w+\s+%.*\)$", line)]


def _layers() -> onnx.ModelProto:
    """Layers of a ResNet's size: pointwise, Winograd, depthwise, direct, and a matmul."""
    weights = {
        "pointwise": (128, 256, 1, 1),
        "winograd": (128, 128, 3, 3),
        "depthwise": (128, 1, 3, 3),
        "direct": (192, 128, 3, 3),
        "dense": (192, 384),
    }
    same = [1, 1, 1, 1]
    not_for_winograd: dict[str, Any] = {"strides": [2, 2], "dilations": [2, 2]}
    nodes = [
        helper.make_node("Conv", ["x", "pointwise"], ["a"]),
        helper.make_node("Conv", ["a", "winograd"], ["b"], pads=same),
        helper.make_node("Conv", ["b", "depthwise"], ["c"], pads=same, group=128),
        helper.make_node("Conv", ["c", "direct"], ["d"], pads=[2] * 4, **not_for_winograd),
        helper.make_node("Transpose", ["d"], ["e"], perm=[0, 2, 3, 1]),
        helper.make_node("MatMul", ["e", "dense"], ["y"]),
    ]
    random = np.random.default_rng(0)
    graph = helper.make_graph(
        nodes,
        "layers",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1, 256, 28, 28])],
        [onnx.ValueInfoProto(name="y")],
        [
            numpy_helper.from_array(random.standard_normal(shape, np.float32), name)
            for name, shape in weights.items()
        ],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def gemm_loops(target: str) -> Mapping[str, list[Loop]]:
    """For each template, the loops that accumulate in registers: multiply-adds and no result."""
    with tempfile.TemporaryDirectory() as folder:
        packager.build(_layers(), Path(folder, "bundle"), target=target, dump_ir=folder)
        listings = {
            node["algorithm"].partition("_")[0]: Path(folder, f"{node['symbol']}.s").read_text()
            for node in read_manifest(Path(folder, "bundle"))["nodes"]
        }
    return {
        algorithm: [loop for loop in _loops(text) if _accumulates(loop)]
        for algorithm, text in listings.items()
        if algorithm != "generic"
    }


def _accumulates(loop: Loop) -> bool:
    # Winograd's guard adds up squares, and is not a GEMM.
    squares = any(_SAME_REGISTER_TWICE.search(line) for line in loop.multiply_adds)
    return bool(loop.multiply_adds) and not squares and set(loop.stores) <= set(loop.spills)


def _loops(assembly: str) -> Iterator[Loop]:
    pieces = re.split(r"^(\.LBB\w+):", assembly, flags=re.MULTILINE)
    for label, text in zip(pieces[1::2], pieces[2::2], strict=True):
        lines = [line.strip() for line in text.splitlines() if re.match(r"\t[a-z]", line)]
        for number, line in enumerate(lines):
            if ".LBB" in line:
                if line.endswith(label):
                    yield Loop(label, tuple(lines[: number + 1]))
                break
