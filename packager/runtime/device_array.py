"""Reads other libraries' GPU arrays and streams."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from packager.errors import RequestError
from packager.runtime.signature import layout_hint, plain_dtype

_STREAM_ATTRIBUTES = ("cuda_stream", "handle", "ptr")  # PyTorch's, pycuda's and CuPy's
LEGACY_STREAM = 1  # CU_STREAM_LEGACY, since the C API takes 0 to mean no choice


class OnDevice(Protocol):
    @property
    def __cuda_array_interface__(self) -> Mapping[str, Any]: ...


@dataclass(frozen=True)
class DeviceArray:
    address: int
    stream: int | None  # whose queued work may still use the memory
    owner: object  # keeps the memory alive


def read_device_array(
    subject: str, value: object, dtype: np.dtype[Any], shape: tuple[int, ...], *, is_written: bool
) -> DeviceArray | None:
    """None unless `value` has `__cuda_array_interface__`. Refuses one that does not fit."""
    try:
        # PyTorch raises AttributeError for a tensor on the CPU, and others if it needs detaching.
        interface = getattr(value, "__cuda_array_interface__", None)
        if interface is None:
            return None
        fault = _fault(interface, dtype, shape, is_written)
        stream = interface.get("stream")
        array = DeviceArray(
            _pointer(interface["data"][0] or 0),
            None if stream is None else _pointer(stream) or LEGACY_STREAM,
            value,
        )
    except (LookupError, TypeError, ValueError, RuntimeError, AttributeError) as error:
        fault = f"has no usable __cuda_array_interface__ ({type(error).__name__}: {error})"
    if fault:
        raise RequestError(
            f"{subject} {fault}\n  on the GPU, pass a {'writable, ' if is_written else ''}"
            f"C-contiguous array of dtype {dtype} and shape {list(shape)}"
        )
    return array


def stream_handle(stream: object) -> int:
    """The value for packager_options, of None, a handle or a library's stream object."""
    if stream is None:
        return 0
    try:
        if describe := getattr(stream, "__cuda_stream__", None):
            _, handle = describe() if callable(describe) else describe
        else:
            found = (getattr(stream, name) for name in _STREAM_ATTRIBUTES if hasattr(stream, name))
            handle = next(found, stream)
        return _pointer(handle) or LEGACY_STREAM
    except (TypeError, ValueError):
        raise RequestError(
            f"{stream!r} is not a CUDA stream\n"
            "  give a stream of pycuda, PyTorch or CuPy, or its handle as an int"
        ) from None


def _pointer(value: Any) -> int:
    if isinstance(value, bool) or not 0 <= (number := operator.index(value)) < 2**64:
        raise ValueError(f"{value!r} is not an address")
    return number


def _fault(
    interface: Mapping[str, Any], dtype: np.dtype[Any], shape: tuple[int, ...], is_written: bool
) -> str | None:
    given = np.dtype(interface["typestr"])
    if given not in (dtype, plain_dtype(dtype)):
        return f"has dtype {given}, expected {dtype}"
    if (found := tuple(interface["shape"])) != shape:
        hint = None if is_written else layout_hint(found, shape)
        return f"has shape {list(found)}, expected {list(shape)}" + (f"\n  {hint}" if hint else "")
    if not _is_dense(interface.get("strides"), shape, dtype.itemsize):
        return "is not C-contiguous"
    if interface.get("mask") is not None:
        return "has a mask"
    return "is read-only" if is_written and interface["data"][1] else None


def _is_dense(strides: tuple[int, ...] | None, shape: tuple[int, ...], step: int) -> bool:
    if strides is None or 0 in shape:
        return True
    for stride, size in zip(reversed(strides), reversed(shape), strict=True):
        if size > 1 and stride != step:
            return False
        step *= size
    return True
