"""onnxruntime's RotaryEmbedding."""

from __future__ import annotations

from collections.abc import Sequence

from packager.import_.call import Item, OperatorCall
from packager.import_.contrib.registry import contrib
from packager.import_.contrib.steps import checked, counting, require_rank, require_shape
from packager.import_.rotary import looked_up, rotated
from packager.ir.graph import Value
from packager.topi.arguments import fixed
from packager.topi.tensor import require


@contrib(
    "RotaryEmbedding",
    "input:T position_ids:Index cos_cache:T sin_cache:T",
    "interleaved:int is_packed_batching:int num_heads:int rotary_embedding_dim:int scale:float",
)
def rotary_embedding(
    call: OperatorCall, x: Value, ids: Value, cos: Value, sin: Value
) -> Sequence[Item]:
    """`scale` and `is_packed_batching` change no result in onnxruntime."""
    require_rank(x, "input", 3, 4)
    require_rank(cos, "cos_cache", 2)
    heads, tokens = call.attrs.get("num_heads", 0), x.shape[-2]
    if len(x.shape) == 3 and not heads:
        require(not call.attrs.get("rotary_embedding_dim"), "it lacks the attribute num_heads")
        heads = fixed(x.shape[2]) // max(2 * fixed(cos.shape[1]), 1)
    if len(ids.shape) < 2:
        require_shape(ids, "position_ids", [1] * len(ids.shape))
        positions = call.builder.shared(
            ("positions from", ids, tokens), lambda: positions_from(call, ids, tokens)
        )
    else:
        require_shape(ids, "position_ids", (x.shape[0], tokens))
        positions = ids
    return [rotated(call, x, *angles(call, cos, sin, positions), heads)]


def positions_from(call: OperatorCall, first: Value, tokens: int) -> Value:
    """One row, for the whole batch."""
    return call.emit("Add", call.reshape(first, (1, 1)), counting(call, tokens, first.dtype))


def angles(call: OperatorCall, cos: Value, sin: Value, positions: Value) -> tuple[Value, Value]:
    def not_negative() -> Value:  # which Gather would count from the end
        is_valid = call.emit("GreaterOrEqual", positions, call.constant(0, positions.dtype))
        reason = "a position is negative\n  give padding the position 0"
        return checked(call, positions, is_valid, reason)

    valid = call.builder.shared(("not negative", positions), not_negative)
    return looked_up(call, cos, valid), looked_up(call, sin, valid)
