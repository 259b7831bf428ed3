"""Joins neighbouring kernels whose large tensors in between can stay in a core's cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.ir.graph import Graph, Node, TensorType, Value, fused
from packager.ir.layout import is_innermost, with_innermost
from packager.kernel import access
from packager.kernel import expr as e
from packager.passes.queries import Uses, checks_data
from packager.topi.common.convolution import CHANNELS
from packager.topi.cpu.chain import Chain
from packager.topi.cpu.prepared import Prepared
from packager.topi.registry import Kind, kind_of
from packager.topi.workload import Workload

# Going row by row reads all weights again for each row, which only long rows repay.
_LONG_ROW = 24
_MAX_PROLOGUE_MEMBERS = 8


def chain_convolutions(graph: Graph) -> Graph:
    joiner = _Joiner(graph)
    for node in graph.nodes:
        if _is_image_kernel(node, "depthwise", "pooling"):
            joiner.around_window(node)
    graph = joiner.result()
    joiner = _Joiner(graph)
    for node in graph.nodes:
        if _is_plain_pointwise(node):
            joiner.with_prologue(node)
    return joiner.result()


class _Joiner:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._uses = graph, Uses(graph)
        self._becomes: dict[Node, Node | None] = {}

    def result(self) -> Graph:
        nodes = (self._becomes.get(node, node) for node in self._graph.nodes)
        return self._graph.rewritten(filter(None, nodes))

    def _feeds_only(self, node: Node | None, reader: Node) -> bool:
        """Whether all that reads the node's result is the reader's first operator, as its image."""
        if node is None or node in self._becomes or reader in self._becomes:
            return False
        reads = sum(member.inputs.count(node.output) for member in reader.members)
        return (
            self._uses.only_reader(node.output) is reader
            and reader.members[0].inputs[0] is node.output
            and reads == 1
        )

    def _join(self, nodes: Sequence[Node], joined: Node) -> None:
        """It runs where the last of the nodes did, by when all that they read is there."""
        self._becomes |= dict.fromkeys(nodes[:-1]) | {nodes[-1]: joined}

    def around_window(self, window: Node) -> None:
        before = self._uses.producers.get(window.members[0].operands[0])
        after = self._uses.only_reader(window.output)
        nodes = [window]
        is_conv = before is not None and _is_image_kernel(before, "direct", "pointwise")
        if before and is_conv and self._feeds_only(before, window):
            nodes.insert(0, before)
        if len(nodes) == 1 and window.members[0].op != "Conv":
            return
        is_long = sizes.typical(window.output.shape[-1]) >= _LONG_ROW
        if is_long and after and _is_plain_pointwise(after) and self._feeds_only(window, after):
            nodes.append(after)
        lead, *rest = (member for node in nodes for member in node.members)
        members = [replace(lead, algorithms=(Chain.algorithm,)), *rest]
        if mean := self._mean_of(window.output):
            rows = _row_means(window.output)
            joined = replace(fused([*members, rows]), outputs=(window.output, rows.output))
            self._join(nodes, joined)
            first, *others = mean.members
            self._becomes[mean] = fused([replace(first, inputs=rows.outputs), *others])
        elif len(nodes) > 1:
            self._join(nodes, fused(members))

    def _mean_of(self, image: Value) -> Node | None:
        for node in self._uses.readers[image]:
            first = node.members[0]
            axes = {axis % 4 for axis in first.attrs.get("axes") or ()}
            is_mean = first.op == "GlobalAveragePool" or (first.op, axes) == ("ReduceMean", {2, 3})
            if (
                is_mean
                and image.dtype is DType.FLOAT32
                and first.inputs == (image,)
                and image.shape[-1] != 1
            ):
                return node
        return None

    def with_prologue(self, conv: Node) -> None:
        before = self._uses.producers.get(conv.members[0].operands[0])
        if before and self._feeds_only(before, conv) and _is_prologue(before):
            lead, *rest = conv.members
            members = (*before.members, replace(lead, algorithms=(Prepared.algorithm,)), *rest)
            self._join((before, conv), fused(members))


def _is_image_kernel(node: Node, *algorithms: str) -> bool:
    """Whether one of those templates must compute it, and nothing comes before its operator."""
    lead, output = node.members[0], node.output
    # With a stride, Winograd's algorithm saves less than a chain does.
    is_strided = max(lead.attrs.get("strides") or (1,)) > 1
    choices = lead.algorithms[:1] if is_strided else lead.algorithms
    return (
        any(choices == (algorithm,) for algorithm in algorithms)
        and len(output.shape) == 4
        and output.dtype in (DType.FLOAT32, DType.UINT8, DType.INT8, DType.BFLOAT16)
        and output.shape[CHANNELS] > 1
        and is_innermost(CHANNELS, output.layout, output.shape)
        and not any(map(checks_data, node.members))  # whose errors name a member by its place
    )


def _is_plain_pointwise(node: Node) -> bool:
    lead = node.members[0]
    return (
        _is_image_kernel(node, "pointwise")
        and set(lead.attrs.get("strides") or (1,)) == {1}
        and lead.operands[0].shape[2:] == lead.output.shape[2:]
    )


def _is_prologue(node: Node) -> bool:
    """Whether it computes something, with loads that are contiguous along the channels."""
    kinds = set(map(kind_of, node.members))
    if kinds - {Kind.MOVEMENT} != {Kind.ELEMENTWISE} or len(node.members) > _MAX_PROLOGUE_MEMBERS:
        return False
    position = list(map(e.axis, node.output.shape))
    element = Workload.of(node).result().stored(position)
    offsets = (load.args[0] for load in access.loads(element))
    return all(access.stride_along(offset, position[CHANNELS]) in (0, 1) for offset in offsets)


def _row_means(image: Value) -> Node:
    type_ = TensorType(image.dtype, (*image.shape[:-1], 1))
    means = Value(f"{image.name} row means", type_, layout=with_innermost(CHANNELS, 4))
    return Node("ReduceMean", means.name, (image,), (means,), {"axes": (3,)})
