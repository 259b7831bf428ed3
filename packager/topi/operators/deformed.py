"""Deformable convolution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Required, Unpack

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.access import reduce
from packager.kernel.expr import Expr
from packager.topi.operators.convolution import convolution_window
from packager.topi.operators.sampling import Sampler, Samples, require_pixels
from packager.topi.registry import Kind, operator
from packager.topi.tensor import Position, Tensor, compute, require, require_equal
from packager.topi.window import Geometry, sources, window_axes

DEFORMED_PATCHES = "DeformedPatches"


class _PatchAttributes(Geometry, total=False):
    kernel_shape: Required[Sequence[int]]
    offset_group: int
    parts: int


def patch_samples(
    x: Tensor,
    offset: Tensor,
    mask: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    offset_group: int = 1,
    parts: int = 0,
    **geometry: Unpack[Geometry],
) -> Samples:
    """A run for each tap of each of x's `parts`, which are the offset groups or parts of them."""
    window = window_axes(x.shape[2:], kernel_shape, **geometry)
    rank, taps, parts = len(window), math.prod(kernel_shape), parts or offset_group
    steps = tuple(axis.steps for axis in window)
    require(
        offset_group > 0 and sizes.equal(x.shape[1] % offset_group, 0),
        f"{x.shape[1]} channels do not divide into {offset_group} offset groups",
    )
    count = offset_group * taps
    for name, tensor, channels in (("offset", offset, count * rank), ("mask", mask, count)):
        shape = (x.shape[0], channels, *steps)
        if tensor is not None:
            misfit = f"its {name} is not {x.dtype}{list(shape)}"
            require(tensor.dtype is x.dtype, misfit)
            require_equal(tensor.shape, shape, misfit)
    require_pixels(x, (*x.shape[:2], *steps))

    def number(run: Expr) -> Expr:
        return run // (taps * (parts // offset_group)) * taps + run % taps

    def coordinates(n: Expr, run: Expr, step: Position) -> list[Expr]:
        return [
            e.cast(e.cast(source, DType.INT32), x.dtype.arithmetic)
            + offset[n, number(run) * rank + axis, *step]
            for axis, source in enumerate(
                sources(window, step, e.unravel(run % taps, kernel_shape))
            )
        ]

    gain = None if mask is None else lambda n, run, step: mask[n, number(run), *step]
    width, sampler = x.shape[1] // parts, Sampler(2, "zeros")
    return Samples(x, sampler, steps, coordinates, width, taps, parts * taps, gain)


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
    taps = [axis.taps for axis in convolution_window(x, w, b, group, kernel_shape, geometry)]
    samples = patch_samples(
        x, offset, mask, kernel_shape=taps, offset_group=offset_group, **geometry
    )
    filters, depth = w.shape[:2]

    def element(n: Expr, f: Expr, *step: Expr) -> Expr:
        def term(c: Expr, *tap: Expr) -> Expr:
            channel = f // (filters // group) * depth + c
            run = e.ravel((channel // (samples.width or 1), *tap), (offset_group, *taps))
            return samples.value(n, run, channel, step) * w[f, c, *tap]

        total = reduce("sum", w.shape[1:], term)
        return total if b is None else total + b[f]

    return compute((x.shape[0], filters, *offset.shape[2:]), x.dtype, element)


@operator(DEFORMED_PATCHES, kind=Kind.STENCIL)
def deformed_patches(
    x: Tensor, offset: Tensor, mask: Tensor | None = None, **attrs: Unpack[_PatchAttributes]
) -> Tensor:
    """Not ONNX's: the part of a DeformConv that is not a matmul."""
    samples = patch_samples(x, offset, mask, **attrs)

    def element(n: Expr, c: Expr, *step: Expr) -> Expr:
        run, channel = e.unravel(c, (samples.runs, samples.width))
        return samples.value(n, run, samples.first_channel(run) + channel, step)

    shape = (x.shape[0], samples.runs * samples.width, *samples.steps)
    return compute(shape, x.dtype.arithmetic, element)
