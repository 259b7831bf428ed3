"""Tensors that are made of ranged sizes. With fixed sizes, the importer makes them constants."""

from __future__ import annotations

from collections.abc import Sequence

from packager.ir.dtype import DType
from packager.ir.graph import COUNTING, SIZES
from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.topi.arguments import numbered_type
from packager.topi.registry import Kind, operator
from packager.topi.tensor import Tensor, compute


@operator(SIZES, kind=Kind.MOVEMENT)
def sizes(*, values: Sequence[int], shape: Sequence[int], to: int) -> Tensor:
    def element(*position: Expr) -> Expr:
        result, flat = e.index(values[-1]), e.ravel(position, shape)
        for number, value in enumerate(values[:-1]):
            result = e.select(e.equal(flat, number), value, result)
        return result

    return compute(shape, numbered_type(to), element)


@operator(COUNTING, kind=Kind.MOVEMENT)
def counting(start: Tensor, delta: Tensor, *, count: int) -> Tensor:
    """Range, once its length is known as a size."""
    dtype = DType.FLOAT64 if start.dtype.is_float else start.dtype  # as a constant one is made
    first, step = (e.cast(x[(0,) * x.rank], dtype) for x in (start, delta))
    return compute((count,), start.dtype, lambda i: first + e.cast(i, dtype) * step)
