"""Convolution and pooling as the templates see them: always in two dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.ir.graph import Node
from packager.kernel.builder import Kernel
from packager.kernel.expr import Index
from packager.kernel.memory import View
from packager.target import Target
from packager.topi.common.convolution import CHANNELS, adding_bias, is_depthwise, window_of
from packager.topi.cpu.epilogue import Epilogue
from packager.topi.template import Template
from packager.topi.window import WindowAxis

_TILE = 16  # outputs, about
_MAX_UNROLLED_TAPS = 1 << 17  # a longer window would take minutes to compile


@dataclass(frozen=True)
class Image:
    source: View  # batch, channel, row, column
    down: WindowAxis  # the height
    along: WindowAxis  # the width
    is_flat: bool  # one-dimensional in the model, and given a single row here

    @staticmethod
    def of(template: Template[Any], kernel_shape: Sequence[int]) -> Image:
        x, window = template.view(0), window_of(template, kernel_shape)
        if len(window) == 2:
            return Image(x, *window, is_flat=False)
        shape, strides = (*x.shape[:2], 1, x.shape[2]), (*x.strides[:2], 0, x.strides[2])
        return Image(View(x.buffer, shape, strides), WindowAxis(1), window[0], is_flat=True)

    @property
    def batch(self) -> int:
        return self.source.shape[0]

    @property
    def channels(self) -> int:
        return self.source.shape[1]

    @property
    def outputs(self) -> int:
        """In each channel."""
        return self.batch * self.down.steps * self.along.steps

    def outgrows(self, target: Target, filters: int) -> bool:
        """Whether the input and output together overflow the core's caches."""
        floats = math.prod(self.source.shape) + self.outputs * filters
        return sizes.typical(floats) * DType.FLOAT32.size > target.l2_bytes

    def position(self, n: Index, channel: Index, row: Index, column: Index) -> tuple[Index, ...]:
        """In the operator's output."""
        return (n, channel, column) if self.is_flat else (n, channel, row, column)


def is_float_image(node: Node) -> bool:
    return _unrolled_taps(node) <= _MAX_UNROLLED_TAPS and all(
        t.dtype is DType.FLOAT32
        and len(t.shape) in (3, 4)
        and t.type.size
        and not sizes.is_ranged(t.shape[CHANNELS])
        and all(sizes.lower(extent) > 0 for extent in t.shape[2:])
        for t in (node.operands[0], node.output)
    )


def _unrolled_taps(node: Node) -> int:
    """About how many a template unrolls: a row of them for each output that meets padding."""
    attrs, is_conv = node.attrs, node.op == "Conv"
    taps = (node.operands[1].shape if is_conv else attrs.get("kernel_shape", [1]))[-1]
    stride, dilation = ((attrs.get(name) or [1])[-1] for name in ("strides", "dilations"))
    is_padded = any(attrs.get("pads", ())) or attrs.get("auto_pad", "").startswith("SAME")
    at_edges = (
        min(sizes.upper(node.output.shape[-1]), taps * min(dilation, _TILE) // stride)
        if is_padded
        else 0
    )
    is_gemm = is_conv and not is_depthwise(node)
    return int(taps * (at_edges + (1 if is_gemm else _TILE)))


def is_packable_conv(node: Node) -> bool:
    weights = node.operands[1] if node.op == "Conv" and is_float_image(node) else None
    return weights is not None and weights.data is not None and weights.dtype is DType.FLOAT32


def writes_planes(conv: Node) -> bool:
    """Whether the implicit-GEMM templates can also write a row-major (NCHW) output."""
    # A kernel of one tap may run its tiles on from one row of the image to the next.
    return min(math.prod(conv.operands[1].shape[2:]), sizes.upper(conv.output.shape[-1])) > 1


def conv_epilogue(k: Kernel, template: Template[Any]) -> Epilogue:
    return Epilogue(k, template.workload, CHANNELS, adding_bias(template))
