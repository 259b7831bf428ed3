"""The builder that a GPU's kernels are written with."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from packager.errors import PackagerError
from packager.ir import sizes
from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.builder import Branch, Kernel
from packager.kernel.expr import Expr, Index
from packager.kernel.gpu.hardware import (
    AMPERE,
    WARP,
    WIDEST_ACCESS,
    copies_asynchronously,
    register_limit,
    round_up,
)
from packager.kernel.gpu.statements import (
    AsyncCopy,
    Barrier,
    Commit,
    Exchange,
    GridProgram,
    LoadMatrices,
    MultiplyMatrices,
    Wait,
)
from packager.kernel.memory import Buffer, MemorySpace, View
from packager.target import Target


class GpuKernel(Kernel):
    """Collects the launches of one workload, which run in order and share its scratch memory."""

    def __init__(self, target: Target, arguments: int) -> None:
        assert target.gpu is not None
        super().__init__(target)
        self.gpu, self.arguments = target.gpu, arguments
        self.launches: list[GridProgram] = []
        self.constants: frozenset[int] = frozenset()  # the arguments that no kernel writes
        self._shared_used = 0

    def launch(self, blocks: int, threads: int, registers: int | None = None) -> tuple[Expr, Expr]:
        """Begin the next launch. Returns the block's number, and the thread's within it.

        A run whose sizes leave it no blocks skips it.
        """
        assert sizes.upper(blocks) > 0 and 0 < threads <= self.gpu.threads_per_block
        # Not `upper`, which can be loose. Each run checks its own count too.
        needed = sizes.at(blocks, {each.index: each.high for each in sizes.dimensions_in(blocks)})
        if needed > (most := self.gpu.largest_grid[0]):
            raise PackagerError(
                f"a kernel needs {needed:,} blocks, and a GPU's grid has at most {most:,}\n"
                "  build for smaller inputs, or for the CPU"
            )
        limit = register_limit(self.target, threads)
        launch = GridProgram(
            blocks, threads, min(registers or limit, limit), e.axis(blocks), e.axis(threads)
        )
        self.launches.append(launch)
        self._block, self._shared_used = launch.body, 0
        return launch.block, launch.thread

    def launch_each(self, count: int, threads: int) -> Expr:
        """Begin a launch with one thread for each of `count` items. Returns the thread's item."""
        threads = min(threads, round_up(sizes.upper(count), WARP))
        block, thread = self.launch(math.ceil(count / threads), threads)
        item = block * threads + thread
        is_needed = Branch(item < count)
        self._block.append(is_needed)
        self._block = is_needed.body
        return e.assumed_below(item, count)

    @contextmanager
    def vectors(self, lanes: int) -> Iterator[None]:
        """Within this, an Emitter's vectors have so many lanes, all of them in one thread."""
        outer, self.lanes = self.lanes, lanes
        yield
        self.lanes = outer

    def shared(self, shape: Sequence[int], dtype: DType = DType.FLOAT32) -> View:
        """Allocate shared memory."""
        buffer, launch = Buffer(dtype, MemorySpace.SHARED, self._shared_used), self.launches[-1]
        self._shared_used += round_up(math.prod(shape) * dtype.size, WIDEST_ACCESS)
        launch.shared_bytes = max(launch.shared_bytes, self._shared_used)
        assert launch.shared_bytes <= self.gpu.most_shared_bytes
        return View.dense(buffer, shape)

    def dynamic_shared_bytes(self, launch: GridProgram) -> int:
        """All of its shared memory if that is more than a kernel may declare, or else none."""
        return launch.shared_bytes if launch.shared_bytes > self.gpu.shared_bytes_per_block else 0

    def release_shared(self) -> None:
        """Let later calls of `shared` have the same memory, once the block is done with it."""
        self.barrier()
        self._shared_used = 0

    def barrier(self) -> None:
        """Wait for the whole block, all of which must come here, and see what it has written."""
        if not (self._block and isinstance(self._block[-1], Barrier)):
            self._block.append(Barrier())

    def exchange(self, value: Expr, distance: int) -> Expr:
        """A butterfly shuffle: the value in the warp's lane whose number is ours XOR `distance`."""
        dtype = value.dtype
        if dtype.size == 8:
            bits = e.bitcast(value, DType.UINT64)
            low, high = (
                e.cast(self.exchange(e.cast(part, DType.UINT32), distance), DType.UINT64)
                for part in (bits, bits >> 32)
            )
            return e.bitcast(low | (high << 32), dtype)
        convert = e.bitcast if dtype.size == 4 else e.cast
        carrier = DType.FLOAT32 if dtype.is_float else DType.INT32
        result = Expr("value", DType.INT32)
        word = e.bitcast(convert(value, carrier), DType.INT32)
        self._block.append(Exchange(result, word, distance))
        return convert(e.bitcast(result, carrier), dtype)

    def copy_async(
        self,
        destination: tuple[Buffer, Expr],
        source: tuple[Buffer, Expr],
        count: int,
        is_wanted: Expr,
    ) -> None:
        """Start moving elements into shared memory, or zeros unless `is_wanted`."""
        assert copies_asynchronously(self.target)
        self._block.append(AsyncCopy(destination, source, count, is_wanted))

    def commit_copies(self) -> None:
        """Close a group of this thread's asynchronous copies."""
        if copies_asynchronously(self.target):
            self._block.append(Commit())

    def wait_for_copies(self, pending: int) -> None:
        """Wait until no more than the latest `pending` groups are in flight."""
        if copies_asynchronously(self.target):
            self._block.append(Wait(pending))

    def load_matrices(self, buffer: Buffer, offset: Index, transposed: bool) -> tuple[Expr, ...]:
        """`ldmatrix`: a warp reads four matrices of 8 rows of 16 bytes. Each lane names a row."""
        results = tuple(Expr("value", DType.INT32) for _ in range(4))
        self._block.append(LoadMatrices(results, buffer, e.index(offset), transposed))
        return results

    def multiply_matrices(
        self, dtype: DType, a: Sequence[Expr], b: Sequence[Expr], sums: Sequence[Expr]
    ) -> Sequence[Expr]:
        """`mma.sync`: a warp adds the product of A, 16 rows of 8 words, and B, 8 such columns.

        A word is two halves, four int8 or a tf32. Lane 4g + t holds words t and t + 4 of A's rows
        g and g + 8 and of B's column g, and the sums of those rows in columns 2t and 2t + 1.
        """

        def instruction(factors: Sequence[Expr], addends: Sequence[Expr]) -> Sequence[Expr]:
            results = tuple(Expr("value", each.dtype) for each in addends)
            self._block.append(MultiplyMatrices(results, dtype, tuple(factors), tuple(addends)))
            return results

        if self.gpu.capability >= AMPERE:
            return instruction((*a, *b), sums)
        # sm_75 takes four words at a time, and of int8 only eight rows.
        for (upper, lower), right in zip((a[:2], a[2:]), b, strict=True):
            if dtype is DType.INT8:
                sums = (
                    *instruction((upper, right), sums[:2]),
                    *instruction((lower, right), sums[2:]),
                )
            else:
                sums = instruction((upper, lower, right), sums)
        return sums
