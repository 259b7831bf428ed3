"""Operators with a kernel, for which the importer chooses the variant or fills in an operand."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from packager.import_.call import Item, OperatorCall, handles
from packager.ir.dtype import DType
from packager.ir.graph import Value
from packager.ir.sizes import is_ranged
from packager.topi.operators.normalization import TRAINING_BATCH_NORM
from packager.topi.operators.resize import (
    RESIZE_TAPS,
    Resizing,
    repays_run_time_table,
    resize_passes,
)
from packager.topi.stretch import Stretch
from packager.topi.tensor import require
from packager.topi.widening import is_half

DIVISIONS = ("Div", "Mod")


@handles(*DIVISIONS)
def division(call: OperatorCall, a: Value, b: Value) -> Sequence[Item]:
    """The run checks an integer divisor, unless the build can tell that it holds no zero."""
    if b.dtype.is_float or ((known := call.builder.evaluate(b)) is not None and known.all()):
        return [call.emit(call.op, a, b, **call.attrs)]
    if predicate := call.builder.predicate:
        b = call.emit("Where", predicate, b, call.constant(1, b.dtype))
    return [call.emit(call.op, a, b, **call.attrs, checked=True)]


@handles("Clip")
def clip(
    call: OperatorCall, x: Value, low: Value | None = None, high: Value | None = None
) -> Sequence[Item]:
    """A bound that is left out is the type's largest finite number, so it limits infinity."""
    if not x.dtype.is_float:
        return [call.emit("Clip", x, low, high)]
    # Before opset 11 the bounds are attributes, whose defaults are float32's.
    types = (x.dtype, DType.FLOAT32) if call.opset < 11 else (x.dtype,)
    largest = min(map(largest_finite, types))
    with np.errstate(over="ignore"):
        low = call.constant(call.attrs["min"], x.dtype) if "min" in call.attrs else low
        high = call.constant(call.attrs["max"], x.dtype) if "max" in call.attrs else high
    if is_half(x):  # it may come as float32, and be finite though beyond that number
        return [call.emit("Clip", x, low, high, infinity=largest)]
    low, high = low or call.constant(-largest, x.dtype), high or call.constant(largest, x.dtype)
    return [call.emit("Clip", x, low, high)]


def largest_finite(dtype: DType) -> float:
    infinity, zero = np.array([np.inf, 0], dtype.numpy)
    return float(np.nextafter(infinity, zero))


@handles("BatchNormalization")
def batch_normalization(call: OperatorCall, *inputs: Value) -> Sequence[Item]:
    """Before opset 14, asking for the statistics is what selects training mode."""
    attrs, gives_statistics = dict(call.attrs), any(call.outputs[1:])
    if attrs.pop("training_mode", call.opset < 14 and gives_statistics):
        return call.builder.add(TRAINING_BATCH_NORM, call.name, inputs, attrs, call.outputs)
    require(not gives_statistics, "it gives running statistics only with training_mode=1")
    return [call.emit(call.op, *inputs, **attrs)]


@handles("Resize", "Upsample")
def resize(call: OperatorCall, x: Value, *lists: Value | None) -> Sequence[Item]:
    names = ("roi", "scales", "sizes") if call.opset >= 11 else ("scales",)
    attrs: dict[str, Any] = {**call.attrs, "opset": call.opset}
    attrs |= {name: call.numbers(v, name) for name, v in zip(names, lists, strict=False) if v}
    require(
        bool(attrs.get("scales")) != bool(attrs.get("sizes")), "it needs either scales or sizes"
    )
    if is_ranged(attrs.get("scales")) and (scales := lists[names.index("scales")]):
        _require_plain_scaling(call, x, scales)
    return resized(call, x, attrs)


def resized(call: OperatorCall, x: Value, attrs: Mapping[str, Any]) -> Sequence[Item]:
    """Interpolation is separable, and one kernel's reads are exponential in its axes."""
    passes = resize_passes(x.shape, attrs)
    if len(passes) == 1:
        return [_resize_pass(call, x, x, passes[0], attrs)]
    result = x
    for step, changes in enumerate(passes):
        to = x.dtype.arithmetic.value if step == len(passes) - 1 else 0
        own = {**attrs, "original_shape": x.shape, "step": step, "to": to}
        result = _resize_pass(call, x, result, changes, own)
    return [call.emit("Cast", result, to=x.dtype.value) if is_half(x) else result]


def _resize_pass(
    call: OperatorCall, first: Value, x: Value, changes: Sequence[Stretch], attrs: Mapping[str, Any]
) -> Value:
    """`first` is the input of the first pass."""
    tabled = tuple(each.axis for each in changes if repays_run_time_table(x.type, each, attrs))
    shared = {name: value for name, value in attrs.items() if name in Resizing.__annotations__}
    tables: list[Value] = []
    for axis in tabled:
        own = {**shared, "shape": first.shape, "of": x.dtype.value, "axis": axis}
        tables += call.builder.add(RESIZE_TAPS, call.name, (), own, call.outputs[:1] * 2)
    return call.emit(call.op, x, *tables, **attrs, **({"tabled": tabled} if tabled else {}))


def _require_plain_scaling(call: OperatorCall, x: Value, scales: Value) -> None:
    """Scales that come from sizes must give in float32 what they give as fractions."""
    old = call.sizes([x.shape[axis] for axis in call.attrs.get("axes", range(len(x.shape)))])
    new = call.emit("Mul", scales, call.emit("Cast", old, to=scales.dtype.value))
    call.numbers(call.emit("Cast", new, to=DType.INT64.value), "output's shape")
