"""Convolutions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Unpack

from packager.ir import sizes
from packager.kernel import expr as e
from packager.kernel.access import guard, reduce
from packager.kernel.expr import Expr
from packager.topi.arguments import fixed, numbered_type
from packager.topi.operators.linear import product
from packager.topi.registry import Kind, Trait, operator
from packager.topi.tensor import Tensor, compute, require, require_equal
from packager.topi.window import Geometry, WindowAxis, sources, window_axes

OVERLAP_ADD = "OverlapAdd"
_TRAITS = Trait.IMAGE | Trait.WEIGHTS | Trait.HALF_WEIGHTS


class ConvAttributes(Geometry, total=False):
    group: int
    kernel_shape: Sequence[int]


def _checked_taps(
    w: Tensor, kernel_shape: Sequence[int] | None, b: Tensor | None, filters: int
) -> list[int]:
    taps = kernel_shape or w.shape[2:]
    require_equal(taps, w.shape[2:], f"kernel_shape does not fit the weight {w.type}")
    if b is not None:
        require_equal(b.shape, (filters,), f"the bias does not have {filters} elements")
    return list(map(fixed, taps))


def convolution_window(
    x: Tensor,
    w: Tensor,
    b: Tensor | None,
    group: int,
    kernel_shape: Sequence[int] | None,
    geometry: Geometry,
) -> tuple[WindowAxis, ...]:
    """Check that a convolution's inputs and attributes fit, and give its geometry."""
    require(
        x.rank == w.rank > 2 and group > 0 and sizes.equal(x.shape[1], w.shape[1] * group),
        f"the input {x.type} does not fit the weight {w.type} with group={group}",
    )
    filters = w.shape[0]
    require(sizes.equal(filters % group, 0), f"{filters} filters do not divide into {group} groups")
    return window_axes(x.shape[2:], _checked_taps(w, kernel_shape, b, filters), **geometry)


def is_phase_tap(phase_taps: Sequence[int], channel: Expr, tap: Sequence[e.Index]) -> Expr:
    """Whether a weight is one of the model's, in a convolution that was split into phases.

    Each input channel became one for each pixel of a 2×2 block, and zeros filled the kernel out
    to whole blocks. They must not pass on a NaN. `phase_taps` is the first and the stop of the
    true taps along each axis, and is empty for any other convolution.
    """
    phases = e.unravel(channel % 4, (2, 2))
    spans = zip(phase_taps[::2], phase_taps[1::2], phases, tap, strict=False)
    return e.all_of(
        e.within(2 * i + phase - first, stop - first) for first, stop, phase, i in spans
    )


@operator("Conv", kind=Kind.STENCIL, traits=_TRAITS | Trait.GEMM)
def conv(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    fill: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    phase_taps: Sequence[int] = (),
    to: int = 0,
    pairs_fit: int = 0,
    **geometry: Unpack[Geometry],
) -> Tensor:
    """Only passes give `fill`, the value of the padding; `to`, the type of the sums of a narrower
    input; and `pairs_fit`, the promise that neighbouring weights add up to no more than 128."""
    dtype = numbered_type(to) if to else x.dtype
    window = convolution_window(x, w, b, group, kernel_shape, geometry)
    filters, depth, *taps = w.shape

    def element(n: Expr, f: Expr, *steps: Expr) -> Expr:
        first = f // (filters // group) * depth

        def term(*position: Expr) -> Expr:
            *tap, c = position
            at = sources(window, steps, tap)
            inside = e.all_of(map(e.within, at, x.shape[2:])) & is_phase_tap(phase_taps, c, tap)
            pixel = guard(inside, x[n, first + c, *at], fill[()] if fill else 0)
            return product(pixel, w[f, c, *tap], dtype)

        total = reduce("sum", (*taps, depth), term)
        return total if b is None else total + b[f]

    return compute((x.shape[0], filters, *(axis.steps for axis in window)), dtype, element)


def transposed_window(
    extents: Sequence[int],
    taps: Sequence[int],
    *,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    **geometry: Unpack[Geometry],
) -> list[WindowAxis]:
    """The window of the convolution that a ConvTranspose is the transpose of."""
    rank, auto_pad = len(extents), geometry.get("auto_pad", "NOTSET")
    # `window_axes` checks the attributes and fills in their defaults.
    given = window_axes([0] * rank, taps, **geometry)
    extra = output_padding or (0,) * rank
    require(len(extra) == rank, f"its output_padding does not fit {rank} spatial axes")
    require(
        not output_shape or len(output_shape) in (rank, rank + 2),
        f"its output_shape does not fit {rank} spatial axes",
    )
    window = []
    for d, (axis, steps) in enumerate(zip(given, extents, strict=True)):
        full = (steps - 1) * axis.stride + axis.span + extra[d]
        before, extent = axis.before, full - axis.before - axis.after
        if output_shape or auto_pad.startswith("SAME"):
            extent = output_shape[d - rank] if output_shape else steps * axis.stride
            excess = sizes.maximum(full - extent, 0)
            before = excess // 2 if auto_pad == "SAME_UPPER" else excess - excess // 2
        after = full - extent - before
        window.append(replace(axis, extent=extent, before=before, after=after, steps=steps))
    return window


def _landings(axis: WindowAxis) -> int:
    """How many pairs of a step and a tap can land on one position."""
    return math.ceil(axis.taps * math.gcd(axis.stride, axis.dilation) / axis.stride)


def _landing(axis: WindowAxis, position: Expr, number: Expr) -> tuple[Expr, Expr, Expr]:
    """Solve `axis.source(step, tap) == position`: whether that solution exists, step, tap."""
    common = math.gcd(axis.stride, axis.dilation)
    period, padded = axis.stride // common, position + axis.before
    first = padded // common * pow(axis.dilation // common, -1, period) % period
    tap = first + number * period
    step = (padded - first * axis.dilation) // axis.stride - number * (axis.dilation // common)
    return e.equal(padded % common, 0) & (tap < axis.taps) & e.within(step, axis.steps), step, tap


def _overlap_sum(
    window: Sequence[WindowAxis],
    position: Sequence[Expr],
    term: Callable[[Sequence[Expr], Sequence[Expr]], Expr],
) -> Expr:
    """The sum of `term(steps, taps)` over the window's taps that land on `position`."""

    def landing_term(*numbers: Expr) -> Expr:
        exist, steps, taps = zip(*map(_landing, window, position, numbers), strict=True)
        return guard(e.all_of(exist), term(steps, taps), 0)

    return reduce("sum", list(map(_landings, window)), landing_term)


@operator("ConvTranspose", kind=Kind.STENCIL, traits=_TRAITS)
def conv_transpose(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    **geometry: Unpack[Geometry],
) -> Tensor:
    misfit = f"the input {x.type} does not fit the weight {w.type} with group={group}"
    require(x.rank == w.rank > 2 and group > 0, misfit)
    channels, width = w.shape[:2]
    require_equal((x.shape[1], channels % group), (channels, 0), misfit)
    depth, filters = channels // group, width * group
    taps = _checked_taps(w, kernel_shape, b, filters)
    window = transposed_window(
        x.shape[2:], taps, output_padding=output_padding, output_shape=output_shape, **geometry
    )

    def element(n: Expr, f: Expr, *position: Expr) -> Expr:
        first = f // width * depth

        def product(steps: Sequence[Expr], tap: Sequence[Expr]) -> Expr:
            return reduce(
                "sum", [depth], lambda c: x[n, first + c, *steps] * w[first + c, f % width, *tap]
            )

        total = _overlap_sum(window, position, product)
        return total if b is None else total + b[f]

    return compute((x.shape[0], filters, *(axis.extent for axis in window)), x.dtype, element)


@operator(OVERLAP_ADD, kind=Kind.STENCIL)
def overlap_add(*inputs: Tensor, windows: Sequence[Sequence[WindowAxis]], group: int) -> Tensor:
    """Not ONNX's: the part of a ConvTranspose that is not a GEMM.

    It takes patches for each window, and then any bias. Their channels hold a group's filters for
    the first tap, then for the next, group by group.
    """
    first, bias = inputs[0], inputs[len(windows) :]
    filters = first.shape[1] // math.prod(axis.taps for axis in windows[0])
    width = filters // group

    def element(n: Expr, f: Expr, *position: Expr) -> Expr:
        def landed(x: Tensor, window: Sequence[WindowAxis]) -> Expr:
            channels = (group, *(axis.taps for axis in window), width)

            def entry(steps: Sequence[Expr], taps: Sequence[Expr]) -> Expr:
                return x[n, e.ravel((f // width, *taps, f % width), channels), *steps]

            return _overlap_sum(window, position, entry)

        terms = (*map(landed, inputs, windows), *(b[f] for b in bias))
        return functools.reduce(Expr.__add__, terms)

    extents = (axis.extent for axis in windows[0])
    return compute((first.shape[0], filters, *extents), first.dtype, element)


@operator("Col2Im", kind=Kind.STENCIL)
def col2im(
    x: Tensor,
    *,
    image_shape: Sequence[int],
    block_shape: Sequence[int],
    **geometry: Unpack[Geometry],
) -> Tensor:
    window = window_axes(image_shape, block_shape, **geometry)
    blocks, size = [axis.steps for axis in window], math.prod(block_shape)
    misfit = f"the input {x.type} does not hold {math.prod(blocks)} blocks of {list(block_shape)}"
    require(x.rank == 3, misfit)
    require_equal((x.shape[1] % size, x.shape[2]), (0, math.prod(blocks)), misfit)

    def element(n: Expr, c: Expr, *position: Expr) -> Expr:
        def entry(steps: Sequence[Expr], taps: Sequence[Expr]) -> Expr:
            return x[n, c * size + e.ravel(taps, block_shape), e.ravel(steps, blocks)]

        return _overlap_sum(window, position, entry)

    return compute((x.shape[0], x.shape[1] // size, *image_shape), x.dtype, element)
