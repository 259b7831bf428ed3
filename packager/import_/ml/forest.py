"""Decision trees as arrays, from the attributes of the old operators or of TreeEnsemble."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from packager.import_.call import OperatorCall
from packager.topi.tensor import OperatorError, require, require_one_of

_EXPORT_AGAIN = "\n  the model is damaged: export it again"


class Mode(IntEnum):
    """By TreeEnsemble's numbers."""

    BRANCH_LEQ = 0
    BRANCH_LT = 1
    BRANCH_GTE = 2
    BRANCH_GT = 3
    BRANCH_EQ = 4
    BRANCH_NEQ = 5
    BRANCH_MEMBER = 6
    LEAF = 7


@dataclass(frozen=True)
class Votes:
    """What leaves give to targets."""

    leaves: np.ndarray
    targets: np.ndarray
    weights: np.ndarray

    def picked(self, which: np.ndarray) -> Votes:
        return Votes(self.leaves[which], self.targets[which], self.weights[which])

    @property
    def for_one_target(self) -> Votes:
        return Votes(self.leaves, np.zeros_like(self.targets), self.weights)


@dataclass(frozen=True)
class Forest:
    """Nodes, which may share children. All arrays but `roots` have an entry for each."""

    modes: np.ndarray
    features: np.ndarray
    thresholds: np.ndarray
    children: np.ndarray  # where the test holds, and where it does not; a leaf is its own
    nan_holds: np.ndarray
    sets: Mapping[int, np.ndarray]  # of the nodes that test membership
    roots: np.ndarray


def levels_of(children: np.ndarray) -> list[np.ndarray]:
    """The nodes that are no leaves, each in a later level than its parents. Cycles are left out."""
    is_inner = (children != np.arange(len(children))[:, None]).any(1)
    parents = np.bincount(children[is_inner].ravel(), minlength=len(children))
    levels, level = [], np.flatnonzero(is_inner & (parents == 0))
    while level.size:
        levels.append(level)
        below, counts = np.unique(children[level], return_counts=True)
        parents[below] -= counts
        level = below[is_inner[below] & (parents[below] == 0)]
    return levels


def numbers(call: OperatorCall, name: str) -> np.ndarray:
    """Of an attribute that may come as a tensor, for the sake of doubles."""
    tensor = call.attrs.get(f"{name}_as_tensor")
    if tensor is None:
        return np.array(call.attrs.get(name, ()), np.float32)
    require(not call.attrs.get(name), f"it has both {name} and {name}_as_tensor")
    return _reals(call, f"{name}_as_tensor")


def _reals(call: OperatorCall, name: str) -> np.ndarray:
    data = call.stored(call.attrs[name]).ravel()
    require(data.dtype.kind == "f", f"its {name} are {data.dtype}, not floats")
    return data


def _integers(call: OperatorCall, names: str, count: int) -> list[np.ndarray]:
    columns = [np.array(call.attrs.get(name, ()), np.int64) for name in names.split()]
    for name, column in zip(names.split(), columns, strict=True):
        _require_length(name, column, count)
    return columns


def _require_length(name: str, column: np.ndarray, count: int) -> None:
    require(column.size == count, f"it has {column.size} {name}, not {count}{_EXPORT_AGAIN}")


def _nan_holds(call: OperatorCall, count: int) -> np.ndarray:
    name = "nodes_missing_value_tracks_true"
    return _integers(call, name, count)[0] == 1 if call.attrs.get(name) else np.zeros(count, bool)


def _refuse_any(is_wrong: np.ndarray, fault: str, *columns: np.ndarray) -> None:
    """`fault` has a `{}` for each column."""
    if is_wrong.any():
        first = is_wrong.argmax()
        raise OperatorError(fault.format(*(each[first] for each in columns)) + _EXPORT_AGAIN)


def _on_cycles(modes: np.ndarray, children: np.ndarray) -> np.ndarray:
    """And below them."""
    is_left = modes != Mode.LEAF
    for level in levels_of(children):
        is_left[level] = False
    return np.asarray(is_left)


def _check_targets(votes: Votes, count: int) -> None:
    require(count > 0, f"it has {count} targets{_EXPORT_AGAIN}")
    is_wrong = (votes.targets < 0) | (votes.targets >= count)
    _refuse_any(is_wrong, f"a leaf votes for the target {{}}, and there are {count}", votes.targets)


class _Ids:
    """Finds nodes by their tree's id and their own."""

    def __init__(self, trees: np.ndarray, nodes: np.ndarray) -> None:
        self._trees, self._nodes = trees, nodes
        self._distinct = np.unique(trees), np.unique(nodes)
        codes = self._codes(trees, nodes)
        self._order = np.argsort(codes, kind="stable")
        self._sorted = codes[self._order]
        is_repeat = self.find(trees, nodes, "") != np.arange(trees.size)
        _refuse_any(is_repeat, "tree {} has node {} twice", trees, nodes)

    def _codes(self, trees: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        major, minor = map(np.searchsorted, self._distinct, (trees, nodes))
        return np.asarray(major.astype(np.int64) * self._distinct[1].size + minor)

    def find(self, trees: np.ndarray, nodes: np.ndarray, role: str) -> np.ndarray:
        places = np.searchsorted(self._sorted, self._codes(trees, nodes))
        found = self._order[np.minimum(places, self._order.size - 1)]
        is_absent = (self._trees[found] != trees) | (self._nodes[found] != nodes)
        _refuse_any(is_absent, f"tree {{}} has no node {{}}, which {role}", trees, nodes)
        return np.asarray(found)


def read_by_ids(call: OperatorCall, prefix: str, targets: int) -> tuple[Forest, Votes]:
    """Of TreeEnsembleClassifier or TreeEnsembleRegressor, whose votes' attributes start so."""
    names: Sequence[str] = call.attrs.get("nodes_modes", ())
    require(names, f"it has no nodes{_EXPORT_AGAIN}")
    known = {mode.name: mode.value for mode in Mode if mode is not Mode.BRANCH_MEMBER}
    for name in dict.fromkeys(names):
        require_one_of("mode", name, known)
    modes, count = np.array([known[name] for name in names]), len(names)
    trees, nodes, features, *branches = _integers(
        call,
        "nodes_treeids nodes_nodeids nodes_featureids nodes_truenodeids nodes_falsenodeids",
        count,
    )
    thresholds, ids, is_leaf = numbers(call, "nodes_values"), _Ids(trees, nodes), modes == Mode.LEAF
    _require_length("nodes_values", thresholds, count)
    children = np.stack(
        [ids.find(trees, np.where(is_leaf, nodes, each), "a branch leads to") for each in branches],
        1,
    )
    _refuse_any(_on_cycles(modes, children), "tree {} has a cycle", trees)
    orphans = np.setdiff1d(np.arange(count), children[~is_leaf])
    roots = np.sort(orphans[np.unique(trees[orphans], return_index=True)[1]])

    weights = numbers(call, f"{prefix}_weights")
    *voters, voted = _integers(
        call, f"{prefix}_treeids {prefix}_nodeids {prefix}_ids", weights.size
    )
    leaves = ids.find(voters[0], voters[1], "has a weight")
    # Old exporters gave weights to other nodes too.
    votes = Votes(leaves, voted, weights).picked(is_leaf[leaves])
    _check_targets(votes, targets)
    return Forest(modes, features, thresholds, children, _nan_holds(call, count), {}, roots), votes


def read_by_position(call: OperatorCall, targets: int) -> tuple[Forest, Votes]:
    """Of TreeEnsemble. Its leaves come after its nodes."""
    modes = call.stored(call.attrs["nodes_modes"]).ravel()
    _refuse_any(~np.isin(modes, range(Mode.LEAF)), "it has the unknown mode {}", modes)
    thresholds, weights, count = (
        _reals(call, "nodes_splits"),
        _reals(call, "leaf_weights"),
        modes.size,
    )
    _require_length("nodes_splits", thresholds, count)
    (features,) = _integers(call, "nodes_featureids", count)
    branches = []
    for side in ("true", "false"):
        places, is_leaf = _integers(call, f"nodes_{side}nodeids nodes_{side}leafs", count)
        is_wrong = (places < 0) | (places >= np.where(is_leaf, weights.size, count))
        kinds = np.where(is_leaf, "leaf", "node")
        _refuse_any(is_wrong, "it has no {} {}, which a branch leads to", kinds, places)
        branches.append(places + count * (is_leaf != 0))
    roots = np.array(call.attrs["tree_roots"], np.int64)
    require(roots.size, f"it has no trees{_EXPORT_AGAIN}")
    _refuse_any((roots < 0) | (roots >= count), "it has no node {}, which is to be a root", roots)
    leaves = count + np.arange(weights.size)
    votes = Votes(leaves, _integers(call, "leaf_targetids", weights.size)[0], weights)
    _check_targets(votes, targets)

    def extended(column: np.ndarray, filler: int = 0) -> np.ndarray:
        return np.pad(column, (0, weights.size), constant_values=filler)

    forest = Forest(
        extended(modes.astype(np.int64), Mode.LEAF),
        extended(features),
        extended(thresholds),
        np.stack([np.concatenate([each, leaves]) for each in branches], 1),
        extended(_nan_holds(call, count)),
        _sets(call, np.flatnonzero(modes == Mode.BRANCH_MEMBER)),
        roots,
    )
    is_cyclic = _on_cycles(forest.modes, forest.children)
    _refuse_any(is_cyclic, "a cycle leads to node {}", np.arange(is_cyclic.size))
    return forest, votes


def _sets(call: OperatorCall, nodes: np.ndarray) -> dict[int, np.ndarray]:
    """A NaN ends each."""
    is_given = "membership_values" in call.attrs
    values = _reals(call, "membership_values") if is_given else np.zeros(0)
    sets = np.split(values, np.flatnonzero(np.isnan(values)) + 1)
    sets = sets if sets[-1].size else sets[:-1]
    fault = f"it has {len(sets)} sets of membership_values for {nodes.size} nodes{_EXPORT_AGAIN}"
    require(len(sets) == nodes.size or not nodes.size, fault)
    return {int(node): each[~np.isnan(each)] for node, each in zip(nodes, sets, strict=False)}
