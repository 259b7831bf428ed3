"""Times one model's bundles against the peers that compute it right."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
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
# Low precision explains no distance beyond both this, and this multiple of onnxruntime's.
_MAX_DISTANCE, _MAX_RATIO = 0.1, 2


@dataclass(frozen=True)
class Race:
    """One model at one thread count."""

    rounds: Mapping[str, Sequence[float]]  # for each engine, its median seconds in each round
    error: float  # ours, as `packager verify` measures it, or in low precision as `distance` does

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


@dataclass(frozen=True)
class LowPrecision:
    """Engines then round differently, so each is checked against the float model."""

    precision: str
    exact: Sequence[np.ndarray]  # the float model's outputs


def race(
    model: Path,
    bundles: Mapping[str, Path],
    peers: Sequence[Peer],
    threads: int,
    rounds: int,
    given: Feed | None = None,
    low: LowPrecision | None = None,
) -> Race:
    """On `given` inputs, the peers keep their dimensions open."""
    with ExitStack() as stack:
        ours = {
            name: stack.enter_context(packager.load(bundle, threads=threads))
            for name, bundle in bundles.items()
        }
        feed = given or random_inputs(ours[UNTUNED].inputs)
        shapes = [output.shape for output in _run(ours[UNTUNED], feed)]
        dimensions = {} if given else fixed_dimensions(model)
        job = Job(model, dimensions, feed, shapes, threads, low.precision if low else "fp32")
        engines: dict[str, Run] = {name: partial(_run, each, feed) for name, each in ours.items()}
        expected = low.exact if low else REFERENCE.prepare(job)()
        check: Callable[[Run, Sequence[np.ndarray]], float] = _error
        if low:
            usual = distance(REFERENCE.prepare(job)(), low.exact)
            check = partial(_distance_checked, limit=max(_MAX_DISTANCE, _MAX_RATIO * usual))
        try:
            error = max(check(run, expected) for run in engines.values())
        except UnsupportedError as fault:
            raise packager.PackagerError(
                f"{model.stem}: {fault}\n  find the opt level at fault with benchmarks.accuracy"
            ) from None
        for peer in peers:
            try:
                run = peer.prepare(job)
                if low:  # without VNNI a peer's sums saturate, and it is still the one to beat
                    engines[peer.name] = run
                check(run, expected)
                engines[peer.name] = run
            except UnsupportedError as fault:
                verb = "races against an inexact" if peer.name in engines else "races without"
                report("note", f"{model.stem} {verb} {peer.name}: {fault}")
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


def distance(outputs: Sequence[np.ndarray], exact: Sequence[np.ndarray]) -> float:
    """The norm of the difference over that of the float model's outputs."""
    ours, theirs = (np.concatenate(each, axis=None, dtype=np.float64) for each in (outputs, exact))
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))


def _distance_checked(run: Run, exact: Sequence[np.ndarray], limit: float) -> float:
    if not (found := distance(run(), exact)) <= limit:
        raise UnsupportedError(f"its distance from the float model is {found:.2f}")
    return found


def _take_turn(run: Run) -> float:
    wait_until_idle()
    repeat(run, _WARM_UP_SECONDS, _WARM_UP_RUNS)  # refills the caches and wakes the threads
    return statistics.median(repeat(lambda: seconds_of(run), _TURN_SECONDS, _TURN_RUNS))
