"""Grouped convolution whose groups are too narrow to fill a vector, as in ResNeXt and RegNet.

A vector holds several groups. Each input channel is broadcast to its own group's lanes.
"""

from __future__ import annotations

from dataclasses import replace

from packager.ir.graph import Node
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr
from packager.topi.common.convolution import is_deep
from packager.topi.cpu.depthwise import Depthwise
from packager.topi.cpu.direct import Grouped, has_narrow_groups
from packager.topi.cpu.panels import PackedPanels
from packager.topi.cpu.sliding import Strip
from packager.topi.template import Needs


class NarrowGroups(Depthwise):
    algorithm = "narrow_groups"
    alternative_to = Grouped

    @classmethod
    def needs(cls, node: Node) -> Needs | None:
        needs = Grouped.needs(node)
        return needs if needs and has_narrow_groups(node) and not is_deep(node) else None

    @property
    def _width(self) -> int:
        """Of a group."""
        return self.view(1).shape[1]

    def arithmetic(self, most_columns: int) -> float:
        return self._width * super().arithmetic(most_columns)

    def compute(self, k: Kernel, strip: Strip) -> list[Expr]:
        rows, along, width = self.image.window_rows, self.image.along, self._width
        panels = PackedPanels(
            k, self.view(1).buffer, self.image.channels, width * rows * along.taps
        )
        sums = [k.local(k.vector(0)) for _ in range(strip.run.size)]
        for tap_row in strip.tap_rows():
            for member in range(width):
                source, picks = strip, [n // width * width + member for n in range(k.lanes)]
                if width > k.lanes:
                    first = strip.channel // width * width + member // k.lanes * k.lanes
                    source, picks = replace(strip, channel=first), [member % k.lanes] * k.lanes
                taps = (member * rows + tap_row) * along.taps
                weights = [panels.vector(0, strip.channel, taps + n) for n in range(along.taps)]
                for column, readers in strip.readers.items():
                    loaded = source.load(tap_row, column)
                    value = e.shuffle(loaded, loaded, picks)
                    for output, tap in readers:
                        k.set(sums[output], e.fma(value, weights[tap], k.get(sums[output])))
                k.fence()
        return [k.get(total) for total in sums]
