"""A folder with model.onnx, inputs_*.npz and case.json.

In case.json, "dims" gives each open dimension's [low, high], or its one size. "float" may name the
folder of the float model that this one was made from, and "state" the output that feeds each of a
decoder's past inputs.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

import packager
from benchmarks.peers import Feed
from packager.import_.inputs import declared_shape


@dataclass(frozen=True)
class Case:
    model: Path
    feeds: Sequence[Feed]  # by rising size; the ranged bundle's typical size is the middle one's
    dims: Mapping[str, int | Sequence[int]]
    original: Path  # the float model, which may be this one
    state: Mapping[str, str]

    @staticmethod
    def of(folder: Path) -> Case:
        feeds = [dict(np.load(path)) for path in sorted(folder.glob("inputs_*.npz"))]
        if not feeds:
            raise packager.PackagerError(
                f"{folder} has no inputs_*.npz\n  see benchmarks/README.md"
            )
        feeds.sort(key=lambda feed: sum(array.size for array in feed.values()))
        facts = json.loads((folder / "case.json").read_text(encoding="utf-8"))
        original = folder.parent / (facts.get("float") or folder.name)
        state = facts.get("state") or {}
        return Case(folder / "model.onnx", feeds, facts["dims"], original / "model.onnx", state)

    def sizes(self, feed: Feed) -> dict[str, int]:
        inputs = onnx.load(self.model, load_external_data=False).graph.input
        shapes = ((declared_shape(x) or (), feed[x.name].shape) for x in inputs if x.name in feed)
        found = {name: size for pair in shapes for name, size in zip(*pair, strict=True)}
        return {name: found[name] for name in self.dims}

    @property
    def ranges(self) -> dict[str, int | str]:
        typical = self.sizes(self.feeds[len(self.feeds) // 2])
        return {
            name: span if isinstance(span, int) else f"{span[0]}..{span[1]}@{typical[name]}"
            for name, span in self.dims.items()
        }
