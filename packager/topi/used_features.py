"""Narrows a target to the CPU features that some kernels can use.

So a float32 model needs no dot-product feature, and a float32 layer has the same code and the same
tuning records in a quantised model as in any other.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from packager.target import Target
from packager.target.features import narrowed
from packager.topi.operators.activation_blocks import SCALED_MATMUL
from packager.topi.workload import Workload


def kernel_target(workload: Workload, target: Target) -> Target:
    return narrowed(target, activation_types(workload))


def bundle_targets(workloads: Iterable[Workload], variants: Sequence[Target]) -> tuple[Target, ...]:
    """The variants that differ for these kernels, best first."""
    types = {name for workload in workloads for name in activation_types(workload)}
    return tuple(dict.fromkeys(narrowed(variant, types) for variant in variants))


def activation_types(workload: Workload) -> list[str]:
    """Of the convolutions and matmuls that a template may compute."""
    return [
        str(workload.types[stage.inputs[0] or 0].dtype)
        for stage in workload.stages
        if stage.algorithms and stage.op in ("Conv", "MatMul", SCALED_MATMUL)
    ]
