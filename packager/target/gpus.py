"""NVIDIA's architectures, and the GPUs that have names."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from packager.errors import PackagerError
from packager.target.description import KIB, Gpu, Target

_NEWEST_PTX_TARGET = 90  # the driver compiles its PTX for every later architecture


@dataclass(frozen=True)
class Board:
    name: str
    gpu: Gpu
    host: str | None = None  # the CPU that it is built into, if any


def _architecture(
    capability: int, ptx: int, size: int, threads: int, blocks: int, shared_kib: int, cores: int
) -> Board:
    gpu = Gpu(capability, ptx, size, threads, blocks, shared_kib * KIB, cores)
    if capability == 62:
        gpu = replace(gpu, registers_per_block=32 * KIB)
    is_jetson = capability in (62, 72, 87, 110)
    return Board(f"cuda-sm_{capability}", gpu, "aarch64" if is_jetson else None)


# Capability, PTX version, a typical GPU's multiprocessors, then for each multiprocessor:
# threads, blocks, KiB of shared memory and float32 cores.
ARCHITECTURES: Mapping[int, Board] = {
    row[0]: _architecture(*row)
    for row in (
        (61, 60, 20, 2048, 32, 96, 128),
        (62, 60, 2, 2048, 32, 64, 128),
        (70, 60, 80, 2048, 32, 96, 64),
        (72, 61, 8, 2048, 32, 96, 64),
        (75, 65, 40, 1024, 16, 64, 64),
        (80, 70, 108, 2048, 32, 164, 64),
        (86, 71, 68, 1536, 16, 100, 128),
        (87, 74, 16, 1536, 16, 164, 128),
        (89, 78, 60, 1536, 24, 100, 128),
        (90, 78, 132, 2048, 32, 228, 128),
        (100, 78, 148, 2048, 32, 228, 128),
        (103, 78, 148, 2048, 32, 228, 128),
        (110, 78, 20, 1536, 24, 228, 128),
        (120, 78, 84, 1536, 24, 100, 128),
        (121, 78, 48, 1536, 24, 100, 128),
    )
}

# Name, capability, multiprocessors, and TVM's tag. A Jetson's plain name is that of its CPU.
_BOARDS = (
    ("gtx-1060", 61, 10, "geforce-gtx-1060"),
    ("gtx-1070", 61, 15, "geforce-gtx-1070"),
    ("gtx-1080", 61, 20, "geforce-gtx-1080"),
    ("gtx-1080-ti", 61, 28, "geforce-gtx-1080-ti"),
    ("rtx-2060", 75, 30, "geforce-rtx-2060"),
    ("rtx-2080-ti", 75, 68, "geforce-rtx-2080-ti"),
    ("rtx-3060", 86, 28, "geforce-rtx-3060"),
    ("rtx-3070", 86, 46, "geforce-rtx-3070"),
    ("rtx-3080", 86, 68, "geforce-rtx-3080"),
    ("rtx-3090", 86, 82, "geforce-rtx-3090"),
    ("rtx-4070", 89, 46, "geforce-rtx-4070"),
    ("rtx-4090", 89, 128, "geforce-rtx-4090"),
    ("rtx-5090", 120, 170, "geforce-rtx-5090"),
    ("v100", 70, 80, "nvidia-v100"),
    ("t4", 75, 40, "nvidia-t4"),
    ("a10", 86, 72, "nvidia-a10"),
    ("a100", 80, 108, "nvidia-a100"),
    ("l4", 89, 58, "nvidia-l4"),
    ("l40s", 89, 142, "nvidia-l40s"),
    ("h100", 90, 132, "nvidia-h100"),
    ("h200", 90, 132, "nvidia-h200"),
    ("b200", 100, 148, "nvidia-b200"),
    ("jetson-tx2-gpu", 62, 2, "jetson-tx2"),
    ("jetson-xavier-gpu", 72, 8, "jetson-agx-xavier"),
    ("jetson-orin-gpu", 87, 16, "jetson-agx-orin-64gb"),
    ("jetson-orin-nano-gpu", 87, 8, "jetson-orin-nano"),
)


def _board(name: str, capability: int, multiprocessors: int) -> Board:
    plain = ARCHITECTURES[capability]
    return Board(name, replace(plain.gpu, multiprocessors=multiprocessors), plain.host)


GPU_BOARDS: Mapping[str, Board] = {row[0]: _board(*row[:3]) for row in _BOARDS}
GPU_NAMES: Mapping[str, Board] = {
    **{board.name: board for board in ARCHITECTURES.values()},
    **GPU_BOARDS,
    **{f"nvidia/{tag}": GPU_BOARDS[name] for name, _, _, tag in _BOARDS},
}


def architecture_named(name: str) -> Board:
    """Takes nvcc's spellings: sm_75, compute_75, sm_90a."""
    found = re.fullmatch(r"(?:sm|compute)_([0-9]{2,3})[af]?", name)
    if found and int(found[1]) in ARCHITECTURES:
        return ARCHITECTURES[int(found[1])]
    if found and int(found[1]) < min(ARCHITECTURES):
        raise PackagerError(
            f"{name} is too old: CUDA bundles need sm_{min(ARCHITECTURES)} or newer\n"
            "  build for the machine's CPU"
        )
    raise PackagerError(
        f"unknown GPU architecture {name!r}\n"
        f"  use one of {', '.join(f'sm_{number}' for number in ARCHITECTURES)}; "
        "each runs on all later GPUs too"
    )


def gpu_target(board: Board, host: Target, precision: str) -> Target:
    gpu = replace(board.gpu, capability=min(board.gpu.capability, _NEWEST_PTX_TARGET))
    return Target(
        board.name,
        features=(f"ptx{gpu.ptx}",),
        lanes=1,
        registers=gpu.registers_per_thread,
        llvm_triple="nvptx64-nvidia-cuda",
        llvm_cpu=f"sm_{gpu.capability}",
        link_triple=host.link_triple,
        cache_line=128,
        gpu=gpu,
        host=host,
        precision=precision,
    )
