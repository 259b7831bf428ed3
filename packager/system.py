"""The kind of system that this process runs on. Part of the stand-alone loader."""

from __future__ import annotations

import os
import platform
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packager.errors import PackagerError

_IN_WORDS = {"x86_64": "x86-64", "aarch64": "64-bit ARM (aarch64)", "armv7": "32-bit ARM (armv7)"}


def process_architecture() -> str:
    """Of this Python, not of the kernel: a 32-bit system often runs on a 64-bit kernel."""
    machine = platform.machine()
    if sys.maxsize > 2**32:
        return machine
    if machine in ("aarch64", "armv7l", "armv8l"):
        return "armv7"
    return "i686" if machine == "x86_64" else machine


def process_libc() -> str:
    try:
        return "glibc" if os.confstr("CS_GNU_LIBC_VERSION") else "musl"
    except (ValueError, OSError):
        return "musl"


def check_system(bundle: Path, manifest: Mapping[str, Any]) -> None:
    """Refuse a bundle for another system, of which dlopen would say that it does not exist."""
    built, here = manifest["architecture"], process_architecture()
    if sys.platform != "linux":
        raise PackagerError(
            f"{bundle} was built for Linux, and this machine runs {sys.platform}\n"
            "  copy it to the machine that it was built for"
        )
    if built != here:
        flag = "--target-host" if manifest.get("gpu") else "--target"
        rebuild = f", or build it with {flag} {here.replace('_', '-')}"
        raise PackagerError(
            f"{bundle} was built for {_IN_WORDS.get(built, built)}, "
            f"and this machine runs {_IN_WORDS.get(here, here)}\n"
            f"  copy it to such a machine, use --ssh or --runner with `packager run`"
            + (rebuild if here in _IN_WORDS else "")
        )
    if manifest["libc"] != (libc := process_libc()):
        raise PackagerError(
            f"{bundle} was built for the C library {manifest['libc']}, and this machine has {libc}"
            f"\n  build it with --libc {libc}"
        )
