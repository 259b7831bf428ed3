"""Everything that a bundle is written from."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from packager.ir.dtype import DType
from packager.ir.sizes import Dimension, Requirement
from packager.target import Target

ALIGNMENT = 64  # of every buffer in the arena and in the params


class Region(IntEnum):
    ARENA = 0
    PARAMS = 1
    INPUT = 2
    OUTPUT = 3
    SIZES = 4  # the run's size of each ranged dimension, as int64


@dataclass(frozen=True)
class Address:
    region: Region
    offset: int  # bytes
    index: int = 0  # which input or output; with ranges, also which of the arena's blocks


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


@dataclass(frozen=True)
class Launch:
    """One grid of a step on a GPU. runtime_c/cuda/program.h gives its parameters."""

    entry: str
    blocks: int
    threads: int


@dataclass(frozen=True)
class StepVersion:
    """Another kernel for a step. A run takes the first that has tasks, and enough threads."""

    algorithm: str
    schedule: Mapping[str, int]
    symbol: str
    tasks: int  # none at the sizes that it is not for
    min_threads: int


@dataclass(frozen=True)
class Step:
    """One kernel call.

    The runtime calls `int32_t symbol(void *const *arguments, void *scratch, int32_t task,
    int32_t previous)` once for each task, on any thread and in any order. `scratch` is the
    thread's own. `previous` is the task of this step that the thread ran last, or -1, so that
    a kernel can reuse what it left in scratch. A result n > 0 ends the run with
    `failures[n - 1]`.

    On a GPU, `symbol` names a PTX module, whose `launches` run in order. A task is a block.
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
    dimensions: tuple[Dimension, ...] = ()  # each is the size of an axis of some input
    requirements: tuple[Requirement, ...] = ()
    arena: tuple[ArenaBlock, ...] = ()


@dataclass(frozen=True)
class Plan:
    name: str  # a C identifier
    opt_level: int
    variants: tuple[Variant, ...]  # every shape for the best target, then for the next
    params: tuple[Param, ...]  # by rising offset; the variants share them
    objects: tuple[bytes, ...]  # relocatable ELF files that define the steps' symbols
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
