"""The machine that we are running on."""

from __future__ import annotations

import ctypes
import sys
from dataclasses import replace
from pathlib import Path

from packager.errors import PackagerError
from packager.runtime.system import process_architecture
from packager.target.catalog import CPUS, FEATURES, LEVELS
from packager.target.description import KIB, Target
from packager.target.features import having, with_features

_AT_HWCAP, _AT_HWCAP2 = 16, 26
# LLVM does not report these of an AArch64 host. runtime_c/cpu.c reads the same bits.
_HWCAP_BITS = {
    "dotprod": (_AT_HWCAP, 20),
    "fp16fml": (_AT_HWCAP, 23),
    "i8mm": (_AT_HWCAP2, 13),
    "bf16": (_AT_HWCAP2, 14),
}


def host_architecture() -> str:
    machine = process_architecture()
    if sys.platform != "linux" or machine not in ("x86_64", "aarch64"):
        raise PackagerError(
            f"this machine ({sys.platform}, {machine}) cannot be the target `host`\n"
            "  name the machine that will run the model, such as --target x86-64-v3"
        )
    return machine


def host_target() -> Target:
    architecture = host_architecture()
    from llvmlite import binding  # only now, since other targets are listed without it

    if architecture == "aarch64":
        core = CPUS.get(f"aarch64-{binding.get_host_cpu_name()}", LEVELS["aarch64"])
        changes = (f"{'+' if _has_hwcap(*at) else '-'}{name}" for name, at in _HWCAP_BITS.items())
        return with_features(core, changes)
    # A CPU's name can imply features that a virtual machine hides, so go by the features.
    detected = binding.get_host_cpu_features()
    target = having("x86_64", [name for name in FEATURES["x86_64"] if detected.get(name)])
    return replace(
        target,
        l1_bytes=_cache_bytes(level=1) or target.l1_bytes,
        l2_bytes=_cache_bytes(level=2) or target.l2_bytes,
    )


def _has_hwcap(word: int, bit: int) -> bool:
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return bool(getauxval(word) >> bit & 1)


def _cache_bytes(level: int) -> int | None:
    for cache in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
        try:
            found, kind, size = (
                (cache / field).read_text().strip() for field in ("level", "type", "size")
            )
            if int(found) == level and kind != "Instruction":
                return int(size.removesuffix("K")) * KIB
        except (OSError, ValueError):
            continue
    return None
