"""The maths functions in extended precision, hard arguments for them, and errors in ulp."""

import math

import ml_dtypes
import numpy as np
from numerics import assert_same, random_bits, special_values


def on_doubles(function):
    return lambda x: np.array([function(v) for v in x.astype(np.float64)], np.longdouble)


def softplus(x):
    return np.logaddexp(x, 0)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


FUNCTIONS = {
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Log": np.log,
    "Log1p": np.log1p,
    "Erf": on_doubles(math.erf),
    "Sigmoid": sigmoid,
    "Softplus": softplus,
    "Softsign": lambda x: x / (1 + abs(x)),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Sin": np.sin,
    "Cos": np.cos,
    "Tan": np.tan,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Atan": np.arctan,
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Tanh": np.tanh,
    "Asinh": np.arcsinh,
    "Acosh": np.arccosh,
    "Atanh": np.arctanh,
}


def within_ulps(dtype, ulps, scale=None):
    """A subnormal's unit in the last place is the smallest subnormal."""
    info = ml_dtypes.finfo(dtype)
    if info.bits == 16:
        ulps = 0.51

    def compare(actual, expected):
        assert actual.dtype == dtype
        rounded = expected.astype(np.float64).astype(dtype)
        exact = (expected == 0) & (actual == 0) | ~np.isfinite(rounded)
        signed = exact if scale is None else exact & ((scale == 0) | ~np.isfinite(scale))
        assert_same(actual[signed], rounded[signed])
        size = abs(expected if scale is None else scale)
        unit = np.ldexp(np.longdouble(float(info.eps)), np.frexp(size)[1] - 1) * (size > 0)
        error = abs(actual.astype(np.float64) - expected)
        wrong = ~exact & ~(error <= ulps * np.maximum(unit, float(info.smallest_subnormal)))
        assert not wrong.any(), (np.flatnonzero(wrong)[:5], actual[wrong][:5], expected[wrong][:5])

    return compare


def arguments(rng, dtype):
    if np.dtype(dtype).itemsize == 2:
        return np.arange(1 << 16, dtype=np.uint16).view(dtype)
    overflow = math.log(np.finfo(dtype).max)
    near_one = 1 + np.ldexp(rng.uniform(-1, 1, 200), rng.integers(-50, 0, 200))
    parts = [
        special_values(dtype),
        random_bits(rng, dtype, 3000),
        *(rng.uniform(-end, end, 1500) for end in (1, 3, 10, overflow + 1)),
        rng.uniform(overflow - 1, overflow + 1, 200),
        rng.uniform(math.log(np.finfo(dtype).smallest_subnormal) - 2, 2 - overflow, 400),
        np.arange(1, 400) * (np.pi / 2),
        [16367173 * 2.0**72, 6381956970095103 * 2.0**797],  # very near multiples of π / 2
        near_one,
        -near_one,
    ]
    return np.concatenate([np.asarray(part).astype(dtype) for part in parts])


def extended(x):
    return x.astype(np.float64).astype(np.longdouble)
