"""What a kernel template declares."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np

from packager.ir.graph import Node
from packager.kernel.builder import Kernel
from packager.kernel.memory import View
from packager.target import Target
from packager.topi.tensor import Tensor
from packager.topi.workload import Workload

Schedule = TypeVar("Schedule")  # a frozen dataclass of integers
# Larger weights cost disk, memory and start-up time. So beyond what it takes to read its added
# bytes in each run, an algorithm must save the time of this many more reads.
_READS_TO_SAVE = 1.25


@dataclass(frozen=True)
class Needs:
    """What a template asks of its operator's tensors. No schedule changes it."""

    output_axis: int  # must be innermost
    input_axes: Mapping[int, int] = field(default_factory=dict)  # likewise, by input
    packed_input: int | None = None  # the constant that `pack` rearranges
    # It can also write a row-major output. A node's first template speaks for the others.
    writes_planes: bool = field(default=False, compare=False)
    # It can also read the caller's row-major image, if all of the node's templates can.
    reads_planes: bool = field(default=False, compare=False)


class Template(ABC, Generic[Schedule]):
    """One algorithm, applied to one workload on one target.

    Only `write` meets ranged sizes. Schedules and estimates come from the template of a fixed
    workload, and any schedule of that must serve every size.
    """

    algorithm: ClassVar[str]
    # Raise it when the same knobs come to mean another kernel: builds then skip old records.
    version: ClassVar[int] = 1
    # Where that template is selected and this one applies too, the schedule picks between them.
    alternative_to: ClassVar[type[Template[Any]] | None] = None
    # Each task reads all the weights many times, so one thread may want a schedule of its own.
    tasks_repeat_work: ClassVar[bool] = False

    # A bundle learns its thread count when it is opened, so `cycles` weighs several.
    threads: Mapping[int, float] = MappingProxyType({1: 0.4, 2: 0.35, 4: 0.15, 8: 0.1})

    def __init__(self, workload: Workload, target: Target) -> None:
        stage = workload.anchor
        assert stage is not None
        self.workload, self.target, self.stage = workload, target, stage
        self.attrs = dict(stage.attrs)

    @cached_property
    def typical(self) -> Self:
        """The same for the typical sizes."""
        return type(self)(self.workload.at(), self.target) if self.workload.is_ranged else self

    @cached_property
    def ranged(self) -> Self:
        """The inverse of `typical`."""
        return type(self)(self.workload.ranged, self.target) if self.workload.ranged else self

    @classmethod
    @abstractmethod
    def needs(cls, node: Node) -> Needs | None:
        """None if the template does not apply to the operator."""

    @property
    @abstractmethod
    def flops(self) -> int:
        """Of the plain algorithm."""

    @property
    def rows(self) -> int | None:
        """That meet the same weights or keys, where a decoder's token has just one."""
        return None

    @abstractmethod
    def space(self) -> Iterator[Schedule]:
        """Every valid schedule, once."""

    @abstractmethod
    def cycles(self, schedule: Schedule) -> float:
        """An estimate from the target's description."""

    def on_threads(self, threads: Mapping[int, float]) -> Self:
        other = copy.copy(self)
        other.threads = threads
        return other

    def rounding(self, schedule: Schedule) -> Hashable:
        """Equal for schedules whose results are equal to the bit, as they sum in one order."""
        return None

    @property
    def added_bytes(self) -> int:
        """By which its algorithm enlarges the weights."""
        return 0

    def price(self, schedule: Schedule) -> float:
        """Its cycles, and a charge for the bytes that it adds. The default has the least."""
        gpu = self.target.gpu
        rate = gpu.memory_bytes_per_cycle if gpu else self.target.stream_bytes_per_cycle
        return self.cycles(schedule) + _READS_TO_SAVE * self.added_bytes / rate

    @abstractmethod
    def write(self, k: Kernel, schedule: Schedule) -> None: ...

    def pack(self, weights: np.ndarray) -> np.ndarray:
        """The weights as the kernel reads them, whatever the schedule."""
        return weights

    def pack_argument(self, number: int, weights: np.ndarray) -> np.ndarray:
        """As `pack`, for a template of several operators that have weights."""
        return self.pack(weights)

    def argument(self, slot: int) -> int:
        """Which of the kernel's arguments holds one of the operator's inputs."""
        number = self.stage.inputs[slot]
        assert number is not None
        return number

    def view(self, slot: int) -> View:
        return self.workload.views[self.argument(slot)]

    def optional(self, slot: int) -> Tensor | None:
        is_given = slot < len(self.stage.inputs) and self.stage.inputs[slot] is not None
        return self.workload.input_tensors[self.argument(slot)] if is_given else None

    def is_constant(self, slot: int) -> bool:
        return self.workload.inputs[self.argument(slot)].is_constant
