"""Counts of n-grams in sequences of integers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from packager.ir.dtype import DType
from packager.ir.sizes import minimum
from packager.kernel import expr as e
from packager.kernel.access import guard, reduce
from packager.kernel.expr import Expr
from packager.topi.registry import Kind, operator
from packager.topi.tensor import Tensor, compute, require, require_one_of, require_tabled, table


def _pooled(pool: Sequence[int], starts: Sequence[int]) -> list[Sequence[int]]:
    """The pool holds all its 1-grams, then all its 2-grams, and so on."""
    grams: list[Sequence[int]] = []
    for size, (start, stop) in enumerate(zip(starts, (*starts[1:], len(pool)), strict=True), 1):
        require(
            0 <= start <= stop <= len(pool) and (stop - start) % size == 0,
            "its ngram_counts do not fit its pool",
        )
        grams += [pool[first : first + size] for first in range(start, stop, size)]
    return grams


@operator("TfIdfVectorizer", kind=Kind.STENCIL)
def tf_idf_vectorizer(
    x: Tensor,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int],
    weights: Sequence[float] = (),
) -> Tensor:
    require_one_of("mode", mode, ("TF", "IDF", "TFIDF"))
    require(x.dtype.is_integer and x.rank in (1, 2), f"the input {x.type} is no rows of integers")
    require(
        0 < min_gram_length <= max_gram_length and max_skip_count >= 0 and ngram_counts,
        "its gram lengths must be positive and in order, and its max_skip_count not negative",
    )
    grams = _pooled(pool_int64s, ngram_counts)
    require(
        grams and len(grams) == len(ngram_indexes) and min(ngram_indexes) >= 0,
        "it needs one of its ngram_indexes for each n-gram in its pool",
    )
    columns, length = max(ngram_indexes) + 1, x.shape[-1]
    require(not weights or len(weights) == len(grams), "it needs one weight for each n-gram")
    counted = defaultdict(list)
    for column, gram in zip(ngram_indexes, grams, strict=True):
        if min_gram_length <= len(gram) <= max_gram_length:
            counted[column].append(gram)
    most, longest = max(map(len, counted.values()), default=0), len(ngram_counts)
    require_tabled(max(most, 1) * longest * columns)
    items, lengths = (
        np.zeros((most, longest, columns), np.int64),
        np.zeros((most, columns), np.int32),
    )
    for column, own in counted.items():
        for n, gram in enumerate(own):
            items[n, : len(gram), column], lengths[n, column] = gram, len(gram)
    wanted, sizes = table(items), table(lengths)
    by_column = np.ones(columns, np.float32)
    by_column[list(ngram_indexes)] = weights or 1
    factors = table(by_column)

    def element(*i: Expr) -> Expr:
        def occurrence(n: Expr, skip: Expr, start: Expr) -> Expr:
            def agrees(item: int) -> Expr:
                at = start + item * (skip + 1)
                same = e.equal(e.cast(x[*i[:-1], at], DType.INT64), wanted[n, item, i[-1]])
                return (size <= item) | guard(at < length, same, False)

            size = sizes[n, i[-1]]
            is_new = (size > 1) | (e.equal(size, 1) & e.equal(skip, 0))  # a 1-gram skips nothing
            return e.cast(is_new & e.all_of(map(agrees, range(longest))), DType.FLOAT32)

        count = reduce("sum", [most, minimum(max_skip_count, length) + 1, length], occurrence)
        if mode == "TF":
            return count
        return (e.minimum(count, 1) if mode == "IDF" else count) * factors[i[-1]]

    return compute((*x.shape[:-1], columns), DType.FLOAT32, element)
