"""`packager inspect LOG --html`: one page with no scripts, which plots each task's search."""

from __future__ import annotations

import io
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from packager.commands.console.terminal import plural
from packager.commands.reports.pages import text, write_page
from packager.errors import PackagerError
from packager.tune.evidence import Evidence
from packager.tune.gains import gain_cells, gain_of
from packager.tune.keys import label_of
from packager.tune.records import Candidate, TrialStage

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CHECKS = {TrialStage.CONFIRM: 1.2, TrialStage.MODEL: 1.45}  # the trials run from 0 to 1
_LOWEST, _HIGHEST = 0.5, 1000  # speedups beyond these, and failures, sit on the edge
_GREY, _ORANGE = "#888", "#d70"
# Each kind's fill and edge.
_DOTS = {
    "trial": (_GREY, _GREY),
    "default": ("none", _GREY),
    "failed": ("#d33", "#d33"),
    "check": (_ORANGE, _ORANGE),
}
# Over matplotlib's defaults, not the user's matplotlibrc, so that a log always gives one page.
_STYLE = {"svg.hashsalt": "packager", "svg.fonttype": "none", "axes.edgecolor": _GREY}
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


def write_plots(path: Path, log: Path, tasks: Sequence[Evidence]) -> None:
    try:
        from matplotlib import style
    except (ImportError, ValueError) as error:  # the second for a wrong MPLBACKEND
        raise PackagerError(
            f"plotting a log needs matplotlib, which cannot be imported: {error}\n"
            '  install the "plot" extra, aot-packager[plot], or run: pip install matplotlib'
        ) from error
    with style.context(["default", _STYLE]):
        figures = "\n".join(map(_figure, tasks)) or "<p>The log has no records.</p>"
    write_page(path, "tuning.html.in", name=text(log.name), figures=figures)


def _figure(task: Evidence) -> str:
    """The log's own text goes in the caption, where matplotlib cannot take it for mathtext."""
    from matplotlib.figure import Figure

    record, winner = task.records[0], task.winner()
    *_, gain, schedule = gain_cells(gain_of(task))
    outcome = f"a build gets {gain}" if winner else "nothing was timed"
    figure, file = Figure(figsize=(4.5, 2.5)), io.StringIO()
    axes = figure.add_axes((0.13, 0.12, 0.85, 0.85))
    label = _plot(axes, task, 1 / winner.ratio if winner else 1)
    figure.savefig(file, format="svg", transparent=True, metadata=_NO_METADATA)
    # Without the XML prologue, or the groups' ids, which every plot on the page would repeat.
    svg = "".join(file.getvalue().partition("<svg")[1:]).replace("<g id=", "<g class=")
    return (
        f"<figure><figcaption><b>{text(label_of(record.workload))}</b><br>"
        f"{text(record.target)}, {plural(record.threads, 'thread')}: {outcome}<br>{text(schedule)}"
        f'</figcaption>\n<div role="img" aria-label="{label}">{svg}</div></figure>'
    )


def _speedups(task: Evidence, stage: TrialStage) -> list[tuple[Candidate, float]]:
    """Of each record over the default. A failure's is 0."""
    ratios = ((each.candidate, task.ratio(each)) for each in task.records if each.stage is stage)
    return [(candidate, 1 / ratio if ratio else 0) for candidate, ratio in ratios]


def _plot(axes: Axes, task: Evidence, taken: float) -> str:
    """Returns the plot in words."""
    trials = _speedups(task, TrialStage.SEARCH)
    xs = [number / max(1, len(trials)) for number in range(len(trials) + 1)]
    # The default's own trial differs from 1 only by noise.
    others = (speedup * (candidate != task.default) for candidate, speedup in trials)
    best = list(itertools.accumulate(others, max, initial=1.0))
    axes.step(xs, list(map(_height, best)), "--", where="post", color=_GREY, linewidth=1)
    axes.axhline(_height(taken), color="#27c", linewidth=2)

    dots, latest = [], {}
    for x, (candidate, speedup) in zip(xs[1:], trials, strict=True):
        dots.append(("default" if candidate == task.default else "trial", x, speedup))
        latest[candidate] = x, _height(speedup)
    for stage, x in _CHECKS.items():
        for candidate, speedup in _speedups(task, stage):
            dots.append(("check", x, speedup))
            (start, height), y = latest.get(candidate, (x, _height(speedup))), _height(speedup)
            axes.plot([start, x], [height, y], color=_ORANGE, alpha=0.5, linewidth=1, gid="link")
            latest[candidate] = x, y
    for name, (fill, edge) in _DOTS.items():
        if own := [(x, _height(y)) for kind, x, y in dots if (kind if y else "failed") == name]:
            axes.plot(*zip(*own, strict=True), "o", ms=4, mfc=fill, mec=edge, gid=name)

    axes.set_xticks([0.5, *_CHECKS.values()], [plural(len(trials), "trial"), *_CHECKS])
    axes.set_xlim(0, 1.6)
    axes.yaxis.set_major_formatter("{x:.2f}x")
    axes.locator_params("y", nbins=4)
    axes.tick_params(length=0)
    return f"best trial {best[-1]:.2f} times the default's speed; a build gets {taken:.2f}"


def _height(speedup: float) -> float:
    return min(max(_LOWEST, speedup), _HIGHEST)
