"""Convolution as an implicit GEMM: the input is read in place, with no im2col buffer.

M is the output pixels, N the filters of a group, and K the taps × input channels. There is one GEMM
for each group. Inside the loops of `gemm_loops.py`, a register tile of pixels runs:

    for tap_row in the window's rows, through all its planes, that are inside the image:
        for tap in the row:                 # merged with the next loop where taps are contiguous
            micro-kernel over the input channels, for the pixels whose tap is inside the image

So padding is never materialised: the taps that would read it are skipped. Where it stands for a
zero point, they are added in a loop of their own.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from packager.ir.graph import Node
from packager.kernel import access
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr, Index
from packager.kernel.memory import Buffer
from packager.topi.common.convolution import CHANNELS, FEW_CHANNELS, gemm_input_axes
from packager.topi.cpu.dots import dot_for
from packager.topi.cpu.epilogue import Epilogue
from packager.topi.cpu.gemm import Accumulators
from packager.topi.cpu.gemm_loops import GemmShape, GemmTemplate, Tile
from packager.topi.cpu.image import (
    Image,
    conv_epilogue,
    is_packable_conv,
    padding_value,
    writes_planes,
)
from packager.topi.cpu.panels import PackedPanels, PanelPrefetcher, PanelReader, pack_panels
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
        return all(s.taps == 1 and not s.before + s.after for s in self.image.window)

    @cached_property
    def gemm(self) -> GemmShape:
        image, groups = self.image, self.attrs.get("group", 1)
        filters, inputs, *taps = self.view(1).shape
        pairs_fit = bool(self.attrs.get("pairs_fit"))
        shape = partial(
            GemmShape,
            columns=filters // groups,
            depth=inputs * math.prod(taps),
            matrices=groups,
            dot=dot_for(image.source.buffer.dtype, self.target, inputs, pairs_fit=pairs_fit),
            weight_size=self.view(1).buffer.dtype.size,
        )
        if self.is_one_line:
            pixel = e.variable(image.outputs)
            n, y, x = self.pixel(e.index(0), pixel)
            offset = image.offset(n, 0, y, 0, image.along.source(x, 0))
            line = WindowAxis(image.outputs, steps=image.outputs)
            return shape(
                1, line, row_stride=access.stride_along(offset, pixel), row_elements=inputs
            )
        stride = image.source.strides[3] * image.along.stride
        fresh = inputs * math.prod(min(s.stride, s.taps) for s in (image.down, image.along))
        fresh *= image.deep.taps  # a plane has left the cache when the next one reads it again
        lines = image.batch * image.down.steps
        return shape(lines, image.along, row_stride=stride, row_elements=fresh)

    @property
    def along_image(self) -> WindowAxis:
        """A line of the GEMM, but never longer than one image of the batch."""
        pixels = self.image.outputs // self.image.batch
        return WindowAxis(pixels, steps=pixels) if self.is_one_line else self.image.along

    @cached_property
    def slices(self) -> int:
        """One for each row of the window. With a single tap, its channels are sliced."""
        depth = self.gemm.steps
        if depth < 2 * _SLICE_DEPTH:
            return 1
        if not self.is_one_line:
            return self.image.window_rows
        counts = range(math.ceil(depth / _SLICE_DEPTH), 4 * depth // _SLICE_DEPTH)
        return next((count for count in counts if depth % count == 0), 1)

    def pack(self, weights: np.ndarray) -> np.ndarray:
        g = self.gemm
        by_tap = np.moveaxis(weights, 1, -1).reshape(g.matrices, g.columns, g.depth)
        return pack_panels(by_tap, self.target, g.dot)

    def panels(self, k: Kernel) -> PackedPanels:
        g = self.gemm
        return PackedPanels(k, self.view(1).buffer, g.columns, g.depth, g.dot)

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
        image, source, along = self.image, self.image.source, self.image.along
        inputs, panels = self.view(1).shape[1], self.panels(k)
        pixels = [self.pixel(tile.line, tile.start + row) for row in range(acc.rows)]
        skipped, taken = e.index(0), inputs
        if tile.slice and self.is_one_line:
            taken = inputs // tile.slice[1]
            skipped = tile.slice[0] * taken

        if self.optional(3):
            with k.when(e.equal(tile.slice[0], 0)) if tile.slice else nullcontext():
                self._add_padding(k, tile, acc)

        def add_taps(tap_row: Expr, tap: Index, count: int, rows: Sequence[int]) -> None:
            def a(row: int, depth: Expr) -> tuple[Buffer, Expr]:
                n, y, x = pixels[row]
                channel = tile.matrix * inputs + skipped + depth
                return source.buffer, image.offset(n, channel, y, tap_row, along.source(x, tap))

            b = PanelReader(
                panels, tile.matrix, tile.column, (tap_row * along.taps + tap) * inputs + skipped
            )
            acc.accumulate(count * taken, a, b, prefetcher, rows)

        def add_tested_taps(tap_row: Expr) -> None:
            """A tap that only some of the tile's pixels have inside is added pixel by pixel."""
            rows = range(acc.rows)
            spans = [along.taps_between(tile.start + row, 0, along.extent) for row in rows]
            shared_first, shared_stop = spans[0][0], spans[-1][1]
            with k.loop(spans[0][1], spans[-1][0]) as tap:
                is_shared = (tap >= shared_first) & (tap < shared_stop)
                with k.when(is_shared) if acc.rows > 1 else nullcontext():
                    add_taps(tap_row, tap, 1, rows)
                for row, (low, high) in enumerate(spans if acc.rows > 1 else ()):
                    with k.when(~is_shared & (tap >= low) & (tap < high)):
                        add_taps(tap_row, tap, 1, [row])

        # Where one tap's channels are contiguous with the next one's, they are one K loop.
        are_contiguous = source.strides[3] * along.dilation == source.strides[1] * inputs > 0
        (n, y, _), only = pixels[0], tile.slice[0] if tile.slice else None
        for tap_row in [e.index(0)] if self.is_one_line else image.tap_rows(k, n, y, only):
            for rows, group in itertools.groupby(range(along.taps), tile.run.inside.__getitem__):
                taps = list(group)
                if tile.run.meets_padding:
                    add_tested_taps(tap_row)
                elif rows and are_contiguous:
                    add_taps(tap_row, taps[0], len(taps), rows)
                elif rows:
                    with k.loop(taps[-1] + 1, taps[0]) as tap:
                        add_taps(tap_row, tap, 1, rows)

    def _add_padding(self, k: Kernel, tile: Tile, acc: Accumulators) -> None:
        """The products of the zero point with the taps that `multiply` skips."""
        image, along, panels = self.image, self.image.along, self.panels(k)
        inputs, dot = self.view(1).shape[1], self.gemm.dot
        fill = k.stack((dot.depth,), dot.a).buffer

        def add(tap_row: Expr, tap: Index, count: int, rows: Sequence[int]) -> None:
            b = PanelReader(panels, tile.matrix, tile.column, (tap_row * along.taps + tap) * inputs)
            acc.accumulate(count * inputs, lambda *_: (fill, e.index(0)), b, None, rows, 1)

        k.store(fill, 0, e.splat(padding_value(k, self), dot.depth))
        n, y, _ = self.pixel(tile.line, tile.start)
        at_edge = [
            row
            for row in range(acc.rows)
            if tile.run.meets_padding or not all(row in rows for rows in tile.run.inside)
        ]
        with k.loop(image.window_rows) as tap_row:
            is_inside = image.has_row(n, y, tap_row)
            with k.when(~is_inside):
                add(tap_row, 0, along.taps, range(acc.rows))
            for row in at_edge:
                with k.when(is_inside), k.loop(along.taps) as tap:
                    with k.when(~e.within(along.source(tile.start + row, tap), along.extent)):
                        add(tap_row, tap, 1, [row])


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
    return (
        "to" not in conv.attrs
        and width in (2, 4, 8)
        and filters == conv.operands[0].shape[CHANNELS] > FEW_CHANNELS
    )
