"""The operators that scale, fill in, pick and join features."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from packager.import_.call import Item, OperatorCall
from packager.import_.ml.steps import ml, with_number
from packager.ir.dtype import DType
from packager.ir.graph import Value
from packager.ir.sizes import equal
from packager.topi.arguments import fixed
from packager.topi.tensor import require, require_one_of

_NORMS = {"MAX": "ReduceMax", "L1": "ReduceL1", "L2": "ReduceL2"}


def _by_feature(call: OperatorCall, x: Value, name: str, default: Sequence[float] = ()) -> Value:
    """An attribute with one number, or one for each feature."""
    numbers = call.attrs.get(name) or default
    fits = len(numbers) == 1 or (x.shape and equal(x.shape[-1], len(numbers)))
    require(fits, f"its {name} has {len(numbers)} numbers, not one for each feature of {x.type}")
    return call.constant(np.array(numbers if len(numbers) > 1 else numbers[0]), x.dtype)


@ml("Scaler")
def scaler(call: OperatorCall, x: Value) -> Sequence[Item]:
    x = x if x.dtype is DType.FLOAT64 else call.cast(x, DType.FLOAT32)
    centred = call.emit("Sub", x, _by_feature(call, x, "offset", [0]))
    return [call.cast(call.emit("Mul", centred, _by_feature(call, x, "scale", [1])), DType.FLOAT32)]


@ml("Imputer")
def imputer(call: OperatorCall, x: Value) -> Sequence[Item]:
    kind = "float" if x.dtype.is_float else "int64"
    gap = call.attrs.get(f"replaced_value_{kind}", 0)
    is_gap = call.emit("IsNaN", x) if math.isnan(gap) else _equals(call, x, gap)
    return [call.emit("Where", is_gap, _by_feature(call, x, f"imputed_value_{kind}s"), x)]


def _equals(call: OperatorCall, x: Value, number: float) -> Value:
    return with_number(call, "Equal", x if x.dtype.is_float else call.cast(x, DType.INT64), number)


@ml("Normalizer")
def normalizer(call: OperatorCall, x: Value) -> Sequence[Item]:
    """A row whose norm is zero stays as it is. MAX takes no absolute values."""
    kind = call.attrs.get("norm", "MAX")
    require_one_of("norm", kind, _NORMS)
    require(len(x.shape) in (1, 2), f"its input is {x.type}, not a row or a matrix of rows")
    x = call.cast(x, DType.FLOAT32)
    norm = call.emit(_NORMS[kind], x, axes=(-1,))
    divisor = call.emit("Where", _equals(call, norm, 0), call.constant(1, x.dtype), norm)
    return [call.emit("Div", x, divisor)]


@ml("Binarizer")
def binarizer(call: OperatorCall, x: Value) -> Sequence[Item]:
    real = x if x.dtype is DType.FLOAT64 else call.cast(x, DType.FLOAT32)
    return [call.cast(with_number(call, "Greater", real, call.attrs.get("threshold", 0)), x.dtype)]


@ml("ArrayFeatureExtractor")
def array_feature_extractor(call: OperatorCall, x: Value, indices: Value) -> Sequence[Item]:
    """The indices count as a list, and a vector as one row."""
    require(x.shape, "its input is a scalar")
    rows = x if len(x.shape) > 1 else call.reshape(x, (1, *x.shape))
    return [call.emit("Gather", rows, call.reshape(indices, [indices.type.size]), axis=-1)]


@ml("FeatureVectorizer")
def feature_vectorizer(call: OperatorCall, *inputs: Value) -> Sequence[Item]:
    """Each input is cut, or filled with zeros, to its stated width."""
    widths = call.attrs.get("inputdimensions", ())
    fits = len(widths) == len(inputs) and min(widths) >= 0
    require(fits, f"its inputdimensions are not a width for each of its {len(inputs)} inputs")
    parts = []
    for x, width in zip(inputs, widths, strict=True):
        shape = x.shape if len(x.shape) > 1 else (1, *x.shape)
        own = fixed(math.prod(shape[1:]))
        rows = call.cast(call.reshape(x, (shape[0], own)), DType.FLOAT32)
        parts.append(call.emit("Slice", rows, starts=(0,), ends=(min(own, width),), axes=(1,)))
        if own < width:
            parts.append(call.fill(call.constant(0, DType.FLOAT32), (shape[0], width - own)))
    return [call.emit("Concat", *parts, axis=1)]
