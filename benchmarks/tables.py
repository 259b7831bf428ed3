"""Races as Markdown."""

from __future__ import annotations

import platform
import statistics
from collections.abc import Mapping, Sequence
from importlib import metadata

from benchmarks.models import OPERATORS
from benchmarks.peers import PEERS, Peer
from benchmarks.race import TUNED, UNTUNED, Race
from packager.commands.console.terminal import plural
from packager.commands.running.timing import cpu_name
from packager.runtime.version import VERSION
from packager.target import resolve_target

ABSENT = "–"


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = (header, ["---", *["---:"] * (len(header) - 1)], *rows)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def setting(target: str, peers: Sequence[Peer]) -> str:
    """The CPU and every version that the figures depend on."""
    versions = [
        f"Packager {VERSION} for {resolve_target(target).name}",
        *(f"{peer.name} {peer.version}" for peer in peers),
        f"llvmlite {metadata.version('llvmlite')}",
        f"Python {platform.python_version()}",
    ]
    return f"{cpu_name()}; {'; '.join(versions)}"


def method(rounds: int) -> str:
    return (
        f"Medians of {plural(rounds, 'interleaved round')}. The speed-up is over the fastest peer, "
        "and the range is the rounds' lowest and highest. The error is the largest difference "
        "from onnxruntime, as `packager verify` measures it."
    )


def _mean_speedup(races: Mapping[str, Race], engine: str = UNTUNED) -> float | None:
    """Over the networks, if the engine ran them all."""
    networks = [race for name, race in races.items() if name not in OPERATORS]
    if not networks or any(engine not in race.rounds for race in networks):
        return None
    return statistics.geometric_mean(race.speedup(engine) for race in networks)


def speed_table(races: Mapping[str, Race]) -> str:
    """Some models at one thread count."""
    ran = {engine for race in races.values() for engine in race.rounds}
    ours = [engine for engine in (UNTUNED, TUNED) if engine in ran]
    engines = [*ours, *(peer.name for peer in PEERS if peer.name in ran)]

    def row(name: str) -> list[str]:
        race = races[name]
        return [
            name,
            *(f"{race.seconds(e) * 1e3:.2f}" if e in race.rounds else ABSENT for e in engines),
            *(f"{race.speedup(e):.2f}" if e in race.rounds else ABSENT for e in ours),
            f"{min(race.speedups()):.2f}–{max(race.speedups()):.2f}",
            f"{race.error:.0e}",
        ]

    rows = [row(name) for name in races if name not in OPERATORS]
    if rows:
        means = (_mean_speedup(races, engine) for engine in ours)
        cells = (f"**{mean:.2f}**" if mean else ABSENT for mean in means)
        rows.append(["**geometric mean**", *[""] * len(engines), *cells, "", ""])
    rows += [row(name) for name in races if name in OPERATORS]
    speedups = ("speed-up", "tuned speed-up")[: len(ours)]
    return markdown(["model", *(f"{e} (ms)" for e in engines), *speedups, "range", "error"], rows)
