"""Depthwise convolution: one filter for each channel."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from packager.ir.graph import Node
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr
from packager.topi.common.convolution import CHANNELS, conv_flops, is_deep, is_depthwise
from packager.topi.cpu.epilogue import Epilogue
from packager.topi.cpu.gemm import PackedPanels, pack_panels
from packager.topi.cpu.image import Image, conv_epilogue, is_packable_conv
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
        taps = self.image.down.taps * self.image.along.taps
        return PackedPanels(k, self.view(1).buffer, self.image.channels, taps)

    def prefetch_weights(self, k: Kernel, first: Expr, channels: int) -> None:
        panels = self._panels(k)
        with k.loop(math.ceil(channels / k.target.panel) * panels.depth) as line:
            k.prefetch(panels.buffer, panels.offset(0, first, line))

    def compute(self, k: Kernel, strip: Strip) -> list[Expr]:
        along, panels = self.image.along, self._panels(k)
        sums = [k.local(k.vector(0)) for _ in range(strip.run.size)]
        for tap_row in strip.tap_rows():
            weights = [
                panels.vector(0, strip.channel, tap_row * along.taps + tap)
                for tap in range(along.taps)
            ]
            for column, readers in strip.readers.items():
                value = strip.load(tap_row, column)
                for output, tap in readers:
                    k.set(sums[output], e.fma(value, weights[tap], k.get(sums[output])))
        return [k.get(total) for total in sums]
