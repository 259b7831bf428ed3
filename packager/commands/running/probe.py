"""A bundle whose kernels measure a CPU: its multiply-add peak, and how fast it reads memory.

Being a bundle, it runs wherever the model does, on the same pool of threads.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

from packager.emit.bundle import write_bundle
from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.llvm.compiler import Compiler
from packager.kernel.llvm.cpu_module import module_text
from packager.kernel.memory import Buffer, MemorySpace
from packager.plan.plan import Address, Plan, Region, Step, Variant
from packager.target import Target
from packager.topi.cpu.dots import BLOCK_DOTS, DOTS

_MEMORY = Buffer(DType.FLOAT32, MemorySpace.ARGUMENT)
_FLOAT = DType.FLOAT32.size
_TASKS_A_THREAD = 4
_TRIPS = 1 << 14
_STREAMS = 4  # as a matmul reads several rows and panels at once
_AHEAD = 512  # floats
_LEAST_READ = 1 << 22  # bytes in one step, so that starting it does not count


def write_probe(folder: Path, target: Target, threads: int, sizes: Sequence[int]) -> list[int]:
    """Write the bundle, and return the work of each step.

    Step 0 does that many flops. Step 2 n + 1 warms `sizes[n]` bytes up, and the next step reads
    that many bytes from them, over and over.
    """
    tasks = threads * _TASKS_A_THREAD
    granule = _STREAMS * target.cache_line
    shares = [max(1, math.ceil(size / tasks / granule)) * granule // _FLOAT for size in sizes]
    kernels = [_multiply_adds(target, tasks)]
    for share in shares:
        kernels += [_fill(target, tasks, share), _read(target, tasks, share)]
    steps, objects = [], []
    with Compiler(target) as compiler:
        for number, (k, work) in enumerate(kernels):
            symbol = f"packager_kernel_{number}_probe"
            objects.append(compiler.submit(module_text(k, symbol)).result().object_file)
            arguments = (Address(Region.ARENA, 0),)
            steps.append(
                Step(symbol, (), "probe", {}, "default", symbol, k.tasks, arguments, (), work, ())
            )
    arena_bytes = tasks * max(shares) * _FLOAT
    variant = Variant(target, (), (), tuple(steps), arena_bytes, 0)
    write_bundle(Plan("probe", 0, (variant,), (), tuple(objects)), folder)
    return [work for _, work in kernels]


def dot_speedups(target: Target) -> dict[str, float]:
    """By the activations' type, the peak of the best dot instruction, over the one of float32."""
    speedups: dict[str, float] = {}
    for dot in (*DOTS, *BLOCK_DOTS):
        if dot.feature in (None, *target.features):
            speedups[str(dot.a)] = max(speedups.get(str(dot.a), 1), dot.depth / dot.cost)
    return speedups


def _multiply_adds(target: Target, tasks: int) -> tuple[Kernel, int]:
    k = Kernel(target)
    (task,) = k.parallel(tasks)
    at = task * (target.cache_line // _FLOAT)
    # Loaded, so that nothing folds. No number in memory reaches 1, so the sums settle.
    factor = k.load(_MEMORY, at, k.lanes)
    sums = [k.local(factor + n) for n in range(target.registers * 3 // 4)]
    with k.loop(_TRIPS):
        for total in sums:
            k.set(total, e.fma(k.get(total), factor, factor))
    k.store(_MEMORY, at, sum((k.get(total) for total in sums), factor) * 0)
    return k, tasks * _TRIPS * len(sums) * k.lanes * 2


def _fill(target: Target, tasks: int, share: int) -> tuple[Kernel, int]:
    """A page that was never written is the system's one page of zeros, and always in cache."""
    k = Kernel(target)
    (task,) = k.parallel(tasks)
    line = target.cache_line // _FLOAT
    with k.loop(share // line) as number:
        at = task * share + number * line
        with k.when(e.equal(k.load(_MEMORY, at + 1), 0)):
            k.store(_MEMORY, at + 1, e.const(0.5, DType.FLOAT32))
    return k, 0


def _read(target: Target, tasks: int, share: int) -> tuple[Kernel, int]:
    k = Kernel(target)
    (task,) = k.parallel(tasks)
    line, part = target.cache_line // _FLOAT, share // _STREAMS
    passes = math.ceil(_LEAST_READ / (tasks * share * _FLOAT))
    sums = [k.local(k.vector(0)) for _ in range(_STREAMS)]
    with k.loop(passes) as turn, k.loop(part // line) as number:
        # A thread's tasks pass over all of its memory before any comes back to the same address.
        start = task // _TASKS_A_THREAD * _TASKS_A_THREAD + (task * passes + turn) % _TASKS_A_THREAD
        for stream, total in enumerate(sums):
            at = start * share + stream * part + number * line
            k.prefetch(_MEMORY, at + _AHEAD)
            vectors = (k.load(_MEMORY, at + n, k.lanes) for n in range(0, line, k.lanes))
            k.set(total, k.get(total) + sum(vectors, k.vector(-0.0)))
    k.store(_MEMORY, task * share, sum((k.get(total) for total in sums), k.vector(0)) * 0)
    return k, tasks * passes * share * _FLOAT
