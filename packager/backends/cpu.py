"""x86 and ARM: kernels are linked into the library, and a pool of threads calls them."""

from __future__ import annotations

from pathlib import Path

from packager.backends.base import Backend, Device
from packager.backends.code import Code
from packager.ir.dtype import DType
from packager.kernel.llvm.compiler import Compiled
from packager.kernel.llvm.cpu_module import module_text
from packager.support.resources import RUNTIME_C
from packager.target import Target
from packager.topi import cpu
from packager.topi.selection import Choice
from packager.topi.used_features import activation_types
from packager.topi.workload import Workload

_WEIGHTS = {"fp32": DType.FLOAT32, "bf16": DType.BFLOAT16, "fp16": DType.FLOAT16}


class CpuBackend(Backend):
    name = "cpu"
    listing_suffix = "s"
    alignment = 1
    has_threads = True
    follows_data = True
    compiles_on_open = False
    prefers_convolutions = True

    def device(self, target: Target) -> Device:
        weights = _WEIGHTS[target.precision]
        has_dot = weights is not DType.FLOAT16 or "fp16fml" in target.features
        return Device(
            self,
            cpu.PLAIN_TEMPLATES,
            cpu.WINOGRAD_TEMPLATES,
            weights=weights,
            activations=weights if has_dot else DType.FLOAT32,
            codes=DType.UINT8 if target.architecture == "x86_64" else DType.INT8,
            has_short_dot=target.architecture == "x86_64",
            panel=target.panel,
        )

    def code(
        self, choice: Choice, target: Target, symbol: str, unaligned: tuple[int, ...] = ()
    ) -> Code:
        k = choice.kernel(target)
        return Code(module_text(k, symbol), k.tasks, k.scratch_bytes, tuple(k.failures))

    def binary(self, compiled: Compiled) -> bytes:
        return compiled.object_file

    def runtime_sources(self) -> list[Path]:
        return sorted(RUNTIME_C.glob("*.c"))

    def manifest_fields(self, target: Target) -> dict[str, object]:
        return {} if target.precision == "fp32" else {"precision": target.precision}

    def multiplies(self, workload: Workload) -> str:
        return next(iter(activation_types(workload)), "float32")
