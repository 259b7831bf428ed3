"""Reads a convolution's operands and attributes for a template."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from packager.ir.graph import Node
from packager.kernel.sums import MAX_UNBLOCKED_TERMS
from packager.topi.common.epilogue import Finish
from packager.topi.template import Template
from packager.topi.window import WindowAxis, window_axes

CHANNELS = 1  # the axis
FEW_CHANNELS = 4  # up to here, NCHW reads as well as channels-last does
_WINDOW_ATTRIBUTES = ("strides", "dilations", "pads", "auto_pad", "ceil_mode")


def is_depthwise(conv: Node) -> bool:
    channels = {conv.operands[0].shape[CHANNELS], conv.output.shape[CHANNELS]}
    return channels == {conv.attrs.get("group", 1)}


def is_deep(conv: Node) -> bool:
    """Whether an output has too many terms for a template that does not block its sums."""
    return math.prod(conv.operands[1].shape[1:]) > MAX_UNBLOCKED_TERMS


def gemm_input_axes(conv: Node) -> dict[int, int]:
    """The `input_axes` of an implicit-GEMM template."""
    x = conv.operands[0]
    return {} if x.shape[CHANNELS] <= FEW_CHANNELS and "to" not in conv.attrs else {0: CHANNELS}


def window_of(template: Template[Any], kernel_shape: Sequence[int]) -> tuple[WindowAxis, ...]:
    """Of a pooling too."""
    attrs = {name: value for name, value in template.attrs.items() if name in _WINDOW_ATTRIBUTES}
    return window_axes(template.view(0).shape[2:], kernel_shape, **attrs)


def conv_flops(template: Template[Any]) -> int:
    return 2 * template.stage.outputs[0].size * math.prod(template.view(1).shape[1:])


def adding_bias(template: Template[Any]) -> Finish:
    bias = template.optional(2)
    return lambda raw, i: raw + bias[i[CHANNELS]] if bias else raw
