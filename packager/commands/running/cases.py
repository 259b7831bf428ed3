"""Which of a bundle's shapes a command runs, and on what inputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from packager.commands.console.flags import Sizes
from packager.commands.console.labels import shape_label
from packager.commands.running.inputs import announce_random_inputs, read_inputs, safe_inputs
from packager.errors import PackagerError
from packager.runtime.manifest import describe_dim, read_manifest, shapes_of
from packager.runtime.model import Model, variant_index


@dataclass(frozen=True)
class Case:
    variant: Mapping[str, Any]  # graph.json, as for the one variant that runs
    feed: Mapping[str, np.ndarray]

    @property
    def dim(self) -> Mapping[str, int]:
        return self.variant.get("dim") or {}

    @property
    def label(self) -> str:
        return shape_label(self.variant)


def each_case(model: Model, bundle: Path, inputs: Path | None, dim: Sizes) -> Iterator[Case]:
    """The shape of the inputs in the file, or else every one that `--dim` allows."""
    shapes = shapes_of(read_manifest(bundle), variant_index(model))
    chosen = matching_shapes(shapes, dim)
    if inputs is None:
        if model.inputs:
            announce_random_inputs()
        for number in chosen:
            yield Case(shapes[number], safe_inputs(model.signatures[number].inputs, shapes[number]))
        return
    number, feed = read_inputs(model.signatures, inputs)
    if number not in chosen:
        raise PackagerError(
            f"the inputs in {inputs} are for {shape_label(shapes[number])}, which --dim rules "
            "out\n  leave out --dim"
        )
    yield Case(shapes[number], feed)


def matching_shapes(shapes: Sequence[Mapping[str, Any]], dim: Sizes) -> list[int]:
    built = [shape.get("dim") or {} for shape in shapes]
    for name, sizes in dim.items():
        if missing := [size for size in sizes if all(each.get(name) != size for each in built)]:
            known = "; ".join(map(describe_dim, built))
            fix = f"choose among: {known}" if known else "leave out --dim"
            raise PackagerError(f"the bundle was not built for {name}={missing[0]}\n  {fix}")
    return [n for n, each in enumerate(built) if all(each.get(name) in dim[name] for name in dim)]
