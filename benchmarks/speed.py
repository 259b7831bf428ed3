"""Time Packager beside its peers, and print a Markdown table.

python -m benchmarks.speed MODELS_DIR [NAME ...] [--target TARGET] [--threads 1,2]
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import packager
from benchmarks.bundles import Bundles
from benchmarks.models import NETWORKS, OPERATORS, add_model_arguments, find_models
from benchmarks.peers import PEERS, Peer
from benchmarks.race import TUNED, UNTUNED, Race, race
from benchmarks.tables import method, setting, speed_table
from packager.commands.console import flags
from packager.commands.console.exits import exit_status
from packager.commands.console.terminal import plural, report

_INSTALL = "install the `bench` extra: pip install -c constraints.txt -e '.[bench]'"


def add_race_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--threads", type=_thread_counts, default="1,2", help="default: 1,2")
    add("--rounds", type=flags.count, default=7, help="default: 7")
    add("--peers", type=flags.names, help=f"default: {','.join(peer.name for peer in PEERS)}")


def add_bundle_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--logs", type=Path, metavar="DIR", help="also time models tuned by DIR/NAME.log")
    add("--build-only", action="store_true", help="build the bundles to keep, and time nothing")


def _thread_counts(text: str) -> list[int]:
    return [flags.count(number) for number in flags.names(text)]


def chosen_peers(names: Sequence[str] | None) -> list[Peer]:
    known = {peer.name: peer for peer in PEERS}
    for name in names or known:
        if name not in known:
            raise packager.PackagerError(f"there is no peer {name!r}\n  use: {', '.join(known)}")
        if known[name].version is None:
            raise packager.PackagerError(
                f"{name} is not installed\n  {_INSTALL}, or leave it out with --peers"
            )
    return [known[name] for name in names or known]


def contestants(bundles: Bundles, model: Path, threads: int) -> dict[str, Path]:
    tuned = bundles.tuned(model, threads)
    return {UNTUNED: bundles.untuned(model)} | ({TUNED: tuned} if tuned else {})


def report_race(name: str, threads: int, result: Race) -> None:
    times = ", ".join(f"{engine} {result.seconds(engine) * 1e3:.2f}" for engine in result.rounds)
    report(name, f"{result.speedup():.2f} on {plural(threads, 'thread')} ({times} ms)")


def main() -> None:
    parser = argparse.ArgumentParser(description="Time Packager beside its peers.")
    add_model_arguments(parser)
    add_race_arguments(parser)
    add_bundle_arguments(parser)
    parser.add_argument("--bundles", type=Path, metavar="DIR", help="keep and reuse bundles here")
    options = parser.parse_intermixed_args()
    if options.build_only and not options.bundles:
        parser.error("--build-only needs --bundles")

    peers = chosen_peers(options.peers)
    models = find_models(options.folder, options.names or (*NETWORKS, *OPERATORS))
    races: dict[int, dict[str, Race]] = {threads: {} for threads in options.threads}
    with tempfile.TemporaryDirectory() as temporary:
        bundles = Bundles(options.bundles or Path(temporary), options.target, options.logs)
        for model in models:
            for threads, results in races.items():
                ours = contestants(bundles, model, threads)
                if not options.build_only:
                    results[model.stem] = race(model, ours, peers, threads, options.rounds)
                    report_race(model.stem, threads, results[model.stem])
    if options.build_only:
        return
    print(f"{setting(options.target, peers)}.\n")
    print(method(options.rounds))
    print(speed_table({"Models": races}))


if __name__ == "__main__":
    sys.exit(exit_status(main))
