"""`packager run`."""

from __future__ import annotations

from pathlib import Path

from packager.commands.console import options
from packager.commands.console.flags import Sizes
from packager.commands.console.options import COUNT, PATH, flag
from packager.commands.console.parser import command
from packager.commands.console.terminal import report

_FLAGS = {
    "Input": [options.INPUTS, options.CHOOSE_SHAPE, options.THREADS],
    "Output": [
        flag("--outputs", "OUT.npz", "Save the outputs by name, or one as .npy.", type=PATH),
        flag("--print-top", "K", "List each output's K largest values.", type=COUNT),
        options.JSON,
    ],
    **options.REMOTE,
}


@command(options.BUNDLE, flags=_FLAGS, example="out --inputs in.npz --print-top 5")
def main(
    bundle: Path,
    inputs: Path | None,
    dim: Sizes,
    outputs: Path | None,
    threads: int,
    print_top: int | None,
    as_json: bool,
    runner: str | None,
    ssh: str | None,
) -> None:
    """Run a bundle once."""
    from packager.commands.reports.outputs import print_outputs
    from packager.commands.running.array_files import write_arrays
    from packager.commands.running.cases import each_case
    from packager.commands.running.opening import open_bundle
    from packager.support.files import Use, bundle_files, refuse_overwriting
    from packager.support.history import replay

    if outputs is not None:
        read = [*bundle_files(bundle), Use(inputs, "the file of --inputs")]
        refuse_overwriting([Use(outputs, "--outputs")], read)
    with open_bundle(bundle, threads, runner, ssh) as model:
        case = next(each_case(model, bundle, inputs, dim))
        if case.label and inputs is None and not dim:
            which = "at the typical size" if case.sizes else "the first shape"
            report("note", f"running {which}, {case.label}; choose another with --dim")
        replay(model, case.history)
        results = model.run(case.feed)
    if outputs is not None:
        write_arrays(outputs, results)  # first, so that a closed pipe cannot lose them
    print_outputs(results, case.dim, print_top, as_json)
