"""Check exported models against onnxruntime, at each opt level.

python -m benchmarks.accuracy MODELS_DIR [NAME ...] [--target TARGET] [--opt-levels 0,3]
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

import packager
from benchmarks.models import (
    NETWORKS,
    OPERATORS,
    add_model_arguments,
    find_models,
    fixed_dimensions,
)
from packager.commands.checking.comparison import Difference, compare
from packager.commands.checking.reference import Reference
from packager.commands.checking.samples import find_demands, random_samples
from packager.commands.console import flags
from packager.commands.console.exits import exit_status
from packager.commands.console.terminal import plural, report
from packager.runtime.manifest import read_manifest
from packager.support.tolerance import SINGLE

_DEFAULT_MODELS = (*NETWORKS, "resnet18_pretrained", *OPERATORS)


def _worst_difference(model: Path, target: str, opt_level: int) -> Difference:
    with tempfile.TemporaryDirectory() as bundle:
        packager.build(
            model, bundle, target=target, opt_level=opt_level, dim=fixed_dimensions(model)
        )
        with packager.load(bundle) as packaged:
            demands = find_demands(model, read_manifest(bundle))
            feeds = list(random_samples(packaged.inputs, demands))
            results = [packaged.run(feed) for feed in feeds]
    reference = Reference(model, feeds[0], list(results[0]), constants={})
    differences = (
        compare(actual[name], expected)
        for feed, actual in zip(feeds, results, strict=True)
        for name, expected in reference.run(feed).items()
    )
    return max(differences, key=lambda d: (d.fault is not None, d.error))


def _check(model: Path, target: str, opt_level: int) -> bool:
    """Print one line. A refusal fails this check, and leaves the others to run."""
    label = f"{model.stem} -O{opt_level}"
    try:
        difference = _worst_difference(model, target, opt_level)
    except packager.PackagerError as error:
        report(label, str(error))
        print(f"{label}: FAILED", flush=True)
        return False
    verdict = f"FAILED: an output {difference.fault}" if difference.fault else "ok"
    print(f"{label}: error {difference.error:.1e}, {verdict}", flush=True)
    return difference.fault is None


def main() -> None:
    parser = argparse.ArgumentParser(description="Check models against onnxruntime.")
    add_model_arguments(parser)
    parser.add_argument(
        "-O", "--opt-levels", type=_opt_levels, default="0,1,2,3", help="default: 0,1,2,3"
    )
    arguments = parser.parse_intermixed_args()

    passed = [
        _check(model, arguments.target, level)
        for model in find_models(arguments.folder, arguments.names or _DEFAULT_MODELS)
        for level in arguments.opt_levels
    ]
    if not all(passed):
        raise packager.PackagerError(
            f"{passed.count(False)} of {plural(len(passed), 'check')} failed"
        )
    print(f"{plural(len(passed), 'check')} passed, within {SINGLE.tolerance:g}")


def _opt_levels(text: str) -> list[int]:
    return [flags.whole_number(level) for level in flags.names(text)]


if __name__ == "__main__":
    sys.exit(exit_status(main))
