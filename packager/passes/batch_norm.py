"""Folds BatchNorm, and any other scale or shift by channel, into the weights before it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.ir.graph import Graph, Node, Value
from packager.passes.queries import Uses

_MAX_FOLDS = 8  # into one Conv, since each goes through all its weights


@dataclass(frozen=True)
class _Affine:
    """`source * scale + shift`, with one float64 of each for every channel."""

    source: Value
    scale: np.ndarray
    shift: np.ndarray


def fold_batch_norm(graph: Graph) -> Graph:
    uses = Uses(graph)
    producers: dict[Value, Node] = {}  # as rewritten
    folds: Counter[Value] = Counter()
    for original in graph.nodes:
        node = original
        if affine := _as_affine(original):
            source = affine.source
            may_fold = uses.only_reader(source) and folds[source] < _MAX_FOLDS
            before = producers.get(source) if may_fold else None
            # What would not fit float32 stays as it is.
            with np.errstate(over="raise", invalid="ignore"), suppress(FloatingPointError):
                if before and (absorbed := _absorbed(before, affine, node)):
                    node = absorbed
                    folds[node.output] = folds[source] + (before.op == "Conv")
                    del producers[source]  # and with it, its copy of the weights
                elif node.op == "BatchNormalization":
                    node = _scale_and_shift(node, affine)
        producers[node.output] = node
    return graph.rewritten(producers.values())


def _as_affine(node: Node) -> _Affine | None:
    variables = [value for value in node.operands if value.data is None]
    if len(variables) != 1 or len(node.output.shape) < 2 or node.output.dtype is not DType.FLOAT32:
        return None
    if sizes.is_ranged(node.output.shape[1]):
        return None
    constants = [value.data for value in node.operands if value.data is not None]
    affine = None
    if node.op == "BatchNormalization":
        affine = _from_statistics(node, variables[0], constants)
    elif node.op in ("ScaleShift", "Add", "Mul"):
        affine = _from_arithmetic(node, variables[0], constants)
    return affine if affine and np.isfinite([affine.scale, affine.shift]).all() else None


def _from_statistics(node: Node, source: Value, constants: Sequence[np.ndarray]) -> _Affine | None:
    if source is not node.inputs[0] or constants[0].ndim != 1:
        return None
    gamma, beta, mean, variance = (data.astype(np.float64) for data in constants)
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + node.attrs.get("epsilon", 1e-5))
        return _Affine(source, scale, beta - mean * scale)


def _from_arithmetic(node: Node, source: Value, constants: Sequence[np.ndarray]) -> _Affine | None:
    shape = node.output.shape

    def is_by_channel(data: np.ndarray) -> bool:
        return bool(data.size == ((1,) * (len(shape) - data.ndim) + data.shape)[1])

    if source.shape != shape or not all(map(is_by_channel, constants)):
        return None
    vectors = [np.broadcast_to(data.ravel(), shape[1]).astype(np.float64) for data in constants]
    if node.op == "Add":
        vectors.insert(0, np.ones(shape[1]))
    elif node.op == "Mul":
        vectors.append(np.zeros(shape[1]))
    return _Affine(source, *vectors)


def _constant(name: str, data: np.ndarray) -> Value:
    """A new value, since other nodes may share the old one."""
    return Value.constant(name, data.astype(np.float32, copy=False))


def _scale_and_shift(node: Node, affine: _Affine) -> Node:
    shape = (-1, *[1] * (len(node.output.shape) - 2))
    scale = _constant(f"{node.name}.scale", affine.scale.reshape(shape))
    shift = _constant(f"{node.name}.shift", affine.shift.reshape(shape))
    return Node("ScaleShift", node.name, (affine.source, scale, shift), node.outputs)


def _absorbed(before: Node, affine: _Affine, node: Node) -> Node | None:
    """`before` with the scale and shift worked in, if it can take them."""
    if before.op == "ScaleShift" and (first := _as_affine(before)):
        both = _Affine(
            first.source, first.scale * affine.scale, first.shift * affine.scale + affine.shift
        )
        return _scale_and_shift(node, both)
    if before.op != "Conv" or any(value.data is None for value in before.operands[1:]):
        return None
    source, weights, *bias = before.operands
    assert weights.data is not None
    if weights.dtype is not DType.FLOAT32:  # scaled, half weights would be rounded or doubled
        return None
    scale = affine.scale.reshape(-1, *[1] * (len(weights.shape) - 1))
    scaled = np.multiply(weights.data, scale, out=np.empty(weights.shape, np.float32))
    shift = affine.shift + (bias[0].data if bias else 0) * affine.scale
    inputs = (source, _constant(weights.name, scaled), _constant(f"{before.name}.bias", shift))
    return replace(before, inputs=inputs, outputs=node.outputs)
