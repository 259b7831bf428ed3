"""Layers whose convolutions and matmuls have narrow operands.

Scales are powers of two, so float32 gives a quantised layer's results exactly, ties included.
"""

import random

import ml_dtypes
import numpy as np
import onnx
from support import Net

_IMAGE_OPERATORS = ("Conv", "MaxPool", "AveragePool")


class QuantisedNet(Net):
    """Writes QDQ form, with any signs and zero points."""

    has_weight_zero_points = True

    def __init__(self, seed=0):
        super().__init__(seed)
        self.pick = random.Random(seed).choice

    def rounded(self, x):
        dtype = self.pick((np.uint8, np.int8))
        zero = np.iinfo(dtype).min + self.pick((0, 128, 101, 130))
        grid = self.const(2.0**-5), self.const(zero, dtype)
        return self.op("DequantizeLinear", self.op("QuantizeLinear", x, *grid), *grid)

    def quantised(self, name, axis, *, allows_zero_points=True):
        shape, dtype = self.constants[name].shape, self.pick((np.uint8, np.int8))
        middle, reach = np.iinfo(dtype).min + 128, self.pick((64, 128))
        count = self.pick(((), shape[axis]))
        codes = self.rng.integers(middle - reach, middle + reach, shape)
        shifts = self.rng.integers(-9, 9, count) * (allows_zero_points and self.pick((0, 1)))
        depth = np.prod(shape) / shape[axis]
        scales = 2.0 ** (self.rng.integers(-7, -5, count) - round(np.log2(depth) / 2))
        operands = self.const(codes, dtype), self.const(scales), self.const(middle + shifts, dtype)
        return self.op("DequantizeLinear", *operands, axis=axis)

    def op(self, kind, *inputs, **attrs):
        if kind not in (*_IMAGE_OPERATORS, "MatMul"):
            return super().op(kind, *inputs, **attrs)
        x, *weights = inputs
        if weights:
            is_grouped = attrs.get("group", 1) > 1 and self.constants[weights[0]].shape[1] > 1
            axis = int(kind == "MatMul")
            weights[0] = self.quantised(
                weights[0], axis, allows_zero_points=self.has_weight_zero_points and not is_grouped
            )
        for bias in weights[1:]:
            self.constants[bias] = np.round(self.constants[bias] * 64) / 64
        y = super().op(kind, self.rounded(x), *weights, **attrs)
        return y if kind == "AveragePool" else self.rounded(y)


class NarrowWeightsNet(Net):
    """Has float32 activations, and weights of any quantised format."""

    def __init__(self, seed=0):
        super().__init__(seed)
        self.pick = random.Random(seed).choice

    def op(self, kind, *inputs, **attrs):
        if kind not in ("Conv", "MatMul"):
            return super().op(kind, *inputs, **attrs)
        x, name, *bias = inputs
        shape, axis = self.constants[name].shape, int(kind == "MatMul")
        types = (np.int8, np.uint8, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)
        dtype = self.pick((*types, *(ml_dtypes.int4, ml_dtypes.uint4) * 2 * axis))
        is_float = "float" in np.dtype(dtype).name
        low, high = (
            (-9, 9) if is_float else (ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max)
        )
        block = self.pick((0, 16, 32)) * axis
        count = (-(-shape[0] // block), shape[1]) if block else shape[axis]
        scales = (
            self.rng.uniform(1, 2, count) / (high - low) / np.sqrt(np.prod(shape) / shape[axis])
        )
        operands = [self.const(self.rng.uniform(low, high, shape), dtype), self.const(scales)]
        if not is_float and self.pick((0, 1)):
            operands.append(self.const(self.rng.integers(low, high, count), dtype))
        placing = {"axis": 0, "block_size": block} if block else {"axis": axis}
        weights = super().op("DequantizeLinear", *operands, **placing)
        return super().op(kind, x, weights, *bias, **attrs)


def whole_bytes(net, x):
    """Whole numbers that reach ±127 in nearly any block, and so lose nothing as its codes."""
    scaled = net.op("Round", net.op("Mul", x, net.const(256)))
    return net.op("Clip", scaled, net.const(-127), net.const(127))


def n_bit_matmul(net, x, depth, columns, pick, **attrs):
    """A MatMulNBits of any block size, with or without zero points; and its weights in float64."""
    block = pick((16, 32, 32, 64, 256))
    blocks = -(-depth // block)
    codes = net.rng.integers(0, 16, (columns, blocks, block))
    scales = (net.rng.uniform(-2, 2, (columns, blocks)) / 500 / depth**0.5).astype(np.float32)
    zeros = net.rng.integers(0, 16, (columns, blocks + blocks % 2))

    def packed(nibbles):
        return net.const(nibbles[..., ::2] | nibbles[..., 1::2] << 4, np.uint8)

    operands = [packed(codes), net.const(scales), *[packed(zeros)] * pick((0, 1))]
    centres = zeros[:, :blocks, None] if len(operands) == 3 else 8
    weights = ((codes - centres) * scales[..., None]).reshape(columns, -1)[:, :depth].T
    attrs |= {"K": depth, "N": columns, "block_size": block, "domain": "com.microsoft"}
    return net.op("MatMulNBits", x, *operands, **attrs), weights


def with_rounded_operands(model, dtype, rounds_activations):
    """What `--precision` makes of a float32 model."""
    rounded = onnx.ModelProto.FromString(model.SerializeToString())
    shapes = {each.name: each.dims for each in model.graph.initializer}
    del rounded.graph.node[:]
    for number, original in enumerate(model.graph.node):
        node = onnx.NodeProto.FromString(original.SerializeToString())
        shape = shapes.get(node.input[1]) if node.op_type in ("Conv", "MatMul") else None
        is_dense = shape and (node.op_type == "MatMul" or shape[1] > 1)
        for slot in range(not rounds_activations, 2) if is_dense else ():
            to = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            for step, type_ in enumerate((to, onnx.TensorProto.FLOAT)):
                name = f"rounded {number} {slot} {step}"
                cast = onnx.helper.make_node("Cast", [node.input[slot]], [name], to=type_)
                rounded.graph.node.append(cast)
                node.input[slot] = name
        rounded.graph.node.append(node)
    return rounded
