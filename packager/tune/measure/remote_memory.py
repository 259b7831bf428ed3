"""Memory of another process or of a GPU, which `Bench` can treat as arrays of bytes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from packager.plan.arena import aligned


class _AddressSpace(Protocol):
    def read(self, address: int, size: int) -> np.ndarray: ...

    def write(self, address: int, content: np.ndarray) -> None: ...

    def copy(self, address: int, source: int, size: int) -> None: ...

    def fill(self, address: int, size: int, byte: int) -> None: ...


@dataclass(frozen=True)
class RemoteBuffer:
    space: _AddressSpace
    address: int
    size: int

    def __getitem__(self, part: slice) -> RemoteBuffer:
        span = range(self.size)[part]
        return RemoteBuffer(self.space, self.address + span.start, len(span))

    def __setitem__(self, part: slice, content: np.ndarray | RemoteBuffer) -> None:
        destination = self[part]
        assert destination.size == content.size
        if isinstance(content, RemoteBuffer):
            self.space.copy(destination.address, content.address, destination.size)
        else:
            self.space.write(destination.address, content)

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        return self.space.read(self.address, self.size)

    def fill(self, byte: int) -> None:
        self.space.fill(self.address, self.size, byte)


_Bytes = TypeVar("_Bytes", np.ndarray, RemoteBuffer)


def split_aligned(memory: _Bytes, sizes: Sequence[int]) -> list[_Bytes]:
    """Consecutive slices, each with an aligned start."""
    starts = itertools.accumulate(map(aligned, sizes), initial=0)
    return [memory[start : start + size] for start, size in zip(starts, sizes, strict=False)]


def upload(arrays: Sequence[np.ndarray], take: Callable[[int], RemoteBuffer]) -> list[RemoteBuffer]:
    """Copy the arrays into one buffer from `take`."""
    sizes = [array.size for array in arrays]
    copies = split_aligned(take(sum(map(aligned, sizes))), sizes)
    for copy, array in zip(copies, arrays, strict=True):
        copy[:] = array
    return copies
