"""`packager inspect LOG --html`: one page with no scripts, which plots each task's search."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path

from packager.commands.console.terminal import plural
from packager.commands.reports.pages import text, write_page
from packager.tune.evidence import Evidence
from packager.tune.gains import gain_cells, gain_of
from packager.tune.keys import label_of
from packager.tune.records import Candidate, TrialStage

_WIDTH, _HEIGHT = 360, 200
_LEFT, _RIGHT, _TOP, _BOTTOM = 42, 348, 12, 168
_LAST_TRIAL = 244
_CHECKS = {
    TrialStage.CONFIRM: 280,
    TrialStage.MODEL: 326,
}  # a column each, to the right of the trials
_LABEL_HEIGHT = 12
_LOWEST = 0.5  # slower trials and failures sit on the lower edge


def write_plots(path: Path, log: Path, tasks: Sequence[Evidence]) -> None:
    figures = "\n".join(map(_figure, tasks)) or "<p>The log has no records.</p>"
    write_page(path, "tuning.html.in", name=text(log.name), figures=figures)


def _figure(task: Evidence) -> str:
    record, winner = task.records[0], task.winner()
    *_, gain, schedule = gain_cells(gain_of(task))
    outcome = f"a build gets {gain}" if winner else "nothing was timed"
    return (
        f"<figure><figcaption><b>{text(label_of(record.workload))}</b><br>"
        f"{text(record.target)}, {plural(record.threads, 'thread')}: {outcome}<br>{text(schedule)}"
        f"</figcaption>\n{_plot(task, 1 / winner.ratio if winner else 1.0)}</figure>"
    )


def _speedups(task: Evidence, stage: TrialStage) -> list[tuple[Candidate, float]]:
    """Of each record over the default. A failure's is 0."""
    ratios = ((each.candidate, task.ratio(each)) for each in task.records if each.stage is stage)
    return [(candidate, 1 / ratio if ratio else 0) for candidate, ratio in ratios]


def _plot(task: Evidence, taken: float) -> str:
    stages = {stage: _speedups(task, stage) for stage in TrialStage}
    trials = stages[TrialStage.SEARCH]
    highest = max([1.1, *(speedup for each in stages.values() for _, speedup in each)])

    def x(trial: int) -> float:
        return round(_LEFT + (_LAST_TRIAL - _LEFT) * trial / max(1, len(trials)), 1)

    def y(speedup: float) -> float:
        share = max(0, speedup - _LOWEST) / (highest - _LOWEST)
        return round(_BOTTOM - (_BOTTOM - _TOP) * share, 1)

    def dot(kind: str, across: float, speedup: float) -> str:
        kind = kind if speedup else "failed"
        return f'<circle class="{kind}" cx="{across}" cy="{y(speedup)}" r="2.5"/>'

    # The default's own trial differs from 1 only by noise.
    others = (speedup * (candidate != task.default) for candidate, speedup in trials)
    best = list(itertools.accumulate(others, max, initial=1.0))
    steps = "".join(f"H{x(trial)}V{y(speedup)}" for trial, speedup in enumerate(best))
    ticks = [1.0, *(tick for tick in (_LOWEST, highest) if abs(y(tick) - y(1)) >= _LABEL_HEIGHT)]
    titles = [(plural(len(trials), "trial"), (_LEFT + _LAST_TRIAL) // 2)]
    parts = [
        *(
            f'<path class="grid" d="M{_LEFT} {y(tick)}H{_RIGHT}"/>'
            f'<text class="tick" x="{_LEFT - 5}" y="{y(tick)}" dy="4">{tick:.2f}x</text>'
            for tick in ticks
        ),
        *(
            f'<text x="{across}" y="{_BOTTOM + 20}">{title}</text>'
            for title, across in (*titles, *_CHECKS.items())
        ),
        f'<path class="taken" d="M{_LEFT} {y(taken)}H{_RIGHT}"/>',
        f'<path class="best" d="M{_LEFT} {y(1)}{steps}"/>',
        *(
            dot("own" if candidate == task.default else "trial", x(number), speedup)
            for number, (candidate, speedup) in enumerate(trials, 1)
        ),
    ]
    latest = {candidate: (x(n), y(speedup)) for n, (candidate, speedup) in enumerate(trials, 1)}
    for stage, across in _CHECKS.items():
        for candidate, speedup in stages[stage]:
            here = across, y(speedup)
            start, height = latest.get(candidate, here)
            parts.append(f'<path class="link" d="M{start} {height}L{across} {y(speedup)}"/>')
            parts.append(dot("check", across, speedup))
            latest[candidate] = here
    label = f"best trial {best[-1]:.2f} times the default's speed; a build gets {taken:.2f}"
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{label}">'
        f"{''.join(parts)}</svg>"
    )
