"""Chooses how each workload is computed."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

from packager.ir.graph import Node
from packager.kernel.builder import Kernel
from packager.kernel.gpu.builder import GpuKernel
from packager.target import Target
from packager.topi import cuda
from packager.topi.cpu import JOINED_TEMPLATES, PLAIN_TEMPLATES, WINOGRAD_TEMPLATES
from packager.topi.cuda.generic import write_generic_grid
from packager.topi.generic import operation_count, write_generic
from packager.topi.parts import write_sequentially
from packager.topi.template import Needs, Template
from packager.topi.used_features import kernel_target
from packager.topi.workload import Workload

TEMPLATES: dict[str, type[Template[Any]]] = {  # for CPUs
    template.algorithm: template
    for template in (*PLAIN_TEMPLATES, *WINOGRAD_TEMPLATES, *JOINED_TEMPLATES)
}
CUDA_TEMPLATES: dict[str, type[Template[Any]]] = {
    template.algorithm: template for template in cuda.TEMPLATES
}
# No two templates share a name, so a node's algorithms say which device it is meant for.
ALL_TEMPLATES: Mapping[str, type[Template[Any]]] = ChainMap(TEMPLATES, CUDA_TEMPLATES)


@dataclass(frozen=True)
class Choice:
    workload: Workload
    template: Template[Any] | None = None  # at the typical sizes; None for the generic tier
    schedule: Any = None
    source: str = "default"

    @property
    def algorithm(self) -> str:
        return self.template.algorithm if self.template else "generic"

    @property
    def knobs(self) -> dict[str, int]:
        return asdict(self.schedule) if self.template else {}

    @property
    def flops(self) -> int:
        return self.template.flops if self.template else operation_count(self.workload)

    def kernel(self, target: Target) -> Kernel:
        k = Kernel(target)
        k.sizes_argument = len(self.workload.views) if self.workload.is_ranged else None
        if self.template:
            type(self.template)(self.workload, target).write(k, self.schedule)
        elif sum(bool(stage.algorithms) for stage in self.workload.stages) > 1:
            write_sequentially(k, self.workload)
        else:
            write_generic(k, self.workload)
        return k

    def gpu_kernel(self, target: Target) -> GpuKernel:
        views, is_ranged = len(self.workload.views), self.workload.is_ranged
        k = GpuKernel(target, views + is_ranged)
        k.sizes_argument = views if is_ranged else None
        constants = (n for n, each in enumerate(self.workload.inputs) if each.is_constant)
        k.constants = frozenset((*constants, *[views] * is_ranged))
        if self.template:
            template = type(self.template)(self.workload, target) if is_ranged else self.template
            template.write(k, self.schedule)
        else:
            write_generic_grid(k, self.workload)
        return k


Chooser: TypeAlias = Callable[[Workload, Target], Choice]


def candidates(workload: Workload, target: Target) -> list[Template[Any]]:
    """The templates that the passes allow for a workload."""
    allowed = workload.anchor.algorithms if workload.anchor else ()
    target = kernel_target(workload, target)
    return [ALL_TEMPLATES[algorithm](workload.at(), target) for algorithm in allowed]


def default_choice(workload: Workload, target: Target) -> Choice:
    options = [(t, schedule) for t in candidates(workload, target) for schedule in t.space()]
    if not options:
        return Choice(workload)
    return Choice(workload, *min(options, key=lambda option: option[0].price(option[1])))


def needs_of(anchor: Node) -> Needs:
    """What the templates that may compute a node ask of it."""
    needs = ALL_TEMPLATES[anchor.algorithms[0]].needs(anchor)
    assert needs is not None
    return needs
