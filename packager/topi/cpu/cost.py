"""What the CPU templates' estimates share. They rank schedules, and are in cycles of one core."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from packager.target import Target
from packager.topi.cpu.dots import FMA, Dot
from packager.topi.cpu.gemm import FLOAT_BYTES

_FMA_LATENCY = 4
_OVERLAPPING_ROWS, _LATE_ROW_CYCLES = 6, 0.16
TASK_CYCLES = 60  # to claim and enter a task
_STRAGGLING = 0.5  # of a task: threads never start together or run equally fast


def step_cycles(
    target: Target,
    rows: float,
    vectors: int,
    weights_in_l1: bool,
    dot: Dot = FMA,
    widening: float = 0,
) -> float:
    """The time of one K step of the micro-kernel. `widening` is the cost of a vector of B."""
    arithmetic = (
        (rows * dot.cost + widening) * vectors * target.lanes / target.multiply_adds_per_cycle
    )
    if target.multiplies_by_lane:
        loads = (rows / target.lanes + vectors) / min(target.vector_pipes, 2)
    else:
        loads = (rows + vectors) / 1.5  # two ports, shared with prefetches and refills
    from_l2 = (
        0 if weights_in_l1 else vectors * target.lanes * FLOAT_BYTES / target.l2_bytes_per_cycle
    )
    # No one unit is ever kept wholly busy while another is near its limit.
    busy = (arithmetic**3 + loads**3 + from_l2**3 + _FMA_LATENCY**3) ** (1 / 3)
    # All rows of A reach a new cache line in the same step, and only a few misses overlap.
    return float(busy + _LATE_ROW_CYCLES * max(0, rows - _OVERLAPPING_ROWS))


def across_columns(
    target: Target, columns: int, vectors: int, tile_cycles: Callable[[int], float]
) -> float:
    """For a row of tiles that covers `columns`. `tile_cycles` takes a tile's vectors."""
    whole, rest = divmod(math.ceil(columns / target.lanes), vectors)
    return whole * tile_cycles(vectors) + (tile_cycles(rest) if rest else 0)


def overlapped(arithmetic: float, memory: float, exposed: float = 0.3) -> float:
    """For both at once, where the longer hides all but a share of the shorter."""
    return max(arithmetic, memory) + exposed * min(arithmetic, memory)


def l2_misses(target: Target, working_set: float, steepness: float = 1) -> float:
    """The share of a working set's bytes that are evicted from L2 between two uses."""
    return min(1.0, max(0.0, working_set / (0.75 * target.l2_bytes) - 1) * steepness)


def rows_collide(target: Target, rows: int, stride: int) -> bool:
    """Whether rows `stride` bytes apart map to too few sets of L1."""
    page = 4096
    sets = page // math.gcd(page, stride or 1)
    return rows / sets > target.l1_bytes // page - 4


def in_tasks(work: float, tasks: int, threads: Mapping[int, float]) -> float:
    """For work that is cut into equal tasks."""
    return (work + tasks * TASK_CYCLES) * imbalance(tasks, threads)


def imbalance(tasks: int, threads: Mapping[int, float]) -> float:
    """How much longer than a perfect split equal tasks take, over weighted thread counts."""
    return sum(
        weight * (math.ceil(tasks / count) * count + _STRAGGLING * (count > 1)) / tasks
        for count, weight in threads.items()
    )
