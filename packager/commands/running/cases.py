"""Which of a bundle's shapes a command runs, and on what inputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from packager.commands.running.inputs import announce_random_inputs, read_inputs, safe_inputs
from packager.errors import PackagerError
from packager.runtime.manifest import describe_dim, read_manifest, shapes_of, targets_of
from packager.runtime.model import Model, variant_index

Sizes: TypeAlias = Mapping[str, Sequence[int]]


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


def shape_label(variant: Mapping[str, Any]) -> str:
    """The sizes that set a variant apart from the bundle's other shapes, if it has any."""
    others = [each.get("dim") or {} for each in variant.get("variants") or ()]
    own = variant.get("dim") or {}
    return describe_dim({k: n for k, n in own.items() if any(o.get(k) != n for o in others)})


def variant_label(variant: Mapping[str, Any]) -> str:
    """What to add to a phrase, so that it says which of several variants it is about."""
    level = f" for {variant['target']}" if len(targets_of(variant)) > 1 else ""
    return level + (f" with {label}" if (label := shape_label(variant)) else "")


def each_case(model: Model, bundle: Path, inputs: Path | None, dim: Sizes | None) -> Iterator[Case]:
    """The shape of the inputs in the file, or else every one that `--dim` allows."""
    shapes = shapes_of(read_manifest(bundle), variant_index(model))
    chosen = matching_shapes(shapes, dim or {})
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
