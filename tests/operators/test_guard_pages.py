"""Generated kernels stay within every buffer, and within 64 KB of stack."""

import zlib

import data_sized_cases
import networks
import numpy as np
import pytest
from emulation import ARM
from guarded import FailedRunError, Guarded
from random_graphs import random_graph
from support import RUNNABLE_TARGETS, Net, assert_close, reference, slow_unless
from template_cases import Cases

from conformance.batches import joined
from conformance.cases import MAX_SIZE, all_cases
from conformance.runner import Verdict, judge
from packager import PackagerError
from packager.topi.selection import TEMPLATES, Choice, candidates, default_choice

SLOW = pytest.mark.slow
SEEDS = [0, *(pytest.param(seed, marks=SLOW) for seed in (1, 2))]
TARGETS = [
    *RUNNABLE_TARGETS[-2:],
    *(pytest.param(name, marks=SLOW) for name in (*RUNNABLE_TARGETS[:-2], *ARM)),
]


def check(guarded, feeds, expected):
    for at_end in (True, False):
        outputs = guarded.run(feeds, at_end=at_end)
        for name, array in expected.items():
            assert_close(outputs[name], array, 1e-3)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("seed", SEEDS)
def test_every_template_with_any_schedule(seed, target):
    waiting = list(TEMPLATES)
    for attempt in range(3):  # the passes do not join operators at every random size
        if waiting:
            checked = check_cases(Cases(f"guarded {target} {seed} {attempt}"), waiting, target)
            waiting = [algorithm for algorithm in waiting if algorithm not in checked]
    assert not waiting


def check_cases(cases, algorithms, target):
    """Returns the algorithms that ran."""
    endings = ("output", "channels last", "concat")
    expected = {}
    for algorithm in algorithms:
        y, _ = cases.add(algorithm, algorithm, cases.pick(endings))
        expected[y.name] = y.value

    def choose(call, target):
        for template in candidates(call.workload, target):
            if template.algorithm == call.node.name:
                return Choice(call.workload, template, cases.pick(list(template.space())))
        return default_choice(call.workload, target)

    guarded = Guarded(cases.net.model(*expected, opset=19), target, choose=choose)
    check(guarded, cases.net.feeds, expected)
    return guarded.algorithms


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("level", [3, pytest.param(0, marks=SLOW)])
@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs(seed, level, target):
    model, feeds = random_graph(zlib.crc32(f"{target} {seed}".encode()))
    check(Guarded(model, target, level), feeds, reference(model, feeds))


@SLOW
@pytest.mark.parametrize("network", [networks.resnet18, networks.mobilenet_v2])
def test_whole_networks(network):
    model, feeds = network(224)
    check(Guarded(model, "host"), feeds, reference(model, feeds))


@pytest.mark.parametrize(
    ("name", "level"),
    [
        slow_unless(name == "growing" and level == 3, name, level)
        for name in (*data_sized_cases.SIZES, *data_sized_cases.CONTROL)
        for level in (0, 3)
    ],
)
def test_measured_sizes_branches_and_loops(name, level):
    """The feeds select some, none and all, and each buffer ends where the run's sizes do."""
    model, feeds, options = data_sized_cases.case(name)
    guarded = Guarded(model, "host", level, **options)
    for feed in feeds:
        check(guarded, feed, reference(model, feed))


_FULL = data_sized_cases.MAX_SIZE


@SLOW
@pytest.mark.parametrize("target", ["host", *ARM])
@pytest.mark.parametrize(
    ("name", "key", "at_bound", "beyond"),
    [
        ("top_k", "k", [20], [21]),
        ("range", "b", 1 + _FULL / 2, 1.25 + _FULL / 2),
        ("reshape_and_expand", "n", [_FULL], [_FULL + 1]),
        ("pad_and_tile", "pads", [0, 1, 0, _FULL - 5], [0, 1, 0, _FULL - 4]),
        ("pad_and_tile", "times", [1, _FULL // 4], [1, _FULL // 4 + 1]),
        ("resize", "to", [_FULL, _FULL], [_FULL, _FULL + 1]),
        ("growing", "t", 380, 400),
        ("rows_of_a_computed_length", "n", 7, 8),
    ],
)
def test_a_run_at_a_bound_fits_and_one_beyond_it_stops_in_time(name, key, at_bound, beyond, target):
    model, (usual, *_), options = data_sized_cases.case(name)
    guarded = Guarded(model, target, **options)
    full, over = (usual | {key: np.array(n, usual[key].dtype)} for n in (at_bound, beyond))
    check(guarded, full, reference(model, full))
    for at_end in (True, False):
        with pytest.raises(FailedRunError, match=r"would be|differ in shape"):
            guarded.run(over, at_end=at_end)


@SLOW
@pytest.mark.parametrize("part", range(48))
def test_every_operator_on_onnxs_cases(part):
    """Each part on another of this CPU's levels."""
    cases = [case for case in all_cases() if not case.out_of_scope]
    cases = [case for case in cases if "_expanded" not in case.name][part::48]
    model, feeds = joined(cases)
    guarded = Guarded(model, RUNNABLE_TARGETS[part % len(RUNNABLE_TARGETS)], max_size=MAX_SIZE)
    for at_end in (True, False):
        outputs = iter(guarded.run(feeds, at_end=at_end).values())
        for case in cases:
            outcome = judge([next(outputs) for _ in case.expected], case)
            assert outcome.verdict is not Verdict.WRONG, (case.name, outcome.detail)


def test_a_kernel_that_leaves_its_buffer_is_caught():
    net = Net()
    x = net.input("x", net.randn(1, 32, 28, 28))
    guarded = Guarded(net.model(net.conv(x, 32, 32, [3, 3], pads=[1] * 4)), "host")
    with pytest.raises(PackagerError, match="Segmentation fault"):
        guarded.with_less_scratch().run(net.feeds, at_end=True)
