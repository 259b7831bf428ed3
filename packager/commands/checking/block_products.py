"""The matmuls of quantised weights alone, whose activations a bundle may round in blocks."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import onnx
from onnx import TensorProto

from packager.import_.survey import nested_nodes
from packager.ir.dtype import DType
from packager.topi.operators.activation_blocks import LEAST_BLOCK, LONGEST_BLOCK

_HIGHEST_BYTE, _HIGHEST_SHORT = 2**7 - 1, 2**15 - 1
_BYTES = (TensorProto.INT8, TensorProto.UINT8)
_NARROWER = (TensorProto.INT4, TensorProto.UINT4, TensorProto.INT2, TensorProto.UINT2)


class Blocks(NamedTuple):
    length: int  # along the last axis
    highest: int  # the code of a block's largest magnitude


def block_products(graph: onnx.GraphProto) -> dict[str, Blocks]:
    """By each one's output."""
    return {
        name: each
        for name, each in _candidates(graph)
        if each.length >= LEAST_BLOCK or each.highest == _HIGHEST_BYTE
    }


def _candidates(graph: onnx.GraphProto) -> Iterator[tuple[str, Blocks]]:
    nodes, constants = list(nested_nodes(graph.node)), {t.name: t for t in graph.initializer}
    dequantised = {node.output[0]: node for node in nodes if node.op_type == "DequantizeLinear"}
    for node in nodes:
        attrs = _integers(node)
        if node.op_type == "MatMulNBits":
            length = math.gcd(attrs["block_size"], attrs["K"])
            is_in_bytes = attrs.get("accuracy_level") == 4
            yield node.output[0], Blocks(length, _HIGHEST_BYTE) if is_in_bytes else _shorts(length)
        elif node.op_type in ("MatMul", "Gemm") and not attrs.get("transA"):
            x, weights = (dequantised.get(name) for name in node.input[:2])
            codes = constants.get(weights.input[0]) if weights and not x else None
            if weights and codes and len(codes.dims) == 2:
                block = _integers(weights).get("block_size", 0)
                if codes.data_type in _NARROWER or (block and codes.data_type in _BYTES):
                    depth = codes.dims[attrs.get("transB", 0)]
                    yield node.output[0], _shorts(math.gcd(block, depth))


def _shorts(length: int) -> Blocks:
    return Blocks(math.gcd(length, LONGEST_BLOCK[DType.INT16]), _HIGHEST_SHORT)


def _integers(node: onnx.NodeProto) -> dict[str, int]:
    return {each.name: each.i for each in node.attribute}
