"""Normalisations."""

from __future__ import annotations

from collections.abc import Sequence

from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.access import guard, reduce
from packager.kernel.expr import Expr
from packager.kernel.maths.power import power
from packager.topi.arguments import numbered_type, require_broadcast
from packager.topi.operators.moments import Moments
from packager.topi.operators.reductions import mean, norm
from packager.topi.registry import Kind, Trait, operator
from packager.topi.tensor import (
    Position,
    Tensor,
    compute,
    placed,
    require,
    require_equal,
)
from packager.topi.wide_sums import from_sum

TRAINING_BATCH_NORM = "TrainingBatchNormalization"


def _require_fit(x: Tensor, *parameters: Tensor | None) -> None:
    for parameter in filter(None, parameters):
        reason = f"its scale or bias {parameter.type} is larger than the input {x.type}"
        require_broadcast(parameter, x.shape, reason)


@operator("LayerNormalization", kind=Kind.REDUCTION)
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    b: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    """`stash_type` is the type of the statistics; the work is never less precise than x."""
    _require_fit(x, scale, b)
    axes = range(x.axis(axis), x.rank)
    moments = Moments(x, axes)
    centre, factor = mean(x, axes), moments.inverse_deviation(epsilon)
    unit = moments.centred(factor)

    def element(*i: Expr) -> Expr:
        gain = scale.broadcast(i)
        return unit[i] * gain if b is None else e.fma(unit[i], gain, b.broadcast(i))

    return (
        compute(x.shape, x.dtype, element),
        compute(centre.shape, numbered_type(stash_type), lambda *i: centre[i]),
        compute(factor.shape, numbered_type(stash_type), lambda *i: factor[i]),
    )


@operator("RMSNormalization", kind=Kind.REDUCTION)
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    """Only onnxruntime's forms of it have the second output."""
    _require_fit(x, scale)
    factor = Moments(x, range(x.axis(axis), x.rank), centres=False).inverse_deviation(epsilon)

    def element(*i: Expr) -> Expr:
        return e.cast(x[i] * factor[i], scale.dtype.arithmetic) * scale.broadcast(i)

    return (
        compute(x.shape, scale.dtype, element),
        compute(factor.shape, numbered_type(stash_type), lambda *i: factor[i]),
    )


@operator("InstanceNormalization", kind=Kind.REDUCTION)
def instance_normalization(x: Tensor, scale: Tensor, b: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    misfit = f"its scale and bias do not have one element for each channel of {x.type}"
    require(x.rank > 1, misfit)
    for parameter in (scale, b):
        require_equal(parameter.shape, x.shape[1:2], misfit)
    moments = Moments(x, range(2, x.rank))
    unit = moments.centred(moments.inverse_deviation(epsilon))
    return compute(x.shape, x.dtype, lambda *i: e.fma(unit[i], scale[i[1]], b[i[1]]))


@operator("MeanVarianceNormalization", kind=Kind.REDUCTION)
def mean_variance_normalization(
    x: Tensor,
    *,
    axes: Sequence[int] = (0, 2, 3),
    epsilon: float = 1e-9,
    across_channels: int = 0,
    normalize_variance: int = 1,
) -> Tensor:
    """The last two attributes are those of the experimental operator before opset 9."""
    over = sorted(set(map(x.axis, axes if axes and not across_channels else range(x.rank))))
    moments = Moments(x, over)
    factor = moments.of_variance(lambda v: 1 / (e.unary("sqrt", v) + epsilon), epsilon**2)
    result = moments.centred(factor if normalize_variance else None)
    return compute(x.shape, x.dtype, lambda *i: result[i])


@operator("LpNormalization", kind=Kind.REDUCTION)
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    length, real = norm(x, [x.axis(axis)], p, DType.FLOAT64), x.dtype.arithmetic

    def element(*i: Expr) -> Expr:
        # The length may not fit x's type, so an extreme one is scaled, and x with it.
        up = e.select(length[i] < 2.0**-64, 2.0**32, e.const(1, DType.FLOAT64))
        scale = e.select(length[i] > 2.0**64, 2.0**-32, up)
        ratio = x[i] * e.cast(scale, real) / e.cast(length[i] * scale, real)
        return e.select(e.equal(length[i], 0), 0, ratio)

    return compute(x.shape, x.dtype, element)


@operator("LRN", kind=Kind.STENCIL)
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    require(x.rank > 1, f"the input {x.type} has no channel axis")
    require(size > 0, "its size must be positive")

    def square_sums(x: Tensor) -> Tensor:
        def element(n: Expr, c: Expr, *place: Expr) -> Expr:
            def square(tap: Expr) -> Expr:
                channel = c + tap - (size - 1) // 2
                value = guard(e.within(channel, x.shape[1]), x[n, channel, *place], 0)
                return value * value

            return reduce("sum", [size], square)

        return compute(x.shape, x.dtype.arithmetic, element)

    def normalized(total: Expr, i: Position) -> Expr:
        energy = e.fma(total, alpha / size, bias)
        return e.cast(x[i], total.dtype) / power(energy, e.const(beta, DType.FLOAT64))

    return from_sum(x, size, square_sums, normalized, may_underflow=not bias, dtype=x.dtype)


def _statistics_axes(x: Tensor, spatial: int, parameters: Sequence[Tensor]) -> range:
    """The axes of `x` that a BatchNormalization's parameters vary along."""
    axes = range(1, min(2, x.rank) if spatial else x.rank)
    shape = tuple(x.shape[axis] for axis in axes) or (1,)
    for parameter in parameters:
        require_equal(parameter.shape, shape, f"its statistics do not fit {x.type}")
    return axes


@operator("BatchNormalization", kind=Kind.ELEMENTWISE, traits=Trait.WEIGHTS)
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
) -> Tensor:
    statistics = (scale, bias, mean, variance)
    kept = _statistics_axes(x, spatial, statistics)

    def element(*i: Expr) -> Expr:
        channel = [i[axis] for axis in kept] or [e.index(0)]
        s, b, m, v = (e.cast(t[channel], x.dtype.arithmetic) for t in statistics)
        return e.fma(x[i] - m, s / e.unary("sqrt", v + epsilon), b)

    return compute(x.shape, x.dtype, element)


@operator(TRAINING_BATCH_NORM, kind=Kind.REDUCTION)
def training_batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
) -> Sequence[Tensor]:
    """BatchNormalization on the batch's own statistics, which makes it a reduction.

    The last two outputs exist before opset 14. As in onnxruntime, `saved_var` is the inverse of
    the standard deviation.
    """
    kept = _statistics_axes(x, spatial, (scale, bias, running_mean, running_variance))
    over = [axis for axis in range(x.rank) if axis not in kept]
    moments = Moments(x, over)
    centre, variance = mean(x, over), moments.of_variance(lambda variance: variance)
    factor = moments.inverse_deviation(epsilon)
    unit = moments.centred(factor)

    def element(*i: Expr) -> Expr:
        channel = [i[axis] for axis in kept] or [e.index(0)]
        s, b = (e.cast(t[channel], x.dtype.arithmetic) for t in (scale, bias))
        return e.fma(unit[i], s, b)

    def statistic(current: Tensor, running: Tensor | None = None) -> Tensor:
        def entry(*channel: Expr) -> Expr:
            new = current[placed([0] * x.rank, kept, channel[: len(kept)])]
            if running is None:
                return new
            old = running[channel]
            return e.fma(old, momentum, e.cast(new, old.dtype) * (1 - momentum))

        return compute(scale.shape, (running or x).dtype, entry)

    return (
        compute(x.shape, x.dtype, element),
        statistic(centre, running_mean),
        statistic(variance, running_variance),
        statistic(centre),
        statistic(factor),
    )
