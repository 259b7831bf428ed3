"""A build's work and memory grow no faster than the graph. Lines are counted, and nothing timed."""

import sys
import tracemalloc
from functools import partial

import numpy as np
import pytest
from support import Net, check

from benchmarks import graphs
from packager import pipeline
from packager.plan.arena import aligned, plan_arena
from packager.plan.plan import Region
from packager.plan.sharing import groups_sharing_weights
from packager.plan.traffic import traffic
from packager.plan.weights import PackedWeights


def calls_of(model, opt_level=3):
    return pipeline.lower(model, pipeline.LoweringOptions(opt_level=opt_level)).calls


def lines_run(function, *arguments):
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        function(*arguments)
    finally:
        sys.settrace(earlier)
    return count


def assert_linear(lines_for, size):
    lines_for(1)  # fills the caches
    assert lines_for(4 * size) < 4.4 * lines_for(size)


@pytest.mark.parametrize(
    "make",
    [
        graphs.transposed_epilogue,
        partial(graphs.transposed_epilogue, residuals=True),
        graphs.many_ports,
    ],
    ids=["transposes", "transposes and residuals", "ports"],
)
def test_the_passes_take_linear_work(make):
    assert_linear(lambda size: lines_run(calls_of, make(size)), 12)


def test_the_arena_takes_linear_work():
    assert_linear(lambda size: lines_run(plan_arena, calls_of(graphs.live_tensors(size), 0)), 30)


def test_the_traffic_of_a_wide_node_takes_linear_work():
    def lines_for(size):
        (call,) = calls_of(graphs.wide_sum(size + 1), 0)
        return lines_run(
            traffic, call.node, [p.allocation for p in call.placements], PackedWeights(0)
        )

    assert_linear(lines_for, 30)


def test_grouping_the_readers_of_one_weight_takes_linear_work():
    def lines_for(size):
        net = Net()
        weight = net.weight(16, 16)
        inputs = [net.input(f"x{n}", net.randn(n + 2, 16)) for n in range(size)]
        model = net.model(*(net.op("MatMul", x, weight) for x in inputs))
        return lines_run(groups_sharing_weights, calls_of(model))

    assert_linear(lines_for, 10)


def test_scales_after_a_convolution_do_not_each_keep_its_weights():
    model = graphs.scaled_convolution(40)
    tracemalloc.start()
    try:
        calls_of(model)
        assert tracemalloc.get_traced_memory()[1] < 6 * model.ByteSize()
    finally:
        tracemalloc.stop()


def test_chains_beyond_what_the_passes_follow_give_the_same_results():
    net = Net()
    y = net.op("MatMul", net.input("x", net.randn(5, 6)), net.weight(6, 5))
    z = net.conv(net.input("image", net.randn(1, 4, 3, 3)), 4, 4, [1, 1])
    for _ in range(11):
        y = net.op("Add", net.op("Transpose", y), net.const(net.randn(5)))
        z = net.batchnorm(z, 4)
    check(net.model(y, z), net.feeds, 1e-5)


def test_kernels_stay_narrow_for_llvm(tmp_path):
    net = Net()
    parts = [net.input(f"x{n}", net.randn(2, 3)) for n in range(140)]
    model = net.model(net.op("Sum", *parts), net.op("Concat", *parts, axis=1))
    result = check(model, net.feeds, 1e-6, opt_level=0, dump_ir=tmp_path)
    assert ["Concat"] not in result.kernels
    assert 0 < max(path.read_text().count("noalias") for path in tmp_path.rglob("*.ll")) < 140


def test_each_tensor_lies_at_the_lowest_offset_that_is_free():
    net = Net()
    values = [net.input("x", net.randn(200))]
    for _ in range(80):
        pair = net.op("Concat", values[-1], net.rng.choice(values), axis=0)
        values.append(net.op("Slice", pair, net.ints(0), net.ints(net.rng.integers(1, 300))))
    calls = calls_of(net.model(values[-1]), 0)
    offsets, size = plan_arena(calls)
    last_use = {place.allocation: n for n, call in enumerate(calls) for place in call.placements}
    taken_until, seen = np.full(size, -1), set()
    for number, call in enumerate(calls):
        for block in (place.allocation for place in call.placements):
            if block.region is Region.ARENA and block not in seen:
                seen.add(block)
                length = aligned(block.value.type.nbytes)
                start = (taken_until < number).tobytes().index(b"\1" * length)
                assert offsets[block] == start
                taken_until[start : start + length] = last_use[block]
    assert taken_until[-1] >= 0
