"""Checks and times candidates. It lives in a child process, since a kernel may do anything.

A candidate and the default run alternately, so that a drift in the machine's speed hits both.
"""

from __future__ import annotations

import itertools
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

import numpy as np

from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.plan.arena import aligned
from packager.support.tolerance import SINGLE, Accuracy
from packager.topi.operators.convolution import is_phase_tap
from packager.tune.measure.magnitudes import grid_values, has_exact_sums, magnitudes
from packager.tune.measure.operands import (
    BFLOAT_OPERATOR,
    HALF_OPERATOR,
    UNWRITTEN,
    Operand,
    with_margins,
)
from packager.tune.measure.programs import Loaded, Program
from packager.tune.measure.race import race_bundles
from packager.tune.measure.remote_memory import split_aligned
from packager.tune.measure.runner import KernelConfig, Problem, Race, RunError
from packager.tune.records import Status

# Bytes where the kernels run: an array, or a `RemoteBuffer`.
_Memory: TypeAlias = Any
# Takes the pair's number, and gives the candidate's seconds and the default's.
PairTimer: TypeAlias = Callable[[int], tuple[float, float]]

_MAX_COPIES, _MAX_COPIED_BYTES = 24, 16 << 20
_MAX_CACHED_BYTES = 768 << 20
_GIVE_UP_RATIO = 1.3  # times the default: more samples of such a candidate would teach nothing


@dataclass(frozen=True)
class _Sampling:
    min_pairs: int
    max_pairs: int
    seconds: float


_QUICK, _THOROUGH = _Sampling(5, 96, 0.05), _Sampling(15, 480, 0.25)


@dataclass
class _Data:
    """A problem's test data, which is slow to make. Arrays are raw bytes."""

    inputs: list[np.ndarray]
    expected: list[np.ndarray] = field(default_factory=list)
    tolerances: list[np.ndarray] = field(default_factory=list)  # see `Operand.tolerances`
    # By algorithm and argument.
    packed: dict[tuple[str, int], tuple[np.ndarray, int]] = field(default_factory=dict)
    allowed_mismatches: int | None = None

    @property
    def bytes(self) -> int:
        packed = (array for array, _ in self.packed.values())
        arrays = (*self.inputs, *self.expected, *self.tolerances, *packed)
        return sum(array.nbytes for array in arrays)


@dataclass(frozen=True)
class WeightCopies:
    """Copies of a kernel's constants: one sweep of the caches makes all of them cold."""

    algorithm: str | None
    arguments: list[Any]  # for each copy
    bytes: int


class _Harness(Protocol):
    """See `CpuHarness`."""

    @property
    def cores(self) -> int: ...

    @property
    def scratch(self) -> _Memory: ...

    def region(self) -> Any: ...

    def hold(self, arrays: Sequence[np.ndarray]) -> Sequence[_Memory]: ...

    def load(self, program: Program, threads: int) -> Loaded: ...

    def arguments(self, arrays: Sequence[_Memory]) -> Any: ...

    def run(self, kernel: Loaded, arguments: Any) -> int: ...

    def rest(self) -> None: ...


_AnyHarness = TypeVar("_AnyHarness", bound=_Harness)


class Bench(ABC, Generic[_AnyHarness]):
    def __init__(self, harness: _AnyHarness) -> None:
        self._harness = harness
        self._activations, self._eviction_region = harness.region(), harness.region()
        self._default_region, self._own_region = harness.region(), harness.region()
        self._cache: dict[Problem, _Data] = {}

    def cores(self) -> int:
        return self._harness.cores

    def race(self, untuned: Path, tuned: Path, threads: int, seconds: float) -> Race:
        return race_bundles(untuned, tuned, threads, seconds=seconds)

    def prepare(self, problem: Problem, reference: Program, default: Program) -> float:
        """Make `problem` the one to measure, and check its default. Returns a rough time."""
        workload, accuracy = problem.workload, self._accuracy(problem)
        self._problem = problem
        self._inputs = [Operand(argument, accuracy) for argument in workload.inputs]
        self._outputs = [Operand(argument, accuracy) for argument in workload.outputs]
        self._data = self._cached_data(problem)
        self._place_activations()
        self._reference = self._harness.load(reference, problem.threads)
        if not self._data.expected:
            self._data.expected = self._run_reference(self._data.inputs)
            results = zip(self._outputs, self._data.expected, strict=True)
            self._data.tolerances = [operand.tolerances(each) for operand, each in results]
        self._default = self._harness.load(default, problem.threads)
        self._default_weights = self._place_weights(problem.default, self._default_region)
        self._own_weights: WeightCopies | None = None
        start = time.perf_counter()
        self._check(self._default, self._default_weights)
        self._harness.rest()
        return time.perf_counter() - start

    def measure(
        self, config: KernelConfig, program: Program, is_thorough: bool
    ) -> tuple[float, float]:
        """The candidate's seconds and the default's."""
        if self._own_weights is None or self._own_weights.algorithm != config.template.algorithm:
            self._own_weights = self._place_weights(config, self._own_region)
        kernel = self._harness.load(program, self._problem.threads)
        self._check(kernel, self._own_weights)
        pairs = self._sample(kernel, self._own_weights, _THOROUGH if is_thorough else _QUICK)
        self._harness.rest()
        default = statistics.median(default for _, default in pairs)
        return default * (1 if config == self._problem.default else _ratio(pairs)), default

    @abstractmethod
    def _pair_timer(self, kernel: Loaded, weights: WeightCopies) -> PairTimer: ...

    def _accuracy(self, problem: Problem) -> Accuracy:
        """The order of a sum can decide which way it is rounded to 16 bits."""
        results = {type_.dtype for stage in problem.workload.stages for type_ in stage.outputs}
        if DType.BFLOAT16 in results:
            return BFLOAT_OPERATOR
        return HALF_OPERATOR if DType.FLOAT16 in results else SINGLE

    def _cached_data(self, problem: Problem) -> _Data:
        data = self._cache.pop(problem, None)
        while sum(each.bytes for each in self._cache.values()) > _MAX_CACHED_BYTES:
            del self._cache[next(iter(self._cache))]
        if data is None:
            rng, largest = np.random.default_rng(0), magnitudes(problem.workload)
            data = _Data(
                [
                    each.random(rng, is_weight=n in problem.packed, magnitude=largest.get(n))
                    for n, each in enumerate(self._inputs)
                ]
            )
            for number, value in grid_values(problem.workload).items():
                self._inputs[number].tensor(data.inputs[number])[...] = value
            if (anchor := problem.workload.anchor) and (
                taps := dict(anchor.attrs).get("phase_taps")
            ):
                number = anchor.inputs[1] or 0
                _zero_added_taps(self._inputs[number].tensor(data.inputs[number]), taps)
        self._cache[problem] = data
        return data

    def _place_activations(self) -> None:
        operands = [*self._inputs, *self._outputs]
        sizes = [0 if operand.is_constant else operand.bytes for operand in operands]
        self._arena: _Memory = self._activations.take(sum(map(aligned, sizes)))
        self._memories = split_aligned(self._arena, sizes)
        self._output_memories = self._memories[len(self._inputs) :]
        for operand, memory, content in zip(
            self._inputs, self._memories, self._data.inputs, strict=False
        ):
            if not operand.is_constant:
                memory[:] = content

    def _place_weights(self, config: KernelConfig, region: Any) -> WeightCopies:
        constants: dict[int, tuple[_Memory, int]] = {
            number: (self._data.inputs[number], operand.start)
            for number, operand in enumerate(self._inputs)
            if operand.is_constant
        }
        constants |= {number: self._packed(config, number) for number in self._problem.packed}
        sizes = [content.size for content, _ in constants.values()]
        size = max(1, sum(map(aligned, sizes)))
        room = min(self._problem.footprint // 2, _MAX_COPIED_BYTES)
        copies = min(max(1, room // size), _MAX_COPIES)
        operands = zip((*self._inputs, *self._outputs), self._memories, strict=True)
        starts = [memory[operand.start :] for operand, memory in operands]
        arguments = []
        whole = region.take(copies * size)
        for copy in range(copies):
            for number, memory in zip(
                constants, split_aligned(whole[copy * size :], sizes), strict=True
            ):
                content, start = constants[number]
                memory[:] = content
                if copy == 0:  # so that no other has to cross a network
                    constants[number] = memory, start
                starts[number] = memory[start:]
            arguments.append(self._harness.arguments(starts))
        return WeightCopies(config.template.algorithm, arguments, size)

    def _packed(self, config: KernelConfig, number: int) -> tuple[np.ndarray, int]:
        key = (config.template.algorithm, number)
        if key not in self._data.packed:
            template = config.template(self._problem.workload, self._problem.target)
            weights = self._inputs[number].tensor(self._data.inputs[number])
            self._data.packed[key] = with_margins(template.pack_argument(number, weights))
        return self._data.packed[key]

    def _run_reference(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The generic tier shares no loops with a template, and reads the weights unpacked."""
        outputs = [np.full(operand.bytes, UNWRITTEN, np.uint8) for operand in self._outputs]
        memories = self._harness.hold([*inputs, *outputs])
        operands = zip((*self._inputs, *self._outputs), memories, strict=True)
        arguments = self._harness.arguments([memory[o.start :] for o, memory in operands])
        if status := self._harness.run(self._reference, arguments):
            raise RunError(Status.WRONG, f"the generic kernel gave status {status} on test data")
        return [np.asarray(memory) for memory in memories[len(inputs) :]]

    def _check(self, kernel: Loaded, weights: WeightCopies) -> None:
        for memory in (*self._output_memories, self._harness.scratch):
            memory.fill(UNWRITTEN)
        if status := self._harness.run(kernel, weights.arguments[0]):
            raise RunError(Status.WRONG, f"the kernel gave status {status}")
        wrong = self._mismatches([np.asarray(memory) for memory in self._output_memories])
        if wrong and wrong > self._allowed_mismatches():
            raise RunError(Status.WRONG, f"{wrong} outputs differ from the generic kernel's")

    def _mismatches(self, outputs: Sequence[np.ndarray]) -> int:
        results = zip(
            self._outputs, outputs, self._data.expected, self._data.tolerances, strict=True
        )
        return sum(operand.mismatches(*arrays) for operand, *arrays in results)

    def _allowed_mismatches(self) -> int:
        """Zero, unless the kernel ends in a step such as Round, which rounding alone can flip."""
        if has_exact_sums(self._problem.workload) and self._outputs[0].holds_codes:
            return 0
        if self._data.allowed_mismatches is None:
            rng = np.random.default_rng(1)
            inputs = zip(self._inputs, self._data.inputs, strict=True)
            nudged = [operand.nudged(content, rng) for operand, content in inputs]
            self._data.allowed_mismatches = self._mismatches(self._run_reference(nudged))
        return self._data.allowed_mismatches

    def _sample(
        self, kernel: Loaded, weights: WeightCopies, sampling: _Sampling
    ) -> list[tuple[float, float]]:
        time_pair = self._pair_timer(kernel, weights)
        pairs: list[tuple[float, float]] = []
        deadline = time.monotonic() + sampling.seconds
        for number in itertools.count():
            pairs.append(time_pair(number))
            if len(pairs) >= sampling.min_pairs and (
                len(pairs) >= sampling.max_pairs
                or time.monotonic() > deadline
                or _ratio(pairs) > _GIVE_UP_RATIO
            ):
                break
        return pairs


def _ratio(pairs: Sequence[tuple[float, float]]) -> float:
    return statistics.median(own / default for own, default in pairs)


def _zero_added_taps(weights: np.ndarray, phase_taps: Sequence[int]) -> None:
    """As they are in a convolution that was split into phases, whose templates rely on it."""
    for channel, *tap in np.ndindex(weights.shape[1:]):
        if not is_phase_tap(phase_taps, e.index(channel), tap).payload:
            weights[:, channel, *tap] = 0
