"""Arithmetic, logic and casts on the awkward values of every element type."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from numerics import (
    BFLOAT16,
    FLOATS,
    INTEGERS,
    Cases,
    all_pairs,
    number_of,
    random_bits,
    special_values,
    within,
)

from packager import PackagerError

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

COMPARISONS = {
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
}
ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}
slow = pytest.mark.slow
PLACES = [
    pytest.param(False, "x86-64-v2", id="v2"),
    pytest.param(False, "host", id="host", marks=slow),
    pytest.param(True, "host", id="folded"),
]


def wrapped(values, dtype):
    return np.array([value % 2**64 for value in values], np.uint64).astype(dtype)


def by_python(function, a, b):
    return wrapped(map(function, a.tolist(), b.tolist()), a.dtype)


def truncated_quotient(a, b):
    return int(Fraction(a, b))


@pytest.mark.parametrize(("folded", "target"), PLACES)
@pytest.mark.parametrize(
    "dtype",
    [*INTEGERS[:2], *(pytest.param(t, marks=slow) for t in INTEGERS[2:6]), *INTEGERS[6:]],
)
def test_integers(dtype, folded, target):
    """The lowest number over -1 wraps."""
    cases = Cases(folded)
    a, b = all_pairs(special_values(dtype))
    bitwise = {
        "BitwiseAnd": np.bitwise_and,
        "BitwiseOr": np.bitwise_or,
        "BitwiseXor": np.bitwise_xor,
    }
    extremes = {"Max": np.maximum, "Min": np.minimum}
    for op, function in {**COMPARISONS, **ARITHMETIC, **bitwise, **extremes}.items():
        cases.add(op, a, b, expected=function(a, b))
    for op, function in {"Abs": np.abs, "Sign": np.sign, "BitwiseNot": np.invert}.items():
        cases.add(op, a, expected=function(a))
    if np.iinfo(dtype).min:
        cases.add("Neg", a, expected=-a)
    n, d = a[b != 0], b[b != 0]
    cases.add("Div", n, d, expected=by_python(truncated_quotient, n, d))
    cases.add("Mod", n, d, expected=by_python(int.__mod__, n, d))
    remainders = by_python(lambda x, y: x - truncated_quotient(x, y) * y, n, d)
    cases.add("Mod", n, d, fmod=1, expected=remainders)
    width = np.iinfo(dtype).bits
    counts = np.where(b == 3, dtype(width), np.where(b == 2, dtype(width - 1), b))
    for direction, shift in (("LEFT", int.__lshift__), ("RIGHT", int.__rshift__)):
        expected = by_python(shift, a, np.where((counts < 0) | (counts > width), width, counts))
        cases.add("BitShift", a, counts, direction=direction, expected=expected)
    cases.check(target=target)


@pytest.mark.parametrize(("folded", "target"), PLACES)
@pytest.mark.parametrize("dtype", FLOATS)
def test_floats(dtype, folded, target):
    cases = Cases(folded)
    a, b = all_pairs(special_values(dtype))
    x, y = a.astype(np.float64), b.astype(np.float64)
    for op, function in COMPARISONS.items():
        cases.add(op, a, b, expected=function(x, y))
    for op, function in {**ARITHMETIC, "Div": np.divide}.items():
        cases.add(op, a, b, expected=function(x, y).astype(dtype))
    for op, function in {"Max": np.maximum, "Min": np.minimum}.items():
        cases.add(op, a, b, expected=function(x, y).astype(dtype), compare=within(0))
    exact = {
        "Neg": np.negative,
        "Abs": np.abs,
        "Floor": np.floor,
        "Ceil": np.ceil,
        "Round": np.rint,
        "Sqrt": np.sqrt,
        "Reciprocal": np.reciprocal,
    }
    for op, function in exact.items():
        cases.add(op, a, expected=function(x).astype(dtype))
    cases.add("Sign", a, expected=np.sign(x).astype(dtype), compare=within(0))
    cases.add("Mod", a, b, fmod=1, expected=np.fmod(x, y).astype(dtype))
    cases.add("IsNaN", a, expected=np.isnan(x))
    cases.add("IsInf", a, expected=np.isinf(x))
    cases.add("IsInf", a, detect_positive=0, expected=x == -np.inf)
    cases.add("IsInf", a, detect_positive=0, detect_negative=0, expected=np.zeros(a.shape, bool))
    cases.add("Where", x < y, a, b, expected=np.where(x < y, a, b))
    cases.check(target=target)


@pytest.mark.parametrize("folded", [False, True])
def test_booleans(folded):
    cases = Cases(folded)
    a, b = cases.rng.random((3, 1, 21)) < 0.5, cases.rng.random((5, 1)) < 0.5
    for op, expected in {"And": a & b, "Or": a | b, "Xor": a ^ b, "Equal": a == b}.items():
        cases.add(op, a, b, expected=expected)
    cases.add("Not", a, expected=~a)
    cases.add("Where", b, a, ~a, expected=np.where(b, a, ~a))
    cases.add("Where", a, np.array(7), b.astype(np.int64), expected=np.where(a, 7, b))
    cases.check()


def as_integer(value, dtype):
    """Saturated to 32 or 64 signed bits, whichever hold the type, and then wrapped."""
    info = np.iinfo(np.int32 if np.iinfo(dtype).max < 2**31 else np.int64)
    highest = max(info.max, np.iinfo(dtype).max)
    return 0 if math.isnan(value) else int(min(max(value, info.min), highest))


def cast_cases(cases, source):
    x = special_values(source)
    if source in FLOATS:
        edges = [2.0**bits * m for bits in (7, 8, 15, 16, 31, 32, 63, 64) for m in (0.99, 1, 1.5)]
        x = np.concatenate([x, np.array(edges).astype(source), -np.array(edges).astype(source)])
    for dtype in (*FLOATS, *INTEGERS, np.bool_):
        if source in FLOATS and dtype in INTEGERS:
            expected = wrapped([as_integer(v, dtype) for v in x.astype(np.float64).tolist()], dtype)
        else:
            expected = (x.astype(np.float64) if BFLOAT16 in (source, dtype) else x).astype(dtype)
        cases.add("Cast", x, to=number_of(dtype), expected=expected)


@pytest.mark.parametrize(
    ("folded", "target"), [(False, "x86-64-v2"), (False, "host"), (True, "host")]
)
@pytest.mark.parametrize(
    "source",
    [
        *(np.float32, np.float64, np.uint64, np.int8, np.bool_),
        *(pytest.param(t, marks=slow) for t in (np.float16, BFLOAT16, *INTEGERS[1:-1])),
    ],
)
def test_cast_to_every_type(source, folded, target):
    cases = Cases(folded)
    cast_cases(cases, source)
    cases.check(target=target)


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_16_bit_floats_convert_exactly(dtype):
    cases = Cases()
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    wide = every.astype(np.float32)
    ties = wide[:-1] / 2 + wide[1:] / 2
    x = np.concatenate(
        [wide, ties, np.nextafter(ties, 0), random_bits(cases.rng, np.float32, 9999)]
    )
    cases.add("Cast", every, to=number_of(np.float32), expected=wide)
    cases.add("Cast", x, to=number_of(dtype), expected=x.astype(dtype))
    cases.check()


@pytest.mark.parametrize("folded", [False, True])
def test_bit_cast_keeps_every_bit(folded):
    cases = Cases(folded)
    for source, dtype in [(np.float32, np.int32), (np.float16, np.uint16), (np.uint64, np.float64)]:
        x = random_bits(cases.rng, source, 999)
        cases.add("BitCast", x, to=number_of(dtype), expected=x.view(dtype))
    cases.check()


def test_a_folded_nan_has_the_same_bits_on_every_machine():
    cases = Cases(folded=True)
    zeros = np.zeros(3, np.float32)
    quotient = cases.net.op("Div", cases.operand(zeros), cases.operand(zeros))
    cases.add(
        "BitCast", quotient, to=number_of(np.int32), expected=np.full(3, 0x7FC00000, np.int32)
    )
    cases.check()


ACTIVATIONS = [
    ("Elu", {"alpha": 0.7}),
    ("Selu", {}),
    ("Selu", {"alpha": 2.0, "gamma": 3.0}),
    ("Celu", {"alpha": 2.0}),
    ("LeakyRelu", {"alpha": 1.5}),
    ("ThresholdedRelu", {"alpha": 0.4}),
    ("Shrink", {"bias": 0.2, "lambd": 1.0}),
    ("HardSigmoid", {"alpha": 0.3, "beta": 0.4}),
    ("HardSwish", {}),
    ("Mish", {}),
    ("Gelu", {}),
    ("Gelu", {"approximate": "tanh"}),
]


@pytest.mark.parametrize("shape", [(3, 37), (), (2, 0, 3)])
def test_activations_agree_with_onnxruntime(shape):
    cases = Cases()
    x = cases.net.randn(*shape, scale=3)
    for op, attrs in ACTIVATIONS:
        cases.add(op, x, compare=within(1e-6), **attrs)
    cases.add("PRelu", x, cases.net.randn(*shape[-1:]))
    for op in ("Max", "Min", "Sum", "Mean"):
        cases.add(op, x, cases.net.randn(*shape[-1:]), cases.net.randn(), compare=within(1e-6))
    cases.check(opset=20)


def test_old_opsets_agree_with_onnxruntime():
    cases = Cases()
    x, whole = cases.net.randn(4, 9), np.arange(-9, 9, dtype=np.int32)
    cases.add("Clip", x, min=-0.5)
    cases.add("Clip", x, min=-0.5, max=0.25)
    cases.add("Shrink", whole, bias=1.5, lambd=2.5)
    cases.add("Cast", x, to=number_of(np.int64))
    cases.check(opset=9)


@pytest.mark.parametrize(
    ("op", "dtype", "attrs", "message"),
    [
        ("Gelu", np.float32, {"approximate": "fast"}, "approximate 'fast'"),
        ("BitShift", np.uint8, {"direction": "UP"}, "direction 'UP'"),
        ("BitCast", np.float32, {"to": number_of(np.int64)}, "differ in width"),
        ("Cast", np.float32, {"to": 14}, "element type 14"),
    ],
)
def test_bad_attributes_are_refused(op, dtype, attrs, message):
    cases = Cases()
    x = np.ones(3, dtype)
    cases.add(op, *[x] * (1 + (op == "BitShift")), **attrs)
    with pytest.raises(PackagerError, match=f"(?s){op} node.*{message}"):
        cases.check()


@pytest.mark.parametrize("opset", [7, 13])
def test_clip_without_a_bound_limits_infinity(opset, device):
    cases = Cases()
    for dtype in FLOATS:
        x = np.array([-np.inf, -2, 3, np.inf, np.nan], dtype)
        # The attributes of the older form have float32's limits as their defaults.
        most = ml_dtypes.finfo(np.float32 if opset < 11 and dtype is np.float64 else dtype).max
        one = cases.net.const(1, dtype)
        low, high = ([one], ["", one]) if opset >= 11 else ([], [])
        lower, upper = ({}, {}) if opset >= 11 else ({"min": 1.0}, {"max": 1.0})
        cases.add("Clip", x, expected=np.array([-most, -2, 3, most, np.nan], dtype))
        cases.add("Clip", x, *low, **lower, expected=np.array([1, 1, 3, most, np.nan], dtype))
        cases.add("Clip", x, *high, **upper, expected=np.array([-most, -2, 1, 1, np.nan], dtype))
    cases.check(opset=opset, **device)
