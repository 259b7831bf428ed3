"""Attention with a KV cache, and rotary embeddings: onnxruntime's operators and ONNX's own."""

import re

import numpy as np
import pytest
from contrib_cases import floats, ms
from decoder_cases import CASES, CHANNELS, GROUPS, HEADS, POSITIONS, WIDTH, Step
from onnx_text import refusal
from support import LEVELS, assert_close, check, reference, run, slow_unless

import packager
from packager.runtime.manifest import read_manifest

RANGES = {"batch": "1..3", "new": "1..12", "past": "0..20"}
# Batch, past and new tokens. After a past, onnxruntime takes a batch or several tokens, not both.
PROMPT, TOKEN, CHUNK = (3, 0, 11), (2, 9, 1), (1, 7, 9)


def made(name, *sizes):
    step = Step(*sizes)
    return step, CASES[name](step)


@pytest.mark.parametrize(
    ("name", "sizes", "level"),
    [
        slow_unless((name, level) == ("rotary", 2), name, sizes, level)
        for name in CASES
        for sizes, level in zip((TOKEN, CHUNK, TOKEN, PROMPT), LEVELS, strict=True)
    ],
)
def test_fixed_sizes_agree_with_onnxruntime(name, sizes, level):
    step, outputs = made(name, *sizes)
    check(step.model(*outputs, opset=24), step.feeds, opt_level=level)


@pytest.mark.parametrize("name", [slow_unless(name == "grouped_as_built", name) for name in CASES])
def test_one_bundle_takes_prompts_tokens_and_chunks(name, tmp_path):
    step, outputs = made(name, *PROMPT)
    model = step.ranged_model(*outputs)
    packager.build(model, tmp_path, dim=RANGES)
    with packager.load(tmp_path) as bundle:
        for sizes in (PROMPT, TOKEN, CHUNK, (1, 0, 1), (1, 20, 12)):
            feeds = made(name, *sizes)[0].feeds
            results = bundle.run(feeds)
            for output, expected in reference(model, feeds).items():
                assert_close(results[output], expected)


def one_layer(kind, past, new):
    step = Step(1, past, new)
    if kind == "grouped":
        return step, CASES["grouped_as_built"](step)
    if kind == "stacked":
        inputs = step.tokens("x"), step.weight(WIDTH, 3 * WIDTH), floats(step, 3 * WIDTH), ""
        cache = step.fed("past_kv", 2, "batch", HEADS, "past", CHANNELS)
        attrs = {"num_heads": HEADS, "unidirectional": 1, "outputs": 2}
        return step, step.cached("Attention", *inputs, cache, **attrs)
    heads = HEADS if kind == "multi_head" else GROUPS
    parts = step.tokens("q"), step.tokens("k", heads), step.tokens("v", heads)
    if kind == "multi_head":
        inputs = *parts, "", "", "", *step.pasts(heads)
        return step, step.cached("MultiHeadAttention", *inputs, num_heads=HEADS, unidirectional=1)
    attrs = {"q_num_heads": HEADS, "kv_num_heads": heads, "is_causal": 1, "domain": ""}
    return step, step.cached("Attention", *parts, "", *step.pasts(heads), **attrs)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["grouped", "multi_head", "stacked", "standard"])
def test_with_state_the_cache_is_appended_and_read_in_place(kind, tmp_path):
    step, (y, *presents) = one_layer(kind, 0, 1)
    model = step.ranged_model(y, *presents)
    state = dict(zip((x for x in step.feeds if x.startswith("past")), presents, strict=True))
    packager.build(model, tmp_path, dim=RANGES | {"batch": 1}, state=state)
    graph = read_manifest(tmp_path)
    assert all(each["in_place"] for each in graph["states"])
    caches = {n for n, each in enumerate(graph["buffers"]) if each["region"] == "state"}
    readers = [node["ops"] for node in graph["nodes"] if caches & set(node["reads"])]
    assert readers == [["FusedAttention"]]
    held = {name: step.feeds[name] for name in state}
    with packager.load(tmp_path) as bundle:
        spoilt = one_layer(kind, 0, 12)[0].feeds  # a reset leaves this behind the state's length
        bundle.run(
            {x.name: spoilt[x.name] * (np.nan if x.dtype.kind == "f" else 1) for x in bundle.inputs}
        )
        bundle.reset()
        for new in (9, 1, 1, 5, 1):
            feeds = one_layer(kind, bundle.state_length, new)[0].feeds
            expected = reference(model, feeds | held)
            held = {name: expected[output] for name, output in state.items()}
            assert_close(bundle.run({x.name: feeds[x.name] for x in bundle.inputs})[y], expected[y])


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_gpu_agrees_with_onnxruntime(name, driver):
    step, outputs = made(name, *CHUNK)
    check(step.model(*outputs, opset=24), step.feeds, target=f"cuda -arch=sm_{driver.architecture}")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["grouped_as_built", "grouped_with_windows", "rotary"])
def test_float16_is_within_its_rounding_of_float32(name):
    step, outputs = made(name, *PROMPT)
    expected = reference(step.model(*outputs, opset=24), step.feeds)
    for arrays in (step.constants, step.feeds):
        arrays |= {k: a.astype(np.float16) for k, a in arrays.items() if a.dtype == np.float32}
    for output, array in run(step.model(*outputs, opset=24), step.feeds).outputs.items():
        assert array.dtype == np.float16
        assert_close(array, expected[output], 4e-3)


@pytest.mark.slow
def test_layers_share_masks_and_angles_and_fuse_their_attention():
    step = Step(*CHUNK)
    outputs = [
        *step.grouped(*step.tables(), do_rotary=1, local_window_size=5),
        *step.grouped(*step.tables(), do_rotary=1, local_window_size=5, packed=True),
    ]
    result = run(step.ranged_model(*outputs), step.feeds, dim=RANGES)
    ops = [op for kernel in result.kernels for op in kernel]
    assert [ops.count(op) for op in ("Gather", "Where", "Softmax")] == [2, 1, 0]
    assert ops.count("RotaryEmbedding") == 4
    assert ops.count("FusedAttention") == 2


@pytest.mark.slow
def test_a_sliding_window_cache_that_grows_equals_onnxruntimes_that_evicts():
    step, window = Step(1, 7, 2), {"local_window_size": 4, "sliding_window_cache": 1}
    y = step.grouped(*step.tables(), do_rotary=1, **window)[0]
    model = step.ranged_model(y)
    latest = {name: x[:, :, -4:] for name, x in step.feeds.items() if name.startswith("past")}
    expected = reference(model, step.feeds | latest)[y]
    assert_close(run(model, step.feeds, dim=RANGES).outputs[y], expected)


@pytest.mark.slow
def test_norms_of_queries_and_keys_equal_nodes_of_their_own():
    """onnxruntime has them only on a GPU."""
    fused, plain = Step(*CHUNK), Step(*CHUNK)
    gains = [floats(fused, CHANNELS) for _ in "qk"]
    epsilons = {"qk_norm_epsilon": 0.5, "k_norm_epsilon": 2.0}
    outputs = fused.grouped(*fused.tables(), *[""] * 5, *gains, do_rotary=1, **epsilons)
    wanted = plain.grouped(*plain.tables(), do_rotary=1)
    for name, gain, epsilon in zip(("q", f"k{GROUPS}"), gains, epsilons.values(), strict=True):
        x = plain.feeds[name].reshape(-1, CHANNELS)
        x *= fused.constants[gain] / np.sqrt(np.mean(x * x, 1, keepdims=True) + epsilon)
    expected = reference(plain.model(*wanted), plain.feeds)
    results = run(fused.model(*outputs), fused.feeds).outputs
    for ours, theirs in zip(outputs, wanted, strict=True):
        assert_close(results[ours], expected[theirs])


def test_lengths_that_are_no_append_fail_the_run(tmp_path):
    step, outputs = made("grouped_with_lengths_as_inputs", *TOKEN)
    packager.build(step.ranged_model(*outputs), tmp_path, dim=RANGES, opt_level=2)
    prompt = made("grouped_with_lengths_as_inputs", *PROMPT)[0].feeds
    with packager.load(tmp_path) as bundle:
        for feeds, message in (
            (step.feeds | {"last": np.int32([9, 8])}, "only a prompt without a past"),
            (step.feeds | {"last": np.int32([10, 9])}, "position of a sequence's last token"),
            (prompt | {"last": np.int32([10, -1, 3])}, "position of a sequence's last token"),
            (step.feeds | {"total": np.array(9, np.int32)}, "without spare room"),
        ):
            with pytest.raises(packager.PackagerError, match=message):
                bundle.run(feeds)


@pytest.mark.slow
@pytest.mark.parametrize(("position", "message"), [(-1, "negative"), (POSITIONS, "outside")])
def test_a_position_outside_the_cache_fails_the_run(position, message):
    step = Step(1, 0, 1)
    y = ms(step, "RotaryEmbedding", step.tokens("x"), step.positions(), *step.tables())
    with pytest.raises(packager.PackagerError, match=message):
        run(step.model(y), step.feeds | {"positions": np.int64([[position]])})


def constant_lengths(step, last, total):
    return step.grouped(lengths=(step.const(last, np.int32), step.const(total, np.int32)))


def rotary(step, *, pairs=CHANNELS // 2, ids=None, **attrs):
    inputs = [step.tokens("x"), ids or step.positions(), *step.tables(pairs)]
    return [ms(step, "RotaryEmbedding", *inputs, **attrs)]


MISFITS = {
    "total_sequence_length is not": lambda step: constant_lengths(step, [5, 5], 6),
    "only a prompt without a past": lambda step: constant_lengths(step, [9, 5], 10),
    "not one number for each": lambda step: constant_lengths(step, [9], 10),
    "evicts tokens": lambda step: step.grouped(sliding_window_cache=1, local_window_size=9),
    "input k_scale is not": lambda step: step.grouped(*[""] * 5, floats(step, 1)),
    "input query_seqlens is not": lambda step: step.grouped(*[""] * 9, step.lengths()[0]),
    "lacks cos_cache": lambda step: step.grouped(do_rotary=1),
    "has only 4 positions": lambda step: step.grouped(*[floats(step, 4, 8)] * 2, do_rotary=1),
    "cannot turn 9 pairs": lambda step: step.grouped(*step.tables(9), do_rotary=1),
    "4 heads do not divide into 3": lambda step: step.grouped(groups=3),
    "must be positive": lambda step: step.grouped(kv_num_heads=0),
    "head_sink is": lambda step: step.grouped(*[""] * 4, floats(step, 3)),
    "leaves no key": lambda step: step.grouped(local_window_size=0),
    "is not causal": lambda step: step.grouped(causal=0, local_window_size=3),
    "each pair of 16 channels": lambda step: rotary(step, pairs=4, num_heads=HEADS),
    "lacks the attribute num_heads": lambda step: rotary(step, rotary_embedding_dim=16),
    f"hidden size {WIDTH} does not": lambda step: rotary(step, pairs=5),
    "position_ids is": lambda step: rotary(step, ids=step.ints(1, 2)),
}


@pytest.mark.parametrize("message", MISFITS)
def test_misfits_are_refused_with_the_nodes_name(message):
    step = Step(*TOKEN)
    outputs = MISFITS[message](step)
    step.nodes[-1].name = "culprit"
    assert re.search(f"(?s)node 'culprit'.*{message}", refusal(step.model(*outputs)))
