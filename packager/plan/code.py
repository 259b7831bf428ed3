"""A chosen kernel as LLVM IR, with what the runtime must know to call it."""

from __future__ import annotations

from dataclasses import dataclass

from packager.errors import PackagerError
from packager.kernel.access import Failure
from packager.kernel.gpu.hardware import WIDEST_ACCESS
from packager.kernel.llvm.cpu_module import module_text
from packager.kernel.llvm.ptx_module import entry_name, ptx_module_text
from packager.plan.plan import Launch
from packager.plan.storage import KernelCall
from packager.target import Target
from packager.topi.selection import Choice

_MOST_ARGUMENTS = 510  # a launch takes 4 KiB of parameters, with the scratch and the status


@dataclass(frozen=True)
class Code:
    text: str
    tasks: int
    scratch_bytes: int
    failures: tuple[Failure, ...]
    launches: tuple[Launch, ...] = ()


def cpu_code(choice: Choice, target: Target, symbol: str) -> Code:
    k = choice.kernel(target)
    return Code(module_text(k, symbol), k.tasks, k.scratch_bytes, tuple(k.failures))


def gpu_code(choice: Choice, target: Target, symbol: str, unaligned: tuple[int, ...]) -> Code:
    workload = choice.workload
    count, most = len(workload.views), _MOST_ARGUMENTS - workload.is_ranged
    if count > most:
        raise PackagerError(
            f"a {workload.stages[0].op} node has {count} inputs and outputs, and a GPU's kernel "
            f"takes at most {most}\n  split the node, or build for the CPU"
        )
    k = choice.gpu_kernel(target)
    text = ptx_module_text(k, symbol, unaligned)
    launches = tuple(
        Launch(entry_name(symbol, number), launch.blocks, launch.threads)
        for number, launch in enumerate(k.launches)
    )
    blocks = sum(launch.blocks for launch in launches)
    return Code(text, blocks, k.scratch_bytes, tuple(k.failures), launches)


def unaligned_arguments(call: KernelCall) -> tuple[int, ...]:
    """The views that start, at any size, where a GPU's vector loads and stores would fault.

    Every allocation starts at a multiple of the widest access, the caller's too.
    """
    return tuple(
        number
        for number, placement in enumerate(call.placements)
        if placement.offset * placement.allocation.value.dtype.size % WIDEST_ACCESS
    )
