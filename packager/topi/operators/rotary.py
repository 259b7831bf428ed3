"""Rotary position embedding, once the importer has looked up each token's angles."""

from __future__ import annotations

from packager.kernel import expr as e
from packager.kernel.access import guard
from packager.kernel.expr import Expr
from packager.topi.arguments import fixed, require_broadcast
from packager.topi.registry import Kind, Trait, operator
from packager.topi.tensor import Tensor, compute, require, require_equal


@operator("RotaryEmbedding", kind=Kind.MOVEMENT, traits=Trait.BLEND)
def rotary_embedding(
    x: Tensor, cos: Tensor, sin: Tensor, *, token_axis: int, interleaved: int
) -> Tensor:
    """x is in heads. The tables are [batch, token, pair], and channels past the pairs stay."""
    require_equal(sin.shape, cos.shape, f"its cosines {cos.type} and sines {sin.type} differ")
    pairs = fixed(cos.shape[-1])
    require(0 < 2 * pairs <= fixed(x.shape[3]), f"it cannot turn {pairs} pairs of {x.type}")
    require_broadcast(
        cos,
        (x.shape[0], x.shape[token_axis], pairs),
        f"its cosines {cos.type} do not have a row for each token of {x.type}",
    )
    distance = 1 if interleaved else pairs

    def element(*i: Expr) -> Expr:
        *head, channel = i

        def turned(partner: Expr, pair: Expr, sign: int) -> Expr:
            angle = (i[0], i[token_axis], channel // 2 if interleaved else pair)
            return x[i] * cos.broadcast(angle) + x[*head, partner] * sin.broadcast(angle) * sign

        result = guard(
            e.equal(channel % 2, 0) if interleaved else channel < pairs,
            turned(channel + distance, channel, -1),
            turned(channel - distance, channel - pairs, 1),
        )
        return guard(channel < 2 * pairs, result, x[i])

    return compute(x.shape, x.dtype, element)
