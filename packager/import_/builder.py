"""Builds a graph node by node, checking each as it comes."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from packager.import_.size_arithmetic import MAX_ELEMENTS, evaluate_sizes
from packager.import_.tensors import check_size
from packager.ir import sizes
from packager.ir.dtype import DType
from packager.ir.graph import SIZES, Node, TensorType, Value
from packager.ir.limits import NODES
from packager.kernel import expr as e
from packager.kernel.llvm.execute import local_kernel
from packager.kernel.memory import Buffer, MemorySpace, View
from packager.topi.folding import FoldingBudget
from packager.topi.registry import define, placeholder
from packager.topi.tensor import Routine, require
from packager.topi.widening import fold_widened, rounded


class GraphBuilder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.budget = FoldingBudget()
        self.open_trips = 0  # of all loops whose bodies decide when they end
        # While a subgraph that a run may skip is imported: the bool that says whether it counts.
        self.predicate: Value | None = None
        self._producers: dict[Value, Node] = {}
        self._types: dict[Hashable, tuple[TensorType, ...]] = {}
        self._from_constants: set[Value] = set()
        self._from_sizes: set[Value] = set()  # and constants, but no input's elements
        self._sizes: dict[Value, np.ndarray] = {}
        self._evaluated: dict[Value, np.ndarray | None] = {}

    def add(
        self,
        op: str,
        name: str,
        inputs: Sequence[Value | None],
        attrs: Mapping[str, Any],
        output_names: Sequence[str],
    ) -> tuple[Value, ...]:
        self.make_room(1)
        node = Node(op, name, tuple(inputs), (), attrs)
        count = len(output_names)
        key = (op, tuple(value and value.type for value in inputs), tuple(attrs.items()), count)
        if key not in self._types:
            self._types[key] = _checked_types(node, count)
        types = self._types[key]
        node = replace(node, outputs=tuple(map(Value, output_names, types)))
        if not any(map(self.depends_on_data, node.operands)):
            if not node.is_ranged and self._from_sizes.isdisjoint(node.operands):
                self._from_constants.update(node.outputs)
            elif resolved := self._resolve_sizes(node):
                return resolved
            else:
                self._from_sizes.update(node.outputs)
        return self._append(node)

    def _append(self, node: Node) -> tuple[Value, ...]:
        self.nodes.append(node)
        self._producers.update(dict.fromkeys(node.outputs, node))
        return node.outputs

    def _resolve_sizes(self, node: Node) -> tuple[Value, ...]:
        """Outputs that need no such node, as it is arithmetic on sizes. Empty if there are none."""
        shapes = [value.shape for value in (*node.operands, *node.outputs)]
        if sizes.is_ranged(shapes) or any(v.type.size > MAX_ELEMENTS for v in node.outputs):
            return ()
        results = evaluate_sizes(node, [value and self.contents(value) for value in node.inputs])
        if results is None:
            return ()
        if any(
            value.dtype.is_float for value in node.outputs
        ):  # a run must round as the model does
            self._sizes.update(zip(node.outputs, results, strict=True))
            return ()
        pairs = zip(node.outputs, results, strict=True)
        return tuple(self.of_sizes(value.name, data, value.dtype) for value, data in pairs)

    def of_sizes(self, name: str, elements: Any, dtype: DType) -> Value:
        """An integer tensor, which is a constant if none of the sizes is ranged."""
        data = np.array(elements, object)
        if not sizes.is_ranged(values := tuple(data.flat)):
            return Value.constant(name, data.astype(dtype.numpy))
        value = Value(name, TensorType(dtype, data.shape))
        self._sizes[value] = data
        self._from_sizes.add(value)
        attrs = {"values": values, "shape": data.shape, "to": dtype.value}
        return self._append(Node(SIZES, name, (), (value,), attrs))[0]

    def contents(self, value: Value) -> np.ndarray | None:
        """As `evaluate`, and as an array of objects for a small tensor of ranged sizes."""
        return self._sizes[value] if value in self._sizes else self.evaluate(value)

    def depends_on_data(self, value: Value) -> bool:
        return not self.is_constant(value) and value not in self._from_sizes

    def make_room(self, count: int) -> None:
        NODES.check(len(self.nodes) + count, "the model expands to {} nodes or more")

    def is_constant(self, value: Value) -> bool:
        """Whether it is the same in every run."""
        is_empty = not value.type.size and not sizes.is_ranged(value.shape)
        return value.data is not None or value in self._from_constants or is_empty

    def evaluate(self, root: Value) -> np.ndarray | None:
        """The value's contents, or None if they are known only at run time.

        Nothing is computed until it is asked for, so a tensor of which the model takes only the
        shape costs no memory.
        """
        if not self.is_constant(root):
            return None
        known = self._evaluated
        pending = [root]
        while pending:
            value = pending[-1]
            if value in known or value.data is not None:
                known.setdefault(pending.pop(), value.data)
            elif not value.type.size:
                known[value] = np.empty(value.shape, value.dtype.numpy)
            elif missing := [v for v in self._producers[value].operands if v not in known]:
                pending += missing
            else:
                self._fold(self._producers[value])
        data = known[root]
        return None if data is None else rounded(data, root.dtype)

    def _fold(self, node: Node) -> None:
        known = self._evaluated
        if all(known[value] is not None for value in node.operands) and self.budget.spend(node):
            results = fold_widened(node, [v and known[v] for v in node.inputs])
            known.update(zip(node.outputs, results, strict=False))
        else:
            known.update(dict.fromkeys(node.outputs))

    def sources(self, root: Value) -> list[str]:
        """The model's inputs that a value depends on."""
        seen, pending = {root: None}, [root]
        while pending:
            if node := self._producers.get(pending.pop()):
                fresh = [v for v in node.operands if v not in seen and self.depends_on_data(v)]
                seen.update(dict.fromkeys(fresh))
                pending += fresh
        return [value.name for value in seen if value not in self._producers]


def _checked_types(node: Node, outputs: int) -> tuple[TensorType, ...]:
    """Definitions are lazy, so this tries one out: a misfit would otherwise show much later."""
    result = define(node.op, [v and placeholder(v.type) for v in node.inputs], node.attrs)
    types = result.types if isinstance(result, Routine) else tuple(t.type for t in result)
    require(outputs <= len(types), f"it cannot have {outputs} outputs")
    for type_ in types[:outputs]:
        check_size(type_, "its output")
    if not isinstance(result, Routine):
        for tensor in result[:outputs]:
            tensor.stored([e.axis(extent) for extent in tensor.shape])
    elif any(type_.size for type_ in types[:outputs]):
        views = [
            View.dense(Buffer(t.dtype, MemorySpace.ARGUMENT), t.shape) for t in types[:outputs]
        ]
        result.write(local_kernel(), views)
    return types
