"""ONNX's RotaryEmbedding, and the steps that onnxruntime's operators share with it."""

from __future__ import annotations

from collections.abc import Sequence

from packager.import_.call import Item, OperatorCall, handles
from packager.ir.graph import Value
from packager.topi.arguments import fixed
from packager.topi.tensor import require


@handles("RotaryEmbedding")
def rotary_embedding(
    call: OperatorCall, x: Value, cos: Value, sin: Value, positions: Value | None = None
) -> Sequence[Item]:
    """ONNX's own body takes several kernels, and a Concat."""
    if positions is not None:
        cos, sin = (looked_up(call, table, positions) for table in (cos, sin))
    return [rotated(call, x, cos, sin, call.attrs.get("num_heads", 0))]


def looked_up(call: OperatorCall, table: Value, positions: Value) -> Value:
    """Each token's row, once for all layers."""
    require(len(table.shape) == 2, f"its cache {table.type} is not of rank 2")
    require(len(positions.shape) == 2, f"its position_ids {positions.type} are not of rank 2")
    return call.builder.shared(
        ("angles", table, positions), lambda: call.emit("Gather", table, positions)
    )


def rotated(call: OperatorCall, x: Value, cos: Value, sin: Value, heads: int) -> Value:
    """x is [batch, head, token, channel], or [batch, token, hidden] with so many `heads`."""
    require(len(x.shape) in (3, 4), f"its input is {x.type}, not of rank 3 or 4")
    is_joined = len(x.shape) == 3
    parts = in_heads(call, x, heads) if is_joined else x
    turning = call.attrs.get("rotary_embedding_dim") or fixed(parts.shape[3])
    for table in (cos, sin):
        fits = len(table.shape) == 3 and 2 * fixed(table.shape[2]) == turning
        require(fits, f"its angles {table.type} are not one for each pair of {turning} channels")
    attrs = {"token_axis": 1 if is_joined else 2, "interleaved": call.attrs.get("interleaved", 0)}
    result = call.emit("RotaryEmbedding", parts, cos, sin, **attrs)
    return call.reshape(result, x.shape) if is_joined else result


def in_heads(call: OperatorCall, x: Value, heads: int) -> Value:
    """As [batch, token, head, channel]."""
    batch, tokens, width = x.shape
    fits = heads > 0 and fixed(width) > 0 and width % heads == 0
    require(fits, f"its hidden size {width} does not divide into {heads} heads")
    return call.reshape(x, (batch, tokens, heads, width // heads))
