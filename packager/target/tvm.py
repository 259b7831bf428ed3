"""Reads Apache TVM's target strings, old and new, such as `llvm -mcpu=skylake-avx512`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from packager.errors import PackagerError
from packager.target.catalog import CPUS, LEVELS, PORTABLE_LEVELS, family
from packager.target.description import Target
from packager.target.features import with_features
from packager.target.gpus import ANY_GPU, GPU_NAMES, Board, architecture_named
from packager.target.host import host_architecture, host_target
from packager.target.spelling import did_you_mean

_OPTIONS = ("mtriple", "target", "mcpu", "mattr", "mfloat-abi", "device")
# These steered TVM's own choice of schedules and runtime.
_IDLE_OPTIONS = (
    *("keys", "libs", "model", "num-cores", "opt-level", "system-lib", "link-params", "runtime"),
    *("executor", "interface-api", "unpacked-api"),
)
_CUDA_OPTIONS = ("arch", "mcpu", "model")
# TVM is told the limits that follow from the architecture here.
_IDLE_CUDA_OPTIONS = (
    *("keys", "libs", "device", "max_num_threads", "max_threads_per_block", "thread_warp_size"),
    *("max_shared_memory_per_block", "registers_per_block", "l2_cache_size_bytes"),
)
_ARCHITECTURES = {
    **dict.fromkeys(("x86_64", "amd64"), "x86_64"),
    **dict.fromkeys(("aarch64", "arm64"), "aarch64"),
    **dict.fromkeys(("arm", "armv7", "armv7a", "armv7l", "armv8l", "thumbv7", "thumbv7a"), "armv7"),
}
_LIBCS = {"musl": "musl", "gnu": "glibc"}
_PLAINEST = {"x86_64": "x86-64-v1", "aarch64": "aarch64", "armv7": "armv7"}


def parse_tvm_target(text: str) -> tuple[tuple[Target, ...], str | None]:
    """The targets of the bundle's variants, and the C library if the string names one."""
    options = _options(text, _OPTIONS, _IDLE_OPTIONS, "-mtriple=, -mcpu= and -mattr=")
    triple = options.get("mtriple") or options.get("target")
    cpu = options.get("mcpu", "generic")
    changes = [change for change in options.get("mattr", "").split(",") if change]
    if options.get("mfloat-abi", "hard") != "hard":
        raise PackagerError("ARM bundles are hard-float only\n  use -mfloat-abi=hard")
    architecture = _architecture_of(triple) if triple else _implied_architecture(options)
    libc = next((name for mark, name in _LIBCS.items() if mark in (triple or "")), None)
    if architecture == "x86_64" and "mcpu" not in options and not changes:
        return tuple(LEVELS[name] for name in PORTABLE_LEVELS), libc
    return (with_features(_cpu(architecture, cpu), changes),), libc


def parse_tvm_cuda(text: str) -> Board:
    """Reads `cuda`, `cuda -arch=sm_75` or `cuda -model=tx2`."""
    options = _options(text, _CUDA_OPTIONS, _IDLE_CUDA_OPTIONS, "-arch=, as in -arch=sm_75")
    # To TVM a model is only a label, so one that is not known is no fault.
    label = options.get("model", "").lower().replace("-", "").removesuffix("gpu")
    spellings = {f"{series}{label}" for series in ("", "gtx", "rtx", "jetson")}
    boards = (
        b for n, b in GPU_NAMES.items() if n.replace("-", "").removesuffix("gpu") in spellings
    )
    board = next(boards, None)
    if not (named := options.get("arch") or options.get("mcpu")):
        return board or ANY_GPU
    plain = architecture_named(named)
    if board and board.gpu.capability == plain.gpu.capability:
        return board
    return replace(plain, host=board.host) if board and board.host else plain


def _options(text: str, used: Sequence[str], idle: Sequence[str], advice: str) -> dict[str, str]:
    options: dict[str, str] = {}
    for word in text.split()[1:]:
        key, _, value = word.lstrip("-").partition("=")
        if not word.startswith("-") or key not in (*used, *idle):
            guess = did_you_mean(f"-{key}", (f"-{name}" for name in (*used, *idle)))
            raise PackagerError(
                f"the target {text!r} has the unknown option {word!r}{guess}\n  use {advice}"
            )
        if key in used and not value:
            raise PackagerError(f"the target {text!r} gives no value for {word}\n  write -{key}=…")
        value = value.strip("'\"")
        options[key] = f"{options[key]},{value}" if key == "mattr" and key in options else value
    return options


def _architecture_of(triple: str) -> str:
    first, *rest = triple.split("-")
    if first not in _ARCHITECTURES:
        raise PackagerError(
            f"cannot build for the architecture {first!r}{did_you_mean(first, _ARCHITECTURES)}\n"
            "  use a triple that starts with x86_64, aarch64 or armv7"
        )
    if rest and ("linux" not in rest or "android" in triple):
        raise PackagerError(
            f"cannot build for {triple}: bundles run on Linux with glibc or musl\n"
            "  use a triple such as aarch64-linux-gnu"
        )
    if triple.endswith("eabi"):
        raise PackagerError(f"{triple} is soft-float, and ARM bundles are not\n  use {triple}hf")
    return _ARCHITECTURES[first]


def _implied_architecture(options: dict[str, str]) -> str:
    """TVM takes the build machine's, but a CPU's name says more."""
    cpu = options.get("mcpu", "")
    for architecture in _PLAINEST:
        if cpu.startswith(family(architecture)) or f"{family(architecture)}-{cpu}" in CPUS:
            return architecture
    if options.get("device") == "arm_cpu" and host_architecture() == "x86_64":
        raise PackagerError(
            "-device=arm_cpu does not say whether the system is 32-bit or 64-bit\n"
            "  add -mtriple=aarch64-linux-gnu or -mtriple=armv7l-linux-gnueabihf"
        )
    return host_architecture()


def _cpu(architecture: str, name: str) -> Target:
    prefix = f"{family(architecture)}-"
    known = {
        "generic": LEVELS[_PLAINEST[architecture]],
        **{n: level for n, level in LEVELS.items() if level.architecture == architecture},
        **{n.removeprefix(prefix): cpu for n, cpu in CPUS.items() if n.startswith(prefix)},
    }
    known.setdefault(family(architecture), known["generic"])
    if name == "native" and architecture == host_architecture():
        return host_target()
    if name not in known:
        raise PackagerError(
            f"{architecture} has no CPU {name!r} that Packager knows{did_you_mean(name, known)}\n"
            "  `packager targets` lists them; without -mcpu, -mattr can name the features"
        )
    return known[name]
