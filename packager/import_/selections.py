"""Operators that select elements by their values, so that a run must count what they give."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from packager.import_.call import Item, OperatorCall, handles
from packager.ir import sizes
from packager.ir.dtype import DType
from packager.ir.graph import Value
from packager.topi.operators.computed import TRUE_POSITIONS, UNRAVEL
from packager.topi.operators.sorting import DISTINCT_ROWS
from packager.topi.operators.suppression import KEPT_BOXES, SELECTED_INDICES
from packager.topi.tensor import normalize_axis, require


def _front(call: OperatorCall, values: Sequence[Value], count: Value, axis: int) -> list[Value]:
    """Of lists whose first `count` elements are filled. `axis` is the output's of that size."""
    if call.builder.is_constant(count):
        size = call.number(count, "count")
    else:
        size = call.measure(count, f"axis {axis}", values[0].shape[0])
    return [call.front(value, 0, size) for value in values]


def _true_positions(call: OperatorCall, x: Value, axis: int) -> Value:
    """Flat. Exporters repeat a NonZero for each use of a mask, and all get one size."""
    x = call.builder.original(x)

    def positions() -> Value:
        if (known := call.builder.evaluate(x)) is not None:
            size = int(np.count_nonzero(known)) * DType.INT64.size
            call.builder.budget.demand(2 * size * max(known.ndim, 1), "its list of positions")
            return call.constant(np.flatnonzero(known != 0), DType.INT64)
        mask = call.reshape(call.cast(x, DType.BOOL), [x.type.size])
        listed, count = call.emit_many(2, TRUE_POSITIONS, mask)
        return _front(call, [listed], count, axis)[0]

    return call.builder.shared((TRUE_POSITIONS, x), positions)


@handles("NonZero")
def non_zero(call: OperatorCall, x: Value) -> Sequence[Item]:
    flat = _true_positions(call, x, 1)
    if not x.shape or not x.type.size:
        return [call.fill(call.constant(0, DType.INT64), (len(x.shape), *flat.shape))]
    return [call.emit(UNRAVEL, flat, shape=x.shape)]


@handles("Compress")
def compress(call: OperatorCall, x: Value, condition: Value) -> Sequence[Item]:
    """What the condition says beyond the input's end is ignored, as in onnxruntime."""
    source = x if "axis" in call.attrs else call.reshape(x, [x.type.size])
    axis = normalize_axis(call.attrs.get("axis", 0), len(source.shape))
    length = sizes.minimum(condition.type.size, source.shape[axis])
    if call.builder.is_constant(condition):  # so that the output's size stays fixed
        length = min(condition.type.size, sizes.upper(source.shape[axis]))
    if condition.shape != (length,):
        condition = call.front(call.reshape(condition, [condition.type.size]), 0, length)
    picks = _true_positions(call, condition, axis)
    if picks.data is not None and picks.data.size:
        fits = int(picks.data[-1]) < source.shape[axis]
        require(fits, f"its condition is too long for {x.type}")
    return [call.emit("Gather", source, picks, axis=axis)]


@handles("Unique")
def unique(call: OperatorCall, x: Value) -> Sequence[Item]:
    source = x if "axis" in call.attrs else call.reshape(x, [x.type.size])
    axis = normalize_axis(call.attrs.get("axis", 0), len(source.shape))
    others = [d for d in range(len(source.shape)) if d != axis]
    shape = source.shape[axis], math.prod(source.shape[d] for d in others)
    rows = call.reshape(call.transpose(source, axis, *others), shape)
    is_sorted = call.attrs.get("sorted", 1)
    firsts, inverse, counts, total = call.emit_many(4, DISTINCT_ROWS, rows, sorted=is_sorted)
    firsts, counts = _front(call, [firsts, counts], total, axis)
    return [call.emit("Gather", source, firsts, axis=axis), firsts, inverse, counts]


@handles("NonMaxSuppression")
def non_max_suppression(
    call: OperatorCall,
    boxes: Value,
    scores: Value,
    limit: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
) -> Sequence[Item]:
    require(len(scores.shape) == 3, f"its scores are {scores.type}, and need three axes")
    limit, room = limit or call.constant(0, DType.INT64), scores.shape[2]
    if not call.is_computed(limit):
        most = call.number(limit, "max_output_boxes_per_class")
        room = sizes.minimum(room, sizes.minimum(sizes.maximum(most, 0), sizes.upper(room)))
    thresholds = iou_threshold or call.constant(0, scores.dtype), score_threshold
    kept = call.emit(KEPT_BOXES, boxes, scores, limit, *thresholds, room=room, **call.attrs)
    is_kept = call.emit("GreaterOrEqual", kept, call.constant(0, DType.INT64))
    return [call.emit(SELECTED_INDICES, kept, _true_positions(call, is_kept, 0))]
