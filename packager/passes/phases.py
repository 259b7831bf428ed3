"""Turns a large strided convolution of few channels into one that Winograd's algorithm takes.

Each 2×2 block of pixels becomes one pixel with four times the channels, so ResNet's 7×7 stem
with a stride of 2 becomes a 4×4 convolution with a stride of 1.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from packager.ir import sizes
from packager.ir.graph import Node, Value
from packager.topi.registry import infer
from packager.topi.window import window_axes

_STRIDE = 2
# Smaller kernels gain too little, and with more channels the weights would grow for nothing.
_TAPS, _MAX_CHANNELS = (7, 8), 8
_MIN_FILTERS, _MIN_PIXELS = 24, 256  # to repay the copy and the transforms


def split_phases(conv: Node) -> list[Node] | None:
    """The nodes that compute the same, the last being the new convolution; None if not worth it."""
    (x, weights), attrs = conv.operands[:2], conv.attrs
    filters, channels, *taps = weights.shape
    if (
        tuple(attrs.get("strides") or ()) != (_STRIDE, _STRIDE)
        or set(attrs.get("dilations") or (1,)) != {1}
        or not set(taps) <= set(_TAPS)
        or channels > _MAX_CHANNELS
        or filters < _MIN_FILTERS
        or sizes.typical(conv.output.type.size) < filters * _MIN_PIXELS
    ):
        return None
    assert weights.data is not None
    geometry = {name: attrs[name] for name in ("strides", "pads", "auto_pad") if name in attrs}
    window = window_axes(x.shape[2:], taps, **geometry)
    if any(axis.extent % _STRIDE for axis in window):
        return None
    # Zero taps in front bring the first tap to the start of a block.
    lead = [axis.before % _STRIDE for axis in window]
    margins = [(zeros, (zeros + n) % _STRIDE) for zeros, n in zip(lead, taps, strict=True)]
    padded = np.pad(weights.data, [(0, 0), (0, 0), *margins])
    down, along = (n // _STRIDE for n in padded.shape[2:])
    blocks = padded.reshape(filters, channels, down, _STRIDE, along, _STRIDE)
    split = blocks.transpose(0, 1, 3, 5, 2, 4).reshape(filters, -1, down, along)
    before = [-(-axis.before // _STRIDE) for axis in window]
    after = [
        axis.steps + n - 1 - axis.extent // _STRIDE - first
        for axis, n, first in zip(window, (down, along), before, strict=True)
    ]
    if sizes.is_ranged(after) or min(after) < 0:
        return None
    gather = Node("SpaceToDepth", conv.name, (x,), (), {"blocksize": _STRIDE, "mode": "CRD"})
    gather = replace(gather, outputs=(Value(f"{x.name} phases", infer(gather)[0]),))
    inputs = (gather.output, Value.constant(weights.name, split), *conv.inputs[2:])
    true_taps = tuple(i for zeros, n in zip(lead, taps, strict=True) for i in (zeros, zeros + n))
    split_attrs = {"pads": (*before, *after), "phase_taps": true_taps}
    return [gather, replace(conv, inputs=inputs, attrs=split_attrs)]
