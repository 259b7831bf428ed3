"""A bundle's graph and memory plan, as SVG."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from packager.commands.console.terminal import format_bytes
from packager.commands.reports.pages import text

_ROW, _LANE = 24, 14  # the row's height is the table's line height
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 1190, 10, 310
_MOST_TICKS = 24
_HUES = (210, 170, 260, 195, 145, 290)


def graph_rows(sources: Sequence[Sequence[int]], kinds: Sequence[str]) -> Iterator[str]:
    """One slice of the graph for each row. A result runs down its lane to its last reader.

    `sources` has the earlier rows that each one reads.
    """
    last_reader = {source: row for row, read in enumerate(sources) for source in read}
    lanes: dict[int, int] = {}  # of the results that are yet to be read
    slices, widest = [], 0
    for row, read in enumerate(sources):
        arriving = [lanes[source] for source in read if source in lanes]
        lanes = {source: lane for source, lane in lanes.items() if last_reader[source] > row}
        own = next(lane for lane in itertools.count() if lane not in lanes.values())
        x, middle = _lane_x(own), _ROW // 2
        lines = [f"M{_lane_x(lane)} 0V{_ROW}" for lane in lanes.values()]
        lines += [f"M{_lane_x(lane)} 0Q{_lane_x(lane)} {middle} {x} {middle}" for lane in arriving]
        if last_reader.get(row, 0) > row:
            lanes[row] = own
            lines.append(f"M{x} {middle}V{_ROW}")
        mark = f'<circle class="{kinds[row]}" cx="{x}" cy="{middle}" r="4.5"/>'
        if kinds[row] == "port":
            mark = f'<rect x="{x - 4}" y="{middle - 4}" width="8" height="8"/>'
        slices.append(f'<path d="{"".join(lines)}"/>{mark}')
        widest = max(widest, own)
    size = f'width="{(widest + 1) * _LANE}" height="{_ROW}"'
    return (f'<svg class="lanes" {size} aria-hidden="true">{each}</svg>' for each in slices)


def _lane_x(lane: int) -> int:
    return lane * _LANE + _LANE // 2


def memory_plan(variant: Mapping[str, Any], anchor: str) -> str:
    """Each buffer of the arena, from its first use to its last. It links to its first kernel."""
    nodes = variant["nodes"]
    uses: dict[int, list[int]] = {}
    for step, node in enumerate(nodes):
        for number in (*node["reads"], *node["writes"]):
            uses.setdefault(number, []).append(step)
    placed = [
        (buffer, uses[number][0], uses[number][-1])
        for number, buffer in enumerate(variant["buffers"])
        if buffer["region"] == "arena" and buffer["bytes"] and number in uses
    ]
    if not placed:
        return "<p>No tensor needs the arena.</p>"
    size = max(buffer["offset"] + buffer["bytes"] for buffer, _, _ in placed)
    across, down = (_RIGHT - _LEFT) / len(nodes), (_BOTTOM - _TOP) / size
    parts = [
        f'<path d="M{_LEFT} {y:.1f}H{_RIGHT}"/>'
        f'<text x="{_LEFT - 6}" y="{y:.1f}" dy="4">{format_bytes(offset)}</text>'
        for offset in (size * quarter // 4 for quarter in range(5))
        for y in [_BOTTOM - offset * down]
    ]
    parts += [
        f'<text class="along" x="{_LEFT + (step + 0.5) * across:.1f}" y="{_BOTTOM + 16}">'
        f"{step}</text>"
        for step in range(0, len(nodes), math.ceil(len(nodes) / _MOST_TICKS))
    ]
    for number, (buffer, first, last) in enumerate(placed):
        height = max(buffer["bytes"] * down, 1.5)
        title = f"{buffer['name']}: {format_bytes(buffer['bytes'])}, kernels {first} to {last}"
        parts.append(
            f'<a href="#{anchor}{first}"><rect x="{_LEFT + first * across:.1f}" '
            f'y="{_BOTTOM - buffer["offset"] * down - height:.1f}" '
            f'width="{(last + 1 - first) * across:.1f}" height="{height:.1f}" '
            f'fill="hsl({_HUES[number % len(_HUES)]} 55% 55%)"><title>{text(title)}</title>'
            "</rect></a>"
        )
    total = sum(buffer["bytes"] for buffer, _, _ in placed)
    return (
        f"<p>{len(placed)} buffers of {format_bytes(total)} in all share {format_bytes(size)}. "
        "Kernels run from left to right, and offsets rise upwards.</p>\n"
        f'<div class="scroll"><svg class="plan" viewBox="0 0 {_RIGHT + 10} {_BOTTOM + 24}" '
        f'role="img" aria-label="the memory plan">{"".join(parts)}</svg></div>'
    )
