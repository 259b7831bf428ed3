"""`packager verify`."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from packager.commands.comparison import HALF_TOLERANCE, TOLERANCE, compare
from packager.commands.inputs import gather_inputs
from packager.commands.opening import open_bundle
from packager.commands.reference import import_onnxruntime, reference_outputs
from packager.commands.terminal import print_table, quote, report
from packager.errors import PackagerError
from packager.manifest import precision_of, read_manifest


def main(
    model: Path, bundle: Path, inputs: Path | None, runner: str | None, ssh: str | None
) -> None:
    peer = f"onnxruntime {import_onnxruntime().__version__}"
    with open_bundle(bundle, 0, runner, ssh) as packaged:
        feed = gather_inputs(packaged.inputs, inputs)
        actual = packaged.run(feed)
    manifest = read_manifest(bundle)
    tolerance = HALF_TOLERANCE if precision_of(manifest) == "fp16" else TOLERANCE
    expected = reference_outputs(model, feed, list(actual), manifest["constants"])

    differences = {name: compare(actual[name], expected[name], tolerance) for name in actual}
    rows = [
        (name, f"{difference.error:.1e}", "MISMATCH" if difference.fault else "ok")
        for name, difference in differences.items()
    ]
    print_table([("output", "error", "result"), *rows], "<><")
    faults = [f"output {quote(name)} {d.fault}" for name, d in differences.items() if d.fault]
    if faults:
        raise PackagerError(
            f"the bundle differs from {peer}: {'; '.join(faults)}\n"
            "  if it was built from this model, lower -O or use --disable-pass to find the cause"
        )
    for name, array in expected.items():
        if array.size and not np.isfinite(array).any():
            report("note", f"output {quote(name)} has no finite value; try real --inputs")
    print(f"the bundle matches {peer}, to within {tolerance:g} of each output's largest value")
