"""Our own maths functions, against numpy's in extended precision."""

import math
from fractions import Fraction

import numpy as np
import pytest
from functions import FUNCTIONS, arguments, extended, on_doubles, sigmoid, softplus, within_ulps
from numerics import BFLOAT16, Cases, all_pairs, special_values
from support import RUNNABLE_TARGETS, Net, check, run

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


# x times a gate between 0 and 1, so the error is measured in units of x's last place.
GATED = [
    ("Gelu", {}, on_doubles(lambda x: math.erfc(-x / math.sqrt(2)) / 2)),
    (
        "Gelu",
        {"approximate": "tanh"},
        lambda x: (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    ),
    ("Swish", {"alpha": 1.5}, lambda x: sigmoid(1.5 * x)),
    ("Mish", {}, lambda x: np.tanh(softplus(x))),
]
FOLDED = "folded"


def check_on(cases, where):
    cases.check(opset=29, **({} if where == FOLDED else {"target": where}))


EVERYWHERE = [
    (dtype, where) for dtype in (np.float32, np.float64) for where in (*RUNNABLE_TARGETS, FOLDED)
]


@pytest.mark.parametrize(
    ("dtype", "where"), [*EVERYWHERE, (np.float16, "x86-64-v2"), (BFLOAT16, "host")]
)
def test_functions_are_right_to_a_few_ulp(dtype, where):
    cases = Cases(folded=where == FOLDED)
    x = arguments(cases.rng, dtype)
    for op, function in FUNCTIONS.items():
        cases.add(op, x, expected=function(extended(x)), compare=within_ulps(dtype, 4))
    x = x[~(x == -np.inf)]  # times a gate of zero
    for op, attrs, gate in GATED:
        expected = extended(x) * gate(extended(x))
        compare = within_ulps(dtype, 4, extended(x))
        cases.add(op, x, expected=expected, compare=compare, **attrs)
    check_on(cases, where)


def test_a_ratio_of_subnormal_exponentials(device):
    net = Net()
    powers = net.op("Exp", net.input("x", np.float32([-88, -89, -90])))
    y = net.op("Div", powers, net.op("ReduceSum", powers))
    actual = run(net.model(y), net.feeds, **device).outputs[y]
    np.testing.assert_allclose(actual, np.exp([0, -1, -2]) / np.exp([0, -1, -2]).sum(), 1e-5)


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
def test_x_times_its_sigmoid_takes_the_short_way_and_stays_right(target, tmp_path):
    net = Net()
    x = arguments(net.rng, np.float32)
    y = net.op("Mul", net.op("Sigmoid", net.input("x", x)), "x")
    actual = run(net.model(y), net.feeds, target=target, dump_ir=tmp_path).outputs[y]

    expected = extended(x) * sigmoid(extended(x))
    within_ulps(np.float32, 4, extended(x))(actual, expected)
    # Small results keep their digits too, but for what one more rounding of x would do.
    normal = np.isfinite(x) & (x > -87) & (abs(x) > 1e-30)
    allowed = (4 + np.maximum(-x[normal], 0)) * np.finfo(np.float32).eps
    assert (abs(actual[normal] / expected[normal] - 1) <= allowed).all()
    assert not actual[np.isfinite(x) & (x < -89)].any()
    text = "".join(path.read_text() for path in tmp_path.rglob("*.ll"))
    assert "fdiv" not in text if target == "x86-64-v4" else " fmul " not in text


@pytest.mark.parametrize(("dtype", "where"), EVERYWHERE)
def test_pow_and_mod_over_the_whole_range(dtype, where):
    cases = Cases(folded=where == FOLDED)
    x = arguments(cases.rng, dtype)
    in_range = cases.rng.uniform(-1, 1, x.size) * np.log(np.finfo(dtype).max) / np.log(abs(x))
    first, second = all_pairs(special_values(dtype))
    a = np.concatenate([first, x, x, x])
    b = np.concatenate([second, cases.rng.permutation(x), in_range, in_range.round()]).astype(dtype)
    cases.add("Pow", a, b, expected=extended(a) ** b, compare=within_ulps(dtype, 2))
    cases.add("Mod", a, b, fmod=1, expected=np.fmod(a, b))
    cases.add("Mod", a, b, expected=np.mod(a, b))
    check_on(cases, where)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
def test_pow_by_constants(dtype):
    cases = Cases()
    x = arguments(cases.rng, dtype)
    for exponent in (0, 1, 2, 3, 4, -1, -2, -4, -3.75, -1.5, 0.25, 0.5, -0.5, 0.75, 1.5, 7, 0.3):
        y = np.array(exponent, dtype)
        expected = extended(x) ** np.full(x.shape, extended(y))
        cases.add(
            "Pow", x, cases.net.const(y, dtype), expected=expected, compare=within_ulps(dtype, 4)
        )
    cases.check()


def test_a_square_is_one_multiplication(tmp_path):
    cases = Cases()
    x = cases.net.randn(64)
    cases.add("Pow", x, cases.net.const(2), expected=x * x)
    cases.check(dump_ir=tmp_path)
    text = "".join(path.read_text() for path in tmp_path.rglob("*.ll"))
    assert text.count("fmul") == 1
    assert "double" not in text


@pytest.mark.parametrize("folded", [False, True])
def test_powers_of_integers_are_exact(folded):
    cases = Cases(folded)
    pairs = [(b, n) for b in range(-9, 10) for n in (*range(20), -1, -2, -3) if b or n >= 0]
    pairs += [(2, 62), (-2, 63), (3, 39), (1, 1000), (-1, 1000), (-1, 1001), (0, 64), (-1, -65)]
    bases, exponents = np.array(pairs, np.int64).T.copy()
    expected = np.array([int(Fraction(b) ** n) for b, n in pairs], np.int64)
    cases.add("Pow", bases, exponents, expected=expected)
    cases.add("Pow", bases, exponents.astype(np.float32), expected=expected)
    roots = np.arange(3000, dtype=np.int32)
    cases.add("Pow", roots * roots, np.array(0.5, np.float32), expected=roots)
    cases.add("Pow", roots * roots + 1 + roots, np.array(0.5), expected=roots + (roots == 0))
    twos, counts = np.full(20, -2, np.float32), np.arange(20, dtype=np.uint8)
    cases.add("Pow", twos, counts, expected=np.ldexp((-1.0) ** counts, counts).astype(np.float32))
    cases.check()


@pytest.mark.parametrize("target", [RUNNABLE_TARGETS[0], "host"])
def test_functions_run_in_the_epilogue_of_a_matmul(target):
    net = Net()
    x = net.input("x", net.randn(11, 24))
    others = {"Gelu": [], "Tanh": [], "Erf": [], "Sin": [], "Pow": [net.const(5)]}
    outputs = [
        net.op(op, net.op("MatMul", x, net.weight(24, 37)), *rest) for op, rest in others.items()
    ]
    result = check(net.model(*outputs, opset=20), net.feeds, 1e-5, target=target)
    assert result.kernels == [["MatMul", op] for op in others]
    assert "generic" not in result.algorithms
