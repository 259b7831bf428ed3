"""Attention, in the forms that exporters write, runs as one kernel and keeps its meaning."""

import numpy as np
import pytest
from support import LEVELS, Net, assert_close, check, reference, run, slow_unless

BATCH, HEADS, TOKENS, DEPTH = 2, 2, 19, 12
LOWEST = np.finfo(np.float32).min


def heads_of(net, name, order=(0, 2, 1, 3)):
    x = net.input(name, net.randn(BATCH, TOKENS, HEADS * DEPTH))
    split = net.op("Reshape", x, net.ints(BATCH, TOKENS, HEADS, DEPTH))
    return net.op("Transpose", split, perm=order)


def attention(net, name="", before=None, scores=None, weights=None, axis=-1):
    """Each hook takes a tensor's name, and returns that of what is to go on in its place."""
    before, scores, weights = (hook or (lambda x: x) for hook in (before, scores, weights))
    q, k = heads_of(net, f"q{name}"), heads_of(net, f"k{name}", (0, 2, 3, 1))
    product = net.op("MatMul", before(q), before(k))
    softmax = net.op("Softmax", scores(product), axis=axis)
    result = net.op("MatMul", weights(softmax), heads_of(net, f"v{name}"))
    joined = net.op("Transpose", result, perm=(0, 2, 1, 3))
    return net.op("Reshape", joined, net.ints(BATCH, TOKENS, -1))


def exporters_forms(net):
    causal = net.const(np.tri(TOKENS), bool)
    padding = net.input("padding", LOWEST * (net.randn(BATCH, 1, 1, TOKENS) > 1).astype("f"))
    blind = np.where(net.randn(TOKENS, TOKENS) > 0.5, -np.inf, 0).astype("f")
    blind[3] = -np.inf
    blind, bias = net.input("blind", blind), net.const(net.randn(HEADS, TOKENS, TOKENS))
    op, number = net.op, net.const
    return {
        "torch": {"before": lambda x: op("Mul", x, number(DEPTH**-0.25))},
        "bert": {"scores": lambda s: op("Add", op("Div", s, number(DEPTH**0.5)), padding)},
        "gpt2": {"scores": lambda s: op("Add", op("Where", causal, s, number(LOWEST)), padding)},
        "t5": {"scores": lambda s: op("Add", bias, s)},
        "capped": {"scores": lambda s: op("Mul", op("Tanh", op("Div", s, number(3))), number(3))},
        "safe": {
            "scores": lambda s: op("Add", s, blind),
            "weights": lambda w: op("Where", op("IsNaN", w), number(0), w),
        },
    }


def test_exporters_forms_are_one_kernel_each_with_no_scores_in_memory():
    net = Net()
    outputs = [attention(net, name, **hooks) for name, hooks in exporters_forms(net).items()]
    result = check(net.model(*outputs), net.feeds, 1e-5)
    assert result.algorithms.count("attention") == len(outputs)
    assert not {"Softmax", "MatMul", "Mul"} & {op for ops in result.kernels for op in ops}


@pytest.mark.parametrize(
    "options",
    [
        *({"opt_level": level} for level in LEVELS[1:3]),
        {"disable_pass": ["select_templates"]},
        pytest.param({"disable_pass": ["recognize_attention"]}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_any_passes_give_the_same_results(options):
    net = Net()
    y = attention(net, **exporters_forms(net)["safe"])
    result = check(net.model(y), net.feeds, 1e-5, **options)
    assert ("attention" in result.algorithms) == (options == {"opt_level": 2})


@pytest.mark.parametrize("opset", [23, pytest.param(24, marks=pytest.mark.slow)])
def test_onnxs_attention_operator(opset):
    net = Net()
    q = net.input("q", net.randn(1, 4, TOKENS, 8))
    k, v = (net.input(name, net.randn(1, 2, TOKENS, 8)) for name in "kv")
    mask = net.input("mask", net.randn(TOKENS, TOKENS) < 1)
    outputs = [
        net.op("Attention", q, k, v, is_causal=1),
        net.op("Attention", q, k, v, mask, scale=0.2),
    ]
    result = check(net.model(*outputs, opset=opset), net.feeds, 1e-5)
    assert result.algorithms.count("attention") == 2


def test_non_finite_values_reach_just_what_they_would_one_operator_at_a_time():
    net = Net()
    mask = np.zeros((TOKENS, TOKENS), np.float32)
    mask[1], mask[2, 5], mask[3, :-1], mask[4, 0], mask[6, -1] = [
        -np.inf,
        np.inf,
        -np.inf,
        np.nan,
        np.nan,
    ]
    y = attention(net, scores=lambda s: net.op("Add", s, net.input("mask", mask)))
    net.feeds["q"][0, 9, 0], net.feeds["k"][1, 4, 0] = np.nan, np.inf
    net.feeds["v"][0, 2, DEPTH + 1] = np.inf
    q, k, v = (
        net.feeds[name].astype(np.float64).reshape(BATCH, TOKENS, HEADS, DEPTH) for name in "qkv"
    )
    with np.errstate(invalid="ignore"):
        scores = np.einsum("bqhd,bkhd->bhqk", q, k) + mask
        powers = np.exp(scores - scores.max(-1, keepdims=True))
        expected = np.einsum("bhqk,bkhd->bqhd", powers / powers.sum(-1, keepdims=True), v)
    result = run(net.model(y), net.feeds)
    assert "attention" in result.algorithms
    assert 0.2 < np.isfinite(expected).mean() < 0.8
    assert_close(result.outputs[y], expected.reshape(BATCH, TOKENS, -1), 1e-5)


@pytest.mark.parametrize("level", [slow_unless(level == 3, level) for level in LEVELS])
def test_huge_and_tiny_values_and_scores_keep_their_digits(level):
    net, keys = Net(), 300
    sizes = np.array([1e38, 1e-38, 3e38, 1, 1e35, 1e-39])[:, None, None]  # a head for each
    q, k = net.randn(len(sizes), 40, 8), net.randn(len(sizes), 8, keys)
    q[:, 0], q[:, 1] = 0, q[:, 1] * 1e36  # even weights, and a single key
    v = (net.rng.uniform(0.5, 1, (len(sizes), keys, 20)) * sizes).astype(np.float32)
    product = net.op("MatMul", net.input("q", q), net.input("k", k))
    weights = net.op("Softmax", net.op("Div", product, net.const(3)))
    y = net.op("MatMul", weights, net.input("v", v))
    result = run(net.model(y), net.feeds, opt_level=level)

    scores = q.astype(np.float64) @ k / 3
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    expected = powers / powers.sum(-1, keepdims=True) @ v
    # Unfused, each term is normalised before it is added, and so rounds as a subnormal.
    np.testing.assert_allclose(result.outputs[y], expected, 1e-5, 0 if level >= 2 else keys * 1e-45)
    assert ("attention" in result.algorithms) == (level >= 2)


def test_what_only_looks_like_attention_is_left_alone():
    net, seen = Net(), []

    def also_output(x):
        seen.append(net.op("Neg", x))
        return x

    def renormalised(w):
        return net.op("Div", w, net.op("ReduceMax", w, axes=[-1]))

    outputs = [
        attention(net, "across queries", axis=-2),
        attention(net, "scores wanted", scores=also_output),
        attention(net, "weights wanted", weights=also_output),
        attention(net, "reduced", weights=renormalised),
    ]
    model = net.model(*outputs, *seen)
    result = run(model, net.feeds)
    assert "attention" not in result.algorithms
    for name, expected in reference(model, net.feeds).items():
        assert_close(result.outputs[name], expected, 1e-5)


def test_a_softmax_between_two_wide_layers_keeps_their_packed_weights():
    net = Net()
    hidden = net.op("MatMul", net.input("x", net.randn(8, 400)), net.weight(400, 400))
    y = net.op("MatMul", net.op("Softmax", hidden), net.weight(400, 400))
    assert check(net.model(y), net.feeds, 1e-5).algorithms == ["dense", "generic", "dense"]


def test_the_arena_does_not_grow_with_the_square_of_the_tokens():
    net, tokens = Net(), 600
    q, k, v = (net.input(n, net.randn(tokens, 8)) for n in "qkv")
    weights = net.op("Softmax", net.op("MatMul", q, net.op("Transpose", k)))
    model = net.model(net.op("MatMul", weights, v))
    result = check(model, net.feeds, 1e-5, threads=3)
    assert result.graph["arena_bytes"] + result.graph["scratch_bytes"] < tokens**2
    alone = run(model, net.feeds, threads=1)
    np.testing.assert_equal(alone.outputs, result.outputs)
