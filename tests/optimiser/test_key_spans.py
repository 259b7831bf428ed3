"""A token's attention in spans of keys, which threads share and a last call merges."""

import json
from contextlib import ExitStack

import numpy as np
import pytest
from emulation import ARM
from guarded import Guarded
from ranged_cases import opened
from support import RUNNABLE_TARGETS, Net, assert_close, check, reference, slow_unless

import packager

LOWEST, LARGEST = np.finfo(np.float32).min, np.finfo(np.float32).max
SOURCES, GROUP, DEPTH, CHANNELS = 3, 2, 20, 44
RANGES = {"batch": "1..6@1", "queries": "1..7@1", "keys": "1..5000@600"}


def attention(net, on_weights, batch=1, queries=1, keys=600):
    def repeated(name, length):
        x = net.op(
            "Unsqueeze", net.input(name, net.randn(batch, SOURCES, keys, length)), net.ints(2)
        )
        wide = net.op("Expand", x, net.ints(1, SOURCES, GROUP, 1, length))
        return net.op("Reshape", wide, net.ints(0, SOURCES * GROUP, -1, length))

    q = net.input("q", net.randn(batch, SOURCES * GROUP, queries, DEPTH, scale=0.3))
    scores = net.op("MatMul", q, net.op("Transpose", repeated("k", DEPTH), perm=[0, 1, 3, 2]))
    mask = net.input("mask", net.randn(batch, 1, queries, keys))
    weights = net.op("Softmax", net.op("Add", scores, mask))
    if on_weights == "cleared":
        weights = net.op("Where", net.op("IsNaN", weights), net.const(0.0), weights)
    elif on_weights == "capped":
        weights = net.op("Min", weights, net.const(0.002))
    y = net.op("MatMul", weights, repeated("v", CHANNELS))
    return net.model(net.op("Neg", net.op("Transpose", y, perm=[0, 2, 1, 3])))


def ranged(on_weights):
    cache = ("batch", SOURCES, "keys")
    shapes = {"q": ("batch", SOURCES * GROUP, "queries"), "mask": ("batch", 1, "queries", "keys")}
    return opened(attention(Net(), on_weights), shapes | {"k": cache, "v": cache})


def feeds_for(*sizes):
    attention(net := Net(), "plain", *sizes)
    return net.feeds


def in_float64(feeds, on_weights):
    q, k, v, mask = (feeds[name].astype(np.float64) for name in ("q", "k", "v", "mask"))
    with np.errstate(invalid="ignore"):
        scores = q @ k.repeat(GROUP, 1).swapaxes(2, 3) + mask
        powers = np.exp(scores - scores.max(-1, keepdims=True))
        weights = powers / powers.sum(-1, keepdims=True)
        weights = np.nan_to_num(weights) if on_weights == "cleared" else weights
        return -(weights[..., None] * v.repeat(GROUP, 1)[:, :, None]).sum(3).swapaxes(1, 2)


def tasks_of(graph):
    (node,) = (each for each in graph["nodes"] if each["algorithm"] == "attention_rows")
    assert node["ops"][-1] == "Neg"
    return node["tasks"]  # in the version that has most


@pytest.fixture(scope="module", params=["cleared", pytest.param("plain", marks=pytest.mark.slow)])
def run_split(request, tmp_path_factory):
    """Checks a run on several thread counts, against float64 and against each other."""
    folder = tmp_path_factory.mktemp("spans")
    packager.build(ranged(request.param), folder, dim=RANGES)
    tasks = tasks_of(json.loads((folder / "graph.json").read_text()))
    assert tasks in (4 * SOURCES, 4 * SOURCES * GROUP)

    def run(feeds):
        (first,), *others = (bundle.run(feeds).values() for bundle in bundles)
        assert_close(first, in_float64(feeds, request.param), 1e-5)
        for (other,) in others:
            np.testing.assert_array_equal(other, first)

    with ExitStack() as stack:
        bundles = [stack.enter_context(packager.load(folder, threads=n)) for n in (1, 2, 5)]
        yield run


@pytest.mark.parametrize("keys", [1, 127, 128, 129, 512, 513, 1031, 4999])
@pytest.mark.parametrize(("batch", "queries"), [(1, 1), (1, 5), (1, 6), (2, 2), (6, 1)])
def test_any_sizes(run_split, batch, queries, keys):
    run_split(feeds_for(batch, queries, keys))


EARLY, LATE, ALL = np.s_[..., :400], np.s_[..., 200:], np.s_[...]
EDITS = {
    "a window": [("mask", EARLY, -np.inf)],
    "a window by the lowest float": [("mask", EARLY, LOWEST)],
    "padding": [("mask", LATE, -np.inf)],
    "no key is seen": [("mask", ALL, -np.inf)],
    "all keys are lowest": [("mask", ALL, LOWEST)],
    "lowest beside unseen": [("mask", ALL, LOWEST), ("mask", EARLY, -np.inf)],
    "one key outweighs all": [("mask", np.s_[..., 333], 200)],
    "scores a float apart": [("mask", ALL, LOWEST), ("mask", np.s_[..., 333], LARGEST)],
    "an infinite score": [("mask", np.s_[..., 333], np.inf)],
    "a NaN in one head's key": [("k", (0, 1, 599, 3), np.nan)],
    "a NaN among unseen keys": [("mask", EARLY, -np.inf), ("k", (0, 1, 5, 3), np.nan)],
    "an infinite value": [("v", (0, 1, 150, 3), np.inf)],
    "an infinite unseen value": [("mask", EARLY, -np.inf), ("v", (0, 1, 5, 3), np.inf)],
    "huge values": [("v", ALL, 3e38)],
}


@pytest.mark.parametrize("edit", EDITS)
def test_spans_change_no_result(run_split, edit):
    feeds = feeds_for()
    for name, position, value in EDITS[edit]:
        feeds[name][position] = value
    run_split(feeds)


@pytest.mark.parametrize(
    ("on_weights", "batch", "keys", "spans"),
    [
        slow_unless(False, "plain", 1, 127, 1),
        slow_unless(False, "plain", 1, 131, 2),
        slow_unless(False, "plain", 1, 9000, 6),
        slow_unless(False, "plain", 6, 600, 1),
        slow_unless(True, "capped", 1, 600, 1),
    ],
)
def test_when_fixed_keys_are_split(on_weights, batch, keys, spans):
    model = attention(net := Net(), on_weights, batch, keys=keys)
    tasks = tasks_of(check(model, net.feeds, 1e-5).graph)
    assert tasks // (batch * SOURCES) in (spans, spans * GROUP)


@pytest.mark.slow
@pytest.mark.parametrize("target", [*RUNNABLE_TARGETS, *ARM])
def test_spans_stay_within_their_buffers(target):
    model = ranged("cleared")
    guarded = Guarded(model, target, dim=RANGES)
    assert "attention_rows" in guarded.algorithms
    for sizes in ((1, 1, 130), (1, 5, 3000), (5, 1, 1500), (6, 1, 200), (1, 2, 100)):
        feeds = feeds_for(*sizes)
        for at_end in (True, False):
            (actual,) = guarded.run(feeds, at_end=at_end).values()
            assert_close(actual, *reference(model, feeds).values(), 1e-5)
