"""The determinant, by Gaussian elimination with partial pivoting in double precision."""

from __future__ import annotations

from collections.abc import Sequence

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.ir.graph import TensorType
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr
from packager.kernel.memory import View
from packager.topi.registry import Kind, Trait, operator
from packager.topi.routine import Write, assign, fill, positions, put, read, tasks
from packager.topi.tensor import Position, Routine, Tensor, from_view, require


def _pivot_row(k: Kernel, matrix: Tensor, step: Expr) -> Expr:
    best = k.local(step)
    with k.loop(matrix.shape[0], step + 1) as row:
        size, record = (abs(read(k, matrix[i, step])) for i in (row, k.get(best)))
        with k.when(~(size <= record)):  # a NaN too, so that it reaches the result
            k.set(best, row)
    return k.get(best)


def _determinant(k: Kernel, x: Tensor, batch: Position) -> Expr:
    n = x.shape[-1]
    rows, kept = k.scratch([n, n], DType.FLOAT64), k.scratch([n], DType.FLOAT64)
    matrix, pivot_row = from_view(rows), from_view(kept)
    fill(k, rows, lambda i, j: x[*batch, i, j])
    product = k.local(e.const(1, DType.FLOAT64))
    with k.loop(n) as step:
        best = _pivot_row(k, matrix, step)
        fill(k, kept, lambda j: matrix[best, j])
        assign(k, rows, [n], lambda j: Write((best, j), matrix[step, j]))
        pivot = read(k, pivot_row[step])
        k.set(product, k.get(product) * e.select(e.equal(best, step), pivot, -pivot))
        with k.when(~e.equal(pivot, 0)), k.loop(n, step + 1) as i:
            factor = read(k, matrix[i, step]) / pivot
            assign(k, rows, [n], lambda j: Write((i, j), matrix[i, j] - factor * pivot_row[j]))
    return k.get(product)


@operator("Det", kind=Kind.OPAQUE, traits=Trait.QUADRATIC)
def det(x: Tensor) -> Routine:
    require(x.rank >= 2 and sizes.equal(*x.shape[-2:]), f"the input {x.type} is not square")
    batch = x.shape[:-2]

    def write(k: Kernel, outputs: Sequence[View]) -> None:
        for box in tasks(k, batch, x.size * x.shape[-1]):
            for i in positions(k, box.shape):
                put(k, outputs[0], box.at(i), _determinant(k, x, box.at(i)))

    return Routine((TensorType(x.dtype, batch),), write)
