"""GroupQueryAttention, for a KV cache that grows by each run's tokens.

onnxruntime can also write into the middle of a cache: for a padded sequence, or in a buffer of a
fixed length. That is no append, so the import refuses it, or else the run does.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from packager.import_.call import Item, OperatorCall
from packager.import_.contrib.heads import (
    appended,
    refuse_features,
    scaled_scores,
    softmax,
    weighted_values,
)
from packager.import_.contrib.registry import contrib
from packager.import_.contrib.rotary import angles, positions_from
from packager.import_.contrib.steps import (
    checked,
    combined,
    counting,
    require_rank,
    require_shape,
    require_single,
    scaled,
)
from packager.import_.rotary import in_heads, looked_up
from packager.ir import sizes
from packager.ir.dtype import DType
from packager.ir.graph import Value
from packager.topi.tensor import OperatorError, require

_NO_APPEND = (
    "its total_sequence_length is not the length of the past plus that of the new tokens\n"
    "  give a past without spare room, and an attention_mask that covers it and the new tokens"
)
_EVICTS = (
    "its sliding_window_cache asks for a cache of a fixed length that evicts tokens\n"
    "  give the past a length that starts at 0, as in --dim past_sliding_length=0..2048"
)
_PADDED = (
    "seqlens_k must be the position of a sequence's last token, and only a prompt without a past "
    "may be padded\n  after a past, give an attention_mask of ones; run sequences of different "
    "lengths apart"
)


@dataclass(frozen=True)
class _Step:
    """What the layers of a decoder have in common, so that they share masks and positions."""

    past: int
    new: int
    last: Value  # each sequence's seqlens_k, checked, as [batch, 1, 1, 1]

    @property
    def total(self) -> int:
        return self.past + self.new


@contrib(
    "GroupQueryAttention",
    "query:T key:T? value:T? past_key:Cache? past_value:Cache? seqlens_k:Index"
    " total_sequence_length:Index cos_cache:T? sin_cache:T? position_ids:A? attention_bias:T?"
    " head_sink:T? k_scale:V? v_scale:V? q_norm_weight:T? k_norm_weight:T? query_seqlens:Index?",
    "num_heads:int! kv_num_heads:int! scale:float softcap:float causal:int local_window_size:int"
    " smooth_softmax:int do_rotary:int rotary_interleaved:int qk_norm_epsilon:float"
    " q_norm_epsilon:float k_norm_epsilon:float qk_output:int sliding_window_cache:int"
    " kv_cache_bit_width:int k_quant_type:string v_quant_type:string",
    4,
)
def group_query_attention(
    call: OperatorCall,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last: Value,
    total: Value,
    cos: Value | None,
    sin: Value | None,
    position_ids: Value | None,
    bias: Value | None,
    sinks: Value | None,
    k_scale: Value | None,
    v_scale: Value | None,
    q_gain: Value | None,
    k_gain: Value | None,
    query_lengths: Value | None,
) -> Sequence[Item]:
    unsupported = {"k_scale": k_scale, "v_scale": v_scale, "query_seqlens": query_lengths}
    refuse_features(call, "kv_cache_bit_width", 3, **unsupported)
    require((past_key is None) == (past_value is None), "it has only one of its two pasts")
    for past in filter(None, (past_key, past_value)):
        require_rank(past, "past", 4)
        require(past.dtype is query.dtype, f"its past is {past.dtype}, and its query {query.dtype}")
    q, k, v = _projections(call, query, key, value)
    earlier = past_key.shape[2] if past_key else 0
    if call.attrs.get("sliding_window_cache"):
        # A cache that evicts holds a window or more. A shorter one grows, to the same results.
        require(sizes.lower(earlier) < call.attrs.get("local_window_size", -1), _EVICTS)
    step = _step(call, q, earlier, last, total)
    q, k = _normalized(call, q, q_gain, "q"), _normalized(call, k, k_gain, "k")
    if call.attrs.get("do_rotary") == 1:
        tables = _angles(call, step, cos, sin, position_ids)
        attrs = {"token_axis": 1, "interleaved": int(call.attrs.get("rotary_interleaved") == 1)}
        q, k = (call.emit("RotaryEmbedding", x, *tables, **attrs) for x in (q, k))
    q, k, v = (call.transpose(x, 0, 2, 1, 3) for x in (q, k, v))
    k, v = appended(call, past_key, k, "past_key"), appended(call, past_value, v, "past_value")
    weights = _weights(call, step, scaled_scores(call, q, k), bias, sinks)
    return [weighted_values(call, weights, v), k, v]


def _projections(
    call: OperatorCall, query: Value, key: Value | None, value: Value | None
) -> Sequence[Value]:
    """Q, K and V as [batch, token, head, channel]."""
    counts = call.attrs["num_heads"], *[call.attrs["kv_num_heads"]] * 2
    require(min(counts) > 0, "its num_heads and kv_num_heads must be positive")
    require_rank(query, "query", 3)
    if key is None or value is None:
        require(key is value, "it has only one of key and value")
        return call.split(in_heads(call, query, sum(counts)), 2, counts)
    q = in_heads(call, query, counts[0])
    for x, name in ((key, "key"), (value, "value")):
        require_shape(x, name, (*query.shape[:2], counts[1] * q.shape[3]))
    return q, in_heads(call, key, counts[1]), in_heads(call, value, counts[2])


def _normalized(call: OperatorCall, x: Value, gain: Value | None, name: str) -> Value:
    if gain is None:
        return x
    require_shape(gain, f"{name}_norm_weight", x.shape[3:])
    epsilon = call.attrs.get(f"{name}_norm_epsilon", call.attrs.get("qk_norm_epsilon", 1e-6))
    return call.emit("RMSNormalization", x, gain, axis=-1, epsilon=epsilon)


def _step(call: OperatorCall, q: Value, past: int, last: Value, total: Value) -> _Step:
    batch, new = q.shape[:2]
    require_single("total_sequence_length", total)
    misfit = f"its seqlens_k is {last.type}, not one number for each of {batch} sequences"
    require(sizes.equal(last.type.size, batch), misfit)
    if (known := call.builder.contents(total)) is not None:
        require(sizes.equal(known.item(), past + new), _NO_APPEND)

    def checked_last() -> Value:
        ends = call.reshape(call.cast(last, DType.INT64), (batch, 1, 1, 1))
        length = call.sizes(past + new)
        if known is None:
            is_append = call.emit("Equal", call.reshape(call.cast(total, DType.INT64), ()), length)
            ends = checked(call, ends, is_append, _NO_APPEND)
        least = call.sizes(sizes.minimum(past, 1) * (past + new - 1))
        bounds = call.emit("GreaterOrEqual", ends, least), call.emit("Less", ends, length)
        return checked(call, ends, call.emit("And", *bounds), _PADDED)

    return _Step(past, new, call.builder.shared(("last", last, total, past, new), checked_last))


def _new_positions(call: OperatorCall, step: _Step) -> Value:
    return call.builder.shared(
        ("new positions", step), lambda: positions_from(call, call.sizes(step.past), step.new)
    )


def _angles(
    call: OperatorCall, step: _Step, cos: Value | None, sin: Value | None, ids: Value | None
) -> Sequence[Value]:
    if cos is None or sin is None:
        raise OperatorError("it has do_rotary, but lacks cos_cache or sin_cache")
    require_rank(cos, "cos_cache", 2)
    if ids is None:
        require(step.total <= cos.shape[0], f"its cos_cache has only {cos.shape[0]} positions")
        return [looked_up(call, table, _new_positions(call, step)) for table in (cos, sin)]
    require_shape(ids, "position_ids", (step.last.shape[0], step.new))

    def given_positions() -> Value:
        """For a prompt without a past, onnxruntime counts on from the very first."""
        first = call.emit("Slice", ids, starts=(0, 0), ends=(1, 1))
        has_past = call.cast(call.sizes(step.past), DType.BOOL)
        return call.emit("Where", has_past, ids, positions_from(call, first, step.new))

    return angles(call, cos, sin, call.builder.shared(("positions", ids, step), given_positions))


def _weights(
    call: OperatorCall, step: _Step, scores: Value, bias: Value | None, sinks: Value | None
) -> Value:
    dtype, is_causal = scores.dtype, bool(call.attrs.get("causal", 1))
    window = call.attrs.get("local_window_size", -1)
    require(is_causal or window < 0, "it has a local_window_size, but is not causal")
    require(window, "its local_window_size is 0, which leaves no key")
    if not 0 < window < sizes.upper(step.total):
        window = None
    if (cap := call.attrs.get("softcap", 0)) > 0:
        scores = scaled(call, call.emit("Tanh", scaled(call, scores, 1 / cap)), cap)
    scores = combined(call, "Add", scores, bias, "attention_bias")
    mask = call.builder.shared(
        ("mask", step, is_causal, window, dtype),
        lambda: _mask(call, step, is_causal, window, dtype),
    )
    scores = call.emit("Add", scores, mask)
    require_shape(sinks, "head_sink", scores.shape[1:2])
    if sinks is None and call.attrs.get("smooth_softmax") == 1:
        sinks = call.constant([0], dtype)
    return softmax(call, scores) if sinks is None else _softmax_with_sinks(call, scores, sinks)


def _mask(
    call: OperatorCall, step: _Step, is_causal: bool, window: int | None, dtype: DType
) -> Value:
    """What is added to the scores. Padding sees the keys that the last token sees."""
    keys, latest = counting(call, step.total, DType.INT64), step.last
    if is_causal:
        latest = call.emit("Min", latest, call.reshape(_new_positions(call, step), (step.new, 1)))
    is_attended = call.emit("LessOrEqual", keys, latest)
    if window is not None:
        is_near = call.emit("Greater", keys, call.emit("Sub", latest, call.sizes(window)))
        is_attended = call.emit("And", is_attended, is_near)
    return call.emit("Where", is_attended, *(call.constant(n, dtype) for n in (0, -math.inf)))


def _softmax_with_sinks(call: OperatorCall, scores: Value, sinks: Value) -> Value:
    """A head's sink is the score of one more key, which has no value."""
    *rows, keys = scores.shape
    column = call.fill(call.reshape(sinks, (sinks.type.size, 1, 1)), (*rows, 1))
    weights = softmax(call, call.emit("Concat", scores, column, axis=3))
    return call.emit("Slice", weights, starts=(0,), ends=(keys,), axes=(3,))
