"""The geometry that convolution and pooling share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from packager.ir import sizes
from packager.ir.limits import WINDOW
from packager.kernel.expr import Expr, clamp
from packager.topi.arguments import require_all
from packager.topi.tensor import require, require_one_of


class Geometry(TypedDict, total=False):
    """The attributes that place a window, as `window_axes` takes them."""

    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[int]
    auto_pad: str


@dataclass(frozen=True)
class WindowAxis:
    """How a window moves along one axis."""

    extent: int  # of the input
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0  # padding
    after: int = 0
    steps: int = 1  # the output's extent

    @property
    def span(self) -> int:
        """From a window's first input position to its last."""
        return (self.taps - 1) * self.dilation + 1

    def source(self, step: Any, tap: Any) -> Any:
        """The input position under a tap. Both may be numbers or expressions."""
        return step * self.stride + tap * self.dilation - self.before

    def inside(self, step: int, tap: int) -> bool:
        return bool(0 <= self.source(step, tap) < self.extent)

    def taps_between(self, step: Expr, low: int, high: int) -> tuple[Expr, Expr]:
        """The range of taps whose input position is at least `low` and below `high`."""
        origin = self.source(step, 0)
        first, stop = ((edge - origin + self.dilation - 1) // self.dilation for edge in (low, high))
        return clamp(first, 0, self.taps), clamp(stop, 0, self.taps)


def window_axes(
    extents: Sequence[int],
    kernel_shape: Sequence[int],
    *,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> tuple[WindowAxis, ...]:
    """One WindowAxis for each spatial axis, from ONNX's attributes."""
    rank = len(extents)
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    pads = pads if pads and auto_pad == "NOTSET" else (0,) * (2 * rank)
    require(
        rank and len(kernel_shape) == len(strides) == len(dilations) == rank == len(pads) / 2,
        f"its kernel, strides, dilations and pads do not fit an input with {rank} spatial axes",
    )
    require_all(
        (*(n > 0 for n in (*kernel_shape, *strides, *dilations)), min(pads) >= 0),
        "its kernel, strides and dilations must be positive, and its pads not negative",
    )
    require_one_of("auto_pad", auto_pad, ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
    WINDOW.check(math.prod(kernel_shape), "its window has {} taps")
    WINDOW.check(max(*strides, *dilations, *pads), "it has a stride, dilation or pad of {}")
    result = []
    for axis, extent in enumerate(extents):
        taps, stride, dilation = kernel_shape[axis], strides[axis], dilations[axis]
        span = (taps - 1) * dilation + 1
        before, after = pads[axis], pads[rank + axis]
        if auto_pad.startswith("SAME"):
            total = sizes.maximum(0, (-(-extent // stride) - 1) * stride + span - extent)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        room = before + extent + after - span
        steps = (-(-room // stride) if ceil_mode else room // stride) + 1
        if ceil_mode:  # no window may start beyond the input
            steps -= sizes.indicator((steps - 1) * stride >= before + extent)
        is_enough = sizes.maximum(steps, sizes.indicator(extent <= 0)) > 0
        require(is_enough, f"its window of {span} is larger than the padded input")
        result.append(
            WindowAxis(extent, taps, stride, dilation, before, after, sizes.maximum(steps, 0))
        )
    return tuple(result)


def sources(
    window: Sequence[WindowAxis], steps: Sequence[Expr], taps: Sequence[Expr]
) -> list[Expr]:
    return [axis.source(s, t) for axis, s, t in zip(window, steps, taps, strict=True)]
