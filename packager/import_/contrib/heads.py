"""The steps that all forms of attention share, on [batch, head, token, channel]."""

from __future__ import annotations

from packager.import_.call import OperatorCall
from packager.import_.contrib.steps import require_rank, require_shape, scaled
from packager.import_.refusals import UNFUSED_DECODER
from packager.import_.rotary import in_heads
from packager.ir.graph import Value
from packager.topi.arguments import fixed
from packager.topi.tensor import OperatorError, require


def refuse_features(
    call: OperatorCall, switches: str, outputs: int, **inputs: Value | None
) -> None:
    """These attributes must be off, these inputs absent, and only so many outputs in use."""
    used = [f"attribute {name}" for name in switches.split() if call.attrs.get(name)]
    used += [f"input {name}" for name, value in inputs.items() if value is not None]
    used += [f"output {name!r}" for name in call.outputs[outputs:] if name]
    if used:
        raise OperatorError(f"its {used[0]} is not supported\n  {UNFUSED_DECODER}")


def heads_first(call: OperatorCall, x: Value, heads: int) -> Value:
    return call.transpose(in_heads(call, x, heads), 0, 2, 1, 3)


def appended(call: OperatorCall, past: Value | None, new: Value, what: str) -> Value:
    """The KV cache with the new tokens, as the Concat that `--state` appends in place."""
    if past is None:
        return new
    require_rank(past, what, len(new.shape))
    require_shape(past, what, (*new.shape[:-2], past.shape[-2], new.shape[-1]))
    return call.emit("Concat", past, new, axis=len(new.shape) - 2)


def scaled_scores(call: OperatorCall, q: Value, k: Value) -> Value:
    batch, heads, _, channels = q.shape
    require_shape(k, "key, in heads,", (batch, k.shape[1], k.shape[2], channels))
    scores = call.emit("MatMul", q, call.transpose(_repeated(call, k, heads), 0, 1, 3, 2))
    return scaled(call, scores, call.attrs.get("scale") or fixed(channels) ** -0.5)


def softmax(call: OperatorCall, scores: Value) -> Value:
    return call.emit("Softmax", scores, opset=13, axis=-1)


def weighted_values(call: OperatorCall, weights: Value, v: Value) -> Value:
    """With the heads joined again."""
    (batch, heads, queries, keys), channels = weights.shape, v.shape[3]
    require_shape(v, "value, in heads,", (batch, v.shape[1], keys, channels))
    mixed = call.emit("MatMul", weights, _repeated(call, v, heads))
    return call.reshape(call.transpose(mixed, 0, 2, 1, 3), (batch, queries, heads * channels))


def _repeated(call: OperatorCall, x: Value, heads: int) -> Value:
    """Each head for its group of query heads, in the form that exporters write."""
    batch, own, tokens, channels = x.shape
    if own == heads:
        return x
    require(heads % own == 0, f"its {heads} heads do not divide into {own} groups")
    grouped = (batch, own, heads // own, tokens, channels)
    copies = call.fill(call.emit("Unsqueeze", x, axes=(2,)), grouped)
    return call.reshape(copies, (batch, heads, tokens, channels))
