"""Races as Markdown."""

from __future__ import annotations

import platform
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import metadata
from typing import TypeAlias

from benchmarks.models import OPERATORS
from benchmarks.peers import PEERS, Peer
from benchmarks.race import TUNED, UNTUNED, Race
from packager.commands.console.terminal import plural
from packager.commands.running.timing import cpu_name
from packager.runtime.version import VERSION
from packager.target import resolve_target

Races: TypeAlias = Mapping[int, Mapping[str, Race]]  # by threads, then by model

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


def _mean_speedup(races: Mapping[str, Race], engine: str) -> str:
    """Over the networks, if the engine ran them all."""
    networks = [race for name, race in races.items() if name not in OPERATORS]
    if not networks or any(engine not in race.rounds for race in networks):
        return ABSENT
    return f"**{statistics.geometric_mean(race.speedup(engine) for race in networks):.2f}**"


def speed_table(groups: Mapping[str, Races]) -> str:
    """A cell has a figure for each thread count. A group's first row has its geometric means."""
    every = [race for races in groups.values() for each in races.values() for race in each.values()]
    ran = {engine for race in every for engine in race.rounds}
    ours = [engine for engine in (UNTUNED, TUNED) if engine in ran]
    engines = [*ours, *(peer.name for peer in PEERS if peer.name in ran)]

    def row(name: str, races: Sequence[Race]) -> list[str]:
        def cell(engine: str, figure: Callable[[Race, str], str]) -> str:
            return joined(figure(r, engine) if engine in r.rounds else ABSENT for r in races)

        return [
            name,
            *(cell(engine, lambda r, e: _milliseconds(r.seconds(e))) for engine in engines),
            *(cell(engine, lambda r, e: f"{r.speedup(e):.2f}") for engine in ours),
            joined(f"{min(race.speedups()):.2f}–{max(race.speedups()):.2f}" for race in races),
            f"{max(race.error for race in races):.0e}",
        ]

    rows = []
    for title, by_threads in groups.items():
        columns = list(by_threads.values())
        means = (joined(_mean_speedup(races, engine) for races in columns) for engine in ours)
        rows.append([f"**{title}**", *[""] * len(engines), *means, "", ""])
        rows += [row(name, [races[name] for races in columns]) for name in columns[0]]
    speedups = ("speed-up", "tuned speed-up")[: len(ours)]
    table = markdown(["model", *(f"{e} (ms)" for e in engines), *speedups, "range", "error"], rows)
    threads = joined(plural(count, "thread") for count in next(iter(groups.values())))
    return f"Each cell is for {threads}. Bold figures are geometric means.\n\n{table}"


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{0 if seconds >= 0.1 else 1 if seconds >= 0.01 else 2}f}"


def joined(figures: Iterable[str]) -> str:
    return " / ".join(figures)
