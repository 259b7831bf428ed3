"""Operators that known shapes turn into constants, or into simpler operators."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence

import numpy as np

from packager.import_.call import Item, OperatorCall, handles
from packager.import_.tensors import element_type
from packager.ir.dtype import DType
from packager.ir.graph import COUNTING, Value
from packager.ir.sizes import equal, is_ranged, maximum, minimum, upper
from packager.topi.tensor import normalize_axis, require, require_equal


@handles("Constant")
def constant(call: OperatorCall) -> Sequence[Item]:
    require(len(call.attrs) == 1, "it must have exactly one value")
    ((form, value),) = call.attrs.items()
    require("string" not in form, "strings are not supported")
    if form.endswith("value"):
        return [call.constant(call.stored(value))]
    return [call.constant(value, DType.FLOAT32 if "float" in form else DType.INT64)]


@handles("ConstantOfShape")
def constant_of_shape(call: OperatorCall, shape: Value) -> Sequence[Item]:
    given = call.attrs.get("value")
    element = np.zeros(1, np.float32) if given is None else call.stored(given)
    require(element.size == 1, "its value must be a single number")
    return [call.fill(call.constant(element.reshape(())), call.numbers(shape, "shape"))]


@handles("Shape")
def shape_of(call: OperatorCall, x: Value) -> Sequence[Item]:
    return [call.sizes(x.shape[call.attrs.get("start") : call.attrs.get("end")])]


@handles("Size")
def size_of(call: OperatorCall, x: Value) -> Sequence[Item]:
    return [call.sizes(x.type.size)]


@handles("Range")
def range_(call: OperatorCall, start: Value, limit: Value, delta: Value) -> Sequence[Item]:
    first, stop = call.number(start, "start"), call.number(limit, "limit")
    step = call.number(delta, "delta")
    if is_ranged((first, stop, step)):
        count = maximum(_ranged_count(call, start, limit, delta), 0)
        return [call.emit(COUNTING, start, delta, count=count)]
    require(step and math.isfinite(stop - first + step), f"it never gets from {first} to {stop}")
    if start.dtype.is_integer:
        count = max(-((first - stop) // step), 0)
    else:
        count = math.ceil(min(max((stop - first) / step, 0), sys.float_info.max))
    return [call.constant((first + _counting(call, count) * step).astype(start.dtype.numpy))]


def _ranged_count(call: OperatorCall, start: Value, limit: Value, delta: Value) -> int:
    """As arithmetic on sizes, which sees to it that floats round as they do at a fixed size."""
    if start.dtype.is_integer:
        first, stop, step = (call.number(value, "length") for value in (start, limit, delta))
        require(abs(step) > 0, f"it never gets from {first} to {stop}")
        count: int = -((first - stop) // step) if step > 0 else -((stop - first) // -step)
    else:
        start, limit, delta = (call.cast(each, DType.FLOAT64) for each in (start, limit, delta))
        steps = call.emit("Ceil", call.emit("Div", call.emit("Sub", limit, start), delta))
        count = call.number(call.cast(steps, DType.INT64), "length")
    return count


def _counting(call: OperatorCall, count: int) -> np.ndarray:
    # With room for the arithmetic that follows.
    call.builder.budget.demand(3 * count * DType.INT64.size, "its sequence of numbers")
    return np.arange(count)


@handles("EyeLike")
def eye_like(call: OperatorCall, x: Value) -> Sequence[Item]:
    require(len(x.shape) == 2, f"the input {x.type} is no matrix")
    dtype = element_type(call.attrs.get("dtype", x.dtype.value), "its output")
    rows, columns = x.shape
    shift = min(max(call.attrs.get("k", 0), -upper(rows)), upper(columns))

    def numbers(first: int, *shape: int) -> Value:
        if not is_ranged(shape):
            return call.constant(_counting(call, shape[0]).reshape(shape) + first)
        ends = (call.constant(n, DType.INT64) for n in (first, 1))
        return call.reshape(call.emit(COUNTING, *ends, count=shape[0]), shape)

    is_on_it = call.emit("Equal", numbers(shift, rows, 1), numbers(0, columns))
    return [call.cast(is_on_it, dtype)]


@handles("CastLike")
def cast_like(call: OperatorCall, x: Value, like: Value) -> Sequence[Item]:
    rounding = call.attrs if like.dtype.is_narrow else {}
    return [call.cast(x, like.dtype, **rounding)]


@handles("Identity")
def identity(call: OperatorCall, x: Item) -> Sequence[Item]:
    return [call.emit("Identity", x) if isinstance(x, Value) and x.data is None else x]


@handles("Split")
def split(call: OperatorCall, x: Value, sizes: Value | None = None) -> Sequence[Item]:
    axis = normalize_axis(call.attrs.get("axis", 0), len(x.shape))
    count, extent = len(call.outputs), x.shape[axis]
    lengths = call.attrs.get("split") if sizes is None else call.numbers(sizes, "split")
    if not lengths:
        declared = call.attrs.get("num_outputs", count)
        require(declared == count, f"it has {count} outputs, but num_outputs is {declared}")
        each = math.ceil(extent / count)
        lengths = [minimum(each, maximum(extent - n * each, 0)) for n in range(count)]
        is_allowed = call.opset >= 18 or equal(extent % count, 0)
        require(is_allowed, f"axis {axis} of {x.type} has no {count} equal parts")
    require(len(lengths) == count, f"it has {count} outputs for the parts {list(lengths)}")
    return call.split(x, axis, lengths)


@handles("GroupNormalization")
def group_normalization(call: OperatorCall, x: Value, scale: Value, bias: Value) -> Sequence[Value]:
    """ONNX's own body loses the variance where the mean is large."""
    groups = call.attrs["num_groups"]
    fits = len(x.shape) > 1 and groups > 0 and equal(x.shape[1] % groups, 0)
    require(fits, f"the channels of {x.type} do not divide into {groups} groups")
    count = x.shape[1] if call.opset >= 21 else groups
    for each in (scale, bias):
        require_equal(each.shape, (count,), f"its scale and bias must have {count} elements")
    batch, elements = x.shape[0], math.prod(x.shape[1:])
    rows = call.reshape(x, [batch, groups, elements // groups])
    epsilon = call.attrs.get("epsilon", 1e-5)
    unit = call.emit("LayerNormalization", rows, call.constant(1, x.dtype), epsilon=epsilon)
    planes = call.reshape(unit, [batch, count, elements // maximum(count, 1)])
    columns = (call.reshape(each, [count, 1]) for each in (scale, bias))
    return [call.reshape(call.emit("ScaleShift", planes, *columns), x.shape)]
