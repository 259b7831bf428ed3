"""Keeps activations in 8 bits through what only moves them, and gives them the machine's sign.

Every value of the model is still computed. Those that nothing needs any more then drop out.
"""

from __future__ import annotations

from packager.ir.dtype import DType
from packager.ir.graph import Graph, Node, Value
from packager.passes.quantization.grids import Grid
from packager.passes.replacement import Replacement
from packager.topi.operators.requantization import RECODE, RESCALE
from packager.topi.registry import Trait, has_trait

_Q, _DQ = "QuantizeLinear", "DequantizeLinear"


def keep_codes(graph: Graph, dtype: DType) -> Graph:
    keeper = _Keeper(dtype)
    nodes = [part for node in graph.nodes for part in keeper.rewritten(node)]
    return graph.rewritten(nodes)


class _Keeper:
    def __init__(self, dtype: DType) -> None:
        self._dtype = dtype
        self._recoded: dict[Value, Value] = {}  # codes of the other sign, with those of ours
        self._dequantized: dict[Value, tuple[Value, Grid]] = {}  # floats, with their codes
        self._joined: dict[Value, Node] = {}  # a Concat of such floats with several grids

    def rewritten(self, node: Node) -> list[Node]:
        new = Replacement(node)
        result = self._result(new, node)
        nodes = [node] if result is None else new.giving(result)
        last = nodes[-1]
        if last.op == RECODE:
            self._recoded[last.output] = last.operands[0]
        elif grid := Grid.of(last, _DQ):
            self._dequantized[last.output] = last.operands[0], grid
        return nodes

    def _result(self, new: Replacement, node: Node) -> Value | None:
        if grid := Grid.of(node, _Q):
            codes = self._quantized(new, node.operands[0], grid.as_type(self._dtype))
            if grid.dtype is not self._dtype:
                return new.add(RECODE, codes)
            return codes if new.nodes else new.add("Identity", codes)
        if grid := Grid.of(node, _DQ):
            codes = self._recoded.get(node.operands[0], node.operands[0])
            return new.add(_DQ, codes, *grid.as_type(codes.dtype).operands(new))
        if node.op == "AveragePool" and node.operands[0] in self._dequantized:
            return self._average(new, node)
        if len(node.outputs) > 1 or not has_trait(node, Trait.VIEW) | has_trait(
            node, Trait.SELECTS
        ):
            return None
        if all(value in self._recoded for value in node.operands):
            return new.add(
                RECODE, new.add(node.op, *map(self._recoded.get, node.operands), **node.attrs)
            )
        if not all(value in self._dequantized for value in node.operands):
            return None
        moved, grids = zip(*map(self._dequantized.__getitem__, node.operands), strict=True)
        if len(set(grids)) > 1:
            self._joined[node.output] = node
            return None
        return new.add(_DQ, new.add(node.op, *moved, **node.attrs), *grids[0].operands(new))

    def _quantized(self, new: Replacement, x: Value, grid: Grid) -> Value:
        if concat := self._joined.get(x):
            parts = [self._quantized(new, part, grid) for part in concat.operands]
            return new.add(concat.op, *parts, **concat.attrs)
        codes, known = self._dequantized.get(x, (x, None))
        return codes if known == grid else new.add(_Q, x, *grid.operands(new))

    def _average(self, new: Replacement, node: Node) -> Value | None:
        codes, grid = self._dequantized[node.operands[0]]
        if node.attrs.get("count_include_pad") and grid.zero:
            is_padded = node.attrs.get("auto_pad", "NOTSET").startswith("SAME")
            if is_padded or any(node.attrs.get("pads", ())):
                return None
        factors = (new.constant(n, DType.FLOAT32) for n in (grid.scale, -grid.zero * grid.scale))
        return new.add(RESCALE, new.add(node.op, codes, **node.attrs), *factors)
