"""Differences that come of a near-tie, which two right results may break either way.

A discontinuous operator turns rounding error into a whole step. So onnxruntime runs again, with the
operands of such operators perturbed by no more than the tolerance. An element is excused only if
one of those runs gives the bundle's value.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper

from packager.runtime.signature import is_integral
from packager.support.tolerance import Accuracy, error_scales

QUANTISERS = ("QuantizeLinear", "DynamicQuantizeLinear")
_RANKING = ("TopK", "ArgMax", "ArgMin")
_STEPPING = ("Round", "Floor", "Ceil", "Sign", "Hardmax", *_RANKING, *QUANTISERS)
_COMPARING = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_INTEGERS = [code for name, code in TensorProto.DataType.items() if "INT" in name]
# Times the tolerance, and then clipped to it: from all of it everywhere, down to about an ulp.
_NOISE_LEVELS = (1e9, *(2.0**-octaves for octaves in range(-2, 14)))
_NOISE, _PERTURBED = "/packager.noise", "/packager.perturbed"

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Ranking:
    """A TopK, an ArgMax or an ArgMin."""

    operand: str
    axis: int
    sign: int  # -1 if the least come first


def rankings(graph: onnx.GraphProto) -> dict[str, Ranking]:
    """By the tensor of indices."""
    found = {}
    for node in (each for each in graph.node if each.op_type in _RANKING):
        attrs = {each.name: each.i for each in node.attribute}
        axis = attrs.get("axis", -1 if node.op_type == "TopK" else 0)
        is_descending = attrs.get("largest", node.op_type != "ArgMin")
        found[node.output[-1]] = Ranking(node.input[0], axis, 1 if is_descending else -1)
    return found


def stepped_operands(graph: onnx.GraphProto, computed: Collection[str]) -> list[str]:
    """Those of the `computed` tensors that a discontinuous operator reads."""
    names = (node.input[slot] for node in graph.node for slot in _stepped_slots(node))
    return [name for name in dict.fromkeys(names) if name in computed]


def _stepped_slots(node: onnx.NodeProto) -> range:
    truncates = node.op_type == "Cast" and any(
        each.name == "to" and each.i in _INTEGERS for each in node.attribute
    )
    return range(2 if node.op_type in _COMPARING else truncates or node.op_type in _STEPPING)


def add_noise_inputs(graph: onnx.GraphProto, operands: Arrays) -> dict[str, np.ndarray]:
    """An input for each operand, added where a discontinuous operator reads it. Returns zeros."""
    for position, node in reversed(list(enumerate(graph.node))):
        for slot in _stepped_slots(node):
            if (name := node.input[slot]) in operands:
                node.input[slot] = total = f"{name}{_PERTURBED}{position}.{slot}"
                graph.node.insert(position, helper.make_node("Add", [name, name + _NOISE], [total]))
    for name, array in operands.items():
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        graph.input.append(helper.make_tensor_value_info(name + _NOISE, code, array.shape))
    return {name + _NOISE: np.zeros_like(array) for name, array in operands.items()}


def inexact(operands: Arrays) -> dict[str, np.ndarray]:
    """Whole numbers throughout, such as a mask or indices, hold no rounding error."""
    floats = {name: array for name, array in operands.items() if array.dtype.kind == "f"}
    return {name: array for name, array in floats.items() if (array != np.rint(array)).any()}


def noises(
    operands: Arrays, accuracy: Accuracy, choices: Mapping[Ranking, np.ndarray]
) -> Iterator[Arrays]:
    """Feeds for the noise inputs. `choices` holds the indices that the bundle ranked first."""
    rng = np.random.default_rng(0)
    bounds = {n: accuracy.tolerance * error_scales(a, accuracy) for n, a in operands.items()}

    def feed(noise: Arrays, sign: int = 1) -> Arrays:
        return {
            name + _NOISE: np.asarray(
                sign * np.clip(each, -bounds[name], bounds[name]), operands[name].dtype
            )
            for name, each in noise.items()
        }

    # Chance would never find the bundle's order of many tied values.
    if known := {r: indices for r, indices in choices.items() if r.operand in operands}:
        yield feed({r.operand: _favouring(r, operands[r.operand], i) for r, i in known.items()})
    for level in _NOISE_LEVELS:
        noise = {n: b * level * rng.uniform(-1, 1, b.shape) for n, b in bounds.items()}
        yield from (feed(noise), feed(noise, -1))  # one of the two crosses a near-tie


def _favouring(ranking: Ranking, operand: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """About the least noise that ranks these elements first, in this order."""
    scores = ranking.sign * np.moveaxis(operand, ranking.axis, -1)
    if indices.ndim < operand.ndim:
        indices = np.expand_dims(indices, ranking.axis)
    last_first = np.moveaxis(indices, ranking.axis, -1)[..., ::-1].clip(0, scores.shape[-1] - 1)
    chosen, noise = np.take_along_axis(scores, last_first, -1), np.zeros(scores.shape)
    np.put_along_axis(scores, last_first, -np.inf, -1)
    wanted = np.maximum.accumulate(np.maximum(chosen, scores.max(-1, keepdims=True)), -1)
    with np.errstate(all="ignore"):
        # Three ulps apart, values stay distinct even past a power of two.
        margins = np.cumsum(np.nan_to_num(3 * np.spacing(np.abs(wanted))), -1)
        np.put_along_axis(noise, last_first, np.nan_to_num(wanted - chosen + margins), -1)
    return ranking.sign * np.moveaxis(noise, -1, ranking.axis)


def break_ties(
    actual: Arrays, expected: Arrays, runs: Iterator[Arrays], accuracy: Accuracy
) -> dict[str, np.ndarray]:
    """`expected`, with the bundle's value for each element that one of the `runs` gives it."""
    matchers = {name: _matcher(actual[name], each, accuracy) for name, each in expected.items()}
    wrong = {name: ~matchers[name](each) for name, each in expected.items()}
    left = dict(wrong)
    for run in runs:
        for name in (name for name in left if run[name].shape == left[name].shape):
            left[name] = left[name] & ~matchers[name](run[name])
        if not any(each.any() for each in left.values()):
            break
    return {n: np.where(wrong[n] & ~left[n], actual[n], each) for n, each in expected.items()}


def _matcher(
    actual: np.ndarray, expected: np.ndarray, accuracy: Accuracy
) -> Callable[[np.ndarray], np.ndarray]:
    if is_integral(expected.dtype):
        return lambda other: np.asarray(actual == other)
    ours, allowed = actual.astype(np.float64), accuracy.tolerance * error_scales(expected, accuracy)
    return lambda other: np.isclose(ours, other.astype(np.float64), 0, allowed, equal_nan=True)
