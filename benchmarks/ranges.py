"""Ranged bundles against the peers with open dimensions, and against bundles of fixed shapes.

python -m benchmarks.ranges CASES_DIR [NAME ...]

Each CASES_DIR/NAME has model.onnx, inputs_*.npz, and a case.json whose "dims" gives each open
dimension's [low, high], or its one size.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import packager
from benchmarks.peers import Feed
from benchmarks.race import FIXED, UNTUNED, Race, race
from benchmarks.speed import add_race_arguments, chosen_peers, report_race
from benchmarks.tables import joined, markdown, method, setting
from packager.commands.console.exits import exit_status
from packager.commands.running.timing import seconds_of
from packager.import_.inputs import declared_shape
from packager.runtime.manifest import read_manifest

_NAMES = ("minilm", "ocr_det", "ocr_rec", "resnet18_batch")
_PEERS = ("onnxruntime", "openvino")


@dataclass(frozen=True)
class _Case:
    model: Path
    feeds: Sequence[Feed]  # by rising size; the ranged bundle's typical size is the middle one's
    dims: Mapping[str, int | Sequence[int]]

    @staticmethod
    def of(folder: Path) -> _Case:
        feeds = [dict(np.load(path)) for path in sorted(folder.glob("inputs_*.npz"))]
        if not feeds:
            raise packager.PackagerError(
                f"{folder} has no inputs_*.npz\n  see benchmarks/README.md"
            )
        feeds.sort(key=lambda feed: sum(array.size for array in feed.values()))
        dims = json.loads((folder / "case.json").read_text(encoding="utf-8"))["dims"]
        return _Case(folder / "model.onnx", feeds, dims)

    def sizes(self, feed: Feed) -> dict[str, int]:
        inputs = onnx.load(self.model, load_external_data=False).graph.input
        shapes = ((declared_shape(x) or (), feed[x.name].shape) for x in inputs if x.name in feed)
        found = {name: size for pair in shapes for name, size in zip(*pair, strict=True)}
        return {name: found[name] for name in self.dims}

    @property
    def ranges(self) -> dict[str, int | str]:
        typical = self.sizes(self.feeds[len(self.feeds) // 2])
        return {
            name: span if isinstance(span, int) else f"{span[0]}..{span[1]}@{typical[name]}"
            for name, span in self.dims.items()
        }


def _bundles(case: _Case, folder: Path) -> tuple[Path, list[Path], str]:
    """The ranged one, a fixed one for each input set, and a line on what the builds took."""
    ranged, fixed = folder / "ranged", [folder / f"fixed-{n}" for n in range(len(case.feeds))]
    builds: dict[Path, Mapping[str, int | str]] = {ranged: case.ranges}
    builds |= zip(fixed, map(case.sizes, case.feeds), strict=True)
    own, *others = (
        seconds_of(partial(packager.build, case.model, bundle, dim=dim, force=True))
        for bundle, dim in builds.items()
    )
    size, *sizes = (read_manifest(bundle)["params_bytes"] / 1e6 for bundle in builds)
    note = (
        f"{folder.name}: built in {own:.1f} s, and fixed to the typical size in "
        f"{others[len(others) // 2]:.1f} s; "
        f"{size:.1f} MB of params, and fixed up to {max(sizes):.1f}"
    )
    return ranged, fixed, note


def _over_fixed(result: Race) -> float:
    pairs = zip(result.rounds[UNTUNED], result.rounds[FIXED], strict=True)
    return statistics.median(ranged / fixed for ranged, fixed in pairs)


def _mean(races: Sequence[Sequence[Race]]) -> str:
    """For each thread count."""
    means = (
        statistics.geometric_mean(map(Race.speedup, each)) for each in zip(*races, strict=True)
    )
    return joined(f"**{mean:.2f}**" for mean in means)


def _rows(name: str, case: _Case, races: Sequence[Sequence[Race]]) -> Iterator[list[str]]:
    yield [f"**{name}**", "", _mean(races), ""]
    for number, (feed, results) in enumerate(zip(case.feeds, races, strict=True)):
        yield [
            " × ".join(map(str, case.sizes(feed).values()))
            + ", typical" * (number == len(races) // 2),
            joined(f"{each.seconds(UNTUNED) * 1e3:.1f}" for each in results),
            joined(f"{each.speedup():.2f}" for each in results),
            joined(f"{_over_fixed(each):.2f}" for each in results),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description="Time ranged bundles.")
    parser.add_argument("folder", type=Path, metavar="CASES_DIR")
    parser.add_argument("names", nargs="*", default=_NAMES, metavar="NAME")
    parser.add_argument("--work", type=Path, default="build/ranges", metavar="DIR")
    add_race_arguments(parser)
    options = parser.parse_intermixed_args()
    peers, notes, rows = chosen_peers(options.peers or _PEERS), [], list[list[str]]()
    every: list[list[Race]] = []
    for name in options.names:
        case = _Case.of(options.folder / name)
        ranged, fixed, note = _bundles(case, options.work / name)
        notes.append(note)
        for feed, own in zip(case.feeds, fixed, strict=True):
            every.append([])
            for threads in options.threads:
                ours = {UNTUNED: ranged, FIXED: own}
                every[-1].append(race(case.model, ours, peers, threads, options.rounds, feed))
                report_race(f"{name} {case.sizes(feed)}", threads, every[-1][-1])
        rows += _rows(name, case, every[-len(fixed) :])
    header = ("sizes", "Packager (ms)", "speed-up", "time over a fixed bundle's")
    table = markdown(header, [*rows, ["**all**", "", _mean(every), ""]])
    print(f"{setting('host', peers)}. {method(options.rounds)}", table, *notes, sep="\n\n")


if __name__ == "__main__":
    sys.exit(exit_status(main))
