"""Views of other libraries' tensors, by DLPack."""

from __future__ import annotations

import ctypes
import struct
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np

from packager.errors import RequestError, quote
from packager.runtime.device_array import LEGACY_STREAM
from packager.runtime.signature import TensorInfo, plain_dtype

_CUDA_DEVICES = (2, 13)  # kDLCUDA and kDLCUDAManaged
_HOST_DEVICES = (1, 3, 11)  # kDLCPU, and memory that CUDA or ROCm has pinned
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_WHOLE_NAMES = {  # by kind and bits
    (6, 8): "bool",
    (10, 8): "float8_e4m3fn",
    (11, 8): "float8_e4m3fnuz",
    (12, 8): "float8_e5m2",
    (13, 8): "float8_e5m2fnuz",
    (14, 8): "float8_e8m0fnu",
}
_VERSION = (1, 0)
_READ_ONLY, _IS_COPY = 1, 2
_VERSIONED = struct.Struct("IIPPQ")  # what precedes the tensor in a DLManagedTensorVersioned
_TENSOR = struct.Struct("PiiiBBHPPQ")
_EXPORT_ERRORS = (BufferError, RuntimeError, TypeError, ValueError)

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class SupportsDLPack(Protocol):
    def __dlpack__(self) -> object: ...


def view_of(role: str, info: TensorInfo, tensor: Any, stream: int | None) -> Any:
    """The tensor's own memory, as a numpy array or as an object with `__cuda_array_interface__`.

    `stream` is the one that will use a tensor on the GPU, and None for a model on the CPU.
    A tensor that DLPack cannot give comes back as it is, if a run has another way to take it.
    """
    is_input = role == "input"
    if hasattr(tensor, "is_neg") and tensor.is_neg():  # PyTorch would export it without the sign
        raise RequestError(
            f"{role} {quote(info.name)} has a pending negation\n  call .resolve_neg() on it"
        )
    has_gpu = stream is not None
    if not (has_gpu and _is_on_cuda(tensor)):
        stream = None  # a producer refuses one for host memory
        if has_gpu and _has_cuda_interface(tensor):
            return tensor
        # numpy knows neither bfloat16 nor a GPU, and makes older producers' views read-only.
        with suppress(*_EXPORT_ERRORS):
            array = np.from_dlpack(tensor) if is_input else np.from_dlpack(tensor, copy=False)
            if array.dtype == info.dtype and (is_input or array.flags.writeable):
                return array
    subject = f"{role} {quote(info.name)}"
    try:
        view = _read(subject, info.dtype, _export(tensor, stream), stream, is_written=not is_input)
    except _EXPORT_ERRORS as error:
        if (is_input and hasattr(tensor, "__array__")) or (has_gpu and _has_cuda_interface(tensor)):
            return tensor
        raise RequestError(
            f"{subject} cannot be shared by DLPack: {error}\n  pass a numpy array instead"
        ) from None
    is_beyond_reach = not (has_gpu or isinstance(view, np.ndarray))
    return tensor if is_beyond_reach and is_input and hasattr(tensor, "__array__") else view


def _is_on_cuda(tensor: Any) -> bool:
    with suppress(AttributeError, *_EXPORT_ERRORS):
        return tensor.__dlpack_device__()[0] in _CUDA_DEVICES
    return False


def _has_cuda_interface(tensor: Any) -> bool:
    with suppress(*_EXPORT_ERRORS):
        return hasattr(tensor, "__cuda_array_interface__")
    return False


def _export(tensor: Any, stream: int | None) -> object:
    """The producer makes `stream` wait for its work. PyTorch orders nothing unless it gets one."""
    options = {} if stream is None else {"stream": stream}
    try:
        return tensor.__dlpack__(max_version=_VERSION, **options)
    except TypeError:  # a producer from before DLPack 1.0
        return tensor.__dlpack__(**options)


def _read(
    subject: str, dtype: np.dtype[Any], capsule: object, stream: int | None, *, is_written: bool
) -> Any:
    """The view holds the capsule, which frees the tensor with itself, as nobody has renamed it."""
    name, flags = _capsule_name(capsule), 0
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor_versioned":
        major, *_, flags = _VERSIONED.unpack(ctypes.string_at(address, _VERSIONED.size))
        if major != _VERSION[0]:
            raise BufferError(f"it is of version {major}")
        address += _VERSIONED.size
    elif name != b"dltensor":
        raise BufferError(f"its capsule is named {name!r}")
    data, device, _, ndim, kind, bits, lanes, shape_at, strides_at, offset = _TENSOR.unpack(
        ctypes.string_at(address, _TENSOR.size)
    )
    if is_written and flags & _IS_COPY:
        raise BufferError("it gives only a copy")
    if device not in _HOST_DEVICES + _CUDA_DEVICES:
        raise BufferError(f"it is on a device of type {device}")
    if bits < 8:
        raise BufferError("its elements are packed, and a model takes one to a byte")
    if (given := _dtype_name(kind, bits, lanes)) != dtype.name:
        raise RequestError(
            f"{subject} has dtype {given}, expected {dtype}\n  convert it to {dtype} first"
        )
    shape = _integers(shape_at, ndim)
    strides = _integers(strides_at, ndim) if strides_at else None
    interface = {
        "version": 3,
        "data": (data + offset, bool(flags & _READ_ONLY)),
        "typestr": plain_dtype(dtype).str,
        "shape": shape,
        "strides": strides and tuple(stride * dtype.itemsize for stride in strides),
    }
    if device in _CUDA_DEVICES:
        interface["stream"] = stream or LEGACY_STREAM  # which DLPack means by no stream
        return SimpleNamespace(__cuda_array_interface__=interface, capsule=capsule)
    if 0 in shape:  # then it need have no address, and numpy wants one
        return np.empty(shape, dtype)
    interface["descr"] = [("", interface["typestr"])]  # numpy 2.1.0 crashes on V2 without it
    return np.asarray(SimpleNamespace(__array_interface__=interface, capsule=capsule)).view(dtype)


def _dtype_name(kind: int, bits: int, lanes: int) -> str:
    name = _WHOLE_NAMES.get((kind, bits), f"{_KINDS.get(kind, 'other')}{bits}")
    return name if lanes == 1 else f"{name}x{lanes}"


def _integers(address: int, count: int) -> tuple[int, ...]:
    return struct.unpack(f"{count}q", ctypes.string_at(address, 8 * count)) if count else ()
