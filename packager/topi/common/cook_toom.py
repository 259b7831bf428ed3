"""The matrices of Winograd's algorithm, worked out exactly, and their cheap application."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from typing import TypeAlias

import numpy as np

from packager.kernel import expr as e
from packager.kernel.expr import Expr

_Row: TypeAlias = tuple[Fraction, ...]
Matrix: TypeAlias = tuple[_Row, ...]

# In pairs of opposite sign, whose rows share their even and odd halves.
_POINTS = tuple(map(Fraction, ("0", "1", "-1", "2", "-2", "1/2", "-1/2", "4/3", "-4/3")))
# By the number of transformed axes. Rounding errors grow with the size, and multiply over axes.
_LARGEST_SIZE = {1: 10, 2: 6}


@dataclass(frozen=True)
class Transform:
    """F(m, r): m outputs of an r-tap filter g over d are `output @ (weight @ g * input @ d)`."""

    input: Matrix
    weight: Matrix
    output: Matrix

    @property
    def size(self) -> int:
        return len(self.input)

    @property
    def outputs(self) -> int:
        return len(self.output)


def is_accurate(outputs: int, kernel_shape: Sequence[int]) -> bool:
    """Whether there is an axis to transform, and tiles of `outputs` round little enough."""
    long = [taps for taps in kernel_shape if taps > 1]
    return bool(long) and outputs + max(long) - 1 <= _LARGEST_SIZE.get(len(long), 0)


def _with_roots(roots: Sequence[Fraction]) -> _Row:
    """The coefficients, lowest power first, of the monic polynomial with these roots."""
    terms = [Fraction(1)]
    for root in roots:
        padded = [Fraction(0), *terms, Fraction(0)]
        terms = [low - root * high for low, high in itertools.pairwise(padded)]
    return tuple(terms)


@cache
def transform(outputs: int, taps: int) -> Transform:
    """Evaluates at `outputs + taps - 2` points and at infinity, and interpolates."""
    points = _POINTS[: outputs + taps - 2]

    def powers(count: int) -> list[_Row]:
        at_infinity = tuple(Fraction(power == count - 1) for power in range(count))
        return [*(tuple(point**power for power in range(count)) for point in points), at_infinity]

    others = [[other for other in points if other != point] for point in points]
    scales = [
        math.prod(p - other for other in rest) for p, rest in zip(points, others, strict=True)
    ]
    return Transform(
        input=(*((*_with_roots(rest), Fraction(0)) for rest in others), _with_roots(points)),
        weight=tuple(
            tuple(x / scale for x in row)
            for row, scale in zip(powers(taps), [*scales, 1], strict=True)
        ),
        output=tuple(zip(*powers(outputs), strict=True)),
    )


@cache
def strided_transform(outputs: int, taps: int, stride: int) -> Transform:
    """The sum of one filter with a stride of 1 for each phase of the taps."""
    if min(stride, taps) == 1:
        return transform(outputs, taps)
    inputs: list[_Row] = []
    weights: list[_Row] = []
    columns: list[_Row] = []

    def spread(row: _Row, phase: int, length: int) -> _Row:
        full = [Fraction(0)] * length
        full[phase::stride] = row
        return tuple(full)

    for phase in range(stride):
        count = len(range(phase, taps, stride))
        part = transform(outputs, count) if count > 1 else _one_tap(outputs)
        inputs += (spread(row, phase, (outputs - 1) * stride + taps) for row in part.input)
        weights += (spread(row, phase, taps) for row in part.weight)
        columns += zip(*part.output, strict=True)
    return Transform(tuple(inputs), tuple(weights), tuple(zip(*columns, strict=True)))


def _one_tap(outputs: int) -> Transform:
    identity = tuple(tuple(Fraction(i == j) for j in range(outputs)) for i in range(outputs))
    return Transform(identity, ((Fraction(1),),) * outputs, identity)


@cache
def weight_recovery(matrices: Transform) -> tuple[tuple[int, ...], Matrix]:
    """As many points as there are taps, and what turns their weights back into the taps."""
    taps = len(matrices.weight[0])
    # The points with the fewest terms come first, then those nearest to 1: they round least.
    ranked = sorted(range(matrices.size), key=lambda point: sum(map(bool, matrices.weight[point])))
    for points in itertools.combinations(ranked, taps):
        if inverse := _inverse([matrices.weight[point] for point in points]):
            return points, inverse
    raise AssertionError("a transform of the weights loses none of them")


def _inverse(matrix: Sequence[_Row]) -> Matrix | None:
    """By Gauss-Jordan elimination. None if it is singular."""
    size = len(matrix)
    rows = [[*row, *(Fraction(i == j) for j in range(size))] for i, row in enumerate(matrix)]
    for n in range(size):
        rows[n:] = sorted(rows[n:], key=lambda row: not row[n])
        if not rows[n][n]:
            return None
        pivot = [x / rows[n][n] for x in rows[n]]
        rows = [[x - row[n] * y for x, y in zip(row, pivot, strict=True)] for row in rows]
        rows[n] = pivot
    return tuple(tuple(row[size:]) for row in rows)


def weighted_planes(row: _Row, planes: np.ndarray) -> np.ndarray:
    """`row @ planes` as plain sums in a fixed order: a BLAS rounds differently on each machine."""
    pairs = zip(row, planes, strict=True)
    return np.asarray(sum(float(weight) * plane for weight, plane in pairs if weight))


def _combination(terms: Sequence[tuple[Fraction, Expr]]) -> Expr:
    """A weighted sum. Starting from a weight of 1 saves a multiplication."""
    (first_weight, first), *rest = sorted((t for t in terms if t[0]), key=lambda t: t[0] != 1)
    total = first * float(first_weight)
    for weight, value in rest:
        if abs(weight) == 1:
            total = total + value if weight > 0 else total - value
        else:
            total = e.fma(value, float(weight), total)
    return total


def along_axes(
    values: list[Expr],
    matrices: Sequence[Matrix],
    apply: Callable[[Matrix, Sequence[Expr]], list[Expr]],
) -> list[Expr]:
    """Apply a matrix along each axis of a row-major array. Each step moves the first axis last."""
    for matrix in matrices:
        lines = len(values) // len(matrix[0])
        values = [x for line in range(lines) for x in apply(matrix, values[line::lines])]
    return values


def weighted_rows(matrix: Matrix, values: Sequence[Expr]) -> list[Expr]:
    return [_combination(list(zip(row, values, strict=True))) for row in matrix]


def transform_input(matrix: Matrix, values: Sequence[Expr]) -> list[Expr]:
    """Rows for opposite points are the sum and the difference of the same two halves."""
    results = []
    for row in matrix:
        terms = list(zip(row, values, strict=True))
        halves = [[term for term in terms[parity::2] if term[0]] for parity in (0, 1)]
        scaled = []
        for half in filter(None, halves):
            lead = half[-1][0]
            scaled.append((lead, _combination([(weight / lead, value) for weight, value in half])))
        results.append(_combination(scaled))
    return results


def transform_output(matrix: Matrix, values: Sequence[Expr]) -> list[Expr]:
    """Values at opposite points enter each row as their sum or their difference."""
    sizes = [tuple(map(abs, column)) for column in zip(*matrix, strict=True)]
    paired = [n for n in range(len(values) - 1) if len(matrix) > 1 and sizes[n] == sizes[n + 1]]
    results = []
    for row in matrix:
        terms = [
            (
                row[n],
                values[n] + values[n + 1] if row[n] == row[n + 1] else values[n] - values[n + 1],
            )
            for n in paired
        ]
        single = [n for n in range(len(values)) if n not in paired and n - 1 not in paired]
        results.append(_combination([*terms, *((row[n], values[n]) for n in single)]))
    return results
