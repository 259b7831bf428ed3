"""Launches compiled kernels through pycuda, and times them between events.

All work goes into the default stream, so it runs in the order of the calls.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from packager.errors import PackagerError
from packager.runtime.system import usable_cores
from packager.tune.measure.gpu_device import open_gpu
from packager.tune.measure.programs import Loaded, Program
from packager.tune.measure.remote_memory import RemoteBuffer, upload
from packager.tune.measure.runner import RunError
from packager.tune.records import Status

# Keeps the GPU waiting, for some nanoseconds a step. It stores a result, so the loop must stay.
STALL_PTX = """
.version 6.0
.target sm_61
.address_size 64

.visible .entry stall(.param .u64 result, .param .u64 steps)
{
    .reg .pred %p<1>;
    .reg .b32 %r<1>;
    .reg .b64 %rd<3>;
    ld.param.u64 %rd0, [result];
    ld.param.u64 %rd1, [steps];
    cvta.to.global.u64 %rd2, %rd0;
    mov.u32 %r0, 1;
again:
    mad.lo.s32 %r0, %r0, %r0, 1;
    add.s64 %rd1, %rd1, -1;
    setp.gt.s64 %p0, %rd1, 0;
    @%p0 bra again;
    st.global.u32 [%rd2], %r0;
    ret;
}
"""
_MIN_STEPS, _MAX_STEPS = 1 << 14, 1 << 22
_SHORTER_STALL = 0.98  # after each that was long enough, so that one hiccup is soon forgotten
_TICK = 1e-7  # seconds: below what events can tell
_WORD = 4


class _DeviceRegion:
    """GPU memory that candidates reuse."""

    def __init__(self, harness: GpuHarness) -> None:
        self._harness = harness
        self._allocation: Any = None
        self._bytes = 0

    def take(self, size: int) -> RemoteBuffer:
        if self._allocation is None or size > self._bytes:
            self._allocation = None  # which frees it
            self._allocation, self._bytes = self._harness.allocate(max(size, 1)), size
        return RemoteBuffer(self._harness, int(self._allocation), size)


class GpuHarness:
    def __init__(self) -> None:
        self._cuda, self.device = open_gpu()
        self._scratch, self._held, self._words = (self.region() for _ in range(3))
        self.scratch = self._scratch.take(0)
        words = self._words.take(2 * _WORD)
        self._status, self._stall_result = words[:_WORD], words[_WORD:]
        self._stall_module = self._cuda.module_from_buffer(STALL_PTX.encode())
        self._stall = self._stall_module.get_function("stall")
        self._stall.prepare("PP")
        self._steps = _MIN_STEPS
        self._start, self._end = self._cuda.Event(), self._cuda.Event()

    @property
    def cores(self) -> int:
        return usable_cores()

    def allocate(self, size: int) -> Any:
        try:
            return self._cuda.mem_alloc(size)
        except self._cuda.MemoryError:
            # No fault of the candidate's, so it must not be logged as one.
            raise PackagerError(
                f"{self.device.name} is out of memory: cannot allocate {size} bytes for a trial\n"
                "  free some of it, then repeat this command: it goes on from the log"
            ) from None

    def region(self) -> _DeviceRegion:
        return _DeviceRegion(self)

    def hold(self, arrays: Sequence[np.ndarray]) -> list[RemoteBuffer]:
        return upload(arrays, self._held.take)

    def read(self, address: int, size: int) -> np.ndarray:
        content = np.empty(size, np.uint8)
        self._cuda.memcpy_dtoh(content, address)
        return content

    def write(self, address: int, content: np.ndarray) -> None:
        self._cuda.memcpy_htod(address, content)

    def copy(self, address: int, source: int, size: int) -> None:
        if size:
            self._cuda.memcpy_dtod(address, source, size)

    def fill(self, address: int, size: int, byte: int) -> None:
        if size:
            self._cuda.memset_d8(address, byte, size)

    def load(self, program: Program, threads: int) -> Loaded:
        """Has the driver compile the PTX, and makes the scratch memory fit."""
        if program.scratch_bytes > self.scratch.size:
            self.scratch = self._scratch.take(program.scratch_bytes)
        try:
            module = self._cuda.module_from_buffer(program.object_file)
        except self._cuda.Error as error:
            raise RunError(Status.COMPILE_ERROR, " ".join(str(error).split())) from None
        functions = [module.get_function(launch.entry) for launch in program.launches]
        most_shared = self._cuda.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
        for function, launch in zip(functions, program.launches, strict=True):
            if launch.shared_bytes:
                function.set_attribute(most_shared, launch.shared_bytes)
        return Loaded(functions, program, module)

    def arguments(self, arrays: Sequence[RemoteBuffer]) -> list[int]:
        return [array.address for array in arrays]

    def run(self, kernel: Loaded, arguments: Sequence[int]) -> int:
        self._status.fill(0)
        self._launch(kernel, arguments)
        return int(np.asarray(self._status).view(np.int32)[0])

    def time(
        self, kernel: Loaded, calls: Sequence[Sequence[int]], set_caches: Callable[[], None]
    ) -> float:
        """The seconds of each of some calls in a row, after the work that `set_caches` queues.

        Python launches more slowly than many kernels run. So the GPU is stalled until all is
        queued, and if it started too early all the same, the sample is taken again.
        """
        while True:
            stall = (self._stall_result.address, self._steps)
            self._stall.prepared_call((1, 1), (1, 1, 1), *stall)
            set_caches()
            self._start.record()
            for arguments in calls:
                self._launch(kernel, arguments)
            self._end.record()
            was_early = self._start.query()
            self._end.synchronize()
            if not was_early or self._steps >= _MAX_STEPS:
                break
            self._steps *= 2
        self._steps = max(_MIN_STEPS, int(self._steps * _SHORTER_STALL))
        return max(float(self._end.time_since(self._start)) / 1e3, _TICK) / len(calls)

    def rest(self) -> None:
        """A GPU has no workers that spin."""

    def _launch(self, kernel: Loaded, arguments: Sequence[int]) -> None:
        addresses = (*arguments, self.scratch.address, self._status.address)
        for function, launch in zip(kernel.code, kernel.program.launches, strict=True):
            function.prepare("P" * len(addresses))
            grid, block = (launch.blocks, 1), (launch.threads, 1, 1)
            function.prepared_call(grid, block, *addresses, shared_size=launch.shared_bytes)
