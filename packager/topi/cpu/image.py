"""Convolution and pooling as the templates see them: always a batch of 2-D images.

A 1-D input is an image of one row. A volume is an image for each plane of its output, whose window
also reaches into the neighbouring planes. The window's rows are numbered on through its planes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.ir.graph import Node, Value
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr, Index
from packager.kernel.memory import View
from packager.kernel.vectorize import Emitter
from packager.target import Target
from packager.topi.common.convolution import CHANNELS, adding_bias, is_depthwise, window_of
from packager.topi.cpu.dots import has_dot
from packager.topi.cpu.epilogue import Epilogue
from packager.topi.template import Template
from packager.topi.window import WindowAxis

_TILE = 16  # outputs, about
_MAX_UNROLLED_TAPS = 1 << 17  # a longer window would take minutes to compile


def image_axes(kernel_shape: Sequence[int]) -> tuple[int, ...]:
    """The spatial axes in the order planes, height, width, as far as there are any.

    A window that is long only in depth takes that as its height, which Winograd transforms.
    """
    is_temporal = tuple(kernel_shape[1:]) == (1, 1) and kernel_shape[0] > 1
    return (1, 0, 2) if is_temporal else tuple(range(len(kernel_shape)))


@dataclass(frozen=True)
class _Planes(View):
    """For each plane of a volume's output, the input's plane under the window's first tap."""

    deep: WindowAxis
    plane_stride: int

    def offset(self, position: Sequence[Index]) -> Expr:
        image, *inner = map(e.index, position)
        n, plane = image // self.deep.steps, image % self.deep.steps
        first: Expr = self.deep.source(plane, 0) * self.plane_stride
        return super().offset((n, *inner)) + first


@dataclass(frozen=True)
class Image:
    source: View  # image, channel, row, column
    deep: WindowAxis  # from plane to plane
    down: WindowAxis  # the height
    along: WindowAxis  # the width
    axes: tuple[int, ...]  # as `image_axes` gives them

    @staticmethod
    def of(template: Template[Any], kernel_shape: Sequence[int]) -> Image:
        x, axes = template.view(0), image_axes(kernel_shape)
        window = window_of(template, kernel_shape)
        deep, down, along = (WindowAxis(1), WindowAxis(1), *(window[n] for n in axes))[-3:]
        plane_stride, *inner = (0, 0, *(x.strides[2 + n] for n in axes))[-3:]
        shape = (x.shape[0] * deep.steps, x.shape[1], down.extent, along.extent)
        planes = _Planes(x.buffer, shape, (*x.strides[:2], *inner), deep, plane_stride)
        return Image(x if len(axes) == 2 else planes, deep, down, along, axes)

    @property
    def window(self) -> tuple[WindowAxis, ...]:
        return self.deep, self.down, self.along

    @property
    def window_rows(self) -> int:
        return self.deep.taps * self.down.taps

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
        elements = math.prod(self.source.shape) + self.outputs * filters
        return sizes.typical(elements) * self.source.buffer.dtype.size > target.l2_bytes

    def plane(self, n: Index) -> Expr:
        """Which of the output's planes an image is."""
        return e.index(n) % self.deep.steps

    def position(self, n: Index, channel: Index, row: Index, column: Index) -> tuple[Index, ...]:
        """In the operator's output."""
        if len(self.axes) < 3:
            return (n, channel, *(row, column)[-len(self.axes) :])
        place = (self.plane(n), row, column)
        return (e.index(n) // self.deep.steps, channel, *(place[axis] for axis in self.axes))

    def plane_offset(self, tap_plane: Index) -> Index:
        """What to add to an offset in `source`, for a later plane of the window."""
        stride = self.source.plane_stride if isinstance(self.source, _Planes) else 0
        return tap_plane * (self.deep.dilation * stride)

    def offset(self, n: Index, channel: Index, row: Index, tap_row: Index, column: Index) -> Expr:
        """Of an input column, in one row of the window of an output row."""
        tap_plane, tap = self._split(tap_row)
        at = (n, channel, self.down.source(row, tap), column)
        return self.source.offset(at) + self.plane_offset(tap_plane)

    def _split(self, tap_row: Index) -> tuple[Expr, ...]:
        if self.deep.taps == 1:
            return e.index(0), e.index(tap_row)
        return e.unravel(e.index(tap_row), (self.deep.taps, self.down.taps))

    def has_plane(self, n: Index, tap_plane: Index) -> Expr:
        """Whether a plane of the window is not padding."""
        return e.within(self.deep.source(self.plane(n), tap_plane), self.deep.extent)

    def has_row(self, n: Index, row: Expr, tap_row: Expr) -> Expr:
        tap_plane, tap = self._split(tap_row)
        return self.has_plane(n, tap_plane) & e.within(self.down.source(row, tap), self.down.extent)

    def spans(self, n: Index, row: Expr) -> list[tuple[Expr, Expr]]:
        """The first and the stop of the window's planes, and of its rows, that are not padding."""
        steps = ((self.deep, self.plane(n)), (self.down, row))
        return [axis.taps_between(step, 0, axis.extent) for axis, step in steps]

    def tap_rows(self, k: Kernel, n: Index, row: Expr, only: Expr | None = None) -> Iterator[Expr]:
        """Loop over the rows of the window that are not padding, or run just row `only` of them."""
        spans = self.spans(n, row)
        if only is not None:
            pairs = zip(spans, self._split(only), strict=True)
            spans = [(e.maximum(first, i), e.minimum(stop, i + 1)) for (first, stop), i in pairs]
        with k.loop(*spans[0][::-1]) as tap_plane, k.loop(*spans[1][::-1]) as tap:
            yield tap_plane * self.down.taps + tap


def is_float_image(node: Node) -> bool:
    return node.operands[0].dtype is node.output.dtype is DType.FLOAT32 and is_image(node)


def is_image(node: Node) -> bool:
    return _unrolled_taps(node) <= _MAX_UNROLLED_TAPS and all(
        len(t.shape) in (3, 4, 5)
        and t.type.size
        and not sizes.is_ranged(t.shape[CHANNELS])
        and all(_is_filled(extent, node.output) for extent in t.shape[2:])
        for t in (node.operands[0], node.output)
    )


def _is_filled(extent: int, output: Value) -> bool:
    """Whenever the kernel runs: a run skips a template that it has measured to have no output."""
    if sizes.lower(extent) > 0 or not sizes.measured_in(output.shape):
        return sizes.lower(extent) > 0
    return any(sizes.is_sure(n <= sizes.upper(n) * extent) for n in output.shape)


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
    return (
        node.op == "Conv" and is_image(node) and node.operands[1].data is not None and has_dot(node)
    )


def writes_planes(conv: Node) -> bool:
    """Whether the implicit-GEMM templates can also write a row-major (NCHW) output."""
    # A kernel of one tap may run its tiles on from one row of the image to the next.
    return min(math.prod(conv.operands[1].shape[2:]), sizes.upper(conv.output.shape[-1])) > 1


def padding_value(k: Kernel, conv: Template[Any]) -> Expr:
    """Of a convolution that has one: its input's zero point."""
    fill = conv.optional(3)
    assert fill is not None
    return Emitter.at(k).emit(fill[()])


def conv_epilogue(k: Kernel, template: Template[Any]) -> Epilogue:
    return Epilogue(k, template.workload, CHANNELS, adding_bias(template))
