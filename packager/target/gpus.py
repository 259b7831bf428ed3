"""NVIDIA's architectures, and the GPUs that have names."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from packager.errors import PackagerError
from packager.target.description import KIB, Gpu, Target

_NEWEST_PTX_TARGET = 90  # the driver compiles its PTX for every later architecture


@dataclass(frozen=True)
class Board:
    name: str
    gpu: Gpu
    host: str | None = None  # the CPU that it is built into, if any


# Capability, PTX version, then for each multiprocessor: threads, blocks, KiB of shared memory,
# float lanes and tensor lanes. Last, the size of a typical GPU, as in _BOARDS.
_ARCHITECTURES = (
    (61, 60, 2048, 32, 96, 128, 0, (20, 190, 2048)),
    (62, 60, 2048, 32, 64, 128, 0, (2, 45, 512)),
    (70, 60, 2048, 32, 96, 64, 0, (80, 600, 6144)),
    (72, 61, 2048, 32, 96, 64, 0, (8, 100, 512)),
    (75, 65, 1024, 16, 64, 64, 512, (40, 200, 4096)),
    (80, 70, 2048, 32, 164, 64, 1024, (108, 1100, 40960)),
    (86, 71, 1536, 16, 100, 128, 512, (68, 440, 5120)),
    (87, 74, 1536, 16, 164, 128, 1024, (16, 160, 4096)),
    (89, 78, 1536, 24, 100, 128, 512, (60, 200, 49152)),
    (90, 78, 2048, 32, 228, 128, 2048, (132, 1700, 51200)),
    (100, 78, 2048, 32, 228, 128, 2048, (148, 4000, 129024)),
    (103, 78, 2048, 32, 228, 128, 2048, (148, 4000, 129024)),
    (110, 78, 1536, 24, 228, 128, 1024, (20, 170, 32768)),
    (120, 78, 1536, 24, 100, 128, 512, (84, 370, 65536)),
    (121, 78, 1536, 24, 100, 128, 512, (48, 110, 24576)),
)


def _most_shared_bytes(capability: int) -> int:
    """PTX runs on all later GPUs, of which sm_75 gives a block 64 KiB, and sm_120 gives it 99."""
    return (48 if capability < 70 else 64 if capability < 80 else 99) * KIB


def _architectures() -> Iterator[Board]:
    for capability, ptx, threads, blocks, shared, floats, tensors, size in _ARCHITECTURES:
        count, rate, l2 = size
        gpu = Gpu(
            capability, ptx, count, threads, blocks, shared * KIB, floats, tensors, rate, l2 * KIB
        )
        gpu = replace(gpu, most_shared_bytes=_most_shared_bytes(capability))
        if capability == 62:
            gpu = replace(gpu, registers_per_block=32 * KIB)
        is_jetson = capability in (62, 72, 87, 110)
        yield Board(f"cuda-sm_{capability}", gpu, "aarch64" if is_jetson else None)


ARCHITECTURES: Mapping[int, Board] = {board.gpu.capability: board for board in _architectures()}
# Plain `cuda` has the oldest code, but will mostly meet newer and larger GPUs, on which too few
# blocks cost more than too many do on a small one. Its kernels must fit the registers of sm_62 too.
ANY_GPU = Board(
    "cuda",
    replace(
        ARCHITECTURES[61].gpu,
        multiprocessors=128,
        memory_bytes_per_cycle=800,
        l2_bytes=6144 * KIB,
        registers_per_block=32 * KIB,
    ),
)

# Name, capability and size. The size only steers default schedules, so it may be rough:
# multiprocessors, bytes from memory in a cycle, and KiB of L2.
# A Jetson's plain name is that of its CPU.
_BOARDS = (
    ("gtx-1060", 61, (10, 115, 1536)),
    ("gtx-1070", 61, (15, 150, 2048)),
    ("gtx-1080", 61, (20, 190, 2048)),
    ("gtx-1080-ti", 61, (28, 300, 2816)),
    ("rtx-2060", 75, (30, 200, 3072)),
    ("rtx-2080-ti", 75, (68, 400, 5632)),
    ("rtx-3060", 86, (28, 200, 3072)),
    ("rtx-3070", 86, (46, 260, 4096)),
    ("rtx-3080", 86, (68, 440, 5120)),
    ("rtx-3090", 86, (82, 550, 6144)),
    ("rtx-4070", 89, (46, 200, 36864)),
    ("rtx-4090", 89, (128, 400, 73728)),
    ("rtx-5090", 120, (170, 740, 98304)),
    ("v100", 70, (80, 600, 6144)),
    ("t4", 75, (40, 200, 4096)),
    ("a10", 86, (72, 350, 6144)),
    ("a100", 80, (108, 1100, 40960)),
    ("l4", 89, (58, 150, 49152)),
    ("l40s", 89, (142, 340, 98304)),
    ("h100", 90, (132, 1700, 51200)),
    ("h200", 90, (132, 2400, 51200)),
    ("b200", 100, (148, 4000, 129024)),
    ("jetson-tx2-gpu", 62, (2, 45, 512)),
    ("jetson-xavier-gpu", 72, (8, 100, 512)),
    ("jetson-orin-gpu", 87, (16, 160, 4096)),
    ("jetson-orin-nano-gpu", 87, (8, 110, 2048)),
)


def _board(name: str, capability: int, size: tuple[int, int, int]) -> Board:
    plain, (count, rate, l2) = ARCHITECTURES[capability], size
    gpu = replace(plain.gpu, multiprocessors=count, memory_bytes_per_cycle=rate, l2_bytes=l2 * KIB)
    return Board(name, gpu, plain.host)


GPU_BOARDS: Mapping[str, Board] = {row[0]: _board(*row) for row in _BOARDS}
GPU_NAMES: Mapping[str, Board] = {
    **{board.name: board for board in (ANY_GPU, *ARCHITECTURES.values())},
    **GPU_BOARDS,
}


def architecture_named(name: str) -> Board:
    """Takes nvcc's spellings: sm_75, compute_75, sm_90a."""
    found = re.fullmatch(r"(?:sm|compute)_([0-9]{2,3})[af]?", name)
    if found and int(found[1]) in ARCHITECTURES:
        return ARCHITECTURES[int(found[1])]
    if found and int(found[1]) < min(ARCHITECTURES):
        raise too_old(name)
    raise PackagerError(
        f"unknown GPU architecture {name!r}\n"
        f"  use one of {', '.join(f'sm_{number}' for number in ARCHITECTURES)}; "
        "each runs on all later GPUs too"
    )


def too_old(gpu: str, cpu: str | None = None) -> PackagerError:
    return PackagerError(
        f"{gpu} is too old: CUDA bundles need sm_{min(ARCHITECTURES)} or newer\n"
        f"  build for the machine's CPU{f', with --target {cpu}' if cpu else ''}"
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
