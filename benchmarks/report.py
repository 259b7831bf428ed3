"""Measure everything, and write the tables and the chart of docs/performance.md.

python -m benchmarks.report MODELS_DIR [NAME ...] [--legacy DIR] [--logs DIR]
"""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import packager
from benchmarks import build_time
from benchmarks.bundles import Bundles
from benchmarks.chart import chart
from benchmarks.footprint import Footprint, footprint, footprint_table
from benchmarks.models import (
    MATRIX_NETWORKS,
    NETWORKS,
    OTHERS,
    WITHOUT_LEGACY,
    add_model_arguments,
    find_models,
)
from benchmarks.peers import Peer
from benchmarks.race import Race, race
from benchmarks.results import Results, write_whole
from benchmarks.speed import (
    add_bundle_arguments,
    add_race_arguments,
    chosen_peers,
    contestants,
    report_race,
)
from benchmarks.tables import Races, method, setting, speed_table
from packager.commands.console import flags
from packager.commands.console.exits import exit_status
from packager.commands.console.terminal import plural, report
from packager.emit.provenance import compiler_digest
from packager.runtime.manifest import read_manifest
from packager.runtime.system import usable_cores

_PARTS = ("speed", "footprint", "builds")
_TIMED_BUILDS = ("resnet50",)
_START_ROUNDS = 7


@dataclass(frozen=True)
class _Group:
    title: str
    key: str  # sets its kept results apart
    models: Sequence[Path]
    bundles: Bundles


def _groups(options: argparse.Namespace) -> list[_Group]:
    bundles = Bundles(options.work / "bundles", options.target, options.logs)
    known = (*NETWORKS, *MATRIX_NETWORKS, *OTHERS)
    chosen = options.names or known

    def models(folder: Path, names: Sequence[str]) -> list[Path]:
        return find_models(folder, [name for name in names if name in chosen])

    others = (*OTHERS, *(name for name in chosen if name not in known))
    sets = {"Classifiers": NETWORKS, "Matmul networks": MATRIX_NETWORKS, "Other models": others}
    groups = [_Group(t, "models", models(options.folder, s), bundles) for t, s in sets.items()]
    if options.legacy:
        exported = [name for name in known if name not in WITHOUT_LEGACY]
        untuned = replace(bundles, folder=options.work / "legacy_bundles", logs=None)
        groups.append(_Group("Legacy exports", "legacy", models(options.legacy, exported), untuned))
    return [group for group in groups if group.models]


def _identity(bundle: Path) -> str:
    return str(read_manifest(bundle)["bundle_id"])


def _races(
    group: _Group, results: Results, peers: Sequence[Peer], options: argparse.Namespace
) -> Races:
    def measure(model: Path, ours: Mapping[str, Path], threads: int) -> object:
        result = race(model, ours, peers, threads, options.rounds)
        report_race(f"{group.key}/{model.stem}", threads, result)
        return asdict(result)

    races: dict[int, dict[str, Race]] = {threads: {} for threads in options.threads}
    for model in group.models:
        for threads, by_model in races.items():
            ours = contestants(group.bundles, model, threads)
            has_ncnn = model.with_suffix(".ncnn.param").is_file()
            recipe = (list(map(_identity, ours.values())), options.rounds, has_ncnn)
            name = f"{group.key}/{model.stem}-{threads}"
            kept = results.get(name, recipe, partial(measure, model, ours, threads))
            by_model[model.stem] = Race(**kept)
    return races


def _footprint_text(groups: Sequence[_Group], results: Results) -> str:
    def measure(model: Path, bundle: Path) -> object:
        return asdict(footprint(model, bundle, _START_ROUNDS))

    footprints = {}
    for group in groups:
        for model in group.models:
            bundle = group.bundles.untuned(model)
            name, recipe = f"footprint/{model.stem}", _identity(bundle)
            kept = results.get(name, recipe, partial(measure, model, bundle))
            footprints[model.stem] = Footprint(**kept)
    return footprint_table(footprints)


def _builds_text(groups: Sequence[_Group], results: Results, target: str) -> str:
    cores = usable_cores()
    recipe = (compiler_digest(), cores)
    models = {m.stem: m for group in groups for m in group.models if m.stem in _TIMED_BUILDS}
    commands = {
        name: results.get(f"builds/{name}", recipe, partial(build_time.command_seconds, m, target))
        for name, m in models.items()
    }
    growths = {
        name: results.get(f"builds/{name}", recipe, partial(build_time.growth_seconds, g, target))
        for name, g in build_time.GRAPHS.items()
    }
    return f"On {plural(cores, 'core')}:\n\n{build_time.build_table(commands, growths)}"


def _rewrite(document: Path, part: str, text: str) -> None:
    """What lies outside the part's marks stays. A part that has none yet goes at the end."""
    start, end = f"<!-- benchmarks.report: {part} -->", f"<!-- end of {part} -->"
    old = document.read_text(encoding="utf-8") if document.exists() else ""
    marked, region = f"{start}\n\n{text}\n\n{end}", f"{re.escape(start)}.*?{re.escape(end)}"
    new, count = re.subn(region, lambda _: marked, old, flags=re.DOTALL)
    if not count and (start in old or end in old):
        raise packager.PackagerError(f"{document} has one mark without the other\n  {start}{end}")
    write_whole(document, new if count else f"{old}\n{marked}\n")
    report(part, f"written to {document}")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Write the performance page's tables and chart.")
    add_model_arguments(parser)
    add_race_arguments(parser)
    add_bundle_arguments(parser)
    add = parser.add_argument
    add("--legacy", type=Path, metavar="DIR", help="also time the legacy exports in this folder")
    add("--parts", type=flags.names, default=_PARTS, help=f"default: {','.join(_PARTS)}")
    add("--work", type=Path, default="build/report", metavar="DIR", help="keeps bundles and times")
    add("--document", type=Path, default="docs/performance.md", help="the chart goes beside it")
    add("--time-budget", type=flags.seconds, help="start no measurement after this many seconds")
    options = parser.parse_intermixed_args()
    if unknown := set(options.parts) - set(_PARTS):
        parser.error(f"there is no part {min(unknown)!r}; use: {', '.join(_PARTS)}")
    return options


def main() -> None:
    options = _options()
    peers, groups = chosen_peers(options.peers), _groups(options)
    for group in groups:  # all first, so that no build disturbs a measurement
        for model in group.models:
            for threads in options.threads:
                contestants(group.bundles, model, threads)
    if options.build_only:
        return
    versions, document = setting(options.target, peers), options.document
    results = Results(options.work / "results", versions, options.time_budget)
    current = [group for group in groups if group.key != "legacy"]
    if "speed" in options.parts:
        races = {group.title: _races(group, results, peers, options) for group in groups}
        picture = document.with_suffix(".svg")
        write_whole(picture, chart(races, versions))
        image = f"![Speed-ups over the fastest peer, as in the table below]({picture.name})"
        parts = (f"{versions}. {method(options.rounds)}", image, speed_table(races))
        _rewrite(document, "speed", "\n\n".join(parts))
    if "footprint" in options.parts:
        _rewrite(document, "footprint", _footprint_text(current, results))
    if "builds" in options.parts:
        _rewrite(document, "builds", _builds_text(current, results, options.target))


if __name__ == "__main__":
    sys.exit(exit_status(main))
