"""Checks a run's arrays in host memory."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from packager.errors import RequestError, quote
from packager.runtime.ranges import shape_text
from packager.runtime.signature import TensorInfo, buffer_elements, check_shape, layout_hint

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


class OutputIndex:
    """A run's output buffers by address, so that no input is compared with all of them."""

    def __init__(self, buffers: Mapping[str, object]) -> None:
        self._buffers = buffers

    def overlapping(self, array: np.ndarray) -> str | None:
        """The name of one that shares memory with the array."""
        start, end = _byte_bounds(array)
        extents = self._extents
        # Their ends rise too, unless they overlap each other, which the library refuses.
        for at in range(bisect_right(extents, start, key=lambda each: each[1]), len(extents)):
            first, _, name, buffer = extents[at]
            if first >= end:
                break
            if np.shares_memory(array, buffer):
                return name
        return None

    @cached_property
    def _extents(self) -> list[tuple[int, int, str, np.ndarray]]:
        return sorted(
            (*_byte_bounds(buffer), name, buffer)
            for name, buffer in self._buffers.items()
            if isinstance(buffer, np.ndarray) and buffer.size
        )


def input_array(info: TensorInfo, value: ArrayLike, outputs: OutputIndex) -> np.ndarray:
    """Return the value as a dense, aligned array, which is a copy only if it has to be."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise RequestError(
            f"input {quote(info.name)} is not an array: {error}\n  pass {_wanted(info)}"
        ) from None
    is_native = array.dtype == info.dtype
    # The other byte order holds the same values, so swapping it is no cast.
    if not is_native and (array.dtype.isnative or array.dtype.newbyteorder() != info.dtype):
        fix = f'convert it with .astype("{info.dtype}")'
        if not isinstance(value, np.ndarray):
            fix = f"pass {_wanted(info)}, not {type(value).__name__}"
        if hint := layout_hint(array.shape, info.shape):  # an image is often wrong in both ways
            fix += f"\n  {hint}"
        raise RequestError(
            f"input {quote(info.name)} has dtype {array.dtype}, expected {info.dtype}\n  {fix}"
        )
    check_shape(info, array.shape)
    flags = array.flags
    if is_native and flags.c_contiguous and flags.aligned:
        return array
    # The library checks for overlap too, but will see only the copy.
    if (name := outputs.overlapping(array)) is not None:
        raise RequestError(
            f"output {quote(name)} overlaps input {quote(info.name)}\n"
            "  give each output a buffer of its own"
        )
    return np.array(array, dtype=info.dtype, order="C")


def output_buffer(info: TensorInfo, buffer: object) -> np.ndarray:
    if not isinstance(buffer, np.ndarray):
        fault = f"is of type {type(buffer).__name__}"
    elif buffer.dtype != info.dtype:
        fault = f"has dtype {buffer.dtype}, expected {info.dtype}"
    elif info.max_elements is not None and buffer.size < buffer_elements(info):
        raise RequestError(
            f"the buffer for output {quote(info.name)} has {buffer.size} elements, and the data "
            f"may need {buffer_elements(info)}\n  pass an array of that size, or leave it out"
        )
    elif info.max_elements is None and buffer.shape != info.shape:
        fault = f"has shape {list(buffer.shape)}, expected {list(info.shape)}"
    elif not buffer.flags.writeable:
        fault = "is read-only"
    elif not buffer.flags.c_contiguous:
        fault = "is not C-contiguous"
    else:
        return buffer
    raise RequestError(
        f"the buffer for output {quote(info.name)} {fault}\n"
        f"  pass {_wanted(info)} that is writable and C-contiguous"
    )


def _byte_bounds(array: np.ndarray) -> tuple[int, int]:
    """numpy's own has no one home in the versions that the loader runs on."""
    spans = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    start = array.ctypes.data + sum(span for span in spans if span < 0)
    return start, start + sum(map(abs, spans)) + array.itemsize


def _wanted(info: TensorInfo) -> str:
    return f"a numpy array of dtype {info.dtype} and shape {shape_text(info.shape)}"
