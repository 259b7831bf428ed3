"""What the domain's models share: rows of features, class labels and the transforms of scores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from packager.import_.call import Handler, OperatorCall, handles
from packager.import_.labels import string_constant
from packager.import_.model_file import qualified
from packager.ir.dtype import DType
from packager.ir.graph import Value
from packager.ir.sizes import equal
from packager.topi.operators.classical import PROBIT
from packager.topi.tensor import require, require_one_of

DOMAIN = "ai.onnx.ml"
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")  # by TreeEnsemble's numbers
_NEARLY_ZERO = 1e-7


def ml(*names: str) -> Callable[[Handler], Handler]:
    return handles(*(qualified(name, DOMAIN) for name in names))


def warn_of_oddity(call: OperatorCall, oddity: str) -> None:
    """One of onnxruntime's, which the bundle shares."""
    call.builder.notes.append(
        f"{call.op} node {call.name!r}: {oddity}, and the bundle does the same\n"
        "  check its results against the trained model's"
    )


def floats(call: OperatorCall, name: str) -> np.ndarray:
    return np.array(call.attrs.get(name, ()), np.float32)


def with_number(call: OperatorCall, op: str, x: Value, number: Any) -> Value:
    return call.emit(op, x, call.constant(number, x.dtype))


def rows_of(call: OperatorCall, x: Value, dtype: DType = DType.FLOAT32) -> Value:
    """A vector is one row."""
    require(len(x.shape) in (1, 2), f"its input is {x.type}, not a row or a matrix of rows")
    return call.cast(x if len(x.shape) == 2 else call.reshape(x, (1, *x.shape)), dtype)


def matrix_for(call: OperatorCall, name: str, count: int, x: Value) -> np.ndarray:
    """An attribute that has `count` rows, each with a number for each of the features `x`."""
    data = floats(call, name)
    misfit = f"its {data.size} {name} are not {count} for each feature of {x.type}"
    require(count > 0 and data.size and data.size % count == 0, misfit)
    require(equal(x.shape[1], data.size // count), misfit)
    return data.reshape(count, -1)


def product(call: OperatorCall, x: Value, matrix: np.ndarray, shift: Any = None) -> Value:
    result = with_number(call, "MatMul", x, np.ascontiguousarray(matrix))
    return result if shift is None else with_number(call, "Add", result, shift)


def class_labels(call: OperatorCall) -> Sequence[Any]:
    given = [each for name, each in call.attrs.items() if name.startswith("classlabels") and each]
    require(len(given) == 1, "it must have one list of class labels, of integers or of strings")
    labels: Sequence[Any] = given[0]
    return labels


def best_class(call: OperatorCall, scores: Value) -> Value:
    return call.emit("ArgMax", scores, axis=1, keepdims=0)


def exceeds(call: OperatorCall, score: Value, edge: float) -> Value:
    """The class, of two, for a column of scores."""
    is_second = with_number(call, "Greater", call.reshape(score, score.shape[:1]), edge)
    return call.cast(is_second, DType.INT64)


def picked(call: OperatorCall, table: np.ndarray, places: Value) -> Value:
    """`table` has numbers, or strings as objects."""
    if table.dtype != object:
        return call.emit("Gather", call.constant(table), places)
    indices = string_constant(call.builder, call.outputs[0], table)
    result = call.emit("Gather", indices, places)
    call.builder.labels[result] = call.builder.labels[indices]
    return result


def labelled(call: OperatorCall, classes: Value, labels: Sequence[Any]) -> Value:
    if list(labels) == list(range(len(labels))):
        return classes
    return picked(
        call, np.array(labels, object if isinstance(labels[0], str) else np.int64), classes
    )


def transform_of(call: OperatorCall) -> str:
    name: str = call.attrs.get("post_transform", "NONE")
    require_one_of("post_transform", name, TRANSFORMS)
    return name


def transformed(call: OperatorCall, scores: Value, transform: str) -> Value:
    if transform == "PROBIT":
        return call.emit(PROBIT, scores)
    if transform == "NONE":
        return scores
    if scores.shape[1] == 1:
        warn_of_oddity(call, f"onnxruntime skips the post_transform {transform} of a lone score")
        return scores
    if transform == "LOGISTIC":
        return call.emit("Sigmoid", scores)
    if transform == "SOFTMAX_ZERO":
        is_zero = with_number(call, "LessOrEqual", call.emit("Abs", scores), _NEARLY_ZERO)
        scores = call.emit("Where", is_zero, call.constant(-np.inf, scores.dtype), scores)
    return call.emit("Softmax", scores, opset=13, axis=1)


def both_classes(
    call: OperatorCall, score: Value, transform: str, *, is_probability: bool
) -> Value:
    """Two columns of float32 from the second class's. onnxruntime takes no softmax of those."""
    scores = with_number(call, "Mul", call.cast(score, DType.FLOAT32), (-1, 1))
    if is_probability and transform != "LOGISTIC":
        scores = with_number(call, "Add", scores, (1, 0))
    return scores if "SOFTMAX" in transform else transformed(call, scores, transform)
