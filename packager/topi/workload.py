"""A kernel's whole job, free of names and weights, so that equal jobs share one kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.ir.graph import Node, TensorType, Value
from packager.ir.layout import dense_strides
from packager.kernel import expr as e
from packager.kernel.memory import Buffer, MemorySpace, View
from packager.topi.registry import Trait, define, has_trait
from packager.topi.tensor import Routine, Tensor, from_packed_view, from_view


@dataclass(frozen=True)
class Argument:
    type: TensorType
    strides: tuple[int, ...]
    is_constant: bool = False
    scalar: bytes | None = None  # a constant of one element, which goes into the code


@dataclass(frozen=True)
class Stage:
    """One operator. Tensors are numbered: the workload's inputs, then each stage's outputs."""

    op: str
    attrs: tuple[tuple[str, Any], ...]
    inputs: tuple[int | None, ...]
    outputs: tuple[TensorType, ...]
    algorithms: tuple[str, ...]


@dataclass(frozen=True)
class Workload:
    """The kernel's arguments are its inputs, then the last stage's outputs.

    If it is ranged, the list of the dimensions' sizes comes last.
    """

    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    stages: tuple[Stage, ...]
    ranged: Workload | None = field(
        default=None, compare=False, repr=False, kw_only=True
    )  # which `at` fixed to this

    @staticmethod
    def of(node: Node, strides: Mapping[Value, tuple[int, ...]] | None = None) -> Workload:
        """Values that `strides` leaves out are dense."""
        grids = _grids_of(node)

        def argument(value: Value) -> Argument:
            given = strides.get(value) if strides else None
            steps = dense_strides(value.layout, value.shape) if given is None else given
            if value.data is None:
                return Argument(value.type, steps)
            scalar = value.data.tobytes() if value.data.size == 1 and value not in grids else None
            return Argument(value.type, steps, True, scalar)

        numbers = {value: number for number, value in enumerate(distinct_inputs(node))}
        inputs = tuple(map(argument, numbers))
        stages = []
        for member in node.members:
            reads = tuple(None if value is None else numbers[value] for value in member.inputs)
            types = tuple(value.type for value in member.outputs)
            attrs = tuple(sorted(member.attrs.items()))
            stages.append(Stage(member.op, attrs, reads, types, member.algorithms))
            numbers.update({value: len(numbers) + i for i, value in enumerate(member.outputs)})
        return Workload(inputs, tuple(map(argument, node.outputs)), tuple(stages))

    @cached_property
    def dimensions(self) -> tuple[sizes.Dimension, ...]:
        arguments = [(each.type.shape, each.strides) for each in (*self.inputs, *self.outputs)]
        stages = [(stage.attrs, [each.shape for each in stage.outputs]) for stage in self.stages]
        return sizes.dimensions_in([arguments, stages])

    @property
    def is_ranged(self) -> bool:
        return bool(self.dimensions)

    def at(self, given: Mapping[int, int] | None = None) -> Workload:
        """Fixed to these sizes of the dimensions, by their index, or else to the typical ones."""
        if not self.is_ranged:
            return self

        def fixed(type_: TensorType) -> TensorType:
            return TensorType(type_.dtype, sizes.at(type_.shape, given))

        def argument(each: Argument) -> Argument:
            type_ = fixed(each.type)
            pairs = zip(sizes.at(each.strides, given), type_.shape, strict=True)
            return replace(each, type=type_, strides=tuple(s if n > 1 else 0 for s, n in pairs))

        def stage(each: Stage) -> Stage:
            outputs = tuple(map(fixed, each.outputs))
            return replace(each, attrs=sizes.at(each.attrs, given), outputs=outputs)

        inputs, outputs = (tuple(map(argument, side)) for side in (self.inputs, self.outputs))
        return Workload(inputs, outputs, tuple(map(stage, self.stages)), ranged=self)

    @cached_property
    def bit_packed(self) -> frozenset[int]:
        """The inputs that hold several elements to a byte. A template does its own packing."""
        return frozenset(
            number
            for number, each in enumerate(self.inputs)
            if each.is_constant and each.type.dtype.bits < 8 and self.anchor is None
        )

    @cached_property
    def views(self) -> tuple[View, ...]:
        """The buffer of a `bit_packed` input is its bytes, though its strides count elements."""
        return tuple(
            View(
                Buffer(
                    DType.UINT8 if n in self.bit_packed else argument.type.dtype,
                    MemorySpace.ARGUMENT,
                    n,
                ),
                argument.type.shape,
                argument.strides,
            )
            for n, argument in enumerate((*self.inputs, *self.outputs))
        )

    @property
    def output_views(self) -> tuple[View, ...]:
        return self.views[len(self.inputs) :]

    @cached_property
    def input_tensors(self) -> tuple[Tensor, ...]:
        return tuple(map(_input_tensor, self.inputs, self.views))

    @property
    def types(self) -> list[TensorType]:
        """Of each tensor, by its number."""
        results = (type_ for stage in self.stages for type_ in stage.outputs)
        return [*(argument.type for argument in self.inputs), *results]

    @property
    def anchor(self) -> Stage | None:
        """The stage that a template computes."""
        return next((stage for stage in self.stages if stage.algorithms), None)

    def define(self, anchor_result: Tensor | None = None) -> Sequence[Tensor] | Routine:
        """The outputs."""
        tensors = self.tensors(anchor_result)
        return tensors if isinstance(tensors, Routine) else tensors[-len(self.outputs) :]

    def tensors(self, anchor_result: Tensor | None = None) -> Sequence[Tensor] | Routine:
        """Each by its number, from substituting each stage's definition into the next."""
        tensors = list(self.input_tensors)
        for member, stage in enumerate(self.stages):
            if stage.algorithms and anchor_result is not None:
                tensors.append(anchor_result)
                continue
            inputs = [None if number is None else tensors[number] for number in stage.inputs]
            result = define(stage.op, inputs, dict(stage.attrs), member)
            if isinstance(result, Routine):
                return result
            tensors.extend(result[: len(stage.outputs)])
        return tensors

    def result(self, anchor_result: Tensor | None = None) -> Tensor:
        """The first output of a workload that is not a routine."""
        outputs = self.define(anchor_result)
        assert not isinstance(outputs, Routine)
        return outputs[0]


def distinct_inputs(node: Node) -> list[Value]:
    """The values behind a workload's inputs."""
    return list(dict.fromkeys(node.operands))


def _grids_of(node: Node) -> set[Value]:
    """Its scales and zero points, but for zero. Like layers differ in them, and share a kernel."""
    return {
        value
        for member in node.members
        for value in member.operands[1:]
        if has_trait(member, Trait.QUANTIZED) or (member.algorithms and value.dtype.size == 1)
        if value.data is not None and value.data.size == 1 and value.data.any()
    }


def _input_tensor(argument: Argument, view: View) -> Tensor:
    dtype = argument.type.dtype
    if argument.scalar is None:
        return from_view(view) if view.buffer.dtype is dtype else from_packed_view(view, dtype)
    number = e.const(np.frombuffer(argument.scalar, dtype.numpy)[0].item(), dtype)
    return Tensor(argument.type, lambda _: number)
