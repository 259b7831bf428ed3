"""The generic tier: any definition as a grid of threads."""

from __future__ import annotations

import math
from dataclasses import replace

from packager.ir import sizes
from packager.kernel import access
from packager.kernel import expr as e
from packager.kernel.gpu.builder import GpuKernel
from packager.kernel.gpu.hardware import WARP
from packager.kernel.gpu.vectors import WIDTHS, emit_vector, vector_width
from packager.kernel.vectorize import Emitter
from packager.topi.cuda.routines import write_routine
from packager.topi.cuda.rows import Rows
from packager.topi.nest import Nest, nests_of, transposed_variable
from packager.topi.tensor import Routine
from packager.topi.workload import Workload

_THREADS = 128
_TILE_ROWS = 8  # of a transposed tile, that its block takes at once
_SHORTEST_TRANSPOSED = 8


def write_generic_grid(k: GpuKernel, workload: Workload) -> None:
    result = workload.define()
    if isinstance(result, Routine):
        write_routine(k, result, workload.output_views)
        return
    for nest in nests_of(result, workload.output_views):
        write_nest(k, nest)


def write_nest(k: GpuKernel, nest: Nest) -> None:
    if (rows := Rows(nest, k.target)).reductions:
        rows.write(k, min(rows.space(), key=rows.cycles))
    elif (read := _read_variable(nest)) is not None:
        _write_transposed(k, nest, read)
    else:
        _write_elements(k, nest)


def _write_elements(k: GpuKernel, nest: Nest) -> None:
    """Each thread writes one vector, and a warp a run of them."""
    nest, lane = _in_vectors(nest)
    extents = [variable.payload for variable in nest.variables]
    position = e.unravel(k.launch_each(math.prod(extents), _THREADS), extents)
    part, start = nest.substitute(dict(zip(nest.variables, position, strict=True))), e.index(0)
    value = emit_vector(Emitter.at(k), part.value, lane, start, lane.payload)
    k.store(nest.buffer, access.substitute(part.offset, {lane: start}), value)


def _in_vectors(nest: Nest) -> tuple[Nest, e.Expr]:
    """With its innermost variable cut into the widest vectors that load whole, and their lane."""
    *outer, inner = nest.variables or (e.variable(1),)
    is_dense = access.stride_along(nest.offset, inner) == 1
    for width in (n for n in WIDTHS if inner.payload % n == 0 and (is_dense or n == 1)):
        vector, lane = e.variable(inner.payload // width), e.variable(width)
        cut = nest.substitute({inner: vector * width + lane})
        if vector_width(cut.value, lane) == width:
            break
    return replace(cut, variables=(*outer, vector)), lane


def _read_variable(nest: Nest) -> e.Expr | None:
    """The inputs' contiguous axis, if transposing them through shared memory pays."""
    read = transposed_variable(nest, nest.variables[-1]) if nest.variables else None
    if read is None:
        return None
    shorter = min(sizes.typical(variable.payload) for variable in (read, nest.variables[-1]))
    return read if shorter >= _SHORTEST_TRANSPOSED else None


def _write_transposed(k: GpuKernel, nest: Nest, read: e.Expr) -> None:
    written = nest.variables[-1]
    others = [variable for variable in nest.variables[:-1] if variable is not read]
    tiles = [math.ceil(variable.payload / WARP) for variable in (read, written)]
    extents = [*(variable.payload for variable in others), *tiles]
    block, thread = k.launch(math.prod(extents), _TILE_ROWS * WARP)
    *position, read_tile, written_tile = e.unravel(block, extents)
    part = nest.substitute(dict(zip(others, position, strict=True)))
    padding = max(4 // nest.buffer.dtype.size, 1)  # a bank, against conflicts
    tile = k.shared([WARP, WARP + padding], nest.buffer.dtype)
    lane, rows = thread % WARP, [thread // WARP + n for n in range(0, WARP, _TILE_ROWS)]

    def place(along_read: e.Expr, along_written: e.Expr) -> dict[e.Expr, e.Expr]:
        return {read: read_tile * WARP + along_read, written: written_tile * WARP + along_written}

    for row in rows:
        nearest = {v: e.minimum(i, v.payload - 1) for v, i in place(lane, row).items()}
        k.store(tile.buffer, tile.offset((row, lane)), Emitter.at(k, nearest).emit(part.value))
    k.barrier()
    for row in rows:
        at = place(row, lane)
        with k.when(e.all_of(i < variable.payload for variable, i in at.items())):
            value = k.load(tile.buffer, tile.offset((lane, row)))
            k.store(nest.buffer, access.substitute(part.offset, at), value)
