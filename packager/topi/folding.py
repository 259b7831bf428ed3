"""Runs a node's definition on constants, at build time."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

import numpy as np

from packager.errors import PackagerError
from packager.ir import sizes
from packager.ir.dtype import DType
from packager.ir.graph import Node, TensorType, Value
from packager.ir.limits import FOLDED, FOLDING_WORK, MOST_GROWTH, WORK_PER_BYTE
from packager.kernel import access
from packager.kernel import expr as e
from packager.kernel.evaluate import CheckFailedError, evaluate, operations
from packager.kernel.expr import Expr
from packager.kernel.llvm.execute import execute, local_kernel
from packager.kernel.memory import Buffer, MemorySpace, View
from packager.topi.registry import OPERATORS, Trait, define, has_trait, may_fail, placeholder
from packager.topi.tensor import Routine, Tensor, from_view

_Contents: TypeAlias = Callable[[Value], np.ndarray | None]
_NATIVE_SPEED_UP = 8  # of a routine's own code over numpy
_SORT_WORK = 4  # for each element of a routine that is not quadratic: a sort at worst


class SureFailureError(PackagerError):
    """A node fails in every run that gets to it."""


class FoldingBudget:
    """The memory and the work that are left for folding. Stored weights add to both."""

    def __init__(self) -> None:
        self._bytes, self._work = FOLDED.most, FOLDING_WORK.most
        self.stored_bytes = 0
        self._costs: dict[Hashable, int] = {}

    def earn(self, stored_bytes: int) -> None:
        self.stored_bytes += stored_bytes
        self._bytes += MOST_GROWTH * stored_bytes
        self._work += WORK_PER_BYTE * stored_bytes

    def release(self, size: int) -> None:
        self._bytes += size

    def take(self, size: int, work: int) -> bool:
        if size > self._bytes or work > self._work:
            return False
        self._bytes -= size
        self._work -= work
        return True

    def demand(self, size: int, subject: str) -> None:
        """Take memory for a constant that cannot be left to the run."""
        if not self.take(size, 0):
            raise FOLDED.error(f"{subject} takes {FOLDED.amount(size)} to work out")

    def spend(self, node: Node) -> bool:
        """Take what folding the node costs, if that much is left."""
        types = tuple(value and value.type for value in node.inputs)
        key = node.op, types, tuple(node.attrs.items()), len(node.outputs)
        if key not in self._costs:
            self._costs[key] = _work(node)
        return self.take(sum(value.type.nbytes for value in node.outputs), self._costs[key])


def _work(node: Node) -> int:
    result = define(node.op, [v and placeholder(v.type) for v in node.inputs], node.attrs)
    if not isinstance(result, Routine):
        tensors = result[: len(node.outputs)]
        return sum(t.size * operations(t.stored(list(map(e.axis, t.shape)))) for t in tensors)
    values = (*node.operands, *node.outputs)
    longest = max(extent for value in values for extent in (1, *value.shape))
    each = longest // _NATIVE_SPEED_UP + 1 if has_trait(node, Trait.QUADRATIC) else _SORT_WORK
    return each * sum(value.type.size for value in values)


def fold(node: Node, inputs: Sequence[np.ndarray | None]) -> list[np.ndarray]:
    """The node's outputs, given the contents of all its inputs."""
    tensors, memory = _arguments(node, inputs)
    result = define(node.op, tensors, node.attrs)
    if isinstance(result, Routine):
        return _run_routine(node, result, list(memory.values()))
    try:
        return [evaluate(t.shape, t.dtype, t.stored, memory) for t in result[: len(node.outputs)]]
    except CheckFailedError as error:
        raise _failed(node, error.args[0].reason) from None


def check_constants(node: Node, contents: _Contents, budget: FoldingBudget) -> bool:
    """Refuse a node that is sure to fail when it runs, as with a constant index out of range.

    `contents` gives a value's elements where they are known at build time. The result is false if
    a check is left to the run because it depends on ranged sizes.
    """
    if not may_fail(node) or not any(value.type.size for value in node.outputs):
        return True
    demands: dict[Expr, str] = {}

    def note(condition: Expr, reason: str) -> Expr:
        demands[condition] = reason
        return condition

    tensors = [value and from_view(_view(value.type, n)) for n, value in enumerate(node.inputs)]
    result = OPERATORS[node.op].definition(*tensors, **node.attrs, check=note)
    if isinstance(result, Routine):
        result.write(local_kernel(), _output_views(node, len(tensors)))
    else:
        for tensor in [result] if isinstance(result, Tensor) else result:
            tensor.stored([e.axis(extent) for extent in tensor.shape])
    decidable = [condition for condition in demands if not _is_ranged(condition)]
    for condition in decidable:
        if _is_broken(condition, node.inputs, contents, budget):
            raise _failed(node, demands[condition])
    return len(decidable) == len(demands)


def _is_ranged(condition: Expr) -> bool:
    return any(term is e.UNIT or sizes.is_ranged(term.payload) for term in e.walk(condition))


def _is_broken(
    condition: Expr, inputs: Sequence[Value | None], contents: _Contents, budget: FoldingBudget
) -> bool:
    memory = {}
    for term in e.walk(condition):
        if term.op == "value" or (
            term.op == "load" and term.payload.space is not MemorySpace.ARGUMENT
        ):
            return False
        if term.op == "load":
            source = inputs[term.payload.position]
            data = contents(source) if source else None
            if data is None:
                return False
            memory[term.payload] = data.reshape(-1)
    variables = list(condition.free)

    def holds(position: Sequence[Expr]) -> Expr:
        pairs = zip(variables, position, strict=True)
        return access.substitute(condition, {variable: i + variable.low for variable, i in pairs})

    shape = [max(variable.payload, 0) for variable in variables]
    if not budget.take(0, math.prod(shape) * operations(condition)):
        return False  # the run checks it anyway
    return not evaluate(shape, DType.BOOL, holds, memory).all()


def _view(type_: TensorType, position: int) -> View:
    return View.dense(Buffer(type_.dtype, MemorySpace.ARGUMENT, position), type_.shape)


def _output_views(node: Node, first: int) -> list[View]:
    return [_view(value.type, n) for n, value in enumerate(node.outputs, first)]


def _arguments(
    node: Node, inputs: Sequence[np.ndarray | None]
) -> tuple[list[Tensor | None], dict[Buffer, np.ndarray]]:
    memory: dict[Buffer, np.ndarray] = {}
    tensors: list[Tensor | None] = []
    for value, data in zip(node.inputs, inputs, strict=True):
        if value is None or data is None:
            tensors.append(None)
            continue
        view = _view(value.type, len(memory))
        memory[view.buffer] = data.reshape(-1)
        tensors.append(from_view(view))
    return tensors, memory


def _run_routine(node: Node, routine: Routine, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    outputs = [np.zeros(value.shape, value.dtype.numpy) for value in node.outputs]
    if any(output.size for output in outputs):
        k = local_kernel()
        routine.write(k, _output_views(node, len(inputs)))
        plain = [np.require(data, requirements=("C", "A")) for data in inputs]
        if failure := execute(k, [*plain, *outputs]):
            raise _failed(node, failure.reason)
    return outputs


def _failed(node: Node, reason: str) -> SureFailureError:
    return SureFailureError(
        f"{node.op} node {node.name!r} fails on the model's constants: {reason}\n"
        "  correct the model, or the values given with --const"
    )
