"""Attention layers with a KV cache. Each takes a `Step`, and gives its outputs' names."""

import numpy as np
from contrib_cases import codes, floats, grid, ms, stored
from ranged_cases import opened
from support import Net

HEADS, GROUPS, CHANNELS, POSITIONS = 4, 2, 16, 40
WIDTH = HEADS * CHANNELS
CASES = {}


class Step(Net):
    """One run of a decoder. Its weights are the same at all sizes."""

    def __init__(self, batch, past, new):
        super().__init__()
        self.sizes = {"batch": batch, "new": new, "past": past, "past + new": past + new}
        self.data, self.shapes = Net([batch, past, new]), {}

    def fed(self, name, *shape, make=None):
        """`shape` has names for the sizes that vary."""
        self.shapes[name] = shape
        if name not in self.feeds:
            self.input(name, (make or self.data.randn)(*(self.sizes.get(n, n) for n in shape)))
        return name

    def tokens(self, name, heads=HEADS):
        return self.fed(name, "batch", "new", heads * CHANNELS)

    def pasts(self, heads):
        return [self.fed(f"past_{x}{heads}", "batch", heads, "past", CHANNELS) for x in "kv"]

    def positions(self):
        def make(*shape):
            return self.data.rng.integers(0, POSITIONS // 2, shape)

        return self.fed("positions", "batch", "new", make=make)

    def padded_mask(self, name="mask", *, always=True):
        """The first sequence is whole, and the others end early."""

        def make(batch, total):
            step = 4 * (always or not self.sizes["past"])
            ends = np.maximum(total - step * np.arange(batch), 1)
            return (np.arange(total) < ends[:, None]).astype(np.int32)

        return self.fed(name, "batch", "past + new", make=make)

    def tables(self, pairs=CHANNELS // 2):
        angles = np.arange(POSITIONS)[:, None] * 0.7 ** np.arange(pairs)
        return [self.const(f(angles), name=f"{f.__name__}{pairs}") for f in (np.cos, np.sin)]

    def lengths(self):
        """seqlens_k and total_sequence_length, as onnxruntime's model builder derives them."""
        if "attention_mask" not in self.feeds:
            mask = self.padded_mask("attention_mask", always=False)
            counts = self.op("ReduceSum", mask, self.ints(1), keepdims=0)
            self.op("Sub", counts, self.const([1], np.int32), out="last")
            length = self.op("Gather", self.op("Shape", mask), self.const(1, np.int64))
            self.op("Cast", length, to=6, out="total")
        return "last", "total"

    def cached(self, op, *inputs, outputs=3, domain="com.microsoft", **attrs):
        names = [f"{kind}{len(self.nodes)}" for kind in ("y", "present_k", "present_v")]
        return self.op(op, *inputs, out=names[:outputs], domain=domain, **attrs)

    def grouped(self, *others, packed=False, lengths=None, groups=GROUPS, **attrs):
        if packed:
            parts = [self.tokens("qkv", HEADS + 2 * groups), "", ""]
        else:
            parts = [self.tokens("q"), *(self.tokens(f"{x}{groups}", groups) for x in "kv")]
        inputs = [*parts, *self.pasts(groups), *(lengths or self.lengths()), *others]
        heads = {"num_heads": HEADS, "kv_num_heads": groups}
        return self.cached("GroupQueryAttention", *inputs, **heads | attrs)

    def ranged_model(self, *outputs):
        return opened(self.model(*outputs, opset=24), self.shapes)


def case(make):
    CASES[make.__name__] = make
    return make


@case
def grouped_as_built(step):
    return step.grouped(*step.tables(), packed=True, do_rotary=1)


@case
def grouped_with_windows(step):
    """Without a softcap, onnxruntime has another kernel, which gives padding other values."""
    return [
        *step.grouped(local_window_size=3, softcap=1.5, scale=0.4),
        *step.grouped(local_window_size=1, softcap=50.0),
        *step.grouped(*step.tables(), do_rotary=1, rotary_interleaved=1),
        *step.grouped(groups=1, local_window_size=1000),
        *step.grouped(groups=HEADS, causal=0),
    ]


@case
def grouped_with_positions_and_biases(step):
    bias = step.fed("bias", "batch", 1, "new", "past + new")
    return [
        *step.grouped(*step.tables(), step.positions(), bias, do_rotary=1, softcap=2.0),
        *step.grouped("", "", "", "", floats(step, HEADS), local_window_size=4),
        *step.grouped(smooth_softmax=1, packed=True),
    ]


@case
def grouped_with_lengths_as_inputs(step):
    total = step.sizes["past + new"]
    last = step.fed("last", "batch", make=lambda batch: np.full(batch, total - 1, np.int32))
    return step.grouped(lengths=(last, step.input("total", np.array(total, np.int32))))


@case
def multi_head(step):
    parts, pasts = [step.tokens(name) for name in "qkv"], step.pasts(HEADS)
    bias = step.fed("bias", 1, HEADS, "new", "past + new")
    masked = [floats(step, 3 * WIDTH), step.padded_mask(), "", *pasts]
    return [
        *step.cached("MultiHeadAttention", *parts, *masked, num_heads=HEADS, unidirectional=1),
        *step.cached("MultiHeadAttention", *parts, "", "", bias, *pasts, num_heads=HEADS),
        *step.cached("MultiHeadAttention", *parts, num_heads=HEADS, unidirectional=1),
    ]


@case
def stacked_cache(step):
    x, past = step.tokens("x"), step.fed("past_kv", 2, "batch", HEADS, "past", CHANNELS)
    bias, mask = floats(step, 3 * WIDTH), step.padded_mask()
    projection = [x, step.weight(WIDTH, 3 * WIDTH), bias]
    attrs = {"num_heads": HEADS, "unidirectional": 1, "outputs": 2}
    step.fed("codes", "batch", "new", WIDTH, make=lambda *s: codes(step.data, np.uint8, *s))
    (x_scale, x_zero), (w_scale, w_zero) = grid(step, 0.01, 128), grid(step, 0.004, 0, np.int8)
    quantized = ["codes", stored(step, np.int8, WIDTH, 3 * WIDTH), bias, x_scale, w_scale]
    return [
        *step.cached("Attention", *projection, mask, past, **attrs),
        *step.cached("Attention", *projection, **attrs),
        *step.cached("QAttention", *quantized, mask, x_zero, w_zero, past, **attrs),
    ]


@case
def rotary(step):
    joined, apart = step.tokens("x"), step.fed("heads", "batch", HEADS, "new", CHANNELS)
    ids, first = step.positions(), step.input("first", np.int64([step.sizes["past"]]))
    step.pasts(1)
    partly = {"num_heads": HEADS, "rotary_embedding_dim": 6}
    rows = [step.fed(name, "batch", "new", 3) for name in ("cos_rows", "sin_rows")]
    return [
        ms(step, "RotaryEmbedding", joined, ids, *step.tables()),
        ms(step, "RotaryEmbedding", apart, first, *step.tables(), interleaved=1, scale=2.0),
        ms(step, "RotaryEmbedding", joined, first, *step.tables(3), **partly),
        ms(step, "RotaryEmbedding", apart, ids, *step.tables(3), **partly, interleaved=1),
        step.op("RotaryEmbedding", apart, *step.tables(), ids),
        step.op("RotaryEmbedding", joined, *rows, **partly, interleaved=1),
    ]


@case
def standard_attention(step):
    q, k, v = step.tokens("q"), step.tokens("k", GROUPS), step.tokens("v", GROUPS)
    heads = {"q_num_heads": HEADS, "kv_num_heads": GROUPS, "domain": ""}
    bias = step.fed("bias", "batch", 1, "new", "past + new")
    apart = [step.fed(f"{x}_heads", "batch", HEADS, "new", CHANNELS) for x in "qkv"]
    return [
        *step.cached("Attention", q, k, v, "", *step.pasts(GROUPS), is_causal=1, **heads),
        *step.cached("Attention", *apart, bias, *step.pasts(HEADS), softcap=2.0, domain=""),
    ]
