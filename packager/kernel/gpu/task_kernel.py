"""A kernel that was written as tasks, on a GPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from packager.ir import sizes
from packager.kernel import access
from packager.kernel import expr as e
from packager.kernel.builder import Mask
from packager.kernel.expr import Expr, Index
from packager.kernel.gpu.builder import GpuKernel
from packager.kernel.gpu.hardware import WARP
from packager.kernel.gpu.team import Team, Terms, outermost_reductions
from packager.kernel.gpu.vectors import smallest_stride
from packager.kernel.memory import Buffer
from packager.kernel.vectorize import Emitter
from packager.target import Target

_LONE_THREADS = 32  # in a block, where each has a task of its own


class TaskKernel(GpuKernel):
    """All `threads` of a task run its statements alike, and diverge only within `share`."""

    def __init__(self, target: Target, arguments: int, threads: int) -> None:
        super().__init__(target, arguments)
        self._threads, self._thread = threads, e.index(0)
        self.most_shared = 1  # how many threads a task could keep busy

    def parallel(self, *extents: int) -> tuple[Expr, ...]:
        self.tasks = math.prod(extents)
        if self._threads == 1:
            self.task = self.launch_each(self.tasks, _LONE_THREADS)
        else:
            self.task, self._thread = self.launch(self.tasks, self._threads)
        return e.unravel(self.task, extents)

    def barrier(self) -> None:
        if self._threads > 1:
            super().barrier()

    def store(self, buffer: Buffer, offset: Index, value: Expr, mask: Mask = None) -> None:
        self.share([], [], buffer, e.index(offset), value, e.equal(0, 0))

    def share(
        self,
        independent: Sequence[Expr],
        in_order: Sequence[Expr],
        buffer: Buffer,
        offset: Expr,
        value: Expr,
        is_wanted: Expr,
    ) -> None:
        """Store `value` for all values of the variables. Threads split the `independent` ones."""
        extents = [variable.payload for variable in independent]
        count = math.prod(extents)
        sums = _row_reductions(value, independent[-1]) if independent else []
        self.most_shared = max(self.most_shared, sizes.typical(count) * (WARP if sums else 1))
        if self._threads == 1:
            sums = []
        team = Team(self, self._thread, self._threads, WARP if sums else 1)
        teams = self._threads // team.size
        store: Callable[[Buffer, Expr, Expr], None] = super().store
        self.barrier()
        with self.loop(math.ceil(count / teams)) as trip:
            number = trip * teams + team.number
            with self.when(number < count), self.loop_over(in_order):
                position = e.unravel(e.assumed_below(number, count), extents)
                emitter = Emitter.at(self, dict(zip(independent, position, strict=True)))
                with self.when(emitter.emit(is_wanted)):
                    for reduction in sums:
                        emitter.known[reduction] = team.reduce(emitter, Terms.of(reduction))
                    with self.when(e.equal(team.member, 0)):
                        store(buffer, emitter.emit(offset), emitter.emit(value))
        self.barrier()


def _row_reductions(value: Expr, innermost: Expr) -> list[Expr]:
    """The reductions, if a warp reads them better together than with one in each thread."""
    reductions = outermost_reductions(value, value.free)

    def is_contiguous(reduction: Expr) -> bool:
        return any(
            sizes.typical(variable.payload) >= WARP // 2
            and smallest_stride(load, variable) == 1 < smallest_stride(load, innermost) < math.inf
            for load in access.loads(reduction)
            for variable in reduction.payload[1]
        )

    return reductions if any(map(is_contiguous, reductions)) else []
