"""`packager bench`."""

from __future__ import annotations

from pathlib import Path

from packager.commands.console import options
from packager.commands.console.flags import Sizes
from packager.commands.console.parser import command

WARM_UP_SECONDS = 0.2
SECONDS = 1.0
PROBE_SECONDS = 0.3

_FLAGS = {
    "Input": [options.INPUTS, options.CHOOSE_SHAPE, options.THREADS],
    "Output": [options.switch("--profile", "Time each kernel too."), options.JSON],
    **options.REMOTE,
}


@command(options.BUNDLE, flags=_FLAGS, example="out --threads 1 --profile")
def main(
    bundle: Path,
    inputs: Path | None,
    dim: Sizes,
    threads: int,
    profile: bool,
    as_json: bool,
    runner: str | None,
    ssh: str | None,
) -> None:
    """Time a bundle."""
    from packager.commands.reports.timings import print_timings
    from packager.commands.running.benchmark import Durations, benchmark
    from packager.commands.running.cases import each_case
    from packager.commands.running.opening import open_bundle

    durations = Durations(WARM_UP_SECONDS, SECONDS, PROBE_SECONDS)
    with open_bundle(bundle, threads, runner, ssh) as model:
        results = benchmark(model, each_case(model, bundle, inputs, dim), durations, profile)
    print_timings(results, as_json)
