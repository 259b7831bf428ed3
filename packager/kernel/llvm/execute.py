"""Runs a kernel here and now, for constant folding."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence

import numpy as np
from llvmlite import binding

from packager.kernel.access import Failure
from packager.kernel.builder import Kernel
from packager.kernel.llvm.cpu_module import module_text
from packager.target import Target

_SYMBOL = "folded"
_SIGNATURE = ctypes.CFUNCTYPE(
    ctypes.c_int32,
    ctypes.c_void_p,
    ctypes.c_void_p,
    ctypes.c_int32,
    ctypes.c_int32,
    ctypes.c_void_p,
)


def local_kernel() -> Kernel:
    """An empty kernel for `execute`. Its width is fixed, so sums round alike on every machine."""
    triple = binding.get_process_triple().replace("arm64-", "aarch64-")  # as macOS spells it
    return Kernel(Target("folding", (), lanes=8, registers=16, llvm_triple=triple))


def execute(k: Kernel, arguments: Sequence[np.ndarray]) -> Failure | None:
    """Run every task on contiguous, aligned arrays. Returns why the run failed, if it did."""
    # Always fused, where a bundle leaves the choice to its target.
    engine = _compiled(module_text(k, _SYMBOL).replace("@llvm.fmuladd.", "@llvm.fma."))
    function = _SIGNATURE(engine.get_function_address(_SYMBOL))
    pointers = np.array([array.ctypes.data for array in arguments], np.uintp)
    scratch = np.empty(k.scratch_bytes // 8 + 1, np.int64)
    for task in range(k.tasks):
        if code := function(pointers.ctypes.data, scratch.ctypes.data, task, task - 1, None):
            return k.failures[int(code) - 1]
    return None


@functools.lru_cache(maxsize=32)
def _compiled(text: str) -> binding.ExecutionEngine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        features=_host_features(), opt=1, jit=True
    )
    engine = binding.create_mcjit_compiler(binding.parse_assembly(text), machine)
    engine.finalize_object()
    return engine


def _host_features() -> str:
    try:
        return str(binding.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot ask every system, and AArch64 needs none
        return ""
