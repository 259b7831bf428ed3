"""Symbolic sizes and the index algebra over them, against Python's integers."""

import itertools
import math
import operator
import random

import pytest

from packager.ir import sizes
from packager.ir.sizes import Condition, Dimension, RangeError
from packager.kernel import expr as e
from packager.runtime.expressions import parse_size

SPANS = {"n": (1, 4), "h": (0, 9), "w": (3, 20)}
POINTS = list(itertools.product(*(range(low, high + 1) for low, high in SPANS.values())))


def dimensions():
    pairs = enumerate(SPANS.items())
    return [Dimension(name, name, n, span, span[1] - 1).size for n, (name, span) in pairs]


def random_size(rng, leaves, depth):
    """A size, and its value at each of POINTS."""
    if not depth or rng.random() < 0.15:
        if rng.random() < 0.3:
            return (number := rng.randint(-3, 9)), [number] * len(POINTS)
        return leaves[n := rng.randrange(3)], [point[n] for point in POINTS]
    (a, xs), (b, ys) = (random_size(rng, leaves, depth - 1) for _ in range(2))
    plain = [operator.add, operator.sub, operator.mul]
    choices = [*zip(plain, plain, strict=True), (sizes.minimum, min), (sizes.maximum, max)]
    choices.append((lambda x, y: sizes.indicator(x < y), operator.lt))
    if min(ys) > 0:
        dividing = [operator.floordiv, operator.mod, lambda x, y: math.ceil(x / y)] * 2
        choices += zip(dividing, dividing, strict=True)
    symbolic, concrete = rng.choice(choices)
    return symbolic(a, b), list(map(concrete, xs, ys))


@pytest.mark.parametrize("seed", range(4))
def test_a_size_its_text_and_its_bounds_agree_with_arithmetic(seed):
    rng, leaves = random.Random(seed), dimensions()
    for _ in range(60):
        size, values = random_size(rng, leaves, depth=3)
        assert sizes.lower(size) <= min(values), size
        assert max(values) <= sizes.upper(size), size
        for n in rng.sample(range(len(POINTS)), 12):
            assert sizes.at(size, POINTS[n]) == values[n], size
            assert parse_size(str(size))(dict(zip(SPANS, POINTS[n], strict=True))) == values[n]


def test_nothing_assumes_a_size():
    n, h, w = dimensions()
    assert (w > 2, n * w >= w, w != n, (w + 1) // 2 == math.ceil(w / 2)) == (True,) * 4
    assert isinstance(sizes.equal(n, 1), Condition)
    for assuming in (
        lambda: bool(n > 1),
        lambda: range(h),
        lambda: max(n, w),
        lambda: float(w / 2),
    ):
        with pytest.raises(RangeError, match="a list of sizes"):
            assuming()


def test_a_reshape_cancels_against_ranged_strides():
    n, h, w = dimensions()
    shape = (n, (h + 1) // 2, w - 2, 8)
    position, flat = tuple(map(e.variable, shape)), e.variable(math.prod(shape))

    assert e.unravel(e.ravel(position, shape), shape) == position
    assert e.ravel(e.unravel(flat, shape), shape) is flat
