"""One use of an operator, and the table of the operators that the importer itself resolves.

Those are the ones that leave no kernel of their own (constants, shapes, sequences, control flow),
and those whose kernel depends on what the build knows.
A handler takes the `OperatorCall` and the node's checked inputs, and returns its outputs.
"""

from __future__ import annotations

import itertools
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx
from numpy.typing import ArrayLike

from packager.import_.bodies import Body
from packager.import_.builder import GraphBuilder
from packager.import_.refusals import listed
from packager.import_.size_arithmetic import as_number
from packager.import_.tensors import read_tensor
from packager.ir.dtype import DType
from packager.ir.graph import Value
from packager.ir.limits import FOLDED, FOLDING_WORK, LIST
from packager.ir.sizes import equal, upper
from packager.topi.arguments import fixed, require_all
from packager.topi.tensor import OperatorError, require, require_equal

Tensors: TypeAlias = tuple[Value, ...]  # an ONNX sequence
# An ONNX optional is its element, or None as an input that is left out is.
Item: TypeAlias = Value | Tensors | None
Handler = TypeVar("Handler", bound=Callable[..., Sequence[Item]])

HANDLERS: dict[str, Callable[..., Sequence[Item]]] = {}


def handles(*names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


@dataclass(frozen=True)
class OperatorCall:
    op: str
    name: str
    opset: int
    attrs: Mapping[str, Any]  # by their names in lower case; a subgraph is a Body
    outputs: tuple[str, ...]
    builder: GraphBuilder
    model: Path | None  # external weights are beside it
    # run(subgraph, arguments, tag) imports it in the node's scope. The tag marks its nodes' names.
    run: Callable[[Body, Sequence[Item], str], list[Item]]
    # Goes through the trips of a loop, and refuses one early that would give too many nodes.
    trips: Callable[[int], Iterator[int]]

    def emit(self, op: str, *inputs: Value | None, **attrs: Any) -> Value:
        return self.builder.add(op, self.name, inputs, attrs, self.outputs[:1])[0]

    def constant(self, data: ArrayLike, dtype: DType | None = None) -> Value:
        return Value.constant(self.outputs[0], np.asarray(data, dtype and dtype.numpy))

    def sizes(self, elements: object) -> Value:
        return self.builder.of_sizes(self.outputs[0], elements, DType.INT64)

    def stored(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> np.ndarray:
        return read_tensor(tensor, self.model, self.builder.budget)

    def known(self, value: Value, what: str) -> np.ndarray:
        """The contents of an input that must be known at build time."""
        data = self.builder.evaluate(value)
        if data is None:
            raise OperatorError(f"its {what} must be known at build time{self.way_to_fix(value)}")
        return data

    def number(self, value: Value, what: str) -> Any:
        require(value.type.size == 1, f"its {what} is {value.type}, not a single number")
        return self.numbers(value, what)[0]

    def numbers(self, value: Value, what: str) -> tuple[Any, ...]:
        """Exporters, and ONNX's own function bodies, give a scalar for a list of one."""
        require(
            sum(upper(n) > 1 for n in value.shape) <= 1, f"its {what} is {value.type}, not a list"
        )
        LIST.check(value.type.size, f"its {what} has {{}} entries")
        data = self.builder.contents(value)
        return tuple(
            map(as_number, (self.known(value, what) if data is None else data).ravel().tolist())
        )

    def way_to_fix(self, value: Value) -> str:
        """How the user can make a value known at build time."""
        if self.builder.is_constant(value):
            return (
                f", but it is past the limit on {FOLDED.name} ({FOLDED}) or on "
                f"{FOLDING_WORK.name} ({FOLDING_WORK})\n  {FOLDED.way_out}"
            )
        if not self.builder.depends_on_data(value):
            return (
                ", or be plain arithmetic on sizes\n"
                "  give the dimensions that it comes from one size or a list of sizes"
            )
        sources = self.builder.sources(value)
        return (
            f"\n  it depends on the input {listed(sources)}: fix that with "
            f"--const {shlex.quote(sources[0])}=VALUE, or cut the model with --output-names"
        )

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return self.emit("Reshape", x, shape=tuple(shape), allowzero=1)

    def fill(self, element: Value, shape: Sequence[int]) -> Value:
        return self.emit("Expand", element, shape=tuple(shape))

    def make_room(self, parts: int) -> None:
        LIST.check(parts, "it gives {} tensors")
        self.builder.make_room(parts)

    def split(self, x: Value, axis: int, lengths: Sequence[int]) -> Tensors:
        misfit = f"axis {axis} of {x.type} cannot be split into {list(lengths)}"
        require_all((equal(sum(lengths), x.shape[axis]), *(n >= 0 for n in lengths)), misfit)
        self.make_room(len(lengths))
        ends = itertools.accumulate(lengths)
        return tuple(
            self.emit("Slice", x, starts=(end - length,), ends=(end,), axes=(axis,))
            for end, length in zip(ends, lengths, strict=True)
        )

    def unstack(self, x: Value, axis: int) -> Tensors:
        self.make_room(fixed(x.shape[axis]))
        shape = x.shape[:axis] + x.shape[axis + 1 :]
        return tuple(self.reshape(part, shape) for part in self.split(x, axis, [1] * x.shape[axis]))

    def stack(self, parts: Sequence[Value], axis: int) -> Value:
        types = dict.fromkeys(part.type for part in parts)
        misfit = f"it cannot stack tensors that differ: {', '.join(map(str, types))}"
        require(len({type_.dtype for type_ in types}) == 1, misfit)
        for type_ in types:
            require_equal(type_.shape, parts[0].shape, misfit)
        return self.emit(
            "Concat", *(self.emit("Unsqueeze", part, axes=(axis,)) for part in parts), axis=axis
        )


def tensors(items: Sequence[Item], what: str) -> Tensors:
    found = tuple(item for item in items if isinstance(item, Value))
    require(len(found) == len(items), f"its {what} must be tensors")
    return found
