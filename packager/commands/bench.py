"""`packager bench`."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from packager.commands.console.terminal import (
    format_ops,
    format_shape,
    plural,
    print_json,
    print_table,
    report,
)
from packager.commands.running.cases import Case, Sizes, each_case
from packager.commands.running.clocks import Clock, clock_of
from packager.commands.running.opening import open_bundle
from packager.commands.running.roofline import NOTES, Roofline, measure_roofline, note_on
from packager.errors import escape
from packager.runtime.model import gpu_name, thread_count

_EMULATED = "this runs under an emulator, so its times say nothing of a real CPU"
WARM_UP_SECONDS = 0.2
SECONDS = 1.0
_MIN_RUNS = 5
PROBE_SECONDS = 0.3
_MARKS: Mapping[str | None, str] = {name: f"[{name[0]}]" for name in NOTES}


@dataclass(frozen=True)
class _Timing:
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
    gflop_per_s: float


@dataclass(frozen=True)
class _KernelTiming:
    name: str
    ops: Sequence[str]
    algorithm: str
    output_shape: Sequence[int]
    median_ms: float
    share: float
    gflop_per_s: float
    roofline_ms: float | None
    bound: str | None
    note: str | None  # a key of NOTES


@dataclass(frozen=True)
class _Result:
    """Of one of the bundle's shapes."""

    case: Case
    timing: _Timing
    kernels: Sequence[_KernelTiming] | None = None
    roofline: Roofline | None = None


def main(
    bundle: Path,
    inputs: Path | None,
    dim: Sizes | None,
    threads: int,
    profile: bool,
    as_json: bool,
    runner: str | None,
    ssh: str | None,
) -> None:
    results: list[_Result] = []
    roofline = None
    with open_bundle(bundle, threads, runner, ssh) as model:
        for case in each_case(model, bundle, inputs, dim):
            clock = clock_of(model, case.feed)
            if clock.is_emulated and not results:
                report("warning", _EMULATED)
            timing = _time_model(clock, thread_count(model), gpu_name(model), case.variant)
            kernels = None
            if profile:
                steps = clock.time_steps(SECONDS, _MIN_RUNS)
                if not (results or timing.emulated or timing.gpu):
                    roofline = measure_roofline(model, case.variant, PROBE_SECONDS, _MIN_RUNS)
                kernels = _kernel_timings(steps, case.variant, roofline)
            results.append(_Result(case, timing, kernels, roofline))

    if as_json:
        objects = list(map(_as_json, results))
        print_json(objects[0] | ({"variants": objects} if results[0].case.label else {}))
        return
    for number, result in enumerate(results):
        if number:
            print()
        if result.kernels is not None:
            _print_kernels(result.kernels)
        _print_timing(result.timing, result.case.label)
        if result.kernels and result.roofline:
            _print_roofline(result.roofline, result.kernels)
    noted = {kernel.note for result in results for kernel in result.kernels or ()}
    if notes := [f"{_MARKS[name]} {note}" for name, note in NOTES.items() if name in noted]:
        print("", *(textwrap.fill(note, 100, subsequent_indent="    ") for note in notes), sep="\n")


def _as_json(result: _Result) -> dict[str, object]:
    fields: dict[str, object] = asdict(result.timing) | {"dim": result.case.dim}
    if result.kernels is not None:
        fields["roofline"] = result.roofline and asdict(result.roofline)
        fields["kernels"] = [asdict(kernel) for kernel in result.kernels]
    return fields


def _time_model(
    clock: Clock, threads: int, gpu: str | None, manifest: Mapping[str, Any]
) -> _Timing:
    clock.time_runs(WARM_UP_SECONDS, at_least=1)
    seconds = clock.time_runs(SECONDS, _MIN_RUNS)
    fastest, median, p90 = np.percentile(seconds, [0, 50, 90]).tolist()
    return _Timing(
        name=manifest["name"],
        target=manifest["target"],
        cpu=clock.cpu,
        gpu=gpu,
        emulated=clock.is_emulated,
        threads=threads,
        runs=len(seconds),
        median_ms=median * 1e3,
        min_ms=fastest * 1e3,
        p90_ms=p90 * 1e3,
        gflop_per_s=_ratio(sum(node["flops"] for node in manifest["nodes"]) / 1e9, median),
    )


def _kernel_timings(
    steps: Sequence[Sequence[float]], manifest: Mapping[str, Any], roofline: Roofline | None
) -> list[_KernelTiming]:
    medians = np.median(steps, axis=0).tolist()
    total = sum(medians)
    limits = [roofline.least_ms(node) if roofline else (None, None) for node in manifest["nodes"]]
    return [
        _KernelTiming(
            name=node["name"],
            ops=node["ops"],
            algorithm=node["algorithm"],
            output_shape=node["output_shape"],
            median_ms=seconds * 1e3,
            share=_ratio(seconds, total),
            gflop_per_s=_ratio(node["flops"] / 1e9, seconds),
            roofline_ms=least,
            bound=bound,
            note=note_on(node, seconds * 1e3, least, bound),
        )
        for node, seconds, (least, bound) in zip(manifest["nodes"], medians, limits, strict=True)
    ]


def _ratio(amount: float, seconds: float) -> float:
    return amount / seconds if seconds else 0.0  # a kernel can be quicker than the clock's tick


def _print_kernels(kernels: Sequence[_KernelTiming]) -> None:
    rows = [
        (
            str(position),
            f"{kernel.median_ms:.3f}",
            f"{kernel.share:.1%}",
            f"{kernel.gflop_per_s:.1f}",
            *_beside_roofline(kernel),
            _MARKS.get(kernel.note, ""),
            kernel.algorithm,
            format_shape(kernel.output_shape),
            format_ops(kernel.ops),
            kernel.name,
        )
        for position, kernel in enumerate(kernels)
    ]
    limits = ("roofline", "reached", "bound") if kernels and kernels[0].bound else ()
    header = ("#", "ms", "share", "GFLOP/s", *limits, "", "algorithm", "output", "ops", "name")
    print_table([header, *rows], ">>>>" + ">><"[: len(limits)] + "<<<<<")
    print()


def _beside_roofline(kernel: _KernelTiming) -> tuple[str, ...]:
    if kernel.roofline_ms is None or kernel.bound is None:
        return ()
    reached = _ratio(kernel.roofline_ms, kernel.median_ms)
    # Only a limit has shares. Against anything else, the kernel has a speedup.
    is_limit = reached <= 1 and (kernel.note, kernel.bound) != ("winograd", "arithmetic")
    cell = f"{reached:.0%}" if is_limit else f"{reached:.2f}x"
    return f"{kernel.roofline_ms:.3f}", cell, kernel.bound


def _print_roofline(roofline: Roofline, kernels: Sequence[_KernelTiming]) -> None:
    mark = f" {_MARKS['winograd']}" * any(kernel.note == "winograd" for kernel in kernels)
    print(
        f"roofline {sum(kernel.roofline_ms or 0 for kernel in kernels):.3f} ms{mark}, at "
        f"{roofline.peak_gflop_per_s:.1f} GFLOP/s, {roofline.weights_gb_per_s:.1f} GB/s for "
        f"weights and {roofline.tensors_gb_per_s:.1f} GB/s for other tensors"
    )


def _print_timing(timing: _Timing, label: str) -> None:
    place = timing.gpu or f"{plural(timing.threads, 'thread')} of {timing.cpu}"
    print(escape(f"{timing.name}{label and f' with {label}'} for {timing.target}, on {place}"))
    print(
        f"median {timing.median_ms:.3f} ms, min {timing.min_ms:.3f} ms, "
        f"p90 {timing.p90_ms:.3f} ms over {timing.runs} runs; {timing.gflop_per_s:.1f} GFLOP/s"
    )
