"""Pooling over windows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Unpack

from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.access import guard, identity, reduce
from packager.kernel.expr import Expr
from packager.kernel.maths.power import power
from packager.topi.registry import Kind, Trait, operator
from packager.topi.tensor import Position, Tensor, compute, require
from packager.topi.wide_sums import from_sum
from packager.topi.window import Geometry, WindowAxis, sources, window_axes


def _window(
    x: Tensor, kernel_shape: Sequence[int], ceil_mode: int, geometry: Geometry
) -> tuple[WindowAxis, ...]:
    require(x.rank > 2, f"the input {x.type} has no spatial axis")
    return window_axes(x.shape[2:], kernel_shape, ceil_mode=ceil_mode, **geometry)


def _pooled(
    x: Tensor,
    window: Sequence[WindowAxis],
    kind: str,
    term: Callable[[Position], Expr],
    i: Position,
) -> Expr:
    """Reduce `term(input position)` over the part of output `i`'s window that is in `x`."""

    def tap_term(*tap: Expr) -> Expr:
        at = sources(window, i[2:], tap)
        value = term((*i[:2], *at))
        return guard(e.all_of(map(e.within, at, x.shape[2:])), value, identity(kind, value.dtype))

    return reduce(kind, [axis.taps for axis in window], tap_term)


def _pooled_shape(x: Tensor, window: Sequence[WindowAxis]) -> tuple[int, ...]:
    return (*x.shape[:2], *(axis.steps for axis in window))


def _from_window_sums(
    x: Tensor,
    window: Sequence[WindowAxis],
    term: Callable[[Expr], Expr],
    finish: Callable[[Expr, Position], Expr],
    may_underflow: bool = False,
) -> Tensor:
    def sums(x: Tensor) -> Tensor:
        def element(*i: Expr) -> Expr:
            return _pooled(x, window, "sum", lambda at: term(x[at]), i)

        return compute(_pooled_shape(x, window), x.dtype.arithmetic, element)

    taps = math.prod(axis.taps for axis in window)
    return from_sum(x, taps, sums, finish, may_underflow=may_underflow, dtype=x.dtype)


def averaged_count(
    window: Sequence[WindowAxis], steps: Sequence[Expr], count_include_pad: int
) -> Expr:
    """An average's divisor. What `ceil_mode` adds beyond the padding counts only with dilations.

    That is how ONNX's tests have it, and no framework has both.
    """
    if count_include_pad and any(axis.dilation > 1 for axis in window):
        return e.index(math.prod(axis.taps for axis in window))
    count = e.index(1)
    for axis, step in zip(window, steps, strict=True):
        low = -axis.before if count_include_pad else 0
        high = axis.extent + (axis.after if count_include_pad else 0)
        first, stop = axis.taps_between(step, low, high)
        count = count * (stop - first)
    return count


@operator("MaxPool", kind=Kind.STENCIL, traits=Trait.IMAGE | Trait.SELECTS)
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    ceil_mode: int = 0,
    storage_order: int = 0,
    **geometry: Unpack[Geometry],
) -> tuple[Tensor, Tensor]:
    window = _window(x, kernel_shape, ceil_mode, geometry)
    shape = _pooled_shape(x, window)
    peak = compute(shape, x.dtype, lambda *i: _pooled(x, window, "max", x.__getitem__, i))

    def first_peak(*i: Expr) -> Expr:
        def candidate(at: Position) -> Expr:
            wins = e.equal(x[at], peak[i]) | e.is_nan(x[at])
            return e.select(wins, e.ravel(at, x.shape), x.size)

        flat = _pooled(x, window, "min", candidate, i)
        if not storage_order:
            return flat
        n, c, *at = e.unravel(flat, x.shape)
        return e.ravel((n, c, *at[::-1]), (*x.shape[:2], *x.shape[:1:-1]))

    return peak, compute(shape, DType.INT64, first_peak)


@operator("AveragePool", kind=Kind.STENCIL, traits=Trait.IMAGE)
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    **geometry: Unpack[Geometry],
) -> Tensor:
    """The average of 8-bit codes is float32."""
    window = _window(x, kernel_shape, ceil_mode, geometry)
    if x.dtype.is_integer:
        x = compute(x.shape, DType.FLOAT32, lambda *i, codes=x: codes[i])

    def average(total: Expr, i: Position) -> Expr:
        return total / e.cast(averaged_count(window, i[2:], count_include_pad), total.dtype)

    return _from_window_sums(x, window, lambda value: value, average)


@operator("LpPool", kind=Kind.STENCIL)
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    ceil_mode: int = 0,
    p: int = 2,
    **geometry: Unpack[Geometry],
) -> Tensor:
    require(p > 0, "its p must be positive")
    window = _window(x, kernel_shape, ceil_mode, geometry)
    exponent, root = (e.const(value, DType.FLOAT64) for value in (p, 1 / p))

    return _from_window_sums(
        x,
        window,
        lambda value: power(abs(value), exponent),
        lambda total, _: power(total, root),
        may_underflow=p > 1,
    )
