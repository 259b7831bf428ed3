"""Runs with either side's `packager`, so it uses only the public API.

python builder.py MODELS OUTPUT BUILDS_AS_JSON
"""

import json
import sys
from pathlib import Path

import packager

if __name__ == "__main__":
    models, output = map(Path, sys.argv[1:3])
    for name, (model, options) in json.loads(sys.argv[3]).items():
        folder = output / name
        folder.mkdir(parents=True)
        try:
            packager.build(
                models / f"{model}.onnx", folder / "bundle", dump_ir=folder / "ir", **options
            )
        except packager.PackagerError as error:
            (folder / "refusal.txt").write_text(str(error), encoding="utf-8")
