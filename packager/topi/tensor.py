"""What definitions are made of: tensors whose elements are expressions of their position."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, final

import numpy as np

from packager.errors import PackagerError
from packager.ir import sizes
from packager.ir.dtype import DType
from packager.ir.graph import TensorType
from packager.ir.limits import TABLE
from packager.kernel import access
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr, Index
from packager.kernel.memory import Buffer, MemorySpace, View

Position: TypeAlias = tuple[Expr, ...]
# check(condition, reason) is the condition, and fails the run where that is false.
Check: TypeAlias = Callable[[Expr, str], Expr]

# Entries. A table costs the build about 100 bytes each, so a kernel computes a longer one's itself.
LONGEST_TABLE = 1 << 18


class OperatorError(PackagerError):
    """A definition refuses its inputs or attributes. The importer adds the node's name."""


@final
class Tensor:
    def __init__(self, type_: TensorType, element: Callable[[Position], Expr]) -> None:
        self.type, self.dtype, self.shape = type_, type_.dtype, type_.shape
        self.rank, self.size = len(type_.shape), type_.size
        self._element = element
        # Asking twice gives the very same expression, so that diamonds stay linear in size.
        self._elements: dict[Position, Expr] = {}

    def normalized(self, position: Sequence[Index]) -> Position:
        """Any index along an axis of size 1 means its one element, which is how to broadcast."""
        pairs = zip(position, self.shape, strict=True)
        return tuple(e.index(i if sizes.upper(extent) > 1 else 0) for i, extent in pairs)

    def stored(self, position: Sequence[Index]) -> Expr:
        """An element, in the tensor's own type."""
        key = self.normalized(position)
        if key not in self._elements:
            self._elements[key] = self._element(key) if self.size else e.const(0, self.dtype)
        return self._elements[key]

    def __getitem__(self, position: Sequence[Index] | Index) -> Expr:
        """An element to compute with: half and narrow types come widened."""
        indices = position if isinstance(position, Sequence) else (position,)
        return e.cast(self.stored(indices), self.dtype.arithmetic)

    def broadcast(self, position: Sequence[Index]) -> Expr:
        """The element that numpy's broadcasting pairs with a position in a larger tensor."""
        return self[position[len(position) - self.rank :]]

    def axis(self, axis: int) -> int:
        return normalize_axis(axis, self.rank)


@dataclass(frozen=True)
class Routine:
    """The definition of an operator that is no expression of its output's position.

    `write(k, outputs)` writes the kernel with the tools in `routine.py`. It is given only the
    outputs that the node has, and only if one of them is not empty.
    """

    types: tuple[TensorType, ...]
    write: Callable[[Kernel, Sequence[View]], None]


def compute(shape: Sequence[int], dtype: DType, element: Callable[..., Expr]) -> Tensor:
    """The tensor whose elements are `element(*position)`, converted to `dtype`."""
    for extent in shape:
        if not sizes.is_sure(extent >= 0):
            require(extent >= 0, f"its output would have the shape {list(shape)}")
    type_ = TensorType(dtype, tuple(n if isinstance(n, sizes.Dim) else int(n) for n in shape))
    return Tensor(type_, lambda position: e.cast(element(*position), dtype))


def from_view(view: View) -> Tensor:
    type_ = TensorType(view.buffer.dtype, view.shape)
    return Tensor(type_, lambda position: access.load(view.buffer, view.offset(position)))


def from_packed_view(view: View, dtype: DType) -> Tensor:
    """Elements of under a byte, as `pack_bits` leaves them in a buffer of bytes."""

    def element(position: Position) -> Expr:
        offset, count = view.offset(position), 8 // dtype.bits
        # In words, since few processors shift each byte of a vector by a count of its own.
        word = e.cast(access.load(view.buffer, offset // count), DType.UINT32)
        code = word >> e.cast(offset % count * dtype.bits, DType.UINT32) & (1 << dtype.bits) - 1
        return e.bitcast(e.cast(code, DType.UINT8), dtype)

    return Tensor(TensorType(dtype, view.shape), element)


def table(data: np.ndarray) -> Tensor:
    """A small array that a definition works out at build time."""
    buffer = Buffer(DType.of(data), MemorySpace.TABLE, data=data.flatten())
    return from_view(View.dense(buffer, data.shape))


def require_tabled(length: int) -> None:
    """Call this before working out a table of so many entries."""
    TABLE.check(length, "it needs a table of {} entries")


def require(condition: object, reason: str) -> None:
    """A comparison of ranged sizes that only a run can decide is checked before each run."""
    if not sizes.demand(condition, reason):
        raise OperatorError(reason)


def require_equal(a: Sequence[int], b: Sequence[int], reason: str) -> None:
    """Of two shapes, which may be ranged."""
    require(len(a) == len(b), reason)
    for x, y in zip(a, b, strict=True):
        require(sizes.equal(x, y), reason)


def require_one_of(name: str, value: object, choices: Iterable[object]) -> None:
    """For an attribute that names one of a few things."""
    known = list(choices)
    way_out = f"use one of: {', '.join(map(str, known))}"
    require(value in known, f"its {name} {value!r} is unknown\n  {way_out}")


def normalize_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def broadcast_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
    result = []
    for extents in zip(*padded, strict=True):
        long = sorted(dict.fromkeys(n for n in extents if n != 1), key=_looseness)
        first, *others = long or [1]
        for other in others:
            texts = " and ".join(str(list(shape)) for shape in shapes)
            require(_matches(first, other), f"the shapes {texts} do not broadcast")
        result.append(first)
    return tuple(result)


def _looseness(extent: int) -> tuple[bool, bool]:
    """Of extents that must be equal, the result takes the one with the tightest kind of bound."""
    return sizes.is_ranged(extent), not any(each.joint for each in sizes.measured_in(extent))


def _matches(first: int, other: int) -> object:
    """An extent broadcasts only if it is 1 at every size.

    Against a fixed extent, a ranged one is first narrowed to that or 1, which may leave only 1.
    """
    dimensions = sizes.dimensions_in(other)
    can_narrow = len(dimensions) == 1 and dimensions[0].allowed is not None
    if can_narrow and not (sizes.is_ranged(first) or sizes.measured_in(other)):
        either = sizes.equal((other - first) * (other - 1), 0)
        if not sizes.is_sure(either):
            return either
    return sizes.equal(first, other)


def placed(position: Sequence[Index], axes: Sequence[int], values: Sequence[Index]) -> Position:
    """`position` with other indices along `axes`."""
    changed = dict(zip(axes, values, strict=True))
    return tuple(e.index(changed.get(axis, i)) for axis, i in enumerate(position))
