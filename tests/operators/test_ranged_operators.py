"""Operators on ranged dimensions: one bundle for each table, against onnxruntime at many sizes.

A row is nodes in ONNX's text form. `y0`, `y1`... are its outputs, `t0`, `t1`... its other tensors,
and `$` starts a constant: `$[1, 2]`, `$0.5`, or `$randn(2, 3)`.
"""

import re

import numpy as np
import onnx
import pytest
from onnx_text import feeds_for, parse, refusal
from support import assert_close, reference, slow_unless

import packager

INPUTS = """float[n, 4, h, w] x, float[n, w] m, float[w] v, float[w, n, 3] s, int64[n, w] i,
    float[n, h, h] q, float[n, h, w, 2] g, float[p, 4] past"""
RANGES = {"n": "1..5@2", "h": "1..20@6", "w": "1..70@24", "p": "0..9@3"}
SIZES = [
    dict(zip(RANGES, each, strict=True))
    for each in [
        (1, 1, 1, 0),
        (5, 20, 70, 9),
        (2, 6, 24, 3),
        (1, 2, 7, 1),
        (3, 3, 8, 0),
        (2, 9, 15, 2),
        (1, 1, 16, 8),
        (4, 17, 17, 5),
        (3, 8, 33, 4),
        (2, 16, 2, 7),
    ]
]
W = "t0 = Shape<start=3>(x)"
HW = "t0 = Shape<start=2>(x)"

MOVEMENT = [
    "y0 = Slice(m, $[1], $[9223372036854775807], $[1], $[2])",
    "y0 = Slice(m, $[-3], $[40], $[1])",
    "y0 = Slice(m, $[20], $[-9223372036854775807], $[1], $[-3])",
    "y0 = Slice(past, $[-2], $[1], $[0], $[-1])",
    f"{W} t1 = Sub(t0, $[5]) y0 = Slice(m, t1, $[-1], $[1])",
    "y0 = Concat<axis=0>(past, $randn(2, 4), past)",
    "y0 = Reshape(m, $[-1])",
    "y0 = Pad(m, $[0, 2, 1, -1], $1.5)",
    'y0 = Pad<mode="edge">(m, $[1, 3, 0, 2])',
    f"{W} t1 = Mod(t0, $[4]) t2 = Concat<axis=0>($[0, 0, 0], t1) y0 = Pad(m, t2)",
    "y0 = Tile(m, $[2, 3])",
    "y0 = Gather<axis=1>(m, $-1)",
    "y0 = EyeLike<k=1>(m)",
    "y0 = Trilu(m, $1)",
    f"{W} y0 = OneHot(i, t0, $[0.0, 2.0])",
    "y0 = CumSum<reverse=1>(m, $1)",
    f"{W} t1 = Min(t0, $[9]) y0, y1 = TopK(m, t1)",
    "y0 = ReduceSum(past, $[0])",
]
INDEXING = [
    "y0 = Transpose<perm=[0, 3, 1, 2]>(x)",
    "t0 = Reshape(x, $[0, 0, -1]) y0 = Transpose<perm=[2, 0, 1]>(t0)",
    "y0 = DepthToSpace<blocksize=2>(x)",
    "t0 = Tile(x, $[1, 1, 2, 2]) y0 = SpaceToDepth<blocksize=2>(t0)",
    "t0 = Shape(x) y0 = Expand(v, t0)",
    "t0 = Shape(m) y0 = ConstantOfShape<value=float[1] {2}>(t0)",
    "t0 = Tile(v, $[3]) t1 = Pad(t0, $[0, 4]) y0, y1, y2 = Split<num_outputs=3>(t1)",
    "t0 = Size(v) y0 = Range(t0, $2, $-3)",
    "t0 = Size(v) t1 = Cast<to=1>(t0) y0 = Range($0.5, t1, $0.25)",
    't0 = Pad(m, $[0, 0, 0, 3]) y0 = Pad<mode="reflect">(t0, $[0, 3, 0, 2])',
    'y0 = Pad<mode="wrap">(m, $[0, 1, 0, 1])',
    "t0 = Neg(i) y0 = GatherElements<axis=1>(m, t0)",
    "y0 = GatherND(x, $[[0, 2], [-1, 3]])",
    't0 = Neg(i) y0 = ScatterElements<axis=1, reduction="add">(m, t0, m)',
    "t0 = Unsqueeze(v, $[0]) y0 = ScatterND(m, $[[-1]], t0)",
    "y0 = CumSum<exclusive=1>(x, $2)",
    "y0 = CumSum(past, $1)",
    "t0 = Shape<start=2, end=3>(x) y0, y1 = TopK<axis=2, largest=0>(x, t0)",
    "y0 = Det(q)",
    "t0 = Size(v) t1 = Greater(t0, $8) y0 = If<then_branch = a () => (t2) { t2 = Neg(m) },"
    " else_branch = b () => (t3) { t3 = Abs(m) }>(t1)",
    "t0 = Tile(x, $[1, 1, 1, 3]) t1 = Shape<end=3>(x) t2 = Concat<axis=0>(t1, $[-1, 3])"
    " y0 = Reshape(t0, t2)",
    'y0 = Einsum<equation="nii,nw->wi">(q, m)',
    "t0 = Shape<end=1>(x) t1 = Expand($1, t0) y0 = ReverseSequence(s, t1)",
]
STATISTICS = [
    "y0 = GlobalAveragePool(x)",
    "y0 = ReduceMean(x)",
    "y0 = ReduceL2(x, $[1, 2, 3])",
    "y0 = ReduceLogSumExp(x, $[0, 3])",
    "y0 = ArgMax<axis=2>(x)",
    "y0 = Softmax(m)",
    "y0 = LogSoftmax<axis=2>(x)",
    "y0 = Hardmax(m)",
    "y0 = LayerNormalization(m, v, v)",
    "y0 = InstanceNormalization(x, $randn(4), $randn(4))",
    "y0 = LpNormalization(m)",
    "y0 = LRN<size=3>(x)",
    "y0 = Gemm<transA=1>(m, m, v)",
    "y0 = MatMul(past, $randn(4, 5))",
    "t0 = Transpose(past) y0 = MatMul(t0, past)",
]
WINDOWS = [
    'y0 = Conv<auto_pad="SAME_UPPER", strides=[2, 2]>(x, $randn(5, 4, 3, 3))',
    "y0 = ConvTranspose<strides=[2, 2]>(x, $randn(4, 3, 2, 2), $randn(3))",
    'y0 = ConvTranspose<auto_pad="SAME_LOWER", strides=[2, 1], group=2>(x, $randn(4, 1, 3, 3))',
    "y0, y1 = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1], strides=[2, 2], ceil_mode=1>(x)",
    'y0 = AveragePool<kernel_shape=[2, 3], auto_pad="SAME_UPPER", strides=[2, 2]>(x)',
    "y0 = LpPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(x)",
    "y0 = GridSample(x, g)",
    'y0 = GridSample<padding_mode="reflection", mode="bicubic">(x, g)',
    "y0 = RoiAlign<output_height=2, output_width=3>(x, $[[0.0, 1.0, 9.0, 7.0]], $[0])",
    "y0 = MaxRoiPool<pooled_shape=[2, 2]>(x, $[[0.0, 0.0, 1.0, 9.0, 7.0]])",
]
GROWN = f"{HW} t1 = Add(t0, $[3, 5])"
RESIZES = [
    "y0 = Resize(x, , $[1.0, 1.0, 2.0, 3.0])",
    'y0 = Resize<coordinate_transformation_mode="asymmetric">(x, , $[1.0, 1.0, 1.5, 1.25])',
    'y0 = Resize<mode="linear">(x, , $[1.0, 1.0, 2.0, 1.7])',
    f'{GROWN} y0 = Resize<mode="cubic", axes=[2, 3]>(x, , , t1)',
    'y0 = Resize<mode="linear", axes=[2, 3], antialias=1>(x, , , $[5, 11])',
    *(
        f'{HW} t1 = Add(t0, $[1, 2]) t2 = Div(t1, $[2, 3]) y0 = Resize<mode="linear", axes=[2, 3], '
        f'coordinate_transformation_mode="{mode}">(x, $[0.125, 0.25, 0.75, 1.3], , t2)'
        for mode in ("align_corners", "pytorch_half_pixel", "half_pixel_symmetric")
    ),
    'y0 = Resize<mode="linear", axes=[2, 3], coordinate_transformation_mode="tf_crop_and_resize">'
    "(x, $[0.125, 0.25, 0.75, 1.31], , $[23, 71])",
    'y0 = Resize<mode="linear", axes=[2, 3], keep_aspect_ratio_policy="not_larger">'
    "(x, , , $[37, 37])",
]
SEQUENCES = [
    'y0, y1, y2 = LSTM<hidden_size=5, direction="bidirectional">'
    "(s, $randn(2, 20, 3), $randn(2, 20, 5), $randn(2, 40))",
    'y0, y1 = GRU<hidden_size=2, direction="reverse">(s, $randn(1, 6, 3), $randn(1, 6, 2))',
    "y0 = DFT<axis=2>(g, $12)",
    "t0 = Pad(m, $[0, 4, 0, 4]) t1 = Unsqueeze(t0, $[2]) y0 = STFT(t1, $2, $randn(8))",
    "y0, y1, y2 = DynamicQuantizeLinear(m)",
]


TABLES = {
    "movement": MOVEMENT,
    "indexing": INDEXING,
    "statistics": STATISTICS,
    "windows": WINDOWS,
    "resizes": RESIZES,
    "sequences": SEQUENCES,
}


def model_of(rows, inputs=INPUTS):
    rng, weights, nodes = np.random.default_rng(0), [], []

    def randn(*shape):
        return rng.standard_normal(shape) / 2

    def constant(found):
        data = np.asarray(eval(found[1], {"randn": randn}))
        data = data.astype(np.float32 if data.dtype.kind == "f" else np.int64)
        weights.append(onnx.numpy_helper.from_array(data, f"c{len(weights)}"))
        return weights[-1].name

    for number, row in enumerate(rows):
        text = re.sub(r"\$(randn\(.*?\)|\[\[.*?\]\]|\[.*?\]|[-\d.]+)", constant, row)
        nodes.append(re.sub(r"\b([ty]\d)\b", rf"\1_{number}", text))
    body = "\n".join(nodes)
    model = parse(f"main ({inputs}) => () {{ {body} }}", opset=19)
    model.graph.initializer.extend(weights)
    names = dict.fromkeys(re.findall(r"\by\d_\d+", body))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return model


def compare(folder, rows, sizes, inputs=INPUTS, **options):
    model = model_of(rows, inputs)
    packager.build(model, folder, **options)
    faults = []
    with packager.load(folder, 2) as bundle:
        for each in sizes:
            feeds = feeds_for(model, **each)
            outputs = bundle.run(feeds)
            for name, expected in reference(model, feeds).items():
                try:
                    assert_close(outputs[name], expected)
                except AssertionError:
                    faults.append(f"{rows[int(name.partition('_')[2])]} at {each}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("table", [slow_unless(name == "movement", name) for name in TABLES])
def test_one_bundle_matches_at_every_size(table, tmp_path):
    compare(tmp_path, TABLES[table], SIZES, dim=RANGES)


@pytest.mark.slow
@pytest.mark.parametrize("table", TABLES)
def test_one_cuda_bundle_matches_at_several_sizes(table, driver, tmp_path):
    driver.require(80)
    options = {"target": "cuda -arch=sm_80", "target_host": "host"}
    compare(tmp_path, TABLES[table], [SIZES[0], *SIZES[3:6]], dim=RANGES, **options)


@pytest.mark.slow
def test_routines_are_cut_into_tasks_at_any_size(tmp_path):
    rows = ["y0 = CumSum(m, $0)", "y0 = CumSum(m, $1)", "y0, y1 = TopK(m, $[1])"]
    sizes = [{"n": n, "w": w} for n, w in [(1, 1), (700, 900), (3, 900), (700, 2), (333, 129)]]
    compare(tmp_path, rows, sizes, "float[n, w] m", dim={"n": "1..700@9", "w": "1..900@600"})


def test_a_sum_that_is_usually_short_stays_accurate_when_long(tmp_path):
    model = model_of(["y0 = ReduceMean(v)"], "float[w] v")
    packager.build(model, tmp_path, dim={"w": "1..1000000@16"})
    with packager.load(tmp_path) as bundle:
        for length in (1, 2048, 2049, 1000000):
            (mean,) = bundle.run({"v": np.full(length, 0.1, np.float32)})["y0_0"]
            assert mean == pytest.approx(0.1, rel=2e-7 if length > 2048 else 2e-5)


@pytest.mark.parametrize(
    ("row", "taken", "refused"),
    [
        ("y0 = Squeeze(v)", 2, 1),
        ("y0, y1 = TopK(v, $[3])", 3, 2),
        ("y0 = Reshape(v, $[4, -1])", 8, 6),
    ],
)
def test_what_an_operator_needs_narrows_the_range(row, taken, refused, tmp_path):
    packager.build(model_of([row], "float[w] v"), tmp_path, dim={"w": "1..9"})
    with packager.load(tmp_path) as bundle:
        bundle.run({"v": np.zeros(taken, np.float32)})
        with pytest.raises(packager.PackagerError, match=f"is {refused}, and must be"):
            bundle.run({"v": np.zeros(refused, np.float32)})


@pytest.mark.parametrize(
    "row",
    [
        "y0 = DFT<axis=2>(g)",
        "t0 = SplitToSequence(v) y0 = SequenceAt(t0, $0)",
        "t0 = SplitToSequence(past, $100) y0 = SequenceLength(t0)",
        "y0 = GatherND(x, i)",
        # In float32, 1 / 41 * 41 is less than 1.
        "t0 = Shape(v) t1 = Cast<to=1>(t0) t2 = Div($[1.0], t1) y0 = Resize(v, , t2)",
    ],
)
def test_an_axis_that_must_be_fixed_is_refused(row):
    assert "one size or a list of sizes" in refusal(model_of([row]), dim=RANGES)


def test_a_branch_needs_only_the_sizes_that_take_it(tmp_path):
    model = parse("""g (float[n] v) => (float y) <int64 two = {2}, int64[1] three = {3}> {
        size = Size(v)
        is_long = Greater(size, two)
        y = If(is_long) <
            then_branch = a () => (p) { top, at = TopK(v, three) p = ReduceMin<keepdims=0>(top) },
            else_branch = b () => (q) { q = ReduceMax<keepdims=0>(v) }
        >
    }""")
    packager.build(model, tmp_path, dim={"n": "1..9"})
    with packager.load(tmp_path) as bundle:
        found = [bundle.run({"v": np.arange(n, dtype=np.float32)})["y"] for n in (1, 2, 3, 9)]
    assert found == [0, 1, 0, 6]
