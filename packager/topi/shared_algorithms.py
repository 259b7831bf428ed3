"""One algorithm for a layer, on all CPU levels and shapes, so that they share its weights."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence

from packager.target import Target
from packager.topi.selection import Choice, candidates
from packager.topi.workload import Workload


def shared_choices(
    workloads: Sequence[Workload], targets: Sequence[Target], preferred: Collection[str] = ()
) -> Mapping[tuple[Workload, Target], Choice]:
    """Each one's default schedule on each target, for the algorithm that slows the worst-off least.

    The algorithm is one of `preferred`, if any of those can run them all.
    """
    tasks = list(itertools.product(workloads, targets))
    options = [_best_by_algorithm(*task) for task in tasks]
    common = [name for name in options[0] if all(name in each for each in options)]
    if not common and len(workloads) > 1:
        apart = (shared_choices([workload], targets, preferred) for workload in workloads)
        return {task: choice for choices in apart for task, choice in choices.items()}
    if not common:
        return dict.fromkeys(tasks, Choice(workloads[0]))

    def slowdowns(name: str) -> list[float]:
        ratios = (each[name][0] / min(price for price, _ in each.values()) for each in options)
        return sorted(ratios, reverse=True)

    algorithm = min([name for name in common if name in preferred] or common, key=slowdowns)
    return {task: each[algorithm][1] for task, each in zip(tasks, options, strict=True)}


def _best_by_algorithm(workload: Workload, target: Target) -> dict[str, tuple[float, Choice]]:
    """The price of each algorithm's default schedule, with that schedule."""
    best = {}
    for template in candidates(workload, target):
        if schedules := list(template.space()):
            schedule = min(schedules, key=template.cycles)
            price = max(template.price(schedule), 1.0)
            best[template.algorithm] = price, Choice(workload, template, schedule)
    return best
