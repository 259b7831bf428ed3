"""A build's peak memory, its workers and its linker included, against the bound in the docs.

python -m benchmarks.build_memory MODELS_DIR [NAME ...] [--flags "--wheel" ...]
"""

from __future__ import annotations

import argparse
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.models import add_model_arguments, find_models, fixed_dimensions
from benchmarks.tables import markdown
from packager import PackagerError
from packager.commands.console.exits import exit_status
from packager.import_.source import Source

TIMES_THE_WEIGHTS, BESIDE_THEM = 3, 500_000_000
_USUAL = ("resnet18", "resnet50", "resnet152", "vit_b_16")
_INTERVAL_SECONDS = 0.01


def peak_bytes(model: Path, flags: Sequence[str]) -> int:
    """The most that the processes of `packager build` hold together.

    This sums their resident sizes, so it counts mapped files, and shared pages more than once.
    """
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        command = [sys.executable, "-m", "packager", "build", str(model), "-o", folder, *flags]
        build, peak = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT), 0
        while build.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, _resident(build))
            time.sleep(_INTERVAL_SECONDS)
        if build.returncode:
            log.seek(0)
            raise PackagerError(f"{model} does not build: {log.read().decode()}")
    return peak


def _resident(build: psutil.Process) -> int:
    own = build.cmdline()
    # Until it runs its own program, a new child shows its parent's memory.
    children = (child for child in build.children(recursive=True) if child.cmdline() != own)
    return sum(each.memory_info().rss for each in (build, *children))


def bound_bytes(model: Path) -> int:
    return TIMES_THE_WEIGHTS * model_bytes(model) + BESIDE_THEM


def model_bytes(model: Path) -> int:
    files = (model, *(model.parent / name for name in Source(model).data_files))
    return sum(path.stat().st_size for path in files)


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the peak memory of builds.")
    add_model_arguments(parser)
    parser.add_argument("--flags", action="append", help="of one build; give it once for each")
    options = parser.parse_intermixed_args()
    rows, is_within = [], True
    for model in find_models(options.folder, options.names or _USUAL):
        usual = [f"--target={options.target}"]
        for flags in options.flags or [""]:
            sizes = {} if "--dim" in flags else fixed_dimensions(model)
            dim = [f"--dim={name}={size}" for name, size in sizes.items()]
            peak, bound = peak_bytes(model, [*usual, *dim, *shlex.split(flags)]), bound_bytes(model)
            is_within &= peak <= bound
            sizes_in_mb = (f"{size / 1e6:,.0f}" for size in (model_bytes(model), peak, bound))
            rows.append((model.stem, flags and f"`{flags}`", *sizes_in_mb))
    print(markdown(("model", "flags", "weights (MB)", "peak (MB)", "bound (MB)"), rows))
    if not is_within:
        raise PackagerError("a build took more memory than its bound")


if __name__ == "__main__":
    sys.exit(exit_status(main))
