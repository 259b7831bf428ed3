"""A model's inputs and outputs, and the checks of their names and shapes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from packager.errors import DeploymentError, RequestError, quote

_IMAGE_CHANNELS = (1, 3, 4)
_LAYOUT_MISTAKES = (
    ("NHWC", "NCHW", (0, 3, 1, 2), ".transpose(0, 3, 1, 2)"),
    ("NCHW", "NHWC", (0, 2, 3, 1), ".transpose(0, 2, 3, 1)"),
    ("HWC", "NCHW", (2, 0, 1), ".transpose(2, 0, 1)[None]"),
    ("CHW", "NHWC", (1, 2, 0), ".transpose(1, 2, 0)[None]"),
)


@dataclass(frozen=True)
class TensorInfo:
    """An input or output of a model."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Signature:
    """One set of input shapes that a bundle takes, and the outputs that go with it."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]


def signature_of(variant: Mapping[str, Any]) -> Signature:
    inputs, outputs = (tuple(map(tensor_info, variant[role])) for role in ("inputs", "outputs"))
    return Signature(inputs, outputs)


def pick_signature(
    signatures: Sequence[Signature], shapes: Sequence[tuple[int, ...] | None]
) -> int:
    """By the shapes that tell the signatures apart. Each input's own check does the rest.

    A shape is None for an input that is no array.
    """
    infos = signatures[0].inputs
    varying = [n for n, info in enumerate(infos) if any(s.inputs[n] != info for s in signatures)]
    for number, each in enumerate(signatures):
        if all(shapes[n] in (None, each.inputs[n].shape) for n in varying):
            return number
    known = [[each.inputs[n].shape for n in varying] for each in signatures]
    said = ", ".join(
        f"input {quote(infos[n].name)} has shape {list(shapes[n] or ())}" for n in varying
    )
    rows = "".join("\n    " + " ".join(str(list(shape)) for shape in row) for row in known)
    hints = (
        layout_hint(shapes[n] or (), each.inputs[n].shape)
        for n in varying
        if all(each.inputs[n].shape != shapes[n] for each in signatures)
        for each in signatures
    )
    hint = next((f"{hint}\n  or " for hint in hints if hint), "")
    raise RequestError(
        f"{said}, which the model was not built for\n"
        f"  {hint}build for it with --dim, or pass:{rows}"
    )


def check_shape(info: TensorInfo, given: tuple[int, ...]) -> None:
    if given == info.shape:
        return
    fix = "shapes are fixed when a bundle is built: resize the input, or build for this shape"
    if (1, *given) == info.shape:
        fix = "add the batch dimension with [None]"
    elif hint := layout_hint(given, info.shape):
        fix = hint if math.prod(given) == math.prod(info.shape) else f"{hint}\n  {fix}"
    raise RequestError(
        f"input {quote(info.name)} has shape {list(given)}, expected {list(info.shape)}\n  {fix}"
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
    if port["dtype"] != "bfloat16":
        return TensorInfo(port["name"], np.dtype(port["dtype"]), tuple(port["shape"]))
    try:
        import ml_dtypes  # numpy has no bfloat16 of its own
    except ImportError:
        raise DeploymentError(
            f"{quote(port['name'])} is bfloat16, which needs the ml_dtypes package\n"
            "  install it with: pip install ml_dtypes"
        ) from None
    return TensorInfo(port["name"], np.dtype(ml_dtypes.bfloat16), tuple(port["shape"]))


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
