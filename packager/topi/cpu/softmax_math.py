"""The steps of a softmax, shorter than the general functions since they know more."""

from __future__ import annotations

from decimal import Decimal

from packager.kernel import expr as e
from packager.kernel import mathlib
from packager.kernel.expr import Expr
from packager.kernel.fitting import fit
from packager.kernel.floats import FORMATS


def larger(a: Expr, b: Expr) -> Expr:
    """One instruction. It may drop a NaN, which reaches the whole row through the sum anyway."""
    return e.select(b < a, a, b)


def _power_goal(x: Decimal) -> tuple[Decimal, Decimal]:
    value = (x * Decimal(2).ln()).exp()
    return (value - 1) / x, abs(x) / value


def decay(x: Expr) -> Expr:
    """exp(x) for x <= 0, as if x had been rounded once more. Exactly 1 at 0, and 0 at -inf."""
    form = FORMATS[x.dtype]
    x = e.maximum(x, -form.bias * mathlib.LN2)
    n, power = mathlib.nearest_power(x, 1 / mathlib.LN2)
    terms = fit(_power_goal, -0.5, 0.5, 2 * form.roundoff)
    return mathlib.polynomial(e.fma(x, 1 / mathlib.LN2, -n), (1, *terms)) * power
