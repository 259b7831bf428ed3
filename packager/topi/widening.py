"""Which operators take float32 in place of the float16 or bfloat16 that the model declares."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from packager.ir.dtype import DType
from packager.ir.graph import Node, TensorType, Value
from packager.topi.folding import fold
from packager.topi.registry import Kind, Trait, has_trait, infer, kind_of


def is_half(value: Value) -> bool:
    return value.dtype.is_half


def as_float32(value: Value) -> Value:
    """A value of the same name for a half value's elements, with no contents."""
    return Value(value.name, TensorType(value.dtype.arithmetic, value.shape))


def takes_float32(node: Node, is_widened: Callable[[Value], bool]) -> bool:
    """A copy stays half, unless some of what it copies has been computed in float32."""
    if has_trait(node, Trait.TYPE_DEPENDENT):
        return False
    is_copy = kind_of(node) is Kind.MOVEMENT and not has_trait(node, Trait.BLEND)
    return any(map(is_widened if is_copy or node.op == "Cast" else is_half, node.operands))


def with_operands(node: Node, operand: Callable[[int, Value], Value]) -> Node:
    """The node on `operand(slot, value)` for each half input, with the outputs that it then has."""
    inputs = (operand(n, v) if v and is_half(v) else v for n, v in enumerate(node.inputs))
    wide = replace(node, inputs=tuple(inputs))
    if node.op == "Cast" and node.output.dtype is node.operands[0].dtype:
        wide = replace(wide, op="Identity", attrs={})  # it converts nothing, so it does not round
    outputs = (
        value if value.type == type_ else replace(value, type=type_)
        for value, type_ in zip(node.outputs, infer(wide), strict=False)
    )
    return replace(wide, outputs=tuple(outputs))


def fold_widened(node: Node, inputs: Sequence[np.ndarray | None]) -> list[np.ndarray]:
    """`fold` for a node that is not widened yet. A half value's contents may be float32."""
    pairs = zip(node.inputs, inputs, strict=True)
    widened = {v for v, data in pairs if v and data is not None and data.dtype != v.dtype.numpy}
    if takes_float32(node, widened.__contains__):
        node = with_operands(node, lambda _, value: as_float32(value))
    pairs = zip(node.inputs, inputs, strict=True)
    return fold(
        node, [rounded(data, v.dtype) if v and data is not None else None for v, data in pairs]
    )


def rounded(data: np.ndarray, dtype: DType) -> np.ndarray:
    with np.errstate(over="ignore"):
        return data.astype(dtype.numpy, copy=False)
