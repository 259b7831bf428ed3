"""Times candidates on a GPU.

Kernels there take microseconds, which is about what an event takes. So a sample is a batch of
calls, each with its own copy of the weights. As in the model, they find their inputs in L2,
and their weights too only if the whole model fits in it.
"""

from __future__ import annotations

from packager.ir.dtype import DType
from packager.support.tolerance import SINGLE, Accuracy
from packager.tune.measure.bench import Bench, PairTimer, WeightCopies
from packager.tune.measure.gpu_device import GpuDevice
from packager.tune.measure.gpu_harness import GpuHarness
from packager.tune.measure.operands import HALF_OPERATOR
from packager.tune.measure.programs import Loaded
from packager.tune.measure.runner import Problem

_SAMPLE_SECONDS = 5e-4  # a longer batch of calls would be no more exact
_COLD_AFTER = 2  # times the size of L2


class GpuBench(Bench[GpuHarness]):
    def __init__(self) -> None:
        super().__init__(GpuHarness())

    def device(self) -> GpuDevice:
        return self._harness.device

    def _accuracy(self, problem: Problem) -> Accuracy:
        """Tensor cores round their operands, where another algorithm may not."""
        arguments = (*problem.workload.inputs, *problem.workload.outputs)
        is_half = any(argument.type.dtype is DType.FLOAT16 for argument in arguments)
        return HALF_OPERATOR if is_half or problem.target.precision != "fp32" else SINGLE

    def _pair_timer(self, kernel: Loaded, weights: WeightCopies) -> PairTimer:
        harness, defaults = self._harness, self._default_weights
        rough = harness.time(self._default, defaults.arguments[:1], lambda: None)
        copies = min(len(weights.arguments), len(defaults.arguments))
        calls = min(copies, max(1, int(_SAMPLE_SECONDS / rough)))
        footprint = min(self._problem.footprint, _COLD_AFTER * harness.device.l2_bytes)
        read_anyway = calls * (weights.bytes + defaults.bytes) + self._arena.size
        rest_of_model = max(0, footprint - read_anyway)
        inputs = self._memories[: len(self._inputs)]
        eviction_buffer = self._eviction_region.take(
            max(rest_of_model, *(memory.size for memory in inputs))
        )

        def set_caches() -> None:
            eviction_buffer[:rest_of_model].fill(0)
            for memory in inputs:
                eviction_buffer[: memory.size] = memory

        def time_pair(number: int) -> tuple[float, float]:
            turns = [(kernel, weights), (self._default, defaults)]
            order = -1 if number % 2 else 1
            own, default = [
                harness.time(each, its.arguments[:calls], set_caches)
                for each, its in turns[::order]
            ][::order]
            return own, default

        return time_pair
