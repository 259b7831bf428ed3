"""Lays a forest out as the tables that `packager/topi/operators/trees.py` walks."""

from __future__ import annotations

import numpy as np

from packager.import_.call import OperatorCall
from packager.import_.ml.forest import Forest, Mode, Votes, levels_of
from packager.import_.ml.splits import Splits, splits_of
from packager.ir.dtype import DType
from packager.ir.graph import Value
from packager.topi.operators import trees as walk
from packager.topi.tensor import require

_COMBINE = {"sum": (np.add, 0.0), "min": (np.minimum, np.inf), "max": (np.maximum, -np.inf)}
_WORTH_SORTING = 0.75  # of the steps; in the model's own order, sums round as onnxruntime's do
_WORTH_GATHERING = 4  # features for each that is used
_SMALL_TABLE = 1 << 12  # words; up to here a table is padded, so that like trees share a kernel


def walk_forest(
    call: OperatorCall, x: Value, forest: Forest, votes: Votes, targets: int, combine: str = "sum"
) -> Value:
    """The scores of the rows `x`, in their type. With no vote, one is the identity of `combine`."""
    used = forest.features[forest.modes != Mode.LEAF]
    for feature in (int(used.min()), int(used.max())) if used.size else ():
        misfit = f"it tests feature {feature}, which its input {x.type} does not have"
        require(feature >= 0 and feature < x.shape[1], misfit)
    splits, key_type = splits_of(forest, x.dtype), walk.KEY_TYPES[x.dtype].numpy
    depths, lowest, highest = _below(splits, votes, targets)
    lowest, highest = lowest[forest.roots], highest[forest.roots]
    # One more leaf, with no vote, fills up the groups of trees.
    count, is_scalar = len(depths) + 1, bool((lowest >= highest).all())
    if is_scalar:
        values = _leaf_values(call, count, 1, votes.for_one_target, combine, x.dtype)
        leaves, rows, owners = values.view(key_type), None, np.maximum(highest, 0)
    else:
        voters, numbers = np.unique(np.append(votes.leaves, count - 1), return_inverse=True)
        own = Votes(numbers[:-1], votes.targets, votes.weights)
        values = _leaf_values(call, voters.size, targets, own, combine, x.dtype)
        distinct, kinds = np.unique(
            values.view(f"V{values[0].nbytes}").ravel(), return_inverse=True
        )
        leaves = np.full(count, kinds[-1])
        leaves[voters] = kinds
        rows, owners = call.constant(distinct.view(values.dtype).reshape(-1, targets)), 0 * highest
    roots, trees, group = _grouped(forest.roots, np.append(depths, 0), owners)
    steps = max(int(trees[:, walk.DEPTH].sum()) + len(trees), 1)
    source, columns = _columns(call, x, splits, steps)
    nodes = call.constant(_node_table(splits, columns, leaves.ravel(), roots))
    attrs = {"targets": targets, "combine": combine, "group": group}
    steps = 1 << steps.bit_length() - 1
    return call.emit(
        walk.TREE_WALK, source, nodes, call.constant(trees), rows, **attrs, steps=steps
    )


def _below(splits: Splits, votes: Votes, targets: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each node: its longest way to a leaf, and the first and last target of those leaves."""
    depths, lowest, highest = (np.full(len(splits.children), n) for n in (0, targets, -1))
    np.minimum.at(lowest, votes.leaves, votes.targets)
    np.maximum.at(highest, votes.leaves, votes.targets)
    for level in reversed(levels_of(splits.children)):
        children = splits.children[level]
        depths[level] = depths[children].max(1) + 1
        lowest[level], highest[level] = lowest[children].min(1), highest[children].max(1)
    return depths, lowest, highest


def _leaf_values(
    call: OperatorCall, count: int, width: int, votes: Votes, combine: str, dtype: DType
) -> np.ndarray:
    budget, size = call.builder.budget, count * width * dtype.size
    budget.earn(votes.weights.nbytes)
    budget.demand(size, "its table of leaves")
    function, identity = _COMBINE[combine]
    values = np.full((count, width), identity, dtype.numpy)
    with np.errstate(all="ignore"):
        function.at(values, (votes.leaves, votes.targets), votes.weights.astype(dtype.numpy))
    return values


def _grouped(
    roots: np.ndarray, depths: np.ndarray, owners: np.ndarray
) -> tuple[np.ndarray, np.ndarray, int]:
    """The roots in groups with one target each, the table of those trees, and a group's size.

    A group takes the steps of its deepest tree. The last node fills them up.
    """
    targets, counts = np.unique(owners, return_counts=True)
    group = min(walk.WALKS, int(counts.max()))
    padded = -(-counts // group) * group
    places = np.arange(roots.size) + np.repeat(
        np.cumsum(padded - counts) - (padded - counts), counts
    )

    def arranged(order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        result = np.full(padded.sum(), len(depths) - 1)
        result[places] = roots[order]
        return result, np.repeat(depths[result].reshape(-1, group).max(1), group)

    plain, by_depth = (arranged(np.lexsort(keys)) for keys in ([owners], [-depths[roots], owners]))
    result, shared = by_depth if by_depth[1].sum() < _WORTH_SORTING * plain[1].sum() else plain
    trees = np.zeros((result.size, 3), np.int32)
    trees[:, walk.DEPTH], trees[:, walk.GROUP_DEPTH] = depths[result], shared
    trees[:, walk.TARGET] = np.repeat(targets, padded)
    return result, trees, group


def _is_inner(splits: Splits) -> np.ndarray:
    return np.asarray(splits.children[:, 0] != np.arange(len(splits.children)))


def _columns(call: OperatorCall, x: Value, splits: Splits, steps: int) -> tuple[Value, np.ndarray]:
    """What the walks read, and each node's column in it. A leaf reads the first."""
    is_inner = _is_inner(splits)
    features, is_high = splits.features * is_inner, splits.nan_is_high & is_inner
    used, sides = np.unique(features[is_inner]), np.unique(is_high[is_inner]).tolist()
    width = int(used.max(initial=0)) + 1
    is_sparse = _WORTH_GATHERING * used.size < width
    if not sides or 2 * steps < (_WORTH_GATHERING * used.size if is_sparse else width) * len(sides):
        return x, 2 * features + is_high  # it reads too little to repay keys for a whole row
    if is_sparse:
        x, width = call.emit("Gather", x, call.constant(used), axis=1), used.size
        features = np.searchsorted(used, features)
    elif x.shape[1] != width:
        x = call.emit("Slice", x, starts=(0,), ends=(width,), axes=(1,))
    keys = [call.emit(walk.TREE_KEYS, x, nan_is_high=side) for side in sides]
    if len(keys) == 1:
        return keys[0], features
    return call.emit("Concat", *keys, axis=1), features + width * is_high


def _node_table(
    splits: Splits, columns: np.ndarray, leaves: np.ndarray, roots: np.ndarray
) -> np.ndarray:
    """A node has a copy in the record of each of its parents' children."""
    dtype, is_inner = splits.thresholds.dtype, np.append(_is_inner(splits), False)
    first = np.pad(roots, (0, roots.size % 2), constant_values=len(is_inner) - 1).reshape(-1, 2)
    pairs = np.concatenate([first, splits.children[is_inner[:-1]]])
    own = np.arange(len(pairs))[:, None] * walk.PAIR + np.arange(2)
    below = (len(first) + np.cumsum(is_inner) - 1) * walk.PAIR
    thresholds = np.where(is_inner, np.pad(splits.thresholds, (0, 1)), ~dtype.type(0))
    fields = {
        walk.THRESHOLD: thresholds[pairs],
        walk.COLUMN: np.pad(columns, (0, 1))[pairs],
        walk.CHILD: np.where(is_inner[pairs], below[pairs], own),
        walk.LEAF: leaves[pairs],
    }
    size = len(pairs) * walk.PAIR
    table = np.zeros(1 << (size - 1).bit_length() if size < _SMALL_TABLE else size, dtype)
    for field, values in fields.items():
        table[own + field] = values
    return table
