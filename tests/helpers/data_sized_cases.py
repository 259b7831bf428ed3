"""Models whose sizes, branches or trips depend on their data, with feeds that differ in them."""

import numpy as np
from onnx_text import parse

_RNG = np.random.default_rng(7)
MAX_SIZE = 40


def randn(*shape):
    return _RNG.standard_normal(shape).astype(np.float32)


def ints(*numbers):
    return np.array(numbers, np.int64)


def _weights(name, *shape):
    numbers = ", ".join(f"{n:.3f}" for n in (randn(*shape) / 3).flat)
    return f"float{list(shape)} {name} = {{{numbers}}}"


def _thresholds(x, *levels):
    return [{"x": x, "t": np.array(level, np.float32)} for level in levels]


def _with(fixed, *names):
    """Takes a row of values for those names for each feed."""
    return lambda *rows: [fixed | dict(zip(names, map(np.array, row), strict=True)) for row in rows]


def _boxes(batch, count):
    corners = _RNG.uniform(0, 30, (batch, count, 2))
    return np.float32(np.concatenate([corners, corners + _RNG.uniform(9, 30, corners.shape)], -1))


DETECTOR = """g (float[2, 50, 4] boxes, float[2, 3, 50] x, float t)
    => (int64[?, 3] picks, float[?, 4] y)
    <int64[1] most = {20}, float overlap = {0.4}, int64[2] pair = {0, 2}> {
        picks = NonMaxSuppression(boxes, x, most, overlap, t)
        places = Gather<axis = 1>(picks, pair)
        y = GatherND(boxes, places)
    }"""
COUNTING = """g (int64 n) => (int64[?] y) <int64 zero = {0}, int64 one = {1}> {
        y = Range(zero, n, one)
    }"""
GROWING = """g (float[1, 1] x, float t) => (float[1, ?] y, float[?] sums)
    <int64 ever = {9223372036854775807}, bool go = {1}> {
        y, sums = Loop(ever, go, x) <
            body = b (int64 i, bool on, float[1, ?] s)
                => (bool more, float[1, ?] longer, float sum) {
                total = ReduceSum(s)  sum = ReduceSum<keepdims = 0>(s)
                root = Sqrt(total)
                longer = Concat<axis = 1>(s, root)
                more = Less(sum, t)
            }
        >
    }"""

# By name: the model's text, its feeds, and its ranges.
_SIZES = {
    "masked_update": (
        """g (float[n, 37] x, float t) => (float[n, 37] y, int64[2, ?] at) {
            mask = Greater(x, t)  at = NonZero(mask)  rows = Transpose(at)
            picked = GatherND(x, rows)  new = Exp(picked)
            again = NonZero(mask)  same = Transpose(again)
            y = ScatterND(x, same, new)
        }""",
        [*_thresholds(randn(3, 37), 0.5, 9, -9), *_thresholds(randn(1, 37), 0)],
        {"n": "1..4"},
    ),
    "rows_through_layers": (
        f"""g (float[30, 8] x, float t) => (float[?, 16] y, float[16] total, float[?, ?] pairs)
        <int64[1] last = {{1}}, int64[1] first = {{0}}, {_weights("w", 8, 16)}> {{
            top = ReduceMax<keepdims = 0>(x, last)  keep = Greater(top, t)
            rows = Compress<axis = 0>(x, keep)
            wide = MatMul(rows, w)  y = Softmax(wide)
            total = ReduceSum<keepdims = 0>(y, first)
            turned = Transpose(wide)  pairs = MatMul(y, turned)
        }}""",
        _thresholds(randn(30, 8), 1.5, 9, -9),
        {},
    ),
    "images_through_convolutions": (
        f"""g (float[6, 4, 5, 5] x, bool[6] keep) => (float[?, 400] y)
        <{_weights("w", 16, 4, 3, 3)}> {{
            some = Compress<axis = 0>(x, keep)
            maps = Conv<pads = [1, 1, 1, 1]>(some, w)  active = Relu(maps)  y = Flatten(active)
        }}""",
        _with({"x": randn(6, 4, 5, 5)}, "keep")(*([np.arange(6) < n] for n in (4, 0, 6, 1))),
        {},
    ),
    "samples_through_convolutions": (
        f"""g (float[1, 16, 40] x, int64[1] n) => (float[1, 16, ?] y)
        <int64[1] zero = {{0}}, int64[1] time = {{2}}, {_weights("w", 16, 16, 3)}> {{
            some = Slice(x, zero, n, time)  maps = Conv<pads = [1, 1]>(some, w)
            y = Conv<pads = [3, 3], dilations = [3]>(maps, w)
        }}""",
        _with({"x": randn(1, 16, 40)}, "n")([[29]], [[1]], [[40]], [[2]]),
        {},
    ),
    "joined_selections": (
        """g (float[20] x, float t) => (float[?] y, float[2, ?] both) <int64[1] zero = {0}> {
            before = Abs(x)  high = Greater(x, t)  a = Compress(x, high)  b = Neg(a)
            low = Less(before, t)  c = Compress(x, low)  d = Exp(c)
            y = Concat<axis = 0>(before, b, d)
            e = Unsqueeze(b, zero)  f = Sin(e)  both = Concat<axis = 0>(e, f)
        }""",
        _thresholds(randn(20), 0.5, 9, -9),
        {},
    ),
    "suppression": (
        DETECTOR,
        [{"boxes": _boxes(2, 50)} | each for each in _thresholds(randn(2, 3, 50), 1, 9, -9)],
        {},
    ),
    "distinct": (
        """g (int64[n] x, float[5, 2] m) => (int64[?] y, int64[?] firsts, int64[n] places,
                                           int64[?] counts, float[?, 2] rows) {
            y, firsts, places, counts = Unique<sorted = 0>(x)
            rows = Unique<axis = 0>(m)
        }""",
        [{"x": _RNG.integers(-3, 9, n), "m": np.sign(randn(5, 2))} for n in (30, 1, 7)],
        {"n": "1..30"},
    ),
    "top_k": (
        "g (float[3, 20] x, int64[1] k) => (float[3, ?] y, int64[3, ?] at) { y, at = TopK(x, k) }",
        _with({"x": randn(3, 20)}, "k")([[5]], [[0]], [[20]]),
        {},
    ),
    "range": (
        "g (float a, float b, float c) => (float[?] y) { y = Range(a, b, c) }",
        _with({}, "a", "b", "c")(*np.float32([[1, 5, 0.5], [3, 1, 1], [9, -2, -3]])),
        {},
    ),
    "slice": (
        """g (float[7, 9] x, int64[1] a, int64[1] b, int64[1] axis, int64[1] c) => (float[?, ?] y) {
            y = Slice(x, a, b, axis, c)
        }""",
        _with({"x": randn(7, 9)}, "a", "b", "axis", "c")(
            *ints([1, 99, 0, 2], [-1, -99, -1, -3], [5, 2, 1, 1], [-99, -1, 1, 1])[..., None]
        ),
        {},
    ),
    "reshape_and_expand": (
        """g (float[6, 4] x, int64[3] shape, int64[1] n) => (float[?, ?, ?] y, float[?, 6, 4] z)
        <int64[2] rest = {1, 4}> {
            y = Reshape(x, shape)  wide = Concat<axis = 0>(n, rest)  z = Expand(x, wide)
        }""",
        _with({"x": randn(6, 4)}, "shape", "n")([[2, 3, 4], [3]], [[0, -1, 2], [0]]),
        {},
    ),
    "pad_and_tile": (
        """g (float[3, 4] x, int64[4] pads, int64[2] times) => (float[?, ?] y, float[?, ?] z) {
            y = Pad(x, pads)  z = Tile(x, times)
        }""",
        _with({"x": randn(3, 4)}, "pads", "times")(
            [[1, 0, 2, 5], [2, 3]], [[-1, 2, 0, -3], [0, 1]]
        ),
        {},
    ),
    "resize": (
        """g (float[1, 2, 5, 6] x, float[2] by, int64[2] to)
        => (float[?, ?, ?, ?] y, float[?, ?, ?, ?] z)
        <float[2] ones = {1, 1}, int64[2] kept = {1, 2}> {
            scales = Concat<axis = 0>(ones, by)  y = Resize<mode = "linear">(x, , scales)
            size = Concat<axis = 0>(kept, to)  z = Resize(x, , , size)
        }""",
        _with({"x": randn(1, 2, 5, 6)}, "by", "to")(
            [np.float32([2, 1.5]), [15, 18]], [np.float32([0.7, 1]), [3, 6]]
        ),
        {},
    ),
    "resize_to_a_longest_side": (
        """g (float[1, 1, h, w] x) => (float[1, 1, ?, ?] y)
        <float side = {13}, int64[2] ones = {1, 1}> {
            shape = Shape<start = 2>(x)  real = Cast<to = 1>(shape)  longest = ReduceMax(real)
            scale = Div(side, longest)  scaled = Mul(real, scale)  whole = Cast<to = 7>(scaled)
            size = Concat<axis = 0>(ones, whole)  y = Resize<mode = "linear">(x, , , size)
        }""",
        [{"x": randn(1, 1, *shape)} for shape in ((7, 20), (9, 4))],
        {"h": "4..20", "w": "4..20"},
    ),
    "merged_levels": (
        """g (float[9, 3, 7] x, float t) => (float[9, 3, 7] y)
        <int64[2] axes = {1, 2}, int64[3] column = {-1, 1, 1}> {
            mean = ReduceMean<keepdims = 0>(x, axes)  keep = Greater(mean, t)  at = NonZero(keep)
            some = Compress<axis = 0>(x, keep)  new = Exp(some)  shape = Shape(new)
            rows = Reshape(at, column)  every = Expand(rows, shape)
            y = ScatterElements(x, every, new)
        }""",
        _thresholds(randn(9, 3, 7), 0, 9, -9),
        {},
    ),
    "axes": (
        """g (float[2, 3, 4] x, int64[2] axes) => (float[?] y, float[?, ?, ?] z) {
            y = ReduceSum<keepdims = 0>(x, axes)  z = ReduceMax(x, axes)
        }""",
        _with({"x": randn(2, 3, 4)}, "axes")([[0, 1]], [[-1, 0]], [[1, 2]]),
        {},
    ),
}
_CONTROL = {
    "guarded_index": (
        """g (float[4] x, int64[4] i, bool valid) => (float[4] y) {
            y = If(valid) <
                then_branch = a () => (float[4] r) { r = Gather(x, i) },
                else_branch = b () => (float[4] r) { r = Neg(x) }
            >
        }""",
        _with({"x": randn(4)}, "i", "valid")([[3, 0, 1, 1], True], [[99, 0, 0, 0], False]),
        {},
    ),
    "nested_branches_of_other_shapes": (
        """g (float[12] x, float t) => (float[?] y) <float zero = {0}, int64 none = {0}> {
            is_high = Greater(t, zero)
            picked = If(is_high) <
                then_branch = a () => (float[?] r) {
                    mask = Greater(x, t)  some = Compress(x, mask)
                    count = Size(some)  is_empty = Equal(count, none)
                    r = If(is_empty) <
                        then_branch = c () => (float[?] s) { s = Constant<value = float[1] {7}>() },
                        else_branch = d () => (float[?] s) {
                            last = Constant<value = int64[1] {-1}>()
                            end = Gather(some, last)  s = Mul(some, end)
                        }
                    >
                },
                else_branch = b () => (float[?] r) { r = Concat<axis = 0>(x, x) }
            >
            y = Tanh(picked)
        }""",
        _thresholds(randn(12), 0.3, 9, -1, 0.1),
        {},
    ),
    "branch_on_a_size": (
        """g (float[n] x) => (float[?] y) <int64 three = {3}, int64[1] k = {4}> {
            count = Size(x)  is_long = Greater(count, three)
            y = If(is_long) <
                then_branch = a () => (float[?] r) { r, at = TopK(x, k) },
                else_branch = b () => (float[?] r) { r = Neg(x) }
            >
        }""",
        [{"x": randn(n)} for n in (9, 2, 4)],
        {"n": "1..9"},
    ),
    "until_settled": (
        f"""g (float[1, 16] x, float t, bool go) => (float[1, 16] y, float[?, 1, 16] path)
        <int64 most = {{30}}, {_weights("w", 16, 16)}> {{
            y, path = Loop(most, go, x) <
                body = b (int64 i, bool on, float[1, 16] s)
                    => (bool more, float[1, 16] new, float[1, 16] row) {{
                    pull = MatMul(s, w)  sum = Add(pull, x)  new = Tanh(sum)  row = Neg(s)
                    gap = Sub(new, s)  size = ReduceL2<keepdims = 0>(gap)  more = Greater(size, t)
                }}
            >
        }}""",
        _with({"x": randn(1, 16)}, "t", "go")(*((np.float32(t), True) for t in (0.5, 99, -1))),
        {},
    ),
    "swap_and_scatter_in_nested_loops": (
        """g (float[3, 3] x, int64 n) => (float[3, 3] y, float[3, 3] z)
        <bool go = {1}, int64[2] cell = {1, 1}, int64 three = {3}> {
            minus = Neg(x)
            y, z = Loop(n, go, x, minus) <
                body = outer (int64 i, bool on, float[3, 3] a, float[3, 3] b)
                    => (bool more, float[3, 3] c, float[3, 3] d) {
                    more = Identity(on)  d = Transpose(a)
                    c = Loop(i, go, b) <
                        body = inner (int64 j, bool k, float[3, 3] p) => (bool l, float[3, 3] q) {
                            l = Identity(k)  row = Mod(j, three)  at = Reshape(row, cell)
                            new = GatherND(a, at)  q = ScatterND<reduction = "add">(p, at, new)
                        }
                    >
                }
            >
        }""",
        _with({"x": randn(3, 3)}, "n")([5], [0], [1]),
        {},
    ),
    "growing": (GROWING, _thresholds(np.float32([[2]]), 30, 0), {}),
    "pasting": (
        """g (float[6, 5] x, float t) => (float[2, ?] y, float[?] sums)
        <bool go = {1}, int64[1] last = {1}, int64[2] pair = {2, 1}, float[2, 0] none = {}> {
            top = ReduceMax<keepdims = 0>(x, last)  keep = Greater(top, t)
            rows = Compress<axis = 0>(x, keep)  kept = Compress(top, keep)  count = Size(kept)
            y, sums = Loop(count, go, none) <
                body = b (int64 i, bool on, float[2, ?] s)
                    => (bool more, float[2, ?] longer, float sum) {
                    more = Identity(on)  row = Gather(rows, i)  before = ReduceSum(s)
                    new = Sub(row, before)  both = Expand(new, pair)
                    longer = Concat<axis = 1>(s, both)  sum = ReduceSum<keepdims = 0>(s)
                }
            >
        }""",
        _thresholds(randn(6, 5), 1, 9, -9),
        {},
    ),
    "rows_of_a_computed_length": (
        """g (float[9] x, int64[1] length, int64 n) => (float[?, ?] y)
        <bool go = {1}, int64[1] zero = {0}> {
            y = Loop(n, go) <
                body = b (int64 i, bool on) => (bool more, float[?] row) {
                    more = Identity(on)  start = Unsqueeze(i, zero)  end = Add(start, length)
                    row = Slice(x, start, end)
                }
            >
        }""",
        _with({"x": randn(9)}, "length", "n")([[3], 4], [[1], 9]),
        {},
    ),
    "scan_of_a_ranged_length": (
        f"""g (float[2, 16] h, float[2, n, 16] x) => (float[2, 16] last, float[2, n, 16] y)
        <{_weights("w", 16, 16)}> {{
            last, y = Scan(h, x) <
                num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
                scan_input_directions = [1], scan_output_directions = [1],
                body = b (float[2, 16] s, float[2, 16] row)
                    => (float[2, 16] new, float[2, 16] out) {{
                    pull = MatMul(s, w)  sum = Add(pull, row)  new = Tanh(sum)  out = Identity(new)
                }}
            >
        }}""",
        [{"h": randn(2, 16), "x": randn(2, n, 16)} for n in (7, 1, 20)],
        {"n": "1..20"},
    ),
}
SIZES, CONTROL = [*_SIZES], [*_CONTROL]


def case(name):
    """The model, its feeds, and the options to build it with."""
    text, feeds, dim = (_SIZES | _CONTROL)[name]
    return parse(text), feeds, {"dim": dim, "max_size": MAX_SIZE}
