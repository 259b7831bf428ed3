"""A chosen kernel as LLVM IR, with what the runtime must know to call it."""

from __future__ import annotations

from dataclasses import dataclass

from packager.kernel.access import Failure


@dataclass(frozen=True)
class Launch:
    """One grid of a step on a GPU. runtime_c/cuda/program.h gives its parameters."""

    module: str  # its kernel's symbol
    entry: str
    blocks: int
    threads: int
    shared_bytes: int = 0  # beyond what the kernel declares


@dataclass(frozen=True)
class Code:
    text: str
    tasks: int
    scratch_bytes: int
    failures: tuple[Failure, ...]
    launches: tuple[Launch, ...] = ()
