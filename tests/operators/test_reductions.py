"""Reductions and matmuls, against float64 numpy."""

import numpy as np
import pytest
from numerics import BFLOAT16, FLOATS, Cases, close_in, within

from packager import PackagerError

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

REDUCTIONS = {
    "ReduceSum": np.sum,
    "ReduceProd": np.prod,
    "ReduceMean": lambda x, **over: x.sum(**over) / np.ones_like(x).sum(**over),
    "ReduceMax": lambda x, **over: x.max(**over, initial=-np.inf),
    "ReduceMin": lambda x, **over: x.min(**over, initial=np.inf),
    "ReduceL1": lambda x, **over: abs(x).sum(**over),
    "ReduceL2": lambda x, **over: np.sqrt((x * x).sum(**over)),
    "ReduceSumSquare": lambda x, **over: (x * x).sum(**over),
    "ReduceLogSum": lambda x, **over: np.log(x.sum(**over)),
    "ReduceLogSumExp": lambda x, **over: np.log(np.exp(x).sum(**over)),
}


def add_reductions(cases, x, axes, keepdims, ops=REDUCTIONS, compare=None):
    for op in ops:
        expected = REDUCTIONS[op](x.astype(np.float64), axis=axes, keepdims=bool(keepdims))
        cases.add(
            op,
            x,
            *([] if axes is None else [cases.net.ints(*axes)]),
            expected=expected if x.dtype.kind not in "iu" else np.asarray(expected).astype(x.dtype),
            compare=compare or close_in(x.dtype),
            keepdims=keepdims,
            noop_with_empty_axes=int(axes == ()),
        )


@pytest.mark.parametrize("folded", [False, True])
@pytest.mark.parametrize(
    ("dtype", "shape", "axes", "keepdims"),
    [
        (np.float32, (3, 5, 37), (-1,), 1),
        (np.float32, (3, 5, 19), (1, 0), 0),
        (np.float64, (3, 2, 5), (0, 2), 1),
        (np.float16, (3, 21), None, 0),
        (BFLOAT16, (7, 18), (0,), 0),
        (np.float32, (3, 5), (), 0),
        (np.float32, (), None, 1),
        (np.float32, (2, 0, 3), (1,), 1),
        (np.float32, (2, 0, 3), (2,), 0),
    ],
)
def test_reductions_of_floats(dtype, shape, axes, keepdims, folded):
    cases = Cases(folded)
    add_reductions(
        cases, np.asarray(cases.rng.uniform(0.5, 1.5, shape)).astype(dtype), axes, keepdims
    )
    cases.check()


@pytest.mark.parametrize("dtype", [np.int32, np.uint64])
def test_reductions_of_integers(dtype):
    cases = Cases()
    x = cases.rng.integers(-3 if dtype is np.int32 else 1, 5, (19, 9)).astype(dtype)
    add_reductions(cases, x, (1,), 0, [op for op in REDUCTIONS if "Log" not in op], within(0))
    large = np.full((2, 20), 2**31 - 1, dtype)
    add_reductions(cases, large, (1,), 0, ["ReduceMean"], within(0))
    cases.check()


@pytest.mark.parametrize("folded", [False, True])
def test_extremes_of_small_types(folded):
    cases = Cases(folded)
    flags = cases.rng.random((21, 19)) < 0.05
    for x in (flags, ~flags, cases.rng.integers(0, 256, (21, 19), np.uint8)):
        for axis in (0, 1):
            cases.add("ReduceMax", x, cases.net.ints(axis), keepdims=0, expected=x.max(axis))
            cases.add("ReduceMin", x, cases.net.ints(axis), keepdims=0, expected=x.min(axis))
    cases.add("ReduceMax", np.zeros(0, np.int8), keepdims=0, expected=np.int8(-128))
    cases.add("ReduceMin", np.zeros(0, bool), keepdims=0, expected=np.True_)
    cases.check()


def test_long_sums_stay_accurate():
    """Summed one after another in float32, these would be off by a part in a thousand."""
    cases = Cases()
    x = np.full((300_000, 5), 0.1, np.float32)
    for axes in ((0,), None):
        add_reductions(cases, x, axes, 0, ["ReduceSum", "ReduceMean", "ReduceL2"])
    add_reductions(cases, x.astype(np.float16), (0,), 0, ["ReduceMean"])
    cases.check()


def test_nan_and_infinity_pass_through_reductions():
    cases = Cases()
    x = cases.net.randn(6, 41)
    x[0, 0], x[1, 40], x[2, 7], x[3], x[4, 20] = np.nan, np.nan, np.inf, -np.inf, 600
    ops = ["ReduceMax", "ReduceMin", "ReduceSum", "ReduceLogSumExp"]
    add_reductions(cases, x, (1,), 0, ops)
    add_reductions(cases, x.T.copy(), (0,), 0, ops)
    cases.check()


@pytest.mark.parametrize("folded", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_arg_max_and_min_break_ties_as_asked(dtype, folded):
    cases = Cases(folded)
    x = cases.rng.integers(0, 4, (19, 1, 70)).astype(dtype)
    if dtype is np.float32:
        x[3, 0, 5], x[3, 0, 66], x[4], x[5] = np.nan, np.nan, -np.inf, np.inf
    for op, find in (("ArgMax", np.argmax), ("ArgMin", np.argmin)):
        for axis in (0, 1, -1):
            cases.add(op, x, axis=axis, keepdims=0, expected=find(x, axis))
            last = x.shape[axis] - 1 - find(np.flip(x, axis), axis, keepdims=True)
            cases.add(op, x, axis=axis, select_last_index=1, expected=last)
    cases.check()


def test_arg_max_of_nothing_is_refused():
    cases = Cases()
    cases.add("ArgMax", np.zeros((2, 0), np.float32), axis=1)
    with pytest.raises(PackagerError, match=r"axis 1 of float32\[2, 0\] is empty"):
        cases.check()


def test_axes_as_attributes_and_global_pools_agree_with_onnxruntime():
    cases = Cases()
    x = abs(cases.net.randn(2, 5, 3, 7))
    for op in REDUCTIONS:
        cases.add(op, x, axes=[-1, 1], keepdims=0, compare=within(1e-5))
    cases.add("GlobalMaxPool", x)
    cases.add("GlobalAveragePool", x, compare=within(1e-6))
    for p in (1, 2, 3):
        cases.add("GlobalLpPool", x - 1, p=p, compare=within(1e-6))
    cases.check(opset=11)


MATMUL_SHAPES = [
    ((7,), (7,)),
    ((7,), (2, 7, 19)),
    ((2, 5, 7), (7,)),
    ((2, 1, 5, 7), (3, 7, 19)),
    ((5, 0), (0, 19)),
    ((0, 7), (7, 19)),
    ((5, 7), (7, 0)),
]


@pytest.mark.parametrize("dtype", [*FLOATS, np.int32, np.int64, np.uint32, np.uint64])
def test_matmuls_of_every_type_and_rank(dtype):
    """Small whole numbers, so that every type holds the results exactly."""
    cases = Cases()

    def whole(*shape):
        return cases.rng.integers(0, 4, shape)

    for shapes in MATMUL_SHAPES:
        a, b = (whole(*shape) for shape in shapes)
        expected = np.asarray(a @ b).astype(dtype)
        cases.add("MatMul", a.astype(dtype), b.astype(dtype), expected=expected)
        if dtype is np.float32:
            cases.add("MatMul", a.astype(dtype), cases.net.const(b), expected=expected)
    for depth in (7, 0):
        a, b, c = whole(depth, 5), whole(19, depth), whole(5, 1)
        operands = a.astype(dtype), cases.net.const(b, dtype), c.astype(dtype)
        expected = (2 * a.T @ b.T + 3 * c).astype(dtype)
        cases.add("Gemm", *operands, transA=1, transB=1, alpha=2.0, beta=3.0, expected=expected)
    cases.check()


@pytest.mark.parametrize("shape", [(7,), (2, 5, 7), (2, 3, 5, 7)])
def test_gemm_of_vectors_and_batches(shape):
    cases = Cases()
    a, b, c = cases.net.randn(*shape), cases.net.randn(7, 19), cases.net.randn(19)
    common = {"expected": a.astype(np.float64) @ b + c, "compare": close_in(np.float32)}
    cases.add("Gemm", a, b, c, **common)
    cases.add("Gemm", a, cases.net.const(b.T), c, transB=1, **common)
    turned = a.swapaxes(-1, -2).copy() if a.ndim > 1 else a
    cases.add("Gemm", turned, cases.net.const(b), c, transA=1, **common)
    result = cases.check(opset=29)
    assert (set(result.algorithms) == {"generic"}) == (len(shape) == 1)
