"""Attention as one operator, which `recognize_attention` makes from its decomposed forms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.topi.operators.linear import matmul
from packager.topi.operators.softmax import softmax
from packager.topi.registry import Kind, define_tensor, operator
from packager.topi.tensor import Tensor, compute

ATTENTION, ROTATE_HALF = "FusedAttention", "RotateHalf"

# An elementwise operator, its attributes and its operands. An operand is one of the attention's
# inputs by its slot, or a negative number: -1 is the latest result, -2 the one before, and so on.
ElementwiseOp: TypeAlias = tuple[str, tuple[tuple[str, Any], ...], tuple[int | None, ...]]


def apply_ops(start: Tensor, ops: Sequence[ElementwiseOp], inputs: Sequence[Tensor]) -> Tensor:
    tensors = [*inputs, start]
    for op, attrs, operands in ops:
        read = [None if n is None else tensors[n] for n in operands]
        tensors.append(define_tensor(op, read, dict(attrs)))
    return tensors[-1]


@operator(ROTATE_HALF, kind=Kind.MOVEMENT)
def rotate_half(x: Tensor) -> Tensor:
    """The last axis's second half, negated, and then its first."""
    half = x.shape[-1] // 2

    def element(*i: Expr) -> Expr:
        other = x[(*i[:-1], (i[-1] + half) % (2 * half))]
        return e.select(e.equal(i[-1] // half, 0), -other, other)

    return compute(x.shape, x.dtype, element)


def repeated_heads(x: Tensor, group: int) -> Tensor:
    """Keys or values, with each head once for every head of queries that shares it."""
    if group == 1:
        return x
    *batch, heads, rows, columns = x.shape
    shape = (*batch, heads * group, rows, columns)
    return compute(shape, x.dtype, lambda *i: x[(*i[:-3], i[-3] // group, *i[-2:])])


@operator(ATTENTION, kind=Kind.STENCIL)
def fused_attention(
    *inputs: Tensor,
    on_queries: Sequence[ElementwiseOp],
    on_keys: Sequence[ElementwiseOp],
    on_scores: Sequence[ElementwiseOp],
    on_weights: Sequence[ElementwiseOp],
    perm: Sequence[int],
    group: int = 1,
) -> Tensor:
    """Softmax(Q·K)·V, transposed by `perm`. K has a column for each key.

    The inputs are Q, K, V and whatever the elementwise operators read: scales, masks and biases.
    In grouped-query attention, `group` neighbouring heads of Q share a head of K and V.
    """
    queries = apply_ops(inputs[0], on_queries, inputs)
    keys = apply_ops(repeated_heads(inputs[1], group), on_keys, inputs)
    scores = apply_ops(matmul(queries, keys), on_scores, inputs)
    weights = apply_ops(softmax(scores, opset=13), on_weights, inputs)
    result = matmul(weights, repeated_heads(inputs[2], group))
    return compute(
        [result.shape[axis] for axis in perm],
        result.dtype,
        lambda *i: result[[i[perm.index(axis)] for axis in range(result.rank)]],
    )
