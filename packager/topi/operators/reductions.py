"""Reductions over whole axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.access import reduce
from packager.kernel.expr import Expr
from packager.kernel.maths import mathlib
from packager.kernel.maths.floats import is_finite
from packager.kernel.maths.power import power
from packager.kernel.sums import MAX_FLOAT32_REDUCTION_TERMS
from packager.topi.arguments import require_elements
from packager.topi.operators.arithmetic import as_float
from packager.topi.registry import Kind, operator
from packager.topi.tensor import Position, Tensor, compute, placed, require
from packager.topi.wide_sums import from_sum, in_float64


def reduced(
    kind: str,
    x: Tensor,
    axes: Sequence[int],
    term: Callable[[Position], Expr],
    dtype: DType | None = None,
) -> Tensor:
    """Reduce `term(position in x)` over `axes`, which stay in the shape with a size of 1.

    Unless `dtype` says what to accumulate in, a long sum takes float64.
    """
    extents = [x.shape[axis] for axis in axes]
    is_long = kind == "sum" and sizes.upper(math.prod(extents)) > MAX_FLOAT32_REDUCTION_TERMS
    working = dtype or (DType.FLOAT64 if x.dtype.is_float and is_long else x.dtype.arithmetic)
    return compute(
        [1 if axis in axes else extent for axis, extent in enumerate(x.shape)],
        dtype or x.dtype.arithmetic,
        lambda *i: reduce(kind, extents, lambda *r: e.cast(term(placed(i, axes, r)), working)),
    )


def summed(x: Tensor, axes: Sequence[int], term: Callable[[Position], Expr]) -> Tensor:
    """For `from_sum`, which chooses the precision itself."""
    return reduced("sum", x, axes, term, x.dtype.arithmetic)


def _mapped(x: Tensor, function: Callable[[Expr], Expr]) -> Tensor:
    return compute(x.shape, x.dtype, lambda *i: function(x[i]))


def _real(x: Tensor) -> Tensor:
    return x if x.dtype.is_float else compute(x.shape, DType.FLOAT64, lambda *i: as_float(x[i]))


def term_count(x: Tensor, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _from_terms(x: Tensor, axes: Sequence[int], finish: Callable[[Expr], Expr]) -> Tensor:
    """A function of the sum of x."""
    return from_sum(
        x,
        term_count(x, axes),
        lambda x: summed(x, axes, x.__getitem__),
        lambda total, _: finish(total),
    )


def mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    wide = DType.UINT64 if x.dtype.is_unsigned else DType.INT64
    terms = x if x.dtype.is_float else compute(x.shape, wide, lambda *i: x[i])
    return _from_terms(terms, axes, lambda total: total / term_count(x, axes))


def norm(x: Tensor, axes: Sequence[int], p: int, dtype: DType | None = None) -> Tensor:
    require(p > 0, "its p must be positive")
    return from_sum(
        x,
        term_count(x, axes),
        lambda x: summed(x, axes, lambda i: power(abs(x[i]), e.index(p))),
        lambda total, _: power(total, e.const(1 / p, DType.FLOAT64)),
        may_underflow=p > 1,
        dtype=dtype,
    )


def _product(x: Tensor, axes: Sequence[int]) -> Tensor:
    """A partial product can overflow or underflow, and leave no trace of it."""
    factors = in_float64(x) if x.dtype.is_float else x
    return reduced("prod", factors, axes, factors.__getitem__)


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    peak = reduced("max", x, axes, x.__getitem__)
    shift = _mapped(peak, lambda value: e.select(is_finite(value), value, 0))
    total = reduced("sum", x, axes, lambda i: mathlib.flushed_exp(x[i] - shift[i]))
    return compute(total.shape, total.dtype, lambda *i: mathlib.log(total[i]) + shift[i])


def _finished(result: Tensor, dtype: DType, axes: Sequence[int], keepdims: int) -> Tensor:
    """A reduction in `dtype`, without the reduced axes unless they are kept."""
    kept = [axis for axis in range(result.rank) if keepdims or axis not in axes]
    origin = [e.index(0)] * result.rank
    shape = [result.shape[axis] for axis in kept]
    return compute(shape, dtype, lambda *i: result[placed(origin, kept, i)])


_REDUCTIONS: Mapping[str, Callable[[Tensor, Sequence[int]], Tensor]] = {
    "ReduceSum": lambda x, axes: _from_terms(x, axes, lambda total: total),
    "ReduceProd": _product,
    "ReduceMax": lambda x, axes: reduced("max", x, axes, x.__getitem__),
    "ReduceMin": lambda x, axes: reduced("min", x, axes, x.__getitem__),
    "ReduceMean": mean,
    "ReduceSumSquare": lambda x, axes: reduced("sum", x, axes, lambda i: x[i] * x[i]),
    "ReduceL1": lambda x, axes: reduced("sum", x, axes, lambda i: abs(x[i])),
    "ReduceL2": lambda x, axes: norm(_real(x), axes, 2),
    "ReduceLogSum": lambda x, axes: _from_terms(_real(x), axes, mathlib.log),
    "ReduceLogSumExp": lambda x, axes: _log_sum_exp(_real(x), axes),
}


def _define_reduction(name: str) -> None:
    @operator(name, kind=Kind.REDUCTION)
    def definition(
        x: Tensor,
        *,
        axes: Sequence[int] | None = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        over = sorted(set(map(x.axis, axes or (() if noop_with_empty_axes else range(x.rank)))))
        return _finished(_REDUCTIONS[name](x, over), x.dtype, over, keepdims)


for _name in _REDUCTIONS:
    _define_reduction(_name)


def extreme_position(kind: str, x: Tensor, axes: Sequence[int], last: bool = False) -> Tensor:
    """Where along `axes`, counted row-major, the max or min is. A NaN beats any number."""
    extents = [x.shape[axis] for axis in axes]
    extreme = reduced(kind, x, axes, x.__getitem__)

    def candidate(i: Position) -> Expr:
        wins = e.equal(x[i], extreme[i]) | e.is_nan(x[i])
        place = e.ravel([i[axis] for axis in axes], extents)
        return e.select(wins, place, 0 if last else math.prod(extents))

    return reduced("max" if last else "min", x, axes, candidate, DType.INDEX)


def _define_search(name: str, kind: str) -> None:
    @operator(name, kind=Kind.REDUCTION)
    def definition(
        x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        axes = [x.axis(axis)]
        position = extreme_position(kind, x, axes, bool(select_last_index))
        require_elements([x.shape[axes[0]]], position.shape, f"axis {axis} of {x.type} is empty")
        return _finished(position, DType.INT64, axes, keepdims)


_define_search("ArgMax", "max")
_define_search("ArgMin", "min")


@operator("GlobalAveragePool", kind=Kind.REDUCTION)
def global_average_pool(x: Tensor) -> Tensor:
    return _finished(mean(x, range(2, x.rank)), x.dtype, (), 1)


@operator("GlobalMaxPool", kind=Kind.REDUCTION)
def global_max_pool(x: Tensor) -> Tensor:
    return _finished(reduced("max", x, range(2, x.rank), x.__getitem__), x.dtype, (), 1)


@operator("GlobalLpPool", kind=Kind.REDUCTION)
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return _finished(norm(x, range(2, x.rank), p), x.dtype, (), 1)
