"""Normalisations with the residual sum or the embedding lookup before them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from packager.import_.call import Item, OperatorCall
from packager.import_.contrib.registry import contrib
from packager.import_.contrib.static_quantization import dequantized
from packager.import_.contrib.steps import biased, combined, on_image, require_rank, require_shape
from packager.import_.static_values import group_normalization
from packager.ir.dtype import DType
from packager.ir.graph import Value
from packager.topi.tensor import require, require_one_of

_EPSILON = 1e-12
_GROUP_NORM = "activation:int! groups:int! channels_last:int epsilon:float"


def _normalized(
    call: OperatorCall, op: str, x: Value, *parameters: Value | None, outputs: int = 1
) -> Sequence[Value]:
    for name, parameter in zip(("gamma", "beta"), parameters, strict=False):
        require_shape(parameter, name, x.shape[-1:])
    attrs = {"axis": -1, "epsilon": call.attrs.get("epsilon", _EPSILON)}
    return call.builder.add(op, call.name, (x, *parameters), attrs, call.outputs[:outputs])


@contrib("SkipLayerNormalization", "input:T skip:T gamma:T beta:T? bias:T?", "epsilon:float", 4)
def skip_layer_normalization(
    call: OperatorCall, x: Value, skip: Value, gamma: Value, beta: Value | None, bias: Value | None
) -> Sequence[Item]:
    total = combined(call, "Add", biased(call, x, bias), skip, "skip")
    count = 3 if any(call.outputs[1:3]) else 1
    results = _normalized(call, "LayerNormalization", total, gamma, beta, outputs=count)
    return [*results, *[None] * (3 - len(results)), total]


@contrib("SkipSimplifiedLayerNormalization", "input:T skip:T gamma:T bias:T?", "epsilon:float", 4)
def skip_rms_normalization(
    call: OperatorCall, x: Value, skip: Value, gamma: Value, bias: Value | None
) -> Sequence[Item]:
    total = combined(call, "Add", biased(call, x, bias), skip, "skip")
    if not any(call.outputs[1:3]):
        return [*_normalized(call, "RMSNormalization", total, gamma), None, None, total]
    y, inverse = _normalized(call, "RMSNormalization", total, gamma, outputs=2)
    return [y, call.fill(call.constant(0, inverse.dtype), inverse.shape), inverse, total]


@contrib("GroupNorm", "X:T gamma:V beta:V", _GROUP_NORM)
def group_norm(call: OperatorCall, x: Value, gamma: Value, beta: Value) -> Sequence[Item]:
    require_one_of("activation", call.attrs["activation"], (0, 1))
    standard = replace(call, opset=21, attrs={**call.attrs, "num_groups": call.attrs["groups"]})
    dtype = x.dtype if x.dtype is gamma.dtype else x.dtype.arithmetic

    def normalized(image: Value) -> Value:
        (y,) = group_normalization(standard, *(call.cast(v, dtype) for v in (image, gamma, beta)))
        return call.cast(call.emit("Swish", y) if call.attrs["activation"] else y, x.dtype)

    return [on_image(call, x, normalized, call.attrs.get("channels_last", 1))]


@contrib("SkipGroupNorm", "X:T gamma:V beta:V skip:T bias:T?", _GROUP_NORM, 2)
def skip_group_norm(
    call: OperatorCall, x: Value, gamma: Value, beta: Value, skip: Value, bias: Value | None
) -> Sequence[Item]:
    require(call.attrs.get("channels_last", 1), "it is defined only with channels_last=1")
    require_rank(x, "input", 4)
    if len(skip.shape) == 2:
        skip = call.emit("Unsqueeze", skip, axes=(1, 2))
    total = combined(call, "Add", biased(call, x, bias), skip, "skip")
    return [*group_norm(call, total, gamma, beta), total]


@contrib(
    "EmbedLayerNormalization",
    "input_ids:Index segment_ids:Index? word_embedding:T position_embedding:T segment_embedding:T?"
    " gamma:T beta:T mask:Mask? position_ids:Index?",
    "epsilon:float mask_index_type:int",
    3,
)
def embed_layer_normalization(
    call: OperatorCall,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None,
    position_ids: Value | None,
    decoded: Callable[[Value, str], Value] = lambda rows, _table: rows,
) -> Sequence[Item]:
    """`decoded` gives the floats for the rows of a table."""
    require_rank(ids, "input_ids", 2)
    require_shape(segment_ids, "segment_ids", ids.shape)
    require_shape(mask, "mask", ids.shape)
    require(
        (segment_ids is None) == (segments is None),
        "it needs both segment_ids and segment_embedding, or neither",
    )

    def rows(name: str, table: Value, indices: Value | None) -> Value:
        require_rank(table, name, 2)
        require_shape(table, name, (table.shape[0], words.shape[1]))
        if indices is not None:
            return decoded(call.emit("Gather", table, indices), name)
        length = ids.shape[1]
        require(length <= table.shape[0], f"its {name} {table.type} is too short for {ids.type}")
        return decoded(call.emit("Slice", table, starts=(0,), ends=(length,)), name)

    total = rows("word_embedding", words, ids)
    placed = rows("position_embedding", positions, position_ids)
    total = combined(call, "Add", total, placed, "embedding of position_ids")
    if segments is not None:
        total = call.emit("Add", total, rows("segment_embedding", segments, segment_ids))
    (y,) = _normalized(call, "LayerNormalization", total, gamma, beta)
    return [y, _lengths(call, mask, ids.shape[0]), total]


def _lengths(call: OperatorCall, mask: Value | None, batch: int) -> Value:
    if mask is None:
        return call.fill(call.constant(0, DType.INT32), [batch])
    is_token = call.emit("Equal", mask, call.constant(1, mask.dtype))
    return call.emit("ReduceSum", call.cast(is_token, DType.INT32), axes=(1,), keepdims=0)


_QUANTIZED = ("word_embedding", "position_embedding", "segment_embedding", "gamma", "beta")


def _for_each_quantized(suffix: str) -> str:
    return " ".join(name + suffix + "?" * name.startswith("segment") for name in _QUANTIZED)


@contrib(
    "QEmbedLayerNormalization",
    f"input_ids:Index segment_ids:Index? {_for_each_quantized(':A')} mask:Mask?"
    f" {_for_each_quantized('_scale:T')} {_for_each_quantized('_zero_point:A')}",
    "epsilon:float",
    2,
)
def quantized_embed_layer_normalization(
    call: OperatorCall,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None,
    *grids: Value | None,
) -> Sequence[Item]:
    def decoded(codes: Value, name: str) -> Value:
        scale, zero = grids[_QUANTIZED.index(name) :: len(_QUANTIZED)]
        return dequantized(call, codes, scale, zero)

    parameters = decoded(gamma, "gamma"), decoded(beta, "beta")
    tables = words, positions, segments
    return embed_layer_normalization(
        call, ids, segment_ids, *tables, *parameters, mask, None, decoded
    )
