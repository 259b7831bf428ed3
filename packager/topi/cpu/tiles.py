"""Tiling: rows of outputs into register tiles, channels into vectors, and tiles into tasks.

A line is a row of the output image, or all of a GEMM's M. It is cut into tiles of nearly equal
size. Edge tiles get code of their own, so the interior has no tests for padding:

    for line in the block's lines:      # Blocks.each_tile
        for run in runs:                # unrolled: left edge, interior, right edge
            for tile in run:

A ranged line has whole tiles, and then as many of each smaller size as fit what is left.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from packager.ir import sizes
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr
from packager.topi.window import WindowAxis

_FEW_TILES = 16


@dataclass(frozen=True)
class TileRun:
    """Consecutive tiles with the same size and padding, which share their code."""

    first: int  # tile number
    count: int
    start: int  # output position
    size: int
    inside: tuple[tuple[int, ...], ...]  # for each tap, the tile's outputs that read no padding
    meets_padding: bool = False  # despite `inside`: its outputs test their taps


def tile_sizes(width: int, most: int) -> list[int]:
    """The tile sizes up to `most` that cut `width` in different ways."""
    return sorted({math.ceil(width / math.ceil(width / size)) for size in range(1, most + 1)})


def halvings(total: int) -> list[int]:
    """The sizes that cut `total` evenly into 1, 2, 4, ... pieces."""
    return sorted({math.ceil(total / 2**power) for power in range(total.bit_length() + 1)})


def tile_runs(axis: WindowAxis, most: int) -> list[TileRun]:
    """Cover an axis with the fewest tiles of at most `most` outputs, as even as can be."""
    if isinstance(axis.steps, Expr) or sizes.is_ranged((axis.steps, axis.extent, axis.before)):
        return _ranged_runs(axis, most)
    count = math.ceil(axis.steps / most)
    small, larger = divmod(axis.steps, count)

    def start(tile: int) -> int:
        return tile * small + min(tile, larger)

    def form(tile: int) -> tuple[int, tuple[tuple[int, ...], ...]]:
        outputs = range(start(tile + 1) - start(tile))
        return len(outputs), tuple(
            tuple(n for n in outputs if axis.inside(start(tile) + n, tap))
            for tap in range(axis.taps)
        )

    # The form changes only around the tiles in which a tap enters or leaves the input.
    cuts = {0, larger}
    for tap, edge in itertools.product(range(axis.taps), (0, axis.extent)):
        step = -((axis.source(0, tap) - edge) // axis.stride)
        after = bisect.bisect_right(range(count), step, key=start)
        cuts.update((after - 1, after))
    firsts = sorted(cut for cut in cuts if 0 <= cut < count)
    runs = []
    spans = itertools.pairwise((*firsts, count))
    for (size, inside), group in itertools.groupby(spans, lambda span: form(span[0])):
        alike = list(group)
        first, stop = alike[0][0], alike[-1][1]
        runs.append(TileRun(first, stop - first, start(first), size, inside))
    return runs


def _halves(size: int) -> list[int]:
    """Down to 1. Each used once at most, they add up to any number below `size`."""
    half = math.ceil(size / 2)
    return [half, *_halves(half)] if size > 1 else []


def _ranged_sizes(length: Any, most: int) -> list[int]:
    """The tile sizes of a ranged line, largest first. They are few, as each has its own code."""
    third = math.ceil(most / 3)
    # Where tiles are few the last one counts, so the typical line's is one tile.
    whole, rest = (0, 0) if isinstance(length, Expr) else divmod(sizes.typical(length), most)
    last = [rest] if whole < _FEW_TILES and rest > third else []
    return sorted({most, *last, third, 1}, reverse=True)


def _ranged_runs(axis: WindowAxis, most: int) -> list[TileRun]:
    """Without padding, the axis's length may also be an expression."""
    runs: list[TileRun] = []

    def add(count: Any, size: int, inside: Any = None, *, meets_padding: bool = False) -> Any:
        """Returns where the tiles end."""
        last = runs[-1] if runs else TileRun(0, 0, 0, 0, ())
        first, start = last.first + last.count, last.start + last.count * last.size
        if e.index(count).high > 0:
            inside = inside or (tuple(range(size)),) * axis.taps
            runs.append(TileRun(first, count, start, size, inside, meets_padding))
        return start + count * size

    def add_interior(length: Any, smallest: int) -> Any:
        """Returns how much is left."""
        for size in _ranged_sizes(length, most):
            if size >= smallest:
                add(length // size, size)
                length %= size
        return length

    def add_padded(length: Any) -> Any:
        """Returns where they end. Few outputs are not worth the code of a larger tile."""
        if most > 1 and max(sizes.at((axis.before, axis.after))) > most * axis.stride:
            add(length // most, most, meets_padding=True)
            length %= most
        return add(length, 1, meets_padding=True)

    def pattern(size: int, is_inside: Callable[[int, int], object]) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(n for n in range(size) if is_inside(n, tap)) for tap in range(axis.taps))

    steps = axis.steps
    if isinstance(steps, Expr) or (
        sizes.is_sure(axis.source(steps - 1, axis.taps - 1) < axis.extent) and not axis.before
    ):
        add_interior(steps, 1)
        return runs
    # The outputs from `clear` up to `stop` read no padding.
    clear = math.ceil(axis.before / axis.stride)
    stop = sizes.minimum((axis.extent + axis.before - axis.span) // axis.stride + 1, steps)
    # An edge has a tile of its own if the line is long enough, and its padding is known.
    edge = max(1, min(most, sizes.typical(steps) // 2))
    is_known = edge > 1 and not sizes.is_ranged(axis.before)
    start = 0
    if is_known and 0 < clear <= edge:
        inside = pattern(edge, lambda n, tap: axis.source(n, tap) >= 0)
        start = add(sizes.indicator(stop >= edge), edge, inside)
    start = add_padded(sizes.maximum(sizes.minimum(clear, steps) - start, 0))
    overhang = axis.source(steps - edge, 0) - axis.extent
    has_right = 0
    holds_padding = stop != steps and sizes.is_sure(stop >= steps - edge)
    if is_known and holds_padding and isinstance(overhang, int):
        has_right = sizes.indicator(steps - edge >= sizes.maximum(start, clear))
    end = steps - edge * has_right
    interior = sizes.maximum(sizes.minimum(stop, end) - start, 0)
    add_padded(end - start - interior + add_interior(interior, 2))
    if has_right:
        inside = pattern(edge, lambda n, tap: overhang + axis.source(n, tap) + axis.before < 0)
        add(has_right, edge, inside)
    return runs


def each_tile(k: Kernel, runs: Sequence[TileRun]) -> Iterator[tuple[Expr, TileRun]]:
    """Loop over a line's tiles: yields the first output and the tile's run."""
    for run in runs:
        with k.loop(run.count) as tile:
            yield run.start + tile * run.size, run


def each_tile_from(
    k: Kernel, runs: Sequence[TileRun], first: Expr, count: int
) -> Iterator[tuple[Expr, Expr, TileRun]]:
    """Loop over up to `count` of a line's tiles: yields its number, first output and run."""
    for run in runs:
        stop = e.minimum(first + count, run.first + run.count)
        with k.loop(stop, e.maximum(first, run.first)) as tile:
            yield tile, run.start + (tile - run.first) * run.size, run


@dataclass(frozen=True)
class Blocks:
    """Lines of tiles, assigned to tasks `size` tiles at a time: whole lines, or part of one."""

    lines: int
    tiles: int  # in a line
    size: int
    # A ranged line's small tiles would make a block more than a fixed line of its length has. So
    # the blocks are counted by whole tiles, and may each hold up to `spare` more than `size`.
    whole_tiles: int | None = None
    spare: int = 0

    @staticmethod
    def of(lines: int, runs: Sequence[TileRun], size: int) -> Blocks:
        tiles = sum(run.count for run in runs)
        if not sizes.is_ranged(tiles):
            return Blocks(lines, tiles, size)
        most, last = max(run.size for run in runs), runs[-1]
        spare = sum(sizes.upper(run.count) for run in runs if run.size < most)
        return Blocks(
            lines, tiles, size, math.ceil((last.start + last.count * last.size) / most), spare
        )

    @staticmethod
    def choices(lines: int, tiles: int) -> list[int]:
        return sorted({*halvings(tiles), *(tiles * count for count in halvings(lines))})

    @property
    def _lines_each(self) -> int:
        return sizes.maximum(1, self.size // self.tiles)

    @property
    def pieces(self) -> int:
        return math.ceil((self.whole_tiles or self.tiles) / self.size)

    @property
    def piece_tiles(self) -> int:
        """No schedule can cut a ranged line evenly, so a run does."""
        return math.ceil(self.tiles / self.pieces) if sizes.is_ranged(self.tiles) else self.size

    @property
    def count(self) -> int:
        return math.ceil(self.lines / self._lines_each) * self.pieces

    def each_tile(
        self, k: Kernel, block: Expr, runs: Sequence[TileRun]
    ) -> Iterator[tuple[Expr, Expr, TileRun]]:
        """Loop over a block's tiles: yields the line, the first output and the tile's run."""
        first_line = block // self.pieces * self._lines_each
        first_tile = block % self.pieces * self.piece_tiles
        stop_line = first_line + self._lines_each
        with k.loop(e.minimum(stop_line, self.lines), first_line) as line:
            for _, start, run in each_tile_from(k, runs, first_tile, self.piece_tiles):
                yield line, start, run


def each_group(
    k: Kernel, channels: int, size: int, only: Expr | None = None
) -> Iterator[tuple[Expr, list[Any]]]:
    """Loop over groups of `size` channels, or run just group `only`.

    Yields the first channel, and how many channels each of the group's vectors holds. Where
    `channels` is ranged, the last count of a partial group is an expression.
    """

    def counts(total: int) -> list[int]:
        return [min(k.lanes, total - start) for start in range(0, total, k.lanes)]

    whole, rest = divmod(channels, size)
    if whole and only is None:
        with k.loop(whole) as group:
            yield group * size, counts(size)
    elif whole and only is not None:
        with k.when(only < whole):
            yield only * size, counts(size)
    if not rest:
        return
    with k.when(e.equal(whole if only is None else only, whole)):
        if not sizes.is_ranged(rest):
            yield e.index(whole * size), counts(rest)
            return
        start, vectors = whole * size, math.ceil(rest / k.lanes)
        for width in _halves(size // k.lanes) or [1]:
            if trips := vectors // width:
                with k.loop(trips) as trip:
                    first, front = start + trip * (width * k.lanes), (width - 1) * k.lanes
                    yield first, [*counts(front), e.clamp(channels - first - front, 1, k.lanes)]
            start, vectors = start + trips * width * k.lanes, vectors % width
