"""Finds and replaces sizes within tuples, lists and dataclasses, at any depth."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

from packager.ir.sizes.dim import (
    Atom,
    Dim,
    Dimension,
    Ratio,
    dimensions_of,
    evaluated,
    maximum,
    minimum,
)
from packager.ir.sizes.measured import Measured

_ON_SIZES: Mapping[str, Callable[..., int]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": minimum,
    "max": maximum,
}


def _sizes_in(item: object) -> Iterator[Dim]:
    if isinstance(item, Dim):
        yield item
    elif type(item) is not int and is_dataclass(item):
        yield from _sizes_in([getattr(item, each.name) for each in fields(item)])
    elif isinstance(item, tuple | list):
        for each in item:
            yield from _sizes_in(each)


def is_ranged(item: object) -> bool:
    return any(True for _ in _sizes_in(item))


def dimensions_in(item: object) -> tuple[Dimension, ...]:
    return dimensions_of(_sizes_in(item))


def measured_in(item: object) -> tuple[Measured, ...]:
    """In the order in which a run measures them."""
    return tuple(each for each in dimensions_in(item) if isinstance(each, Measured))


def renamed(item: Any, old: Dimension, new: Dimension) -> Any:
    """`item`, as `at` takes it, with a dimension that takes the same sizes in place of another."""

    def factor(atom: Atom) -> int:
        if isinstance(atom, Dimension):
            return (new if atom is old else atom).size
        return _ON_SIZES[atom.op](*renamed(atom.operands, old, new))

    if old not in dimensions_in(item):
        return item
    if isinstance(item, Dim):
        return sum(n * math.prod(map(factor, m)) for m, n in item.terms.items())
    if isinstance(item, tuple):
        items = [renamed(each, old, new) for each in item]
        return item._make(items) if hasattr(item, "_make") else tuple(items)
    return replace(item, **{f.name: renamed(getattr(item, f.name), old, new) for f in fields(item)})


def at(item: Any, sizes: Sequence[int] | Mapping[int, int] | None = None) -> Any:
    """A size, or tuples of them at any depth, for these sizes or else the typical ones."""
    if isinstance(item, Dim):
        return item.typical if sizes is None else int(evaluated(item, sizes))
    if isinstance(item, Ratio):
        return at(item.numerator, sizes) / at(item.denominator, sizes)
    if isinstance(item, tuple) and is_ranged(item):
        items = [at(each, sizes) for each in item]
        return item._make(items) if hasattr(item, "_make") else tuple(items)
    if is_dataclass(item) and not isinstance(item, type) and is_ranged(item):
        return replace(item, **{f.name: at(getattr(item, f.name), sizes) for f in fields(item)})
    return item
