"""Decision trees, walked several at a time and with no branch on the data.

Every test is `key > threshold`, on unsigned integers that order as the features do. A NaN's key is
the least or the greatest, whichever sends it the way that the node asks for.

The nodes are a table of such integers. Two siblings share a record of `PAIR` words, with each
field of the right one just after the left one's, so a step adds the test's result to `CHILD`.
A leaf is its own left child and has the greatest threshold, so a walk that has ended stays put.
The first records hold the roots.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.ir.graph import TensorType
from packager.kernel import access
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr
from packager.kernel.memory import View
from packager.topi.registry import Kind, operator
from packager.topi.routine import Write, assign, put, read
from packager.topi.tensor import Routine, Tensor, compute, from_view

TREE_KEYS, TREE_WALK = "TreeKeys", "TreeWalk"
THRESHOLD, COLUMN, CHILD, LEAF, PAIR = 0, 2, 4, 6, 8
DEPTH, GROUP_DEPTH, TARGET = range(3)  # the fields of a tree
KEY_TYPES = {DType.FLOAT32: DType.UINT32, DType.FLOAT64: DType.UINT64}
# A step waits some twelve cycles for two loads in a row, and this many walks fill that time.
WALKS = 8
_SURE_STEPS = 8  # only after these does it pay to look whether all the walks have ended
_TASK_STEPS = 1 << 13  # a few microseconds
_TASKS, _MOST_ROWS = 8, 128  # a task reads each tree once for all its rows


def _key(x: Expr, nan_is_high: Expr) -> Expr:
    dtype = KEY_TYPES[x.dtype]
    zero, magnitude = e.const(1 << dtype.bits - 1, dtype), e.bitcast(abs(x), dtype)
    missing = e.select(nan_is_high, e.const(dtype.highest, dtype), 0)
    return e.select(e.is_nan(x), missing, e.select(x < 0, zero - magnitude, zero + magnitude))


@operator(TREE_KEYS, kind=Kind.ELEMENTWISE)
def tree_keys(x: Tensor, *, nan_is_high: bool) -> Tensor:
    side = e.const(nan_is_high, DType.BOOL)
    return compute(x.shape, KEY_TYPES[x.dtype], lambda *i: _key(x[i], side))


@dataclass(frozen=True)
class _Walker:
    k: Kernel
    x: Tensor
    nodes: Tensor
    trees: Tensor
    votes: Tensor | None
    scores: View
    combine: str

    def tree(self, number: Expr, field: int) -> Expr:
        return e.cast(read(self.k, self.trees[number, field]), DType.INDEX)

    def field(self, node: Expr, field: int) -> Expr:
        return read(self.k, self.nodes[e.cast(node, DType.INDEX) + field])

    def step(self, row: Expr, node: Expr) -> Expr:
        column = e.cast(self.field(node, COLUMN), DType.INDEX)
        if self.x.dtype.is_float:
            key = _key(read(self.k, self.x[row, column >> 1]), e.equal(column & 1, 1))
        else:
            key = read(self.k, self.x[row, column])
        goes_right = self.field(node, THRESHOLD) < key
        return self.field(node, CHILD) + e.cast(goes_right, self.nodes.dtype)

    def leaves(self, walks: Sequence[tuple[Expr, Expr]], depth: Expr) -> list[Expr]:
        """The `LEAF` field at the end of each walk, which is a row and a tree."""
        k, dtype = self.k, self.nodes.dtype
        places = [k.local(e.cast(tree // 2 * PAIR + tree % 2, dtype)) for _, tree in walks]

        def advance() -> None:
            for (row, _), place in zip(walks, places, strict=True):
                k.set(place, self.step(row, k.get(place)))

        with k.loop(e.minimum(depth, _SURE_STEPS)):
            advance()
        is_open = k.local(e.const(True, DType.BOOL))
        with k.loop(depth, _SURE_STEPS), k.when(k.get(is_open)):
            advance()
            common = e.const(dtype.highest, dtype)
            for place in places:
                common &= self.field(k.get(place), THRESHOLD)
            k.set(is_open, common < dtype.highest)
        return [self.field(k.get(place), LEAF) for place in places]

    def add(self, row: Expr, target: Expr, leaves: Sequence[Expr]) -> None:
        """One after another, so that equal numbers of equal votes have equal sums."""
        so_far, combine = from_view(self.scores), access.COMBINE[self.combine]

        def entry(column: Expr) -> Write:
            total = so_far[row, column]
            for leaf in leaves:
                if self.votes is None:
                    total = combine(total, e.bitcast(leaf, total.dtype))
                else:
                    total = combine(total, self.votes[e.cast(leaf, DType.INDEX), column])
            return Write((row, column), total)

        if self.votes is None:
            put(self.k, self.scores, (row, target), entry(target).value)
        else:
            assign(self.k, self.scores, self.scores.shape[1:], entry)

    def across_rows(self, first: Expr, tiles: Expr) -> None:
        with self.k.loop(self.trees.shape[0]) as tree:
            depth, target = self.tree(tree, DEPTH), self.tree(tree, TARGET)
            with self.k.loop(tiles) as tile:
                rows = [first + tile * WALKS + n for n in range(WALKS)]
                leaves = self.leaves([(row, tree) for row in rows], depth)
                for row, leaf in zip(rows, leaves, strict=True):
                    self.add(row, target, [leaf])

    def across_trees(self, first: Expr, stop: Expr, group: int) -> None:
        with self.k.loop(self.trees.shape[0] // group) as number:
            trees = [number * group + n for n in range(group)]
            depth, target = self.tree(trees[0], GROUP_DEPTH), self.tree(trees[0], TARGET)
            with self.k.loop(stop, first) as row:
                self.add(row, target, self.leaves([(row, tree) for tree in trees], depth))


@operator(TREE_WALK, kind=Kind.OPAQUE)
def tree_walk(
    x: Tensor,
    nodes: Tensor,
    trees: Tensor,
    votes: Tensor | None = None,
    *,
    targets: int,
    combine: str,
    group: int,
    steps: int,
) -> Routine:
    """Each row's leaves, combined for each target by sum, min or max.

    `x` has keys. Or it has features, and a node's column is twice its feature, plus one if NaN is
    high. A leaf holds the number of a row of `votes`. Without those it holds its value for the
    tree's target, which each `group` of trees shares. A row takes about so many `steps`.
    """
    dtype = next(real for real, key in KEY_TYPES.items() if key is nodes.dtype)
    count = x.shape[0]

    def write(k: Kernel, outputs: Sequence[View]) -> None:
        walker = _Walker(k, x, nodes, trees, votes, outputs[0], combine)
        length = 1 if k.target.gpu else _rows_in_task(count, steps)
        (task,) = k.parallel(math.ceil(count / length))
        first = task * length
        stop = e.minimum(first + length, count)
        neutral = access.identity(combine, dtype)
        with k.loop(stop, first) as row:
            assign(k, outputs[0], [targets], lambda column: Write((row, column), neutral))
        if sizes.upper(length) >= WALKS and sizes.upper(count) >= WALKS:
            tiles = (stop - first) // WALKS
            with k.when(tiles > 0):
                walker.across_rows(first, tiles)
            first += tiles * WALKS
        with k.when(first < stop):
            walker.across_trees(first, stop, group)

    return Routine((TensorType(dtype, (count, targets)),), write)


def _rows_in_task(rows: int, steps: int) -> int:
    least = math.ceil(_TASK_STEPS / steps)
    if least > WALKS // 2:
        least = math.ceil(least / WALKS) * WALKS
    return sizes.maximum(sizes.minimum(rows // (_TASKS * WALKS) * WALKS, _MOST_ROWS), least)
