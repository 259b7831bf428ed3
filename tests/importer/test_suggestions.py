"""A model with open dimensions is refused with flags, and pasting them builds it."""

import json
import shlex

import numpy as np
import onnx
import pytest
from command_line import refusal, succeeds
from onnx import numpy_helper
from onnx_text import parse
from support import slow_unless

WEIGHTS = {
    "words": (20, 8),
    "positions": (64, 8),
    "stem": (4, 3, 3, 3),
    "sound": (2, 1, 400),
    "dense": (768, 2),
}
# As optimum exports GPT-2 with its cache.
DECODER = """g (
    int64[batch_size, sequence_length] input_ids,
    float[batch_size, past_sequence_length, 8] past,
    float[batch_size, total] attention_mask
) => (float[?, ?, 8] y, float[?, ?, 8] present) <int64[1] one = {1}> {
    start = Shape<start = 1, end = 2>(past)
    end = Shape<start = 1>(attention_mask)
    rows = Slice(positions, start, end)
    embedded = Gather(words, input_ids)
    x = Add(embedded, rows)
    present = Concat<axis = 1>(past, x)
    keys = Transpose<perm = [0, 2, 1]>(present)
    scores = MatMul(x, keys)
    mask = Unsqueeze(attention_mask, one)
    masked = Add(scores, mask)
    odds = Softmax(masked)
    y = MatMul(odds, present)
}"""
# As DETR: the stem decides the channels, the pooling a least size, and a table the width.
DETECTOR = """g (float[batch_size, num_channels, height, width] x) => (float[?, ?, ?, ?] y)
    <int64[1] zero = {0}, int64[1] one = {1}> {
    features = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, stem)
    pooled = MaxPool<kernel_shape = [20, 1], strides = [2, 2]>(features)
    columns = Shape<start = 3>(pooled)
    rows = Slice(positions, zero, columns)
    offsets = ReduceSum<keepdims = 0>(rows, one)
    y = Add(pooled, offsets)
}"""
CASES = {
    "decoder": (
        DECODER,
        "--state 'past*=present*' --dim batch_size=1 --dim sequence_length=1..32"
        " --dim past_sequence_length=0..32",
    ),
    "detector": (
        DETECTOR,
        "--dim batch_size=1..8 --dim num_channels=3 --dim height=39..1024 --dim width=32..256",
    ),
    "unnamed": (
        "g (float[n, ?, ?, ?] x, float[n, 2] z) => (float[?, ?, ?, ?] y, float[n, 2] z) "
        "{ y = Conv(x, stem) }",
        "--dim n=1..8 --input-shapes 'x:[1..8,3,32..1024,32..1024]'",
    ),
    "features": (
        "g (float[n, k] x) => (float[n, 2] y) { y = MatMul(x, dense) }",
        "--dim n=1..8 --dim k=768",
    ),
    "sound": (
        "g (float[1, 1, length] x) => (float[1, 2, ?] y) { y = Conv<strides = [160]>(x, sound) }",
        "--dim length=400..4096",
    ),
    "split into a sequence": (
        """g (float[batch, steps] x) => (float[batch, steps] y) {
            items = SplitToSequence<axis = 1>(x)
            y = ConcatFromSequence<axis = 1>(items)
        }""",
        "--dim batch=1..8 --dim steps=128",
    ),
    "scanned": (
        """g (float[batch, steps] x) => (float[batch, steps] y) {
            y = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
                body = b (float[?] item) => (float[?] out) { out = Identity(item) }>(x)
        }""",
        "--dim batch=1..8 --dim steps=1..512",
    ),
}


def saved(folder, text):
    model, rng = parse(text), np.random.default_rng(0)
    for name in WEIGHTS.keys() & {name for node in model.graph.node for name in node.input}:
        data = rng.standard_normal(WEIGHTS[name]).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(data, name))
    for dim in (dim for info in model.graph.input for dim in info.type.tensor_type.shape.dim):
        if dim.dim_param == "total":
            dim.dim_param = "past_sequence_length + sequence_length"
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def suggested(path, *flags):
    message = refusal("build", path, "-o", path.parent / "out", *flags)
    return message.partition("fix it with ")[2].strip()


@pytest.mark.parametrize("case", CASES)
def test_the_flags_follow_the_graphs_constraints(case, tmp_path):
    text, flags = CASES[case]
    path = saved(tmp_path, text)
    assert suggested(path) == flags
    assert f"fix with {flags}\n" in succeeds("inspect", path).out
    survey = json.loads(succeeds("inspect", path, *shlex.split(flags), "--json").out)
    assert (survey["flags"], survey["refusals"]) == (None, [])


@pytest.mark.parametrize("case", [slow_unless(case == "decoder", case) for case in CASES])
def test_pasting_them_builds(case, tmp_path):
    path = saved(tmp_path, CASES[case][0])
    built = succeeds("build", path, "-o", tmp_path / "out", *shlex.split(suggested(path)))
    assert "warning" not in built.err
    fewer = () if case == "decoder" else ("--samples", "1")
    assert "skipped" not in succeeds("verify", path, tmp_path / "out", *fewer).err


def test_they_add_to_the_flags_that_were_given(tmp_path):
    path = saved(tmp_path, CASES["unnamed"][0])
    flags = suggested(path, "--dim", "n=2..3")
    assert flags == "--input-shapes 'x:[2..3,3,32..1024,32..1024]'"
    out = succeeds("inspect", path, "--dim", "n=2..3", *shlex.split(flags)).out
    assert "every operator is supported" in out


def test_the_largest_sizes_leave_the_arena_room(tmp_path):
    text = """g (float[batch, length, 1] x) => (float[batch, length, 1] y)
        <int64[3] wide = {1, 1, 1000000}, int64[1] last = {2}> {
        big = Expand(x, wide)
        y = ReduceMax(big, last)
    }"""
    assert suggested(saved(tmp_path, text)) == "--dim batch=1..8 --dim length=1..32"


@pytest.mark.parametrize(
    ("size", "message"),
    [
        ("1..10000000000", "takes 37.3 GiB at the top of the range, and the limit on an input"),
        ("1..200000", "GiB at the top of the range, and the limit on the arena is 128 GiB"),
    ],
)
def test_a_range_that_needs_too_much_memory_is_refused_with_the_size(size, message, tmp_path):
    text = """g (float[n, 1] x) => (float[n, 1] y) {
        t = Transpose(x)
        square = Add(x, t)
        y = MatMul(square, x)
    }"""
    path = saved(tmp_path, text)
    assert message in refusal("build", path, "-o", tmp_path / "out", "--dim", f"n={size}", "-O0")
