"""`packager example`."""

from __future__ import annotations

import shlex
from pathlib import Path

from packager.errors import PackagerError, escape
from packager.support.files import replacing
from packager.support.resources import EXAMPLES


def main(model: Path) -> None:
    content = (EXAMPLES / "digits" / "digits.onnx").read_bytes()
    if model.is_file() and (model.stat().st_size != len(content) or model.read_bytes() != content):
        raise PackagerError(f"{model} exists, and is not the example\n  name another file")
    with replacing(model, "the command") as file:
        file.write(content)
    print(escape(f"wrote {model}, a classifier of 8x8 images of digits"))
    print(escape(f"build it with: packager build {shlex.quote(str(model))} -o out"))
