"""Predicts how a candidate's time compares with the default's. One model serves all tasks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, Protocol

import numpy as np

from packager.errors import PackagerError
from packager.target import resolve_target
from packager.topi.selection import ALL_TEMPLATES
from packager.tune.keys import shapes_in
from packager.tune.records import Record
from packager.tune.tasks import Task

_WORST = math.log(2.5)  # how slow a bad candidate is matters little; a failure counts as this
_MAX_ROWS = 4000  # the newest, which keeps training far quicker than a round of trials
_MIN_ROWS = 4
_AXES = 4
_TREES = 60
_PARAMETERS = {
    "objective": "reg:squarederror",
    "max_depth": 5,
    "eta": 0.12,
    "min_child_weight": 0.5,
    "subsample": 0.8,
    "colsample_bynode": 0.4,
    "max_bin": 64,
    "nthread": 1,  # idle OpenMP threads would spin while candidates are timed
    "verbosity": 0,
}


class CostModel(Protocol):
    def learn(self, record: Record) -> None: ...

    def predict(self, task: Task, points: Sequence[int]) -> np.ndarray:
        """For each point, the logarithm of its time over the default's."""


class _RandomModel:
    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng

    def learn(self, record: Record) -> None:
        pass

    def predict(self, task: Task, points: Sequence[int]) -> np.ndarray:
        return self._rng.standard_normal(len(points))


class _BoostedModel:
    """Trees that learn where the templates' own estimates are wrong.

    Its features come from a record alone, so it also learns from other models' layers.
    """

    def __init__(self, tasks: Iterable[Task], rng: np.random.Generator) -> None:
        self._xgboost, self._rng = _import_xgboost(), rng
        spaces = [task.space.knob_names for task in tasks]
        self._knobs = sorted({knob for each in spaces for knob in itertools.chain(*each.values())})
        schedules = {tuple(names) for each in spaces for names in each.values()}
        self._pairs = sorted({p for names in schedules for p in itertools.combinations(names, 2)})
        self._rows: list[list[float]] = []
        self._labels: list[float] = []
        self._booster: Any = None
        self._trained_rows = 0
        self._unmeasured: dict[tuple[Task, int], np.ndarray] = {}

    def learn(self, record: Record) -> None:
        template = ALL_TEMPLATES.get(record.candidate.algorithm)
        is_current = template and template.version == record.candidate.template_version
        if is_current and record.timing.estimate and record.baseline.estimate:
            self._rows.append(self._features(record))
            label = _WORST if record.ratio is None else math.log(record.ratio)
            self._labels.append(min(max(label, -_WORST), _WORST))

    def predict(self, task: Task, points: Sequence[int]) -> np.ndarray:
        for point in points:
            if (task, point) not in self._unmeasured:
                features = self._features(task.blank_record(point))
                self._unmeasured[task, point] = np.array(features, np.float32)
        rows = np.stack([self._unmeasured[task, point] for point in points])
        if len(self._rows) < _MIN_ROWS:
            return _prior(rows)
        if self._trained_rows < len(self._rows):
            self._train()
        return np.asarray(self._booster.inplace_predict(rows, base_margin=_prior(rows)))

    def _train(self) -> None:
        rows = np.array(self._rows[-_MAX_ROWS:], np.float32)
        labels = np.array(self._labels[-_MAX_ROWS:])
        weights = np.exp(-2 * np.maximum(labels, 0))  # it is the fast ones that must be told apart
        data = self._xgboost.DMatrix(
            rows, labels, weight=weights, base_margin=_prior(rows), nthread=1
        )
        parameters = _PARAMETERS | {"seed": int(self._rng.integers(2**31))}
        self._booster = self._xgboost.train(parameters, data, _TREES)
        self._trained_rows = len(self._rows)

    def _features(self, record: Record) -> list[float]:
        """The estimate comes first. NaN marks what a record does not have."""
        timing, baseline = record.timing, record.baseline
        assert timing.estimate and baseline.estimate
        knobs, defaults = (
            {name: math.asinh(value) for name, value in each.candidate.knobs}
            for each in (timing, baseline)
        )
        own = {name: knobs.get(name, math.nan) for name in self._knobs}
        algorithms = {name: number for number, name in enumerate(ALL_TEMPLATES)}
        return [
            math.log(timing.estimate / baseline.estimate),
            math.log(timing.estimate / (record.flops or 1)),
            *(algorithms.get(each.candidate.algorithm, math.nan) for each in (timing, baseline)),
            *own.values(),
            *(value - defaults.get(name, math.nan) for name, value in own.items()),
            *(own[a] + own[b] for a, b in self._pairs),  # products, such as a tile's area
            record.threads,
            math.log(record.flops or 1),
            *_workload_features(record.workload),
            *_target_features(record.target),
        ]


def _prior(rows: np.ndarray) -> np.ndarray:
    return np.asarray(np.minimum(rows[:, 0], _WORST))


@cache
def _workload_features(key: str) -> list[float]:
    """The sizes of the first two inputs and of the output."""
    shapes = shapes_in(key)
    features = []
    for shape in [*[*shapes[:-1], (), ()][:2], *(shapes[-1:] or [()])]:
        axes = (1,) * _AXES + shape
        features += [math.log1p(size) for size in axes[-_AXES:]]
        features.append(sum(map(math.log1p, shape)))
    return features


@cache
def _target_features(name: str) -> list[float]:
    try:
        target = resolve_target(name)
    except PackagerError:  # a later release's
        return [math.nan] * 4
    return [target.lanes, target.registers, target.l1_bytes, target.l2_bytes]


def cost_model_named(name: str) -> Callable[[Sequence[Task], np.random.Generator], CostModel]:
    if name == "random":
        return lambda _, rng: _RandomModel(rng)
    if name != "xgboost":
        raise PackagerError(f"there is no cost model {name!r}\n  use xgboost or random")
    _import_xgboost()  # to fail before any long step
    return _BoostedModel


def _import_xgboost() -> Any:
    try:
        import xgboost
    except ImportError as error:
        raise PackagerError(
            f"the cost model needs xgboost, which cannot be imported: {error}\n"
            '  install the "tune" extra, aot-packager[tune], or use --cost-model random'
        ) from None
    return xgboost
