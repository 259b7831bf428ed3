"""Reads the tensors that a model stores: inline, sparse, or in a file beside it."""

from __future__ import annotations

import math
import os
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from packager.errors import PackagerError, escape
from packager.import_.data_files import data_file, unreadable
from packager.import_.foreign import HEAD_BYTES, refuse_lfs_pointer
from packager.ir.dtype import DType
from packager.ir.graph import TensorType
from packager.ir.limits import RANK, TENSOR
from packager.ir.packing import packed_size, unpack_bits
from packager.ir.sizes import is_ranged, measured_in, upper
from packager.topi.folding import FoldingBudget

_DTYPES = {dtype.value: dtype for dtype in DType if dtype is not DType.INDEX}
_GET_AGAIN = "\n  download or export the model again"


class DamagedTensorError(PackagerError):
    """The importer adds the name of a node that reads it."""


def type_name(number: int) -> str:
    if number in _DTYPES:
        return str(_DTYPES[number])
    known = number in onnx.TensorProto.DataType.values()
    return onnx.TensorProto.DataType.Name(number).lower() if known else f"number {number}"


def element_type(number: int, owner: str) -> DType:
    if number in _DTYPES:
        return _DTYPES[number]
    raise PackagerError(
        f"{owner} has the element type {type_name(number)}, which is not supported\n"
        "  export the model with floats of 4, 8, 16, 32 or 64 bits, integers, or bool"
    )


def check_size(type_: TensorType, owner: str) -> None:
    RANK.check(len(type_.shape), f"{owner} has {{}} axes")
    # The other axes of an empty tensor count too, since strides are made from them.
    span = math.prod(filter(None, map(upper, type_.shape))) * type_.dtype.size
    if span > TENSOR.most and measured_in(type_.shape):  # which may have a joint bound
        span = upper(math.prod(filter(None, type_.shape))) * type_.dtype.size
    if span > TENSOR.most:
        largest = f", which takes up to {TENSOR.amount(span)}" * is_ranged(type_.shape)
        raise TENSOR.error(f"{owner} is {type_}{largest}")


def read_tensor(
    tensor: onnx.TensorProto | onnx.SparseTensorProto, model: Path | None, budget: FoldingBudget
) -> np.ndarray:
    """The values of a tensor of the file `model`. What it stores adds to the `budget`."""
    stored = tensor.values if isinstance(tensor, onnx.SparseTensorProto) else tensor
    owner = f"tensor {stored.name!r}"
    type_ = TensorType(element_type(stored.data_type, owner), tuple(tensor.dims))
    if min(type_.shape, default=0) < 0:
        raise _damaged(stored, f"its shape is {list(type_.shape)}")
    check_size(type_, owner)
    if isinstance(tensor, onnx.SparseTensorProto):
        return _read_sparse(tensor, type_, model, budget)
    is_external = tensor.data_location == onnx.TensorProto.EXTERNAL
    data = _read_external(tensor, type_, model) if is_external else _read_inline(tensor, type_)
    budget.earn(data.nbytes)
    # Kernels take a bool for 0 or 1.
    return np.asarray(data.view(np.uint8) != 0) if type_.dtype is DType.BOOL else data


def read_strings(tensor: onnx.TensorProto) -> np.ndarray:
    """As an array of objects."""
    strings, shape = [each.decode(errors="replace") for each in tensor.string_data], tensor.dims
    RANK.check(len(shape), f"tensor {tensor.name!r} has {{}} axes")
    if min(shape, default=1) < 1 or math.prod(shape) != len(strings):
        raise _damaged(tensor, f"it has {len(strings)} strings, and the shape {list(shape)}")
    return np.array(strings, object).reshape(shape)


def _damaged(tensor: onnx.TensorProto, fault: object) -> PackagerError:
    return DamagedTensorError(f"tensor {tensor.name!r} is damaged: {fault}{_GET_AGAIN}")


def _check_packed(tensor: onnx.TensorProto, type_: TensorType, length: int) -> None:
    """Too many bytes are a fault too: an exporter that does not pack would give nonsense."""
    needed = packed_size(type_.size, type_.dtype)
    if type_.dtype.bits < 8 and length != needed:
        raise _damaged(tensor, f"it has {length} bytes, and {type_} packs into {needed}")


def _read_inline(tensor: onnx.TensorProto, type_: TensorType) -> np.ndarray:
    if type_.dtype.bits < 8:
        _check_packed(tensor, type_, len(tensor.raw_data or tensor.int32_data))
    try:
        return numpy_helper.to_array(tensor)
    except ValueError as error:  # its data does not fit its shape
        raise _damaged(tensor, error) from None


def _read_sparse(
    tensor: onnx.SparseTensorProto, type_: TensorType, model: Path | None, budget: FoldingBudget
) -> np.ndarray:
    values, indices = (read_tensor(t, model, budget) for t in (tensor.values, tensor.indices))
    extents = type_.shape if indices.ndim == 2 else (type_.size,)
    if (
        values.ndim != 1
        or indices.dtype.kind != "i"
        or indices.shape not in (values.shape, (values.size, len(type_.shape)))
        or not ((indices >= 0) & (indices < np.array(extents))).all()
    ):
        raise _damaged(tensor.values, "its indices do not fit its values and its shape")
    budget.demand(type_.nbytes, f"the sparse tensor {tensor.values.name!r}")
    dense = np.zeros(extents, values.dtype)
    dense[tuple(indices.T) if indices.ndim == 2 else indices] = values
    return dense.reshape(type_.shape)


def _read_external(tensor: onnx.TensorProto, type_: TensorType, model: Path | None) -> np.ndarray:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    if model is None:
        raise PackagerError(
            f"the model's weights are in {escape(location)}, which a ModelProto cannot locate\n"
            "  pass the model's path instead, or load it with its external data"
        )
    real, shown = data_file(model, location), model.parent / escape(location)
    needed = packed_size(type_.size, type_.dtype)
    try:
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", needed))
        _check_packed(tensor, type_, length)
    except ValueError:
        offset = length = -1
    if offset < 0 or length < needed:
        raise _damaged(tensor, f"its place in {escape(location)} does not fit its shape")
    try:
        with real.open("rb") as file:
            refuse_lfs_pointer(shown, file.read(HEAD_BYTES))
            if os.fstat(file.fileno()).st_size >= offset + length:
                file.seek(offset)
                data = np.fromfile(file, np.uint8, needed)
                if data.size == needed:
                    if type_.dtype.bits < 8:
                        data = unpack_bits(data, type_.dtype, type_.size)
                    return data.view(type_.dtype.numpy).reshape(type_.shape)
    except OSError as error:
        raise unreadable(model, location, error) from None
    raise PackagerError(f"{shown} is truncated: it ends before the model's weights do{_GET_AGAIN}")
