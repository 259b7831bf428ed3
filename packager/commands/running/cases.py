"""Which of a bundle's shapes a command runs, and on what inputs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from packager.commands.console.flags import Sizes
from packager.commands.console.labels import range_texts, shape_label
from packager.commands.running.inputs import announce_random_inputs, read_inputs, safe_inputs
from packager.errors import PackagerError
from packager.runtime.manifest import describe_dim, read_manifest, shapes_of
from packager.runtime.model import Model, variant_index
from packager.runtime.ranges import Ranges
from packager.runtime.signature import TensorInfo, tensor_info
from packager.support.run_sizes import fixed_at, usual_sizes


@dataclass(frozen=True)
class Case:
    variant: Mapping[str, Any]  # graph.json, as for the one variant that runs, at these sizes
    feed: Mapping[str, np.ndarray]
    sizes: Mapping[str, int] = field(default_factory=dict)  # of its ranged dimensions

    @property
    def dim(self) -> Mapping[str, int]:
        return {**(self.variant.get("dim") or {}), **self.sizes}

    @property
    def label(self) -> str:
        return shape_label(self.variant, self.sizes)

    @property
    def is_typical(self) -> bool:
        """Whether graph.json's flops and traffic are those of this run."""
        return all(
            self.sizes[d["name"]] == d["typical"] for d in self.variant.get("dimensions") or ()
        )


def specs_of(variant: Mapping[str, Any], role: str) -> list[TensorInfo]:
    """Of a case's variant: its "inputs" or "outputs"."""
    return list(map(tensor_info, variant[role]))


def running_shapes(model: Model, bundle: Path) -> list[dict[str, Any]]:
    """The variants for the CPU level that runs."""
    return shapes_of(read_manifest(bundle), variant_index(model))


def each_case(model: Model, bundle: Path, inputs: Path | None, dim: Sizes) -> Iterator[Case]:
    """The shape of the inputs in the file, or else every one that `--dim` allows."""
    shapes = running_shapes(model, bundle)
    chosen = matching_shapes(shapes, dim)
    if inputs is None:
        runs = [(shapes[n], sizes) for n in chosen for sizes in each_size(shapes[n], dim)]
        if model.inputs:
            announce_random_inputs()
        for shape, sizes in runs:
            variant = fixed_at(shape, sizes)
            yield Case(variant, safe_inputs(specs_of(variant, "inputs"), variant), sizes)
        return
    number, feed = read_inputs(model.signatures, inputs)
    sizes = Ranges.of(shapes[number]).sizes_of([array.shape for array in feed.values()])
    case = Case(fixed_at(shapes[number], sizes), feed, sizes)
    if number not in chosen or any(size not in dim.get(n, [size]) for n, size in sizes.items()):
        raise PackagerError(
            f"the inputs in {inputs} are for {case.label}, which --dim rules out\n  leave out --dim"
        )
    yield case


def given_sizes(variant: Mapping[str, Any], dim: Sizes) -> list[dict[str, int]]:
    """Each combination that `--dim` gives to ranged dimensions."""
    names = [name for name in range_texts(variant) if name in dim]
    combinations = itertools.product(*(dict.fromkeys(dim[name]) for name in names))
    return [dict(zip(names, sizes, strict=True)) for sizes in combinations]


def each_size(variant: Mapping[str, Any], dim: Sizes) -> list[dict[str, int]]:
    """With the typical sizes for the rest. A variant without ranges has one, which is empty."""
    return [usual_sizes(Ranges.of(variant), given) for given in given_sizes(variant, dim)]


def matching_shapes(shapes: Sequence[Mapping[str, Any]], dim: Sizes) -> list[int]:
    def has(shape: Mapping[str, Any], name: str, size: int) -> bool:
        """`usual_sizes` judges a size within a range."""
        return name in range_texts(shape) or (shape.get("dim") or {}).get(name) == size

    for name, sizes in dim.items():
        if missing := [size for size in sizes if not any(has(s, name, size) for s in shapes)]:
            built = ({**(each.get("dim") or {}), **range_texts(each)} for each in shapes)
            known = "; ".join(map(describe_dim, built))
            fix = f"choose among: {known}" if known else "leave out --dim"
            raise PackagerError(f"the bundle was not built for {name}={missing[0]}\n  {fix}")
    return [
        number
        for number, shape in enumerate(shapes)
        if all(any(has(shape, name, size) for size in sizes) for name, sizes in dim.items())
    ]
