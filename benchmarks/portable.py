"""Time each variant of a `--target x86-64` bundle against that level's own build.

    python -m benchmarks.portable MODELS_DIR [NAME ...] [--threads N] [--rounds N]

A CPU picks its best variant, so a lower one is timed in a copy that lacks those above it.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import packager
from benchmarks.models import find_models, fixed_dimensions
from benchmarks.tables import markdown
from packager.commands.console.exits import exit_status
from packager.commands.running.inputs import random_inputs
from packager.commands.running.timing import cpu_name, seconds_of
from packager.emit.bundle import write_bundle
from packager.import_.inputs import Bindings
from packager.pipeline import LoweringOptions, emit, lower
from packager.plan.program import Settings, plan_program
from packager.plan.sharing import groups_sharing_weights
from packager.runtime.manifest import read_manifest
from packager.target import resolve_target, resolve_variants
from packager.topi.selection import default_choice
from packager.topi.used_features import bundle_targets
from packager.tune.advice import Advice

BUILDS = ("portable", "same algorithms", "own algorithms")


def build_levels(model: Path, folder: Path) -> Iterator[tuple[str, list[Path]]]:
    """For each level that this CPU has, the bundles of BUILDS."""
    lowered = lower(model, LoweringOptions(Bindings(dim=fixed_dimensions(model))))
    workloads = [call.workload for call in lowered.calls]
    targets = bundle_targets(workloads, resolve_variants("x86-64"))
    (own,) = bundle_targets(workloads, [resolve_target("x86-64")])
    groups = groups_sharing_weights(lowered.calls)
    shared = Advice((), None, is_strict=False).shared_chooser(groups, targets)
    settings = Settings("model", targets[0], 3, shared, fallbacks=targets[1:])
    plan = plan_program([lowered], settings)
    for index in range(targets.index(own), len(targets)):
        variant = plan.variants[index]
        bundles = [folder / f"{index}-{number}" for number in range(len(BUILDS))]
        write_bundle(replace(plan, variants=plan.variants[index:]), bundles[0])
        for choose, bundle in zip((shared, default_choice), bundles[1:], strict=True):
            emit([lowered], Settings("model", variant.target, 3, choose), bundle)
        yield variant.target.name, bundles


def time_rounds(bundles: Sequence[Path], threads: int, rounds: int) -> list[list[float]]:
    """The bundles take turns, so that a drifting clock rate touches all alike."""
    with ExitStack() as stack:
        models = [stack.enter_context(packager.load(bundle, threads)) for bundle in bundles]
        feed = random_inputs(models[0].inputs)
        runs = [partial(model.run, feed, model.run(feed)) for model in models]
        return [[seconds_of(run) for run in runs] for _ in range(rounds)]


def row(bundles: Sequence[Path], threads: int, rounds: int) -> list[str]:
    times = np.array(time_rounds(bundles, threads, rounds))
    ours, _, theirs = (read_manifest(bundle)["nodes"] for bundle in bundles)
    changed = sum(a["algorithm"] != b["algorithm"] for a, b in zip(ours, theirs, strict=True))
    ratios = (f"{ratio:.2f}" for ratio in np.median(times[:, :1] / times[:, 1:], axis=0))
    return [f"{np.median(times[:, 0]) * 1e3:.1f}", *ratios, f"{changed} of {len(ours)}"]


def main() -> None:
    parser = argparse.ArgumentParser(description="Time a portable bundle on each CPU level.")
    parser.add_argument("folder", type=Path, metavar="MODELS_DIR", help="holds NAME.onnx files")
    parser.add_argument("names", nargs="*", metavar="NAME", default=["resnet18", "mobilenet_v2"])
    parser.add_argument("--threads", type=int, default=1, metavar="N")
    parser.add_argument("--rounds", type=int, default=40, metavar="N", help="for each row")
    options = parser.parse_args()
    rows = []
    for model in find_models(options.folder, options.names):
        with tempfile.TemporaryDirectory() as folder:
            for level, bundles in build_levels(model, Path(folder)):
                rows.append([model.stem, level, *row(bundles, options.threads, options.rounds)])
    print(f"{cpu_name()}, threads: {options.threads}\n")
    ratios = (f"over {name}" for name in BUILDS[1:])
    print(markdown(["model", "level", "portable, ms", *ratios, "algorithms that differ"], rows))


if __name__ == "__main__":
    sys.exit(exit_status(main))
