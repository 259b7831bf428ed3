"""The statistics that normalisations share, right for inputs of any magnitude."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.topi.operators.reductions import summed, term_count
from packager.topi.tensor import Position, Tensor, compute, placed
from packager.topi.wide_sums import SMALLEST_SAFE_SUM, from_sum


class Moments:
    """Of x over `axes`. Sums go by way of the first element, so a large mean costs no digits."""

    def __init__(self, x: Tensor, axes: Sequence[int], *, centres: bool = True) -> None:
        self._x, self._axes, self._centres = x, axes, centres
        self._count = term_count(x, axes)
        self._offset_sums: dict[DType, Tensor] = {}  # of x and its float64 copy: each added once

    def mean(self) -> Tensor:
        """In float64, which holds what a large mean's rounding would lose."""

        def finish(total: Expr, i: Position) -> Expr:
            first, offset = (e.cast(v, DType.FLOAT64) for v in (self._first(self._x, i), total))
            return first + offset / self._count

        return from_sum(self._x, self._count, self._offset_sum, finish, dtype=DType.FLOAT64)

    def of_variance(
        self, finish: Callable[[Expr], Expr], floor: float = 0, dtype: DType | None = None
    ) -> Tensor:
        """A function of the mean square, to which a variance far below `floor` is as zero."""
        return from_sum(
            self._x,
            self._count,
            self._square_sum,
            lambda total, _: finish(total / self._count),
            may_underflow=floor < SMALLEST_SAFE_SUM,
            dtype=dtype,
        )

    def inverse_deviation(self, epsilon: float) -> Tensor:
        return self.of_variance(lambda variance: 1 / e.unary("sqrt", variance + epsilon), epsilon)

    def centred(self, factor: Tensor | None = None) -> Tensor:
        """x less its mean, times `factor`. By halves, which fit where the difference may not."""
        x, count = self._x, self._count
        half_offset = from_sum(x, count, self._offset_sum, lambda total, _: total / (2 * count))

        def element(*i: Expr) -> Expr:
            half = e.fma(x[i], 0.5, self._first(x, i) * -0.5) - half_offset[i]
            return half * (2 if factor is None else factor[i] * 2)

        return compute(x.shape, x.dtype.arithmetic, element)

    def _first(self, x: Tensor, i: Position) -> Expr:
        return x[placed(i, self._axes, [0] * len(self._axes))]

    def _offset_sum(self, x: Tensor) -> Tensor:
        total = summed(x, self._axes, lambda i: x[i] - self._first(x, i))
        return self._offset_sums.setdefault(x.dtype, total)

    def _square_sum(self, x: Tensor) -> Tensor:
        def square(i: Position) -> Expr:
            value = x[i]
            if self._centres:
                value = value - self._first(x, i) - self._offset_sum(x)[i] / self._count
            return value * value

        return summed(x, self._axes, square)
