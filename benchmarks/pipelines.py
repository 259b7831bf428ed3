"""Whole pipelines against the peers, at each size among a model's input sets.

python -m benchmarks.pipelines CASES_DIR [NAME ...] [--build-only]
"""

from __future__ import annotations

import argparse
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import onnx

import packager
from benchmarks.cases import Case
from benchmarks.peers import Peer
from benchmarks.race import UNTUNED, Race, race
from benchmarks.speed import add_race_arguments, chosen_peers, report_race
from benchmarks.tables import joined, markdown, method, setting
from packager.commands.checking.labels import drop_zip_maps
from packager.commands.console.exits import exit_status
from packager.commands.console.terminal import plural

_NAMES = ("forest", "boosted", "unet3d", "piper", "ssdlite")
_MAX_SIZE = 4096  # for a voice, frames: about 47 seconds
_PEERS = ("onnxruntime", "openvino")
_HEADER = ("sizes", "Packager (ms)", "fastest peer (ms)", "speed-up", "range", "error")


def _for_peers(case: Case, work: Path) -> Path:
    """The model with tensors in place of maps, which would cost a peer more than its trees do."""
    model = onnx.load(case.model)
    if all(node.op_type != "ZipMap" for node in model.graph.node):
        return case.model
    drop_zip_maps(model)
    onnx.save(model, path := work / f"{case.model.parent.name}.onnx")
    return path


def _races(
    name: str, case: Case, peers: Sequence[Peer], options: argparse.Namespace
) -> dict[str, list[Race]]:
    """By the sizes, then for each thread count."""
    model, ours = _for_peers(case, options.work), {UNTUNED: options.work / name}
    by_size = {" × ".join(map(str, case.sizes(feed).values())): feed for feed in case.feeds}
    races: dict[str, list[Race]] = {sizes: [] for sizes in by_size}
    for sizes, feed in by_size.items():
        for threads in options.threads:
            races[sizes].append(race(model, ours, peers, threads, options.rounds, feed))
            report_race(f"{name} {sizes}".strip(), threads, races[sizes][-1])
    return races


def _rows(name: str, races: Mapping[str, Sequence[Race]]) -> Iterator[list[str]]:
    columns = list(zip(*races.values(), strict=True))
    means = (statistics.geometric_mean(map(Race.speedup, each)) for each in columns)
    peers = ", ".join(sorted({each.fastest_peer for column in columns for each in column}))
    yield [f"**{name}**", "", peers, joined(f"**{mean:.2f}**" for mean in means), "", ""]
    for sizes, results in races.items():
        yield [
            sizes or "fixed",
            joined(f"{each.seconds(UNTUNED) * 1e3:.3g}" for each in results),
            joined(f"{each.seconds(each.fastest_peer) * 1e3:.3g}" for each in results),
            joined(f"{each.speedup():.2f}" for each in results),
            joined(f"{min(each.speedups()):.2f}–{max(each.speedups()):.2f}" for each in results),
            f"{max(each.error for each in results):.0e}",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description="Time whole pipelines.")
    parser.add_argument("folder", type=Path, metavar="CASES_DIR")
    parser.add_argument("names", nargs="*", default=_NAMES, metavar="NAME")
    parser.add_argument("--work", type=Path, default="build/pipelines", metavar="DIR")
    parser.add_argument("--target", default="host", help="limits Packager only")
    parser.add_argument("--build-only", action="store_true", help="time nothing")
    add_race_arguments(parser)
    options = parser.parse_intermixed_args()
    peers, rows = chosen_peers(options.peers or _PEERS), list[list[str]]()
    options.work.mkdir(parents=True, exist_ok=True)
    for name in options.names:
        case = Case.of(options.folder / name)
        bundle = options.work / name
        packager.build(
            case.model, bundle, dim=case.ranges, max_size=_MAX_SIZE, target=options.target
        )
        if not options.build_only:
            rows += _rows(name, _races(name, case, peers, options))
    if rows:
        threads = joined(plural(count, "thread") for count in options.threads)
        print(
            f"{setting(options.target, peers)}. {method(options.rounds)}",
            f"Each cell is for {threads}. Bold figures are geometric means.",
            markdown(_HEADER, rows),
            sep="\n\n",
        )


if __name__ == "__main__":
    sys.exit(exit_status(main))
