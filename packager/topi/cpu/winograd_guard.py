"""Winograd's guard on a CPU: screens a tile, and convolves an unsafe one directly."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr
from packager.kernel.lanes import fold_lanes
from packager.kernel.memory import Buffer, View
from packager.topi.common.winograd_guard import (
    ChannelReader,
    TileOutputs,
    TileScreen,
    convolve_directly,
)
from packager.topi.cpu.epilogue import Epilogue
from packager.topi.cpu.panels import PackedPanels
from packager.topi.cpu.tiles import each_group
from packager.topi.cpu.winograd_tiles import WinogradTiles
from packager.topi.window import sources


@dataclass(frozen=True)
class Guard:
    """`number` counts the image's tiles, and `tile` those of a task's block."""

    tiles: WinogradTiles
    panels: PackedPanels  # the transformed weights, which the channel scales follow
    filters: int
    phase_taps: Sequence[int]

    def is_safe(self, k: Kernel, number: Expr) -> Expr:
        source, (n, corner) = self.tiles.image.source, self.tiles.corner(number)

        def read(depth: Expr, channel: Expr, lanes: int, buffer: Buffer, offset: Expr) -> Expr:
            first = channel if buffer is source.buffer else depth
            return k.load(buffer, offset + first, k.lanes, lanes)

        def each_vector() -> Iterator[ChannelReader]:
            return (partial(read, *vector) for vector in self.tiles.each_vector(k, n))

        panels, total = self.panels, partial(fold_lanes, "sum")
        scales = panels.buffer, self.tiles.points * panels.matrix_size
        stacked = replace(source, shape=(source.shape[0], self.tiles.depth, *source.shape[2:]))
        screen = TileScreen(k, self.tiles.axes, stacked, *scales, k.lanes, each_vector, total)
        return screen.is_safe(n, corner)

    def copy_input(self, k: Kernel, number: Expr, inputs: View, tile: Expr) -> None:
        """Untransformed: a tile has as many cells as points. The GEMMs' results are not used."""
        source, (n, corner) = self.tiles.image.source, self.tiles.corner(number)
        with k.loop(self.tiles.points) as cell:
            place = e.unravel(cell, [t.size for _, t in self.tiles.axes])
            at = sources([axis for axis, _ in self.tiles.axes], corner, place)

            def clear(depth: Expr) -> None:
                k.store(inputs.buffer, inputs.offset((cell, tile, depth)), k.vector(0))

            for depth, channel, lanes in self.tiles.each_vector(k, n, clear):
                clear(depth)
                with k.when(e.all_of(map(e.within, at, source.shape[2:]))):
                    pixel = k.load(
                        source.buffer, source.offset((n, 0, *at)) + channel, k.lanes, lanes
                    )
                    k.store(inputs.buffer, inputs.offset((cell, tile, depth)), pixel)

    def write_directly(
        self, k: Kernel, epilogue: Epilogue, number: Expr, inputs: View, tile: Expr, vector: Expr
    ) -> None:
        """One vector of filters, for a tile that `copy_input` has left in `inputs`."""
        sizes, outputs = zip(*((t.size, t.outputs) for _, t in self.tiles.axes), strict=True)
        panels, sums = self.panels, k.stack((math.prod(outputs), k.lanes))
        convolve_directly(
            k,
            self.tiles.axes,
            TileOutputs(sums.buffer, lambda output: sums.offset((output, 0)), k.lanes),
            self.tiles.depth,
            lambda point, c: panels.vector(point, vector * k.lanes, c),
            lambda c, at: k.load(inputs.buffer, inputs.offset((e.ravel(at, sizes), tile, c))),
            self.phase_taps,
        )
        n, corner = self.tiles.corner(number)
        with k.loop(sums.shape[0]) as output:
            y, x = map(operator.add, corner, e.unravel(output, outputs))
            raw = k.load(sums.buffer, sums.offset((output, 0)), k.lanes)
            with k.when(y < self.tiles.image.down.steps):
                for channel, (lanes,) in each_group(k, self.filters, k.lanes, vector):
                    self.tiles.store_row(k, epilogue, (n, channel, y, x), [raw], lanes)
