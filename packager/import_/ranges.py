"""The dimensions that have a range, narrowed to the sizes that the model takes.

An import notes what the operators need of their sizes. A need of one dimension removes sizes from
its range, and one that fixes a dimension by the others replaces it. The model is then imported
again, now with those needs provable. Whatever is left is checked before each run.
"""

from __future__ import annotations

import bisect
import keyword
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from packager.errors import PackagerError, quote
from packager.import_.range_text import Range
from packager.ir import sizes
from packager.ir.limits import DIMENSIONS
from packager.ir.sizes import Condition, Dim, Dimension, Requirement
from packager.runtime.expressions import parse_size

_MAX_SEARCHED = 1 << 20  # combinations of sizes
_FUNCTIONS = {"min": sizes.minimum, "max": sizes.maximum}


def size_from_text(text: str, symbols: Mapping[str, int]) -> int | None:
    """Of an expression over the symbols. None if it is none."""
    try:
        size: int = parse_size(text)({**symbols, **_FUNCTIONS})
    except (ValueError, KeyError, TypeError, ZeroDivisionError):
        return None
    return size if isinstance(size, int | Dim) and not isinstance(size, bool) else None


@dataclass(frozen=True)
class _Domain:
    given: Range
    symbol: str
    low: int
    high: int
    allowed: np.ndarray | None = None  # None for all
    reason: str = ""  # of its first narrowing
    formula: str | None = None  # by the symbols of earlier dimensions, if those decide it


class Ranges:
    def __init__(self) -> None:
        self._domains: dict[str, _Domain] = {}
        self._sizes: dict[str, int] = {}
        self.dimensions: list[Dimension] = []

    def size_of(self, name: str, given: Range) -> int:
        """In this attempt. Ask in the same order in each."""
        if name not in self._domains:
            DIMENSIONS.check(len(self._domains) + 1, "{} dimensions or more have a range")
            self._domains[name] = _Domain(given, self._symbol(name), given.low, given.high)
        if name not in self._sizes:
            self._sizes[name] = self._make(name, self._domains[name])
        return self._sizes[name]

    def given(self, dimension: Dimension) -> Range:
        return self._domains[dimension.name].given

    def reason(self, dimension: Dimension) -> str:
        """Why its range is narrower than that."""
        return self._domains[dimension.name].reason

    def _symbol(self, name: str) -> str:
        is_plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        symbol = name if is_plain and name not in _FUNCTIONS else f"dim{len(self._domains)}"
        while any(symbol == each.symbol for each in self._domains.values()):
            symbol += "_"
        return symbol

    def _make(self, name: str, domain: _Domain) -> int:
        if domain.formula is not None:
            symbols = {self._domains[other].symbol: size for other, size in self._sizes.items()}
            size = size_from_text(domain.formula, symbols)
            assert size is not None
            for within in (size >= domain.low, size <= domain.high):
                sizes.demand(within, f"{quote(name)} is outside {domain.low}..{domain.high}")
            if sizes.upper(size) < domain.low or sizes.lower(size) > domain.high:
                raise _no_size(name, domain, f"it must be {size}")
            return size
        if domain.low == domain.high:
            return domain.low
        span, index = (domain.low, domain.high), len(self.dimensions)
        self.dimensions.append(
            Dimension(name, domain.symbol, index, span, domain.given.typical, domain.allowed)
        )
        return self.dimensions[-1].size

    def narrow(self, requirements: Sequence[Requirement], extents: Iterable[int]) -> bool:
        """Whether they changed anything. Then the next attempt starts, with new dimensions.

        `extents` are those that schedules are chosen for.
        """
        before = dict(self._domains)
        for each in requirements:
            dimension, *others = sizes.dimensions_in(each.condition.gap)
            if not others:
                self._restrict(dimension, each)
        is_same = all(self._domains[name] is domain for name, domain in before.items())
        is_same = is_same and not any(self._eliminate(each.condition) for each in requirements)
        if is_same and not (self._move_typical(requirements) or self._fill(extents, requirements)):
            return False
        self._sizes, self.dimensions = {}, []
        return True

    def _restrict(self, dimension: Dimension, requirement: Requirement) -> None:
        domain, condition = self._domains[dimension.name], requirement.condition
        if dimension.allowed is None:
            low, high = _bisected(domain, dimension.index, condition)
            allowed = None
        else:
            old = dimension.allowed if domain.allowed is None else domain.allowed
            allowed = old[condition.holds({dimension.index: old})]
            if len(allowed) == len(old):
                return
            if not len(allowed):
                raise _no_size(dimension.name, domain, requirement.reason)
            low, high = int(allowed[0]), int(allowed[-1])
        if allowed is not None or (low, high) != (domain.low, domain.high):
            reason = domain.reason or requirement.reason
            narrowed = replace(domain, low=low, high=high, allowed=allowed, reason=reason)
            self._domains[dimension.name] = narrowed

    def _eliminate(self, condition: Condition) -> bool:
        """Solve an equality for its last dimension."""
        *others, last = sizes.dimensions_in(condition.gap)
        domain = self._domains[last.name]
        for sign in (1, -1) if condition.is_equality and others else ():
            if last not in sizes.dimensions_in(formula := last.size - sign * condition.gap):
                # Its own needs show again in the next attempt, as those of the formula.
                self._domains[last.name] = replace(domain, formula=str(formula))
                return True
        return False

    def _move_typical(self, requirements: Sequence[Requirement]) -> bool:
        """To the nearest sizes that the model takes, since schedules are chosen at them."""
        usual = {each.index: each.typical for each in self.dimensions}
        moved: set[Dimension] = set()
        for broken in (each for each in requirements if not each.condition.holds(usual)):
            tied, conditions = _tied_to(broken.condition, [r.condition for r in requirements])
            if not (found := _nearest_sizes(tied, conditions)):
                given = ", ".join(f"{quote(each.name)} is {each.typical}" for each in tied)
                raise PackagerError(
                    f"the model takes no sizes near the typical ones, where {given}: "
                    f"{broken.reason}\n  give sizes that it takes, as in LOW..HIGH@TYPICAL"
                )
            usual |= self._set_typical(tied, found)
            moved.update(tied)
        return bool(moved)

    def _fill(self, extents: Iterable[int], requirements: Sequence[Requirement]) -> bool:
        """Move the typical sizes to where one more extent is above zero, and no other is lost."""
        unsure = [each for each in dict.fromkeys(extents) if isinstance(each > 0, Condition)]
        kept = [each.condition for each in requirements]
        kept += [Condition(each - 1) for each in unsure if sizes.typical(each) > 0]
        for wanted in (Condition(each - 1) for each in unsure if sizes.typical(each) <= 0):
            tied, conditions = _tied_to(wanted, [wanted, *kept])
            if found := _nearest_sizes(tied, conditions):
                self._set_typical(tied, found)
                return True
        return False

    def _set_typical(self, dimensions: list[Dimension], found: list[int]) -> dict[int, int]:
        """Returns them by index."""
        for each, size in zip(dimensions, found, strict=True):
            domain = self._domains[each.name]
            self._domains[each.name] = replace(domain, given=replace(domain.given, typical=size))
        return {each.index: size for each, size in zip(dimensions, found, strict=True)}

    def notes(self) -> list[str]:
        """One for each dimension whose range holds sizes that the model does not take."""
        found = {each.name: each for each in self.dimensions}
        return [
            f"of the range {domain.given}, the model takes only these sizes of {quote(name)}: "
            f"{found[name].allowed_text if name in found else domain.low}\n  "
            f"with others, {domain.reason}"
            for name, domain in self._domains.items()
            if domain.reason and domain.formula is None
        ]


def _tied_to(first: Condition, others: list[Condition]) -> tuple[list[Dimension], list[Condition]]:
    """The conditions that share dimensions with it, at any remove, and all their dimensions."""
    conditions, count = [first], 0
    while count < len(conditions):
        count, tied = len(conditions), sizes.dimensions_in([each.gap for each in conditions])
        conditions = [each for each in others if set(tied) & set(sizes.dimensions_in(each.gap))]
    return list(sizes.dimensions_in([each.gap for each in conditions])), conditions


def _nearest_sizes(dimensions: list[Dimension], conditions: list[Condition]) -> list[int]:
    """Empty if there are none near the typical ones."""
    count, axes = int(_MAX_SEARCHED ** (1 / len(dimensions))), []
    for each in dimensions:
        near = np.arange(
            max(each.low, each.typical - count), min(each.high, each.typical + count) + 1
        )
        near = near if each.allowed is None else each.allowed
        near = near[near > 0]
        axes.append(near[np.argsort(abs(near - each.typical), kind="stable")[:count]])
    grid = dict(zip((each.index for each in dimensions), np.ix_(*axes), strict=True))
    distance = sum(abs(np.log(grid[each.index] / each.typical)) for each in dimensions)
    for condition in conditions:
        distance = np.where(condition.holds(grid), distance, np.inf)
    best = np.unravel_index(np.argmin(distance), np.shape(distance))
    found = [int(axis[n]) for axis, n in zip(axes, best, strict=True)]
    return found if np.isfinite(np.min(distance)) else []


def _bisected(domain: _Domain, index: int, condition: Condition) -> tuple[int, int]:
    """For a range that is too wide to enumerate: its ends, moved to where an inequality holds."""
    span = range(domain.low, domain.high + 1)
    first, last = (bool(condition.holds({index: span[end]})) for end in (0, -1))
    if condition.is_equality or first == last:
        return domain.low, domain.high
    edge = bisect.bisect(span, False, key=lambda size: condition.holds({index: size}) == last)
    return (span[edge], domain.high) if last else (domain.low, span[edge - 1])


def _no_size(name: str, domain: _Domain, reason: str) -> PackagerError:
    return PackagerError(
        f"the model takes no size of {quote(name)} in the range {domain.given}: {reason}\n"
        "  give it another range"
    )
