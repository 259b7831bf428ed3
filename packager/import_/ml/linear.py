"""Linear models, and the maps that their classes' scores are given as."""

from __future__ import annotations

from collections.abc import Sequence

from packager.import_.call import Item, OperatorCall
from packager.import_.ml import steps
from packager.import_.ml.steps import ml
from packager.ir.dtype import DType
from packager.ir.graph import Value
from packager.ir.sizes import equal
from packager.topi.tensor import require


def _scores(call: OperatorCall, x: Value, count: int) -> Value:
    rows, intercepts = steps.rows_of(call, x), steps.floats(call, "intercepts")
    require(intercepts.size in (0, count), f"it has {intercepts.size} intercepts, not {count}")
    coefficients = steps.matrix_for(call, "coefficients", count, rows)
    return steps.product(call, rows, coefficients.T, intercepts if intercepts.size else None)


@ml("LinearRegressor")
def linear_regressor(call: OperatorCall, x: Value) -> Sequence[Item]:
    scores = _scores(call, x, call.attrs.get("targets", 1))
    return [steps.transformed(call, scores, steps.transform_of(call))]


@ml("LinearClassifier")
def linear_classifier(call: OperatorCall, x: Value) -> Sequence[Item]:
    labels, transform = steps.class_labels(call), steps.transform_of(call)
    count = len(call.attrs.get("intercepts") or labels)
    is_binary = (count, len(labels)) == (1, 2)
    require(
        is_binary or count == len(labels), f"it has {count} intercepts for {len(labels)} labels"
    )
    scores = _scores(call, x, count)
    if is_binary:
        label = steps.labelled(call, steps.exceeds(call, scores, 0), labels)
        return [label, steps.both_classes(call, scores, transform, is_probability=True)]
    label = steps.labelled(call, steps.best_class(call, scores), labels)
    return [label, steps.transformed(call, scores, transform)]


@ml("ZipMap")
def zip_map(call: OperatorCall, x: Value) -> Sequence[Item]:
    labels = steps.class_labels(call)
    misfit = f"its input is {x.type}, not rows of {len(labels)} scores"
    require(len(x.shape) in (1, 2) and equal(x.shape[-1], len(labels)), misfit)
    values = call.emit("Identity", call.cast(x, DType.FLOAT32))
    call.builder.labels[values] = tuple(labels)
    return [values]
