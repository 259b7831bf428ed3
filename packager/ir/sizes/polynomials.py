"""Polynomials with integer coefficients, as maps from monomials. They know nothing of sizes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol, TypeAlias, TypeVar


@dataclass(frozen=True)
class Joint:
    """Bounds any product of one tensor's factors, one for each axis. They all start at 0."""

    high: int
    tensor: object
    axis: int


class Factor(Protocol):
    text: str  # orders the factors
    low: int
    high: int
    joint: Joint | None


F = TypeVar("F", bound=Factor)
Terms: TypeAlias = Mapping[tuple[F, ...], int]  # the constant's monomial is ()


def rank(monomial: tuple[Factor, ...]) -> tuple[int, list[str]]:
    """The graded lexicographic order."""
    return len(monomial), [factor.text for factor in monomial]


def collected(terms: Iterable[tuple[tuple[F, ...], int]]) -> Terms[F]:
    total: dict[tuple[F, ...], int] = {}
    for monomial, coefficient in terms:
        total[monomial] = total.get(monomial, 0) + coefficient
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def add(a: Terms[F], b: Terms[F], times: int = 1) -> Terms[F]:
    return collected([*a.items(), *((monomial, times * n) for monomial, n in b.items())])


def multiply(a: Terms[F], b: Terms[F]) -> Terms[F]:
    if len(b) == 1 and () in b:
        return {monomial: n * b[()] for monomial, n in a.items()}
    return collected(
        (tuple(sorted(x + y, key=lambda factor: factor.text)) if x and y else x + y, m * n)
        for x, m in a.items()
        for y, n in b.items()
    )


def divide(a: Terms[F], b: Terms[F]) -> tuple[Terms[F], Terms[F]]:
    """Long division: q and r with a = q * b + r. Terms that do not divide exactly stay in r."""
    lead = max(b, key=rank)
    quotient: Terms[F] = {}
    while divisible := [m for m in a if Counter(lead) <= Counter(m) and a[m] % b[lead] == 0]:
        monomial = max(divisible, key=rank)
        term = {tuple((Counter(monomial) - Counter(lead)).elements()): a[monomial] // b[lead]}
        quotient, a = add(quotient, term), add(a, multiply(term, b), -1)
    return quotient, a


def bounds(terms: Terms[F]) -> tuple[int, int]:
    """With the factors taken as independent.

    Each is counted from its lower bound, which shows that `n * m - m` is never negative.
    """
    parts: list[tuple[tuple[F, ...], int]] = []
    for monomial, coefficient in terms.items():
        term: Terms[F] = {(): coefficient}
        for factor in monomial:
            term = multiply(term, {(factor,): 1, (): factor.low})
        parts += term.items()
    shifted = collected(parts)
    spans = [n * _span(monomial) for monomial, n in shifted.items() if monomial]
    constant = shifted.get((), 0)
    return constant + sum(min(n, 0) for n in spans), constant + sum(max(n, 0) for n in spans)


def _span(monomial: tuple[Factor, ...]) -> int:
    total = math.prod(factor.high - factor.low for factor in monomial)
    highs = {factor.joint: factor.high for factor in monomial if factor.joint}
    for tensor, most in {joint.tensor: joint.high for joint in highs}.items():
        apart = math.prod(high for joint, high in highs.items() if joint.tensor is tensor)
        total = total // apart * min(apart, most)
    return total
