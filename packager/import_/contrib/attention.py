"""Attention whose heads each have their own keys, as MatMul, Softmax and MatMul."""

from __future__ import annotations

from collections.abc import Sequence

from packager.import_.call import Item, OperatorCall
from packager.import_.contrib.dynamic_quantization import integer_matmul
from packager.import_.contrib.heads import (
    appended,
    heads_first,
    refuse_features,
    scaled_scores,
    softmax,
    weighted_values,
)
from packager.import_.contrib.registry import contrib
from packager.import_.contrib.steps import biased, combined, counting, require_rank, require_shape
from packager.import_.rotary import in_heads
from packager.import_.variants import largest_finite
from packager.ir.dtype import DType
from packager.ir.graph import Value
from packager.ir.sizes import equal
from packager.topi.arguments import require_all
from packager.topi.tensor import require

_SHARED = "num_heads:int! scale:float mask_filter_value:float unidirectional:int"
_DECODING = "do_rotary:int past_present_share_buffer:int"
_GPU_ONLY = "do_rotary past_present_share_buffer"


@contrib(
    "Attention",
    "input:T weights:T bias:T? mask_index:Mask? past:T? attention_bias:T?"
    " past_sequence_length:Index?",
    f"{_SHARED} {_DECODING} qkv_hidden_sizes:ints rotary_embedding_dim:int",
    2,
)
def attention(
    call: OperatorCall,
    x: Value,
    weights: Value,
    bias: Value | None,
    mask: Value | None,
    past: Value | None,
    score_bias: Value | None,
    past_length: Value | None,
) -> Sequence[Item]:
    refuse_features(call, _GPU_ONLY, 2, past_sequence_length=past_length)
    require_rank(weights, "weights", 2)
    projected = biased(call, call.emit("MatMul", x, weights), bias)
    return _self_attention(call, projected, mask, past, score_bias)


@contrib(
    "QAttention",
    "input:A weight:B bias:T input_scale:T weight_scale:T mask_index:Mask? input_zero_point:A?"
    " weight_zero_point:B? past:T?",
    f"{_SHARED} {_DECODING}",
    2,
)
def quantized_attention(
    call: OperatorCall,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    w_scale: Value,
    mask: Value | None,
    x_zero: Value | None,
    w_zero: Value | None,
    past: Value | None,
) -> Sequence[Item]:
    refuse_features(call, _GPU_ONLY, 2)
    require_rank(weights, "weight", 2)
    (projected,) = integer_matmul(call, x, weights, x_scale, w_scale, x_zero, w_zero, bias)
    return _self_attention(call, projected, mask, past, None)


def _self_attention(
    call: OperatorCall,
    projected: Value,
    mask: Value | None,
    past: Value | None,
    score_bias: Value | None,
) -> Sequence[Item]:
    require(len(projected.shape) == 3, "its input is not of rank 3")
    widths = call.attrs.get("qkv_hidden_sizes") or [projected.shape[2] // 3] * 3
    require(len(widths) == 3, "its qkv_hidden_sizes must be three numbers")
    heads, present = call.attrs["num_heads"], None
    q, k, v = (heads_first(call, part, heads) for part in call.split(projected, 2, widths))
    if past or any(call.outputs[1:]):
        require(len(set(widths)) == 1, "it has a cache, but its qkv_hidden_sizes differ")
        present = appended(call, past, _stacked_keys_and_values(call, projected, heads), "past")
        k, v = call.unstack(present, 0)
    if mask is not None and mask.shape[1:] == (1,):
        mask = None  # the same for every key, which a softmax does not see
    return [_attend(call, q, k, v, past.shape[3] if past else 0, mask, score_bias), present]


def _stacked_keys_and_values(call: OperatorCall, projected: Value, heads: int) -> Value:
    """As [2, batch, head, token, channel]."""
    both = call.split(in_heads(call, projected, 3 * heads), 2, [heads, 2 * heads])[1]
    batch, tokens, _, channels = both.shape
    return call.transpose(call.reshape(both, (batch, tokens, 2, heads, channels)), 2, 0, 3, 1, 4)


@contrib(
    "MultiHeadAttention",
    "query:T key:T? value:T? bias:T? key_padding_mask:Mask? attention_bias:T? past_key:T?"
    " past_value:T? past_sequence_length:Index? cache_indirection:Index?",
    _SHARED,
    4,
)
def multi_head_attention(
    call: OperatorCall,
    query: Value,
    key: Value | None,
    value: Value | None,
    bias: Value | None,
    mask: Value | None,
    score_bias: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    past_length: Value | None,
    beams: Value | None,
) -> Sequence[Item]:
    refuse_features(call, "", 3, past_sequence_length=past_length, cache_indirection=beams)
    require((past_key is None) == (past_value is None), "it has only one of its two pasts")
    require(key or not value, "it has a value but no key")
    if key is None:
        parts = _unpacked(call, query, "query", 3)
    else:
        parts = [query, key, value] if value else [query, *_unpacked(call, key, "key", 2)]
    require_rank(parts[0], "query", 3)
    require_rank(parts[1], "key", 3, 4)
    require_rank(parts[2], "value", len(parts[1].shape))
    require(len(parts[1].shape) == 3 or not past_key, "it has a past, and a key in heads")
    heads = call.attrs["num_heads"]
    widths = [x.shape[-1] * (x.shape[1] if len(x.shape) == 4 else 1) for x in parts]
    require_shape(bias, "bias", [sum(widths)])
    biases = call.split(bias, 0, widths) if bias else [None] * 3
    # Keys and values that come in heads are an earlier node's, and have their bias.
    q, k, v = (
        x if len(x.shape) == 4 else heads_first(call, biased(call, x, own), heads)
        for x, own in zip(parts, biases, strict=True)
    )
    for x, name in ((k, "key"), (v, "value")):
        require(equal(x.shape[1], heads), f"its {name} {x.type} does not have {heads} heads")
    k, v = appended(call, past_key, k, "past_key"), appended(call, past_value, v, "past_value")
    past = past_key.shape[2] if past_key else 0
    return [_attend(call, q, k, v, past, mask, score_bias), k, v]


def _unpacked(call: OperatorCall, x: Value, what: str, count: int) -> list[Value]:
    """From [batch, token, head, part, channel]."""
    require_rank(x, f"packed {what}", 5)
    (batch, tokens, *_, channels), heads = x.shape, call.attrs["num_heads"]
    require_shape(x, f"packed {what}", (batch, tokens, heads, count, channels))
    parts = call.split(x, 3, [1] * count)
    return [call.reshape(part, (batch, tokens, heads * channels)) for part in parts]


def _attend(
    call: OperatorCall,
    q: Value,
    k: Value,
    v: Value,
    past: int,
    mask: Value | None,
    score_bias: Value | None,
) -> Value:
    """The first `past` keys are those of earlier runs."""
    (batch, _, queries, _), keys = q.shape, k.shape[2]
    scores = combined(call, "Add", scaled_scores(call, q, k), score_bias, "attention_bias")
    lowest = -largest_finite(q.dtype)
    if mask is not None:
        penalty = max(call.attrs.get("mask_filter_value", -10000), lowest)

        def penalties() -> Value:
            choices = (call.constant(n, q.dtype) for n in (0, penalty))
            return call.emit("Where", _attended_keys(call, mask, batch, queries, keys), *choices)

        key = ("penalties", mask, batch, queries, keys, penalty, q.dtype)
        scores = call.emit("Add", scores, call.builder.shared(key, penalties))
    if call.attrs.get("unidirectional"):
        require(equal(past + queries, keys), "it is unidirectional, with other keys than queries")
        is_future = call.builder.shared(
            ("future", past, queries), lambda: _future_keys(call, past, queries)
        )
        scores = call.emit("Where", is_future, call.constant(lowest, q.dtype), scores)
    return weighted_values(call, softmax(call, scores), v)


def _future_keys(call: OperatorCall, past: int, queries: int) -> Value:
    keys = counting(call, past + queries, DType.INT32)
    own = call.split(keys, 0, [past, queries])[1]
    return call.emit("Less", call.reshape(own, (queries, 1)), keys)


def _attended_keys(call: OperatorCall, mask: Value, batch: int, queries: int, keys: int) -> Value:
    """A bool that broadcasts to the scores."""
    require_rank(mask, "mask", 1, 2, 3, 4)
    if len(mask.shape) == 1:
        return _within_bounds(call, mask, batch, keys)
    if len(mask.shape) == 4:  # made for the longest sequence
        longest = mask.shape[3]
        require_shape(mask, "mask", (batch, 1, longest, longest))
        require_all((queries <= longest, keys <= longest), f"its mask {mask.type} is too short")
        mask = call.emit("Slice", mask, starts=(0, 0), ends=(queries, keys), axes=(2, 3))
    else:
        rows = [queries] * (len(mask.shape) - 2)
        require_shape(mask, "mask", (batch, *rows, keys))
        mask = call.reshape(mask, (batch, 1, *(rows or [1]), keys))
    return call.emit("Greater", mask, call.constant(0, mask.dtype))


def _within_bounds(call: OperatorCall, bounds: Value, batch: int, keys: int) -> Value:
    """`bounds` has the end of each sequence, and then maybe the start of each."""
    count = 2 if bounds.shape[0] == 2 * batch else 1
    misfit = f"its mask {bounds.type} has neither one nor two bounds for each of {batch} sequences"
    require(equal(bounds.shape[0], count * batch), misfit)
    end, *start = (
        call.reshape(x, (batch, 1, 1, 1)) for x in call.split(bounds, 0, [batch] * count)
    )
    positions = counting(call, keys, bounds.dtype)
    is_before_end = call.emit("Less", positions, end)
    if not start:
        return is_before_end
    return call.emit("And", is_before_end, call.emit("GreaterOrEqual", positions, *start))
