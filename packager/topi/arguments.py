"""How definitions read their scalars, types and indices, and refuse those that do not fit."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.topi.tensor import Check, Tensor, broadcast_shape, require, require_equal


def require_all(conditions: Iterable[object], reason: str) -> None:
    """In place of `and`, which cannot join comparisons of ranged sizes."""
    for condition in conditions:
        require(condition, reason)


def require_elements(extents: Iterable[int], needed_by: Sequence[int], reason: str) -> None:
    """No extent may be zero, unless the shape `needed_by` is empty too."""
    for extent in extents:
        if sizes.lower(extent) <= 0 and extent not in needed_by:
            excuses = sum(sizes.indicator(sizes.equal(n, 0)) for n in needed_by)
            require(extent + excuses > 0, reason)


def require_broadcast(x: Tensor, shape: Sequence[int], reason: str) -> None:
    """`x` must broadcast to the shape."""
    require_equal(broadcast_shape(x.shape, shape), shape, reason)


def fixed(size: int) -> int:
    """A size that decides a rank or the form of a kernel. A ranged one is refused."""
    return int(size)


def sole_element(x: Tensor, what: str) -> Expr:
    """A scalar input, which exporters also write as a tensor of one element."""
    require(sizes.equal(x.size, 1), f"its {what} is {x.type}, not a single value")
    return x[(0,) * x.rank]


def sole_number(given: float | Sequence[float], what: str) -> int:
    """Likewise, for an integer that is known at build time or is a ranged size."""
    numbers = given if isinstance(given, Sequence) else (given,)
    require(len(numbers) == 1, f"its {what} is {list(numbers)}, not a single value")
    if isinstance(numbers[0], sizes.Dim):
        return numbers[0]
    require(math.isfinite(numbers[0]), f"its {what} is {numbers[0]}")
    return int(numbers[0])


def numbered_type(number: int) -> DType:
    """The type that an attribute names by ONNX's number."""
    known = {dtype.value: dtype for dtype in DType if dtype is not DType.INDEX}
    names = ", ".join(map(str, known.values()))
    require(number in known, f"ONNX's element type {number} is not supported, only {names}")
    return known[number]


def require_integers(indices: Tensor) -> None:
    require(indices.dtype.is_integer, f"its indices are {indices.dtype}, not integers")


def require_within_but_along(axis: int, indices: Tensor, x: Tensor) -> None:
    require_integers(indices)
    misfit = f"the indices {indices.type} do not fit the data {x.type}"
    require(indices.rank == x.rank, misfit)
    require_all((indices.shape[d] <= x.shape[d] for d in range(x.rank) if d != axis), misfit)


def checked_index(
    given: Expr, extent: int, check: Check, *, wraps: bool = True
) -> tuple[Expr, Expr]:
    """Whether an index from the data is valid, and the position, to be used only if it is.

    An invalid one fails the run. With `wraps`, a negative one counts from the end.
    """
    lowest = -extent if wraps else 0
    reason = f"an index is outside the range {lowest} to {extent - 1}"
    if given.op == "const":
        at = given.payload
        is_valid = e.within(e.index(at - lowest), extent - lowest)
        if is_valid.op == "const" and not is_valid.payload:
            return check(is_valid, reason), e.index(at % max(sizes.upper(extent), 1))
        return check(is_valid, reason), e.index(at + extent * (at < 0))
    wide = e.cast(given, DType.INT64)
    position = e.cast(e.select(wide < 0, wide + extent, wide) if wraps else wide, DType.INDEX)
    return check((wide >= lowest) & (wide < extent), reason), position


def checked_tuple(
    indices: Tensor, row: Sequence[Expr], extents: Sequence[int], check: Check
) -> tuple[Expr, list[Expr]]:
    """`checked_index` for a row of `indices` that holds one index for each of `extents`."""
    parts = [checked_index(indices[*row, n], extent, check) for n, extent in enumerate(extents)]
    return e.all_of(is_valid for is_valid, _ in parts), [at for _, at in parts]


def checked_length(given: Expr, longest: int, check: Check) -> tuple[Expr, Expr]:
    """`checked_index` for the length of a sequence."""
    wide = e.cast(given, DType.INT64)
    reason = f"a sequence length is outside the range 0 to {longest}"
    return check((wide >= 0) & (wide <= longest), reason), e.cast(wide, DType.INDEX)
