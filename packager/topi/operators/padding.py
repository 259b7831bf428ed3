"""Operators that put a border or a mask on a tensor."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.access import guard
from packager.kernel.expr import Expr
from packager.topi.arguments import require_elements, sole_element
from packager.topi.registry import Kind, operator
from packager.topi.tensor import Tensor, compute, normalize_axis, require, require_one_of


def _reflected(position: Expr, extent: int) -> Expr:
    last = extent - 1
    if not last:
        return e.index(0)
    is_one_bounce = sizes.is_sure(-last <= position.low) and sizes.is_sure(
        position.limit <= 2 * last
    )
    period = sizes.maximum(2 * last, 1)
    folded = e.maximum(position, -position) if is_one_bounce else position % period
    return e.minimum(folded, 2 * last - folded)


# Where each mode takes a position outside an axis from.
_BORDERS: Mapping[str, Callable[[Expr, int], Expr]] = {
    "constant": lambda position, _: position,
    "edge": lambda position, extent: e.clamp(position, 0, extent - 1),
    "reflect": _reflected,
    "wrap": lambda position, extent: position % extent,
}


def pad_margins(
    rank: int, pads: Sequence[int], axes: Sequence[int] | None
) -> list[tuple[int, int]]:
    """What a Pad adds before and after each axis."""
    padded = range(rank) if axes is None else [normalize_axis(axis, rank) for axis in axes]
    require(len(pads) == 2 * len(set(padded)) == 2 * len(padded), "it needs two pads for each axis")
    margins = [(0, 0)] * rank
    for n, axis in enumerate(padded):
        margins[axis] = (pads[n], pads[len(padded) + n])
    return margins


@operator("Pad", kind=Kind.MOVEMENT)
def pad(
    x: Tensor,
    constant_value: Tensor | None = None,
    *,
    pads: Sequence[int],
    axes: Sequence[int] | None = None,
    mode: str = "constant",
    value: float = 0.0,
) -> Tensor:
    require_one_of("mode", mode, _BORDERS)
    margins = pad_margins(x.rank, pads, axes)
    shape = [extent + sum(margin) for extent, margin in zip(x.shape, margins, strict=True)]
    # Negative pads crop first, and the border is made from what they leave.
    starts = [sizes.maximum(-before, 0) for before, _ in margins]
    kept = [
        sizes.maximum(extent + sizes.minimum(after, 0) - start, 0)
        for extent, start, (_, after) in zip(x.shape, starts, margins, strict=True)
    ]
    if mode != "constant":
        require_elements(kept, shape, f"mode {mode!r} has nothing to repeat")
    fill = e.const(value, x.dtype)
    if constant_value is not None and constant_value.size:
        fill = e.cast(sole_element(constant_value, "constant_value"), x.dtype)

    def element(*i: Expr) -> Expr:
        at, inside = [], []
        for position, start, length, margin in zip(i, starts, kept, margins, strict=True):
            source = position - sizes.maximum(margin[0], 0)
            if max(map(sizes.upper, margin)) > 0:
                source = _BORDERS[mode](source, length)
                inside.append(e.within(source, length))
            at.append(source + start)
        return guard(e.all_of(inside if mode == "constant" else ()), x.stored(at), fill)

    return compute(shape, x.dtype, element)


@operator("Trilu", kind=Kind.MOVEMENT)
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    require(x.rank >= 2, f"the input {x.type} is no matrix")
    edge = e.const(0, DType.INT64) if k is None else e.cast(sole_element(k, "k"), DType.INT64)

    def element(*i: Expr) -> Expr:
        diagonal = e.cast(i[-1] - i[-2], DType.INT64)
        return e.select(diagonal >= edge if upper else diagonal <= edge, x[i], 0)

    return compute(x.shape, x.dtype, element)
