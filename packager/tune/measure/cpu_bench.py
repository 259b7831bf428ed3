"""Times candidates on a CPU.

Each call meets the caches as it would in the model: its weights were last read a whole model ago,
its inputs were just written by all threads, and what else it touches has left L1 and L2.
"""

from __future__ import annotations

from typing import Any

from packager.tune.measure.bench import Bench, PairTimer, WeightCopies
from packager.tune.measure.cpu_harness import CpuHarness
from packager.tune.measure.programs import Loaded
from packager.tune.measure.remote_harness import RemoteHarness

_MAX_FOOTPRINT = 128 << 20  # more than this is as cold on nearly any CPU


class CpuBench(Bench[CpuHarness | RemoteHarness]):
    def __init__(self, harness: RemoteHarness | None = None) -> None:
        super().__init__(harness or CpuHarness())

    def device(self) -> None:
        """It measures on no GPU."""

    def _pair_timer(self, kernel: Loaded, weights: WeightCopies) -> PairTimer:
        harness, problem = self._harness, self._problem
        footprint = min(problem.footprint, _MAX_FOOTPRINT)
        eviction_buffer: Any = self._eviction_region.take(footprint)
        copies = list(zip(weights.arguments, self._default_weights.arguments, strict=False))
        read_anyway = len(copies) * (weights.bytes + self._default_weights.bytes)
        rest_of_model = eviction_buffer[: max(0, footprint - read_anyway - self._arena.size)]
        scratch: Any = harness.scratch
        before_lap: Any = harness.spans([rest_of_model], [scratch, self._arena])
        before_call: Any = harness.spans(
            [eviction_buffer[: problem.threads * problem.target.l2_bytes]],
            self._memories[: len(self._inputs)][::-1],
        )

        def time_pair(number: int) -> tuple[float, float]:
            lap, copy = divmod(number, len(copies))
            if copy == 0:
                harness.touch(before_lap)
            turns = list(zip((kernel, self._default), copies[copy], strict=True))
            order = -1 if lap % 2 else 1  # the first call after a sweep is the coldest
            own, default = [harness.time(*turn, before_call) for turn in turns[::order]][::order]
            return own, default

        return time_pair
