"""`packager build`."""

from __future__ import annotations

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packager.building import build
from packager.commands.console.progress import show_progress
from packager.commands.console.terminal import format_bytes, plural, print_json
from packager.commands.running.cases import variant_label
from packager.errors import escape
from packager.runtime.manifest import (
    library_file,
    read_manifest,
    shapes_of,
    targets_of,
    variants_of,
)


def main(model: Path, output: Path, as_json: bool, **options: Any) -> None:
    """The flags are named as `packager.build`'s keywords, so `options` pass straight on."""
    start = time.monotonic()
    with show_progress() as progress:
        is_new = build(model, output, progress=progress, **options)
    seconds, manifest = time.monotonic() - start, read_manifest(output)
    if as_json:
        print_json(
            {
                "built": is_new,
                "seconds": seconds,
                **{key: manifest[key] for key in ("name", "bundle_id", "params_bytes", "files")},
                "variants": list(map(_counts, variants_of(manifest))),
            }
        )
        return
    library, shapes = output / library_file(manifest["name"]), shapes_of(manifest)
    subject = f"{library} for {', '.join(targets_of(manifest))}"
    news = f"built {subject} in {seconds:.1f} s" if is_new else f"{subject} is up to date"
    contents = plural(sum(len(shape["nodes"]) for shape in shapes), "kernel")
    if len(shapes) > 1:
        contents += f" for {len(shapes)} shapes"
    print(escape(f"{news}: {contents}, {format_bytes(manifest['params_bytes'])} of params"))
    for variant in variants_of(manifest) if options["tuning_log"] else ():
        counts = _counts(variant)
        kernels = plural(counts["tunable"], "tunable kernel")
        print(escape(f"tuned {counts['tuned']} of {kernels}{variant_label(variant)}"))


def _counts(variant: Mapping[str, Any]) -> dict[str, Any]:
    tunable = [node for node in variant["nodes"] if node["algorithm"] != "generic"]
    return {
        "target": variant["target"],
        "dim": variant.get("dim", {}),
        "kernels": len(variant["nodes"]),
        "tunable": len(tunable),
        "tuned": sum(node["schedule_source"] == "tuned" for node in tunable),
    }
