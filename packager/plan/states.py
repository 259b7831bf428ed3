"""Lays out the state that a handle keeps from run to run."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from packager.errors import quote
from packager.ir.graph import Graph
from packager.ir.limits import STATE
from packager.ir.sizes import upper
from packager.plan.arena import aligned
from packager.plan.plan import Port, StateBuffer, Variant


def state_buffers(
    graphs: Sequence[Graph], appended: Collection[str]
) -> list[tuple[StateBuffer, ...]]:
    """For each of one model's shapes. A run of one goes on from a run of another."""
    found: list[list[StateBuffer]] = [[] for _ in graphs]
    offset = 0
    for alike in zip(*(graph.states for graph in graphs), strict=True):
        size = aligned(max(upper(state.full_type.nbytes) for state in alike))
        for state, graph, buffers in zip(alike, graphs, found, strict=True):
            past, new = state.input, graph.outputs[state.output]
            ports = (
                Port(past.name, past.dtype, past.shape),
                Port(state.output, new.dtype, new.shape),
            )
            is_appended = state.output in appended
            buffers.append(
                StateBuffer(*ports, state.axis, state.capacity, is_appended, offset, size)
            )
        offset = found[0][-1].end
    STATE.check(offset, "the state takes {} when it is full")
    return list(map(tuple, found))


def copying_note(variant: Variant) -> str | None:
    """A state of a fixed size is computed anew anyway."""
    copied = [each for each in variant.states if each.axis is not None and not each.is_appended]
    if not copied:
        return None
    first, more = copied[0], f" and {len(copied) - 1} more" * (len(copied) > 1)
    return (
        f"each run writes the whole of the state {quote(first.input.name)}{more}\n"
        "  a state is appended in place only if its output is a Concat that starts with its input"
    )
