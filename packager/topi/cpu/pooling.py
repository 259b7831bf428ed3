"""MaxPool and AveragePool: down each input column first, so that windows share the work."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from functools import cached_property

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.ir.graph import Node
from packager.kernel import access
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr
from packager.kernel.sums import MAX_UNBLOCKED_TERMS
from packager.topi.common.convolution import CHANNELS
from packager.topi.cpu.epilogue import Epilogue
from packager.topi.cpu.image import Image, is_image
from packager.topi.cpu.sliding import SlidingTemplate, Strip
from packager.topi.operators.pooling import averaged_count
from packager.topi.template import Needs
from packager.topi.wide_sums import headroom
from packager.topi.window import WindowAxis

_REDUCTIONS = {"MaxPool": "max", "AveragePool": "sum"}
_UNROLLED_ROWS = 5


def _sum(values: Sequence[Expr]) -> Expr:
    return functools.reduce(operator.add, values)


def _largest(values: Sequence[Expr]) -> Expr:
    """NaN if any is. x86's maximum keeps only its last operand's NaN, and one test finds two."""
    *others, largest = values
    if not others or not largest.dtype.is_float:
        return functools.reduce(e.maximum, values)
    for value in others:
        largest = e.select(value > largest, value, largest)
    is_nan = functools.reduce(operator.or_, map(e.is_nan, others))
    nan_bits = 0 - e.cast(is_nan, DType.INT32)
    return e.bitcast(e.bitcast(largest, DType.INT32) | nan_bits, DType.FLOAT32)


def _always_meets_input(axis: WindowAxis) -> bool:
    if not sizes.is_ranged(axis.extent):
        taps = range(axis.taps)
        return all(any(axis.inside(step, tap) for tap in taps) for step in range(axis.steps))
    reaches = (axis.before < axis.taps, axis.source(axis.steps - 1, 0) < axis.extent)
    return all(map(sizes.is_sure, (axis.dilation == 1, *reaches, axis.extent > 0)))


class Pooling(SlidingTemplate):
    algorithm = "pooling"

    @classmethod
    def needs(cls, node: Node) -> Needs | None:
        if node.op not in _REDUCTIONS or len(node.outputs) > 1:
            return None
        applies = node.operands[0].dtype in (DType.FLOAT32, DType.UINT8, DType.INT8) and is_image(
            node
        )
        *rows, columns = node.attrs["kernel_shape"]
        if node.op == "AveragePool" and math.prod(rows) + columns > MAX_UNBLOCKED_TERMS:
            return None
        return Needs(CHANNELS, {0: CHANNELS}) if applies else None

    @cached_property
    def image(self) -> Image:
        return Image.of(self, self.attrs["kernel_shape"])

    @property
    def flops(self) -> int:
        image = self.image
        return image.outputs * image.channels * image.window_rows * image.along.taps

    def registers(self, columns: int) -> int:
        along = self.image.along
        return len({along.source(n, tap) for n in range(columns) for tap in range(along.taps)}) + 3

    def epilogue(self, k: Kernel) -> Epilogue:
        return Epilogue(k, self.workload, CHANNELS)

    def compute(self, k: Kernel, strip: Strip) -> list[Expr]:
        kind, image = _REDUCTIONS[self.stage.op], self.image
        combine = _largest if kind == "max" else _sum
        padding = access.identity(kind, self.image.source.buffer.dtype)
        neutral = e.splat(e.cast(padding, self.stage.outputs[0].dtype), k.lanes)
        scale = headroom(image.window_rows * image.along.taps)
        columns = {column: k.local(neutral) for column in strip.readers}
        if kind == "max" and self._may_repeat_rows:
            spans = zip(image.window, image.spans(strip.n, strip.row), strict=False)
            taps = (
                [e.clamp(e.index(tap), first, stop - 1) for tap in range(axis.taps)]
                for axis, (first, stop) in spans
            )
            tap_rows = [plane * image.down.taps + row for plane, row in itertools.product(*taps)]
            for column, total in columns.items():
                k.set(
                    total, combine([strip.load(tap_row, column, padding) for tap_row in tap_rows])
                )
        else:
            for tap_row in strip.tap_rows():
                for column, total in columns.items():
                    so_far, pixel = k.get(total), strip.load(tap_row, column, padding)
                    if kind == "sum":
                        k.set(total, e.fma(e.cast(pixel, DType.FLOAT32), scale, so_far))
                    else:
                        k.set(total, combine([so_far, pixel]))
        windows: list[list[Expr]] = [[] for _ in range(strip.run.size)]
        for column, readers in strip.readers.items():
            for output, _ in readers:
                windows[output].append(k.get(columns[column]))
        results = [combine(window or [neutral]) for window in windows]
        if kind == "max":
            return results
        return [total * (1 / scale / self._count(strip, n)) for n, total in enumerate(results)]

    @cached_property
    def _may_repeat_rows(self) -> bool:
        """Whether the window is short, and always has a row to take again in place of padding."""
        is_short = self.image.window_rows <= _UNROLLED_ROWS
        return is_short and all(map(_always_meets_input, self.image.window[:2]))

    def _count(self, strip: Strip, output: int) -> Expr:
        steps = (self.image.plane(strip.n), strip.row, strip.start + output)
        count = averaged_count(self.image.window, steps, self.attrs.get("count_include_pad", 0))
        return e.cast(count, DType.FLOAT32)
