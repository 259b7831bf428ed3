"""Index variables, and positions in tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.kernel.expr.core import (
    Expr,
    Index,
    divide_index,
    index,
    node,
    weighted_sum,
)


def variable(extent: Index, start: int = 0) -> Expr:
    """A fresh index variable that takes `extent` values. Only a lane's may be an expression."""
    most = _nonzero(extent.limit if isinstance(extent, Expr) else extent)
    fresh = Expr("var", DType.INDEX, payload=extent, bounds=(start, start + most - 1))
    fresh.free = frozenset((fresh,))
    return fresh


def _nonzero(extent: int) -> int:
    """A ranged one stays as it is: where it is zero, nothing that depends on it runs."""
    return extent if sizes.upper(extent) > 0 else 1


def axis(extent: int) -> Expr:
    """A variable over `range(extent)`, or zero where that is its only value."""
    return index(0) if extent == 1 else variable(extent)


def assumed_below(value: Expr, stop: int) -> Expr:
    """An index with a tighter bound, for code that runs only where the bound holds."""
    if sizes.is_sure(value.limit < stop) or value.low >= sizes.upper(stop):
        return value
    if value.low == stop - 1:
        return index(value.low)
    return node("assumed", DType.INDEX, (value,), stop, 1, (value.low, stop - 1))


def within(position: Expr, extent: int) -> Expr:
    return (position >= 0) & (position < extent)


def unravel(flat: Expr, shape: Sequence[int]) -> tuple[Expr, ...]:
    """The row-major position of element number `flat`."""
    position = []
    for extent in reversed(shape[1:]):
        flat, coordinate = divide_index(flat, _nonzero(extent))
        position.append(coordinate)
    if shape:
        position.append(index(0) if shape[0] == 1 else flat)
    return tuple(reversed(position))


def ravel(position: Sequence[Index], shape: Sequence[int]) -> Expr:
    """The inverse of `unravel`."""
    return weighted_sum((i, math.prod(shape[d + 1 :])) for d, i in enumerate(position))
