"""Exposes the matmuls inside Einsum, ConvTranspose, DeformConv, LSTM, GRU and RNN.

As MatMul nodes they get a template, which the operators' own definitions do not.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from string import ascii_letters

import numpy as np

from packager.backends import Device
from packager.ir.graph import Graph, Node, Value
from packager.ir.sizes import is_ranged, lower, typical
from packager.passes.replacement import Replacement
from packager.topi.operators.convolution import OVERLAP_ADD, transposed_window
from packager.topi.operators.deformed import DEFORMED_PATCHES
from packager.topi.operators.einsum import Labels, parse_equation
from packager.topi.window import WindowAxis

_MAX_FACTORS = 64  # of an Einsum whose order is searched for
_WIDE_GROUP = 8  # filters: fewer leave most of a vector's lanes idle
_DEEP = 1024  # from here, patches need the cache blocking that only a MatMul has
_MANY_PIXELS = 256  # with fewer, too many of a convolution's tiles meet its padding


@dataclass(frozen=True, eq=False)
class _Factor:
    value: Value
    labels: Labels


def _summed(new: Replacement, factors: Sequence[_Factor], labels: Labels) -> _Factor:
    """The product of `factors`, summed over all axes but `labels`."""
    first = factors[0]
    if len(factors) == 1 and first.labels == labels:
        return first
    if len(factors) == 1 and sorted(first.labels) == sorted(labels):
        order = tuple(map(first.labels.index, labels))
        return _Factor(new.add("Transpose", first.value, perm=order), labels)
    used = dict.fromkeys(label for factor in factors for label in factor.labels)
    letters = dict(zip(used, ascii_letters, strict=False))
    *left, right = ("".join(letters[n] for n in t) for t in (*(f.labels for f in factors), labels))
    values = [factor.value for factor in factors]
    return _Factor(new.add("Einsum", *values, equation=f"{','.join(left)}->{right}"), labels)


def _contracted(
    new: Replacement, a: _Factor, b: _Factor, kept: Labels, extents: Mapping[str, int]
) -> _Factor:
    if a.value.data is not None and b.value.data is None:
        a, b = b, a  # a constant is packed only on the right
    both = [label for label in dict.fromkeys(a.labels) if label in b.labels]
    batch, depth = ([n for n in both if (n in kept) == stays] for stays in (True, False))
    rows, columns = (
        [n for n in dict.fromkeys(factor.labels) if n in kept and n not in both]
        for factor in (a, b)
    )
    if not depth or not (rows or columns):
        return _summed(new, [a, b], kept)

    def matrices(factor: _Factor, down: Sequence[str], across: Sequence[str]) -> Value:
        ordered = _summed(new, [factor], (*batch, *down, *across)).value
        sizes = (math.prod(extents[label] for label in group) for group in (down, across))
        return new.reshape(ordered, *(extents[label] for label in batch), *sizes)

    product = new.add("MatMul", matrices(a, rows, depth), matrices(b, depth, columns))
    labels = (*batch, *rows, *columns)
    return _Factor(new.reshape(product, *(extents[label] for label in labels)), labels)


def _decompose_einsum(node: Node, _device: Device) -> list[Node]:
    """Two factors at a time, always those with the smallest product."""
    if len(node.operands) > _MAX_FACTORS:
        return [node]
    new = Replacement(node)
    equation = parse_equation(node.attrs["equation"], [value.shape for value in node.operands])
    extents = equation.extents
    output = tuple(label for label in equation.output if extents[label] != 1)
    factors = []
    for value, labels in zip(node.operands, equation.inputs, strict=True):
        # Without the axes of one element, nothing broadcasts any more.
        long = tuple(label for label, n in zip(labels, value.shape, strict=True) if n != 1)
        factors.append(_Factor(new.reshape(value, *(extents[label] for label in long)), long))

    def kept(pair: Sequence[_Factor]) -> Labels:
        later = [label for factor in factors if factor not in pair for label in factor.labels]
        own = {label for factor in pair for label in factor.labels}
        return tuple(label for label in dict.fromkeys((*output, *later)) if label in own)

    while len(factors) > 1:
        pairs = itertools.combinations(factors, 2)
        pair = min(
            pairs, key=lambda pair: typical(math.prod(extents[label] for label in kept(pair)))
        )
        product = _contracted(new, *pair, kept(pair), extents)
        factors = [product, *(factor for factor in factors if factor not in pair)]
    return new.finish(_summed(new, factors, output).value)


def _as_convolution(node: Node, window: Sequence[WindowAxis]) -> Node | None:
    """With no stride, a ConvTranspose is a Conv of the mirrored weights."""
    (x, w, *bias), groups = node.operands, node.attrs.get("group", 1)
    ends = [axis.before for axis in window] + [axis.after for axis in window]
    pads = tuple(axis.span - 1 - end for axis, end in zip((*window, *window), ends, strict=True))
    if (
        w.data is None
        or {axis.stride for axis in window} != {1}
        or is_ranged(pads)
        or min(pads) < 0
    ):
        return None
    by_group = np.flip(w.data, tuple(range(2, w.data.ndim))).reshape(groups, -1, *w.shape[1:])
    mirrored = by_group.swapaxes(1, 2).reshape(groups * w.shape[1], -1, *w.shape[2:])
    inputs = (x, Value.constant(w.name, np.ascontiguousarray(mirrored)), *bias)
    attrs = {"group": groups, "pads": pads, "dilations": tuple(axis.dilation for axis in window)}
    return replace(node, op="Conv", inputs=inputs, attrs=attrs)


def _phase_runs(axis: WindowAxis) -> list[range]:
    """The remainders of an output's position by the stride, by how many taps land on them."""
    longer = axis.taps % axis.stride
    runs = range(longer), range(longer, min(axis.stride, axis.taps))
    return [run for run in runs if run]


def _phase_patches(
    new: Replacement, window: Sequence[WindowAxis], runs: Sequence[range]
) -> tuple[Value, tuple[WindowAxis, ...]]:
    """A Conv that sums all taps of these phases, and the window that interleaves its results."""
    (x, w), groups = new.original.operands[:2], new.original.attrs.get("group", 1)
    assert w.data is not None
    picks = ([slice(n, None, a.stride) for n in run] for a, run in zip(window, runs, strict=True))
    by_phase = [w.data[:, :, *phase] for phase in itertools.product(*picks)]
    taps = by_phase[0].shape[2:]
    mirrored = np.flip(np.concatenate(by_phase, 1), tuple(range(2, len(w.shape))))
    by_group = mirrored.reshape(groups, w.shape[0] // groups, -1, *taps).swapaxes(1, 2)
    weights = Value.constant(w.name, np.ascontiguousarray(np.concatenate(by_group)))
    patches = new.add("Conv", x, weights, group=groups, pads=tuple(n - 1 for n in taps) * 2)
    return patches, tuple(
        replace(axis, taps=len(run), before=axis.before - run.start, steps=steps)
        for axis, run, steps in zip(window, runs, patches.shape[2:], strict=True)
    )


def _suits_phases(node: Node, window: Sequence[WindowAxis]) -> bool:
    """Then overlapping patches never reach memory, and Winograd's algorithm can apply."""
    x, w = node.operands[:2]
    return (
        w.data is not None
        and all(axis.dilation == 1 and lower(axis.steps) > 0 for axis in window)
        and any(axis.taps > axis.stride for axis in window)
        and typical(w.shape[1]) >= _WIDE_GROUP
        and typical(math.prod(x.shape[2:])) >= _MANY_PIXELS
    )


def _channels_last(new: Replacement, x: Value) -> Value:
    return new.add("Transpose", x, perm=(0, *range(2, len(x.shape)), 1))


def _channels_first(new: Replacement, x: Value) -> Value:
    return new.add("Transpose", x, perm=(0, len(x.shape) - 1, *range(1, len(x.shape) - 1)))


def _decompose_conv_transpose(node: Node, device: Device) -> list[Node]:
    new, attrs = Replacement(node), dict(node.attrs)
    x, w, *bias = node.operands
    groups = attrs.pop("group", 1)
    attrs.pop("kernel_shape", None)
    channels, width, *taps = w.shape
    window = tuple(transposed_window(x.shape[2:], taps, **attrs))
    # The patches of all taps would be many times a volume's size, or a group's matmul too thin.
    prefers_conv = device.backend.prefers_convolutions and (groups > 1 or len(taps) > 2)
    if prefers_conv and (conv := _as_convolution(node, window)):
        return [conv]
    parts: list[tuple[Value, tuple[WindowAxis, ...]]]
    if device.backend.prefers_convolutions and _suits_phases(node, window):
        each = itertools.product(*map(_phase_runs, window))
        parts = [_phase_patches(new, window, runs) for runs in each]
    elif groups == 1:
        pixels, weights = _channels_last(new, x), _channels_last(new, w)
        product = new.add("MatMul", pixels, new.reshape(weights, channels, -1))
        parts = [(_channels_first(new, product), window)]
    elif device.backend.prefers_convolutions and typical(width) >= _WIDE_GROUP:
        by_group = new.reshape(w, groups, channels // groups, width, -1)
        by_tap = new.add("Transpose", by_group, perm=(0, 3, 2, 1))
        weights = new.reshape(by_tap, -1, channels // groups, *[1] * len(taps))
        parts = [(new.add("Conv", x, weights, group=groups), window)]
    else:
        return [node]
    patches, windows = zip(*parts, strict=True)
    attrs = {"windows": windows, "group": groups}
    return [*new.nodes, replace(node, op=OVERLAP_ADD, inputs=(*patches, *bias), attrs=attrs)]


def _decompose_deform_conv(node: Node, device: Device) -> list[Node]:
    new, attrs = Replacement(node), dict(node.attrs)
    x, w, offset, bias, mask = (*node.inputs, None, None)[:5]
    assert x and w
    (batch, filters), groups = node.output.shape[:2], attrs.pop("group", 1)
    # Each part of the channels is within one offset group, and one group of the convolution.
    parts, depth = math.lcm(groups, attrs.get("offset_group", 1)), math.prod(w.shape[1:])
    attrs |= {"kernel_shape": w.shape[2:], "parts": parts}
    patches = new.add(DEFORMED_PATCHES, x, offset, mask, **attrs)
    by_part = new.reshape(w, filters, parts // groups, x.shape[1] // parts, -1)
    by_tap = new.add("Transpose", by_part, perm=(0, 1, 3, 2))
    if device.backend.prefers_convolutions and w.data is not None and w.dtype is patches.dtype:
        if groups == 1 and depth >= _DEEP:
            weights = new.add("Transpose", new.reshape(by_tap, filters, depth))
            product = new.add("MatMul", _channels_last(new, patches), weights)
            product = new.add("Add", product, bias) if bias else product
            return new.giving(_channels_first(new, product))
        weights = new.reshape(by_tap, filters, depth, *[1] * len(w.shape[2:]))
        return new.giving(new.add("Conv", patches, weights, *filter(None, [bias]), group=groups))
    weights = new.reshape(by_tap, groups, filters // groups, depth)
    result = new.add("MatMul", weights, new.reshape(patches, batch, groups, depth, -1))
    if bias is not None:
        result = new.add("Add", result, new.reshape(bias, groups, filters // groups, 1))
    return new.finish(result)


def _project_input(node: Node, _device: Device) -> list[Node]:
    """The input's share of the gates does not depend on the previous time step."""
    new = Replacement(node)
    x, w, *others = node.inputs
    if w is None:
        return [node]
    weights = new.add("Transpose", new.reshape(w, -1, w.shape[-1]))
    projected = new.add("MatMul", x, weights)
    return [*new.nodes, replace(node, inputs=(projected, None, *others))]


_DECOMPOSITIONS: Mapping[str, Callable[[Node, Device], list[Node]]] = {
    "Einsum": _decompose_einsum,
    "ConvTranspose": _decompose_conv_transpose,
    "DeformConv": _decompose_deform_conv,
    **dict.fromkeys(("LSTM", "GRU", "RNN"), _project_input),
}


def _decompose(node: Node, device: Device) -> list[Node]:
    if node.op not in _DECOMPOSITIONS or not all(
        v.type.size for v in (*node.operands, *node.outputs)
    ):
        return [node]
    return _DECOMPOSITIONS[node.op](node, device)


def expose_products(graph: Graph, device: Device) -> Graph:
    return graph.rewritten(part for node in graph.nodes for part in _decompose(node, device))
