"""Attention as one operator, which `recognize_attention` makes from its decomposed forms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from packager.topi.operators.linear import matmul
from packager.topi.operators.softmax import softmax
from packager.topi.registry import Kind, define_tensor, operator
from packager.topi.tensor import Tensor, compute

ATTENTION = "FusedAttention"

# An elementwise operator, its attributes and its operands. An operand is one of the attention's
# inputs by its slot, or a negative number: -1 is the latest result, -2 the one before, and so on.
ElementwiseOp: TypeAlias = tuple[str, tuple[tuple[str, Any], ...], tuple[int | None, ...]]


def apply_ops(start: Tensor, ops: Sequence[ElementwiseOp], inputs: Sequence[Tensor]) -> Tensor:
    tensors = [*inputs, start]
    for op, attrs, operands in ops:
        read = [None if n is None else tensors[n] for n in operands]
        tensors.append(define_tensor(op, read, dict(attrs)))
    return tensors[-1]


@operator(ATTENTION, kind=Kind.STENCIL)
def fused_attention(
    *inputs: Tensor,
    on_queries: Sequence[ElementwiseOp],
    on_keys: Sequence[ElementwiseOp],
    on_scores: Sequence[ElementwiseOp],
    on_weights: Sequence[ElementwiseOp],
    perm: Sequence[int],
) -> Tensor:
    """Softmax(Q·K)·V, transposed by `perm`. K has a column for each key.

    The inputs are Q, K, V and whatever the elementwise operators read: scales, masks and biases.
    """
    queries = apply_ops(inputs[0], on_queries, inputs)
    keys = apply_ops(inputs[1], on_keys, inputs)
    scores = apply_ops(matmul(queries, keys), on_scores, inputs)
    weights = apply_ops(softmax(scores, opset=13), on_weights, inputs)
    result = matmul(weights, inputs[2])
    return compute(
        [result.shape[axis] for axis in perm],
        result.dtype,
        lambda *i: result[[i[perm.index(axis)] for axis in range(result.rank)]],
    )
