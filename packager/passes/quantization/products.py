"""Gives each convolution and matmul with quantised weights those weights' codes."""

from __future__ import annotations

import numpy as np

from packager.backends import Device
from packager.ir import sizes
from packager.ir.dtype import DType
from packager.ir.graph import Graph, Node, Value
from packager.passes.quantization.blocks import in_blocks
from packager.passes.quantization.grids import Grid
from packager.passes.quantization.integer_sums import IntegerSums, overflows
from packager.passes.quantization.weights import Weights
from packager.passes.replacement import Replacement
from packager.topi.operators.requantization import OTHER_SIGN, RECODE, RESCALE
from packager.topi.registry import Trait, has_trait

_DQ = "DequantizeLinear"
_EXACT_FLOAT_DEPTH = 2**24 // 255**2  # products of codes that float32 sums exactly


def narrow_products(graph: Graph, device: Device) -> Graph:
    narrower = _Narrower(graph, device)
    return graph.rewritten(part for node in graph.nodes for part in narrower.rewritten(node))


class _Narrower:
    def __init__(self, graph: Graph, device: Device) -> None:
        self._producers, self._sums = graph.producers(), IntegerSums()
        self._device, self._codes = device, device.codes

    def rewritten(self, node: Node) -> list[Node]:
        new, result = Replacement(node), None
        if not all(value.type.size for value in (*node.operands, *node.outputs)):
            return [node]
        if node.op in ("ConvInteger", "MatMulInteger"):
            result = self._of_integers(new, node)
        elif has_trait(node, Trait.GEMM) and node.operands[0].dtype is DType.FLOAT32:
            weights = Weights.behind(node.operands[1], self._producers)
            result = self._of_floats(new, node, weights) if weights else None
        return new.giving(result) if result else [node]

    def _with_our_sign(self, new: Replacement, codes: Value) -> Value:
        if codes.dtype is self._codes:
            return codes
        if codes.data is not None:
            moved = codes.data.astype(np.int16) + int(self._codes.lowest - codes.dtype.lowest)
            return new.constant(moved, self._codes)
        source = self._producers.get(codes)
        return source.operands[0] if source and source.op == RECODE else new.add(RECODE, codes)

    def _summed(self, new: Replacement, x: Value, zero: Value, weights: np.ndarray) -> Value | None:
        """The weights are centred, with their output channel first."""
        x, zero = (self._with_our_sign(new, value) for value in (x, zero))
        if weights.ndim > 2:
            return self._sums.conv(new, x, zero, weights, new.original.attrs)
        return self._sums.matmul(new, x, zero, weights)

    def _of_integers(self, new: Replacement, node: Node) -> Value | None:
        x, w, x_zero, w_zero = (*node.inputs, None, None)[:4]
        assert x and w
        is_conv = node.op == "ConvInteger"
        if not {x.dtype, w.dtype} <= OTHER_SIGN.keys():
            return None
        zeros = np.zeros(1, np.int16) if w_zero is None else w_zero.data
        if w.data is None or zeros is None or (not is_conv and len(w.shape) != 2):
            return None if is_conv else _in_float32(new, x, w, x_zero, w_zero)
        zero = x_zero or new.constant(0, x.dtype)
        if zero.type.size == 1:
            zero = (
                new.reshape(zero) if zero.data is None else new.constant(zero.data.item(), x.dtype)
            )
        elif is_conv or len(x.shape) < 2:
            return None
        elif len(zero.shape) == 1:
            zero = new.reshape(zero, -1, 1)
        return self._summed(new, x, zero, _centred(w.data if is_conv else w.data.T, zeros))

    def _of_floats(self, new: Replacement, node: Node, weights: Weights) -> Value | None:
        x, _, *bias = node.operands
        attrs, is_conv = node.attrs, node.op == "Conv"
        if not is_conv and (weights.codes.ndim != 2 or len(x.shape) < 2):
            return None
        weights = weights if is_conv or attrs.get("transb") else weights.transposed()
        listed, source = weights.by_channel(0), self._producers.get(x)
        dtype = DType.of(weights.codes)
        if dtype.bits > 8:
            return None

        def oriented(value: Value) -> Value:
            *outer, rows, depth = range(len(value.shape))
            return (
                new.add("Transpose", value, perm=(*outer, depth, rows))
                if attrs.get("transa")
                else value
            )

        sums, scales = None, np.ones(1)
        if listed and dtype.is_integer and (is_conv or dtype.bits == 8):
            centred, scales = _centred(listed.codes, listed.zeros), listed.scales.astype(np.float64)
            if source and (grid := Grid.of(source, _DQ)) and not overflows(centred):
                zero = new.constant(grid.zero, grid.dtype)
                sums = self._summed(new, oriented(source.operands[0]), zero, centred)
                scales = scales * (grid.scale if sums else 1)
            fits = np.array_equal(centred, centred.astype(np.int8))
            if not sums and (fits or is_conv):
                sums = _plain(new, oriented(x), centred.astype(np.int8) if fits else centred)
        elif listed and dtype.is_float and not listed.zeros.astype(np.float32).any():
            sums, scales = _plain(new, oriented(x), listed.codes), listed.scales.astype(np.float64)
        if not sums and not is_conv:
            sums, scales = in_blocks(new, oriented(x), weights, self._device), np.ones(1)
        return sums and self._finished(new, sums, scales * attrs.get("alpha", 1), bias)

    def _finished(
        self, new: Replacement, sums: Value, scales: np.ndarray, bias: list[Value]
    ) -> Value:
        is_conv, beta = new.original.op == "Conv", new.original.attrs.get("beta", 1)
        shape = (-1, *[1] * (len(sums.shape) - 2)) if is_conv else (-1,)
        shift = new.constant(0, DType.FLOAT32)
        if bias and beta:
            (given,), known = bias, Weights.behind(bias[0], self._producers)
            data = given.data if not known or known.block else known.dequantized()
            if data is None:
                shift = (
                    new.add("Mul", given, new.constant(beta, DType.FLOAT32)) if beta != 1 else given
                )
                shift = new.reshape(shift, *shape) if is_conv else shift
            else:
                shift = new.constant(
                    beta * (data.reshape(shape) if is_conv else data), DType.FLOAT32
                )
        elif sums.dtype.is_float and (scales == 1).all():
            return sums
        factors = scales[:1] if (scales == scales[0]).all() else scales
        return new.add(RESCALE, sums, new.constant(factors.reshape(shape), DType.FLOAT32), shift)


def _centred(codes: np.ndarray, zeros: np.ndarray) -> np.ndarray:
    return codes.astype(np.int16) - zeros.astype(np.int16).reshape(-1, *[1] * (codes.ndim - 1))


def _plain(new: Replacement, x: Value, codes: np.ndarray) -> Value:
    """Of float32 activations, and weights that only need converting."""
    if codes.ndim > 2:
        return new.add("Conv", x, Value.constant(new.original.name, codes), **new.original.attrs)
    return new.add("MatMul", x, Value.constant(new.original.name, np.ascontiguousarray(codes.T)))


def _in_float32(
    new: Replacement, a: Value, b: Value, a_zero: Value | None, b_zero: Value | None
) -> Value | None:
    """A MatMulInteger of two activations, if it is short enough to be exact that way."""
    if sizes.upper(a.shape[-1]) > _EXACT_FLOAT_DEPTH:
        return None
    if any(zero and zero.type.size != 1 for zero in (a_zero, b_zero)):
        return None
    one = new.constant(1, DType.FLOAT32)
    centred = (new.add(_DQ, codes, one, zero) for codes, zero in ((a, a_zero), (b, b_zero)))
    return new.add("Cast", new.add("MatMul", *centred), to=DType.INT32.value)
