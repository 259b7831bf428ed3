"""Gathers: operators that read at data-dependent indices."""

from __future__ import annotations

from collections.abc import Sequence

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.access import guard
from packager.kernel.expr import Expr
from packager.topi.arguments import (
    checked_index,
    checked_length,
    checked_tuple,
    fixed,
    require_integers,
    require_within_but_along,
    sole_number,
)
from packager.topi.registry import Kind, operator
from packager.topi.tensor import (
    Check,
    Tensor,
    compute,
    normalize_axis,
    placed,
    require,
    require_equal,
    require_one_of,
)


@operator("Gather", kind=Kind.MOVEMENT)
def gather(x: Tensor, indices: Tensor, *, axis: int = 0, check: Check) -> Tensor:
    require_integers(indices)
    first = x.axis(axis)
    stop = first + indices.rank

    def element(*i: Expr) -> Expr:
        is_valid, at = checked_index(indices[i[first:stop]], x.shape[first], check)
        return guard(is_valid, x.stored((*i[:first], at, *i[stop:])), 0)

    return compute((*x.shape[:first], *indices.shape, *x.shape[first + 1 :]), x.dtype, element)


@operator("GatherElements", kind=Kind.MOVEMENT)
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0, check: Check) -> Tensor:
    along = x.axis(axis)
    require_within_but_along(along, indices, x)

    def element(*i: Expr) -> Expr:
        is_valid, at = checked_index(indices[i], x.shape[along], check)
        return guard(is_valid, x.stored(placed(i, [along], [at])), 0)

    return compute(indices.shape, x.dtype, element)


@operator("GatherND", kind=Kind.MOVEMENT)
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0, check: Check) -> Tensor:
    require_integers(indices)
    misfit = f"the indices {indices.type} do not fit the data {x.type} with batch_dims={batch_dims}"
    require(0 <= batch_dims < indices.rank, misfit)
    rows, stop = indices.rank - 1, batch_dims + fixed(indices.shape[-1])
    require(stop <= x.rank, misfit)
    require_equal(indices.shape[:batch_dims], x.shape[:batch_dims], misfit)

    def element(*i: Expr) -> Expr:
        is_valid, at = checked_tuple(indices, i[:rows], x.shape[batch_dims:stop], check)
        return guard(is_valid, x.stored((*i[:batch_dims], *at, *i[rows:])), 0)

    return compute((*indices.shape[:-1], *x.shape[stop:]), x.dtype, element)


@operator("OneHot", kind=Kind.MOVEMENT)
def one_hot(
    indices: Tensor, values: Tensor, *, depth: float | Sequence[float], axis: int = -1
) -> Tensor:
    require_equal(values.shape, (2,), f"its values are {values.type}, not a pair")
    along, classes = normalize_axis(axis, indices.rank + 1), sole_number(depth, "depth")

    def element(*i: Expr) -> Expr:
        given, own = e.cast(indices[*i[:along], *i[along + 1 :]], DType.INT64), i[along]
        matches = [e.equal(given, e.cast(name, DType.INT64)) for name in (own, own - classes)]
        return e.select(matches[0] | matches[1], values[1], values[0])

    return compute((*indices.shape[:along], classes, *indices.shape[along:]), values.dtype, element)


@operator("ReverseSequence", kind=Kind.MOVEMENT)
def reverse_sequence(
    x: Tensor, sequence_lens: Tensor, *, batch_axis: int = 1, time_axis: int = 0, check: Check
) -> Tensor:
    require(
        x.rank > 1 and {batch_axis, time_axis} == {0, 1},
        "its batch and time axes must be the first two",
    )
    require_equal(
        sequence_lens.shape, (x.shape[batch_axis],), "it needs one length for each sequence"
    )

    def element(*i: Expr) -> Expr:
        is_valid, length = checked_length(sequence_lens[i[batch_axis]], x.shape[time_axis], check)
        time = e.select(i[time_axis] < length, length - 1 - i[time_axis], i[time_axis])
        return guard(is_valid, x.stored(placed(i, [time_axis], [time])), 0)

    return compute(x.shape, x.dtype, element)


@operator("TensorScatter", kind=Kind.MOVEMENT)
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    write_indices: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
    check: Check,
) -> Tensor:
    along = cache.axis(axis)
    require_one_of("mode", mode, ("linear", "circular"))
    misfit = f"the update {update.type} does not fit the cache {cache.type} along axis {axis}"
    require(along > 0 and update.rank == cache.rank, misfit)
    for d, (new, old) in enumerate(zip(update.shape, cache.shape, strict=True)):
        require(new <= old if d == along else sizes.equal(new, old), misfit)
    if write_indices is not None:
        reason = "it needs one write index for each entry of the batch"
        require_equal(write_indices.shape, cache.shape[:1], reason)
    room, length = cache.shape[along], update.shape[along]

    def element(*i: Expr) -> Expr:
        given = e.const(0, DType.INT64) if write_indices is None else write_indices[i[0]]
        if mode == "circular":
            is_valid = e.const(True, DType.BOOL)
            step = (i[along] - e.cast(e.binary("rem", given, room), DType.INDEX)) % room
        else:
            is_valid, start = checked_index(given, room - length + 1, check, wraps=False)
            step = i[along] - start
        written = update.stored(placed(i, [along], [step]))
        return guard(is_valid & e.within(step, length), written, cache.stored(i))

    return compute(cache.shape, cache.dtype, element)
