"""Operators that only move elements.

None needs a case for when it is free: the memory plan sees that from the definition.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from packager.ir import sizes
from packager.ir.graph import CHECKED, LAST_ROW, LAYOUT_TRANSFORM
from packager.kernel import expr as e
from packager.kernel.access import guard
from packager.kernel.expr import Expr
from packager.topi.arguments import require_all, require_elements
from packager.topi.registry import Kind, Trait, operator
from packager.topi.tensor import (
    Check,
    Tensor,
    broadcast_shape,
    compute,
    normalize_axis,
    placed,
    require,
    require_equal,
    require_one_of,
)

TILED = "Tiled"  # Tile, given the shape of its output
_RESHAPE = Trait.RESHAPE | Trait.VIEW | Trait.NO_OP_IF_SAME_TYPE
# An exporter's end for "as far as it goes", whichever way a Slice steps.
OPEN_ENDS = (2**31 - 1, 2**63 - 1)


@operator("Identity", kind=Kind.MOVEMENT, traits=Trait.VIEW | Trait.NO_OP_IF_SAME_TYPE)
@operator(LAYOUT_TRANSFORM, kind=Kind.MOVEMENT, traits=Trait.VIEW)
def identity(x: Tensor) -> Tensor:
    return x


@operator("Dropout", kind=Kind.MOVEMENT)
def dropout(x: Tensor, training: Tensor, ratio: Tensor, *, check: Check) -> Tensor:
    """On a GPU, where the model leaves it to the run whether anything is dropped."""
    require_equal(
        (training.size, ratio.size), (1, 1), "its ratio and training mode must be scalars"
    )
    drops = training[[0] * training.rank] & ~e.equal(ratio[[0] * ratio.rank], 0)
    reason = "training mode is not supported on CUDA"
    return compute(x.shape, x.dtype, lambda *i: guard(check(~drops, reason), x.stored(i), 0))


@operator(CHECKED, kind=Kind.MOVEMENT)
def checked(x: Tensor, condition: Tensor, *, reason: str, check: Check) -> Tensor:
    """For an expansion that holds only for some data."""
    return compute(
        x.shape, x.dtype, lambda *i: guard(check(condition.broadcast(i), reason), x.stored(i), 0)
    )


def _reshaped(x: Tensor, shape: Sequence[int]) -> Tensor:
    require(sizes.equal(math.prod(shape), x.size), f"{x.type} cannot take the shape {list(shape)}")
    return compute(shape, x.dtype, lambda *i: x[e.unravel(e.ravel(i, shape), x.shape)])


def _cancelled(shape: Sequence[int], divisors: Sequence[int]) -> tuple[int, int]:
    """Their products without what they share, so that a need names only the sizes that it is of."""
    left = Counter(shape)
    size, divisor = (
        math.prod(x.elements()) for x in (left - Counter(divisors), Counter(divisors) - left)
    )
    common = sizes.common_factor(size, divisor) if size else 1
    return size // common, divisor // common


@operator("Reshape", kind=Kind.MOVEMENT, traits=_RESHAPE | Trait.REMAPS_AXES)
def reshape(x: Tensor, *, shape: Sequence[int], allowzero: int = 0) -> Tensor:
    misfit = f"{x.type} cannot take the shape {list(shape)}"
    require(allowzero or 0 not in shape[x.rank :], misfit)
    for d, n in enumerate(shape):
        # Where it is zero, it means the input's extent. An empty result stays empty instead.
        if sizes.is_ranged(n) and not allowzero and not sizes.measured_in(n):
            require_elements([n], x.shape[d : d + 1], misfit)
    extents = [x.shape[d] if n == 0 and not allowzero else n for d, n in enumerate(shape)]
    if -1 in extents:
        given = [n for n in extents if n != -1]
        require(len(given) == len(extents) - 1, misfit)
        require_all((n > 0 for n in given if not sizes.measured_in(n)), misfit)
        size, others = _cancelled(x.shape, given)
        require(others > 0, misfit)
        require(sizes.equal(size % others, 0), misfit)
        extents[extents.index(-1)] = size // others
    return _reshaped(x, extents)


@operator("Flatten", kind=Kind.MOVEMENT, traits=_RESHAPE)
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    cut = x.rank if axis == x.rank else x.axis(axis)
    return _reshaped(x, (math.prod(x.shape[:cut]), math.prod(x.shape[cut:])))


@operator("Squeeze", kind=Kind.MOVEMENT, traits=_RESHAPE)
def squeeze(x: Tensor, *, axes: Sequence[int] | None = None) -> Tensor:
    dropped = set(map(x.axis, axes or [d for d, extent in enumerate(x.shape) if extent == 1]))
    for d, extent in enumerate(x.shape):
        if d in dropped:
            require(sizes.equal(extent, 1), f"axes {axes} of {x.type} are not all of size 1")
        elif not axes:
            require(abs(extent - 1) > 0, f"it names no axes, so it would drop axis {d} of {x.type}")
    return _reshaped(x, [extent for d, extent in enumerate(x.shape) if d not in dropped])


@operator("Unsqueeze", kind=Kind.MOVEMENT, traits=_RESHAPE)
def unsqueeze(x: Tensor, *, axes: Sequence[int]) -> Tensor:
    rank = x.rank + len(axes)
    added = {normalize_axis(axis, rank) for axis in axes}
    require(len(added) == len(axes), f"axes {axes} repeat")
    extents = iter(x.shape)
    return _reshaped(x, [1 if d in added else next(extents) for d in range(rank)])


@operator("Transpose", kind=Kind.MOVEMENT, traits=Trait.VIEW | Trait.REMAPS_AXES)
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    order = list(perm or reversed(range(x.rank)))
    require(sorted(order) == list(range(x.rank)), f"perm {order} does not fit {x.type}")
    return compute([x.shape[d] for d in order], x.dtype, lambda *i: x[placed(i, order, i)])


@operator(
    "Expand", kind=Kind.MOVEMENT, traits=Trait.VIEW | Trait.REPEATS | Trait.NO_OP_IF_SAME_TYPE
)
def expand(x: Tensor, *, shape: Sequence[int]) -> Tensor:
    return compute(broadcast_shape(x.shape, shape), x.dtype, lambda *i: x.broadcast(i))


def _sliced(extent: int, start: int, end: int, step: int) -> tuple[int, int, int]:
    """The first position, the step and the count."""
    is_backward = sizes.is_sure(step <= 0)
    stride = -step if is_backward else step
    require(stride > 0, "a step is zero")
    stride = sizes.minimum(stride, sizes.upper(extent) + 1)
    first, stop = (n + extent * sizes.indicator(n < 0) for n in (start, end))
    # Unlike Python, ONNX moves a start that lies before the first element onto it.
    first = sizes.maximum(first, 0)
    if is_backward:
        first = sizes.minimum(first, extent - 1)
        length = first - (-1 if end in OPEN_ENDS else sizes.maximum(stop, -1))
    else:
        length = sizes.minimum(stop, extent) - first
    return first, -stride if is_backward else stride, -(-sizes.maximum(length, 0) // stride)


@operator("Slice", kind=Kind.MOVEMENT, traits=Trait.VIEW)
def slice_(
    x: Tensor,
    *,
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Sequence[int] | None = None,
    steps: Sequence[int] | None = None,
) -> Tensor:
    axes, steps = axes or range(len(starts)), steps or (1,) * len(starts)
    require(len(starts) == len(ends) == len(axes) == len(steps), "its lists differ in length")
    picks = [(0, 1, extent) for extent in x.shape]
    for axis, start, end, step in zip(map(x.axis, axes), starts, ends, steps, strict=True):
        picks[axis] = _sliced(x.shape[axis], start, end, step)
    return compute(
        [count for *_, count in picks],
        x.dtype,
        lambda *i: x[[n * step + first for (first, step, _), n in zip(picks, i, strict=True)]],
    )


@operator(LAST_ROW, kind=Kind.MOVEMENT, traits=Trait.VIEW)
def last_row(x: Tensor, *, axis: int, period: int) -> Tensor:
    """The last of every `period` positions along the axis."""
    along, shape = x.axis(axis), list(x.shape)
    shape[along] //= period
    return compute(shape, x.dtype, lambda *i: x[placed(i, [along], [(i[along] + 1) * period - 1])])


@operator("Concat", kind=Kind.MOVEMENT, traits=Trait.VIEW | Trait.NO_OP_IF_SAME_TYPE)
def concat(*parts: Tensor, axis: int) -> Tensor:
    along = parts[0].axis(axis)
    misfit = f"{', '.join(str(part.type) for part in parts)} differ along other axes than {axis}"
    across = [(part.rank, *part.shape[:along], *part.shape[along + 1 :]) for part in parts]
    for others in dict.fromkeys(across):
        require_equal(others, across[0], misfit)

    def pick(among: Sequence[Tensor], i: Sequence[Expr]) -> Expr:
        if len(among) == 1:
            return among[0][i]
        front, back = among[: len(among) // 2], among[len(among) // 2 :]
        cut = sum(part.shape[along] for part in front)
        beyond = placed(i, [along], [i[along] - cut])
        return guard(i[along] < cut, pick(front, i), pick(back, beyond))

    shape = list(parts[0].shape)
    shape[along] = sum(part.shape[along] for part in parts)
    return compute(shape, parts[0].dtype, lambda *i: pick([p for p in parts if p.size], i))


@operator("Tile", kind=Kind.MOVEMENT, traits=Trait.REPEATS | Trait.SELECTS)
def tile(x: Tensor, *, repeats: Sequence[int]) -> Tensor:
    require(len(repeats) == x.rank, f"repeats {list(repeats)} do not fit {x.type}")
    return tiled(x, shape=[extent * times for extent, times in zip(x.shape, repeats, strict=True)])


@operator(TILED, kind=Kind.MOVEMENT, traits=Trait.REPEATS | Trait.SELECTS)
def tiled(x: Tensor, *, shape: Sequence[int]) -> Tensor:
    return compute(
        shape, x.dtype, lambda *i: x[[n % extent for n, extent in zip(i, x.shape, strict=True)]]
    )


def _require_blocks(x: Tensor, blocksize: int, mode: str) -> None:
    require(x.rank == 4, f"the input {x.type} is no batch of images")
    require(blocksize > 0, "its blocksize must be positive")
    require_one_of("mode", mode, ("DCR", "CRD"))


@operator("DepthToSpace", kind=Kind.MOVEMENT, traits=Trait.SELECTS)
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _require_blocks(x, blocksize, mode)
    batch, channels, height, width = x.shape
    depth, rest = divmod(channels, blocksize**2)
    require(sizes.equal(rest, 0), f"{channels} channels do not divide into blocks of {blocksize}")

    def element(n: Expr, c: Expr, row: Expr, column: Expr) -> Expr:
        cell = row % blocksize * blocksize + column % blocksize
        channel = cell * depth + c if mode == "DCR" else c * blocksize**2 + cell
        return x[n, channel, row // blocksize, column // blocksize]

    return compute((batch, depth, height * blocksize, width * blocksize), x.dtype, element)


@operator("SpaceToDepth", kind=Kind.MOVEMENT, traits=Trait.SELECTS)
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _require_blocks(x, blocksize, mode)
    batch, depth, height, width = x.shape
    cells = blocksize**2
    require_equal(
        (height % blocksize, width % blocksize),
        (0, 0),
        f"{x.type} does not divide into blocks of {blocksize}",
    )

    def element(n: Expr, channel: Expr, row: Expr, column: Expr) -> Expr:
        if mode == "DCR":
            cell, c = e.unravel(channel, (cells, depth))
        else:
            c, cell = e.unravel(channel, (depth, cells))
        return x[n, c, row * blocksize + cell // blocksize, column * blocksize + cell % blocksize]

    shape = (batch, depth * cells, height // blocksize, width // blocksize)
    return compute(shape, x.dtype, element)
