"""Folds what lies between integer sums or codes and the next QuantizeLinear into multiply-adds."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from packager.ir.dtype import DType
from packager.ir.graph import Graph, Node, Value
from packager.passes.quantization.grids import Grid
from packager.passes.queries import Uses
from packager.passes.replacement import Replacement
from packager.topi.operators.requantization import REQUANTIZE, RESCALE

_MAX_STEPS = 8  # operators back from a QuantizeLinear


@dataclass(frozen=True)
class _Linear:
    """The sum of each value times its factor, and of `shift`."""

    terms: tuple[tuple[Value, np.ndarray], ...]
    shift: np.ndarray

    def times(self, factor: np.ndarray | float) -> _Linear:
        return _Linear(
            tuple((value, own * factor) for value, own in self.terms), self.shift * factor
        )


def fold_requantization(graph: Graph) -> Graph:
    folder = _Folder(graph)
    return graph.rewritten(part for node in graph.nodes for part in folder.rewritten(node))


class _Folder:
    def __init__(self, graph: Graph) -> None:
        self._uses = Uses(graph)

    def _private_source(self, value: Value) -> Node | None:
        return self._uses.producers.get(value) if self._uses.only_reader(value) else None

    def rewritten(self, node: Node) -> list[Node]:
        grid = Grid.of(node, "QuantizeLinear")
        # A lone change of grid keeps its division, and with it the model's own ties.
        if not grid or Grid.of(self._uses.producers.get(node.operands[0]), "DequantizeLinear"):
            return [node]
        x, limits = node.operands[0], [-math.inf, math.inf]
        if (source := self._private_source(x)) and (bounds := _bounds(source)):
            x, limits = source.operands[0], bounds
        linear = self._linear(x, _MAX_STEPS).times(1 / grid.scale)
        factors = [linear.shift, *(factor for _, factor in linear.terms)]
        if all(value.dtype.is_float for value, _ in linear.terms):
            return [node]
        if not all((np.abs(each) < 2.0**64).all() for each in factors):
            return [node]
        steps = np.round(np.float32(np.clip(limits, -(2.0**64), 2.0**64)) / np.float64(grid.scale))
        low, high = (
            np.clip(steps + grid.zero, grid.dtype.lowest, grid.dtype.highest).astype(int).tolist()
        )
        new = Replacement(node)
        total, ((last, factor), *others) = new.constant(linear.shift, DType.FLOAT32), linear.terms
        for value, own in others:
            total = new.add(RESCALE, value, new.constant(own, DType.FLOAT32), total)
        is_clipped = (low, high) != (grid.dtype.lowest, grid.dtype.highest)
        codes = (new.constant(n, grid.dtype) for n in (grid.zero, *(low, high) * is_clipped))
        return new.giving(
            new.add(REQUANTIZE, last, new.constant(factor, DType.FLOAT32), total, *codes)
        )

    def _linear(self, value: Value, steps: int) -> _Linear:
        if value.data is not None:
            return _Linear((), value.data.astype(np.float64))
        source = self._uses.producers.get(value)
        if source and (grid := Grid.of(source, "DequantizeLinear")):
            codes = _Linear(((source.operands[0], np.ones(())),), np.array(-grid.zero))
            return codes.times(grid.scale)
        source = self._private_source(value) if steps else None
        if source and source.op in (RESCALE, "Add", "Mul"):
            parts = [self._linear(each, steps - 1) for each in source.operands]
            if source.op != "Add":
                variable, factor = sorted(parts[:2], key=lambda part: not part.terms)
                parts[:2] = [variable.times(factor.shift)]
            if source.op == "Add" or not factor.terms:
                shift = sum((part.shift for part in parts[1:]), parts[0].shift)
                return replace(parts[0], terms=sum((part.terms for part in parts), ()), shift=shift)
        return _Linear(((value, np.ones(())),), np.zeros(()))


def _bounds(node: Node) -> list[float] | None:
    """Of a Relu, or of a Clip with constant ones."""
    if node.op == "Relu":
        return [0, math.inf]
    given = [v.data.item() for v in node.operands[1:] if v.data is not None and v.data.size == 1]
    return given if node.op == "Clip" and len(given) == 2 and given[0] <= given[1] else None
