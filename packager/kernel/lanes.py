"""Moves values between the lanes of vectors."""

from __future__ import annotations

from collections.abc import Sequence

from packager.ir.dtype import DType
from packager.kernel import access
from packager.kernel import expr as e
from packager.kernel.expr import Expr


def lanes_of(vector: Expr) -> list[Expr]:
    if vector.lanes == 1:
        return [vector]
    return [e.shuffle(vector, vector, [lane]) for lane in range(vector.lanes)]


def packed(scalars: Sequence[Expr]) -> Expr:
    """The inverse of `lanes_of`."""
    if len(scalars) == 1:
        return scalars[0]
    return e.node("pack", scalars[0].dtype, tuple(scalars), lanes=len(scalars))


def any_lane(mask: Expr) -> Expr:
    return e.node("any", DType.BOOL, (mask,))


def fold_lanes(kind: str, vector: Expr) -> Expr:
    """A horizontal reduction of a vector's lanes, pairwise."""
    while vector.lanes > 1:
        half = vector.lanes // 2
        low, high = (e.shuffle(vector, vector, range(start, start + half)) for start in (0, half))
        vector = access.COMBINE[kind](low, high)
    return vector


def transpose(rows: Sequence[Expr]) -> list[Expr]:
    """Transpose vectors in registers: one short vector for each lane, padded to a power of two."""
    size, lanes = 1 << (len(rows) - 1).bit_length(), rows[0].lanes
    squares = [*rows, *[rows[-1]] * (size - len(rows))]  # side by side
    step = 1
    while step < size:
        # Swap the two off-diagonal blocks of each square whose side is 2 * step.
        upper = [lanes + i - step if i & step else i for i in range(lanes)]
        lower = [lanes + i if i & step else i + step for i in range(lanes)]
        for row in range(size):
            if not row & step:
                a, b = squares[row], squares[row + step]
                squares[row], squares[row + step] = e.shuffle(a, b, upper), e.shuffle(a, b, lower)
        step *= 2
    starts = range(0, lanes, size)
    return [e.shuffle(v, v, range(start, start + size)) for start in starts for v in squares]
