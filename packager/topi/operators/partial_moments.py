"""Not ONNX's: the steps in which threads share the statistics of a large normalisation.

A tensor of moments is float64, with a mean and a variance along its last axis.
"""

from __future__ import annotations

from collections.abc import Sequence

from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.topi.operators.moments import Moments
from packager.topi.operators.reductions import mean
from packager.topi.registry import Kind, operator
from packager.topi.tensor import Tensor, compute

ROW_MOMENTS, CHANNEL_MOMENTS = "RowMoments", "ChannelMoments"
NORMALIZING_TERMS = "NormalizingTerms"


def _stacked(centre: Tensor, variance: Tensor, kept: int) -> Tensor:
    """In one tensor, so that both come from one visit to the input."""

    def element(*i: Expr) -> Expr:
        at = (*i[:-1], *[e.index(0)] * (centre.rank - kept))
        return e.select(i[-1] > 0, variance[at], centre[at])

    return compute((*centre.shape[:kept], 2), DType.FLOAT64, element)


def _merged(centres: Tensor, variances: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the variance of equal parts together."""
    moments = Moments(centres, axes)
    between, within = moments.of_variance(lambda variance: variance), mean(variances, axes)
    return moments.mean(), compute(within.shape, DType.FLOAT64, lambda *i: between[i] + within[i])


@operator(ROW_MOMENTS, kind=Kind.REDUCTION)
def row_moments(x: Tensor, *, axis: int, epsilon: float = 1e-5) -> Tensor:
    """A row is all the axes from `axis` on."""
    moments = Moments(x, range(axis, x.rank))
    variance = moments.of_variance(lambda variance: variance, epsilon, DType.FLOAT64)
    return _stacked(moments.mean(), variance, axis)


@operator(CHANNEL_MOMENTS, kind=Kind.REDUCTION)
def channel_moments(rows: Tensor) -> Tensor:
    parts = (compute(rows.shape[:-1], rows.dtype, lambda *i, n=n: rows[*i, n]) for n in (0, 1))
    return _stacked(*_merged(next(parts), next(parts), range(2, rows.rank - 1)), 2)


@operator(NORMALIZING_TERMS, kind=Kind.REDUCTION)
def normalizing_terms(
    channels: Tensor, scale: Tensor, b: Tensor, *, rank: int, epsilon: float = 1e-5
) -> tuple[Tensor, Tensor, Tensor]:
    """For `(x / 2 - middle) * gain + shift`: halves fit where the difference may not.

    `scale` and `b` have an element for each group of channels that is normalised together.
    """
    (batch, count, _), (groups,) = channels.shape, scale.shape
    width = count // groups

    def members(n: int) -> Tensor:
        return compute(
            (batch, count, width),
            channels.dtype,
            lambda image, c, member: channels[image, c // width * width + member, n],
        )

    centre, variance = _merged(members(0), members(1), [2])

    def middle(n: Expr, c: Expr, *_: Expr) -> Expr:
        return e.cast(centre[n, c, 0] / 2, DType.FLOAT32)

    def gain(n: Expr, c: Expr, *_: Expr) -> Expr:
        deviation = e.unary("sqrt", variance[n, c, 0] + epsilon)
        return e.cast(scale[c // width], DType.FLOAT64) * 2 / deviation

    def shift(n: Expr, c: Expr, *_: Expr) -> Expr:
        lost = centre[n, c, 0] / 2 - e.cast(middle(n, c), DType.FLOAT64)
        return e.cast(b[c // width], DType.FLOAT64) - lost * gain(n, c)

    shape = (batch, count, *[1] * (rank - 2))
    first, second, third = (compute(shape, DType.FLOAT32, term) for term in (middle, gain, shift))
    return first, second, third
