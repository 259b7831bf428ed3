"""Evaluates a small tensor whose elements are ranged sizes, as Shape, Gather and Concat make.

It interprets the operator's own definition. Integers and bools are sizes, and floats are `Real`.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.ir.graph import Node, Value
from packager.ir.sizes import RangeError, Ratio
from packager.kernel import access
from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.kernel.memory import Buffer, MemorySpace, View
from packager.topi.registry import define
from packager.topi.tensor import Routine, from_view

MAX_ELEMENTS = 256
_MAX_CHECKED = 1 << 22  # combinations of sizes
_MAX_DENOMINATOR = 1 << 16
_MAX_RANGED = 1 << 60  # sums of sizes are evaluated in int64
_ARITHMETIC: Mapping[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
}
_ON_SIZES: Mapping[str, Callable[..., Any]] = {
    **_ARITHMETIC,
    "min": sizes.minimum,
    "max": sizes.maximum,
    "lt": lambda a, b: sizes.indicator(a < b),
    "le": lambda a, b: sizes.indicator(a <= b),
    "eq": lambda a, b: sizes.indicator(sizes.equal(a, b)),
    "select": lambda is_chosen, a, b: b + is_chosen * (a - b),
}
_ON_BOOLS: Mapping[str, Callable[[int, int], int]] = {
    "and": sizes.minimum,
    "or": sizes.maximum,
    "xor": lambda a, b: abs(a - b),
}


class _UnknownError(Exception):
    """Only a run can tell the value."""


@dataclass(frozen=True)
class Unknown:
    """An element that only a run can tell, by the earliest tensor that holds it."""

    value: Value
    index: int = 0  # flat


@dataclass(frozen=True)
class Real:
    """A float as the fraction that it stands for, and as the model really computes it."""

    exact: Ratio
    computed: Callable[[Mapping[int, np.ndarray]], Any]  # of the dimensions' sizes, by index
    dimensions: frozenset[sizes.Dimension] = frozenset()

    @staticmethod
    def of(number: Any, dtype: DType) -> Real:
        if not isinstance(number, sizes.Dim):
            if not math.isfinite(number):
                raise _UnknownError
            plain = Fraction(number).limit_denominator(_MAX_DENOMINATOR)
            return Real(Ratio(*plain.as_integer_ratio()), lambda _: dtype.numpy.type(number))
        computed = lambda given: sizes.evaluated(number, given).astype(dtype.numpy)
        return Real(Ratio.of(number), computed, frozenset(number.dimensions))

    def rounded(self, how: str) -> int:
        """By floor, ceil or trunc, if float arithmetic agrees with the fraction at every size."""
        ceil = how == "ceil" or (how == "trunc" and not self.exact.numerator >= 0)
        size = math.ceil(self.exact) if ceil else math.floor(self.exact)
        axes = {each.index: each.allowed for each in self.dimensions if each.allowed is not None}
        if len(axes) < len(self.dimensions) or math.prod(map(len, axes.values())) > _MAX_CHECKED:
            raise _UnknownError
        grid = dict(zip(axes, np.ix_(*axes.values()), strict=True))
        with np.errstate(all="ignore"):
            if not np.all(getattr(np, how)(self.computed(grid)) == sizes.evaluated(size, grid)):
                raise _UnknownError
        return size


def as_number(element: Any) -> Any:
    """As an operator's attribute takes it: a size where it is whole, and else a fraction."""
    if not isinstance(element, Real):
        return element
    if not element.dimensions:
        return float(element.computed({}))
    try:
        return element.rounded("floor") if element.exact.denominator == 1 else element.exact
    except (_UnknownError, OverflowError):
        return element.exact


def evaluate_sizes(
    node: Node, inputs: Sequence[np.ndarray | None], *, partly: bool = False
) -> list[np.ndarray] | None:
    """The outputs as arrays of objects, or None if only a run can tell.

    With `partly`, elements may be `Unknown` instead, in the inputs too.
    """
    buffers = [v and Buffer(v.dtype, MemorySpace.ARGUMENT, n) for n, v in enumerate(node.inputs)]
    pairs = zip(node.inputs, buffers, strict=True)
    tensors = [
        from_view(View.dense(buffer, v.shape)) if v and buffer else None for v, buffer in pairs
    ]
    result = define(node.op, tensors, node.attrs)
    if isinstance(result, Routine):
        return None
    interpreter = _Interpreter({b: x for b, x in zip(buffers, inputs, strict=True) if b})
    outputs = [np.empty(value.shape, object) for value in node.outputs]
    for value, output, tensor in zip(node.outputs, outputs, result, strict=False):
        for index, position in enumerate(np.ndindex(output.shape)):
            try:
                element = tensor.stored(position)
                copied = interpreter.copied(element) if partly else None
                output[position] = copied or interpreter.value(element)
            except (_UnknownError, RangeError, ArithmeticError, RecursionError):
                if not partly:
                    return None
                output[position] = Unknown(value, index)
    return outputs


class _Interpreter:
    def __init__(self, memory: Mapping[Buffer, np.ndarray | None]) -> None:
        self._memory = memory
        self._known: dict[Expr, Any] = {e.UNIT: 1}

    def value(self, expr: Expr) -> Any:
        if expr not in self._known:
            found = self._known[expr] = self._one(expr)
            if not expr.dtype.is_float and not (
                expr.dtype.lowest <= sizes.lower(found) and sizes.upper(found) <= expr.dtype.highest
            ):
                raise _UnknownError  # it wraps
            if isinstance(found, sizes.Dim) and max(map(abs, found.bounds)) > _MAX_RANGED:
                raise _UnknownError
        return self._known[expr]

    def copied(self, expr: Expr) -> Unknown | None:
        """The input's element that it is a mere copy of, if that is unknown."""
        match expr.op:
            case "load" if isinstance(element := self._loaded(expr), Unknown):
                return element
            case "select" | "guard" if not sizes.is_ranged(self.value(expr.args[0])):
                return self.copied(expr.args[1 if self.value(expr.args[0]) else 2])
            case "cast" if expr.dtype is DType.INT64 and expr.args[0].dtype.is_integer:
                return self.copied(expr.args[0])
        return None

    def _loaded(self, load: Expr) -> Any:
        data = self._memory.get(load.payload, load.payload.data)
        if data is None or not 0 <= (offset := self.value(load.args[0])) < data.size:
            raise _UnknownError
        return data.item(operator.index(offset))

    def _one(self, expr: Expr) -> Any:
        match expr.op:
            case "const":
                return _element(expr.payload, expr.dtype)
            case "load":
                return _element(self._loaded(expr), expr.dtype)
            case "select" | "guard" | "fallback" if not sizes.is_ranged(self.value(expr.args[0])):
                return self.value(expr.args[1 if self.value(expr.args[0]) else 2])
            case "check" if self.value(expr.args[0]) == 1:
                return 1
            case "reduce":
                return self.value(_unrolled(expr))
        operands = [self.value(arg) for arg in expr.args]
        if expr.op == "cast" and not isinstance(operands[0], Real):
            return _element(operands[0], expr.dtype)
        if any(isinstance(operand, Real) for operand in operands):
            return _on_reals(expr, operands)
        return _on_sizes(expr, operands)


def _element(number: Any, dtype: DType) -> Any:
    if isinstance(number, Unknown):
        raise _UnknownError
    if isinstance(number, Real | sizes.Dim) and not dtype.is_float:
        return number
    if dtype.is_float:
        return number if isinstance(number, Real) else Real.of(number, dtype)
    return int(number)


def _unrolled(reduction: Expr) -> Expr:
    kind, variables = reduction.payload
    if math.prod(variable.payload for variable in variables) > MAX_ELEMENTS:
        raise _UnknownError
    positions = itertools.product(*(range(variable.payload) for variable in variables))
    terms = (
        access.substitute(reduction.args[0], dict(zip(variables, map(e.index, at), strict=True)))
        for at in positions
    )
    return reduce(access.COMBINE[kind], terms)


def _on_sizes(expr: Expr, operands: Sequence[int]) -> Any:
    op = expr.op
    if op == "affine":
        weights, constant = expr.payload
        return constant + sum(map(operator.mul, operands, weights))
    if op in ("floordiv", "mod"):
        return divmod(operands[0], expr.payload)[op == "mod"]
    if op in ("div", "rem"):  # as in C
        a, b = operands
        quotient = abs(a) // abs(b) * (1 if a >= 0 else -1) * (1 if b >= 0 else -1)
        return quotient if op == "div" else a % b if a >= 0 and b >= 0 else a - quotient * b
    if op in _ON_BOOLS and expr.dtype is DType.BOOL:
        return _ON_BOOLS[op](*operands)
    if op not in _ON_SIZES:
        raise _UnknownError
    return _ON_SIZES[op](*operands)


def _on_reals(expr: Expr, operands: Sequence[Any]) -> Any:
    op, a = expr.op, operands[0]
    if op in ("floor", "ceil", "trunc"):
        return Real.of(a.rounded(op), expr.dtype)
    if op == "cast" and expr.dtype.is_float:
        return Real(a.exact, lambda given: a.computed(given).astype(expr.dtype.numpy), a.dimensions)
    if op == "cast":
        return a.rounded("trunc")
    if op in (*_ARITHMETIC, "div"):
        apply, b = _ARITHMETIC.get(op, operator.truediv), operands[1]
        computed = lambda given: apply(a.computed(given), b.computed(given))
        exact = apply(a.exact, b.exact)
        if not exact.denominator > 0:
            raise _UnknownError
        return Real(exact, computed, a.dimensions | b.dimensions)
    raise _UnknownError
