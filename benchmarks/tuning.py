"""Measure the tuner, and print Markdown tables.

    python -m benchmarks.tuning gains MODELS_DIR [NAME ...] [--trials 1000] [--logs DIR]
    python -m benchmarks.tuning search MODELS_DIR [NAME ...] [--logs DIR]

`gains` tunes whole models: it gives the trials a second, and the tuned speed over the untuned.
`search` measures some layers' spaces in full, then replays searches against them.
All measurements go into logs, so a run that is stopped goes on, and one that ended only reports.
"""

from __future__ import annotations

import argparse
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

import packager
from benchmarks.models import find_models, fixed_dimensions
from packager.commands.console import flags
from packager.commands.console.exits import exit_status
from packager.commands.running.timing import cpu_name
from packager.import_.inputs import Bindings
from packager.pipeline import LoweringOptions, lower
from packager.target import resolve_target
from packager.tune.cost_models import cost_model_named
from packager.tune.log_file import LogWriter, read_log
from packager.tune.measure.local import LocalRunner
from packager.tune.measure.race import race_bundles
from packager.tune.measure.runner import Outcome
from packager.tune.records import TrialStage
from packager.tune.search import Search
from packager.tune.session import BATCH
from packager.tune.tasks import Task, find_tasks

_MODELS = ("resnet18", "resnet50", "googlenet", "mobilenet_v2")
# Each layer's model, and its label in the table of gains.
_LAYERS = {
    "pointwise_56": ("resnet50", "Conv+Relu 1x1 1x256x56x56 -> 1x64x56x56"),
    "pointwise_14": ("resnet50", "Conv+Add+Relu 1x1 1x256x14x14 -> 1x1024x14x14"),
    "strided_3x3": ("resnet18", "Conv+Relu 3x3 1x256x14x14 -> 1x512x7x7"),
    "depthwise": ("convnext_tiny", "Conv 7x7 1x96x56x56 -> 1x96x56x56"),
    "winograd_3x3": ("googlenet", "Conv+Relu 3x3 1x32x7x7 -> 1x128x7x7"),
}
_NEAR_BEST = 1.03
_SEEDS = range(10)
_RACES = 3
_REMEASURED = 16  # a space's best, so that luck does not set the mark that searches must reach
_JOB = 32


def _gains(folder: Path, names: Sequence[str], logs: Path, threads: int, trials: int) -> None:
    outcomes = ("untuned ms", "tuned ms", "speed-up", "defaults / best measured")
    _row("model", "new trials", "trials/s", "whole run, s", *outcomes)
    _row(*["---"] * 8)
    speedups = []
    for model in find_models(folder, names or _MODELS):
        log = logs / f"{model.stem}.log"
        count, search_seconds, seconds = _tune(model, log, threads, trials)
        untuned, tuned = _race(model, log, threads)
        speedups.append(untuned / tuned)
        rate = f"{count / search_seconds:.1f}" if count else "-"
        times = (f"{each * 1e3:.2f}" for each in (untuned, tuned))
        ratios = (f"{each:.3f}" for each in (speedups[-1], _slack(model, log, threads)))
        _row(model.stem, count, rate, f"{seconds:.0f}", *times, *ratios)
    print(f"\ngeometric mean {statistics.geometric_mean(speedups):.3f}, lowest {min(speedups):.3f}")


def _tune(model: Path, log: Path, threads: int, trials: int) -> tuple[int, float, float]:
    """The new trials, the seconds up to the last one with start-up included, and all seconds."""
    start, moments = time.monotonic(), []

    def note_trial(stage: str, done: int, total: int) -> None:
        if stage.startswith("task "):
            moments.append(time.monotonic() - start)

    dim = fixed_dimensions(model)
    table = packager.autotune(
        model, log, threads=threads, trials=trials, dim=dim, progress=note_trial
    )
    log.with_suffix(".txt").write_text(table + "\n")
    return len(moments), max(moments, default=0), time.monotonic() - start


def _race(model: Path, log: Path, threads: int) -> tuple[float, float]:
    """Fresh builds and fresh runs, so none of the times on which the winners were chosen."""
    with tempfile.TemporaryDirectory() as folder:
        untuned, tuned = Path(folder, "untuned"), Path(folder, "tuned")
        dim = fixed_dimensions(model)
        packager.build(model, untuned, dim=dim)
        packager.build(model, tuned, dim=dim, tuning_log=log, tuned_for_threads=threads)
        races = [race_bundles(untuned, tuned, threads).whole for _ in range(_RACES)]
    return sorted(races, key=lambda race: race[1] / race[0])[_RACES // 2]


def _slack(model: Path, log: Path, threads: int) -> float:
    """The kernels' time by default, over that with each one's best when timed again."""
    records, default, best = read_log(log).records, 0.0, 0.0
    for task in _tasks(model, threads):
        task.records = list(filter(task.accepts, records))
        if times := [r.baseline.seconds for r in task.records if r.baseline.seconds]:
            seconds = len(task.steps) * statistics.median(times)
            ratios = (each.ratio for each in task.evidence().ranking(TrialStage.CONFIRM))
            default, best = default + seconds, best + seconds * min((1, *ratios))
    return default / best


def _search(folder: Path, names: Sequence[str], logs: Path, threads: int) -> None:
    if unknown := set(names) - set(_LAYERS):
        raise packager.PackagerError(f"no layer {min(unknown)}\n  use: {', '.join(_LAYERS)}")
    print(
        f"Trials to get within {_NEAR_BEST - 1:.0%} of the best, median of {len(_SEEDS)} seeds.\n"
    )
    print("A search takes 1 trial where the default is that near already.\n")
    searches = ("random sampling", "evolution alone", "with XGBoost", "XGBoost / sampling")
    _row("layer", "schedules", "near the best", "default / best", *searches)
    _row(*["---"] * 8)
    for name in names or _LAYERS:
        task = _layer(folder, name, threads)
        ratios = _measure_space(task, logs / f"space_{name}.log")
        good = set(np.flatnonzero(ratios <= ratios.min() * _NEAR_BEST).tolist())
        orders = (
            [iter(np.random.default_rng(s).permutation(len(ratios)).tolist()) for s in _SEEDS],
            [_replay(task, ratios, "random", seed) for seed in _SEEDS],
            [_replay(task, ratios, "xgboost", seed) for seed in _SEEDS],
        )
        trials = [
            statistics.median(_trials_to_reach(good, order) for order in each) for each in orders
        ]
        slack, share = ratios[task.default] / ratios.min(), trials[2] / trials[0]
        _row(name, len(ratios), len(good), f"{slack:.2f}", *trials, f"{share:.2f}")


def _tasks(model: Path, threads: int) -> list[Task]:
    calls = lower(model, LoweringOptions(Bindings(dim=fixed_dimensions(model)))).calls
    return find_tasks(calls, resolve_target("host"), threads)


def _layer(folder: Path, name: str, threads: int) -> Task:
    model_name, label = _LAYERS[name]
    [model] = find_models(folder, [model_name])
    tasks = _tasks(model, threads)
    if found := next((task for task in tasks if task.label == label), None):
        return found
    raise packager.PackagerError(f"{model} has no task {label}\n  correct _LAYERS")


def _measure_space(task: Task, log: Path) -> np.ndarray:
    """Each schedule's time over the default's."""
    with LogWriter(log) as writer, closing(LocalRunner()) as runner:
        default = task.space.candidates[task.default]
        task.records = [
            record
            for record in writer.earlier.records
            if task.accepts(record) and record.baseline.candidate == default
        ]

        def measure(points: Sequence[int], stage: TrialStage) -> bool:
            """Those that the log lacks. Returns whether there were any."""
            done = {task.space.points[r.candidate] for r in task.records if r.stage is stage}
            points = [point for point in points if point not in done]
            jobs = [
                task.job(points[start : start + _JOB], is_thorough=stage is TrialStage.CONFIRM)
                for start in range(0, len(points), _JOB)
            ]
            for _, outcome in runner.measure(jobs):
                if outcome.config == task.problem.default and outcome.error:
                    raise packager.PackagerError(f"the default failed: {outcome.error}")
                task.records.append(task.record(stage, outcome))
                writer.append(task.records[-1])
            return bool(points)

        measure(range(len(task.space)), TrialStage.SEARCH)
        while measure(np.argsort(_ratios(task))[:_REMEASURED].tolist(), TrialStage.CONFIRM):
            pass
    return _ratios(task)


def _ratios(task: Task) -> np.ndarray:
    ratios, evidence = np.full(len(task.space), math.inf), task.evidence()
    for each in (*evidence.ranking(TrialStage.SEARCH), *evidence.ranking(TrialStage.CONFIRM)):
        ratios[task.space.points[each.candidate]] = each.ratio
    return ratios


def _replay(task: Task, ratios: np.ndarray, cost_model: str, seed: int) -> Iterator[int]:
    """The points that the tuner would measure, starting with no log and no other task."""
    task.records = []
    rng = np.random.default_rng(seed)
    replayed = Search([task], cost_model_named(cost_model)([task], rng), rng)
    while batch := replayed.propose(BATCH):
        for point in batch[1]:
            yield point
            seconds = float(ratios[point]) if np.isfinite(ratios[point]) else None
            outcome = Outcome(task.config(point), seconds=seconds, default_seconds=1.0)
            replayed.observe(task, task.record(TrialStage.SEARCH, outcome))


def _trials_to_reach(good: set[int], points: Iterator[int]) -> int:
    return next(count for count, point in enumerate(points, 1) if point in good)


def _row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("part", choices=("gains", "search"))
    add("folder", type=Path, metavar="MODELS_DIR", help="holds NAME.onnx files")
    add("names", nargs="*", metavar="NAME", help=f"models, or layers: {', '.join(_LAYERS)}")
    add("--logs", type=Path, default=Path("build/tuning"), metavar="DIR")
    add("--threads", type=flags.count, default=2, metavar="N")
    add("--trials", type=flags.count, default=1000, metavar="N", help="for each model")
    options = parser.parse_args()
    print(f"{cpu_name()}, {resolve_target('host').name}, {options.threads} threads\n")
    if options.part == "gains":
        _gains(options.folder, options.names, options.logs, options.threads, options.trials)
    else:
        _search(options.folder, options.names, options.logs, options.threads)


if __name__ == "__main__":
    sys.exit(exit_status(main))
