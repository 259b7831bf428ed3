"""A stand-in for NVIDIA's libcuda.so.1, with which the tests run CUDA bundles on the CPU.

c/ is the driver API and the block scheduler; ptx/ translates PTX. README.md says what it checks.
"""

import hashlib
import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from importlib import metadata
from pathlib import Path

import ziglang
from filelock import FileLock
from llvmlite import binding as llvm
from paths import ROOT

from packager.emit.cache import cache_entry

SOURCES = Path(__file__).resolve().parent
BUILDS = ROOT / "build/cuda_driver"
LIBRARY = "libcuda.so.1"
_ZIG = str(Path(ziglang.__file__).with_name("zig"))


@cache
def built(architecture=None):
    """The folder that has the library, and the translations that it has made so far."""
    architecture = architecture or platform.machine()
    digest = hashlib.sha256(
        f"{BUILDS} {sys.executable} {llvm.get_host_cpu_features().flatten()}".encode()
    )
    for path in sorted([*SOURCES.glob("c/*"), *SOURCES.glob("ptx/*.py"), Path(__file__)]):
        digest.update(path.read_bytes())
    folder = BUILDS / f"{architecture}-{digest.hexdigest()[:16]}"
    BUILDS.mkdir(parents=True, exist_ok=True)
    with FileLock(BUILDS / "lock"):
        if not (folder / LIBRARY).exists():
            _build(folder, architecture)
    return folder


def _build(folder, architecture):
    (folder / "translations").mkdir(parents=True, exist_ok=True)
    translator = folder / "translate"
    triple = f"{architecture}-unknown-linux-gnu"
    command = shlex.join([sys.executable, "-m", "ptx", _ZIG, str(folder / LIBRARY), triple])
    translator.write_text(f"#!/bin/sh\ncd {shlex.quote(str(SOURCES))} && exec {command}\n")
    translator.chmod(0o755)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        whole = Path(scratch, "driver.c")
        whole.write_text(
            "".join(f'#include "{path.name}"\n' for path in sorted(SOURCES.glob("c/*.c")))
            + f"const char TRANSLATOR[] = {json.dumps(str(translator), ensure_ascii=False)};\n"
            + "const char TRANSLATIONS[] = "
            + f"{json.dumps(str(folder / 'translations'), ensure_ascii=False)};\n"
        )
        target = f"{architecture}-linux-gnu.2.17"
        stubs = cache_entry(f"zig-{metadata.version('ziglang')}-{target}", Path(scratch))
        subprocess.run(
            [
                *(_ZIG, "cc", "-target", target, "-std=gnu11", "-D_GNU_SOURCE", "-O2", "-g0"),
                *("-Wall", "-Werror", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off"),
                # A real driver stays loaded too, and with it the contexts.
                *("-shared", f"-Wl,-soname,{LIBRARY}", "-Wl,-z,nodelete"),
                *("-iquote", SOURCES / "c", whole, "-o", Path(scratch, LIBRARY)),
            ],
            env=os.environ | {"ZIG_GLOBAL_CACHE_DIR": str(stubs), "ZIG_LOCAL_CACHE_DIR": scratch},
            check=True,
        )
        shutil.move(Path(scratch, LIBRARY), folder)
