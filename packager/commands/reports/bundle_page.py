"""`packager inspect DIR --html`: the fused graph, where the time goes, and the memory plan."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from packager.commands.console.flags import Sizes
from packager.commands.console.labels import variant_label
from packager.commands.console.terminal import format_schedule, format_shape, plural, report
from packager.commands.reports.drawings import graph_rows, memory_plan
from packager.commands.reports.pages import text, write_page
from packager.commands.running.cases import each_case, each_size, matching_shapes
from packager.commands.running.clocks import clock_of
from packager.commands.running.opening import open_bundle
from packager.errors import PackagerError
from packager.runtime.manifest import shapes_of
from packager.runtime.model import gpu_name, thread_count

_SECONDS, _MIN_RUNS = 0.5, 4
_BAR_WIDTH = 100


@dataclass(frozen=True)
class TimingFlags:
    inputs: Path | None
    dim: Sizes
    threads: int
    runner: str | None
    ssh: str | None


@dataclass(frozen=True)
class _Profile:
    variant: Mapping[str, Any]
    ms: Sequence[float] | None  # of each kernel
    origin: str
    sizes: Mapping[str, int] = field(default_factory=dict)  # of ranged dimensions

    @property
    def shares(self) -> list[float]:
        costs = self.ms or [node["flops"] for node in self.variant["nodes"]]
        total = sum(costs) or 1
        return [cost / total for cost in costs]


def write_bundle_page(
    path: Path,
    bundle: Path,
    manifest: Mapping[str, Any],
    facts: Iterable[tuple[str, str]],
    timing: TimingFlags,
) -> None:
    shapes = shapes_of(manifest)
    chosen = [shapes[number] for number in matching_shapes(shapes, timing.dim)]
    for shape in chosen:
        each_size(shape, timing.dim)  # a wrong --dim is an error, even where the bundle cannot run
    try:
        profiles = _measure(bundle, timing)
    except PackagerError as error:
        if timing.inputs or timing.runner or timing.ssh:
            raise
        report("warning", f"the page has no times, as the bundle does not run here: {error}")
        origin = (
            "The bundle could not be run, so a share is of the arithmetic, not of the time. "
            "A Winograd kernel counts as the direct convolution that it replaces."
        )
        profiles = [_Profile(shape, None, origin) for shape in chosen]
    write_page(
        path,
        "bundle.html.in",
        name=text(manifest["name"]),
        facts="".join(f"<dt>{text(key)}</dt><dd>{text(value)}</dd>" for key, value in facts),
        sections="\n".join(_section(n, profile) for n, profile in enumerate(profiles)),
    )


def _measure(bundle: Path, timing: TimingFlags) -> list[_Profile]:
    profiles = []
    with open_bundle(bundle, timing.threads, timing.runner, timing.ssh) as model:
        for case in each_case(model, bundle, timing.inputs, timing.dim):
            clock = clock_of(model, case.feed, case.history)
            ms = (np.median(clock.time_steps(_SECONDS, _MIN_RUNS), axis=0) * 1e3).tolist()
            threads = plural(thread_count(model), "thread")
            device = gpu_name(model) or f"{threads} of {clock.cpu}"
            caveat = " That was under an emulator, so it says nothing of a real CPU."
            origin = f"They took {sum(ms):.3f} ms on {device}.{caveat if clock.is_emulated else ''}"
            profiles.append(_Profile(case.variant, ms, origin, case.sizes))
    return profiles


def _section(number: int, profile: _Profile) -> str:
    variant, anchor = profile.variant, f"shape{number}-kernel"
    title = plural(len(variant["nodes"]), "kernel") + variant_label(variant, profile.sizes)
    return "\n".join(
        [
            f"<details{'' if number else ' open'}><summary>{text(title)}</summary>",
            f"<p>{text(profile.origin)}</p>",
            "<h3>By algorithm</h3>",
            _algorithms(profile),
            f"<h3>Memory plan{', at the largest sizes' * bool(variant.get('dimensions'))}</h3>",
            memory_plan(variant, anchor),
            "<h3>Fused graph</h3>",
            "<p>A row is a kernel, in the order of the calls. Winograd is orange, other templates "
            "are blue, and generic loops grey. Point at an algorithm for its schedule.</p>",
            _graph(profile, anchor),
            "</details>",
        ]
    )


def _algorithms(profile: _Profile) -> str:
    shares = defaultdict(list)
    for node, share in zip(profile.variant["nodes"], profile.shares, strict=True):
        shares[node["algorithm"]].append(share)
    ranked = sorted(shares.items(), key=lambda item: -sum(item[1]))
    rows = (
        f"<tr>{_cell(name)}{_number(len(own))}{_share(sum(own), sum(ranked[0][1]))}</tr>"
        for name, own in ranked
    )
    return _table(("algorithm", "kernels", "share", ""), rows)


def _graph(profile: _Profile, anchor: str) -> str:
    variant, shares = profile.variant, profile.shares
    inputs, nodes, outputs = variant["inputs"], variant["nodes"], variant["outputs"]
    buffers = {(b["region"], b["name"]): n for n, b in enumerate(variant["buffers"])}
    fed = [buffers.get(("input", port["name"])) for port in inputs]
    sources: list[list[int]] = [[] for _ in inputs]
    sources += (
        [row for row, buffer in enumerate(fed) if buffer in node["reads"]]
        + [len(inputs) + earlier for earlier in node["after"]]
        for node in nodes
    )
    sources += (
        [row for row, node in enumerate(nodes, len(inputs)) if buffer in node["writes"]]
        for buffer in (buffers.get(("output", port["name"])) for port in outputs)
    )
    kinds = ["port"] * len(inputs) + list(map(_kind, nodes)) + ["port"] * len(outputs)
    lanes, most = graph_rows(sources, kinds), max(shares, default=0)

    def port_row(role: str, port: Mapping[str, Any]) -> str:
        cells = (f"{role}, {port['dtype']}", port["name"], format_shape(port["shape"]))
        return f'<tr class="port"><td></td><td>{next(lanes)}</td>{"".join(map(_cell, cells))}</tr>'

    def kernel_row(number: int, node: Mapping[str, Any]) -> str:
        named = (" + ".join(node["ops"]), node["name"], format_shape(node["output_shape"]))
        tuned = ", tuned" if node["schedule_source"] == "tuned" else ""
        return (
            f'<tr id="{anchor}{number}">{_number(number)}<td>{next(lanes)}</td>'
            + "".join(map(_cell, named))
            + _cell(node["algorithm"] + tuned, format_schedule(node["schedule"]))
            + _number(f"{profile.ms[number]:.3f}" if profile.ms else "")
            + f"{_share(shares[number], most)}</tr>"
        )

    rows = [
        *(port_row("input", port) for port in inputs),
        *(kernel_row(number, node) for number, node in enumerate(nodes)),
        *(port_row("output", port) for port in outputs),
    ]
    return _table(("#", "", "operators", "name", "result", "algorithm", "ms", "share", ""), rows)


def _kind(node: Mapping[str, Any]) -> str:
    return next((k for k in ("winograd", "generic") if node["algorithm"].startswith(k)), "template")


def _table(titles: Sequence[str], rows: Iterable[str]) -> str:
    numeric = ("#", "kernels", "ms", "share")
    head = "".join(f'<th class="{"number" * (t in numeric)}">{t}</th>' for t in titles)
    body = "\n".join(rows)
    return (
        f'<div class="scroll"><table><thead><tr>{head}</tr></thead>\n'
        f"<tbody>{body}</tbody></table></div>"
    )


def _cell(words: str, detail: str = "") -> str:
    """A long one is cut short, and shows whole under the pointer."""
    return f'<td title="{text(detail or words)}">{text(words)}</td>'


def _number(value: object) -> str:
    return f'<td class="number">{text(value)}</td>'


def _share(share: float, most: float) -> str:
    width = _BAR_WIDTH * share / most if most else 0
    bar = f'<rect class="bar" y="6" width="{width:.1f}" height="12"/>'
    return _number(f"{share:.1%}") + f'<td><svg width="{_BAR_WIDTH}" height="24">{bar}</svg></td>'
