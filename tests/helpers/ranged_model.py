"""A small model with two ranges, a pattern and a list, for the runtime's tests."""

import numpy as np
from onnx_text import parse

# `past` may be 0, and `n` must be even.
_TEXT = """
    g (float[batch, past, 4] old, float[batch, n, 4] x, float[batch, n, 4] z, float[4] bias)
        => (float[batch, ?, 4] joined, float[batch, ?, 8] pairs, float[4] doubled)
    <int64[3] in_pairs = {0, -1, 8}> {
        a = Add(x, bias)  b = Softmax(a)  c = Mul(b, z)  d = Softmax(c)  e = Add(d, b)
        joined = Concat<axis = 1>(old, e)
        f = Reshape(e, in_pairs)  pairs = Softmax(f)
        doubled = Add(bias, bias)
    }
"""
DIM = {"batch": [1, 2], "past": "0..5", "n": "1..64@8"}


def ranged_model():
    return parse(_TEXT)


def ranged_feeds(batch, past, n):
    """As c/use_ranges.c fills them."""
    shapes = {"old": (batch, past, 4), "x": (batch, n, 4), "z": (batch, n, 4), "bias": (4,)}
    return {
        name: (np.arange(np.prod(shape), dtype=np.float32) % 7).reshape(shape)
        for name, shape in shapes.items()
    }
