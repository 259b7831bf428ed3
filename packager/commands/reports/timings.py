"""What `packager bench` prints."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from packager.commands.console.terminal import (
    format_ops,
    format_shape,
    plural,
    print_json,
    print_table,
)
from packager.commands.running.benchmark import KernelTiming, Result, Timing, ratio
from packager.commands.running.roofline import NOTES, Roofline
from packager.errors import escape

_MARKS: Mapping[str | None, str] = {name: f"[{name[0]}]" for name in NOTES}


def print_timings(results: Sequence[Result], as_json: bool) -> None:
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


def _as_json(result: Result) -> dict[str, object]:
    fields: dict[str, object] = asdict(result.timing) | {"dim": result.case.dim}
    if result.kernels is not None:
        fields["roofline"] = result.roofline and asdict(result.roofline)
        fields["kernels"] = [asdict(kernel) for kernel in result.kernels]
    return fields


def _print_kernels(kernels: Sequence[KernelTiming]) -> None:
    rows = [
        (
            str(position),
            f"{kernel.median_ms:.3f}",
            f"{kernel.share:.1%}",
            "-" if kernel.gflop_per_s is None else f"{kernel.gflop_per_s:.1f}",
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


def _beside_roofline(kernel: KernelTiming) -> tuple[str, ...]:
    if kernel.roofline_ms is None or kernel.bound is None:
        return ()
    reached = ratio(kernel.roofline_ms, kernel.median_ms)
    # Only a limit has shares. Against anything else, the kernel has a speedup.
    is_limit = reached <= 1 and (kernel.note, kernel.bound) != ("winograd", "arithmetic")
    cell = f"{reached:.0%}" if is_limit else f"{reached:.2f}x"
    return f"{kernel.roofline_ms:.3f}", cell, kernel.bound


def _print_roofline(roofline: Roofline, kernels: Sequence[KernelTiming]) -> None:
    mark = f" {_MARKS['winograd']}" * any(kernel.note == "winograd" for kernel in kernels)
    dots = "".join(f" ({n:g}x for {name})" for name, n in roofline.dot_speedups.items())
    print(
        f"roofline {sum(kernel.roofline_ms or 0 for kernel in kernels):.3f} ms{mark}, at "
        f"{roofline.peak_gflop_per_s:.1f} GFLOP/s{dots}, {roofline.weights_gb_per_s:.1f} GB/s for "
        f"weights and {roofline.tensors_gb_per_s:.1f} GB/s for other tensors"
    )


def _print_timing(timing: Timing, label: str) -> None:
    device = timing.gpu or f"{plural(timing.threads, 'thread')} of {timing.cpu}"
    print(escape(f"{timing.name}{label and f' with {label}'} for {timing.target}, on {device}"))
    rate = "" if timing.gflop_per_s is None else f"; {timing.gflop_per_s:.1f} GFLOP/s"
    print(
        f"median {timing.median_ms:.3f} ms, min {timing.min_ms:.3f} ms, "
        f"p90 {timing.p90_ms:.3f} ms over {timing.runs} runs{rate}"
    )
