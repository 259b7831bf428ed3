"""A model's inputs and outputs, and the checks of their names and shapes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from packager.errors import DeploymentError, RequestError, quote
from packager.runtime.manifest import MEASURED, ML_DTYPES
from packager.runtime.ranges import ONLY_NAMED_AXES, Ranges, fits, shape_text

_IMAGE_CHANNELS = (1, 3, 4)
_LAYOUT_MISTAKES = (
    ("NHWC", "NCHW", (0, 3, 1, 2), ".transpose(0, 3, 1, 2)"),
    ("NCHW", "NHWC", (0, 2, 3, 1), ".transpose(0, 2, 3, 1)"),
    ("HWC", "NCHW", (2, 0, 1), ".transpose(2, 0, 1)[None]"),
    ("CHW", "NHWC", (1, 2, 0), ".transpose(1, 2, 0)[None]"),
)


@dataclass(frozen=True)
class TensorInfo:
    """An input or output of a model. In `shape`, a size that varies is a string."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[Any, ...]  # not `int | str`, which users of fixed shapes would have to narrow
    max_shape: tuple[int, ...] = field(default=(), repr=False)
    # Of an output whose size depends on the data. Its axes may not all reach their bounds at once.
    max_elements: int | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not self.max_shape:
            object.__setattr__(self, "max_shape", self.shape)


@dataclass(frozen=True)
class Signature:
    """One set of input shapes that a bundle takes, and the outputs that go with it."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]

    def at(self, shapes: Sequence[tuple[int, ...]], lengths: Sequence[int] = ()) -> Signature:
        """With the true sizes of a run on inputs of these shapes. Refuses what a range does.

        `lengths` are those of the state's dimensions, or else it counts as empty.
        """
        return self


@dataclass(frozen=True)
class RangedSignature(Signature):
    ranges: Ranges = field(repr=False, compare=False)
    output_shapes: Sequence[Sequence[int | str]] = field(repr=False, compare=False)

    def at(self, shapes: Sequence[tuple[int, ...]], lengths: Sequence[int] = ()) -> Signature:
        for info, shape in zip(self.inputs, shapes, strict=True):
            check_shape(info, shape)  # for its hints
        held = zip((each.name for each in self.ranges.growing), lengths, strict=False)
        outputs = self.ranges.shapes(self.output_shapes, self.ranges.sizes_of(shapes) | dict(held))
        return Signature(sized(self.inputs, shapes), sized(self.outputs, outputs))


def buffer_shape(info: TensorInfo) -> tuple[Any, ...]:
    """As the library takes it: an axis that depends on the data is at its bound."""
    if info.max_elements is None:
        return info.shape
    pairs = zip(info.shape, info.max_shape, strict=True)
    return tuple(most if n == MEASURED else n for n, most in pairs)


def buffer_elements(info: TensorInfo) -> int:
    """At a run's sizes."""
    elements: int = math.prod(buffer_shape(info))
    return elements if info.max_elements is None else min(elements, info.max_elements)


def sized(infos: Sequence[TensorInfo], shapes: Sequence[Sequence[int]]) -> tuple[TensorInfo, ...]:
    return tuple(
        TensorInfo(info.name, info.dtype, tuple(shape), info.max_shape, info.max_elements)
        for info, shape in zip(infos, shapes, strict=True)
    )


def signature_of(variant: Mapping[str, Any]) -> Signature:
    ranges = Ranges.of(variant)
    inputs, outputs = (
        tuple(tensor_info({**p, "shape": [*map(ranges.label, p["shape"])]}) for p in variant[role])
        for role in ("inputs", "outputs")
    )
    if not ranges.dimensions:
        return Signature(inputs, outputs)
    return RangedSignature(inputs, outputs, ranges, [port["shape"] for port in variant["outputs"]])


def pick_signature(
    signatures: Sequence[Signature], shapes: Sequence[tuple[int, ...] | None]
) -> int:
    """By the shapes that tell the signatures apart. Each input's own check does the rest.

    A shape is None for an input that is no array.
    """
    infos = signatures[0].inputs
    varying = [n for n, info in enumerate(infos) if any(s.inputs[n] != info for s in signatures)]
    near = [
        number
        for number, each in enumerate(signatures)
        if all((s := shapes[n]) is None or fits(s, each.inputs[n].shape) for n in varying)
    ]
    if near:
        return next((number for number in near if _takes(signatures[number], shapes)), near[0])
    known = [[each.inputs[n].shape for n in varying] for each in signatures]
    said = ", ".join(
        f"input {quote(infos[n].name)} has shape {list(shapes[n] or ())}" for n in varying
    )
    rows = "".join("\n    " + " ".join(map(shape_text, row)) for row in known)
    hints = (
        layout_hint(shapes[n] or (), each.inputs[n].shape)
        for n in varying
        if not any(fits(shapes[n] or (), each.inputs[n].shape) for each in signatures)
        for each in signatures
    )
    hint = next((f"{hint}\n  or " for hint in hints if hint), "")
    raise RequestError(
        f"{said}, which the model was not built for\n"
        f"  {hint}build for it with --dim, or pass:{rows}"
    )


def _takes(signature: Signature, shapes: Sequence[tuple[int, ...] | None]) -> bool:
    try:
        signature.at([shape or () for shape in shapes])
    except RequestError:
        return False
    return True


def check_shape(info: TensorInfo, given: tuple[int, ...]) -> None:
    """Of the axes that are fixed."""
    if given == info.shape or fits(given, info.shape):
        return
    is_fixed = info.shape == info.max_shape
    fix = "shapes are fixed when a bundle is built: resize the input, or build for this shape"
    fix = fix if is_fixed else ONLY_NAMED_AXES
    if fits((1, *given), info.shape):
        fix = "add the batch dimension with [None]"
    elif hint := layout_hint(given, info.shape):
        is_enough = not is_fixed or math.prod(given) == math.prod(info.shape)
        fix = hint if is_enough else f"{hint}\n  {fix}"
    raise RequestError(
        f"input {quote(info.name)} has shape {list(given)}, expected {shape_text(info.shape)}\n"
        f"  {fix}"
    )


def layout_hint(given: tuple[int, ...], expected: tuple[int, ...]) -> str | None:
    """For an image whose channels are at the wrong end, even if it has another size too."""
    if len(expected) != 4 or expected in (given, (1, *given)):
        return None
    for seen, taken, order, fix in _LAYOUT_MISTAKES:
        if len(given) == len(order):
            turned, at = tuple(given[axis] for axis in order), taken.index("C") - len(taken)
            is_image = turned[at] == expected[at] != given[at] and turned[at] in _IMAGE_CHANNELS
            if is_image or expected in (turned, (1, *turned)):
                return f"it looks like {seen}, and the model takes {taken}: use {fix}"
    return None


def tensor_info(port: Mapping[str, Any]) -> TensorInfo:
    shapes = tuple(port["shape"]), tuple(port.get("max_shape") or ()), port.get("max_elements")
    if port["dtype"] not in ML_DTYPES:
        return TensorInfo(port["name"], np.dtype(port["dtype"]), *shapes)
    try:
        import ml_dtypes

        dtype = np.dtype(getattr(ml_dtypes, port["dtype"]))
    except (ImportError, AttributeError):  # an old release lacks some types
        raise DeploymentError(
            f"{quote(port['name'])} is {port['dtype']}, which needs the ml_dtypes package\n"
            "  install it with: pip install ml_dtypes"
        ) from None
    return TensorInfo(port["name"], dtype, *shapes)


def is_integral(dtype: np.dtype[Any]) -> bool:
    """Booleans and integers. Those of 2 and 4 bits have no `kind` of their own."""
    return dtype.name.startswith(("bool", "int", "uint"))


def plain_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Array interfaces and .npy files cannot name ml_dtypes' types, and describe plain bytes."""
    return np.dtype(f"V{dtype.itemsize}") if dtype.name in ML_DTYPES else dtype


def check_names(role: str, given: object, infos: tuple[TensorInfo, ...], need_all: bool) -> None:
    names = dict.fromkeys(info.name for info in infos)
    known = f"the model's {role}s are: {_listed(names)}" if names else f"the model has no {role}s"
    if not isinstance(given, Mapping):
        raise RequestError(
            f"the {role}s must be a dict of name to array, not {type(given).__name__}\n  {known}"
        )
    unknown = [name for name in given if name not in names]
    missing = [name for name in names if name not in given] if need_all else []
    faults = [
        f"{fault} {role}{'s' if len(found) > 1 else ''} {_listed(found)}"
        for fault, found in (("unknown", unknown), ("missing", missing))
        if found
    ]
    if faults:
        raise RequestError(f"{'; '.join(faults)}\n  {known}")


def _listed(names: Iterable[object]) -> str:
    return ", ".join(map(quote, names))
