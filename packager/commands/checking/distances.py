"""Judges a quantised model's tensors by their distance from the float model's.

Right engines break a near-tie differently, and later layers spread that step until the results
differ by as much as either differs from the float model. Only that distance is comparable.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from packager.commands.checking.case_reference import CaseReference
from packager.commands.checking.comparison import Difference
from packager.commands.checking.float_models import DITHER, DITHER_SIZE, ROUNDS
from packager.commands.checking.ties import Arrays
from packager.commands.running.cases import Case
from packager.runtime.signature import is_integral
from packager.support.tolerance import HALF, error_scales

MAX_DISTANCE = 1.25  # in onnxruntime's own
# For the root mean square, and for the largest difference, which shows a fault in a few elements.
_MARGINS = np.array([MAX_DISTANCE, 4.0])
# Even a thousand logits vary in so few directions that one run's distance is a matter of chance.
# Dithered runs show its spread.
_DITHERED_RUNS, _DITHER_STEPS, _DEVIATIONS = 32, 0.15, 6
_MIN_REPEATS = 3  # a right result lies beyond all those runs at most once in 33 samples


@dataclass(frozen=True)
class Distance:
    ratio: float  # to onnxruntime's
    is_far: bool  # beyond the margins, and beyond every dithered run
    is_beyond_chance: bool


@dataclass
class DistanceJudge:
    """Of one sample after another. An output fails if it is far by more than chance, or far in
    most samples."""

    unrounded: CaseReference
    _far: defaultdict[str, list[bool]] = field(default_factory=lambda: defaultdict(list))

    def judge(
        self, case: Case, actual: Arrays, differences: Mapping[str, Difference]
    ) -> dict[str, Difference]:
        judged = {}
        for name, each in distances(
            self.unrounded, case, {n: actual[n] for n in differences}
        ).items():
            (far := self._far[name]).append(each.is_far)
            is_usual = each.is_far and sum(far) >= max(_MIN_REPEATS, (len(far) + 1) / 2)
            fault = differences[name].fault if each.is_beyond_chance or is_usual else None
            judged[name] = replace(differences[name], fault=fault, distance=each.ratio)
        return judged


def distances(unrounded: CaseReference, case: Case, actual: Arrays) -> dict[str, Distance]:
    rng = np.random.default_rng(0)

    def rounded(dither: float) -> Arrays:
        noise = rng.uniform(-dither, dither, DITHER_SIZE).astype(np.float32)
        controls = {ROUNDS: np.array(1, np.float32), DITHER: noise}
        return unrounded.outputs(case, controls)

    exact, usual = unrounded.outputs(case), rounded(0)
    meters = {n: _meter(exact[n]) for n in actual if exact[n].shape == actual[n].shape}
    ours = {name: meter(actual[name]) for name, meter in meters.items()}
    draws = {name: [meter(usual[name])] for name, meter in meters.items()}

    def is_far(name: str) -> bool:
        margins = _MARGINS * np.maximum(draws[name][0], np.mean(draws[name], axis=0))
        return bool((ours[name] > np.maximum(margins, np.max(draws[name], axis=0))).any())

    far = list(filter(is_far, meters))
    for _ in range(_DITHERED_RUNS):
        run = rounded(_DITHER_STEPS) if far else {}
        for name in far:
            draws[name].append(meters[name](run[name]))
        far = list(filter(is_far, far))
    found = {}
    for name, own in ours.items():
        mean, spread = np.mean(draws[name], axis=0), np.std(draws[name], axis=0)
        limit = np.maximum(_MARGINS * mean, mean + _DEVIATIONS * spread)
        with np.errstate(divide="ignore"):
            ratio = float(own[0] / mean[0]) if own[0] else 0.0
        found[name] = Distance(ratio, name in far, name in far and bool((own > limit).any()))
    return found


def _meter(exact: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Gives an array's two distances. Codes are floats here, so integers are labels."""
    is_label, is_finite = is_integral(exact.dtype), np.isfinite(exact)
    scales = 1 if is_label else error_scales(exact, HALF)

    def meter(array: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            apart = array != exact if is_label else np.abs(array.astype(np.float64) - exact)
            errors = np.where(is_finite, apart / np.where(scales, scales, 1), 0)
        return np.array([np.sqrt(np.square(errors).mean()), errors.max()])

    return meter
