"""Checks what comes through the Python API, where no argument parser has."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeAlias

from packager.errors import PackagerError

PathLike: TypeAlias = str | os.PathLike[str]
ANY_TENSOR = "*"  # in max_size
_LARGEST_BOUND = 1 << 40
_STATE_EXAMPLE = '{"past_key_values.*": "present.*"}'


def check_count(name: str, value: object, least: int = 1, most: float = math.inf) -> None:
    if value is None or (isinstance(value, Integral) and least <= int(value) <= most):
        return
    span = f"from {least} up" if most == math.inf else f"from {least} to {most}"
    raise PackagerError(f"{name} cannot be {value!r}\n  give a whole number {span}")


def check_seconds(name: str, value: object) -> None:
    if value is not None and not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise PackagerError(f"{name} cannot be {value!r}\n  give a number of seconds above 0")


def as_path(name: str, value: object) -> Path:
    if isinstance(value, str | os.PathLike) and "\0" not in (text := os.fsdecode(value)):
        return Path(text)
    raise PackagerError(f"{name} cannot be {value!r}\n  give a path, as a str or a Path")


def as_list(name: str, value: object) -> list[Any]:
    """A keyword that takes several names or paths also takes one alone."""
    if isinstance(value, str | os.PathLike):
        return [value]
    if isinstance(value, Iterable):
        return list(value)
    if not value:
        return []
    raise PackagerError(f"{name} cannot be {value!r}\n  give a str, or a list of them")


def check_progress(progress: object) -> None:
    if progress and not callable(progress):
        raise PackagerError(
            f"progress cannot be {progress!r}\n  give a function of (stage, done, total)"
        )


def as_model(model: object) -> Any:
    """A Path, or an onnx.ModelProto."""
    if isinstance(model, str | os.PathLike):
        return as_path("model", model)
    if not hasattr(model, "SerializeToString"):
        raise PackagerError(
            f"the model is of type {type(model).__name__}\n  give a path or an onnx.ModelProto"
        )
    return model


def as_bounds(max_size: Any) -> dict[str, int]:
    """By tensor."""
    if max_size is None:
        return {}
    bounds = max_size if isinstance(max_size, Mapping) else {ANY_TENSOR: max_size}
    for name, bound in bounds.items():
        if not isinstance(name, str):
            raise PackagerError(f'max_size has the key {name!r}\n  give names, as in {{"y": 4096}}')
        check_count("max_size", bound, most=_LARGEST_BOUND)
    return {name: int(bound) for name, bound in bounds.items()}


def check_bindings(input_shapes: object, dim: object, const: object, state: object) -> None:
    for name, value, example in (
        ("input_shapes", input_shapes, '{"x": [1, 3, 224, 224]}'),
        ("dim", dim, '{"batch": 1}'),
        ("const", const, '{"use_cache": False}'),
        ("state", state, _STATE_EXAMPLE),
    ):
        is_empty = value is None or (isinstance(value, Sequence) and not value)
        if not is_empty and not isinstance(value, Mapping):
            raise PackagerError(
                f"{name} is of type {type(value).__name__}\n  give a dict, such as {example}"
            )
    for pair in state.items() if isinstance(state, Mapping) else ():
        if not all(isinstance(name, str) for name in pair):
            raise PackagerError(f"state pairs {pair!r}\n  give names, as in {_STATE_EXAMPLE}")
