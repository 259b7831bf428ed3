"""Links kernels, a model's tables and the C runtime into a library, with the ziglang wheel."""

from __future__ import annotations

import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from packager.emit.c_source import Sources
from packager.emit.cache import cache_entry
from packager.emit.plan import Plan
from packager.errors import PackagerError
from packager.manifest import library_file
from packager.resources import RUNTIME_C

# Given a target, zig compiles for its baseline, so NAME_open can check any CPU safely. Its ARMv7
# baseline has NEON and 32 double registers, though, and Debian's has neither.
_ARMV7_BASELINE = "-mcpu=baseline-neon-d32+vfp3d16"
_COMPILE_FLAGS = (
    *("-std=c11", "-O2", "-g0", "-fPIC", "-fvisibility=hidden"),
    *("-D_GNU_SOURCE", "-D_FILE_OFFSET_BITS=64"),
)
_SHARED_WITH_GPU = ("error.c", "mapping.c", "params.c", "tensors.c")
# Without -s the library would hold paths.
_LINK_FLAGS = ("-shared", "-s", "-Wl,-z,defs", "-Wl,-z,noexecstack")
# These would put the machine's own headers and libraries into a bundle, or change zig's output.
_HOST_SETTINGS = ("ZIG_", "CPATH", "C_INCLUDE_PATH", "LIBRARY_PATH", "CCC_OVERRIDE_OPTIONS", "NIX_")


def toolchain_digest(link_triple: str) -> str:
    """Return a hash of all that goes into a library and does not come from the model."""
    settings = (_zig_version(), _compile_flags(link_triple), _LINK_FLAGS)
    digest = hashlib.sha256(repr(settings).encode())
    for path in sorted(RUNTIME_C.rglob("*.[ch]")):
        digest.update(path.name.encode() + b"\0" + path.read_bytes() + b"\0")
    return digest.hexdigest()


def _compile_flags(triple: str) -> tuple[str, ...]:
    cpu = [_ARMV7_BASELINE] if triple.startswith("arm-") else []
    return ("-target", triple, *cpu, *_COMPILE_FLAGS)


def link_library(plan: Plan, sources: Sources) -> bytes:
    with _zig_for(plan.target.link_triple) as zig:
        (zig.folder / "model.h").write_text(sources.header, encoding="utf-8")
        soname = f"-Wl,-soname,{library_file(plan.name)}"
        runtime = _runtime_object(zig, for_gpu=plan.target.gpu is not None)
        return _link_shared(zig, sources.tables, sources.exports, runtime, plan.objects, soname)


def link_module(source: str, exports: str, objects: Sequence[bytes], link_triple: str) -> bytes:
    """A library of one C file, the runtime and the objects. `exports` is a version script."""
    with _zig_for(link_triple) as zig:
        return _link_shared(zig, source, exports, _runtime_object(zig, for_gpu=False), objects)


def link_program(source: str, link_triple: str) -> bytes:
    """A dynamically linked executable of one C file, which may include the runtime's files."""
    with _zig_for(link_triple) as zig:
        (zig.folder / "main.c").write_text(source, encoding="utf-8")
        zig.cc("-s", "-pie", "-dynamic", "main.c", "-o", "main")
        return (zig.folder / "main").read_bytes()


@contextmanager
def _zig_for(triple: str) -> Iterator[_Zig]:
    try:
        with tempfile.TemporaryDirectory(prefix="packager-link-") as name:
            folder = Path(name)
            stubs = cache_entry(f"zig-{_zig_version()}-{triple}", last_resort=folder)
            yield _Zig(triple, folder, stubs)
    except OSError as error:
        raise PackagerError(
            f"cannot link the library: {error}\n"
            "  make room in the temporary folder (TMPDIR) and in the cache (XDG_CACHE_HOME)"
        ) from None


def _link_shared(
    zig: _Zig, source: str, exports: str, runtime: Path, objects: Sequence[bytes], *flags: str
) -> bytes:
    (zig.folder / "tables.c").write_text(source, encoding="utf-8")
    (zig.folder / "exports.map").write_text(exports, encoding="utf-8")
    kernels = [f"kernels{index}.o" for index in range(len(objects))]
    for name, content in zip(kernels, objects, strict=True):
        (zig.folder / name).write_bytes(content)
    zig.cc(
        *(*_LINK_FLAGS, "-Wl,--version-script=exports.map", *flags),
        *("tables.c", str(runtime), *kernels, "-o", "model.so"),
    )
    return (zig.folder / "model.so").read_bytes()


def runtime_sources(*, for_gpu: bool) -> list[Path]:
    if not for_gpu:
        return sorted(RUNTIME_C.glob("*.c"))
    return [*(RUNTIME_C / name for name in _SHARED_WITH_GPU), *sorted(RUNTIME_C.glob("cuda/*.c"))]


def _runtime_object(zig: _Zig, *, for_gpu: bool) -> Path:
    key = f"{'cuda' if for_gpu else 'runtime'}-{toolchain_digest(zig.triple)[:32]}"
    cached = cache_entry(key, last_resort=zig.folder) / "runtime.o"
    if not cached.is_file():
        files = (path.relative_to(RUNTIME_C) for path in runtime_sources(for_gpu=for_gpu))
        includes = (f'#include "{file}"\n' for file in files)
        (zig.folder / "runtime.c").write_text("".join(includes), encoding="utf-8")
        zig.cc("-c", "runtime.c", "-o", "runtime.o")
        # Parallel builds all write the same bytes, so any of them may win the rename.
        staged = cached.with_name(zig.folder.name)
        with (zig.folder / "runtime.o").open("rb") as source, staged.open("wb") as copy:
            shutil.copyfileobj(source, copy)
            copy.flush()
            os.fsync(copy.fileno())
        staged.replace(cached)
    return cached


@dataclass(frozen=True)
class _Zig:
    triple: str
    folder: Path  # of this build alone
    cache: Path  # the C library's stubs, which take seconds to make

    def cc(self, *arguments: str) -> None:
        environment = {k: v for k, v in os.environ.items() if not k.startswith(_HOST_SETTINGS)}
        environment["ZIG_GLOBAL_CACHE_DIR"] = str(self.cache)
        # zig keeps every object that it compiles here, so this one goes with the build.
        environment["ZIG_LOCAL_CACHE_DIR"] = str(self.folder / "zig-local")
        command = [_zig_program(), "cc", *_compile_flags(self.triple)]
        result = subprocess.run(
            [*command, "-iquote", str(RUNTIME_C), *arguments],
            cwd=self.folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
        if result.returncode != 0:
            report = "".join(f"\n    {line}" for line in result.stderr.splitlines()[:20])
            raise PackagerError(
                f"linking failed with status {result.returncode}\n"
                f"  if the disk has room, delete {self.cache.parent} and build again; "
                f"the linker said:{report}"
            )


@cache
def _zig_program() -> str:
    spec = importlib.util.find_spec("ziglang")
    if spec is None or spec.origin is None:
        raise PackagerError("the linker is not installed\n  install it with: pip install ziglang")
    return str(Path(spec.origin).with_name("zig"))


@cache
def _zig_version() -> str:
    _zig_program()  # for its message, if the package is missing
    return importlib.metadata.version("ziglang")
