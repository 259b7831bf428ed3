"""What `packager run` prints."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from packager.commands.console.terminal import format_shape, print_json, print_table
from packager.errors import quote
from packager.runtime.signature import is_integral


def print_outputs(
    results: Mapping[str, np.ndarray], dim: Mapping[str, int], top: int | None, as_json: bool
) -> None:
    if as_json:
        described = [_as_json(name, array, top) for name, array in results.items()]
        print_json({"dim": dim, "outputs": described})
    elif top is None:
        _print_summary(results)
    else:
        for name, array in results.items():
            _print_top(name, array, top)


def _as_json(name: str, array: np.ndarray, top: int | None) -> dict[str, object]:
    statistics = map(_plain, _statistics(array)) if array.size else [None] * 3
    fields: dict[str, object] = {"name": name, "dtype": str(array.dtype), "shape": array.shape}
    fields |= zip(("min", "mean", "max"), statistics, strict=True)
    if top:
        fields["top"] = [
            [{"index": index, "value": _plain(value)} for index, value in item]
            for item in _largest(array, top)
        ]
    return fields


def _print_summary(results: Mapping[str, np.ndarray]) -> None:
    rows = [("output", "dtype", "shape", "min", "mean", "max")]
    for name, array in results.items():
        least, mean, most = map(_number, _statistics(array)) if array.size else ["-"] * 3
        rows.append((name, str(array.dtype), format_shape(array.shape), least, mean, most))
    print_table(rows, "<<<>>>")


def _statistics(array: np.ndarray) -> tuple[np.generic, np.generic, np.generic]:
    with np.errstate(all="ignore"):
        return array.min(), array.astype(np.float64).mean(), array.max()


def _largest(array: np.ndarray, count: int) -> list[list[tuple[int, np.generic]]]:
    """The largest values of each item of the batch, with their flat indices within the item."""
    batch = array.shape[0] if array.ndim > 1 else 1
    items = array.reshape(batch, math.prod(array.shape[1:]) if array.ndim > 1 else -1)
    # Sorting the reverse, then reversing, puts NaN first and keeps ties by rising index.
    orders = items.shape[1] - 1 - np.argsort(items[:, ::-1], kind="stable")[:, ::-1][:, :count]
    pairs = zip(items, orders.tolist(), strict=True)
    return [[(index, item[index]) for index in order] for item, order in pairs]


def _print_top(name: str, array: np.ndarray, count: int) -> None:
    items = _largest(array, count)
    for position, item in enumerate(items):
        print(f"output {quote(name)}" + (f", item {position}" if len(items) > 1 else ""))
        rows = [(str(index), _number(value)) for index, value in item]
        print_table([("index", "value"), *rows], ">>", indent="  ")


def _plain(value: np.generic) -> object:
    return (value if is_integral(value.dtype) else value.astype(np.float64)).item()


def _number(value: np.generic) -> str:
    return str(value) if is_integral(value.dtype) else f"{value.astype(np.float64):.6g}"
