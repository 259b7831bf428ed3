"""What every NVIDIA GPU allows a kernel, or what follows from its description."""

from __future__ import annotations

from packager.target import Target

WARP = 32
WIDEST_ACCESS = 16  # bytes that a thread moves with one instruction, if they are so aligned
AMPERE = 80  # the capability that brought asynchronous copies and `mma.sync` with K = 16


def copies_asynchronously(target: Target) -> bool:
    return target.gpu is not None and target.gpu.capability >= AMPERE


def register_limit(target: Target, threads: int) -> int:
    """The most that each thread of such a block may have. They are allocated in eights."""
    assert target.gpu is not None
    # A block takes as much from each of the four quarters of a multiprocessor.
    share = target.gpu.registers_per_block // round_up(threads, 4 * WARP) // 8 * 8
    return min(share, target.gpu.registers_per_thread)


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step
