"""Edge cases and random graphs against onnxruntime."""

import pytest
from edge_cases import CASES
from random_graphs import random_graph
from support import LEVELS, RUNNABLE_TARGETS, Net, check, slow_unless

QUICK_SEEDS, ALL_SEEDS = 4, 200


@pytest.mark.parametrize(
    ("name", "level"),
    [
        slow_unless(level == 3 or level == number % 3 == 0, name, level)
        for number, name in enumerate(CASES)
        for level in LEVELS
    ],
)
def test_edge_case(name, level):
    net = Net(list(name.encode()))
    check(CASES[name](net), net.feeds, opt_level=level)


@pytest.mark.parametrize(
    "seed",
    [pytest.param(n, marks=[pytest.mark.slow] * (n >= QUICK_SEEDS)) for n in range(ALL_SEEDS)],
)
def test_random_graph(seed):
    model, feeds = random_graph(seed)
    target = RUNNABLE_TARGETS[seed % len(RUNNABLE_TARGETS)]
    for level in (0, 3) if seed % 4 else LEVELS:
        check(model, feeds, opt_level=level, target=target)
