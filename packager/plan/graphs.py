"""Which CUDA graphs a model builds when it is opened.

A graph has a fixed list of launches, but at some sizes a launch has no blocks: its tensor is empty,
or another version of its kernel serves. So there is a graph for each set of launches that runs
are likely to need. A run that needs another set launches its kernels one by one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from packager.ir import sizes

_MOST_GRAPHS = 16
_MOST_SAMPLES, _MOST_PER_DIMENSION = 1 << 14, 128


def graph_members(grids: Sequence[int]) -> list[tuple[bool, ...]]:
    """Given the launches' blocks, whether each graph has each launch. The typical one is first."""
    optional = list(dict.fromkeys(n for n in grids if sizes.is_ranged(n) and sizes.lower(n) < 1))
    typical = tuple(sizes.typical(n) > 0 for n in optional)
    likely = (each for each, _ in _sampled(optional).most_common())
    members = (
        tuple(has_work.get(n, sizes.typical(n) > 0) for n in grids)
        for each in dict.fromkeys((typical, *likely))
        for has_work in [dict(zip(optional, each, strict=True))]
    )
    return list(filter(any, members))[:_MOST_GRAPHS]


def _sampled(grids: Sequence[int]) -> Counter[tuple[bool, ...]]:
    """How often each set of them has work, over sizes that are evenly spaced on a log scale."""
    if not (dimensions := sizes.dimensions_in(grids)):
        return Counter()
    count = min(int(_MOST_SAMPLES ** (1 / len(dimensions))), _MOST_PER_DIMENSION)
    axes = (
        [each.low, *map(each.nearest, np.geomspace(max(each.low, 1), each.high, max(count - 1, 0)))]
        for each in dimensions
    )
    columns = zip(dimensions, np.meshgrid(*axes), strict=True)
    points = {each.index: column.ravel() for each, column in columns}
    return Counter(zip(*((sizes.evaluated(n, points) > 0).tolist() for n in grids), strict=True))
