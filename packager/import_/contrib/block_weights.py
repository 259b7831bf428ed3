"""Weights that are packed into bytes, with a scale for each block of them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from packager.import_.call import Item, OperatorCall
from packager.import_.contrib.registry import contrib
from packager.import_.contrib.steps import biased, require_shape
from packager.ir.dtype import DType
from packager.ir.graph import Value
from packager.topi.tensor import normalize_axis, require, require_one_of

_CODES = {2: DType.UINT2, 4: DType.UINT4, 8: DType.UINT8}
_MATRIX = "K:int! N:int! block_size:int!"
_LEAST_BLOCK = 16
# What bitsandbytes' codes stand for, by quant_type: FP4, and NF4's quantiles of a normal.
_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_BNB4_LEVELS = (
    (*_FP4, *-_FP4),
    (
        *(-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
    ),
)


def _bits(call: OperatorCall) -> int:
    bits: int = call.attrs.get("bits", 4)
    require_one_of("bits", bits, _CODES)
    return bits


def _block_size(call: OperatorCall) -> int:
    size: int = call.attrs.get("block_size", 128)
    is_valid = size >= _LEAST_BLOCK and size.bit_count() == 1
    require(is_valid, f"its block_size {size} is not a power of two from {_LEAST_BLOCK} up")
    return size


def _matrix_shape(call: OperatorCall, a: Value, depth: int) -> tuple[int, int]:
    shape = call.attrs["n"], call.attrs["k"]
    require(min(shape) > 0, "its K and N must be positive")
    require_shape(a, "A", (*a.shape[:-1], depth))
    return shape


def _stored(call: OperatorCall, x: Value, what: str, *shape: int) -> np.ndarray:
    """Older models have the last axes as one."""
    if x.shape not in [(*shape[:n], math.prod(shape[n:])) for n in range(len(shape))]:
        require_shape(x, what, shape)
    return call.known(x, what).reshape(shape)


def _unpacked(call: OperatorCall, x: Value, what: str, bits: int, *shape: int) -> np.ndarray:
    """One code to a byte, along the last axis. The low bits come first."""
    require(x.dtype is DType.UINT8, f"its {what} is {x.type}, not packed into uint8")
    packed, count = _stored(call, x, what, *shape), 8 // bits
    call.builder.budget.demand(packed.size * count, f"its unpacked {what}")
    codes = np.empty((*shape[:-1], shape[-1] * count), np.uint8)
    for place in range(count):
        codes[..., place::count] = packed >> place * bits & (1 << bits) - 1
    return codes


def _constant(call: OperatorCall, codes: np.ndarray, bits: int) -> Value:
    return call.constant(codes.astype(_CODES[bits].numpy, order="C"))


@contrib(
    "MatMulNBits",
    "A:T B:B scales:T zero_points:Any? g_idx:Index? bias:T?",
    f"{_MATRIX} bits:int accuracy_level:int weight_prepacked:int",
)
def matmul_n_bits(
    call: OperatorCall,
    a: Value,
    b: Value,
    scales: Value,
    zero_points: Value | None,
    groups: Value | None,
    bias: Value | None,
) -> Sequence[Item]:
    """`accuracy_level` only permits less precise activations: 4 permits bytes."""
    require(
        not call.attrs.get("weight_prepacked"),
        "its weights are prepacked for one GPU\n  quantise the model without weight_prepacked",
    )
    require_one_of("accuracy_level", call.attrs.get("accuracy_level", 0), range(5))
    (columns, depth), bits = _matrix_shape(call, a, call.attrs["k"]), _bits(call)
    blocks = -(-depth // (block := _block_size(call)))
    codes = _unpacked(call, b, "B", bits, columns, blocks, block * bits // 8)
    codes = codes.reshape(columns, -1)[:, :depth]
    steps = _stored(call, scales, "scales", columns, blocks)
    zeros = _zero_points(call, zero_points, bits, columns, blocks)
    if groups is not None:
        order = _order_by_block(call, groups, depth, block)
        if (np.diff(order) < 0).any():
            a, codes = call.emit("Gather", a, call.constant(order), axis=-1), codes[:, order]
    whole = np.clip(np.rint(zeros), 0, (1 << bits) - 1).astype(np.uint8)
    grid = call.constant(steps.T.copy()), _constant(call, whole.T, bits)
    weights = call.emit(
        "DequantizeLinear", _constant(call, codes.T, bits), *grid, axis=0, block_size=block
    )
    y = call.emit(
        "MatMul", a, weights, **({"in_bytes": 1} if call.attrs.get("accuracy_level") == 4 else {})
    )
    if (zeros != whole).any():  # the fractions are the same within a block
        offsets = call.constant(((whole - zeros) * steps).T.copy(), a.dtype)
        y = call.emit("Add", y, call.emit("MatMul", _block_sums(call, a, blocks, block), offsets))
    return [biased(call, y, bias)]


def _zero_points(call: OperatorCall, given: Value | None, bits: int, *shape: int) -> np.ndarray:
    if given is None:
        return np.full(shape, 1 << bits - 1, np.uint8)
    if given.dtype.is_float:
        zeros = _stored(call, given, "zero_points", *shape).astype(np.float32)
        require(np.isfinite(zeros).all(), "its zero_points are not all finite")
        return zeros
    row_bytes = -(-shape[-1] * bits // 8)
    return _unpacked(call, given, "zero_points", bits, *shape[:-1], row_bytes)[..., : shape[-1]]


def _order_by_block(call: OperatorCall, groups: Value, depth: int, block: int) -> np.ndarray:
    """GPTQ may scatter the members of a block along K."""
    numbers = call.known(groups, "g_idx").ravel()[:depth]
    order = np.argsort(numbers, kind="stable")
    require(
        np.array_equal(numbers[order], np.arange(depth) // block),
        f"its g_idx does not put {depth} rows into blocks of {block}\n"
        "  quantise the model without reordering",
    )
    return order


def _block_sums(call: OperatorCall, a: Value, blocks: int, block: int) -> Value:
    *rows, depth = a.shape
    if spare := blocks * block - depth:
        a = call.emit("Pad", a, pads=(0, spare), axes=(len(rows),))
    return call.emit("ReduceSum", call.reshape(a, (*rows, blocks, block)), axes=(-1,), keepdims=0)


@contrib(
    "GatherBlockQuantized",
    "data:Codes indices:Index scales:T zero_points:Codes?",
    "bits:int block_size:int gather_axis:int quantize_axis:int",
)
def gather_block_quantized(
    call: OperatorCall, table: Value, indices: Value, scales: Value, zeros: Value | None
) -> Sequence[Item]:
    bits, block, shape = _bits(call), _block_size(call), list(table.shape)
    axis = normalize_axis(call.attrs.get("quantize_axis", 1), len(shape))
    is_packed = table.dtype is DType.UINT8
    if is_packed:
        require(axis == len(shape) - 1, "its uint8 data must be quantised along the last axis")
        table = _constant(call, _unpacked(call, table, "data", bits, *shape), bits)
    else:
        require(table.dtype.is_narrow, f"its data is {table.type}, not uint8 or a narrow type")
        require(table.dtype.is_float or bits == 4, f"its data is {table.type}, and bits is {bits}")
    shape[axis] = -(-table.shape[axis] // block)
    require_shape(scales, "scales", shape)
    if is_packed:
        zeros = _constant(call, _zero_points(call, zeros, bits, *shape), bits)
    rows = call.emit("DequantizeLinear", table, scales, zeros, axis=axis, block_size=block)
    return [call.emit("Gather", rows, indices, axis=call.attrs.get("gather_axis", 0))]


@contrib(
    "MatMulBnb4", "A:T B:B absmax:T", f"{_MATRIX} quant_type:int! transB:int training_mode:int"
)
def matmul_bnb4(call: OperatorCall, a: Value, b: Value, absmax: Value) -> Sequence[Item]:
    """Its levels are not evenly spaced, so the weights become floats.

    `training_mode` concerns only the gradient.
    """
    is_transposed, block = call.attrs.get("transb", 1), _block_size(call)
    shape = _matrix_shape(call, a, call.attrs["k" if is_transposed else "n"])
    count = math.prod(shape)
    pairs = _unpacked(call, b, "B", 4, -(-count // 2)).reshape(-1, 2)
    scales = _stored(call, absmax, "absmax", -(-count // block))
    call.builder.budget.demand(count * a.dtype.size, "its dequantised B")
    levels = np.array(_BNB4_LEVELS[call.attrs["quant_type"]], a.dtype.numpy)
    weights = levels[pairs[:, ::-1].ravel()[:count]]  # here the high bits come first
    weights = (weights * np.repeat(scales, min(block, count))[:count]).reshape(shape)
    return [call.emit("MatMul", a, call.constant(weights.T.copy() if is_transposed else weights))]
