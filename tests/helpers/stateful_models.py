"""Small models with state, and onnxruntime fed its own outputs."""

import json
import string

import numpy as np
import onnx
import pytest
from onnx import helper
from support import Net, assert_close, reference

import packager
from packager.runtime.manifest import read_manifest, variants_of

VOCABULARY, WIDTH, HEADS, KV_HEADS, HEAD = 40, 32, 4, 2, 8
CACHE = {"past_key_values.*": "present.*"}
DIM = {"batch": 1, "new": "1..12", "past": "0..24"}


def declared(net, inputs, outputs, opset=18):
    """`inputs` maps a name to its dtype and its shape, which may have names."""
    model = net.model(*outputs, opset=opset)
    for name, (dtype, shape) in inputs.items():
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        model.graph.input.append(helper.make_tensor_value_info(name, element, shape))
    return model


def decoder(layers=1, window=None, total="past + new", weights=False, positions=64):
    """As optimum exports one, with learned positions and grouped-query attention.

    With a `window`, the cache keeps only so many tokens, and there is no mask input.
    With `weights`, the last layer's attention weights are an output too.
    """
    net = Net(7)
    op, ints = net.op, net.ints
    inputs = {"input_ids": (np.int64, ["batch", "new"])}
    inputs |= {} if window else {"attention_mask": (np.int64, ["batch", total])}
    inputs |= {"position_ids": (np.int64, ["batch", "new"])}

    def linear(x, columns, rows=WIDTH):
        return op("MatMul", x, net.const(net.randn(rows, columns, scale=rows**-0.5)))

    def norm(x):
        mean = op("ReduceMean", op("Mul", x, x), ints(-1))
        scaled = op("Div", x, op("Sqrt", op("Add", mean, net.const(1e-5))))
        return op("Mul", scaled, net.const(net.rng.uniform(0.5, 1.5, WIDTH)))

    def heads(x, count):
        split = op("Reshape", linear(x, count * HEAD), ints(0, 0, count, HEAD))
        return op("Transpose", split, perm=[0, 2, 1, 3])

    def repeated(x):
        copies = op("Expand", op("Unsqueeze", x, ints(2)), ints(1, 1, HEADS // KV_HEADS, 1, 1))
        return op("Reshape", copies, ints(0, HEADS, -1, HEAD))

    def length(x, axis):
        return op("Squeeze", op("Shape", x, start=axis, end=axis + 1))

    tables = (net.const(net.randn(rows, WIDTH)) for rows in (VOCABULARY, positions))
    x = op("Add", *map(op, ["Gather"] * 2, tables, ("input_ids", "position_ids")))
    past, one = length("past_key_values.0.key", 2), net.const(1, np.int64)
    end = op("Add", past, length("input_ids", 1))
    queries = op("Unsqueeze", op("Range", past, end, one), ints(1))
    keys = op("Range", net.const(0, np.int64), end, one)
    seen = op("LessOrEqual", keys, queries)
    if window:
        near = op("Greater", keys, op("Sub", queries, net.const(window + 1, np.int64)))
        seen = op("And", seen, near)
    else:
        mask = op("Unsqueeze", "attention_mask", ints(1, 2))
        seen = op("And", seen, op("Cast", mask, to=onnx.TensorProto.BOOL))
    bias = op("Where", seen, net.const(0), net.const(-1e9))
    outputs = ["logits"]
    for layer in range(layers):
        normed, caches = norm(x), []
        for kind in ("key", "value"):
            name, present = f"past_key_values.{layer}.{kind}", f"present.{layer}.{kind}"
            inputs[name] = np.float32, ["batch", KV_HEADS, "past", HEAD]
            new = heads(normed, KV_HEADS)
            caches.append(op("Concat", name, new, axis=-2, out=None if window else present))
            if window:
                op("Slice", caches[-1], ints(-window), ints(2**62), ints(2), out=present)
            outputs.append(present)
        k, v = map(repeated, caches)
        scores = op("MatMul", heads(normed, HEADS), op("Transpose", k, perm=[0, 1, 3, 2]))
        shares = op("Softmax", op("Add", op("Mul", scores, net.const(HEAD**-0.5)), bias))
        mixed = op("Transpose", op("MatMul", shares, v), perm=[0, 2, 1, 3])
        x = op("Add", x, linear(op("Reshape", mixed, ints(0, 0, WIDTH)), WIDTH))
        x = op("Add", x, linear(op("Relu", linear(norm(x), 48)), WIDTH, rows=48))
    op("MatMul", norm(x), net.const(net.randn(WIDTH, VOCABULARY)), out="logits")
    if weights:
        outputs.append(op("Identity", shares, out="weights"))
    return declared(net, inputs, outputs)


def chat_decoder():
    """With optimum's names for its dimensions, and room for a chat."""
    names = {"batch": "batch_size", "new": "sequence_length", "past": "past_sequence_length"}
    model = decoder(positions=2048)
    for dim in (dim for info in model.graph.input for dim in info.type.tensor_type.shape.dim):
        if dim.dim_param:
            dim.dim_param = " + ".join(names[word] for word in dim.dim_param.split(" + "))
    return model


def chat_tokenizer():
    """The text of a tokenizer.json with a token for each letter, and ChatML's two markers."""
    markers = ["<unk>", "<|im_start|>", "<|im_end|>"]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    symbols = [*markers, *string.ascii_lowercase, *string.digits, " "]
    assert len(symbols) == VOCABULARY
    vocabulary = {symbol: number for number, symbol in enumerate(symbols)}
    added = [{"id": vocabulary[m], "content": m, "special": True, **flags} for m in markers]
    model = {"type": "BPE", "vocab": vocabulary, "merges": [], "unk_token": markers[0]}
    return json.dumps(
        {"version": "1.0", "added_tokens": added, "model": model, "decoder": {"type": "Fuse"}}
    )


def tokens(count, batch=1, seed=0):
    return np.random.default_rng(seed).integers(VOCABULARY, size=(batch, count))


def token_feed(ids, past, has_mask=True):
    batch, new = ids.shape
    mask = {"attention_mask": np.ones((batch, past + new), np.int64)} if has_mask else {}
    positions = np.tile(np.arange(past, past + new), (batch, 1))
    return {"input_ids": ids, **mask, "position_ids": positions}


def token_feeds(ids, counts, has_mask=True):
    """The tokens in pieces of these lengths."""
    starts = np.cumsum([0, *counts]).tolist()
    return [
        token_feed(ids[:, start : start + count], start, has_mask)
        for start, count in zip(starts, counts, strict=False)
    ]


STREAM = {"h_in": "h_out", "c_in": "c_out", "history": "next_history"}


def streaming():
    """A causal convolution with its history, then an LSTM."""
    net = Net(8)
    op, ints = net.op, net.ints
    padded = op("Concat", "history", "audio", axis=2)
    op("Slice", padded, ints(-2), ints(2**62), ints(2), out="next_history")
    frames = op("Transpose", net.conv(padded, 3, 6, [3]), perm=[2, 0, 1])
    weights = net.weight(1, 32, 6), net.weight(1, 32, 8)
    op("LSTM", frames, *weights, "", "", "h_in", "c_in", hidden_size=8, out=["y", "h_out", "c_out"])
    inputs = {
        "h_in": (np.float32, [1, "batch", 8]),
        "audio": (np.float32, ["batch", 3, "frames"]),
        "c_in": (np.float32, [1, "batch", 8]),
        "history": (np.float32, ["batch", 3, 2]),
    }
    return declared(net, inputs, ["h_out", "y", "c_out", "next_history"])


def audio_feeds(counts, batch=1):
    rng = np.random.default_rng(1)
    return [{"audio": rng.standard_normal((batch, 3, count), np.float32)} for count in counts]


def expected_runs(model, feeds):
    """The outputs of each run, less the state, which starts empty or zero."""
    batch = len(next(iter(feeds[0].values())))
    sizes, state = {"batch": batch, "past": 0}, {}
    for info in model.graph.input:
        if info.name not in feeds[0]:
            tensor = info.type.tensor_type
            shape = [sizes.get(dim.dim_param, dim.dim_value) for dim in tensor.shape.dim]
            state[info.name] = np.zeros(shape, helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    results = []
    for feed in feeds:
        results.append(outputs := reference(model, feed | state))
        state = {
            name: outputs.pop(STREAM.get(name) or name.replace("past_key_values", "present"))
            for name in state
        }
    return results


def check_runs(bundle, model, feeds, tolerance=1e-4):
    for feed, expected in zip(feeds, expected_runs(model, feeds), strict=True):
        actual = bundle.run(feed)
        assert list(actual) == list(expected)
        for name, array in expected.items():
            assert_close(actual[name], array, tolerance)


def in_place(folder):
    return {s["in_place"] for each in variants_of(read_manifest(folder)) for s in each["states"]}


def refusal(bundle, feed):
    with pytest.raises(packager.RequestError) as caught:
        bundle.run(feed)
    return str(caught.value)
