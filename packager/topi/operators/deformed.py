"""Deformable convolution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Unpack

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.access import reduce
from packager.kernel.expr import Expr
from packager.topi.operators.convolution import convolution_window
from packager.topi.operators.sampling import Sampler, require_pixels
from packager.topi.registry import Kind, operator
from packager.topi.tensor import Tensor, compute, require, require_equal
from packager.topi.window import Geometry, WindowAxis, sources, window_axes

DEFORMED_PATCHES = "DeformedPatches"


def _deformed(
    x: Tensor, offset: Tensor, mask: Tensor | None, window: Sequence[WindowAxis], offset_group: int
) -> Tensor:
    """What each tap sees, as [batch, channel, *tap, *step]."""
    rank, taps = len(window), [axis.taps for axis in window]
    steps = [axis.steps for axis in window]
    require(
        offset_group > 0 and sizes.equal(x.shape[1] % offset_group, 0),
        f"{x.shape[1]} channels do not divide into {offset_group} offset groups",
    )
    count = offset_group * math.prod(taps)
    for name, tensor, channels in (("offset", offset, count * rank), ("mask", mask, count)):
        shape = (x.shape[0], channels, *steps)
        if tensor is not None:
            misfit = f"its {name} is not {x.dtype}{list(shape)}"
            require(tensor.dtype is x.dtype, misfit)
            require_equal(tensor.shape, shape, misfit)
    require_pixels(x, (*x.shape[:2], *steps))

    def element(n: Expr, c: Expr, *i: Expr) -> Expr:
        tap, step = i[:rank], i[rank:]
        number = e.ravel((c // (x.shape[1] // offset_group), *tap), (offset_group, *taps))
        at = [
            e.cast(e.cast(source, DType.INT32), x.dtype.arithmetic)
            + offset[n, number * rank + axis, *step]
            for axis, source in enumerate(sources(window, step, tap))
        ]
        value = Sampler(2, "zeros").sample(lambda position: x[n, c, *position], x.shape[2:], at)
        return value if mask is None else value * mask[n, number, *step]

    return compute((*x.shape[:2], *taps, *steps), x.dtype.arithmetic, element)


@operator("DeformConv", kind=Kind.STENCIL)
def deform_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    b: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    **geometry: Unpack[Geometry],
) -> Tensor:
    window = convolution_window(x, w, b, group, kernel_shape, geometry)
    patches = _deformed(x, offset, mask, window, offset_group)
    filters, depth = w.shape[:2]

    def element(n: Expr, f: Expr, *step: Expr) -> Expr:
        first = f // (filters // group) * depth
        total = reduce(
            "sum", w.shape[1:], lambda c, *tap: patches[n, first + c, *tap, *step] * w[f, c, *tap]
        )
        return total if b is None else total + b[f]

    return compute((x.shape[0], filters, *offset.shape[2:]), x.dtype, element)


@operator(DEFORMED_PATCHES, kind=Kind.STENCIL)
def deformed_patches(
    x: Tensor,
    offset: Tensor,
    mask: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    offset_group: int = 1,
    **geometry: Unpack[Geometry],
) -> Tensor:
    """Not ONNX's: the part of a DeformConv that is not a matmul."""
    window = window_axes(x.shape[2:], kernel_shape, **geometry)
    return _deformed(x, offset, mask, window, offset_group)
