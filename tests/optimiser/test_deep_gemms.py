"""A deep GEMM is summed in blocks, by every level, template and schedule."""

import random
from functools import partial

import deep_gemms
import numpy as np
import pytest
from deep_gemms import check_deep
from support import LEVELS, RUNNABLE_TARGETS, Net, run, slow_unless
from template_cases import forcing


@pytest.mark.parametrize(
    ("target", "level"),
    [
        slow_unless(target == RUNNABLE_TARGETS[0] and level in (0, 3), target, level)
        for target in (*RUNNABLE_TARGETS, "aarch64", "armv7")
        for level in LEVELS
    ],
)
def test_equal_values_add_up(target, level):
    check_deep(partial(run, target=target, opt_level=level), *deep_gemms.ALL)


def wide_matmul(net):
    return deep_gemms.matmul(net, rows=17, columns=64)


@pytest.mark.parametrize("seed", [slow_unless(seed == 0, seed) for seed in range(6)])
@pytest.mark.parametrize(
    ("algorithm", "case"),
    [
        ("dense", wide_matmul),
        ("dense_blocked", wide_matmul),
        ("pointwise", deep_gemms.pointwise),
        ("direct", deep_gemms.whole_image),
    ],
)
def test_with_any_schedule(algorithm, case, seed):
    with forcing(algorithm, random.Random(seed)):
        assert algorithm in check_deep(run, case).algorithms


@pytest.mark.parametrize("depth", [4096, 4097, 4099, 5 * 1024, 6147])
def test_no_term_is_lost_between_blocks(depth):
    net = Net()
    x, w = (np.float32(net.rng.integers(-8, 9, shape)) for shape in ((9, depth), (depth, 70)))
    y = net.op("MatMul", net.input("x", x), net.const(w))
    for level in (0, 3):
        result = run(net.model(y), net.feeds, opt_level=level)
        np.testing.assert_array_equal(result.outputs[y], x.astype(np.float64) @ w)


@pytest.mark.parametrize("level", [0, 3])
def test_an_infinity_outlasts_later_blocks(level):
    net = Net()
    x = np.ones((2, 9000), np.float32)
    x[:, 5] = np.inf, -np.inf
    y = net.op("MatMul", net.input("x", x), net.const(np.ones((9000, 1))))
    assert run(net.model(y), net.feeds, opt_level=level).outputs[y].tolist() == [
        [np.inf],
        [-np.inf],
    ]


def test_a_long_running_total(device):
    net, x = Net(), np.full((2, deep_gemms.DEPTH), 0.7, np.float32)
    y = net.op("CumSum", net.input("x", x), net.const(1, np.int64))
    result = run(net.model(y), net.feeds, **device)
    np.testing.assert_allclose(result.outputs[y], x.astype(np.float64).cumsum(1), rtol=1e-6)


def test_attention_over_many_keys():
    net, keys = Net(), 100_000
    q = net.input("q", np.ones((8, 4), np.float32))
    k, v = np.zeros((4, keys), np.float32), np.full((keys, 4), 0.7, np.float32)
    k[0, 0] = 0.4  # so that the other weights are not 1
    weights = net.op("Softmax", net.op("MatMul", q, net.input("k", k)))
    y = net.op("MatMul", weights, net.input("v", v))
    result = run(net.model(y), net.feeds)
    assert "attention" in result.algorithms
    np.testing.assert_allclose(result.outputs[y], 0.7, rtol=1e-4)
