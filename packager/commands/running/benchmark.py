"""Times a bundle and its kernels, for `packager bench`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from packager.commands.console.terminal import report
from packager.commands.running.cases import Case
from packager.commands.running.clocks import Clock, clock_of
from packager.commands.running.roofline import Roofline, measure_roofline, note_on
from packager.runtime.model import Model, gpu_name, thread_count

_EMULATED = "this runs under an emulator, so its times say nothing of a real CPU"
_UNCOUNTED = (
    "GFLOP/s and rooflines are left out except at the typical sizes, for which the bundle "
    "counts its work"
)
_MIN_RUNS = 5


@dataclass(frozen=True)
class Durations:
    """In seconds."""

    warm_up: float
    timed: float
    probe: float  # of the roofline


@dataclass(frozen=True)
class Timing:
    name: str
    target: str
    cpu: str
    gpu: str | None
    emulated: bool
    threads: int
    runs: int
    median_ms: float
    min_ms: float
    p90_ms: float
    gflop_per_s: float | None


@dataclass(frozen=True)
class KernelTiming:
    name: str
    ops: Sequence[str]
    algorithm: str
    output_shape: Sequence[int]
    median_ms: float
    share: float
    gflop_per_s: float | None
    roofline_ms: float | None
    bound: str | None
    note: str | None  # a key of NOTES


@dataclass(frozen=True)
class Result:
    """Of one of the bundle's shapes."""

    case: Case
    timing: Timing
    kernels: Sequence[KernelTiming] | None = None
    roofline: Roofline | None = None


def benchmark(
    model: Model, cases: Iterable[Case], durations: Durations, profile: bool
) -> list[Result]:
    results: list[Result] = []
    roofline, is_probed = None, False
    for case in cases:
        clock = clock_of(model, case.feed, case.history)
        if clock.is_emulated and not results:
            report("warning", _EMULATED)
        if not case.is_typical and all(each.case.is_typical for each in results):
            report("note", _UNCOUNTED)
        clock.time_runs(durations.warm_up, at_least=1)
        timing = _timing(model, clock, clock.time_runs(durations.timed, _MIN_RUNS), case)
        kernels = None
        if profile:
            steps = clock.time_steps(durations.timed, _MIN_RUNS)
            if case.is_typical and not (is_probed or timing.emulated or timing.gpu):
                roofline = measure_roofline(model, case.variant, durations.probe, _MIN_RUNS)
                is_probed = True
            kernels = _kernel_timings(steps, case, roofline if case.is_typical else None)
        results.append(Result(case, timing, kernels, roofline if case.is_typical else None))
    return results


def _timing(model: Model, clock: Clock, seconds: Sequence[float], case: Case) -> Timing:
    manifest = case.variant
    fastest, median, p90 = np.percentile(seconds, [0, 50, 90]).tolist()
    return Timing(
        name=manifest["name"],
        target=manifest["target"],
        cpu=clock.cpu,
        gpu=gpu_name(model),
        emulated=clock.is_emulated,
        threads=thread_count(model),
        runs=len(seconds),
        median_ms=median * 1e3,
        min_ms=fastest * 1e3,
        p90_ms=p90 * 1e3,
        gflop_per_s=_rate(case, sum(node["flops"] for node in manifest["nodes"]), median),
    )


def _kernel_timings(
    steps: Sequence[Sequence[float]], case: Case, roofline: Roofline | None
) -> list[KernelTiming]:
    manifest = case.variant
    medians = np.median(steps, axis=0).tolist()
    total = sum(medians)
    limits = [roofline.least_ms(node) if roofline else (None, None) for node in manifest["nodes"]]
    return [
        KernelTiming(
            name=node["name"],
            ops=node["ops"],
            algorithm=node["algorithm"],
            output_shape=node["output_shape"],
            median_ms=seconds * 1e3,
            share=ratio(seconds, total),
            gflop_per_s=_rate(case, node["flops"], seconds),
            roofline_ms=least,
            bound=bound,
            note=note_on(node, seconds * 1e3, least, bound) if case.is_typical else None,
        )
        for node, seconds, (least, bound) in zip(manifest["nodes"], medians, limits, strict=True)
    ]


def _rate(case: Case, flops: int, seconds: float) -> float | None:
    return ratio(flops / 1e9, seconds) if case.is_typical else None


def ratio(amount: float, seconds: float) -> float:
    return amount / seconds if seconds else 0.0  # a kernel can be quicker than the clock's tick
