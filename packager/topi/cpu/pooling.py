"""MaxPool and AveragePool: down each input column first, so that windows share the work."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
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
from packager.topi.cpu.image import Image, is_float_image
from packager.topi.cpu.sliding import SlidingTemplate, Strip
from packager.topi.operators.pooling import averaged_count
from packager.topi.template import Needs
from packager.topi.wide_sums import headroom

_REDUCTIONS = {"MaxPool": "max", "AveragePool": "sum"}
_UNROLLED_ROWS = 5


def _sum(values: Sequence[Expr]) -> Expr:
    return functools.reduce(operator.add, values)


def _largest(values: Sequence[Expr]) -> Expr:
    """NaN if any is. x86's maximum keeps only its last operand's NaN, and one test finds two."""
    *others, largest = values
    if not others:
        return largest
    for value in others:
        largest = e.select(value > largest, value, largest)
    is_nan = functools.reduce(operator.or_, map(e.is_nan, others))
    nan_bits = 0 - e.cast(is_nan, DType.INT32)
    return e.bitcast(e.bitcast(largest, DType.INT32) | nan_bits, DType.FLOAT32)


class Pooling(SlidingTemplate):
    algorithm = "pooling"

    @classmethod
    def needs(cls, node: Node) -> Needs | None:
        applies = node.op in _REDUCTIONS and len(node.outputs) == 1 and is_float_image(node)
        if node.op == "AveragePool" and sum(node.attrs["kernel_shape"]) > MAX_UNBLOCKED_TERMS:
            return None
        return Needs(CHANNELS, {0: CHANNELS}) if applies else None

    @cached_property
    def image(self) -> Image:
        return Image.of(self, self.attrs["kernel_shape"])

    @property
    def flops(self) -> int:
        image = self.image
        return image.outputs * image.channels * image.down.taps * image.along.taps

    def registers(self, columns: int) -> int:
        along = self.image.along
        return len({along.source(n, tap) for n in range(columns) for tap in range(along.taps)}) + 3

    def epilogue(self, k: Kernel) -> Epilogue:
        return Epilogue(k, self.workload, CHANNELS)

    def compute(self, k: Kernel, strip: Strip) -> list[Expr]:
        kind, down = _REDUCTIONS[self.stage.op], self.image.down
        combine = _largest if kind == "max" else _sum
        padding = access.identity(kind, DType.FLOAT32).payload
        neutral = k.vector(padding)
        scale = headroom(down.taps * self.image.along.taps)
        columns = {column: k.local(neutral) for column in strip.readers}
        if kind == "max" and self._may_repeat_rows:
            first, stop = down.taps_between(strip.row, 0, down.extent)
            tap_rows = [e.clamp(e.index(tap), first, stop - 1) for tap in range(down.taps)]
            for column, total in columns.items():
                k.set(
                    total, combine([strip.load(tap_row, column, padding) for tap_row in tap_rows])
                )
        else:
            for tap_row in strip.tap_rows():
                for column, total in columns.items():
                    so_far, pixel = k.get(total), strip.load(tap_row, column, padding)
                    if kind == "sum":
                        k.set(total, e.fma(pixel, scale, so_far))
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
        down = self.image.down
        taps = range(down.taps)
        meets: Iterable[bool]
        if sizes.is_ranged(down.extent):
            reaches = (
                down.before < down.taps,
                down.source(down.steps - 1, 0) < down.extent,
                down.extent > 0,
            )
            meets = map(sizes.is_sure, (down.dilation == 1, *reaches))
        else:
            meets = (any(down.inside(step, tap) for tap in taps) for step in range(down.steps))
        return down.taps <= _UNROLLED_ROWS and all(meets)

    def _count(self, strip: Strip, output: int) -> Expr:
        window, steps = (self.image.down, self.image.along), (strip.row, strip.start + output)
        count = averaged_count(window, steps, self.attrs.get("count_include_pad", 0))
        return e.cast(count, DType.FLOAT32)
