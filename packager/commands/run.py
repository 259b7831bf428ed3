"""`packager run`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from packager.commands.array_files import write_arrays
from packager.commands.cases import Sizes, each_case
from packager.commands.opening import open_bundle
from packager.commands.terminal import format_shape, print_table, quote, report


def main(
    bundle: Path,
    inputs: Path | None,
    dim: Sizes | None,
    outputs: Path | None,
    threads: int,
    print_top: int | None,
    runner: str | None,
    ssh: str | None,
) -> None:
    with open_bundle(bundle, threads, runner, ssh) as model:
        case = next(each_case(model, bundle, inputs, dim))
        if case.label and inputs is None and not dim:
            report("note", f"running the first shape, {case.label}; choose another with --dim")
        results = model.run(case.feed)
    if outputs is not None:
        write_arrays(outputs, results)  # first, so that a closed pipe cannot lose them
    if print_top is None:
        _print_summary(results)
    else:
        for name, array in results.items():
            _print_top(name, array, print_top)


def _print_summary(results: Mapping[str, np.ndarray]) -> None:
    rows = [("output", "dtype", "shape", "min", "mean", "max")]
    for name, array in results.items():
        rows.append((name, str(array.dtype), format_shape(array.shape), *_statistics(array)))
    print_table(rows, "<<<>>>")


def _statistics(array: np.ndarray) -> tuple[str, str, str]:
    if array.size == 0:
        return "-", "-", "-"
    with np.errstate(all="ignore"):
        mean = array.astype(np.float64).mean()
        return _number(array.min()), _number(mean), _number(array.max())


def _print_top(name: str, array: np.ndarray, count: int) -> None:
    """List the largest values of each item of the batch, by flat index within the item."""
    batch = array.shape[0] if array.ndim > 1 else 1
    items = array.reshape(batch, math.prod(array.shape[1:]) if array.ndim > 1 else -1)
    for position, item in enumerate(items):
        # Sorting the reverse, then reversing, puts NaN first and keeps ties by rising index.
        largest = item.size - 1 - np.argsort(item[::-1], kind="stable")[::-1][:count]
        print(f"output {quote(name)}" + (f", item {position}" if batch > 1 else ""))
        rows = [(str(index), _number(item[index])) for index in largest]
        print_table([("index", "value"), *rows], ">>", indent="  ")


def _number(value: np.generic) -> str:
    return str(value) if value.dtype.kind in "biu" else f"{value.astype(np.float64):.6g}"
