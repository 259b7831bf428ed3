"""Gathers, scatters, running totals, TopK, Det and Einsum."""

import ml_dtypes
import numpy as np
import pytest
from support import run
from sweep import SEEDS, Sweep

from packager import PackagerError

NUMBERS = ("float32", "float64", "float16", ml_dtypes.bfloat16, "int8", "uint16", "int32", "int64")


def values(g, shape, dtype):
    """Small whole numbers, which every type holds exactly."""
    low = 0 if np.dtype(dtype).kind in "ub" else -4
    return np.asarray(g.rng.integers(low, 2 if dtype == "bool" else 5, shape)).astype(dtype)


def indices(g, extent, shape):
    return np.asarray(g.rng.integers(-extent, extent, shape), g.pick("int32", "int64"))


def some_shape(g, lowest_rank=1):
    return [g.pick(1, 2, 3, 5, 19) for _ in range(g.between(lowest_rank, 3))]


@pytest.mark.parametrize("seed", SEEDS)
def test_gathers(seed):
    g = Sweep(seed)
    for dtype in (*NUMBERS, "bool"):
        x = values(g, some_shape(g), dtype)
        data, axis = g.fed(x), g.between(-x.ndim, x.ndim - 1)
        picks = indices(g, x.shape[axis], g.pick((), (0,), (21,), (2, 3)))
        g.case("Gather", data, g.fed(picks), axis=axis, expect=np.take(x, picks, axis))
        shape = list(x.shape)
        shape[axis] = g.between(1, 20)
        picks = indices(g, x.shape[axis], shape)
        expected = np.take_along_axis(x, picks, axis)
        g.case("GatherElements", data, g.fed(picks), axis=axis, expect=expected)
    for batch_dims, depth in ((0, 1), (0, 3), (1, 1), (1, 2)):
        shape = (3, 4, 18)
        parts = [indices(g, n, (3, 5)) for n in shape[batch_dims:][:depth]]
        tuples = g.fed(np.stack(parts, -1).astype(np.int64))
        g.case("GatherND", g.floats(*shape), tuples, batch_dims=batch_dims)
    g.verify()


def test_masks_and_reversal():
    g = Sweep()
    classes = g.fed(np.array([[0, -1, 5], [-7, 2, 9]]))
    for axis in (0, 1, -1):
        g.case("OneHot", classes, g.const(6, np.int64), g.floats(2), axis=axis)
    for upper, k in ((1, 0), (0, -2), (1, 40), (0, 3)):
        g.case("Trilu", g.floats(2, 5, 19), g.fed(k), upper=upper)
    lengths = g.fed([4, 1, 3])
    g.case("ReverseSequence", g.floats(4, 3, 18), lengths)
    g.case("ReverseSequence", g.floats(3, 4), lengths, batch_axis=0, time_axis=1)
    g.verify()


def test_tensor_scatter():
    g = Sweep(opset=24)
    cache, update = g.randn(2, 3, 5, 4), g.randn(2, 3, 2, 4)
    for mode, starts in (("linear", [3, 0]), ("circular", [4, 12])):
        expected = cache.copy()
        for n, start in enumerate(starts):
            expected[n][:, (start + np.arange(2)) % 5] = update[n]
        inputs = map(g.fed, (cache, update, starts))
        g.case("TensorScatter", *inputs, mode=mode, expect=expected)
    g.verify()


def scattered(x, where, updates, reduction):
    result = x.astype(np.float64)
    if reduction == "none":
        result[where] = updates  # of repeats, numpy too keeps the last
        return result.astype(x.dtype)
    combine = {"mul": np.multiply, "max": np.maximum, "min": np.minimum}.get(reduction, np.add)
    combine.at(result, where, updates.astype(np.float64))
    if reduction == "mean":
        counts = np.ones(x.shape)
        np.add.at(counts, where, 1)
        result = result // counts if x.dtype.kind in "iu" else result / counts
    return result.astype(x.dtype)


def add_scatter_elements(g, x, axis, shape, reduction):
    picks, updates = indices(g, x.shape[axis], shape), values(g, shape, x.dtype)
    where = list(np.indices(shape))
    where[axis] = picks
    expected = scattered(x, tuple(where), updates, reduction)
    inputs = map(g.fed, (x, picks, updates))
    g.case("ScatterElements", *inputs, axis=axis, reduction=reduction, expect=expected)


def add_scatter_nd(g, x, depth, rows, reduction):
    where = tuple(indices(g, extent, rows) for extent in x.shape[:depth])
    updates = values(g, (*rows, *x.shape[depth:]), x.dtype)
    expected = scattered(x, where, updates, reduction)
    inputs = map(g.fed, (x, np.stack(where, -1), updates))
    g.case("ScatterND", *inputs, reduction=reduction, expect=expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_scatters(seed):
    g = Sweep(seed, opset=29)
    for reduction in ("none", "add", "mul", "max", "min", "mean") * 2:
        x = values(g, some_shape(g), g.pick(*NUMBERS, *["bool"] * (reduction != "mean")))
        axis = g.between(-x.ndim, x.ndim - 1)
        shape = [g.pick(n, n, g.between(1, n)) for n in x.shape]
        shape[axis] = g.between(0, 2)
        add_scatter_elements(g, x, axis, shape, reduction)
        add_scatter_nd(g, x, g.between(1, x.ndim), g.pick((), (0,), (2,), (1, 2)), reduction)
    g.verify()


def test_a_mean_of_integers_does_not_overflow():
    g = Sweep(opset=29)
    top = np.iinfo(np.int64).max
    inputs = map(g.fed, ([top, -top], [0, 1, 0], [top - 1, 1 - top, top]))
    g.case("ScatterElements", *inputs, reduction="mean", expect=np.array([top - 1, -top]))
    g.verify()


def test_scatter_of_opset_9_and_max_unpool():
    g = Sweep(opset=9)
    g.case("Scatter", g.floats(3, 5), g.fed([[1, 4], [0, 2]]), g.floats(2, 2), axis=1)
    window = {"kernel_shape": [2, 3], "strides": [2, 3]}
    peaks = g.op("MaxPool", g.floats(2, 3, 6, 9), out=["peaks", "places"], **window)
    g.case("MaxUnpool", *peaks, **window)
    g.verify(levels=(0, 3))


def add_cumulative(g, kind, x, axis, exclusive, reverse):
    lines = np.moveaxis(x.astype(np.float64), axis, 0)[:: -1 if reverse else 1]
    combine = np.add if kind == "CumSum" else np.multiply
    totals = combine.accumulate(np.insert(lines, 0, combine.identity, axis=0))
    totals = (totals[:-1] if exclusive else totals[1:])[:: -1 if reverse else 1]
    expected = np.moveaxis(totals, 0, axis).astype(x.dtype)
    inputs = (g.fed(x), g.const(axis, np.int32))
    g.case(kind, *inputs, exclusive=exclusive, reverse=reverse, expect=expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_running_totals(seed):
    g = Sweep(seed, opset=26)
    for dtype in ("float32", "float64", "float16", "int32", "int64", "uint64"):
        x = values(g, some_shape(g), dtype)
        add_cumulative(g, "CumSum", x, g.between(-x.ndim, x.ndim - 1), *g.between(0, 1, 2))
        add_cumulative(g, "CumProd", values(g, (4, 5), dtype), *g.between(0, 1, 3))
    add_cumulative(g, "CumSum", np.ones(3000, np.float16), 0, 0, 0)  # 2048 + 1 is no float16
    add_cumulative(g, "CumSum", np.ones((0, 3), np.float32), 0, 0, 0)
    g.verify()


def add_top_k(g, x, k, axis, largest):
    keys = np.nan_to_num(x.astype(np.float64), nan=np.inf)
    order = np.argsort(-keys if largest else keys, axis, kind="stable").take(range(k), axis)
    expected = [np.take_along_axis(x, order, axis), order]
    g.case("TopK", g.fed(x), g.ints(k), axis=axis, largest=largest, outputs=2, expect=expected)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
def test_top_k(seed):
    g = Sweep(seed, opset=24)
    for dtype in NUMBERS:
        x = values(g, some_shape(g), dtype)
        axis = g.between(-x.ndim, x.ndim - 1)
        add_top_k(g, x, g.between(0, x.shape[axis]), axis, g.between(0, 1))
    odd = np.array([1, np.nan, -np.inf, np.inf, np.nan, 0, -0.0], np.float32)
    add_top_k(g, odd, 7, 0, largest=1)
    add_top_k(g, odd, 6, 0, largest=0)
    add_top_k(g, g.randn(300_000), 150_001, 0, largest=1)  # too long for a quadratic method
    g.verify()


def test_top_k_with_an_attribute():
    g = Sweep(opset=9)
    g.case("TopK", g.floats(3, 20), k=4, outputs=2)
    g.verify()


def test_det():
    g = Sweep()
    singular, swapped = np.ones((3, 3)), np.eye(4)[[1, 0, 2, 3]]
    with_nan = np.array([[0, 1], [np.nan, 1]])
    for x in (g.randn(2, 3, 5, 5), g.randn(19, 19), g.randn(4, 1, 1), singular, swapped):
        expected = np.asarray(np.linalg.det(x.astype(np.float64)), x.dtype)
        g.case("Det", g.fed(x), expect=expected)
    g.case("Det", g.fed(with_nan), expect=np.array(np.nan))
    g.case("Det", g.floats(2, 0, 0), expect=np.ones(2, np.float32))
    g.verify()


def test_results_do_not_depend_on_how_the_work_is_split():
    """Large enough for many tasks, with extents that leave a smaller last one."""
    g = Sweep(opset=29)
    x = g.randn(3, 101, 1009)
    for reduction in ("none", "add", "mean"):
        add_scatter_nd(g, x, 2, (200,), reduction)
    add_scatter_elements(g, x, 2, (3, 101, 500), "add")
    add_cumulative(g, "CumSum", x, 1, 0, 1)
    add_cumulative(g, "CumSum", x, 2, 1, 0)
    add_top_k(g, x, 5, 1, largest=1)
    g.verify(folded=False)
    g.verify_threads_agree()


def add_einsum(g, equation, *shapes, dtype="float32"):
    operands = [values(g, shape, dtype) for shape in shapes]
    expected = np.einsum(equation, *(x.astype(np.float64) for x in operands))
    g.case("Einsum", *map(g.fed, operands), equation=equation, expect=np.array(expected, dtype))


def test_einsum():
    g = Sweep()
    add_einsum(g, "ii", (4, 4))
    add_einsum(g, "...ii->...i", (2, 3, 3))
    add_einsum(g, "bA", (2, 3))
    add_einsum(g, ",->", (), ())
    add_einsum(g, "i, j", (3,), (4,), dtype="int64")
    add_einsum(g, "bi,bi->b", (3, 20), (3, 20), dtype="float16")
    add_einsum(g, "a...j,j...k", (2, 1, 3, 5), (5, 4, 1, 6))
    add_einsum(g, "...ij,...jk->k...i", (3, 2, 5), (2, 1, 5, 4), dtype="float64")
    add_einsum(g, "iij,jkl->ki", (3, 3, 4), (4, 2, 5), dtype="int32")
    add_einsum(g, "ij,jk->ik", (3, 1), (4, 2))
    add_einsum(g, "ij,jk->ik", (3, 0), (0, 2))
    add_einsum(g, "ab,cd,bc,da,e->e", (2, 3), (4, 5), (3, 4), (5, 2), (2,))
    g.verify(levels=(0, 3))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_einsums(seed):
    g = Sweep(seed)
    for _ in range(6):
        extents = dict(zip("abcde", g.between(1, 4, 5), strict=True))
        terms = ["".join(g.rng.choice(list(extents), n)) for n in g.between(0, 4, g.between(1, 4))]
        used = sorted(set("".join(terms)))
        output = "".join(g.rng.permutation(used)[: g.between(0, len(used))])
        add_einsum(g, f"{','.join(terms)}->{output}", *([extents[c] for c in t] for t in terms))
    g.verify()


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bqhd,bkhd->bhqk", [(2, 9, 3, 16), (2, 11, 3, 16)]),
        ("ij,kl,jk,lm->im", [(8, 9), (10, 11), (9, 10), (11, 12)]),
    ],
)
def test_contractions_are_matmuls(equation, shapes):
    g = Sweep()
    add_einsum(g, equation, *shapes)
    assert g.verify(folded=False).algorithms.count("dense") == len(shapes) - 1


@pytest.mark.parametrize(
    ("equation", "reason"),
    [
        ("ij,jk->ik", "needs 2 inputs"),
        ("ijk", "does not fit 2 axes"),
        ("ii", "not square"),
        ("ij->ii", "repeats a letter"),
        ("i.j", "is no term"),
    ],
)
def test_a_faulty_equation_is_refused(equation, reason):
    g = Sweep()
    g.case("Einsum", g.floats(2, 3), equation=equation)
    with pytest.raises(PackagerError, match=reason):
        run(g.whole(), g.feeds)


@pytest.mark.parametrize("level", [0, 3])
def test_a_shape_may_come_through_routines(level):
    g = Sweep()
    sums = g.op("CumSum", g.ints(1, 1, 1), g.const(0, np.int64))
    shape = g.op("ScatterND", sums, g.const([[0]], np.int64), g.ints(4))
    largest, _ = g.op("TopK", shape, g.ints(3), out=["largest", "order"])
    x = g.randn(24)
    g.case("Reshape", g.fed(x), largest, expect=x.reshape(4, 3, 2))
    g.verify(levels=[level], folded=False)


def test_tf_idf():
    g = Sweep()
    tokens = g.fed(g.rng.integers(0, 4, (3, 25)))
    pool = {
        "pool_int64s": [1, 3, 0, 1, 2, 2, 3, 0, 1, 2, 3],
        "ngram_counts": [0, 2, 8],
        "ngram_indexes": [5, 0, 1, 4, 3, 2],
        "weights": [0.5, 1.0, 2.0, 3.0, 4.0, 5.0],
    }
    for mode, low, high, skips in (("TF", 1, 3, 2), ("IDF", 2, 3, 0), ("TFIDF", 1, 2, 30)):
        attrs = {"min_gram_length": low, "max_gram_length": high, "max_skip_count": skips}
        g.case("TfIdfVectorizer", tokens, mode=mode, **attrs, **pool)
    g.verify()
