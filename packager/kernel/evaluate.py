"""Computes a definition's expression with numpy, for constant folding.

The bytes are the same on every machine: only operations that IEEE 754 defines exactly are
used, sums have a fixed order, and a computed NaN has one form.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from packager.ir.dtype import DType
from packager.kernel import access
from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.kernel.memory import Buffer

_CHUNK = 1 << 17  # elements of an intermediate array
_REDUCTION_CHUNK = 1 << 20  # terms that are reduced at once


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray(a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)


def _fma(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    return np.asarray(a.astype(np.float64) * b + c)


def _truncate(value: np.ndarray, dtype: DType) -> np.ndarray:
    """A float as an integer, by the rules of `expr.cast`."""
    signed = e.truncation_type(dtype)
    end = -float(signed.lowest)
    in_upper_half = (value >= end) & (dtype is DType.UINT64)
    value = np.where(in_upper_half, value - end, value)
    converted = np.where(value < end, np.maximum(value, -end), 0).astype(signed.numpy)
    result = np.where(value >= end, signed.highest, converted).astype(dtype.numpy)
    return (
        np.where(in_upper_half, result + np.uint64(end), result) if in_upper_half.any() else result
    )


def _with_plain_nans(array: np.ndarray) -> np.ndarray:
    """The sign and payload of a computed NaN depend on the processor."""
    if not DType.of(array).is_float or not (is_nan := np.isnan(array)).any():
        return array
    return np.where(is_nan, np.asarray(np.nan, array.dtype), array)


_FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "fma": _fma,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "round": np.rint,
    "cast": lambda value: value,
}
_REDUCTIONS: Mapping[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "sum": np.add,
    "prod": np.multiply,
    # Which of two zeros numpy's own maximum gives depends on the processor.
    "max": lambda a, b: np.where((a < b) | (b != b), b, a),
    "min": lambda a, b: np.where((b < a) | (b != b), b, a),
}


class CheckFailedError(Exception):
    """The data broke one of the definition's checks. The argument is the `Failure`."""


def apply(expr: Expr, operands: Sequence[np.ndarray]) -> np.ndarray:
    """The value of a pure operation, given its operands' values."""
    result: Any
    match expr.op:
        case "const":
            result = expr.payload  # one that its type cannot hold wraps, as in a kernel
        case "affine":
            weights, constant = expr.payload
            result = sum((x * w for x, w in zip(operands, weights, strict=True)), constant)
        case "floordiv":
            result = operands[0] // expr.payload
        case "mod":
            result = operands[0] % expr.payload
        case "bitcast":
            result = operands[0].view(expr.dtype.numpy)
        case "select":
            result = np.where(*operands)
        case "cast" if expr.args[0].dtype.is_float and expr.dtype.is_integer:
            result = _truncate(operands[0], expr.dtype)
        case _:
            result = np.asarray(_FUNCTIONS[expr.op](*operands))
            result = _with_plain_nans(result.astype(expr.dtype.numpy, copy=False))
    return np.asarray(result).astype(expr.dtype.numpy, copy=False)


def evaluate(
    shape: Sequence[int],
    dtype: DType,
    element: Callable[[tuple[Expr, ...]], Expr],
    memory: Mapping[Buffer, np.ndarray],
) -> np.ndarray:
    """The array whose elements are `element(position)`. `memory` holds flat arrays."""
    result = np.empty(shape, dtype.numpy)
    if not result.size:
        return result
    position = tuple(e.axis(extent) for extent in shape)
    root = element(position)
    with np.errstate(all="ignore"):
        for box in _boxes(shape, _CHUNK // _terms(root)):
            grid = _Grid(len(shape), dict(zip(position, _axes(box), strict=True)), memory)
            result[box] = grid.value(root)
    return result


def operations(root: Expr) -> int:
    """About how many it takes to evaluate one element."""
    return _terms(root) * sum(x.op != "const" for x in e.walk(root, access.usual_operands)) or 1


def _terms(root: Expr) -> int:
    """Of the largest reduction, times those of the ones around it that it varies with."""
    parts = list(e.walk(root))
    if any(expr.op == "guard" for expr in parts):  # its mask varies with all of them
        return _nested_terms(root)
    reductions = (expr for expr in parts if expr.op == "reduce")
    spans = ({*(expr.free - root.free), *expr.payload[1]} for expr in reductions)
    return max((math.prod(max(v.payload, 1) for v in span) for span in spans), default=1)


def _nested_terms(root: Expr) -> int:
    terms: dict[Expr, int] = {}
    for expr in e.walk(root):
        own = math.prod(v.payload for v in expr.payload[1]) if expr.op == "reduce" else 1
        terms[expr] = max(own, 1) * max((terms[arg] for arg in expr.args), default=1)
    return terms[root]


def _boxes(shape: Sequence[int], most: int) -> Iterator[tuple[slice, ...]]:
    """Cut `shape` into parts of at most `most` elements, or of one, in row-major order."""
    cuts = []
    for extent in reversed(shape):
        step = max(1, min(extent, most))
        cuts.append([slice(n, min(n + step, extent)) for n in range(0, extent, step)])
        most //= step
    return itertools.product(*reversed(cuts))


def _axes(box: Sequence[slice], trailing: int = 0) -> tuple[np.ndarray, ...]:
    """The box's positions along each axis, as arrays that broadcast."""
    return np.ix_(*(np.arange(cut.start, cut.stop) for cut in box), *[range(1)] * trailing)


class _Grid:
    """Values over many positions at once. Each variable runs along an axis of its own."""

    def __init__(
        self,
        rank: int,
        variables: Mapping[Expr, np.ndarray],
        memory: Mapping[Buffer, np.ndarray],
        live: np.ndarray | None = None,
    ) -> None:
        self.rank, self.memory = rank, memory
        self.variables = {key: value for key, value in variables.items() if key.op == "var"}
        self.live = np.asarray(True) if live is None else live  # where guards let through

    def value(self, root: Expr) -> np.ndarray:
        known = dict(self.variables)
        for expr in e.walk(root, access.eager_operands, self.variables.__contains__):
            known[expr] = self._one(expr, [known[arg] for arg in access.eager_operands(expr)])
        return known[root]

    def _one(self, expr: Expr, operands: Sequence[np.ndarray]) -> np.ndarray:
        match expr.op:
            case "load":
                data = self.memory.get(expr.payload, expr.payload.data)
                if not data.size:
                    return np.zeros((), data.dtype)
                return np.asarray(data.take(operands[0], mode="clip"))
            case "check":
                if np.any(self.live & ~operands[0]):
                    raise CheckFailedError(expr.payload)
                return operands[0]
            case "guard":
                chosen, otherwise = (
                    _Grid(self.rank, self.variables, self.memory, self.live & taken).value(side)
                    for taken, side in ((operands[0], expr.args[1]), (~operands[0], expr.args[2]))
                )
                return np.where(operands[0], chosen, otherwise)
            case "fallback":
                holds, usual = operands
                return usual if holds.all() else np.where(holds, usual, self.value(expr.args[2]))
            case "reduce":
                return self._reduce(expr)
        return apply(expr, operands)

    def _reduce(self, expr: Expr) -> np.ndarray:
        kind, variables = expr.payload
        boxes = _boxes([variable.payload for variable in variables], _REDUCTION_CHUNK)
        parts = [_pairwise(kind, self._rows(expr, box)) for box in boxes]
        total = _pairwise(kind, np.stack(parts))
        return _with_plain_nans(np.asarray(total).astype(expr.dtype.numpy))

    def _rows(self, reduction: Expr, box: Sequence[slice]) -> np.ndarray:
        """The terms in `box`, along the first axis."""
        # New axes go in front, where broadcasting adds them to the arrays that exist.
        grids = _axes(box, self.rank)
        bound = {**self.variables, **dict(zip(reduction.payload[1], grids, strict=False))}
        terms = _Grid(len(grids), bound, self.memory, self.live).value(reduction.args[0])
        kept = (1,) * (len(grids) - terms.ndim) + terms.shape
        shape = (*(cut.stop - cut.start for cut in box), *kept[len(box) :])
        wide = np.float64 if reduction.dtype.is_float else reduction.dtype.numpy
        return np.broadcast_to(terms.astype(wide), shape).reshape(-1, *shape[len(box) :])


def _pairwise(kind: str, rows: np.ndarray) -> np.ndarray:
    while len(rows) > 1:
        half = len(rows) // 2
        pairs = _REDUCTIONS[kind](rows[:half], rows[half : 2 * half])
        rows = np.concatenate([pairs, rows[-1:]]) if len(rows) % 2 else pairs
    return np.asarray(rows[0])
