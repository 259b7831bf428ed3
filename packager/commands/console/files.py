"""The files that a command is asked to write."""

from __future__ import annotations

from pathlib import Path

from packager.files import Use, bundle_files, refuse_overwriting, replacing

__all__ = ["keep_bundle", "replacing"]


def keep_bundle(bundle: Path, path: Path, flag: str) -> None:
    refuse_overwriting([Use(path, flag)], bundle_files(bundle))
