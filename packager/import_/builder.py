"""Builds a graph node by node, checking each as it comes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from packager.import_.measurements import Measurements
from packager.import_.size_arithmetic import MAX_ELEMENTS, Unknown, evaluate_sizes
from packager.import_.tensors import check_size
from packager.ir import sizes
from packager.ir.dtype import DType
from packager.ir.graph import BRANCH, SIZES, Node, TensorType, Value
from packager.ir.limits import NODES
from packager.kernel import expr as e
from packager.kernel.llvm.execute import local_kernel
from packager.kernel.memory import Buffer, MemorySpace, View
from packager.topi.folding import FoldingBudget, check_constants
from packager.topi.registry import Trait, define, has_trait, is_copy, may_fail, placeholder
from packager.topi.tensor import Routine, require
from packager.topi.widening import fold_widened, rounded

_DEEPEST = 32  # nodes that a list is traced back through
_Shared = TypeVar("_Shared")


class GraphBuilder:
    def __init__(self, measurements: Measurements) -> None:
        self.measurements = measurements
        self.nodes: list[Node] = []
        self.budget = FoldingBudget()
        self.open_trips = 0  # of all loops whose bodies decide when they end
        self.draws = 0  # random nodes
        self.guards: tuple[int, ...] = ()  # sizes that are all 1 where a run gets this far
        self.counters: tuple[Value, ...] = ()  # of the trips of the loops around this point
        # While a subgraph is imported that runs even if it does not count: whether it does.
        self.predicate: Value | None = None
        self.labels: dict[Value, tuple[int | str, ...]] = {}  # of strings and maps: see labels.py
        self.notes: list[str] = []  # for the user
        # Those that lack leading axes of 1 in some runs, and why only broadcasting may read them.
        self.loose_ranks: dict[Value, str] = {}
        self._producers: dict[Value, Node] = {}
        self._types: dict[Hashable, tuple[TensorType, ...]] = {}
        self._from_constants: set[Value] = set()
        self._from_sizes: set[Value] = set()  # and constants, but no input's elements
        self._sizes: dict[Value, np.ndarray] = {}
        self._evaluated: dict[Value, np.ndarray | None] = {}
        self._shared: dict[Hashable, Any] = {}
        self._entries: dict[Value, np.ndarray] = {}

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
        if not (any(map(self.depends_on_data, node.operands)) or has_trait(node, Trait.PLANNED)):
            if not node.is_ranged and self._from_sizes.isdisjoint(node.operands):
                self._from_constants.update(node.outputs)
            elif resolved := self._resolve_sizes(node):
                return resolved
            else:
                self._from_sizes.update(node.outputs)
        outputs = self._append(node)
        if self.guards and may_fail(node):  # now, while its branch can still be ruled out
            check_constants(node, self.evaluate, self.budget)
            self.evaluate(node.output)
        return outputs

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

    def shared(self, key: Hashable, make: Callable[[], _Shared]) -> _Shared:
        """For what several nodes need. Once folded, large constants would not be merged again."""
        if key not in self._shared:
            self._shared[key] = make()
        found: _Shared = self._shared[key]
        return found

    @contextmanager
    def _own_caches(self) -> Iterator[list[sizes.Requirement]]:
        """For nodes that later ones cannot rely on. Yields their requirements."""
        outer = self._shared, self._types
        self._shared, self._types = dict(self._shared), {}
        try:
            with sizes.collect_requirements() as found:
                yield found
        finally:
            self._shared, self._types = outer

    @contextmanager
    def guarded(self, guard: int, name: str) -> Iterator[None]:
        """For nodes that run, and need anything of their sizes, only where this size is 1."""
        outer, self.guards = self.guards, (*self.guards, guard)
        try:
            self.add(BRANCH, name, (), {}, [name])
            with self._own_caches() as found:
                yield
        finally:
            self.guards = outer
        for each in found:
            gap = guard * each.condition.gap
            sizes.demand(
                sizes.equal(gap, 0) if each.condition.is_equality else gap >= 0, each.reason
            )

    @contextmanager
    def counting(self, counter: Value) -> Iterator[None]:
        """For a loop's body."""
        outer, self.counters = self.counters, (*self.counters, counter)
        try:
            yield
        finally:
            self.counters = outer

    @contextmanager
    def trial(self, *, keeps: bool = True) -> Iterator[None]:
        """What is added within is taken back after an error, and without `keeps` in any case."""
        nodes, measured, notes = len(self.nodes), len(self.measurements.found), len(self.notes)
        counts = self.draws, self.open_trips
        is_kept = False
        try:
            with self._own_caches() as found:
                yield
            is_kept = keeps
        finally:
            if not is_kept:
                del self.nodes[nodes:], self.measurements.found[measured:], self.notes[notes:]
                self.draws, self.open_trips = counts
        for each in found if is_kept else ():
            sizes.demand(each.condition, each.reason)

    def original(self, value: Value) -> Value:
        """What it is a mere copy of, or else itself."""
        while (node := self._producers.get(value)) and is_copy(node):
            value = node.operands[0]
        return value

    def entries(self, value: Value, depth: int = 0) -> np.ndarray:
        """As `contents`, for a fixed shape, with an `Unknown` for what only a run can tell."""
        if (known := self.contents(value)) is not None:
            return known
        if value not in self._entries:
            node, results = self._producers.get(value), None
            if node and depth < _DEEPEST and all(map(_is_small, (*node.operands, *node.outputs))):
                inputs = [each and self.entries(each, depth + 1) for each in node.inputs]
                results = evaluate_sizes(node, inputs, partly=True)
            if node and results:
                self._entries.update(zip(node.outputs, results, strict=True))
            else:
                unknown = [Unknown(value, index) for index in range(value.type.size)]
                self._entries[value] = np.array(unknown, object).reshape(value.shape)
        return self._entries[value]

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


def _is_small(value: Value) -> bool:
    return not sizes.is_ranged(value.shape) and value.type.size <= MAX_ELEMENTS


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
