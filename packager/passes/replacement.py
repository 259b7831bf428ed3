"""Builds the nodes that a pass puts in the place of one."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from packager.ir.dtype import DType
from packager.ir.graph import Node, Value
from packager.topi.registry import infer


@dataclass
class Replacement:
    """The new nodes all keep the original's name."""

    original: Node
    nodes: list[Node] = field(default_factory=list)

    def add(self, op: str, *inputs: Value | None, **attrs: Any) -> Value:
        return self.add_several(1, op, *inputs, **attrs)[0]

    def add_several(self, count: int, op: str, *inputs: Value | None, **attrs: Any) -> list[Value]:
        node = Node(op, self.original.name, inputs, (), attrs)
        outputs = [Value(self.original.output.name, type_) for type_ in infer(node)[:count]]
        self.nodes.append(replace(node, outputs=tuple(outputs)))
        return outputs

    def constant(self, data: ArrayLike, dtype: DType) -> Value:
        return Value.constant(self.original.output.name, np.array(data, dtype.numpy))

    def reshape(self, value: Value, *shape: int) -> Value:
        return value if value.shape == shape else self.add("Reshape", value, shape=shape)

    def finish(self, result: Value) -> list[Node]:
        """The nodes, with `result` reshaped into the original's output."""
        node = self.original
        attrs = {"shape": node.output.shape}
        return [*self.nodes, Node("Reshape", node.name, (result,), node.outputs, attrs)]

    def giving(self, *results: Value) -> list[Node]:
        """The nodes, with these of their values exchanged for the original's outputs."""
        outputs = dict(zip(results, self.original.outputs, strict=False))
        return [node.substitute(outputs) for node in self.nodes]
