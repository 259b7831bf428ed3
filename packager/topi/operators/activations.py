"""Activation functions."""

from __future__ import annotations

import math

from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.kernel.maths import mathlib
from packager.topi.operators.arithmetic import as_float
from packager.topi.registry import Trait, elementwise
from packager.topi.tensor import require_one_of


@elementwise("Relu")
def relu(x: Expr) -> Expr:
    return e.maximum(x, 0)


@elementwise("LeakyRelu")
def leaky_relu(x: Expr, *, alpha: float = 0.01) -> Expr:
    return e.select(x < 0, x * alpha, x)


@elementwise("PRelu", traits=Trait.BROADCASTS)
def parametric_relu(x: Expr, slope: Expr) -> Expr:
    return e.select(x < 0, x * slope, x)


@elementwise("ThresholdedRelu")
def thresholded_relu(x: Expr, *, alpha: float = 1.0) -> Expr:
    return e.select(x > alpha, x, 0)


@elementwise("Shrink")
def shrink(x: Expr, *, bias: float = 0.0, lambd: float = 0.5) -> Expr:
    x = as_float(x)
    return e.select(x < -lambd, x + bias, e.select(x > lambd, x - bias, 0))


@elementwise("Clip", traits=Trait.BROADCASTS)
def clip(
    x: Expr, min: Expr | None = None, max: Expr | None = None, *, infinity: float | None = None
) -> Expr:
    """`infinity` is not ONNX's: it is what one becomes on a side that has no bound."""
    for bound, sign in ((min, -1), (max, 1)):
        if bound is None and infinity is not None:
            x = e.select(e.equal(x, sign * math.inf), sign * infinity, x)
    x = x if min is None else e.maximum(x, min)
    return x if max is None else e.minimum(x, max)


@elementwise("Sigmoid")
def sigmoid(x: Expr) -> Expr:
    return mathlib.sigmoid(x)


@elementwise("HardSigmoid")
def hard_sigmoid(x: Expr, *, alpha: float = 0.2, beta: float = 0.5) -> Expr:
    return e.clamp(e.fma(x, alpha, beta), 0, 1)


@elementwise("HardSwish")
def hard_swish(x: Expr) -> Expr:
    return x * hard_sigmoid(x, alpha=1 / 6, beta=0.5)


@elementwise("Swish")
def swish(x: Expr, *, alpha: float = 1.0) -> Expr:
    return x * mathlib.sigmoid(x * alpha)


@elementwise("Elu")
def elu(x: Expr, *, alpha: float = 1.0) -> Expr:
    return e.select(x < 0, mathlib.bounded_expm1(x) * alpha, x)


@elementwise("Selu")
def selu(x: Expr, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Expr:
    return elu(x, alpha=alpha) * gamma


@elementwise("Celu")
def celu(x: Expr, *, alpha: float = 1.0) -> Expr:
    expm1 = mathlib.bounded_expm1 if alpha > 0 else mathlib.expm1
    return e.select(x < 0, expm1(x / alpha) * alpha, x)


@elementwise("Softplus")
def softplus(x: Expr) -> Expr:
    return mathlib.softplus(x)


@elementwise("ParametricSoftplus")
def parametric_softplus(x: Expr, *, alpha: float, beta: float) -> Expr:
    return mathlib.softplus(x * beta) * alpha


@elementwise("ScaledTanh")
def scaled_tanh(x: Expr, *, alpha: float, beta: float) -> Expr:
    return mathlib.tanh(x * beta) * alpha


@elementwise("Softsign")
def softsign(x: Expr) -> Expr:
    return x / (1 + abs(x))


@elementwise("Mish")
def mish(x: Expr) -> Expr:
    """tanh(softplus(x)) is a ratio of quadratics in exp(x), and is one from 20 on."""
    grown = mathlib.flushed_exp(e.minimum(x, 20))
    quadratic = grown * (grown + 2)
    return x * (quadratic / (quadratic + 2))


def _tanh_gelu(x: Expr) -> Expr:
    """(1 + tanh(u)) / 2 is sigmoid(2 u), which is shorter and does not cancel."""
    slope = 2 * math.sqrt(2 / math.pi)
    return x * mathlib.sigmoid(x * e.fma(x * x, slope * 0.044715, slope))


@elementwise("Gelu")
def gelu(x: Expr, *, approximate: str = "none") -> Expr:
    forms = {"none": mathlib.gelu, "tanh": _tanh_gelu}
    require_one_of("approximate", approximate, forms)
    return forms[approximate](x)
