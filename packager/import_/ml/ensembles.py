"""The three operators for ensembles of trees."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from packager.import_.call import Item, OperatorCall
from packager.import_.divergences import divergence
from packager.import_.ml import steps
from packager.import_.ml.forest import Forest, Mode, Votes, numbers, read_by_ids, read_by_position
from packager.import_.ml.steps import ml, with_number
from packager.import_.ml.tree_tables import walk_forest
from packager.ir.dtype import DType
from packager.ir.graph import Value
from packager.topi.tensor import require, require_one_of

_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")  # by TreeEnsemble's numbers


def _rows(call: OperatorCall, x: Value, forest: Forest) -> Value:
    """In a type that holds the thresholds too."""
    given = np.concatenate([forest.thresholds, *forest.sets.values()])
    with np.errstate(over="ignore"):
        is_single = np.array_equal(given, given.astype(np.float32), equal_nan=True)
    is_double = x.dtype is DType.FLOAT64 or not is_single
    return steps.rows_of(call, x, DType.FLOAT64 if is_double else DType.FLOAT32)


def _aggregated(
    call: OperatorCall, x: Value, forest: Forest, votes: Votes, targets: int, aggregate: str
) -> Value:
    rows = _rows(call, x, forest)
    if aggregate in ("MIN", "MAX"):
        scores = walk_forest(call, rows, forest, votes, targets, aggregate.lower())
        has_none = with_number(call, "Equal", scores, np.inf if aggregate == "MIN" else -np.inf)
        return call.emit("Where", has_none, call.constant(0, scores.dtype), scores)
    scores = walk_forest(call, rows, forest, votes, targets)
    return scores if aggregate == "SUM" else with_number(call, "Div", scores, forest.roots.size)


def _base_values(call: OperatorCall, *counts: int) -> np.ndarray:
    base = numbers(call, "base_values")
    require(base.size in (0, *counts), f"it has {base.size} base_values, not {counts[0]}")
    return base


def _shifted(call: OperatorCall, scores: Value, base: np.ndarray) -> Value:
    return with_number(call, "Add", scores, base) if base.any() else scores


def _warn_of_divergence(call: OperatorCall, reason: str) -> None:
    call.builder.notes.append(divergence(call.op, [call.name], reason))


@ml("TreeEnsemble")
def tree_ensemble(call: OperatorCall, x: Value) -> Sequence[Item]:
    aggregate, transform = (
        call.attrs.get("aggregate_function", 1),
        call.attrs.get("post_transform", 0),
    )
    require_one_of("aggregate_function", aggregate, range(len(_AGGREGATES)))
    require_one_of("post_transform", transform, range(len(steps.TRANSFORMS)))
    targets = call.attrs.get("n_targets", max(call.attrs["leaf_targetids"], default=0) + 1)
    forest, votes = read_by_position(call, targets)
    scores = _aggregated(call, x, forest, votes, targets, _AGGREGATES[aggregate])
    name = steps.TRANSFORMS[transform]
    if targets > 1 and name in ("SOFTMAX", "LOGISTIC"):
        _warn_of_divergence(call, f"its post_transform is {name}, and onnxruntime swaps 1 and 2")
    return [call.cast(steps.transformed(call, scores, name), x.dtype)]


@ml("TreeEnsembleRegressor")
def tree_regressor(call: OperatorCall, x: Value) -> Sequence[Item]:
    aggregate, targets = call.attrs.get("aggregate_function", "SUM"), call.attrs.get("n_targets", 1)
    require_one_of("aggregate_function", aggregate, _AGGREGATES)
    forest, votes = read_by_ids(call, "target", targets)
    if targets == 1:  # onnxruntime takes a leaf's first weight, and skl2onnx repeats some
        votes = votes.picked(np.unique(votes.leaves, return_index=True)[1])
    scores = _aggregated(call, x, forest, votes, targets, aggregate)
    base = _base_values(call, targets)
    if targets > 1 and base.any() and _may_lack_votes(call, forest, votes, targets):
        _warn_of_divergence(call, "a target with no vote gets its base value, and 0 in onnxruntime")
    scores = _shifted(call, scores, base)
    return [steps.transformed(call, call.cast(scores, DType.FLOAT32), steps.transform_of(call))]


@ml("TreeEnsembleClassifier")
def tree_classifier(call: OperatorCall, x: Value) -> Sequence[Item]:
    labels, transform = steps.class_labels(call), steps.transform_of(call)
    forest, votes = read_by_ids(call, "class", len(labels))
    rows = _rows(call, x, forest)
    if len(labels) == 2:
        return _binary(call, rows, forest, votes, labels)
    base = _base_values(call, len(labels))
    scores = ranked = _shifted(call, walk_forest(call, rows, forest, votes, len(labels)), base)
    # A class with no vote cannot win, though its zero may be the top score.
    may_win = not base.size and not (votes.weights > 0).all()
    if may_win and _may_lack_votes(call, forest, votes, len(labels)):
        ones = replace(votes, weights=np.ones_like(votes.weights))
        has_none = with_number(call, "Equal", walk_forest(call, rows, forest, ones, len(labels)), 0)
        ranked = call.emit("Where", has_none, call.constant(-np.inf, scores.dtype), scores)
    label = steps.labelled(call, steps.best_class(call, ranked), labels)
    return [label, steps.transformed(call, call.cast(scores, DType.FLOAT32), transform)]


def _may_lack_votes(call: OperatorCall, forest: Forest, votes: Votes, classes: int) -> bool:
    """False if each class has a tree in which every leaf votes for it."""
    trees = np.unique(call.attrs["nodes_treeids"], return_inverse=True)[1]
    sizes = np.bincount(trees[forest.modes == Mode.LEAF])
    leaves, targets = np.divmod(np.unique(votes.leaves * classes + votes.targets), classes)
    pairs, counts = np.unique(trees[leaves] * classes + targets, return_counts=True)
    sure = pairs[counts == sizes[pairs // classes]] % classes
    return np.unique(sure).size < classes


def _binary(
    call: OperatorCall, rows: Value, forest: Forest, votes: Votes, labels: Sequence[Any]
) -> Sequence[Item]:
    """Exporters give the second class's score under the first one's id, with one base value.

    With no negative weight, that is a probability.
    """
    base, transform = _base_values(call, 1, 2), steps.transform_of(call)
    voted, is_probability = set(np.unique(votes.targets).tolist()), bool((votes.weights >= 0).all())
    edge = 0.5 if is_probability and len(voted) < 2 else 0

    def score_of(target: int) -> Value:
        own = votes.picked(votes.targets == target)
        return walk_forest(call, rows, forest, own.for_one_target, 1)

    if voted <= {0} and base.size < 2:
        second = _shifted(call, score_of(0), base)
        scores = steps.both_classes(call, second, transform, is_probability=is_probability)
        return [steps.labelled(call, steps.exceeds(call, second, edge), labels), scores]
    steps.warn_of_oddity(call, "onnxruntime has rules of its own for this form of two classes")
    if 1 in voted and base.size == 2:
        deciding = _shifted(call, score_of(0), base[1:])
        columns = [call.emit("Neg", deciding), deciding]
    else:
        columns = [_shifted(call, score_of(0), base[:1]), score_of(1)]
        deciding = columns[1 in voted]
    if 0 not in voted:
        columns[0] = call.fill(call.constant(0, rows.dtype), deciding.shape)
    scores = call.emit("Concat", *columns, axis=1)
    names = labels if len(voted) < 2 or isinstance(labels[0], str) else (0, 1)
    label = steps.labelled(call, steps.exceeds(call, deciding, edge), names)
    return [label, steps.transformed(call, call.cast(scores, DType.FLOAT32), transform)]
