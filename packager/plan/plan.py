"""Everything that a bundle is written from."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from packager.backends.code import Launch
from packager.ir.dtype import DType
from packager.ir.sizes import Dimension, Measured, Requirement, measured_in, upper
from packager.target import Target

ALIGNMENT = 64  # of every buffer in the arena and in the params


class Region(IntEnum):
    ARENA = 0
    PARAMS = 1
    INPUT = 2
    OUTPUT = 3
    SIZES = 4  # the run's size of each ranged dimension and then each measured one, as int64
    STATE = 5  # as a run finds it, and all of one that is appended in place
    NEXT_STATE = 6  # the other of its two copies, which a run that succeeds makes the first
    SEED = 7  # the seed, and the runs since it was set, as int64


@dataclass(frozen=True)
class Address:
    region: Region
    offset: int  # bytes
    index: int = 0  # which input, output or state; with ranges, also which of the arena's blocks


@dataclass(frozen=True)
class ArenaBlock:
    """A tensor's memory in a variant with ranges, where each run packs the blocks anew.

    They come by rising `offset`, which is for the largest sizes. A run puts each in turn right
    above those before it that are alive in one of its steps. So none moves up.
    """

    offset: int
    bytes: int  # a multiple of ALIGNMENT at every size
    first_step: int
    last_step: int


@dataclass(frozen=True)
class Port:
    """An input or output of the model: dense and row-major."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    labels: tuple[int | str, ...] = field(default=(), kw_only=True)  # as a graph's

    @property
    def is_measured(self) -> bool:
        return bool(measured_in(self.shape))

    @property
    def buffer_shape(self) -> tuple[int, ...]:
        """As a caller gives it: an axis that depends on the data is at its bound."""
        return tuple(upper(n) if measured_in(n) else n for n in self.shape)

    @property
    def max_elements(self) -> int:
        apart = math.prod(map(upper, self.shape))
        return min(apart, upper(math.prod(self.shape))) if self.is_measured else apart


@dataclass(frozen=True)
class StateBuffer:
    """A state in the handle. Every variant has it at the same place."""

    input: Port
    output: Port
    axis: int | None  # that grows
    capacity: int  # along that
    is_appended: bool  # so it has one copy, with the strides of its capacity. Others have two.
    offset: int  # in the handle's state
    bytes: int  # of a copy

    @property
    def end(self) -> int:
        return self.offset + self.bytes * (1 if self.is_appended else 2)

    @property
    def max_shape(self) -> tuple[int, ...]:
        extents = enumerate(self.input.shape)
        return tuple(self.capacity if axis == self.axis else upper(n) for axis, n in extents)


@dataclass(frozen=True)
class StepVersion:
    """Another kernel for a step. A run takes the first that has tasks, and enough threads."""

    algorithm: str
    schedule: Mapping[str, int]
    symbol: str
    tasks: int  # none at the sizes that it is not for
    min_threads: int


@dataclass(frozen=True)
class Control:
    """What a run does about a step, besides calling its kernel."""

    guard: int = 1  # a size that is 0 where the step is skipped
    measures: Measured | None = None  # which the kernel writes, and the run then checks
    back_to: int | None = None  # the step that comes next, unless this one was skipped


IN_TURN = Control()


@dataclass(frozen=True)
class Step:
    """One kernel call.

    The runtime calls `int32_t symbol(void *const *arguments, void *scratch, int32_t task,
    int32_t previous, void *common)` once for each task, on any thread and in any order. `scratch`
    is the thread's own. `previous` is the task of this step that the thread ran last, or -1, so
    that a kernel can reuse what it left in scratch. A result n > 0 ends the run with
    `failures[n - 1]`.

    Tasks may leave partial results in `common`, which is the first thread's scratch, and return
    MERGE. When all are done, that thread calls the kernel once more, with MERGE as `previous`.

    On a GPU, `symbol` names a PTX module, and a task is a block. The `launches` are those of
    its versions too, and all that have blocks run in order.
    """

    name: str
    ops: tuple[str, ...]
    algorithm: str
    schedule: Mapping[str, int]
    schedule_source: str
    symbol: str
    tasks: int
    arguments: tuple[Address, ...]
    failures: tuple[str, ...]
    flops: int  # of the plain algorithm, so that rates compare across algorithms
    output_shape: tuple[int, ...]
    traffic: tuple[int, int] = (0, 0)  # bytes of weights, and of other tensors
    launches: tuple[Launch, ...] = ()
    versions: tuple[StepVersion, ...] = ()
    multiplies: str = "float32"  # the type of a CPU's convolution's or matmul's activations
    control: Control = IN_TURN

    @property
    def kernels(self) -> tuple[Step | StepVersion, ...]:
        return self, *self.versions


@dataclass(frozen=True)
class Param:
    offset: int  # bytes from the start of the params' payload
    source: np.ndarray | Callable[[], np.ndarray]  # the latter where memory is short

    @property
    def data(self) -> np.ndarray:
        """C-contiguous. It may be made anew each time."""
        return self.source if isinstance(self.source, np.ndarray) else self.source()


@dataclass(frozen=True)
class BufferInfo:
    """This and the next two are as docs/formats.md has them in graph.json."""

    name: str
    region: str
    offset: int
    bytes: int


@dataclass(frozen=True)
class StepFlow:
    reads: Sequence[int]
    writes: Sequence[int]
    after: Sequence[int]


@dataclass(frozen=True)
class TensorView:
    name: str
    dtype: DType
    shape: tuple[int, ...]
    buffer: int
    offset: int
    strides: tuple[int, ...]
    node: int


@dataclass(frozen=True)
class Dataflow:
    """For `inspect` and `verify`. No run needs it."""

    buffers: Sequence[BufferInfo]
    steps: Sequence[StepFlow]
    tensors: Sequence[TensorView]


@dataclass(frozen=True)
class Variant:
    """The model's code for one CPU level and one set of shapes.

    With `dimensions`, these may be ranged: shapes, strides, offsets, and counts of tasks and
    blocks. Flops and traffic are for the typical sizes, and the memory for the largest.
    """

    target: Target
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    steps: tuple[Step, ...]
    arena_bytes: int
    scratch_bytes: int  # for each thread, or for the GPU
    constants: Mapping[str, object] = field(default_factory=dict)  # inputs fixed by --const
    dim: Mapping[str, int] = field(default_factory=dict)  # the sizes that --dim gave
    dataflow: Dataflow | None = None
    dimensions: tuple[Dimension, ...] = ()  # each is the size of an axis of some input or state
    requirements: tuple[Requirement, ...] = ()
    arena: tuple[ArenaBlock, ...] = ()
    states: tuple[StateBuffer, ...] = ()

    @property
    def measured(self) -> tuple[Measured, ...]:
        return tuple(filter(None, (step.control.measures for step in self.steps)))

    @property
    def has_open_ports(self) -> bool:
        """Whether the shape of an input or output varies."""
        return bool(self.dimensions) or any(port.is_measured for port in self.outputs)

    @property
    def state_bytes(self) -> int:
        return self.states[-1].end if self.states else 0


@dataclass(frozen=True)
class Plan:
    name: str  # a C identifier
    opt_level: int
    variants: tuple[Variant, ...]  # every shape for the best target, then for the next
    params: tuple[Param, ...]  # by rising offset; the variants share them
    objects: tuple[bytes, ...]  # object files that define the steps' symbols
    modules: Mapping[str, str] = field(default_factory=dict)  # a GPU's PTX, by the steps' symbols
    metadata: Mapping[str, str] = field(default_factory=dict)  # the model's `metadata_props`

    @property
    def target(self) -> Target:
        """The best. The others differ from it only in CPU features."""
        return self.variants[0].target

    @property
    def signatures(self) -> tuple[Variant, ...]:
        """One variant for each set of shapes."""
        return tuple(variant for variant in self.variants if variant.target == self.target)
