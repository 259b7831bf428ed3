"""`packager verify`."""

from __future__ import annotations

from typing import Any

import click

from packager.commands.console import flags, options
from packager.commands.console.options import COUNT, PATH, flag, parsed_by
from packager.commands.console.parser import command

_FLAGS = {
    "Input": [
        flag(
            "--inputs",
            "IN.npz",
            "A sample of your own, in place of the random ones. Repeatable.",
            type=PATH,
            multiple=True,
        ),
        flag("--samples", "N", "Random samples for each shape. Default: 5 to 32.", type=COUNT),
        options.CHOOSE_SHAPE,
    ],
    "Output": [
        flag(
            "--tolerance",
            "T",
            "The largest error that matches. Default: 1e-3, or as the precision needs.",
            type=parsed_by(flags.tolerance),
        ),
        options.JSON,
    ],
    **options.REMOTE,
}


@command(options.MODEL, options.BUNDLE, flags=_FLAGS, example="model.onnx out --inputs in.npz")
def main(**keywords: Any) -> None:
    """Compare a bundle with onnxruntime on its model."""
    if keywords["inputs"] and keywords["samples"]:
        click.get_current_context().fail("give --inputs or --samples, not both")
    from packager.commands.checking.verification import verify

    verify(**keywords)
