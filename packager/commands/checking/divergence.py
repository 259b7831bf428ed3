"""Finds the first layer at which a bundle diverges from its model, by running it step by step."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from packager.commands.checking.case_reference import CaseReference
from packager.commands.checking.comparison import Difference, compare
from packager.commands.checking.distances import distances
from packager.commands.checking.labels import add_elements
from packager.commands.checking.slices import names_read, varying_tensors
from packager.commands.checking.ties import QUANTISERS
from packager.commands.running.cases import Case, specs_of
from packager.errors import PackagerError
from packager.import_.model_file import read_model
from packager.runtime.manifest import COPY_AGAIN, GRAPH_FILE
from packager.runtime.model import Model, read_arena, run_steps
from packager.runtime.signature import buffer_elements, is_integral, tensor_info
from packager.support.history import replay
from packager.support.tolerance import Accuracy

_MOST_TIES = 0.01  # of a tensor's elements
_MANY = 1024  # elements, whose distance from the float model is seldom large by chance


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


@dataclass(frozen=True)
class _Compared:
    name: str
    node: int
    actual: np.ndarray
    difference: Difference
    is_step: bool


def first_divergence(
    path: Path,
    model: Model,
    case: Case,
    wrong_outputs: Mapping[str, Difference],
    accuracy: Accuracy,
    is_widened: bool,
    is_by_distance: bool,
) -> Divergence:
    graph = read_model(path).graph
    add_elements(graph, list(wrong_outputs))
    # A wrong tensor is to blame only if a wrong output depends on it.
    upstream = {
        name for node in _nodes_before(graph, wrong_outputs, case.feed) for name in node.output
    }
    tensors = [tensor for tensor in case.variant["tensors"] if tensor["name"] in upstream]
    compared = _compared(path, model, case, tensors, accuracy, is_widened)
    if is_by_distance:
        compared = _judged_by_distance(path, case, list(compared), is_widened)
    right: set[str] = set()
    (name, difference), node = next(iter(wrong_outputs.items())), None
    is_step = False
    for each in compared:
        if each.difference.fault:
            name, difference, node, is_step = each.name, each.difference, each.node, each.is_step
            break
        right.add(each.name)
    layers = _layers(graph, name, right, case.feed)
    quantises = any(each.op in QUANTISERS or each.op.startswith("QLinear") for each in layers)
    return Divergence(name, difference, layers, node, is_step and quantises)


def _compared(
    path: Path,
    model: Model,
    case: Case,
    tensors: Sequence[Mapping[str, Any]],
    accuracy: Accuracy,
    is_widened: bool,
) -> Iterator[_Compared]:
    names = [tensor["name"] for tensor in tensors]
    expected = CaseReference(path, case, names, is_widened).outputs(case) if names else {}
    for tensor, actual in inner_tensors(model, case, tensors):
        wanted = expected[tensor["name"]]
        if not is_integral(actual.dtype) and not is_integral(wanted.dtype):
            # A bundle may store a tensor in a narrower or a wider type than the model's.
            with np.errstate(over="ignore"):
                actual = actual.astype(wanted.dtype, copy=False)
        difference = compare(actual, wanted, accuracy)
        is_step = bool(difference.fault) and _is_one_step(actual, wanted)
        yield _Compared(tensor["name"], tensor["node"], actual, difference, is_step)


def _judged_by_distance(
    path: Path, case: Case, compared: Sequence[_Compared], is_widened: bool
) -> Iterator[_Compared]:
    """So that the search passes over the layers that merely round another way."""
    noisy = {
        each.name: each.actual
        for each in compared
        if each.difference.fault and math.isfinite(each.difference.error)
    }
    found = {}
    if noisy:
        floats = CaseReference(path, case, list(noisy), is_widened, is_unrounded=True)
        found = distances(floats, case, noisy)
    for each in compared:
        difference = each.difference
        if distance := found.get(each.name):
            is_wrong = distance.is_far if each.actual.size >= _MANY else distance.is_beyond_chance
            difference = Difference(
                difference.error, difference.fault if is_wrong else None, distance.ratio
            )
        yield replace(each, difference=difference, is_step=False)


def _is_one_step(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Whether few values differ, each by one level. Dequantised ones have levels too."""
    if actual.shape != expected.shape:
        return False
    levels = expected.astype(np.float64)
    with np.errstate(all="ignore"):
        step = 1 if is_integral(expected.dtype) else np.diff(np.unique(levels)).min(initial=np.inf)
        steps = np.rint(np.abs(actual.astype(np.float64) - levels) / step)
    return bool(steps.max() == 1 and steps.sum() <= max(1, _MOST_TIES * steps.size))


def inner_tensors(
    model: Model, case: Case, tensors: Sequence[Mapping[str, Any]]
) -> Iterator[tuple[Mapping[str, Any], np.ndarray]]:
    """Each of these `tensors` of graph.json, read as soon as the bundle has computed it.

    Those in a state are left out, as only the library can reach that.
    """
    replay(model, case.history)
    out = {
        info.name: np.zeros(
            info.shape if info.max_elements is None else buffer_elements(info), info.dtype
        )
        for info in specs_of(case.variant, "outputs")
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
            if buffer["region"] in ("state", "next_state"):
                continue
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
