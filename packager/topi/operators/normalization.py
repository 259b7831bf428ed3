"""Normalisations."""

from __future__ import annotations

from collections.abc import Sequence

from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.access import guard, reduce
from packager.kernel.expr import Expr
from packager.kernel.maths.power import power
from packager.topi.arguments import numbered_type
from packager.topi.operators.reductions import mean, norm
from packager.topi.registry import Kind, operator
from packager.topi.tensor import (
    Position,
    Tensor,
    broadcast_shape,
    compute,
    placed,
    require,
)

TRAINING_BATCH_NORM = "TrainingBatchNormalization"


def _centred(x: Tensor, axes: Sequence[int]) -> Tensor:
    """x less its mean. Going by way of the first element keeps a large mean from costing digits."""

    def offset(i: Position) -> Expr:
        return x[i] - x[placed(i, axes, [0] * len(axes))]

    centre = mean(x, axes, offset)
    return compute(x.shape, x.dtype.arithmetic, lambda *i: offset(i) - centre[i])


def _mean_square(x: Tensor, axes: Sequence[int]) -> Tensor:
    return mean(x, axes, lambda i: x[i] * x[i])


def _inverse_rms(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    square = _mean_square(x, axes)
    return compute(square.shape, square.dtype, lambda *i: 1 / e.unary("sqrt", square[i] + epsilon))


def _require_fit(x: Tensor, *parameters: Tensor | None) -> None:
    for parameter in filter(None, parameters):
        fits = broadcast_shape(parameter.shape, x.shape) == x.shape
        require(fits, f"its scale or bias {parameter.type} is larger than the input {x.type}")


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
    centred = _centred(x, axes)
    centre, factor = mean(x, axes, x.__getitem__), _inverse_rms(centred, axes, epsilon)

    def element(*i: Expr) -> Expr:
        unit, gain = centred[i] * factor[i], scale.broadcast(i)
        return unit * gain if b is None else e.fma(unit, gain, b.broadcast(i))

    return (
        compute(x.shape, x.dtype, element),
        compute(centre.shape, numbered_type(stash_type), lambda *i: centre[i]),
        compute(factor.shape, numbered_type(stash_type), lambda *i: factor[i]),
    )


@operator("RMSNormalization", kind=Kind.REDUCTION)
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    _require_fit(x, scale)
    factor = _inverse_rms(x, range(x.axis(axis), x.rank), epsilon)
    return compute(
        x.shape,
        scale.dtype,
        lambda *i: e.cast(x[i] * factor[i], scale.dtype.arithmetic) * scale.broadcast(i),
    )


@operator("InstanceNormalization", kind=Kind.REDUCTION)
def instance_normalization(x: Tensor, scale: Tensor, b: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    require(
        x.rank > 1 and scale.shape == b.shape == x.shape[1:2],
        f"its scale and bias do not have one element for each channel of {x.type}",
    )
    axes = range(2, x.rank)
    centred = _centred(x, axes)
    factor = _inverse_rms(centred, axes, epsilon)
    return compute(x.shape, x.dtype, lambda *i: e.fma(centred[i], factor[i] * scale[i[1]], b[i[1]]))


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
    centred = _centred(x, over)
    if not normalize_variance:
        return compute(x.shape, x.dtype, lambda *i: centred[i])
    variance = _mean_square(centred, over)
    return compute(
        x.shape, x.dtype, lambda *i: centred[i] / (e.unary("sqrt", variance[i]) + epsilon)
    )


@operator("LpNormalization", kind=Kind.REDUCTION)
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    length = norm(x, [x.axis(axis)], p)
    return compute(
        x.shape, x.dtype, lambda *i: e.select(e.equal(length[i], 0), 0, x[i] / length[i])
    )


@operator("LRN", kind=Kind.STENCIL)
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    require(x.rank > 1, f"the input {x.type} has no channel axis")
    require(size > 0, "its size must be positive")

    def element(n: Expr, c: Expr, *place: Expr) -> Expr:
        def square(tap: Expr) -> Expr:
            channel = c + tap - (size - 1) // 2
            value = guard(e.within(channel, x.shape[1]), x[n, channel, *place], 0)
            return value * value

        energy = e.fma(reduce("sum", [size], square), alpha / size, bias)
        return x[n, c, *place] / power(energy, e.const(beta, DType.FLOAT64))

    return compute(x.shape, x.dtype, element)


def _statistics_axes(x: Tensor, spatial: int, parameters: Sequence[Tensor]) -> range:
    """The axes of `x` that a BatchNormalization's parameters lie along."""
    axes = range(1, min(2, x.rank) if spatial else x.rank)
    shape = tuple(x.shape[axis] for axis in axes) or (1,)
    require(all(t.shape == shape for t in parameters), f"its statistics do not fit {x.type}")
    return axes


@operator("BatchNormalization", kind=Kind.ELEMENTWISE)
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
    centred = _centred(x, over)
    centre, variance = mean(x, over, x.__getitem__), _mean_square(centred, over)
    factor = compute(
        variance.shape, variance.dtype, lambda *i: 1 / e.unary("sqrt", variance[i] + epsilon)
    )

    def element(*i: Expr) -> Expr:
        channel = [i[axis] for axis in kept] or [e.index(0)]
        s, b = (e.cast(t[channel], x.dtype.arithmetic) for t in (scale, bias))
        return e.fma(centred[i], factor[i] * s, b)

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
