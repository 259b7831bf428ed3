"""Whether a model is the one that a bundle was built from."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packager.emit.digests import file_digest


def changed_files(model: Path, manifest: Mapping[str, Any]) -> list[Path] | None:
    """Those of the model's files that are not as graph.json records. None if that is unknown,
    as for a model from a pipe."""
    match manifest.get("build"):
        case {"model": {"sha256": str(recorded), "data_files": dict(data_files)}}:
            if (digest := file_digest(model)) is None:
                return None
            if digest != recorded:
                return [model]
            paths = {model.parent / name: each for name, each in data_files.items()}
            return [path for path, each in paths.items() if file_digest(path) != each]
    return None
