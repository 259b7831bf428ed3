"""`packager build`."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from packager.commands.cases import variant_label
from packager.commands.flags import UNNAMED
from packager.commands.progress import show_progress
from packager.commands.terminal import escape, format_bytes, plural, quote
from packager.errors import PackagerError
from packager.import_.survey import survey_model
from packager.manifest import library_file, read_manifest, shapes_of, targets_of, variants_of
from packager.pipeline import build

Shapes = Mapping[str, Sequence[int]]


def main(model: Path, output: Path, input_shapes: Shapes | None, **options: Any) -> None:
    """The flags are named as `packager.build`'s keywords, so `options` pass straight on."""
    start = time.monotonic()
    input_shapes = named_shapes(model, input_shapes)
    with show_progress() as progress:
        build(model, output, input_shapes=input_shapes, progress=progress, **options)
    manifest = read_manifest(output)
    library = output / library_file(manifest["name"])
    shapes = shapes_of(manifest)
    contents = plural(sum(len(shape["nodes"]) for shape in shapes), "kernel")
    if len(shapes) > 1:
        contents += f" for {len(shapes)} shapes"
    print(
        f"built {escape(str(library))} for {', '.join(targets_of(manifest))} "
        f"in {time.monotonic() - start:.1f} s: {contents}, "
        f"{format_bytes(manifest['params_bytes'])} of params"
    )
    if options["tuning_log"]:
        for variant in variants_of(manifest):
            nodes = [node for node in variant["nodes"] if node["algorithm"] != "generic"]
            tuned = sum(node["schedule_source"] == "tuned" for node in nodes)
            kernels = plural(len(nodes), "tunable kernel")
            print(escape(f"tuned {tuned} of {kernels}{variant_label(variant)}"))


def named_shapes(model: Path, shapes: Shapes | None) -> Shapes | None:
    if not shapes or UNNAMED not in shapes:
        return shapes
    names = [tensor.name for tensor in survey_model(model, refusals=False).inputs]
    if len(names) != 1 or len(shapes) != 1:
        raise PackagerError(
            "a shape without a name must be the only shape, for a model with one input\n"
            f"  write NAME:SHAPE; the inputs are {', '.join(map(quote, names)) or 'none'}"
        )
    return {names[0]: shapes[UNNAMED]}
