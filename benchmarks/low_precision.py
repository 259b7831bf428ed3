"""Quantised and half-precision models against the peers on the same file.

python -m benchmarks.low_precision CASES_DIR [NAME ...] [--precision bf16] [--target TARGET]
"""

from __future__ import annotations

import argparse
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import packager
from benchmarks.cases import Case
from benchmarks.peers import REFERENCE, Feed, Job, Peer, UnsupportedError, limit_openvino
from benchmarks.race import UNTUNED, LowPrecision, Race, distance, race
from benchmarks.speed import add_race_arguments, chosen_peers, report_race
from benchmarks.tables import ABSENT, joined, markdown, setting
from packager.commands.console.exits import exit_status
from packager.commands.console.terminal import plural
from packager.runtime.manifest import read_manifest
from packager.target import resolve_target
from packager.target.names import PRECISIONS

_HEADER = (
    "model",
    "speed-up",
    "lowest",
    "peers",
    "params / file",
    "distance",
    "over onnxruntime's",
)


def _outputs(model: Path, feeds: Sequence[Feed]) -> list[Sequence[np.ndarray]]:
    """onnxruntime's, for each input set."""
    return [REFERENCE.prepare(Job(model, {}, feed, (), 1))() for feed in feeds]


def _accuracy(case: Case, bundle: Path, exact: Sequence[Sequence[np.ndarray]]) -> list[str]:
    def pooled(runs: Sequence[Sequence[np.ndarray]]) -> float:
        return distance(*([array for run in each for array in run] for each in (runs, exact)))

    with packager.load(bundle) as model:
        ours = pooled([list(model.run(feed).values()) for feed in case.feeds])
    try:
        theirs = pooled(_outputs(case.model, case.feeds))
    except UnsupportedError:
        theirs = 0
    return [f"{ours:.1e}", f"{ours / theirs:.2f}" if theirs else ABSENT]


def _measure(
    name: str, peers: Sequence[Peer], options: argparse.Namespace
) -> tuple[list[float], list[str]]:
    """The mean speed-up at each thread count, and the model's row."""
    case, bundle = Case.of(options.folder / name), options.work / name
    precision = options.precision
    packager.build(case.model, bundle, dim=case.ranges, target=options.target, precision=precision)
    exact = _outputs(case.original, case.feeds)
    by_size = {str(case.sizes(pair[0])): pair for pair in zip(case.feeds, exact, strict=True)}
    races: dict[int, list[Race]] = {threads: [] for threads in options.threads}
    for sizes, (feed, outputs) in by_size.items():
        for threads, results in races.items():
            ours, low = {UNTUNED: bundle}, LowPrecision(precision, outputs)
            results.append(race(case.model, ours, peers, threads, options.rounds, feed, low))
            report_race(f"{name} {sizes}" if case.dims else name, threads, results[-1])
    means = [statistics.geometric_mean(map(Race.speedup, each)) for each in races.values()]
    ran = {engine for each in races.values() for result in each for engine in result.rounds}
    return means, [
        name,
        joined(f"{mean:.2f}" for mean in means),
        joined(f"{min(map(Race.speedup, each)):.2f}" for each in races.values()),
        ", ".join(peer.name for peer in peers if peer.name in ran),
        f"{read_manifest(bundle)['params_bytes'] / case.model.stat().st_size:.2f}",
        *_accuracy(case, bundle, exact),
    ]


def _derived_models(folder: Path) -> list[str]:
    cases = {path.parent.name: Case.of(path.parent) for path in sorted(folder.glob("*/case.json"))}
    if names := [name for name, case in cases.items() if case.original != case.model]:
        return names
    raise packager.PackagerError(f"no case in {folder} names a float model\n  give their names")


def main() -> None:
    parser = argparse.ArgumentParser(description="Time quantised and half-precision models.")
    parser.add_argument("folder", type=Path, metavar="CASES_DIR")
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--work", type=Path, default="build/low_precision", metavar="DIR")
    parser.add_argument("--precision", choices=PRECISIONS, default="fp32")
    parser.add_argument("--target", default="host", help="limits OpenVINO too")
    add_race_arguments(parser)
    options = parser.parse_intermixed_args()
    if is_limited := options.target != "host":
        limit_openvino(resolve_target(options.target))
    is_plain = not is_limited and options.precision == "fp32"  # all that onnxruntime can do
    peers = chosen_peers(options.peers or [REFERENCE.name] * is_plain + ["openvino"])
    names = options.names or _derived_models(options.folder)
    means, rows = zip(*(_measure(name, peers, options) for name in names), strict=True)
    mean = joined(f"**{statistics.geometric_mean(each):.2f}**" for each in zip(*means, strict=True))
    threads = joined(plural(count, "thread") for count in options.threads)
    print(
        f"{setting(options.target, peers)}; {options.precision} outside integer layers.",
        f"Speed-ups over the fastest peer for {threads}: geometric means over a model's sizes, of "
        f"medians of {plural(options.rounds, 'interleaved round')}.",
        markdown(_HEADER, [*rows, ["**all**", mean, *[""] * (len(_HEADER) - 2)]]),
        sep="\n\n",
    )


if __name__ == "__main__":
    sys.exit(exit_status(main))
