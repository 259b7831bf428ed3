"""Attention whose scores are reshaped to take a mask is fused too."""

import numpy as np
import pytest
from guarded import Guarded
from ranged_cases import opened
from support import Net, assert_close, check, reference, slow_unless

WINDOWS, HEADS, TOKENS, DEPTH = 4, 3, 9, 8


def shifted_windows(net, batch):
    """As torchvision exports a block of Swin."""
    op, ints = net.op, net.ints
    x = net.input("x", net.randn(batch, WINDOWS, TOKENS, 3 * HEADS * DEPTH))
    qkv = op("Transpose", op("Reshape", x, ints(-1, TOKENS, 3, HEADS, DEPTH)), perm=[2, 0, 3, 1, 4])
    q, k, v = (op("Gather", qkv, net.const(n, np.int64)) for n in range(3))
    scaled, keys = op("Mul", q, net.const(DEPTH**-0.5)), op("Transpose", k, perm=[0, 1, 3, 2])
    bias = net.const(net.randn(1, HEADS, TOKENS, TOKENS))
    mask = net.const(-100.0 * (net.randn(1, WINDOWS, 1, TOKENS, TOKENS) > 0.5))
    scores = op("Add", op("MatMul", scaled, keys), bias)
    by_window = op("Reshape", scores, ints(-1, WINDOWS, HEADS, TOKENS, TOKENS))
    masked = op("Reshape", op("Add", by_window, mask), ints(-1, HEADS, TOKENS, TOKENS))
    result = op("MatMul", op("Softmax", masked, axis=3), v)
    joined = op("Transpose", result, perm=[0, 2, 1, 3])
    return op(
        "MatMul",
        op("Reshape", joined, ints(-1, TOKENS, HEADS * DEPTH)),
        net.weight(HEADS * DEPTH, 5),
    )


def merged_heads(net, batch, on_scores=None):
    """As BART and CLIP were exported, with a mask on each side of the softmax."""
    op, ints = net.op, net.ints

    def heads_of(name):
        x = net.input(name, net.randn(batch, TOKENS, HEADS, DEPTH))
        return op("Reshape", op("Transpose", x, perm=[0, 2, 1, 3]), ints(-1, TOKENS, DEPTH))

    def by_head(kind, scores, other):
        split = op("Reshape", scores, ints(-1, HEADS, TOKENS, TOKENS))
        return op("Reshape", op(kind, split, other), ints(-1, TOKENS, TOKENS))

    scores = op("MatMul", heads_of("x"), op("Transpose", heads_of("k"), perm=[0, 2, 1]))
    scores = by_head("Add", scores, net.input("padding", net.randn(batch, 1, 1, TOKENS)))
    weights = op("Softmax", on_scores(scores) if on_scores else scores)
    result = op("MatMul", by_head("Mul", weights, net.const(net.randn(HEADS, 1, 1))), heads_of("v"))
    split = op("Reshape", result, ints(-1, HEADS, TOKENS, DEPTH))
    return op("Transpose", split, perm=[0, 2, 1, 3])


KERNELS = {shifted_windows: ["attention", "dense"], merged_heads: ["attention"]}


@pytest.mark.parametrize("batch", [slow_unless(False, 1), 2])
@pytest.mark.parametrize("layer", KERNELS)
def test_it_is_one_kernel_with_no_copies(layer, batch):
    net = Net()
    result = check(net.model(layer(net, batch)), net.feeds, 1e-5)
    assert [name.removesuffix("_blocked") for name in result.algorithms] == KERNELS[layer]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["host", "aarch64"])
@pytest.mark.parametrize("layer", KERNELS)
def test_a_ranged_batch(layer, target):
    net = Net()
    model = net.model(layer(net, 3))
    opened(model, dict.fromkeys(net.feeds, ("batch",)))
    guarded = Guarded(model, target, dim={"batch": "1..3"})
    assert "attention" in guarded.algorithms
    assert len(guarded.lowered.calls) == len(KERNELS[layer])
    for batch in (1, 2, 3):
        feeds = {name: array[:batch] for name, array in net.feeds.items()}
        for name, expected in reference(model, feeds).items():
            assert_close(guarded.run(feeds, at_end=True)[name], expected, 1e-5)


def test_two_splits_that_do_not_nest_are_left_alone():
    net = Net()

    def by_pair(scores):
        split = net.op("Reshape", scores, net.ints(HEADS, 2, TOKENS, TOKENS))
        biased = net.op("Add", split, net.const(net.randn(2, 1, TOKENS)))
        return net.op("Reshape", biased, net.ints(-1, TOKENS, TOKENS))

    result = check(net.model(merged_heads(net, 2, by_pair)), net.feeds, 1e-5)
    assert "attention" not in result.algorithms
