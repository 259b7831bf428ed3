"""The operators that look categories up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from packager.import_.call import Item, OperatorCall
from packager.import_.ml.steps import ml, picked, with_number
from packager.import_.tensors import read_strings
from packager.ir.dtype import DType
from packager.ir.graph import Value
from packager.topi.operators.classical import FIND_SORTED, REQUIRE_FOUND
from packager.topi.tensor import require

_LISTS: dict[str, Any] = {"int64s": np.int64, "floats": np.float32, "strings": object}
# By numpy's kind of the values.
_DEFAULTS = {"i": ("int64", -1), "f": ("float", -0.0), "O": ("string", "_Unused")}
_DIRECT_SPAN = 4  # times their number, over which integer keys may spread to index a table


def _tensor(call: OperatorCall, tensor: onnx.TensorProto) -> np.ndarray:
    is_text = tensor.data_type == onnx.TensorProto.STRING
    return (read_strings(tensor) if is_text else call.stored(tensor)).ravel()


def _list(call: OperatorCall, prefix: str) -> np.ndarray:
    """The one attribute, of several types, whose name starts so."""
    given = {kind: call.attrs.get(f"{prefix}_{kind}", ()) for kind in (*_LISTS, "tensor")}
    kinds = [kind for kind, content in given.items() if content]
    require(len(kinds) == 1, f"it must have one list of {prefix}")
    (kind,) = kinds
    data = np.array(given[kind], _LISTS[kind]) if kind in _LISTS else _tensor(call, given[kind])
    require(
        data.size and data.dtype.kind in _DEFAULTS, f"its {prefix} are {data.dtype}[{data.size}]"
    )
    return data


def _look_up(call: OperatorCall, x: Value, keys: np.ndarray, values: np.ndarray) -> Value:
    """`values` has one more at its end, for what is no key. Of equal keys, the last counts."""
    labels = call.builder.labels.get(x)
    is_text = keys.dtype == object
    kinds = [("numbers", "strings")[each] for each in (is_text, labels is not None)]
    require(kinds[0] == kinds[1], f"it looks up {kinds[0]}, and its input has {kinds[1]}")
    if labels is not None:
        places = {key: place for place, key in enumerate(keys)}
        return picked(call, values[[places.get(label, -1) for label in labels]], x)
    is_real = keys.dtype.kind == "f"
    require(is_real == x.dtype.is_float, f"its keys are {keys.dtype}, and its input is {x.type}")
    wide = DType.INT64 if not is_real else max(x.dtype, DType.of(keys), key=lambda t: t.size)
    x, (distinct, from_end) = call.cast(x, wide), np.unique(keys[::-1], return_index=True)
    table = values[[*(keys.size - 1 - from_end), -1]]
    if not is_real and _are_dense(distinct):
        # Round ends let like encoders share a kernel.
        low = -1 if 0 <= distinct[0] <= _DIRECT_SPAN * distinct.size else int(distinct[0]) - 1
        high = low + (1 << (int(distinct[-1]) + 1 - low).bit_length()) - 1
        direct = np.full(high - low + 1, -1)
        direct[distinct.astype(np.int64) - low] = np.arange(distinct.size)
        near = call.emit("Clip", x, call.constant(low, wide), call.constant(high, wide))
        return picked(call, table[direct], with_number(call, "Sub", near, low))
    found = with_number(call, FIND_SORTED, x, distinct)
    if is_real and np.isnan(distinct[-1]):  # it sorts last, and equals nothing
        place = call.constant(distinct.size - 1, DType.INT64)
        found = call.emit("Where", call.emit("IsNaN", x), place, found)
    return picked(call, table, found)


def _are_dense(keys: np.ndarray) -> bool:
    low, high = int(keys[0]), int(keys[-1])
    has_room = DType.INT32.lowest < low and high < DType.INT32.highest
    return has_room and high - low <= _DIRECT_SPAN * keys.size


def _translated(call: OperatorCall, x: Value, keys: np.ndarray, values: np.ndarray) -> Value:
    require(keys.size == values.size, f"it has {keys.size} keys and {values.size} values")
    kind, otherwise = _DEFAULTS[values.dtype.kind]
    default = np.array([call.attrs.get(f"default_{kind}", otherwise)], _LISTS[f"{kind}s"])
    if tensor := call.attrs.get("default_tensor"):
        default = _tensor(call, tensor)
        fits = default.size == 1 and default.dtype == values.dtype
        require(fits, "its default_tensor is not one element of the type of its values")
    return _look_up(call, x, keys, np.concatenate([values, default.astype(values.dtype)]))


@ml("CategoryMapper")
def category_mapper(call: OperatorCall, x: Value) -> Sequence[Item]:
    numbers, strings = call.attrs.get("cats_int64s", ()), call.attrs.get("cats_strings", ())
    return [_either_way(call, x, numbers, strings)]


def _either_way(
    call: OperatorCall, x: Value, numbers: Sequence[int], strings: Sequence[str]
) -> Value:
    require(strings, "it has no categories")
    lists = np.array(numbers, np.int64), np.array(strings, object)
    return _translated(call, x, *(lists[::-1] if x in call.builder.labels else lists))


@ml("LabelEncoder")
def label_encoder(call: OperatorCall, x: Value) -> Sequence[Item]:
    if call.opset == 1:
        strings = call.attrs.get("classes_strings", ())
        return [_either_way(call, x, range(len(strings)), strings)]
    order = slice(None, None, -1 if call.opset < 4 else 1)  # the first of equal keys counted then
    return [_translated(call, x, _list(call, "keys")[order], _list(call, "values")[order])]


@ml("OneHotEncoder")
def one_hot_encoder(call: OperatorCall, x: Value) -> Sequence[Item]:
    """Floats are truncated. Unless `zeros`, what is no category fails the run."""
    categories = _list(call, "cats")
    if x.dtype.is_float:  # NaN would become the category 0
        far = call.constant(-np.inf, x.dtype)
        x = call.cast(call.emit("Where", call.emit("IsNaN", x), far, x), DType.INT64)
    count = categories.size
    places = _look_up(call, x, categories, np.arange(count + 1, dtype=np.int32))
    if not call.attrs.get("zeros", 1):
        places = call.emit(REQUIRE_FOUND, places, count=count)
    is_hot = with_number(call, "Equal", call.reshape(places, (*x.shape, 1)), np.arange(count))
    return [call.cast(is_hot, DType.FLOAT32)]
