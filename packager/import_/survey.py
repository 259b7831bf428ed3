"""What a model takes, gives and uses, and what a build would refuse, without building it."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from packager.errors import PackagerError
from packager.import_.cuts import inferred_types
from packager.import_.importer import importer_of, suggest_flags
from packager.import_.inputs import (
    UNNAMED,
    Bindings,
    Shape,
    declared_shape,
    dimension_names,
    each_combination,
    fed_inputs,
)
from packager.import_.model_file import opsets_of, qualified, read_model
from packager.import_.open_axes import OpenAxes, Span
from packager.import_.refusals import Cause, OpenShape, describe
from packager.import_.suggestions import Importer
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
    open_dimensions: tuple[str, ...]  # those with a name, for --dim
    flags: str | None  # that would give a size or a range to all that are left open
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
    return qualified(node.op_type, node.domain)


def _refusals(
    model: onnx.ModelProto, path: Path, bindings: Bindings
) -> tuple[list[str], str | None]:
    """And the flags for what is left open."""
    importer = importer_of(model, path)
    found = _causes(importer, bindings)
    if (open_ := next((each for each in found if isinstance(each, OpenShape)), None)) is None:
        return describe(found), None
    axes = OpenAxes(open_.shapes, bindings)
    suggestion = suggest_flags(model, path, bindings, open_, found)
    # Without shapes, only the names of operators were judged.
    if suggestion.causes is not None:
        found += [cause for cause in suggestion.causes if cause not in found]
    else:
        # A refusal that comes word for word with two sizes is one that no choice of sizes avoids.
        first, second = (axes.bind(dict.fromkeys(axes.axes, Span(n, n))) for n in _TRIAL_SIZES)
        if suspects := [cause for cause in _causes(importer, first) if cause not in found]:
            again = _causes(importer, second)
            found += [cause for cause in suspects if cause in again]
    return describe([each for each in found if not isinstance(each, OpenShape)]), suggestion.flags


def _causes(importer: Importer, bindings: Bindings) -> list[Cause]:
    try:
        return list(importer(bindings)[1])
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
    path: str | os.PathLike[str],
    bindings: Bindings | None = None,
    dim: Mapping[str, int | str | Sequence[int]] | None = None,
    *,
    refusals: bool = True,
    tensors: bool = False,
) -> Survey:
    """Finding the `refusals` and `flags` takes imports, which read the weights."""
    model = read_model(path)
    inputs = tuple(map(_declared, fed_inputs(model.graph)))
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    given = bindings or Bindings()
    combinations = each_combination(dim or {}) if refusals else ()
    verdicts = [_refusals(model, Path(path), replace(given, dim=each)) for each in combinations]
    return Survey(
        opset=opsets_of(model.opset_import).get("", 0),
        inputs=inputs,
        outputs=tuple(map(_declared, model.graph.output)),
        open_dimensions=tuple(dimension_names([tensor.shape for tensor in inputs])),
        flags=verdicts[0][1] if verdicts else None,
        operators=dict(Counter(map(_operator, nested_nodes(nodes)))),
        refusals=tuple(dict.fromkeys(text for texts, _ in verdicts for text in texts)),
        tensors=tuple(_inner_tensors(model)) if tensors else None,
    )
