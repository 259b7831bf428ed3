"""Times one model's bundles against the peers that compute it right."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

import packager
from benchmarks.models import fixed_dimensions
from benchmarks.peers import REFERENCE, Feed, Job, Peer, Run, UnsupportedError
from benchmarks.turns import take_turns, wait_until_idle
from packager.commands.checking.comparison import compare
from packager.commands.console.terminal import report
from packager.commands.running.inputs import random_inputs
from packager.commands.running.timing import repeat, seconds_of
from packager.runtime.model import Model

UNTUNED, TUNED, FIXED = "Packager", "tuned", "fixed"
_WARM_UP_SECONDS, _WARM_UP_RUNS = 0.05, 1
_TURN_SECONDS, _TURN_RUNS = 0.15, 2


@dataclass(frozen=True)
class Race:
    """One model at one thread count."""

    rounds: Mapping[str, Sequence[float]]  # for each engine, its median seconds in each round
    error: float  # ours, as `packager verify` measures it

    def seconds(self, engine: str) -> float:
        return statistics.median(self.rounds[engine])

    @property
    def fastest_peer(self) -> str:
        return min(
            (name for name in self.rounds if name not in (UNTUNED, TUNED, FIXED)), key=self.seconds
        )

    def speedups(self, engine: str = UNTUNED) -> list[float]:
        """Over the fastest peer, in each round."""
        pairs = zip(self.rounds[self.fastest_peer], self.rounds[engine], strict=True)
        return [theirs / ours for theirs, ours in pairs]

    def speedup(self, engine: str = UNTUNED) -> float:
        return statistics.median(self.speedups(engine))


def race(
    model: Path,
    bundles: Mapping[str, Path],
    peers: Sequence[Peer],
    threads: int,
    rounds: int,
    given: Feed | None = None,
) -> Race:
    """On `given` inputs, the peers keep their dimensions open."""
    with ExitStack() as stack:
        ours = {
            name: stack.enter_context(packager.load(bundle, threads=threads))
            for name, bundle in bundles.items()
        }
        feed = given or random_inputs(ours[UNTUNED].inputs)
        shapes = [output.shape for output in _run(ours[UNTUNED], feed)]
        job = Job(model, {} if given else fixed_dimensions(model), feed, shapes, threads)
        engines: dict[str, Run] = {name: partial(_run, each, feed) for name, each in ours.items()}
        reference = REFERENCE.prepare(job)
        expected = reference()
        try:
            error = max(_error(run, expected) for run in engines.values())
        except UnsupportedError as fault:
            raise packager.PackagerError(
                f"{model.stem}: {fault}\n  find the opt level at fault with benchmarks.accuracy"
            ) from None
        for peer in peers:
            try:
                run = reference if peer is REFERENCE else peer.prepare(job)
                _error(run, expected)
                engines[peer.name] = run
            except UnsupportedError as fault:
                report("note", f"{model.stem} races without {peer.name}: {fault}")
        if len(engines) == len(ours):
            raise packager.PackagerError(f"no peer runs {model.stem}\n  add {REFERENCE.name}")
        turns = {name: partial(_take_turn, run) for name, run in engines.items()}
        return Race(take_turns(turns, rounds), error)


def _run(packaged: Model, feed: Feed) -> list[np.ndarray]:
    return list(packaged.run(feed).values())


def _error(run: Run, expected: Sequence[np.ndarray]) -> float:
    """A wrong result is not worth timing."""
    differences = [compare(*pair) for pair in zip(run(), expected, strict=True)]
    if fault := next((each.fault for each in differences if each.fault), None):
        raise UnsupportedError(f"it differs from {REFERENCE.name}: an output {fault}")
    return max(each.error for each in differences)


def _take_turn(run: Run) -> float:
    wait_until_idle()
    repeat(run, _WARM_UP_SECONDS, _WARM_UP_RUNS)  # refills the caches and wakes the threads
    return statistics.median(repeat(lambda: seconds_of(run), _TURN_SECONDS, _TURN_RUNS))
