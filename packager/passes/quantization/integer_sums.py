"""Writes a convolution or matmul of 8-bit tensors with zero points as the templates take it.

With padding that holds x's zero point,

    Σ (x - zx)(w - zw) = Σ x·w - zx · Σ (w - zw) - zw · Σ x

The first sum is the dot instructions' own, the second is known at build time, and the third is
needed only where `w - zw` does not fit int8.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from packager.ir.dtype import DType
from packager.ir.graph import Graph, Value
from packager.passes.replacement import Replacement
from packager.topi.operators.linear import MOST_PAIR
from packager.topi.operators.requantization import SUBTRACT_PRODUCT

_DOT_DEPTH = 4  # the codes that an instruction adds to one lane


@dataclass
class IntegerSums:
    """Weights have their output channel first, and are centred: `w - zw`."""

    _totals: dict[tuple[object, ...], Value] = field(default_factory=dict)

    def conv(
        self, new: Replacement, x: Value, zero: Value, weights: np.ndarray, attrs: Mapping[str, Any]
    ) -> Value | None:
        groups, (filters, inputs, *_) = attrs.get("group", 1), weights.shape
        attrs = {**attrs, "to": DType.INT32.value}
        is_padded = attrs.get("auto_pad", "NOTSET").startswith("SAME") or any(attrs.get("pads", ()))
        fill = new.reshape(zero) if is_padded and (zero.data is None or zero.data.any()) else None
        if groups == filters == x.shape[1]:  # depthwise, which widens its weights anyway
            stored = new.constant(weights, DType.INT16 if _offsets(weights).any() else DType.INT8)
            sums = new.add("Conv", x, stored, None, fill, **attrs)
            return _less_zero_point(new, sums, zero, weights, 1)
        if groups > 1 and (inputs % _DOT_DEPTH or _offsets(weights).any()):
            return None
        return self._gemm(new, "Conv", (x, zero, fill), weights, attrs)

    def matmul(self, new: Replacement, a: Value, zero: Value, weights: np.ndarray) -> Value:
        return self._gemm(new, "MatMul", (a, zero, None), weights, {"to": DType.INT32.value})

    def _gemm(
        self,
        new: Replacement,
        op: str,
        activations: tuple[Value, Value, Value | None],
        weights: np.ndarray,
        attrs: Mapping[str, Any],
    ) -> Value:
        x, zero, fill = activations
        axis = 1 if op == "Conv" else len(x.shape) - 1
        if spare := -weights.shape[1] % _DOT_DEPTH:  # their weights are zero, so any codes do
            x = new.add("Pad", x, pads=(0, spare), axes=(axis,), mode="edge")

        def summed(codes: np.ndarray) -> Value:
            codes = np.pad(codes, [(0, spare * (n == 1)) for n in range(codes.ndim)])
            stored = new.constant(codes if op == "Conv" else codes.T, DType.INT8)
            others = (None, fill) if fill else ()
            return new.add(op, x, stored, *others, **attrs, pairs_fit=int(_pairs_fit(codes)))

        offsets = _offsets(weights)
        if offsets.any():  # first, so that the epilogue of the main sums can read it
            key = (activations[0], fill, weights.shape[1:], *attrs.items())
            if key not in self._totals:
                self._totals[key] = summed(np.ones((1, *weights.shape[1:]), np.int8))
        sums = summed(weights + offsets.reshape(-1, *[1] * (weights.ndim - 1)))
        if offsets.any():
            by_channel = _along(new, offsets, axis, sums)
            sums = new.add(SUBTRACT_PRODUCT, sums, self._totals[key], by_channel)
        return _less_zero_point(new, sums, zero, weights, axis)


def overflows(weights: np.ndarray) -> bool:
    """Whether an int32 may not hold a sum of products with these centred weights."""
    return 255 * 255 * math.prod(weights.shape[1:]) > DType.INT32.highest and bool(
        255 * np.abs(weights).reshape(len(weights), -1).sum(1).max() > DType.INT32.highest
    )


def _offsets(weights: np.ndarray) -> np.ndarray:
    """What must be added to each channel's weights for them to fit int8."""
    rows = weights.reshape(len(weights), -1)
    return np.asarray(np.clip(0, DType.INT8.lowest - rows.min(1), DType.INT8.highest - rows.max(1)))


def _pairs_fit(codes: np.ndarray) -> bool:
    return bool(np.abs(codes[:, ::2].astype(np.int16) + codes[:, 1::2]).max() <= MOST_PAIR)


def alike_in_pairs(graph: Graph) -> Graph:
    """Layers of one shape share a kernel, so all test for saturation if one of them must."""
    tested = {node.operands[1].shape for node in graph.nodes if node.attrs.get("pairs_fit") == 0}
    return graph.rewritten(
        replace(node, attrs={**node.attrs, "pairs_fit": 0})
        if node.attrs.get("pairs_fit") and node.operands[1].shape in tested
        else node
        for node in graph.nodes
    )


def _along(new: Replacement, data: np.ndarray, axis: int, sums: Value) -> Value:
    return new.constant(data.reshape(-1, *[1] * (len(sums.shape) - 1 - axis)), DType.INT32)


def _less_zero_point(
    new: Replacement, sums: Value, zero: Value, weights: np.ndarray, axis: int
) -> Value:
    totals = weights.reshape(len(weights), -1).sum(1)
    if zero.data is None or zero.data.size > 1:
        return new.add(SUBTRACT_PRODUCT, sums, zero, _along(new, totals, axis, sums))
    share = (totals * zero.data.item()).astype(np.int32)
    return new.add("Sub", sums, _along(new, share, axis, sums)) if share.any() else sums
