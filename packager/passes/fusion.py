"""Fuses operators into kernels.

Going from the outputs backwards, a node joins a group if all its readers are in that group.
So a group has one output, diamonds fuse whole, and no cycle can form.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from packager.ir import sizes
from packager.ir.graph import Graph, Node, Value, fused
from packager.ir.layout import long_axes
from packager.passes.queries import checks_data
from packager.topi.registry import Kind, Trait, has_trait, kind_of

_MAX_MEMBERS = 32  # bounds the size of an expression, and the time to compile it


@dataclass
class _Group:
    members: list[Node]  # last first
    # The members that are evaluated once for each output element, at its own position.
    aligned: set[Node] = field(default_factory=set)
    reduction: Node | None = None  # the one member that has loops of its own


def fuse(graph: Graph) -> Graph:
    consumers, outputs = graph.consumers(), set(graph.outputs.values())
    epilogues = _possible_epilogues(graph)
    groups: dict[Node, _Group] = {}
    for node in reversed(graph.nodes):
        readers = consumers[node.output]
        group = groups[readers[0]] if readers else None
        is_private = node.output not in outputs and all(groups[r] is group for r in readers)
        if group is None or not is_private or not _can_join(node, readers, group, epilogues):
            group = _Group([], {node})
        elif _is_aligned(node, readers, group):
            group.aligned.add(node)
        if kind_of(node) in (Kind.REDUCTION, Kind.STENCIL):
            group.reduction = node
        group.members.append(node)
        groups[node] = group
    roots = [node for node in graph.nodes if groups[node].members[0] is node]
    return graph.rewritten(fused(groups[root].members[::-1]) for root in roots)


def _possible_epilogues(graph: Graph) -> set[Value]:
    """The results of templates, and of the elementwise operators that follow them."""
    values: set[Value] = set()
    for node in graph.nodes:
        follows = any(v in values and v.shape == node.output.shape for v in node.operands)
        if node.algorithms or (follows and kind_of(node) is Kind.ELEMENTWISE):
            values.add(node.output)
    return values


def _is_aligned(node: Node, readers: Sequence[Node], group: _Group) -> bool:
    return all(
        reader in group.aligned
        and kind_of(reader) is Kind.ELEMENTWISE
        and reader.output.shape == node.output.shape
        for reader in readers
    )


def _stands_alone(node: Node) -> bool:
    # A Concat is cheapest when its inputs are written in place, which needs them whole.
    return kind_of(node) is Kind.OPAQUE or len(node.outputs) > 1 or node.op == "Concat"


def _can_join(node: Node, readers: Sequence[Node], group: _Group, epilogues: set[Value]) -> bool:
    root, kind = group.members[0], kind_of(node)
    if _stands_alone(node) or _stands_alone(root) or len(group.members) >= _MAX_MEMBERS:
        return False
    if node.algorithms and any(map(checks_data, group.members)):
        return False  # an epilogue may also run on a tile's padding, which must fail no check
    is_aligned = _is_aligned(node, readers, group)
    if node.output in epilogues or kind in (Kind.REDUCTION, Kind.STENCIL):
        # Better in the kernel before it, if here it would separate that from its results.
        ours, theirs = (long_axes(v.layout, v.shape)[-1:] for v in (node.output, root.output))
        fits = is_aligned and ours == theirs
        return fits if kind is Kind.ELEMENTWISE else fits and group.reduction is None
    if group.reduction is not None and group.reduction.algorithms:
        return is_aligned and kind is Kind.ELEMENTWISE
    if is_aligned:
        return True
    if checks_data(node):  # a reader that skips elements would skip their checks too
        return False
    # Otherwise its expression is copied for each read, so there must be only the one.
    (reader, *others), size = readers, node.output.type.size
    return (
        not others
        and not has_trait(reader, Trait.BLEND)
        and kind_of(reader) in (Kind.ELEMENTWISE, Kind.MOVEMENT)
        and (kind is Kind.MOVEMENT or sizes.upper(reader.output.type.size) <= sizes.upper(size))
        and reader.inputs.count(node.output) == 1
    )
