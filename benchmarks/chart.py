"""Speed-ups as an SVG: bars from 1 on a logarithmic axis, so that a loss is as long as a win."""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

from benchmarks.race import TUNED
from benchmarks.tables import Races
from packager.commands.console.terminal import plural

_TICKS = (0.25, 0.5, 0.7, 1, 1.4, 2, 3, 4, 6, 8)
_WIN, _LOSS, _INK = "#5b9bd5", "#e8803a", "#222"
_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "", "text.parse_math": False, "font.size": 8}


def chart(groups: Mapping[str, Races], setting: str) -> str:
    with mpl.rc_context(_STYLE), io.StringIO() as svg:
        draw(groups, setting).savefig(svg, format="svg", metadata={"Date": None})
        return svg.getvalue()


def draw(groups: Mapping[str, Races], setting: str) -> Figure:
    """A row of panels for each group, and a column for each thread count."""
    heights = [len(next(iter(races.values()))) for races in groups.values()]
    figure = Figure(figsize=(9, 1.5 + 0.2 * sum(heights)), layout="constrained")
    figure.suptitle(f"Speed-up over the fastest peer, float32\n{setting}", size=8)
    figure.supxlabel("Bar: untuned. Line: the rounds' range. Diamond: tuned.", size=8)
    columns = len(next(iter(groups.values())))
    panels = figure.subplots(
        len(groups), columns, sharex=True, sharey="row", squeeze=False, height_ratios=heights
    )
    for row, (title, races) in zip(panels, groups.items(), strict=True):
        for axes, (threads, by_model) in zip(row, races.items(), strict=True):
            axes.set(title=f"{title}, {plural(threads, 'thread')}", xscale="log")
            axes.axvline(1, color=_INK, linewidth=0.8)
            for name, race in by_model.items():
                speedup, rounds = race.speedup(), race.speedups()
                axes.barh(name, speedup - 1, left=1, color=_WIN if speedup >= 1 else _LOSS)
                axes.plot([min(rounds), max(rounds)], [name, name], color=_INK, linewidth=0.8)
                if TUNED in race.rounds:
                    axes.plot(race.speedup(TUNED), name, "D", color="white", mec=_INK)
        row[0].invert_yaxis()
    low, high = panels[0, 0].get_xlim()
    ticks = [tick for tick in _TICKS if low <= tick <= high]
    panels[0, 0].set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    panels[0, 0].minorticks_off()
    return figure
