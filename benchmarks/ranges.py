"""Ranged bundles against the peers with open dimensions, and against bundles of fixed shapes.

python -m benchmarks.ranges CASES_DIR [NAME ...]
"""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import packager
from benchmarks.cases import Case
from benchmarks.peers import Feed
from benchmarks.race import FIXED, UNTUNED, Race, race
from benchmarks.speed import add_race_arguments, chosen_peers, report_race
from benchmarks.tables import joined, markdown, method, setting
from packager.commands.console.exits import exit_status
from packager.commands.running.timing import seconds_of
from packager.runtime.manifest import read_manifest

_NAMES = ("minilm", "ocr_det", "ocr_rec", "resnet18_batch")
_BUILDS = 3
_PEERS = ("onnxruntime", "openvino")


def _bundles(case: Case, folder: Path) -> tuple[Path, list[Path], str]:
    """The ranged one, a fixed one for each input set, and a line on what the builds took."""
    ranged, fixed = folder / "ranged", [folder / f"fixed-{n}" for n in range(len(case.feeds))]
    builds: dict[Path, Mapping[str, int | str]] = {ranged: case.ranges}
    builds |= zip(fixed, map(case.sizes, case.feeds), strict=True)

    def seconds(bundle: Path) -> float:
        return seconds_of(
            partial(packager.build, case.model, bundle, dim=builds[bundle], force=True)
        )

    typical = fixed[len(fixed) // 2]
    for bundle in set(fixed) - {typical}:
        seconds(bundle)
    own, usual = np.median([(seconds(ranged), seconds(typical)) for _ in range(_BUILDS)], axis=0)
    size, *sizes = (read_manifest(bundle)["params_bytes"] / 1e6 for bundle in builds)
    touched, least = (_in_new_process(bundle, case.feeds[0]) / 1e6 for bundle in (ranged, fixed[0]))
    note = (
        f"{folder.name}: built in {own:.1f} s, and fixed to the typical size in "
        f"{usual:.1f} s; "
        f"{size:.1f} MB of params, and fixed up to {max(sizes):.1f}; "
        f"the smallest run touches {touched:.1f} MB, and fixed {least:.1f}"
    )
    return ranged, fixed, note


def _in_new_process(bundle: Path, feed: Feed) -> int:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_touched_bytes, bundle, feed).result()


def _touched_bytes(bundle: Path, feed: Feed) -> int:
    """What opening the bundle and one run make resident, apart from mapped files."""

    def anonymous() -> int:
        status = Path("/proc/self/status").read_text(encoding="utf-8")
        return int(status.partition("RssAnon:")[2].split()[0]) << 10

    load, before = packager.load, anonymous()
    with load(bundle, threads=1) as model:
        model.run(feed)
        return anonymous() - before


def _over_fixed(result: Race) -> float:
    pairs = zip(result.rounds[UNTUNED], result.rounds[FIXED], strict=True)
    return statistics.median(ranged / fixed for ranged, fixed in pairs)


def _mean(races: Sequence[Sequence[Race]]) -> str:
    """For each thread count."""
    means = (
        statistics.geometric_mean(map(Race.speedup, each)) for each in zip(*races, strict=True)
    )
    return joined(f"**{mean:.2f}**" for mean in means)


def _rows(name: str, case: Case, races: Sequence[Sequence[Race]]) -> Iterator[list[str]]:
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
        case = Case.of(options.folder / name)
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
