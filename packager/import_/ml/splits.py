"""Rewrites all the tests of a forest as the one that the kernel has: `key > threshold`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from packager.import_.ml.forest import Forest, Mode
from packager.ir.dtype import DType
from packager.topi.operators.trees import KEY_TYPES

_Split = tuple[int, int, int, int]  # feature, threshold, left, right


@dataclass(frozen=True)
class Splits:
    """The forest's nodes under their own numbers, then those that its sets need."""

    features: np.ndarray
    nan_is_high: np.ndarray
    thresholds: np.ndarray
    children: np.ndarray  # left and right; a leaf is its own


def _keys(values: np.ndarray, dtype: DType) -> np.ndarray:
    """As the kernel's, for numbers."""
    key = KEY_TYPES[dtype]
    zero = key.numpy.type(1 << key.bits - 1)
    magnitudes = np.abs(values).astype(dtype.numpy).view(key.numpy)
    return np.asarray(np.where(values < 0, zero - magnitudes, zero + magnitudes))


def splits_of(forest: Forest, dtype: DType) -> Splits:
    modes = forest.modes
    holds_right = np.isin(modes, (Mode.BRANCH_GT, Mode.BRANCH_GTE))
    is_never = np.isnan(forest.thresholds)
    values = np.where(is_never, np.where(holds_right, np.inf, -np.inf), forest.thresholds)
    is_below = np.where(is_never, ~holds_right, np.isin(modes, (Mode.BRANCH_LT, Mode.BRANCH_GTE)))
    thresholds = _keys(values, dtype) - is_below
    children = np.where(holds_right[:, None], forest.children[:, ::-1], forest.children)
    nan_is_high = forest.nan_holds == holds_right

    added: list[_Split] = []

    def search(feature: int, edges: Sequence[int], ends: Sequence[int]) -> _Split:
        """`ends` has the node for the keys up to each edge, and then for the rest."""
        half, below = len(edges) // 2, []
        for part in (edges[:half], ends[: half + 1]), (edges[half + 1 :], ends[half + 1 :]):
            if part[0]:
                added.append(search(feature, *part))
            below.append(modes.size + len(added) - 1 if part[0] else part[1][0])
        return feature, edges[half], below[0], below[1]

    for node, members, inside, outside, missing in _set_tests(forest):
        keys = np.unique(_keys(members[~np.isnan(members)], dtype)).tolist()
        edges = [edge for key in keys for edge in (key - 1, key)]
        ends = [*[outside, inside] * len(keys), outside]
        if missing != outside or not edges:
            edges, ends = [0, *edges], [missing, *ends]
        _, thresholds[node], *children[node] = search(int(forest.features[node]), edges, ends)
        nan_is_high[node] = False
    more = np.array(added, np.uint64).reshape(-1, 4)
    return Splits(
        np.concatenate([forest.features, more[:, 0].astype(np.int64)]),
        np.pad(nan_is_high, (0, len(more))),
        np.concatenate([thresholds, more[:, 1].astype(thresholds.dtype)]),
        np.concatenate([children, more[:, 2:].astype(np.int64)]),
    )


def _set_tests(forest: Forest) -> Iterator[tuple[int, np.ndarray, int, int, int]]:
    """Each node that asks for equality, its values, and where they, others and NaN go.

    Exporters spell a set as a chain of such nodes, which becomes one. The rest of it is then
    out of reach.
    """
    modes, (holds, fails) = forest.modes, forest.children.T
    is_equality = modes == Mode.BRANCH_EQ
    parents = np.bincount(np.append(forest.children, forest.roots), minlength=modes.size)
    goes_on = is_equality & is_equality[fails] & (parents[fails] == 1)
    goes_on &= (holds[fails] == holds) & (forest.features[fails] == forest.features)
    is_first = is_equality | (modes == Mode.BRANCH_NEQ) | (modes == Mode.BRANCH_MEMBER)
    is_first[fails[goes_on]] = False
    for node in np.flatnonzero(is_first).tolist():
        chain = [node]
        while goes_on[chain[-1]]:
            chain.append(fails[chain[-1]])
        members = forest.sets.get(node, forest.thresholds[chain])
        yes, no = int(holds[node]), int(fails[chain[-1]])
        if modes[node] == Mode.BRANCH_NEQ:  # in onnxruntime, NaN differs whatever the node says
            yield node, members, no, yes, yes
        else:
            yield node, members, yes, no, yes if forest.nan_holds[chain].any() else no
