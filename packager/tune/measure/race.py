"""Times a model's tuned bundle against its untuned one, whole and kernel by kernel."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from packager.runtime.model import Model, load, profile
from packager.runtime.signature import RangedSignature, Signature, TensorInfo, is_integral
from packager.support.history import earlier_sizes, replay
from packager.support.run_sizes import usual_sizes
from packager.tune.measure.runner import Race

_LOADS = 4  # a kernel's time depends on memory placement, so sample several loads
_SECONDS_A_LOAD = 1.0
_MIN_TURNS, _MAX_TURNS = 2, 30  # for each load
_RUNS_PER_TURN = 3  # after one that brings the bundle back into the caches
_TICK = 1e-9

_Load = Callable[[Path, int], Model]


def race_bundles(
    untuned: Path, tuned: Path, threads: int, load: _Load = load, seconds: float = math.inf
) -> Race:
    """With few `seconds`, each load gets less time, and the later ones are left out."""
    start, turns = time.monotonic(), []
    for done in range(1, _LOADS + 1):
        turns += _take_turns(untuned, tuned, threads, load, min(_SECONDS_A_LOAD, seconds / _LOADS))
        if (time.monotonic() - start) * (done + 1) / done > seconds:
            break
    times = np.maximum(np.array(turns), _TICK)  # by turn, bundle and step
    steps = [_paired(times[:, :, step]) for step in range(times.shape[2])]
    return Race(_paired(times.sum(axis=2)), steps)


def _take_turns(
    untuned: Path, tuned: Path, threads: int, load: _Load, seconds: float
) -> list[list[np.ndarray]]:
    with load(untuned, threads) as first, load(tuned, threads) as second:
        rng = np.random.default_rng(0)
        runs = [_typical_runs(signature, rng) for signature in first.signatures]
        turns: list[list[np.ndarray]] = []

        def turn(model: Model) -> Iterator[np.ndarray]:
            for *history, feed in runs:
                if len(runs) > 1 or not turns:
                    replay(model, history)
                yield _turn(model, feed)

        deadline = time.monotonic() + seconds
        while len(turns) < (_MAX_TURNS if time.monotonic() < deadline else _MIN_TURNS):
            turns.append([np.hstack(list(turn(model))) for model in (first, second)])
        return turns


def _typical_runs(signature: Signature, rng: np.random.Generator) -> list[dict[str, np.ndarray]]:
    """The inputs of the runs that fill the state, and last of the one to time."""
    if not isinstance(signature, RangedSignature):
        return [{each.name: _random(each, rng) for each in signature.inputs}]
    ranges = signature.ranges
    earlier, own = earlier_sizes(ranges, usual_sizes(ranges, {}), ())
    shapes = [port["shape"] for port in ranges.inputs]
    least = int(bool(ranges.growing))  # a mask over the state must be all ones
    sized = (signature.at(ranges.shapes(shapes, sizes)) for sizes in (*earlier, own))
    return [{each.name: _random(each, rng, least) for each in run.inputs} for run in sized]


def _turn(model: Model, inputs: dict[str, np.ndarray]) -> np.ndarray:
    runs = [profile(model, inputs) for _ in range(1 + _RUNS_PER_TURN)]
    return np.asarray(np.median(runs[1:], axis=0))


def _paired(seconds: np.ndarray) -> tuple[float, float]:
    untuned = float(np.median(seconds[:, 0]))
    return untuned, untuned * float(np.median(seconds[:, 1] / seconds[:, 0]))


def _random(info: TensorInfo, rng: np.random.Generator, least: int = 0) -> np.ndarray:
    is_whole = is_integral(info.dtype)
    values = (
        rng.integers(least, 2, size=info.shape) if is_whole else rng.standard_normal(info.shape)
    )
    return np.asarray(values).astype(info.dtype)
