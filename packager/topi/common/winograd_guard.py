"""Finds the tiles that Winograd's algorithm would spoil, and convolves those directly.

It mixes all the cells of a tile, so an output's error follows the whole tile's magnitude, where
a direct convolution's follows only the output's own window. A tile is safe if it is finite, and
if none of its windows is far weaker than the whole. Magnitudes are compared as energies: sums of
squares, with each channel scaled as the weights scale it.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr, Index
from packager.kernel.memory import Buffer, View
from packager.topi.common.cook_toom import Transform, along_axes, weight_recovery, weighted_rows
from packager.topi.common.winograd_weights import (
    FIRST_TAP_SCALE,
    LARGEST_SCALE,
    SMALLEST_INNER_SCALE,
    inner_taps,
    recovery_rounding,
)
from packager.topi.operators.convolution import is_phase_tap
from packager.topi.window import WindowAxis

Axes: TypeAlias = Sequence[tuple[WindowAxis, Transform]]
# Gives a vector of channels as float32, from the offset of channel 0. Spare lanes are zero.
ChannelReader: TypeAlias = Callable[[Buffer, Expr], Expr]

# Of a tile's magnitude to its weakest window's, by the type that the transformed tile is kept in.
# Pretrained ResNets reach about 4 on photographs, and 20 at the most.
_MAX_CONTRAST = {DType.FLOAT32: 64, DType.FLOAT16: 16}
_ENERGIES = (1e-50, 1e36)  # between which no transform or product leaves float32's normal range
_CLEAR_OF_UNDERFLOW = 1e-30  # an energy beside which the squares that float32 loses are nothing


@dataclass(frozen=True)
class TileScreen:
    k: Kernel
    axes: Axes
    source: View  # batch, channel, then the axes
    weights: Buffer
    scales_start: int  # in `weights`
    lanes: int
    each_vector: Callable[[], Iterator[ChannelReader]]  # loops over this thread's channels
    total: Callable[[Expr], Expr]  # sums a vector's lanes, and over the threads that share a tile

    def is_safe(self, n: Expr, corner: Sequence[Expr]) -> Expr:
        """Of the tile whose first output is `corner`, in image `n`."""
        k = self.k
        verdict = k.local(self._is_plainly_safe(n, corner))
        with k.when(~k.get(verdict)):
            k.set(verdict, self._has_no_weak_window(n, corner))
        return k.get(verdict)

    @property
    def _contrast(self) -> float:
        return float(_MAX_CONTRAST[self.weights.dtype] ** 2)

    def _pixel(self, read: ChannelReader, n: Expr, at: Sequence[Expr]) -> Expr:
        """The nearest one, beyond the image."""
        inside = (e.clamp(i, 0, s.extent - 1) for i, (s, _) in zip(at, self.axes, strict=True))
        return read(self.source.buffer, self.source.offset((n, 0, *inside)))

    def _scale(self, read: ChannelReader, row: Index) -> Expr:
        return read(self.weights, e.index(self.scales_start + row * self.source.shape[1]))

    def _zeros(self, dtype: DType) -> Expr:
        return e.splat(e.const(0, dtype), self.lanes)

    def _is_plainly_safe(self, n: Expr, corner: Sequence[Expr]) -> Expr:
        """The quick test: a few sentinel cells, one in every window, are strong by themselves."""
        k = self.k
        cells = [
            [axis.source(first, cell) for cell in range(t.size)]
            for first, (axis, t) in zip(corner, self.axes, strict=True)
        ]
        sentinels = {
            place: k.local(self._zeros(DType.FLOAT32))
            for place in itertools.product(*(_sentinels(axis, t) for axis, t in self.axes))
        }
        whole = k.local(self._zeros(DType.FLOAT32))
        places = list(itertools.product(*(range(t.size) for _, t in self.axes)))
        for read in self.each_vector():
            largest, smallest = (
                self._scale(read, r) for r in (LARGEST_SCALE, SMALLEST_INNER_SCALE)
            )
            chains: dict[int, Expr] = {}  # several, so that no sum waits for another
            for number, place in enumerate(places):
                x = self._pixel(read, n, list(map(operator.getitem, cells, place)))
                chain = number % 4
                chains[chain] = k.get(
                    k.local(e.fma(x, x, chains[chain]) if chain in chains else x * x)
                )
                if place in sentinels:
                    scaled = x * smallest
                    k.set(sentinels[place], e.fma(scaled, scaled, k.get(sentinels[place])))
            energy = functools.reduce(operator.add, chains.values())
            k.set(whole, e.fma(energy, largest * largest, k.get(whole)))
        energy = self.total(k.get(whole))
        least = energy * (1 / self._contrast) + _CLEAR_OF_UNDERFLOW
        are_strong = [self.total(k.get(sentinel)) > least for sentinel in sentinels.values()]
        stand_in = (
            _meet_image(axis, t, first) for first, (axis, t) in zip(corner, self.axes, strict=True)
        )
        return e.all_of([energy < _ENERGIES[1], *are_strong, *stand_in])

    def _has_no_weak_window(self, n: Expr, corner: Sequence[Expr]) -> Expr:
        """The full test, in float64, where no square overflows or vanishes."""
        k, axes = self.k, [axis for axis, _ in self.axes]
        whole = self._energy(n, corner, is_window=False)
        least, most = _ENERGIES
        verdict = k.local((whole > least) & (whole < most))
        outputs = [t.outputs for _, t in self.axes]
        with k.when(k.get(verdict)), k.loop(math.prod(outputs)) as output:
            steps = zip(corner, e.unravel(output, outputs), axes, strict=True)
            place = [e.minimum(first + i, axis.steps - 1) for first, i, axis in steps]
            window = self._energy(n, place, is_window=True)
            k.set(verdict, k.get(verdict) & (whole <= window * self._contrast))
        return k.get(verdict) | e.equal(whole, 0)

    def _energy(self, n: Expr, output: Sequence[Expr], *, is_window: bool) -> Expr:
        """Of an output's window, or of the tile that starts with it."""
        k, axes = self.k, [axis for axis, _ in self.axes]
        shape = [axis.taps if is_window else t.size for axis, t in self.axes]
        energy = k.local(self._zeros(DType.FLOAT64))
        with k.loop(math.prod(shape)) as cell:
            at = list(map(WindowAxis.source, axes, output, e.unravel(cell, shape)))
            # Padding adds nothing to a window. A transform may read the nearest pixel for it.
            with k.when(e.all_of(map(e.within, at, self.source.shape[2:]) if is_window else ())):
                for read in self.each_vector():
                    scale = self._scale(
                        read, FIRST_TAP_SCALE + cell if is_window else LARGEST_SCALE
                    )
                    x = e.cast(self._pixel(read, n, at), DType.FLOAT64)
                    scaled = x * e.cast(scale, DType.FLOAT64)
                    k.set(energy, e.fma(scaled, scaled, k.get(energy)))
        return self.total(k.get(energy))


def _sentinels(axis: WindowAxis, matrices: Transform) -> list[int]:
    """The fewest cells of a tile's axis such that one is under each output's inner taps."""
    inner = inner_taps(axis.taps)
    cells = [inner[-1]]
    for output in range(matrices.outputs):
        if cells[-1] < output * axis.stride + inner[0]:
            cells.append(output * axis.stride + inner[-1])
    return cells


def _meet_image(axis: WindowAxis, matrices: Transform, first: Expr) -> Expr:
    """Whether no output of a tile has all of its inner taps on padding.

    Then the pixel nearest to a sentinel on padding is under the inner taps too.
    """
    inner, last = inner_taps(axis.taps), e.minimum(first + matrices.outputs, axis.steps) - 1
    meets: Expr = (axis.source(first, inner[-1]) >= 0) & (axis.source(last, inner[0]) < axis.extent)
    return meets


class TileOutputs(NamedTuple):
    """Where a tile's outputs go, for one vector of filters."""

    buffer: Buffer
    offset: Callable[[Expr], Expr]  # of each output, in row-major order
    lanes: int


def convolve_directly(
    k: Kernel,
    axes: Axes,
    result: TileOutputs,
    channels: int,
    weight: Callable[[int, Expr], Expr],
    cell: Callable[[Expr, Sequence[Expr]], Expr],
    phase_taps: Sequence[int] = (),
) -> None:
    """`weight` takes a point and a channel, and `cell` a channel and a place in the tile."""
    buffer, offset, lanes = result
    outputs = [t.outputs for _, t in axes]
    taps = list(itertools.product(*(range(axis.taps) for axis, _ in axes)))
    with k.loop(math.prod(outputs)) as output:
        k.store(buffer, offset(output), e.splat(e.const(0, DType.FLOAT32), lanes))
    with k.loop(channels) as channel:
        plain = _plain_weights(axes, lambda point: weight(point, channel))
        held = [k.get(k.local(each)) for each in plain]
        with k.loop(math.prod(outputs)) as output:
            firsts = [
                i * s.stride for i, (s, _) in zip(e.unravel(output, outputs), axes, strict=True)
            ]
            total = None
            for tap, w in zip(taps, held, strict=True):
                x = cell(channel, list(map(operator.add, firsts, tap)))
                x = e.select(is_phase_tap(phase_taps, channel, tap), x, 0)
                total = x * w if total is None else e.fma(x, w, total)
            assert total is not None
            k.store(buffer, offset(output), k.load(buffer, offset(output), lanes) + total)


def _plain_weights(axes: Axes, transformed: Callable[[int], Expr]) -> list[Expr]:
    """Recovered from as many of the transformed ones, so that params hold no second copy."""
    points, matrices = zip(*(weight_recovery(t) for _, t in axes), strict=True)
    sizes = [t.size for _, t in axes]
    stored = [transformed(e.ravel(p, sizes).payload) for p in itertools.product(*points)]
    values = [e.cast(each, DType.FLOAT32) for each in stored]
    absolute = [tuple(tuple(map(abs, row)) for row in matrix) for matrix in matrices]
    weights = along_axes(values, matrices, weighted_rows)
    bounds = along_axes(list(map(abs, values)), absolute, weighted_rows)
    # What is within its own rounding error was zero, and must not let a huge input through.
    rounding = recovery_rounding(stored[0].dtype.numpy)
    pairs = zip(weights, bounds, strict=True)
    return [e.select(abs(w) <= bound * rounding, 0, w) for w, bound in pairs]
