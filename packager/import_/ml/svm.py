"""Support vector machines, as libsvm has them: one decision for each pair of classes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from packager.import_.call import Item, OperatorCall
from packager.import_.ml import steps
from packager.import_.ml.steps import floats, ml, product, with_number
from packager.ir.dtype import DType
from packager.ir.graph import Value
from packager.topi.operators.classical import PAIRWISE_COUPLING, SQUARED_DISTANCES
from packager.topi.tensor import require, require_one_of

# Up to this exponent between a support vector and their mean, a GEMM's cancellation costs the
# kernel's value about 1e-5 of itself.
_MOST_SPREAD = 32
_FAR = 1e18  # a feature beyond it could give ∞ - ∞, where the kernel's value is 0
_LEAST_PROBABILITY = 1e-7


def _kernel_values(call: OperatorCall, rows: Value, count: int) -> Value:
    """Of each row with each support vector."""
    kind, parameters = call.attrs.get("kernel_type", "LINEAR"), call.attrs.get("kernel_params")
    require_one_of("kernel_type", kind, ("LINEAR", "POLY", "RBF", "SIGMOID"))
    require(
        not parameters or len(parameters) == 3, "its kernel_params are not gamma, coef0, degree"
    )
    gamma, shift, degree = parameters or (0, 0, 0)
    vectors = steps.matrix_for(call, "support_vectors", count, rows)
    if kind == "RBF":
        return call.emit("Exp", _exponents(call, rows, vectors, gamma))
    dots = product(call, rows, vectors.T)
    if kind == "LINEAR":
        return dots
    dots = with_number(call, "Add", with_number(call, "Mul", dots, gamma), shift)
    return call.emit("Tanh", dots) if kind == "SIGMOID" else with_number(call, "Pow", dots, degree)


def _exponents(call: OperatorCall, rows: Value, vectors: np.ndarray, gamma: float) -> Value:
    with np.errstate(all="ignore"):
        centre = vectors.mean(0, np.float64).astype(np.float32)
        centred = vectors.astype(np.float64) - centre
        spreads = gamma * np.square(centred).sum(1)
    if not np.abs(spreads).max() <= _MOST_SPREAD:
        distances = with_number(call, SQUARED_DISTANCES, rows, np.ascontiguousarray(vectors.T))
        return with_number(call, "Mul", distances, -gamma)
    ends = (call.constant(n, DType.FLOAT32) for n in (-_FAR, _FAR))
    rows = call.emit("Clip", with_number(call, "Sub", rows, centre), *ends)
    own = with_number(call, "Mul", call.emit("ReduceSumSquare", rows, axes=(1,)), gamma)
    return call.emit("Sub", product(call, rows, 2 * gamma * centred.T, -spreads), own)


def _sized(call: OperatorCall, name: str, count: int) -> np.ndarray:
    data = floats(call, name)
    require(data.size >= count, f"it has {data.size} numbers as its {name}, and needs {count}")
    return data[:count]


def _linear_scores(call: OperatorCall, rows: Value, count: int) -> Value:
    """Of a model with no support vectors."""
    coefficients = steps.matrix_for(call, "coefficients", count, rows)
    return product(call, rows, coefficients.T, _sized(call, "rho", 1))


@ml("SVMRegressor")
def svm_regressor(call: OperatorCall, x: Value) -> Sequence[Item]:
    if (transform := steps.transform_of(call)) != "NONE":
        steps.warn_of_oddity(call, f"onnxruntime skips the post_transform {transform}")
    rows, count = steps.rows_of(call, x), call.attrs.get("n_supports", 0)
    if count:
        values = _kernel_values(call, rows, count)
        coefficients = _sized(call, "coefficients", count)
        score = product(call, values, coefficients[:, None], _sized(call, "rho", 1))
    else:
        score = _linear_scores(call, rows, 1)
    if call.attrs.get("one_class"):
        signs = (call.constant(n, DType.FLOAT32) for n in (1, -1))
        score = call.emit("Where", with_number(call, "Greater", score, 0), *signs)
    return [score]


@ml("SVMClassifier")
def svm_classifier(call: OperatorCall, x: Value) -> Sequence[Item]:
    rows, labels = steps.rows_of(call, x), steps.class_labels(call)
    transform, counts = steps.transform_of(call), call.attrs.get("vectors_per_class", ())
    require(len(labels) > 1, "it must have at least two classes")
    if not any(counts):
        scores = _linear_scores(call, rows, len(labels))
        label = steps.labelled(call, _linear_class(call, scores), labels)
        return [label, steps.transformed(call, scores, transform)]
    fits = len(counts) == len(labels) and min(counts) >= 0
    require(fits, f"its vectors_per_class are not a count for each of {len(labels)} classes")
    decisions = _decisions(call, rows, counts)
    label = steps.labelled(call, _most_voted(call, decisions, len(labels)), labels)
    if call.attrs.get("prob_a") or call.attrs.get("prob_b"):
        decisions = _probabilities(call, decisions, len(labels))
    if decisions.shape[1] > 1:
        return [label, steps.transformed(call, decisions, transform)]
    return [
        label,
        steps.both_classes(call, decisions, transform, is_probability=transform != "NONE"),
    ]


def _linear_class(call: OperatorCall, scores: Value) -> Value:
    """Of two classes, onnxruntime takes the second whenever either score is high enough."""
    best = steps.best_class(call, scores)
    if scores.shape[1] > 2 or call.attrs.get("prob_a"):
        return best
    below_half = np.nextafter(np.float32(0.5), np.float32(0))
    edge = below_half if min(call.attrs["coefficients"]) >= 0 else 0
    is_high = steps.exceeds(call, call.emit("ReduceMax", scores, axes=(1,)), float(edge))
    return call.emit("Max", best, is_high)


def _decisions(call: OperatorCall, rows: Value, counts: Sequence[int]) -> Value:
    """For each pair of classes. A vector has a coefficient against each class but its own."""
    total, others = sum(counts), len(counts) - 1
    values, pairs = _kernel_values(call, rows, total), len(counts) * others // 2
    coefficients = _sized(call, "coefficients", others * total).reshape(others, total)
    shifts = _sized(call, "rho", pairs)
    call.builder.budget.demand(4 * (total + len(counts)) * pairs, "its matrix for pairs of classes")
    spans = list(itertools.starmap(slice, itertools.pairwise(np.cumsum([0, *counts]))))
    matrix = np.zeros((total, pairs), np.float32)
    for pair, (i, j) in enumerate(itertools.combinations(range(len(counts)), 2)):
        matrix[spans[i], pair] = coefficients[j - 1, spans[i]]
        matrix[spans[j], pair] = coefficients[i, spans[j]]
    return product(call, values, matrix, shifts)


def _most_voted(call: OperatorCall, decisions: Value, classes: int) -> Value:
    """A pair votes for its first class if its decision is positive, and else for its second."""
    first, second = np.triu_indices(classes, 1)
    swings = np.zeros((first.size, classes), np.float32)
    swings[np.arange(first.size), first], swings[np.arange(first.size), second] = 1, -1
    wins = call.cast(with_number(call, "Greater", decisions, 0), DType.FLOAT32)
    return steps.best_class(call, product(call, wins, swings, np.arange(classes)))


def _probabilities(call: OperatorCall, decisions: Value, classes: int) -> Value:
    slopes, shifts = (_sized(call, name, decisions.shape[1]) for name in ("prob_a", "prob_b"))
    logits = with_number(call, "Sub", with_number(call, "Mul", decisions, -slopes), shifts)
    ends = (call.constant(n, DType.FLOAT32) for n in (_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY))
    wins = call.emit("Clip", call.emit("Sigmoid", logits), *ends)
    return call.emit(PAIRWISE_COUPLING, wins, classes=classes)
