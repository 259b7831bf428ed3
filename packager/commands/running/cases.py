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
from packager.runtime.manifest import MEASURED, describe_dim, read_manifest, shapes_of, states_of
from packager.runtime.model import Model, variant_index
from packager.runtime.ranges import Ranges
from packager.runtime.signature import TensorInfo, sized, tensor_info
from packager.support.history import (
    adding_dimensions,
    earlier_sizes,
    states_after,
    unmasked,
)
from packager.support.run_sizes import fixed_at, usual_sizes


@dataclass(frozen=True)
class Case:
    variant: Mapping[str, Any]  # graph.json, as for the one variant that runs, at these sizes
    feed: Mapping[str, np.ndarray]
    sizes: Mapping[str, int] = field(default_factory=dict)  # of its ranged dimensions
    history: Sequence[Mapping[str, np.ndarray]] = ()  # the earlier runs' feeds, since a reset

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
    """Of a case's variant: its "inputs", "outputs" or "states"."""
    return list(map(tensor_info, variant.get(role) or ()))


def running_shapes(model: Model, bundle: Path) -> list[dict[str, Any]]:
    """The variants for the CPU level that runs."""
    return shapes_of(read_manifest(bundle), variant_index(model))


def each_case(model: Model, bundle: Path, inputs: Path | None, dim: Sizes) -> Iterator[Case]:
    """The shape of the inputs in the file, or else every one that `--dim` allows."""
    shapes = running_shapes(model, bundle)
    if inputs is not None:
        yield given_case(model, shapes, inputs, dim)
        return
    chosen = [shapes[number] for number in matching_shapes(shapes, dim)]
    runs = [(shape, sizes) for shape in chosen for sizes in each_size(shape, dim)]
    if model.inputs:
        announce_random_inputs()
    for shape, wanted in runs:
        sizes, history = _random_history(shape, wanted, dim)
        yield Case(fixed_at(shape, sizes), _random_feed(shape, sizes), sizes, history)


def given_case(
    model: Model,
    shapes: Sequence[Mapping[str, Any]],
    inputs: Path,
    dim: Sizes,
    before: Case | None = None,
) -> Case:
    """It goes on from the state that `before` leaves, if its shapes agree with that."""
    chosen = matching_shapes(shapes, dim)
    number, feed = read_inputs(model.signatures, inputs, states_of(shapes[0]))
    shape, ranges = shapes[number], Ranges.of(shapes[number])
    sizes = ranges.sizes_of([array.shape for array in feed.values()])
    if held := {each.name: dim[each.name][0] for each in ranges.growing if each.name in dim}:
        sizes = usual_sizes(ranges, sizes | held)
    sizes, history = _random_history(shape, sizes, dim)
    case = Case(fixed_at(shape, sizes), feed, sizes, history)
    if number not in chosen or any(size not in dim.get(n, [size]) for n, size in sizes.items()):
        raise PackagerError(
            f"the inputs in {inputs} are for {case.label}, which --dim rules out\n  leave out --dim"
        )
    return (before and not held and _continued(before, shape, case)) or case


def _continued(before: Case, shape: Mapping[str, Any], case: Case) -> Case | None:
    ranges, left = Ranges.of(shape), states_after(before.variant)
    held = {d.name: left[str(d.state)][d.axis] for d in ranges.growing}
    if not left or MEASURED in held.values() or not ranges.allows(sizes := {**case.sizes, **held}):
        return None
    variant = fixed_at(shape, sizes)
    actual = left | {name: array.shape for name, array in case.feed.items()}
    if any(actual[x.name] != x.shape for r in ("inputs", "states") for x in specs_of(variant, r)):
        return None
    return Case(variant, case.feed, sizes, [*before.history, before.feed])


def _random_history(
    shape: Mapping[str, Any], wanted: Mapping[str, int], dim: Sizes
) -> tuple[dict[str, int], list[dict[str, np.ndarray]]]:
    runs, sizes = earlier_sizes(Ranges.of(shape), wanted, dim)
    return sizes, [_random_feed(shape, each) for each in runs]


def _random_feed(shape: Mapping[str, Any], sizes: Mapping[str, int]) -> dict[str, np.ndarray]:
    return unmasked(shape, safe_inputs(input_specs(shape, sizes), shape))


def input_specs(shape: Mapping[str, Any], sizes: Mapping[str, int]) -> list[TensorInfo]:
    extents = Ranges.of(shape).shapes((port["shape"] for port in shape["inputs"]), sizes)
    return list(sized(specs_of(shape, "inputs"), extents))


def given_sizes(variant: Mapping[str, Any], dim: Sizes) -> list[dict[str, int]]:
    """Each combination that `--dim` gives to ranged dimensions."""
    names = [name for name in range_texts(variant) if name in dim]
    combinations = itertools.product(*(dict.fromkeys(dim[name]) for name in names))
    return [dict(zip(names, sizes, strict=True)) for sizes in combinations]


def each_size(variant: Mapping[str, Any], dim: Sizes) -> list[dict[str, int]]:
    """With the typical sizes for the rest. A variant without ranges has one, which is empty.

    A decoder has the least that it can add to its state too: a prompt, then a token.
    """
    ranges = Ranges.of(variant)
    token = {each.name: max(each.low, 1) for each in adding_dimensions(ranges)}
    found: list[dict[str, int]] = []
    for given in given_sizes(variant, dim):
        found.append(usual := usual_sizes(ranges, given))
        if (least := usual | token | given) != usual and ranges.allows(least):
            found.append(least)
    return found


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
