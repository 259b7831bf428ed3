"""Opens a bundle here, or where `--runner` and `--ssh` say."""

from __future__ import annotations

from pathlib import Path

from packager.remote.site import site_of
from packager.runtime.model import Model, load


def open_bundle(bundle: Path, threads: int, runner: str | None, ssh: str | None) -> Model:
    site = site_of(runner, ssh)
    if site is None:
        return load(bundle, threads=threads)
    from packager.remote.model import RemoteModel  # which needs the linker, unlike the loader

    return RemoteModel(bundle, threads, site)
