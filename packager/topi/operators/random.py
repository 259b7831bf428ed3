"""Random numbers, as a function of a key and of each element's position.

So they are the same on any number of threads, and they fuse like any other operator.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from packager.ir.dtype import DType
from packager.ir.graph import SEED, TensorType
from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.kernel.maths import mathlib, trigonometry
from packager.topi.arguments import numbered_type
from packager.topi.operators.control import planned
from packager.topi.registry import Kind, Trait, operator
from packager.topi.tensor import Routine, Tensor, compute

RANDOM_KEY, RANDOM = "RandomKey", "Random"
# Threefry-2x32, of Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3".
_ROTATIONS, _PARITY, _ROUNDS = (13, 15, 26, 6, 17, 29, 16, 24), 0x1BD11BDA, 20


def threefry(key: Sequence[Expr], counter: Sequence[Expr]) -> tuple[Expr, Expr]:
    """Two uint32 of each."""
    keys = [*key, key[0] ^ key[1] ^ _PARITY]
    a, b = counter[0] + keys[0], counter[1] + keys[1]
    for number in range(1, _ROUNDS + 1):
        a, bits = a + b, _ROTATIONS[(number - 1) % len(_ROTATIONS)]
        b = (b << bits | b >> 32 - bits) ^ a
        if number % 4 == 0:
            turn = number // 4
            a, b = a + keys[turn % 3], b + keys[(turn + 1) % 3] + turn
    return a, b


def _words(number: Expr) -> tuple[Expr, Expr]:
    wide = e.cast(number, DType.INT64)
    return e.cast(wide, DType.UINT32), e.cast(wide >> 32, DType.UINT32)


def _joined(low: Expr, high: Expr) -> Expr:
    return e.cast(high, DType.INT64) << 32 | e.cast(low, DType.INT64)


@operator(SEED, kind=Kind.OPAQUE, traits=Trait.PLANNED)
def seed() -> Routine:
    """The caller's seed, and how many runs there have been since it was set."""
    return planned(TensorType(DType.INT64, (2,)))


@operator(RANDOM_KEY, kind=Kind.REDUCTION)  # which keeps it out of its reader's kernel
def random_key(seeding: Tensor, *counters: Tensor) -> Tensor:
    """Of one node, in one run and one trip of each loop around it."""
    key = _words(seeding[0])
    for counter in (seeding[1], *(each[()] for each in counters)):
        key = threefry(key, _words(counter))
    return compute((), DType.INT64, lambda: _joined(*key))


def _uniform(bits: Expr) -> Expr:
    """From 0 to below 1, in float32."""
    return e.cast(e.cast(bits >> 8, DType.INT32), DType.FLOAT32) * 2.0**-24


@operator(RANDOM, kind=Kind.MOVEMENT)
def random(key: Tensor, *, shape: Sequence[int], to: int, is_normal: bool) -> Tensor:
    """Standard normal, or else uniform from 0 to below 1."""
    dtype = numbered_type(to)

    def element(*i: Expr) -> Expr:
        a, b = threefry(_words(key[()]), _words(e.ravel(i, shape)))
        if is_normal:  # by Box and Muller
            radius = e.unary("sqrt", mathlib.log(1 - _uniform(a)) * -2)
            return radius * trigonometry.cos(_uniform(b) * math.tau)
        if dtype is DType.FLOAT64:
            return e.cast(_joined(a, b >> 11), dtype) * 2.0**-53
        return _uniform(a)

    return compute(shape, dtype, element)
