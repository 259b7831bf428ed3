"""Time a C program's open and first run, with the check of the weights and without.

    python -m benchmarks.startup build/models [NAME ...] [--before SOURCE]

With the source folder of an earlier Packager, its bundles are timed too, with their default.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from benchmarks.footprint import FirstResult, first_result, link_first_result
from benchmarks.models import fixed_dimensions
from benchmarks.tables import markdown
from packager.commands.console.exits import exit_status
from packager.commands.running.timing import cpu_name
from packager.runtime.manifest import open_flags, read_manifest

_THREADS = (1, 2)


def _build(source: Path, model: Path, bundle: Path) -> Path:
    sizes = [f"--dim={name}={size}" for name, size in fixed_dimensions(model).items()]
    flags = [str(model.absolute()), "-o", str(bundle), "--name=model", *sizes]
    subprocess.run(
        [sys.executable, "-m", "packager", "build", *flags],
        cwd=source,
        env=os.environ | {"PYTHONPATH": str(source.absolute())},
        stdout=subprocess.DEVNULL,
        check=True,
    )
    return bundle


def _rows(model: Path, before: Path | None, rounds: int, folder: Path) -> list[list[str]]:
    bundle = _build(Path(__file__).parents[1], model, folder / "now")
    manifest = read_manifest(bundle)
    cases = [(bundle, 0), (bundle, open_flags(manifest, check_params=False))]
    if before:
        cases.append((_build(before, model, folder / "before"), 0))
    program = link_first_result(bundle, folder)
    os.sync()  # or the new files would be written out during the rounds
    rows = []
    for threads in _THREADS:
        turns = [partial(first_result, program, each, threads, flags) for each, flags in cases]
        size = f"{manifest['params_bytes'] / 1e6:.0f}"
        rows.append([model.stem, size, str(threads), *map(_cell, _interleaved(turns, rounds))])
    return rows


def _interleaved(
    turns: Sequence[Callable[[], FirstResult]], rounds: int
) -> list[list[FirstResult]]:
    """Each one's results. The order rotates, and a first round only warms the page cache."""
    results: list[list[FirstResult]] = [[] for _ in turns]
    for first in range(1 + rounds):
        for number in ((first + n) % len(turns) for n in range(len(turns))):
            results[number].append(turns[number]())
    return [each[1:] for each in results]


def _cell(results: list[FirstResult]) -> str:
    total = statistics.median(each.open_seconds + each.run_seconds for each in results)
    opening = statistics.median(each.open_seconds for each in results)
    return f"{total * 1e3:.1f} ({opening * 1e3:.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description="Time open and the first run, from C.")
    parser.add_argument("folder", type=Path, help="holds NAME.onnx")
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all")
    parser.add_argument("--before", type=Path, metavar="SOURCE", help="of an earlier Packager")
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    models = [arguments.folder / f"{name}.onnx" for name in arguments.names]
    rows = []
    for model in models or sorted(arguments.folder.glob("*.onnx")):
        with tempfile.TemporaryDirectory() as folder:
            rows += _rows(model, arguments.before, arguments.rounds, Path(folder))
    header = ["model", "params (MB)", "threads", "checked", "unchecked"]
    print(f"{cpu_name()}: median ms of open and the first run, and in brackets of open alone\n")
    print(markdown(header + ["before"] * bool(arguments.before), rows))


if __name__ == "__main__":
    sys.exit(exit_status(main))
