"""Lays out the params: packed, in the order of use, and each content once."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable

import numpy as np

from packager.ir.graph import Value
from packager.plan.arena import aligned
from packager.plan.plan import Param
from packager.plan.storage import KernelCall

_SPARE_BYTES = 96 << 20


def digest_of(array: np.ndarray) -> bytes:
    return hashlib.sha256(_bytes_of(array).data).digest()


def constant_bytes(values: Iterable[Value]) -> int:
    """Each array counts once."""
    return sum({id(v.data): v.data.nbytes for v in values if v.data is not None}.values())


def unpacked_bytes(calls: Iterable[KernelCall]) -> int:
    return constant_bytes(each.allocation.value for call in calls for each in call.placements)


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class PackedWeights:
    """Packing can make weights four times as large. So copies are kept only up to about the size
    of the model's own weights, and the others are packed again when they are written."""

    def __init__(self, unpacked_bytes: int) -> None:
        self.params: list[Param] = []
        self._offsets: dict[bytes, int] = {}
        self._room = unpacked_bytes + _SPARE_BYTES
        self.bytes_at: dict[int, int] = {}  # each param's size, by its offset
        self.size = 0  # bytes

    def add(self, array: np.ndarray, pack: Callable[[np.ndarray], np.ndarray]) -> int:
        """Returns the offset of the packed array, which is stored row-major."""
        data = _bytes_of(pack(array))
        digest = digest_of(data)
        if digest not in self._offsets:
            cost = 0 if np.may_share_memory(data, array) else data.nbytes
            if cost <= self._room:
                self._room -= cost
                self.params.append(Param(self.size, data))
            else:
                self.params.append(Param(self.size, lambda: _bytes_of(pack(array))))
            self._offsets[digest] = self.size
            self.bytes_at[self.size] = data.nbytes
            self.size = aligned(self.size + data.nbytes)
        return self._offsets[digest]
