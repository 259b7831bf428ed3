"""Convolution as an implicit GEMM: the input is read in place, with no im2col buffer.

M is the output pixels, N the filters of a group, and K the taps × input channels. There is one GEMM
for each group. Inside the loops of `gemm_loops.py`, a register tile of pixels runs:

    for tap_row in the window's rows that are inside the image:
        for tap in the row:                 # merged with the next loop where taps are contiguous
            micro-kernel over the input channels, for the pixels whose tap is inside the image

So padding is never materialised: the taps that would read it are skipped.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from packager.ir.graph import Node
from packager.kernel import access
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr, Index
from packager.kernel.memory import Buffer
from packager.topi.common.convolution import CHANNELS, FEW_CHANNELS, gemm_input_axes
from packager.topi.cpu.epilogue import Epilogue
from packager.topi.cpu.gemm import Accumulators, PackedPanels, PanelPrefetcher, pack_panels
from packager.topi.cpu.gemm_loops import GemmShape, GemmTemplate, Tile
from packager.topi.cpu.image import Image, conv_epilogue, is_packable_conv, writes_planes
from packager.topi.template import Needs
from packager.topi.window import WindowAxis

_SLICE_DEPTH = 512


class Direct(GemmTemplate):
    algorithm = "direct"

    @classmethod
    def needs(cls, node: Node) -> Needs | None:
        if not is_packable_conv(node):
            return None
        inputs = gemm_input_axes(node)
        return Needs(CHANNELS, inputs, packed_input=1, writes_planes=writes_planes(node))

    @cached_property
    def image(self) -> Image:
        return Image.of(self, self.view(1).shape[2:])

    @cached_property
    def is_one_line(self) -> bool:
        """With one tap and no padding, tiles can run on from one row of the image to the next."""
        return all(
            s.taps == 1 and not s.before + s.after for s in (self.image.down, self.image.along)
        )

    @cached_property
    def gemm(self) -> GemmShape:
        image, groups = self.image, self.attrs.get("group", 1)
        filters, inputs, *taps = self.view(1).shape
        sizes = (filters // groups, inputs * math.prod(taps))
        if self.is_one_line:
            pixel = e.variable(image.outputs)
            n, y, x = self.pixel(e.index(0), pixel)
            offset = image.source.offset((n, 0, image.down.source(y, 0), image.along.source(x, 0)))
            line = WindowAxis(image.outputs, steps=image.outputs)
            return GemmShape(1, line, *sizes, access.stride_along(offset, pixel), inputs, groups)
        stride = image.source.strides[3] * image.along.stride
        floats = inputs * math.prod(min(s.stride, s.taps) for s in (image.down, image.along))
        return GemmShape(
            image.batch * image.down.steps, image.along, *sizes, stride, floats, groups
        )

    @property
    def along_image(self) -> WindowAxis:
        """A line of the GEMM, but never longer than one image of the batch."""
        pixels = self.image.outputs // self.image.batch
        return WindowAxis(pixels, steps=pixels) if self.is_one_line else self.image.along

    @cached_property
    def slices(self) -> int:
        """One for each row of the window. With a single tap, its channels are sliced."""
        depth = self.gemm.depth
        if depth < 2 * _SLICE_DEPTH:
            return 1
        if not self.is_one_line:
            return self.image.down.taps
        counts = range(math.ceil(depth / _SLICE_DEPTH), 4 * depth // _SLICE_DEPTH)
        return next((count for count in counts if depth % count == 0), 1)

    def pack(self, weights: np.ndarray) -> np.ndarray:
        g = self.gemm
        by_tap = np.moveaxis(weights, 1, -1).reshape(g.matrices, g.columns, g.depth)
        return pack_panels(by_tap, self.target)

    def panels(self, k: Kernel) -> PackedPanels:
        return PackedPanels(k, self.view(1).buffer, self.gemm.columns, self.gemm.depth)

    def epilogue(self, k: Kernel) -> Epilogue:
        return conv_epilogue(k, self)

    def pixel(self, line: Expr, step: Expr) -> tuple[Expr, ...]:
        image = self.image
        if self.is_one_line:
            return e.unravel(step, (image.batch, image.down.steps, image.along.steps))
        return (*e.unravel(line, (image.batch, image.down.steps)), step)

    def position(self, tile: Tile, row: Index, column: Index) -> Sequence[Index]:
        n, y, x = self.pixel(tile.line, tile.start + row)
        first = tile.matrix * self.gemm.columns + tile.column
        return self.image.position(n, first + column, y, x)

    def multiply(
        self, k: Kernel, tile: Tile, acc: Accumulators, prefetcher: PanelPrefetcher | None
    ) -> None:
        source, down, along = self.image.source, self.image.down, self.image.along
        inputs, panels = self.view(1).shape[1], self.panels(k)
        pixels = [self.pixel(tile.line, tile.start + row) for row in range(acc.rows)]
        first, stop = down.taps_between(pixels[0][1], 0, down.extent)
        skipped, taken = e.index(0), inputs
        if tile.slice and self.is_one_line:
            taken = inputs // tile.slice[1]
            skipped = tile.slice[0] * taken
        elif tile.slice:
            first, stop = e.maximum(first, tile.slice[0]), e.minimum(stop, tile.slice[0] + 1)

        def add_taps(tap_row: Expr, tap: Index, count: int, rows: Sequence[int]) -> None:
            def a(row: int, depth: Expr) -> tuple[Buffer, Expr]:
                n, y, x = pixels[row]
                at = (
                    n,
                    tile.matrix * inputs + skipped + depth,
                    down.source(y, tap_row),
                    along.source(x, tap),
                )
                return source.buffer, source.offset(at)

            def b(vector: int, depth: Expr) -> Expr:
                first = (tap_row * along.taps + tap) * inputs + skipped
                return panels.vector(tile.matrix, tile.column + vector * k.lanes, first + depth)

            acc.accumulate(count * taken, a, b, prefetcher, rows)

        # Where one tap's channels are contiguous with the next one's, they are one K loop.
        are_contiguous = source.strides[3] * along.dilation == source.strides[1] * inputs > 0
        with k.loop(*((1,) if self.is_one_line else (stop, first))) as tap_row:
            for rows, group in itertools.groupby(range(along.taps), tile.run.inside.__getitem__):
                taps = list(group)
                if tile.run.meets_padding:
                    with k.loop(*along.taps_between(tile.start, 0, along.extent)[::-1]) as tap:
                        add_taps(tap_row, tap, 1, rows)
                elif rows and are_contiguous:
                    add_taps(tap_row, taps[0], len(taps), rows)
                elif rows:
                    with k.loop(taps[-1] + 1, taps[0]) as tap:
                        add_taps(tap_row, tap, 1, rows)


class Pointwise(Direct):
    algorithm = "pointwise"

    @classmethod
    def needs(cls, node: Node) -> Needs | None:
        needs = super().needs(node)
        return needs if needs and math.prod(node.operands[1].shape[2:]) == 1 else None


class Grouped(Direct):
    algorithm = "grouped"

    @classmethod
    def needs(cls, node: Node) -> Needs | None:
        needs = super().needs(node) if node.attrs.get("group", 1) > 1 else None
        # The alternative for narrow groups writes channels-last only.
        return replace(needs, writes_planes=False) if needs and has_narrow_groups(node) else needs


def has_narrow_groups(conv: Node) -> bool:
    """Whether each group keeps its number of channels, and several fit the widest vector."""
    filters, width = conv.operands[1].shape[:2]
    return width in (2, 4, 8) and filters == conv.operands[0].shape[CHANNELS] > FEW_CHANNELS
