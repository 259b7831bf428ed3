"""`packager verify`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from packager.commands.cases import Case, Sizes, each_case
from packager.commands.comparison import HALF_TOLERANCE, TOLERANCE, Difference, compare
from packager.commands.opening import open_bundle
from packager.commands.reference import import_onnxruntime, reference_outputs
from packager.commands.terminal import print_table, quote, report
from packager.errors import PackagerError
from packager.manifest import precision_of, read_manifest
from packager.runtime import Model


@dataclass(frozen=True)
class _Outcome:
    case: Case
    differences: Mapping[str, Difference]  # by output

    @property
    def faults(self) -> list[str]:
        return [
            f"output {quote(name)} {d.fault}" for name, d in self.differences.items() if d.fault
        ]


def main(
    model: Path,
    bundle: Path,
    inputs: Path | None,
    dim: Sizes | None,
    runner: str | None,
    ssh: str | None,
) -> None:
    peer = f"onnxruntime {import_onnxruntime().__version__}"
    tolerance = HALF_TOLERANCE if precision_of(read_manifest(bundle)) == "fp16" else TOLERANCE
    with open_bundle(bundle, 0, runner, ssh) as packaged:
        cases = each_case(packaged, bundle, inputs, dim)
        outcomes = [_check(model, packaged, case, tolerance) for case in cases]
    _print_table(outcomes)
    if failed := next((outcome for outcome in outcomes if outcome.faults), None):
        where = failed.case.label and f" with {failed.case.label}"
        raise PackagerError(
            f"the bundle differs from {peer}{where}: {'; '.join(failed.faults)}\n"
            "  if it was built from this model, lower -O or use --disable-pass to find the cause"
        )
    print(f"the bundle matches {peer}, to within {tolerance:g} of each output's largest value")


def _check(model: Path, packaged: Model, case: Case, tolerance: float) -> _Outcome:
    actual = packaged.run(case.feed)
    expected = reference_outputs(model, case.feed, list(actual), case.variant["constants"])
    for name, array in expected.items():
        if array.size and not np.isfinite(array).any():
            report("note", f"output {quote(name)} has no finite value; try real --inputs")
    return _Outcome(case, {n: compare(actual[n], expected[n], tolerance) for n in actual})


def _print_table(outcomes: Sequence[_Outcome]) -> None:
    rows = [("output", "error", "result", "shape" if outcomes[0].case.label else "")]
    rows += [
        (name, f"{d.error:.1e}", "MISMATCH" if d.fault else "ok", outcome.case.label)
        for outcome in outcomes
        for name, d in outcome.differences.items()
    ]
    print_table(rows, "<><<")
