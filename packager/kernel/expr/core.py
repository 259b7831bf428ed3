"""The node, and the operations behind its operators, which simplify as they build."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard
from weakref import WeakValueDictionary

import numpy as np

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.ir.sizes import Dim, is_sure

Operand: TypeAlias = "Expr | float"
Index: TypeAlias = "Expr | int"

_UNBOUNDED = (-(2**63), 2**63 - 1)
_NO_VARIABLES: frozenset[Expr] = frozenset()


class Expr:
    """One node. `low` and `high` bound an index; `free` holds the variables it depends on.

    `limit` is an index's upper bound as a size, which for a ranged one says more than `high`.
    """

    __slots__ = (
        *("__weakref__", "args", "dtype", "free", "high", "lanes", "limit", "low", "op", "payload"),
    )

    def __init__(
        self,
        op: str,
        dtype: DType,
        args: tuple[Expr, ...] = (),
        payload: Any = None,
        lanes: int = 1,
        bounds: tuple[int, int] = _UNBOUNDED,
    ) -> None:
        self.op, self.dtype, self.args, self.payload, self.lanes = op, dtype, args, payload, lanes
        if op != "affine":
            self.low, self.limit = bounds
            self.high = sizes.upper(self.limit)
        self.free = _NO_VARIABLES
        for arg in args:
            if not arg.free <= self.free:
                self.free = self.free | arg.free if self.free else arg.free

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """A sum's bounds, on first use. Most sums are addresses, which nothing compares."""
            if name not in ("low", "high", "limit"):
                raise AttributeError(name)
            weights, low = self.payload
            limit = low
            for least, most in map(_weighted_bounds, self.args, weights):
                low, limit = low + least, limit + most
            self.low, self.limit, self.high = sizes.lower(low), limit, sizes.upper(limit)
            return getattr(self, name)

    def __bool__(self) -> bool:
        raise TypeError("an Expr has no value until the kernel runs: use select() or guard()")

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}x{self.lanes} {self.payload!r}>"

    def __add__(self, other: Operand) -> Expr:
        return binary("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return binary("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return binary("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return binary("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return binary("mul", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return binary("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        """Integers truncate, as in C. A divisor of zero counts as one, so no lane traps."""
        return binary("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return binary("div", other, self)

    def __floordiv__(self, divisor: int) -> Expr:
        """Of an index, by a positive number."""
        return divide_index(self, divisor)[0]

    def __mod__(self, divisor: int) -> Expr:
        return divide_index(self, divisor)[1]

    def __neg__(self) -> Expr:
        return unary("neg", self) if self.dtype.is_float else 0 - self

    def __abs__(self) -> Expr:
        return unary("abs", self) if self.dtype.is_float else select(self < 0, -self, self)

    def __and__(self, other: Operand) -> Expr:
        return binary("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return binary("or", self, other)

    def __xor__(self, other: Operand) -> Expr:
        return binary("xor", self, other)

    def __invert__(self) -> Expr:
        return self ^ (self.dtype.highest if not self.dtype.lowest else -1)

    def __lshift__(self, other: Operand) -> Expr:
        """The count must be below the type's width, here and in `>>`."""
        return binary("shl", self, other)

    def __rshift__(self, other: Operand) -> Expr:
        return binary("shr", self, other)

    def __lt__(self, other: Operand) -> Expr:
        return compare("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return compare("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return compare("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return compare("le", other, self)


_interned: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()


def node(
    op: str,
    dtype: DType,
    args: tuple[Expr, ...] = (),
    payload: Any = None,
    lanes: int = 1,
    bounds: tuple[int, int] = _UNBOUNDED,
) -> Expr:
    """Return the one Expr with these parts, unsimplified."""
    key = (op, id(dtype), args, payload.hex() if type(payload) is float else payload, lanes)
    found = _interned.get(key)
    if found is None:
        found = _interned[key] = Expr(op, dtype, args, payload, lanes, bounds)
    return found


# A ranged size is this index, which is 1, with that size as its weight.
UNIT = Expr("unit", DType.INDEX, bounds=(1, 1))


def const(value: float, dtype: DType) -> Expr:
    if isinstance(value, Dim):
        size = weighted_sum((), value)
        return size if dtype is DType.INDEX else node("cast", dtype, (size,))
    if isinstance(value, sizes.Ratio):
        return const(value.numerator, dtype) / const(value.denominator, dtype)
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return node("const", dtype, payload=float(dtype.numpy.type(value)))
    if value != int(value):
        raise TypeError(f"{value} is not a value of {dtype}: cast the other operand first")
    return node("const", dtype, payload=int(value), bounds=(int(value), int(value)))


def index(value: Index) -> Expr:
    return value if isinstance(value, Expr) else const(value, DType.INDEX)


def as_size(value: Expr) -> int | None:
    """The value of an index that depends on nothing but the run's sizes."""
    atoms, constant = linear_form(value)
    return atoms.get(UNIT, 0) + constant if atoms.keys() <= {UNIT} else None


def splat(value: Expr, lanes: int) -> Expr:
    return value if value.lanes == lanes else node("splat", value.dtype, (value,), lanes=lanes)


def unify(*operands: Operand) -> list[Expr]:
    """As expressions of one type and number of lanes."""
    exprs = [operand for operand in operands if isinstance(operand, Expr)]
    dtype = exprs[0].dtype if exprs else DType.INDEX
    lanes = 1
    for expr in exprs:
        if expr.dtype is not dtype:
            raise TypeError(f"mixed types: {', '.join(str(expr.dtype) for expr in exprs)}")
        lanes = max(lanes, expr.lanes)
    return [splat(x if isinstance(x, Expr) else const(x, dtype), lanes) for x in operands]


def unary(op: str, value: Expr) -> Expr:
    """neg, abs, sqrt, floor, ceil, trunc or round (to even) of a float."""
    return node(op, value.dtype, (value,), lanes=value.lanes)


def binary(op: str, left: Operand, right: Operand) -> Expr:
    """add, sub, mul, div, rem (C's %, of integers), and, or, xor, shl or shr."""
    if type(right) is int and op in ("add", "sub") and _is_scalar_index(left):
        return _shifted(left, right if op == "add" else -right)
    a, b = unify(left, right)
    if _is_scalar_index(a):
        if op in ("add", "sub"):
            return weighted_sum(((a, 1), (b, 1 if op == "add" else -1)))
        for term, factor in ((a, b), (b, a)) if op == "mul" else ():
            if (weight := as_size(factor)) is not None:
                return weighted_sum([(term, weight)])
    for known, other in ((a, b), (b, a)):
        if known.op != "const":
            continue
        if op == "mul" and known.payload == 1:
            return other
        if a.dtype is DType.BOOL and op in ("and", "or"):
            return other if known.payload == (op == "and") else known
    if op in ("div", "rem") and not a.dtype.is_float:
        traps = equal(b, 0)
        if not a.dtype.is_unsigned and a.dtype is not DType.INDEX:
            traps = traps | (equal(b, -1) & equal(a, a.dtype.lowest))
        b = select(traps, 1, b)
    return node(op, a.dtype, (a, b), lanes=a.lanes)


def compare(op: str, left: Operand, right: Operand) -> Expr:
    a, b = unify(left, right)
    if a.dtype is DType.INDEX and a.lanes == 1:
        gap = b - a
        always = {"lt": gap.low > 0, "le": gap.low >= 0, "eq": gap.low == gap.high == 0}[op]
        never = gap.high < (op == "lt") or (op == "eq" and gap.low > 0)
        if always or never:
            return const(always, DType.BOOL)
    return node(op, DType.BOOL, (a, b), lanes=a.lanes)


def equal(left: Operand, right: Operand) -> Expr:
    return compare("eq", left, right)


def select(condition: Expr, chosen: Operand, otherwise: Operand) -> Expr:
    """Both sides are evaluated: to keep a load from happening, use `guard`."""
    a, b = unify(chosen, otherwise)
    if condition.op == "const":
        return a if condition.payload else b
    lanes = max(condition.lanes, a.lanes)
    args = (splat(condition, lanes), splat(a, lanes), splat(b, lanes))
    return node("select", a.dtype, args, None, lanes, (min(a.low, b.low), max(a.high, b.high)))


# Index arithmetic is kept as a sum of atoms with sizes as weights. That shows which loads are
# contiguous, and lets the // and % of a reshape cancel against the strides of a load.


def linear_form(value: Expr) -> tuple[dict[Expr, int], int]:
    """Split an index into weighted atoms and a constant."""
    if value.op == "const":
        return {}, value.payload
    if value.op == "affine":
        weights, constant = value.payload
        return dict(zip(value.args, weights, strict=True)), constant
    return {value: 1}, 0


def weighted_sum(terms: Iterable[tuple[Index, int]], constant: int = 0) -> Expr:
    total: dict[Expr, int] = {}
    for term, weight in terms:
        atoms, offset = linear_form(term) if isinstance(term, Expr) else ({}, term)
        if offset:
            constant += offset * weight
        for atom, inner_weight in atoms.items():
            total[atom] = total.get(atom, 0) + inner_weight * weight
    if isinstance(constant := constant + total.pop(UNIT, 0), Dim):
        total[UNIT] = constant - constant.terms.get((), 0)
        constant = constant.terms.get((), 0)
    ordered = sorted((t for t in total.items() if t[1]), key=lambda t: -sizes.typical(t[1]))
    for atom, weight in ordered:
        if atom.op == "mod":  # n * (x // n) + x % n is x
            whole, divisor = atom.args[0], atom.payload
            quotient = whole // divisor
            parts = linear_form(quotient)[0]
            if parts and all(
                p in total and total[p] == w * weight * divisor for p, w in parts.items()
            ):
                undo = [(atom, -weight), (quotient, -weight * divisor), (whole, weight)]
                return weighted_sum([*ordered, *undo], constant)
    if not ordered:
        return index(constant)
    if len(ordered) == 1 and ordered[0][1] == 1 and not constant:
        return ordered[0][0]
    args, weights = zip(*ordered, strict=True)
    return node("affine", DType.INDEX, args, (weights, constant))


def _weighted_bounds(atom: Expr, weight: int) -> tuple[int, int]:
    if atom is UNIT or sizes.lower(weight) >= 0:
        return weight * atom.low, weight * atom.limit
    if sizes.upper(weight) <= 0:
        return weight * atom.limit, weight * atom.low
    ends = [
        w * x for w in (sizes.lower(weight), sizes.upper(weight)) for x in (atom.low, atom.high)
    ]
    return min(ends), max(ends)


def _is_scalar_index(value: Operand) -> TypeGuard[Expr]:
    return isinstance(value, Expr) and value.dtype is DType.INDEX and value.lanes == 1


def _shifted(value: Expr, by: int) -> Expr:
    """`value + by`, the quick way: unrolled tiles ask for little else."""
    if not by:
        return value
    if value.op != "affine" or (len(value.args) == 1 and value.args[0] is not UNIT):
        return weighted_sum(((value, 1),), by)
    weights, constant = value.payload
    return node("affine", DType.INDEX, value.args, (weights, constant + by))


def _split_multiples(value: Expr, divisor: int) -> tuple[Expr, Expr]:
    """Return q and r with value = divisor * q + r, moving into q all that plainly divides."""
    atoms, constant = linear_form(value)
    carry, constant = sizes.split_multiple(constant + atoms.pop(UNIT, 0), divisor)
    if not isinstance(divisor, Dim):
        more = (constant.terms.get((), 0) if isinstance(constant, Dim) else constant) // divisor
        carry, constant = carry + more, constant - more * divisor
    parts = [(atom, sizes.split_multiple(weight, divisor)) for atom, weight in atoms.items()]
    whole, rest = ([(atom, both[n]) for atom, both in parts] for n in (0, 1))
    return weighted_sum(whole, carry), weighted_sum(rest, constant)


@lru_cache(maxsize=8192)
def divide_index(value: Expr, divisor: int) -> tuple[Expr, Expr]:
    """Floor quotient and remainder. A ranged divisor that is zero counts as one."""
    if value.dtype is not DType.INDEX or sizes.upper(divisor) <= 0:
        raise TypeError("// and % take an index and a positive number")
    if value.lanes > 1:
        quotient = node("floordiv", DType.INDEX, (value,), divisor, value.lanes)
        return quotient, value - quotient * divisor
    if (size := as_size(value)) is not None:
        return index(size // divisor), index(size % divisor)
    whole, rest = _split_multiples(value, divisor)
    if isinstance(divisor, Dim):
        low = min(rest.low // max(end, 1) for end in divisor.bounds)
        limit = 0 if is_sure(rest.limit < divisor) else rest.limit // divisor
    else:
        low, limit = rest.low // divisor, rest.limit // divisor
    if low == limit:
        return whole + low, rest - low * divisor
    for factor in _shared_factors(linear_form(rest)[0].values(), divisor):
        coarse, fine = _split_multiples(rest, factor)
        if fine.low >= 0 and is_sure(fine.limit < factor):
            quotient, remainder = divide_index(coarse, divisor // factor)
            return whole + quotient, remainder * factor + fine
    remainder = node("mod", DType.INDEX, (rest,), divisor, 1, (0, divisor - 1))
    if rest.op == "floordiv":
        return whole + rest.args[0] // (rest.payload * divisor), remainder
    return whole + node("floordiv", DType.INDEX, (rest,), divisor, 1, (low, limit)), remainder


def _shared_factors(weights: Iterable[int], divisor: int) -> list[int]:
    """Those above 1 that the divisor has in common with a weight, largest first."""
    factors = dict.fromkeys(sizes.common_factor(weight, divisor) for weight in weights)
    return sorted((factor for factor in factors if factor != 1), key=sizes.typical, reverse=True)


def walk(
    root: Expr,
    children: Callable[[Expr], Sequence[Expr]] = lambda expr: expr.args,
    done: Callable[[Expr], bool] = lambda _: False,
) -> Iterator[Expr]:
    """Yield each subterm that is not `done` once, operands first. Uses no recursion."""
    seen: set[Expr] = set()
    stack = [(root, False)]
    while stack:
        expr, ready = stack.pop()
        if ready:
            yield expr
        elif expr not in seen and not done(expr):
            seen.add(expr)
            stack.append((expr, True))
            stack.extend((child, False) for child in reversed(children(expr)))
