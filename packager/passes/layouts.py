"""Gives every tensor the layout that its producer or its consumers work best in.

Shapes stay the model's, and the generic tier reads any layout. So channels-last spreads from
one convolution to the next through whatever is between, and a Transpose becomes a view.
"""

from __future__ import annotations

from dataclasses import replace

from packager.ir import sizes
from packager.ir.graph import Graph, Node, Value
from packager.ir.layout import (
    Layout,
    from_strides,
    is_row_major,
    long_axes,
    row_major,
    with_innermost,
)
from packager.topi.registry import Kind, Trait, has_trait, kind_of
from packager.topi.selection import needs_of
from packager.topi.views import even_readings
from packager.topi.workload import Workload, distinct_inputs


def alter_layout(graph: Graph) -> Graph:
    wanted = _wanted_layouts(graph)
    outputs = set(graph.outputs.values())
    moved: dict[Value, Value] = {}
    nodes = []
    for original in graph.nodes:
        node = _with_blended_constant(original.substitute(moved))
        # A routine writes row-major, and so may a lone copy into one of the model's outputs.
        is_final_copy = kind_of(node) is Kind.MOVEMENT and node.output in outputs
        if kind_of(node) is not Kind.OPAQUE and not is_final_copy:
            layout = _layout(node, wanted.get(node.output))
            moved[node.output] = replace(node.output, layout=layout)
        nodes.append(node.substitute(moved))
    return graph.rewritten(nodes, moved)


def _with_blended_constant(node: Node) -> Node:
    """Store a constant that each run interpolates with an axis innermost that stays as it is."""
    if not has_trait(node, Trait.BLEND) or (x := node.operands[0]).data is None:
        return node
    pairs = enumerate(zip(x.shape, node.output.shape, strict=False))
    length, axis = max(((old, axis) for axis, (old, new) in pairs if new == old), default=(1, 0))
    if length == 1:
        return node
    return node.substitute({x: replace(x, layout=with_innermost(axis, len(x.shape)))})


def _wanted_layouts(graph: Graph) -> dict[Value, Layout]:
    """What templates ask for, passed back through the operators that keep the axes."""
    wanted: dict[Value, Layout] = {}
    for node in reversed(graph.nodes):
        if node.algorithms:
            for slot, axis in needs_of(node).input_axes.items():
                value = node.operands[slot]
                wanted[value] = with_innermost(axis, len(value.shape))
        elif node.output in wanted and not has_trait(node, Trait.REMAPS_AXES):
            for value in node.operands:
                if len(value.shape) == len(node.output.shape):
                    wanted.setdefault(value, wanted[node.output])
                elif has_trait(node, Trait.RESHAPE) and _long(value) == _long(node.output):
                    wanted.setdefault(value, _like(node.output, wanted[node.output], value))
    return wanted


def _long(value: Value) -> list[int]:
    return [extent for extent in value.shape if sizes.upper(extent) > 1]


def _like(original: Value, layout: Layout, value: Value) -> Layout:
    """The same order in memory, for a value that has the same long axes."""
    theirs, own = (long_axes(row_major(len(v.shape)), v.shape) for v in (original, value))
    long = [own[theirs.index(axis)] for axis in long_axes(layout, original.shape)]
    return (*(axis for axis in range(len(value.shape)) if axis not in own), *long)


def _layout(node: Node, wanted: Layout | None) -> Layout:
    shape = node.output.shape
    if node.algorithms:
        return with_innermost(needs_of(node).output_axis, len(shape))
    inputs = distinct_inputs(node)
    axes = long_axes(row_major(len(shape)), shape)
    followed = []
    for reading in even_readings(Workload.of(node)):
        steps = [reading.strides[axis] for axis in axes]
        if inputs[reading.input].data is None and all(sizes.upper(step) > 0 for step in steps):
            if reading.is_whole_output and 1 in steps:
                return from_strides(reading.strides)  # free, as a view
            followed.append(from_strides(reading.strides))
    if wanted:
        return wanted
    if not followed and node.op != "Reshape":
        alike = [value for value in inputs if len(value.shape) == len(shape)]
        followed = [value.layout for value in alike]
    # An unusual layout was chosen for a reason, so it outranks the model's own.
    unusual = (layout for layout in followed if not is_row_major(layout, shape))
    return next(unusual, row_major(len(shape)))
