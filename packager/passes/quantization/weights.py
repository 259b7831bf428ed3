"""Finds the codes, scales and zero points behind a convolution's or a matmul's weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from packager.ir.graph import WIDEN, Node, Value
from packager.passes.queries import permutation
from packager.topi.registry import Trait, has_trait


@dataclass(frozen=True)
class Weights:
    """`(codes - zeros) * scales`. Those two have the codes' rank, and along each axis one element,
    or one for each code, or one for each `block` of them."""

    codes: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray
    block: int = 0

    @staticmethod
    def behind(value: Value, producers: Mapping[Value, Node]) -> Weights | None:
        moves = []
        while (node := producers.get(value)) and _keeps_values(node):
            moves.append(node)
            value = node.operands[0]
        if node is None or node.op != "DequantizeLinear":
            return None
        arrays = [each.data for each in node.operands if each.data is not None]
        if len(arrays) < len(node.operands) or not arrays[0].size:
            return None
        codes, scales, zeros = (*arrays, np.zeros((), arrays[0].dtype))[:3]
        axis, block = node.attrs.get("axis", 1), node.attrs.get("block_size", 0)
        found: Weights | None = Weights.along(axis, codes, scales, zeros, block)
        for move in reversed(moves):
            found = found and found._moved(move)
        return found

    @staticmethod
    def along(
        axis: int, codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray, block: int = 0
    ) -> Weights:
        def aligned(data: np.ndarray) -> np.ndarray:
            if block and data.size > 1:
                return data
            return data.reshape(
                [data.size if n == axis % codes.ndim else 1 for n in range(codes.ndim)]
            )

        scales, zeros = np.broadcast_arrays(aligned(scales), aligned(zeros))
        return Weights(codes, scales, zeros, block)

    def dequantized(self) -> np.ndarray:
        """Of weights that are not in blocks."""
        return (self.codes.astype(np.float64) - self.zeros.astype(np.float64)) * self.scales.astype(
            np.float64
        )

    def transposed(self, order: tuple[int, ...] = (1, 0)) -> Weights:
        codes, scales, zeros = (
            each.transpose(order) for each in (self.codes, self.scales, self.zeros)
        )
        return Weights(codes, scales, zeros, self.block)

    def _moved(self, node: Node) -> Weights | None:
        if node.op == "Transpose":
            return self.transposed(permutation(node))
        shape = node.output.shape
        if shape == self.codes.shape:
            return self
        if self.block:
            return None
        spread = (
            np.broadcast_to(each, self.codes.shape).reshape(shape)
            for each in (self.scales, self.zeros)
        )
        scales, zeros = np.broadcast_arrays(*map(_without_repeats, spread))
        return Weights(self.codes.reshape(shape), scales, zeros)

    def by_channel(self, axis: int) -> Weights | None:
        """With a list of scales and zero points, if they change only along that axis."""
        length = self.codes.shape[axis]
        if self.scales.size != self.scales.shape[axis] or self.scales.size not in (1, length):
            return None
        scales, zeros = (
            np.broadcast_to(each.ravel(), length) for each in (self.scales, self.zeros)
        )
        return replace(self, scales=scales, zeros=zeros, block=0)


def _keeps_values(node: Node) -> bool:
    """Whether it only moves elements, or converts them to float32."""
    if node.op in ("Cast", WIDEN):
        return node.output.dtype.numpy == np.float32
    return node.op in ("Transpose", "Identity") or has_trait(node, Trait.RESHAPE)


def _without_repeats(data: np.ndarray) -> np.ndarray:
    for axis in range(data.ndim):
        if (data == (first := data.take([0], axis))).all():
            data = first
    return data
