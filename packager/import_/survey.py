"""What a model takes, gives and uses, and what a build would refuse, without building it."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx

from packager.errors import PackagerError
from packager.import_.cuts import inferred_types
from packager.import_.importer import attempt_import
from packager.import_.inputs import (
    UNNAMED,
    Bindings,
    Shape,
    declared_shape,
    dimension_names,
    fed_inputs,
)
from packager.import_.model_file import domain_of, opsets_of, read_model
from packager.import_.refusals import Cause, OpenShape, describe
from packager.import_.tensors import type_name

_TRIAL_SIZES = (64, 96)


@dataclass(frozen=True)
class DeclaredTensor:
    name: str
    dtype: str
    shape: Shape | None


@dataclass(frozen=True)
class InnerTensor(DeclaredTensor):
    operator: str  # that gives it
    node: str


@dataclass(frozen=True)
class Survey:
    opset: int
    inputs: tuple[DeclaredTensor, ...]
    outputs: tuple[DeclaredTensor, ...]
    open_dimensions: tuple[str, ...]  # those with a name, which --dim fixes
    operators: Mapping[str, int]  # in subgraphs and functions too
    refusals: tuple[str, ...]  # all but for open dimensions
    tensors: tuple[InnerTensor, ...] | None  # of the main graph, if they were asked for


def nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from nested_nodes(attribute.g.node)


def _declared(info: onnx.ValueInfoProto) -> DeclaredTensor:
    kind = (info.type.WhichOneof("value") or "tensor_type").removesuffix("_type")
    dtype = type_name(info.type.tensor_type.elem_type) if kind == "tensor" else kind
    return DeclaredTensor(info.name, dtype, declared_shape(info))


def _operator(node: onnx.NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if domain_of(node.domain) else node.op_type


def _refusals(model: onnx.ModelProto, path: Path) -> list[str]:
    try:
        found = attempt_import(model, path, Bindings()).causes
    except PackagerError as error:
        return [str(error)]
    if any(isinstance(cause, OpenShape) for cause in found):
        # Without shapes, only the names of operators were judged. A refusal that comes word for
        # word with two different sizes is one that no choice of sizes avoids.
        first, second = _TRIAL_SIZES
        if suspects := [cause for cause in _trial(model, path, first) if cause not in found]:
            again = _trial(model, path, second)
            found += [cause for cause in suspects if cause in again]
    return describe([cause for cause in found if not isinstance(cause, OpenShape)])


def _trial(model: onnx.ModelProto, path: Path, size: int) -> list[Cause]:
    """What is refused if every open dimension has this size."""
    shapes = {
        info.name: [size if isinstance(extent, str) else extent for extent in shape]
        for info in fed_inputs(model.graph)
        if (shape := declared_shape(info)) is not None
    }
    try:
        return attempt_import(model, path, Bindings(input_shapes=shapes)).causes
    except PackagerError as error:
        return [str(error)]


def _inner_tensors(model: onnx.ModelProto) -> Iterator[InnerTensor]:
    types = inferred_types(model)
    for node in model.graph.node:
        for name in filter(None, node.output):
            info = types.get(name)
            known = _declared(info) if info and info.HasField("type") else None
            dtype, shape = (known.dtype, known.shape) if known else (UNNAMED, None)
            yield InnerTensor(name, dtype, shape, _operator(node), node.name)


def survey_model(
    path: str | os.PathLike[str], *, refusals: bool = True, tensors: bool = False
) -> Survey:
    """Finding the `refusals` takes an import, which reads the weights."""
    model = read_model(path)
    inputs = tuple(map(_declared, fed_inputs(model.graph)))
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    return Survey(
        opset=opsets_of(model.opset_import).get("", 0),
        inputs=inputs,
        outputs=tuple(map(_declared, model.graph.output)),
        open_dimensions=tuple(dimension_names([tensor.shape for tensor in inputs])),
        operators=dict(Counter(map(_operator, nested_nodes(nodes)))),
        refusals=tuple(_refusals(model, Path(path)) if refusals else ()),
        tensors=tuple(_inner_tensors(model)) if tensors else None,
    )
