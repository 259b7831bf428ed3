"""Times a model's tuned bundle against its untuned one, whole and kernel by kernel."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from packager.runtime.model import Model, load, profile
from packager.runtime.signature import RangedSignature, Signature, TensorInfo, is_integral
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
        feeds = [{i.name: _random(i, rng) for i in _typical(s).inputs} for s in first.signatures]
        turns: list[list[np.ndarray]] = []
        deadline = time.monotonic() + seconds
        while len(turns) < (_MAX_TURNS if time.monotonic() < deadline else _MIN_TURNS):
            turns.append([np.hstack([_turn(m, feed) for feed in feeds]) for m in (first, second)])
        return turns


def _typical(signature: Signature) -> Signature:
    if not isinstance(signature, RangedSignature):
        return signature
    ranges = signature.ranges
    shapes = (port["shape"] for port in ranges.inputs)
    return signature.at(ranges.shapes(shapes, usual_sizes(ranges, {})))


def _turn(model: Model, inputs: dict[str, np.ndarray]) -> np.ndarray:
    runs = [profile(model, inputs) for _ in range(1 + _RUNS_PER_TURN)]
    return np.asarray(np.median(runs[1:], axis=0))


def _paired(seconds: np.ndarray) -> tuple[float, float]:
    untuned = float(np.median(seconds[:, 0]))
    return untuned, untuned * float(np.median(seconds[:, 1] / seconds[:, 0]))


def _random(info: TensorInfo, rng: np.random.Generator) -> np.ndarray:
    is_whole = is_integral(info.dtype)
    values = rng.integers(2, size=info.shape) if is_whole else rng.standard_normal(info.shape)
    return np.asarray(values).astype(info.dtype)
