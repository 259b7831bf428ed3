"""Finds the first layer at which a bundle diverges from its model, by running it step by step."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from packager.commands.checking.comparison import Difference, compare
from packager.commands.checking.reference import names_read, reference_outputs, varying_tensors
from packager.commands.checking.ties import QUANTISERS
from packager.commands.running.cases import Case, specs_of
from packager.errors import PackagerError
from packager.import_.model_file import read_model
from packager.runtime.manifest import COPY_AGAIN, GRAPH_FILE
from packager.runtime.model import Model, read_arena, run_steps
from packager.runtime.signature import tensor_info
from packager.support.tolerance import Accuracy

_MOST_TIES = 0.01  # of a tensor's elements


@dataclass(frozen=True)
class _Layer:
    name: str  # of its first output, if the model gives it none
    op: str


@dataclass(frozen=True)
class Divergence:
    tensor: str  # the first of the model's that is wrong
    difference: Difference
    layers: Sequence[_Layer]  # from the last tensors that are right up to it
    node: int | None  # of graph.json: the last that writes it
    is_quantiser_step: bool  # a few of its values were rounded the other way, and that is all


def first_divergence(
    path: Path,
    model: Model,
    case: Case,
    wrong_outputs: Mapping[str, Difference],
    accuracy: Accuracy,
    is_widened: bool,
) -> Divergence:
    graph = read_model(path).graph
    # A wrong tensor is to blame only if a wrong output depends on it.
    upstream = {
        name for node in _nodes_before(graph, wrong_outputs, case.feed) for name in node.output
    }
    tensors = [tensor for tensor in case.variant["tensors"] if tensor["name"] in upstream]
    names = [tensor["name"] for tensor in tensors]
    constants, feed = case.variant["constants"], case.feed
    expected = reference_outputs(path, feed, names, constants, is_widened) if names else {}
    right: set[str] = set()
    (name, difference), node = next(iter(wrong_outputs.items())), None
    is_step = False
    for tensor, actual in inner_tensors(model, case, tensors):
        wanted = expected[tensor["name"]]
        if actual.dtype.kind not in "biu" and wanted.dtype.kind not in "biu":
            # A bundle may store a tensor in a narrower or a wider type than the model's.
            with np.errstate(over="ignore"):
                actual = actual.astype(wanted.dtype, copy=False)
        if (found := compare(actual, wanted, accuracy)).fault:
            name, difference, node = tensor["name"], found, tensor["node"]
            is_step = _is_one_step(actual, wanted)
            break
        right.add(tensor["name"])
    layers = _layers(graph, name, right, case.feed)
    quantises = any(each.op in QUANTISERS or each.op.startswith("QLinear") for each in layers)
    return Divergence(name, difference, layers, node, is_step and quantises)


def _is_one_step(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Whether few values differ, each by one level. Dequantised ones have levels too."""
    if actual.shape != expected.shape:
        return False
    levels = expected.astype(np.float64)
    with np.errstate(all="ignore"):
        step = 1 if expected.dtype.kind in "iu" else np.diff(np.unique(levels)).min(initial=np.inf)
        steps = np.rint(np.abs(actual.astype(np.float64) - levels) / step)
    return bool(steps.max() == 1 and steps.sum() <= max(1, _MOST_TIES * steps.size))


def inner_tensors(
    model: Model, case: Case, tensors: Sequence[Mapping[str, Any]]
) -> Iterator[tuple[Mapping[str, Any], np.ndarray]]:
    """Each of these `tensors` of graph.json, read as soon as the bundle has computed it."""
    out = {
        info.name: np.zeros(info.shape, info.dtype) for info in specs_of(case.variant, "outputs")
    }
    done = 0
    for tensor in tensors:
        if done <= tensor["node"]:
            run_steps(model, case.feed, out, range(done, tensor["node"] + 1))
            done = tensor["node"] + 1
        info = tensor_info(tensor)
        strides = [stride * info.dtype.itemsize for stride in tensor["strides"]]
        try:
            buffer = case.variant["buffers"][tensor["buffer"]]
            if buffer["region"] == "arena":
                memory = read_arena(model, buffer["offset"], buffer["bytes"])
            else:
                memory = out[buffer["name"]].tobytes()
            array = np.ndarray(info.shape, info.dtype, memory, tensor["offset"], strides)
        except (LookupError, TypeError, ValueError):
            raise PackagerError(
                f'{GRAPH_FILE} is damaged: "tensors" is invalid{COPY_AGAIN}'
            ) from None
        yield tensor, array


def _nodes_before(
    graph: onnx.GraphProto, names: Collection[str], known: Collection[str]
) -> list[onnx.NodeProto]:
    """What computes these tensors from the known ones, in the model's order."""
    producers = {name: n for n, node in enumerate(graph.node) for name in node.output if name}
    pending, found = list(names), set()
    while pending:
        if (number := producers.get(pending.pop())) is not None and number not in found:
            found.add(number)
            pending += (name for name in names_read(graph.node[number]) if name not in known)
    return [graph.node[number] for number in sorted(found)]


def _layers(
    graph: onnx.GraphProto, name: str, right: Collection[str], inputs: Collection[str]
) -> list[_Layer]:
    """Those that work on data. The others make weights and shapes, and were folded."""
    data = varying_tensors(graph, inputs)
    constants = {made for node in graph.node for made in node.output} - data
    nodes = _nodes_before(graph, [name], constants.union(right, inputs))
    return [_Layer(node.name or node.output[0], node.op_type) for node in nodes]
