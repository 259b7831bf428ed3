"""Runs a routine on a GPU: a block for each task, or a thread where there is little to share."""

from __future__ import annotations

from collections.abc import Sequence

from packager.ir import sizes
from packager.kernel import expr as e
from packager.kernel.gpu.builder import GpuKernel
from packager.kernel.gpu.hardware import WARP, register_limit
from packager.kernel.gpu.task_kernel import TaskKernel
from packager.kernel.memory import View
from packager.topi.tensor import Routine

_MIN_SHARED = 8  # elements of an assignment that are worth a block's barriers
_REGISTERS = 128  # that a thread may need


def write_routine(k: GpuKernel, routine: Routine, outputs: Sequence[View]) -> None:
    def written(threads: int) -> TaskKernel:
        kernel = TaskKernel(k.target, k.arguments, threads)
        routine.write(kernel, outputs)
        return kernel

    chosen = written(1)
    if chosen.most_shared >= _MIN_SHARED:
        threads = WARP
        while threads < chosen.most_shared and register_limit(k.target, 2 * threads) >= _REGISTERS:
            threads *= 2
        chosen = written(threads)
    (launch,) = chosen.launches
    launch.scratch_start = e.index(chosen.task * chosen.scratch_bytes)
    k.launches, k.failures = [launch], chosen.failures
    k.scratch_bytes = chosen.scratch_bytes * sizes.upper(chosen.tasks)
