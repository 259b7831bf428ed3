"""The short vectors that one thread loads, computes and stores."""

from __future__ import annotations

import math

from packager.ir import sizes
from packager.kernel import access
from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.kernel.gpu.builder import GpuKernel
from packager.kernel.vectorize import Emitter

WIDTHS = (4, 2, 1)


def vector_width(value: Expr, variable: Expr, given: Expr | None = None) -> int:
    """How many neighbours along `variable` a thread can compute with plain vector loads.

    The term `given` is at hand as a vector of any width.
    """
    terms = e.walk(
        value,
        lambda term: () if term.op == "load" else term.args,
        lambda term: term is given or variable not in term.free,
    )
    for term in terms:
        if term.op == "load" and access.stride_along(term.args[0], variable) != 1:
            return 1
        if term is variable:
            return 1
        if term.op in ("guard", "check") and variable in term.args[0].free:
            return 1
    return next(width for width in WIDTHS if variable.payload % width == 0)


def emit_vector(emitter: Emitter, value: Expr, variable: Expr, first: Expr, width: int) -> Expr:
    """`value` for `width` neighbours along `variable`, a number that `vector_width` allows."""
    k = emitter.k
    assert isinstance(k, GpuKernel)
    if width == 1:
        inner = emitter.inside()
        inner.known[variable] = first
        return inner.emit(value)
    lane = e.variable(width)
    with k.vectors(width):
        return emitter.across(lane).vector(access.substitute(value, {variable: first + lane}))


def smallest_stride(value: Expr, variable: Expr) -> float:
    """Of the loads that move along the variable, at the typical sizes."""
    strides = (access.stride_along(load.args[0], variable) for load in access.loads(value))
    return min((abs(sizes.typical(stride)) for stride in strides if stride), default=math.inf)
