"""GridSample and DeformConv's patches, where many channels share a sample's coordinates.

parallel for image, block of output pixels:
    for vector of pixels, run of channels:
        each corner's offset and weight, with a pixel in each lane
        for pixel in the vector, vector of channels:
            blend the corners, then the epilogue
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.ir.graph import Node
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr
from packager.kernel.vectorize import Emitter
from packager.topi.common.convolution import CHANNELS
from packager.topi.cpu import cost
from packager.topi.cpu.epilogue import Epilogue
from packager.topi.cpu.tiles import each_group, halvings
from packager.topi.loops import each_vector
from packager.topi.operators.deformed import DEFORMED_PATCHES, patch_samples
from packager.topi.operators.sampling import MAX_UNROLLED_TAPS, Samples, grid_samples
from packager.topi.registry import placeholder
from packager.topi.template import Needs, Template
from packager.topi.tensor import Tensor

_MIN_WIDTH = 4  # with fewer channels, vectors of pixels are faster for all their gathers
_MAX_SPARSITY = 32  # input pixels for each sample: more are not worth making channels-last
_CORNER_CYCLES = 3


def _samples(op: str, inputs: Sequence[Tensor | None], attrs: Mapping[str, Any]) -> Samples:
    read: Any = grid_samples if op == "GridSample" else patch_samples
    samples: Samples = read(*inputs, **attrs)
    return samples


@dataclass(frozen=True)
class SamplingSchedule:
    block: int  # vectors of pixels in a task


class Sampling(Template[SamplingSchedule]):
    algorithm = "sampling"

    @classmethod
    def needs(cls, node: Node) -> Needs | None:
        if node.op not in ("GridSample", DEFORMED_PATCHES):
            return None
        x, types = node.operands[0], {value.dtype for value in (*node.operands, node.output)}
        if types != {DType.FLOAT32} or sizes.is_ranged(x.shape[CHANNELS]):
            return None
        samples = _samples(node.op, [v and placeholder(v.type) for v in node.inputs], node.attrs)
        applies = (
            samples.width >= _MIN_WIDTH
            and samples.corners <= MAX_UNROLLED_TAPS
            and 0
            < sizes.typical(x.type.size)
            <= _MAX_SPARSITY * sizes.typical(node.output.type.size)
        )
        return Needs(CHANNELS, {0: CHANNELS}) if applies else None

    @cached_property
    def _samples(self) -> Samples:
        inputs = list(map(self.optional, range(len(self.stage.inputs))))
        return _samples(self.stage.op, inputs, self.attrs)

    @property
    def _vectors(self) -> int:
        """Of one image's output pixels."""
        return math.ceil(math.prod(self._samples.steps) / self.target.lanes)

    @property
    def flops(self) -> int:
        return 2 * self._samples.corners * self.stage.outputs[0].size

    def space(self) -> Iterator[SamplingSchedule]:
        return map(SamplingSchedule, halvings(self._vectors))

    def cycles(self, schedule: SamplingSchedule) -> float:
        samples, batch = self._samples, self.view(0).shape[0]
        corners = batch * math.prod(samples.steps) * samples.runs * samples.corners
        work = corners * (_CORNER_CYCLES + math.ceil(samples.width / self.target.lanes))
        return cost.in_tasks(work, batch * math.ceil(self._vectors / schedule.block), self.threads)

    def write(self, k: Kernel, schedule: SamplingSchedule) -> None:
        samples, x, epilogue = self._samples, self.view(0), Epilogue(k, self.workload, CHANNELS)
        n, block = k.parallel(x.shape[0], math.ceil(self._vectors / schedule.block))
        numbers = (block * schedule.block, (block + 1) * schedule.block)
        table = (samples.corners, k.lanes)
        offsets, weights, masks = (
            k.stack(table, dtype) for dtype in (DType.INT64, DType.FLOAT32, DType.INT32)
        )
        for start, lane in each_vector(k, math.prod(samples.steps), numbers):
            with k.loop(samples.runs) as run:
                emitter = Emitter.at(k).across(lane)
                corners = samples.corners_of(n, run, e.unravel(start + lane, samples.steps))
                for number, (position, is_inside, weight) in enumerate(corners):
                    entries = (
                        x.offset((0, 0, *position)),
                        weight,
                        0 - e.cast(is_inside, DType.INT32),
                    )
                    for view, entry in zip((offsets, weights, masks), entries, strict=True):
                        vector = emitter.vector(e.cast(entry, view.buffer.dtype))
                        k.store(view.buffer, view.offset((number, 0)), vector)
                first = x.offset((n, samples.first_channel(run), *[0] * len(samples.steps)))
                with k.loop(lane.payload) as pixel:
                    terms = [
                        [k.load(v.buffer, v.offset((c, pixel))) for v in (offsets, weights, masks)]
                        for c in range(samples.corners)
                    ]
                    step = e.unravel(start + pixel, samples.steps)
                    for channel, (count,) in each_group(k, samples.width, k.lanes):
                        total = self._blended(k, terms, first + channel, count)
                        epilogue.store((n, run * samples.width + channel, *step), total, count)

    def _blended(self, k: Kernel, terms: Sequence[Sequence[Expr]], first: Expr, count: int) -> Expr:
        """Padding is masked, as a weight of zero would let the nearest pixel's NaN through."""
        total = None
        for offset, weight, mask in terms:
            value = k.load(self.view(0).buffer, first + e.cast(offset, DType.INDEX), k.lanes, count)
            if self._samples.sampler.padding == "zeros":
                value = e.bitcast(e.bitcast(value, DType.INT32) & mask, DType.FLOAT32)
            total = value * weight if total is None else e.fma(value, weight, total)
        assert total is not None
        return total
