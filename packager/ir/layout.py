"""Layouts: the order of a tensor's axes in memory, outermost first."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from packager.ir.sizes import upper

Layout: TypeAlias = tuple[int, ...]


def row_major(rank: int) -> Layout:
    return tuple(range(rank))


def with_innermost(axis: int, rank: int) -> Layout:
    """Row-major but for `axis`. With axis 1, this is channels-last."""
    return (*(other for other in range(rank) if other != axis), axis)


def from_strides(strides: Sequence[int]) -> Layout:
    return tuple(sorted(range(len(strides)), key=lambda axis: -upper(abs(strides[axis]))))


def long_axes(layout: Layout, shape: Sequence[int]) -> Layout:
    """The part of a layout that matters, since an axis of one element can go anywhere."""
    return tuple(axis for axis in layout if upper(shape[axis]) > 1)


def is_innermost(axis: int, layout: Layout, shape: Sequence[int]) -> bool:
    return upper(shape[axis]) <= 1 or long_axes(layout, shape)[-1] == axis


def is_row_major(layout: Layout, shape: Sequence[int]) -> bool:
    return long_axes(layout, shape) == long_axes(row_major(len(shape)), shape)


def dense_strides(layout: Layout, shape: Sequence[int]) -> tuple[int, ...]:
    """In elements. An axis of one element gets zero, so that equal views compare equal."""
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(long_axes(layout, shape)):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


def honours(strides: Sequence[int], layout: Layout, shape: Sequence[int]) -> bool:
    """Whether a strided view has the layout: gaps are allowed, except in the innermost axis."""
    steps = [strides[axis] for axis in long_axes(layout, shape)]
    return steps == sorted(steps, key=upper, reverse=True) and steps[-1:] in ([], [1])
