"""What the operators of `ai.onnx.ml` need beyond the standard ones, other than trees."""

from __future__ import annotations

import math
from collections.abc import Sequence

from packager.ir.dtype import DType
from packager.ir.graph import TensorType
from packager.kernel import access
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr
from packager.kernel.maths import mathlib
from packager.kernel.memory import View
from packager.topi.registry import Kind, elementwise, operator
from packager.topi.routine import fill, positions, put, read, tasks
from packager.topi.tensor import Check, Routine, Tensor, compute, from_view

PROBIT, FIND_SORTED, REQUIRE_FOUND = "Probit", "FindSorted", "RequireFound"
SQUARED_DISTANCES, PAIRWISE_COUPLING = "SquaredDistances", "PairwiseCoupling"
_WINITZKI = 0.147
_MOST_SWEEPS, _COUPLING_TOLERANCE = 100, 0.005  # libsvm's, and they show in the results


@elementwise(PROBIT)
def probit(p: Expr) -> Expr:
    """By Winitzki's inverse error function, good to three digits, as in ONNX and onnxruntime."""
    y = 2 * p - 1
    log = e.select(abs(y) < 0.5, mathlib.log1p(-y * y), mathlib.log(4 * p * (1 - p)))
    middle, rest = 2 / (math.pi * _WINITZKI) + log / 2, -log / _WINITZKI
    root = e.unary("sqrt", middle * middle + rest)
    # Near a half, root - middle would cancel, and leave an error of 1e-3.
    size = e.unary("sqrt", 2 * e.select(middle > 0, rest / (root + middle), root - middle))
    return e.select(y < 0, -size, size)


@operator(FIND_SORTED, kind=Kind.STENCIL)
def find_sorted(x: Tensor, keys: Tensor) -> Tensor:
    """Where each element is among the rising `keys`, or else their number."""
    (count,) = keys.shape

    def element(*i: Expr) -> Expr:
        place, span = e.index(0), count
        while span > 1:
            place = e.select(keys[place + span // 2] <= x[i], place + span // 2, place)
            span -= span // 2
        return e.select(e.equal(keys[place], x[i]), place, count)

    return compute(x.shape, DType.INT64, element)


@operator(REQUIRE_FOUND, kind=Kind.ELEMENTWISE)
def require_found(places: Tensor, *, count: int, check: Check) -> Tensor:
    def element(*i: Expr) -> Expr:
        is_known = check(places[i] < count, "a value is none of its categories")
        return access.guard(is_known, places[i], 0)

    return compute(places.shape, places.dtype, element)


@operator(SQUARED_DISTANCES, kind=Kind.STENCIL)
def squared_distances(x: Tensor, points: Tensor) -> Tensor:
    """From each row of `x` to each column of `points`."""

    def element(row: Expr, column: Expr) -> Expr:
        def term(n: Expr) -> Expr:
            gap = x[row, n] - points[n, column]
            return gap * gap

        return access.reduce("sum", x.shape[1:], term)

    return compute((x.shape[0], points.shape[1]), x.dtype, element)


@operator(PAIRWISE_COUPLING, kind=Kind.OPAQUE)
def pairwise_coupling(wins: Tensor, *, classes: int) -> Routine:
    """Each class's probability, from those that it beats each later one, row by row.

    By the second method of Wu, Lin and Weng (2004), which minimises pᵀQp over the p that sum to 1.
    """

    def write(k: Kernel, outputs: Sequence[View]) -> None:
        matrix, p, qp = (k.scratch(shape) for shape in ([classes] * 2, [classes], [classes]))
        for box in tasks(k, wins.shape[:1], 64 * wins.size):
            for i in positions(k, box.shape):
                (row,) = box.at(i)
                _fill_coupling(k, matrix, wins, row)
                _minimise(k, matrix, p, qp)
                with k.loop(classes) as column:
                    put(k, outputs[0], (row, column), from_view(p)[column])

    return Routine((TensorType(DType.FLOAT32, (wins.shape[0], classes)),), write)


def _fill_coupling(k: Kernel, matrix: View, wins: Tensor, row: Expr) -> None:
    classes, q = matrix.shape[0], from_view(matrix)
    fill(k, matrix, lambda *_: e.const(0, DType.FLOAT32))
    pair = k.local(e.index(0))
    with k.loop(classes) as i, k.loop(classes, i + 1) as j:
        win = read(k, wins[row, k.get(pair)])
        k.set(pair, k.get(pair) + 1)
        for own, other, loss in ((i, j, 1 - win), (j, i, win)):
            put(k, matrix, (own, own), q[own, own] + loss * loss)
            put(k, matrix, (own, other), -win * (1 - win))


def _minimise(k: Kernel, matrix: View, estimate: View, product: View) -> None:
    classes = matrix.shape[0]
    q, p, qp = map(from_view, (matrix, estimate, product))
    fill(k, estimate, lambda _: e.const(1 / classes, DType.FLOAT32))
    is_open = k.local(e.const(True, DType.BOOL))
    with k.loop(_MOST_SWEEPS), k.when(k.get(is_open)):
        fill(k, product, lambda i: access.reduce("sum", [classes], lambda j: q[j, i] * p[j]))
        value = k.local(read(k, access.reduce("sum", [classes], lambda i: p[i] * qp[i])))
        level = k.get(value)
        error = access.reduce("max", [classes], lambda i: abs(qp[i] - level))
        k.set(is_open, read(k, error) >= _COUPLING_TOLERANCE / classes)
        with k.when(k.get(is_open)), k.loop(classes) as i:
            old, own, diagonal = k.get(value), read(k, qp[i]), read(k, q[i, i])
            change = (old - own) / diagonal
            shrink = 1 / (1 + change)
            k.set(value, (old + change * (change * diagonal + 2 * own)) * shrink * shrink)
            fill(k, product, lambda j: (qp[j] + change * q[i, j]) * shrink)
            fill(k, estimate, lambda j: (p[j] + e.select(e.equal(i, j), change, 0)) * shrink)
