"""Depthwise convolution: one filter for each channel."""

from __future__ import annotations

import itertools
import math
from functools import cached_property

import numpy as np

from packager.ir.graph import Node
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr
from packager.topi.common.convolution import CHANNELS, conv_flops, is_deep, is_depthwise
from packager.topi.cpu.dots import multiply_add_lanes
from packager.topi.cpu.epilogue import Epilogue
from packager.topi.cpu.image import Image, conv_epilogue, is_packable_conv, padding_value
from packager.topi.cpu.panels import PackedPanels, pack_panels
from packager.topi.cpu.sliding import SlidingTemplate, Strip
from packager.topi.template import Needs


class Depthwise(SlidingTemplate):
    algorithm = "depthwise"

    @classmethod
    def needs(cls, node: Node) -> Needs | None:
        applies = is_packable_conv(node) and is_depthwise(node) and not is_deep(node)
        return Needs(CHANNELS, {0: CHANNELS}, packed_input=1) if applies else None

    @cached_property
    def image(self) -> Image:
        return Image.of(self, self.view(1).shape[2:])

    @property
    def flops(self) -> int:
        return conv_flops(self)

    def pack(self, weights: np.ndarray) -> np.ndarray:
        return pack_panels(weights.reshape(len(weights), -1), self.target)

    def registers(self, columns: int) -> int:
        return columns + self.image.along.taps + 2

    def epilogue(self, k: Kernel) -> Epilogue:
        return conv_epilogue(k, self)

    def _panels(self, k: Kernel) -> PackedPanels:
        taps = self.image.window_rows * self.image.along.taps
        return PackedPanels(k, self.view(1).buffer, self.image.channels, taps)

    def prefetch_weights(self, k: Kernel, first: Expr, channels: int) -> None:
        panels = self._panels(k)
        line = k.target.cache_line // (k.target.panel * panels.buffer.dtype.size) or 1
        with k.loop(math.ceil(math.ceil(channels / k.target.panel) * panels.depth / line)) as n:
            k.prefetch(panels.buffer, panels.offset(0, first, n * line))

    def compute(self, k: Kernel, strip: Strip) -> list[Expr]:
        image, along, panels = self.image, self.image.along, self._panels(k)
        dtype, fill = (
            self.stage.outputs[0].dtype,
            padding_value(k, self) if self.optional(3) else None,
        )
        sums = [k.local(e.splat(e.const(0, dtype), k.lanes)) for _ in range(strip.run.size)]

        def weights_of(tap_row: Expr) -> list[Expr]:
            offsets = (
                panels.offset(0, strip.channel, tap_row * along.taps + n) for n in range(along.taps)
            )
            return [e.cast(k.load(panels.buffer, at, k.lanes), dtype) for at in offsets]

        def add(output: int, pixel: Expr, weight: Expr) -> None:
            x = e.splat(e.cast(pixel, dtype), k.lanes)
            k.set(sums[output], multiply_add_lanes(k.get(sums[output]), x, weight, k.target))

        for tap_row in strip.tap_rows():
            weights = weights_of(tap_row)
            for column, readers in strip.readers.items():
                pixel = strip.load(tap_row, column, fill)
                for output, tap in readers:
                    add(output, pixel, weights[tap])
            for tap, output in itertools.product(range(along.taps), range(strip.run.size)):
                if fill is not None and output not in strip.run.inside[tap]:
                    add(output, fill, weights[tap])
        if fill is not None:
            with k.loop(image.window_rows) as tap_row:
                with k.when(~image.has_row(strip.n, strip.row, tap_row)):
                    weights = weights_of(tap_row)
                    for weight, output in itertools.product(weights, range(strip.run.size)):
                        add(output, fill, weight)
        return [k.get(total) for total in sums]
