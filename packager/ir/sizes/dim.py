"""`Dim`, its arithmetic, and what its bounds prove."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias
from weakref import WeakValueDictionary

import numpy as np
import xxhash

from packager.errors import PackagerError, quote
from packager.ir.sizes import polynomials
from packager.ir.sizes.patterns import Pattern, pattern_of
from packager.ir.sizes.polynomials import Joint

# An expression of one dimension is judged by its value at every size, if there are no more.
_MAX_ENUMERATED = 1 << 20
_MAX_KEPT = 1 << 13
_SCATTER = 1_000_003
_OPERATIONS: Mapping[str, Callable[[Any, Any], Any]] = {
    "//": lambda a, b: a // np.maximum(b, 1),  # a divisor is zero only where a tensor is empty
    "%": lambda a, b: a % np.maximum(b, 1),
    "min": np.minimum,
    "max": np.maximum,
}
_Terms: TypeAlias = "polynomials.Terms[Atom]"
if TYPE_CHECKING:
    _Integer = int
else:
    _Integer = object


class RangeError(PackagerError):
    """The build needs to know more of a size than its range tells."""

    def __init__(self, need: str, *sizes: int) -> None:
        self.dimensions = dimensions_of(sizes)
        names = " and ".join(quote(each.name) for each in self.dimensions)
        fix = f"give {names} one size or a list of sizes, or a narrower range"
        if found := [each for each in self.dimensions if each.is_measured]:
            self.dimensions = ()  # since fixing the others would not help
            fix = (
                f"{found[-1].text} is {found[-1].name}, which depends on the data: fix the inputs "
                "that decide it with --const, or cut the model with --output-names"
            )
        super().__init__(f"{need}\n  {fix}")


def _exactly(op: str, a: int, b: int) -> int:
    """Beyond int64 too, where sizes with a joint bound are each at their largest."""
    if op in ("min", "max"):
        return min(a, b) if op == "min" else max(a, b)
    return divmod(a, max(b, 1))[op == "%"]


class Atom:
    """A factor of a monomial: a dimension, or an operation that is no polynomial."""

    joint: Joint | None = None
    is_measured = False

    def __init__(self, op: str, operands: tuple[int, ...], low: int, high: int) -> None:
        self.op, self.operands, self.low, self.high = op, operands, low, high
        self.dimensions = dimensions_of(operands)
        self._table: np.ndarray | None = None  # its value at each size of its one dimension
        self.text = _spelled(op, operands) if operands else ""
        self.typical = _exactly(op, *map(typical, operands)) if operands else 0
        self.witness = _exactly(op, *map(_witness, operands)) if operands else 0

    def at(self, sizes: Any) -> Any:
        """`sizes[n]` is that of dimension n: a number, or an array of them."""
        first = self.dimensions[0]
        if len(self.dimensions) > 1 or sizes[first.index] is not first.allowed:
            return self._computed(sizes)
        if len(sizes[first.index]) > _MAX_KEPT:
            return _long_table(self)
        if self._table is None:
            self._table = self._computed(sizes)
        return self._table

    def _computed(self, sizes: Any) -> Any:
        return _OPERATIONS[self.op](*(evaluated(each, sizes) for each in self.operands))


@lru_cache(maxsize=32)
def _long_table(atom: Atom) -> Any:
    """Too long to keep for every atom. Without it, nested ones take exponential time."""
    (only,) = atom.dimensions
    return atom._computed({only.index: only.allowed})


class Dimension(Atom):
    """One that the user gave a range. Kernels find its size at `index` in their list of sizes."""

    def __init__(
        self,
        name: str,
        symbol: str,
        index: int,
        span: tuple[int, int],
        typical: int,
        allowed: np.ndarray | None = None,
    ) -> None:
        """`symbol` is an identifier for it. `allowed` lists the sizes that the model takes."""
        super().__init__("dimension", (), *span)
        self.name, self.text, self.index = name, symbol, index
        self.dimensions = (self,)
        if allowed is None and self.high - self.low < _MAX_ENUMERATED:
            allowed = np.arange(self.low, self.high + 1)
        self.allowed = allowed
        self.typical = self.nearest(typical)
        self.witness = self.high if allowed is None else int(allowed[-1])
        self._atoms: dict[bytes, Atom] = {}
        self.size = _size({(self,): 1})  # which spells the operand of what follows
        self.size = self.canonical(self)

    def at(self, sizes: Any) -> Any:
        return sizes[self.index]

    def nearest(self, size: float) -> int:
        """The next that the model takes. Not zero, for which no schedule can be chosen."""
        size = min(max(round(size), self.low, 1), self.high)
        return (
            size if self.allowed is None else int(self.allowed[np.searchsorted(self.allowed, size)])
        )

    @cached_property
    def pattern(self) -> Pattern:
        return pattern_of(self.allowed)

    @property
    def allowed_text(self) -> str:
        return self.pattern.text(self.low, self.high)

    def canonical(self, atom: Atom) -> int:
        """One spelling for all atoms of this dimension that are multiples of one another.

        So where a height must be a multiple of 32, `height // 16` is `2 * (height // 32)`.
        """
        if self.allowed is None:
            return _size({(atom,): 1})
        values = atom.at({self.index: self.allowed})
        low, high = int(values.min()), int(values.max())
        if low == high:
            return low
        factor = int(np.gcd.reduce(values))
        key = xxhash.xxh3_128_digest((values // factor).tobytes())
        if key not in self._atoms:
            atom.low, atom.high = low, high
            if factor > 1:
                atom = Atom("//", (_size({(atom,): 1}), factor), low // factor, high // factor)
            self._atoms[key] = atom
        return _size({(self._atoms[key],): factor})


class Dim(_Integer):
    """A size that is not the same in every run. Arithmetic gives an `int` wherever it can.

    Kernels ask for the same few sums and products again and again, so there is one object for
    each polynomial, and it remembers its results.
    """

    __array_ufunc__ = None  # so that numpy's scalars defer to it

    def __init__(self, terms: _Terms) -> None:
        self.terms = terms  # highest degree first, and the constant last
        self.typical = sum(n * math.prod(atom.typical for atom in m) for m, n in terms.items())
        # Its value at the largest sizes, which tells most sizes apart with no need of bounds.
        self.witness = sum(n * math.prod(atom.witness for atom in m) for m, n in terms.items())
        self._hash = hash(self.typical + (self.witness - self.typical) * _SCATTER)
        self._key = object()  # since `==` would also match other spellings
        self._results: dict[tuple[object, object], int] = {}

    def _combined(self, operation: Callable[[_Terms, _Terms], _Terms], other: Any) -> int:
        key = operation, other._key if isinstance(other, Dim) else other
        if (found := self._results.get(key)) is None:
            found = self._results[key] = _size(operation(self.terms, _terms(other)))
        return found

    @cached_property
    def dimensions(self) -> tuple[Dimension, ...]:
        found = {each for m in self.terms for atom in m for each in atom.dimensions}
        return tuple(sorted(found, key=lambda each: each.index))

    @cached_property
    def bounds(self) -> tuple[int, int]:
        return _bounds(self)

    def __repr__(self) -> str:
        """A Python expression of the dimensions' symbols."""
        if self.dimensions[0].size == self:
            return self.dimensions[0].text
        text = ""
        for monomial, n in self.terms.items():
            is_bare = len(monomial) == n == 1
            factors = [a.text if is_bare or a.op not in "//%" else f"({a.text})" for a in monomial]
            product = " * ".join([str(abs(n))] * (abs(n) != 1 or not monomial) + factors)
            text += f" {'-' if n < 0 else '+'} {product}" if text else "-" * (n < 0) + product
        return text

    def __format__(self, _: str) -> str:
        return repr(self)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        if not isinstance(other, _WHOLE) or self.typical != typical(other):  # type: ignore[arg-type]
            return False
        gap = self - other
        return _witness(gap) == 0 and lower(gap) == 0 == upper(gap)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __bool__(self) -> bool:
        return self != 0

    def __add__(self, other: Any) -> Any:
        if type(other) is int and not other:
            return self
        if isinstance(other, _WHOLE):
            return self._combined(polynomials.add, other)
        return Ratio(self, 1).__add__(other)

    def __mul__(self, other: Any) -> Any:
        if type(other) is int and other in (0, 1):
            return other and self
        if isinstance(other, _WHOLE):
            return self._combined(polynomials.multiply, other)
        return Ratio(self, 1).__mul__(other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> int:
        return self._combined(polynomials.multiply, -1)

    def __sub__(self, other: Any) -> Any:
        return self + -other if isinstance(other, (*_NUMBER, Ratio)) else NotImplemented

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __abs__(self) -> int:
        return maximum(self, -self)

    def __floordiv__(self, other: int) -> int:
        return _quotient(self, other)

    def __rfloordiv__(self, other: int) -> int:
        return _quotient(other, self)

    def __mod__(self, other: int) -> int:
        return _remainder(self, other)

    def __rmod__(self, other: int) -> int:
        return _remainder(other, self)

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other

    def __rdivmod__(self, other: int) -> tuple[int, int]:
        return other // self, other % self

    def __truediv__(self, other: Any) -> Any:
        return Ratio(self, 1).__truediv__(other)

    def __rtruediv__(self, other: Any) -> Any:
        return Ratio(self, 1).__rtruediv__(other)

    def __ceil__(self) -> int:
        return self

    __floor__ = __ceil__

    def __ge__(self, other: Any) -> Any:
        return _at_least_zero(self - other) if isinstance(other, _NUMBER) else NotImplemented

    def __le__(self, other: Any) -> Any:
        return _at_least_zero(-(self - other)) if isinstance(other, _NUMBER) else NotImplemented

    def __gt__(self, other: Any) -> Any:
        return _negated(self <= other) if isinstance(other, _NUMBER) else NotImplemented

    def __lt__(self, other: Any) -> Any:
        return _negated(self >= other) if isinstance(other, _NUMBER) else NotImplemented

    def __index__(self, *_: object) -> NoReturn:
        raise RangeError(f"it needs a fixed size where it has {self}", self)

    __int__ = __float__ = __pow__ = bit_length = __index__


_WHOLE, _NUMBER = (int, Dim, Integral), (int, Dim, Real)  # the abstract ones are slow to test


@dataclass(frozen=True)
class Condition:
    """`gap >= 0`, or `gap == 0`, which holds for some sizes and not for others."""

    gap: int
    is_equality: bool = False

    def __bool__(self) -> bool:
        raise RangeError(f"it depends on whether {self}, which differs within the range", self.gap)

    def __str__(self) -> str:
        left = _size({m: n for m, n in _terms(self.gap).items() if n > 0})
        return f"{left} {'==' if self.is_equality else '>='} {left - self.gap}"

    def holds(self, sizes: Any) -> Any:
        """As `Atom.at` takes them."""
        gap = evaluated(self.gap, sizes)
        return gap == 0 if self.is_equality else gap >= 0


@dataclass(frozen=True)
class Ratio:
    """What `/` gives: exact, and of use once it is rounded. The denominator is positive."""

    numerator: int
    denominator: int

    @staticmethod
    def of(number: Any) -> Ratio:
        if isinstance(number, Ratio | Dim):
            return number if isinstance(number, Ratio) else Ratio(number, 1)
        exact = Fraction(int(number) if isinstance(number, Integral) else float(number))
        return Ratio(exact.numerator, exact.denominator)

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, Ratio | Dim | Real):
            return NotImplemented
        a, b = self, Ratio.of(other)
        numerator = a.numerator * b.denominator + b.numerator * a.denominator
        return _reduced(numerator, a.denominator * b.denominator)

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, Ratio | Dim | Real):
            return NotImplemented
        b = Ratio.of(other)
        return _reduced(self.numerator * b.numerator, self.denominator * b.denominator)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Ratio:
        return Ratio(-self.numerator, self.denominator)

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __truediv__(self, other: Any) -> Any:
        if not isinstance(other, Ratio | Dim | Real):
            return NotImplemented
        b = Ratio.of(other)
        sign = -1 if upper(b.numerator) < 0 else 1
        return self * Ratio(sign * b.denominator, sign * b.numerator)

    def __rtruediv__(self, other: Any) -> Any:
        return Ratio.of(other) / self if isinstance(other, _NUMBER) else NotImplemented

    def __floor__(self) -> int:
        return self.numerator // self.denominator

    def __ceil__(self) -> int:
        if isinstance(self.denominator, Dim):
            return (self.numerator - 1) // self.denominator + 1
        return (self.numerator + self.denominator - 1) // self.denominator

    def __float__(self) -> float:
        return float(self.numerator) / float(self.denominator)

    def __repr__(self) -> str:
        return f"({self.numerator}) / ({self.denominator})"


def _reduced(numerator: int, denominator: int) -> Ratio:
    common = math.gcd(*_terms(numerator).values(), *_terms(denominator).values())
    return Ratio(numerator // common, denominator // common)


def lower(size: int) -> int:
    return size.bounds[0] if isinstance(size, Dim) else size


def upper(size: int) -> int:
    return size.bounds[1] if isinstance(size, Dim) else size


def typical(size: int) -> int:
    return size.typical if isinstance(size, Dim) else size


def _witness(size: int) -> int:
    return size.witness if isinstance(size, Dim) else size


def is_sure(condition: object) -> bool:
    """Whether a comparison holds for every size."""
    return not isinstance(condition, Condition) and bool(condition)


def equal(a: int, b: int) -> Any:
    """`a == b` as a bool where the bounds decide it, and otherwise as a `Condition`."""
    gap = a - b
    return gap == 0 if gap == 0 or not lower(gap) <= 0 <= upper(gap) else Condition(gap, True)


def indicator(condition: object) -> int:
    """1 where a comparison holds, and 0 where it does not."""
    if not isinstance(condition, Condition):
        return int(bool(condition))
    gap = -abs(condition.gap) if condition.is_equality else condition.gap
    return minimum(maximum(gap + 1, 0), 1)


def minimum(a: int, b: int) -> int:
    if (is_first := is_sure(a <= b)) or is_sure(b <= a):
        return a if is_first else b
    return _atom("min", a, b, min(lower(a), lower(b)), min(upper(a), upper(b)))


def maximum(a: int, b: int) -> int:
    if (is_first := is_sure(b <= a)) or is_sure(a <= b):
        return a if is_first else b
    return _atom("max", a, b, max(lower(a), lower(b)), max(upper(a), upper(b)))


def as_factor(size: int) -> int:
    """The same size as one atom, for a long sum that products would multiply out."""
    return _atom("max", size, lower(size), lower(size), upper(size))


def split_multiple(size: int, divisor: int) -> tuple[int, int]:
    """q and r with size = q * divisor + r, where q takes all that plainly divides."""
    if not isinstance(size, Dim) and not isinstance(divisor, Dim):
        return (0, size) if size % divisor else (size // divisor, 0)
    quotient, rest = polynomials.divide(_terms(size), _terms(divisor))
    return _size(quotient), _size(rest)


def common_factor(a: int, b: int) -> int:
    """A positive size that plainly divides both: for numbers, the greatest."""
    for factor, multiple in ((a, b), (b, a)):
        if (
            isinstance(factor, Dim)
            and lower(factor) >= 0
            and not split_multiple(multiple, factor)[1]
        ):
            return factor
    monomials = [*_terms(a), *_terms(b)]
    shared = (atom for atom in monomials[0] if atom.low >= 0 and all(atom in m for m in monomials))
    return _size({tuple(dict.fromkeys(shared)): math.gcd(*_terms(a).values(), *_terms(b).values())})


def dimensions_of(sizes: Iterable[object]) -> tuple[Dimension, ...]:
    found = {each for size in sizes if isinstance(size, Dim) for each in size.dimensions}
    return tuple(sorted(found, key=lambda each: each.index))


def evaluated(size: int, sizes: Any) -> Any:
    """As `Atom.at`, so for arrays of sizes too."""
    return sum(n * math.prod(atom.at(sizes) for atom in m) for m, n in _terms(size).items())


def _terms(size: Any) -> _Terms:
    return size.terms if isinstance(size, Dim) else {(): int(size)} if size else {}


_dims: WeakValueDictionary[frozenset[tuple[tuple[Atom, ...], int]], Dim] = WeakValueDictionary()


def _size(terms: _Terms) -> int:
    if not any(terms):  # no monomial but the constant's
        return terms.get((), 0)
    if (size := _dims.get(key := frozenset(terms.items()))) is None:
        order = sorted(terms.items(), key=lambda t: (-len(t[0]), polynomials.rank(t[0])))
        size = _dims[key] = Dim(dict(order))
    return size


def _bounds(size: Dim) -> tuple[int, int]:
    terms = size.terms
    low, high = polynomials.bounds(terms)
    if sum(map(len, terms)) == 1:
        return low, high
    first, *others = size.dimensions
    if not others and first.allowed is not None and max(-low, high) < 1 << 62:
        values = evaluated(size, {first.index: first.allowed})
        return int(values.min()), int(values.max())
    for shared in set.intersection(*map(set, terms)):  # what is left may have one dimension
        rest = _size(polynomials.divide(terms, {(shared,): 1})[0])
        ends = [a * b for a in (shared.low, shared.high) for b in (lower(rest), upper(rest))]
        low, high = max(low, min(ends)), min(high, max(ends))
    return low, high


def _at_least_zero(gap: int | Ratio) -> bool | Condition:
    if isinstance(gap, Ratio):
        gap = gap.numerator
    return lower(gap) >= 0 if lower(gap) >= 0 or upper(gap) < 0 else Condition(gap)


def _negated(condition: bool | Condition) -> bool | Condition:
    return Condition(-condition.gap - 1) if isinstance(condition, Condition) else not condition


_atoms: WeakValueDictionary[tuple[object, ...], Atom] = WeakValueDictionary()


@lru_cache(maxsize=4096)
def _atom(op: str, a: int, b: int, low: int, high: int) -> int:
    if low == high:
        return low
    if op in ("min", "max"):
        a, b = sorted((a, b), key=str, reverse=True)
    atom = _atoms.get((op, a, b)) or _atoms.setdefault((op, a, b), Atom(op, (a, b), low, high))
    first, *others = atom.dimensions
    return _size({(atom,): 1}) if others else first.canonical(atom)


def _spelled(op: str, operands: tuple[int, ...]) -> str:
    if op in ("min", "max"):
        return f"{op}({operands[0]}, {operands[1]})"
    a, b = operands
    texts = map(str, (a, b if lower(b) > 0 else f"max({b}, 1)"))
    return f" {op} ".join(f"({text})" if " " in text or "-" in text else text for text in texts)


def _cancelled(size: int, divisor: int) -> tuple[int, int, int, int]:
    """size / divisor as whole + rest / by, and the factor that was cancelled from the last two."""
    whole, rest = split_multiple(size, divisor)
    if isinstance(rest, Dim) and len(dimensions_of([size])) > 1:
        whole, rest = 0, size  # apart, the two would have loose bounds
    elif not isinstance(divisor, Dim):
        carry = _terms(rest).get((), 0) // divisor
        whole, rest = whole + carry, rest - carry * divisor
    common = math.gcd(*_terms(rest).values(), *_terms(divisor).values())
    return whole, split_multiple(rest, common)[0], split_multiple(divisor, common)[0], common


@lru_cache(maxsize=4096)
def _quotient(size: int, divisor: int) -> int:
    """Here and in `_remainder`, a divisor that can be positive counts as 1 where it is not."""
    if upper(divisor) < 0:
        return -size // -divisor
    if not divisor:
        raise ZeroDivisionError
    whole, rest, by, _ = _cancelled(size, divisor)
    if is_sure(rest >= -by) and is_sure(rest < 0):
        return whole - 1
    if not rest or (is_sure(rest >= 0) and is_sure(rest < by)):
        return whole
    if isinstance(rest, Dim) and not isinstance(by, Dim):
        (lead, n), *others = rest.terms.items()
        if n < 0 and len(rest.dimensions) == 1:  # so that both ways to round up give one atom
            return whole - _quotient(by - 1 - rest, by)
        is_nested = n == len(lead) == 1 and lead[0].op == "//" and not any(m for m, _ in others)
        if is_nested and not isinstance(inner := lead[0].operands[1], Dim):
            return whole + (lead[0].operands[0] + rest.terms.get((), 0) * inner) // (inner * by)
    ends = [a // max(b, 1) for a in (lower(rest), upper(rest)) for b in (lower(by), upper(by))]
    return whole + _atom("//", rest, by, min(ends), max(ends))


@lru_cache(maxsize=4096)
def _remainder(size: int, divisor: int) -> int:
    if upper(divisor) < 0:
        return -(-size % -divisor)
    _, rest, by, common = _cancelled(size, divisor)
    if not rest or (is_sure(rest >= 0) and is_sure(rest < by)):
        return rest * common
    return _atom("%", rest, by, 0, max(upper(by) - 1, 0)) * common
