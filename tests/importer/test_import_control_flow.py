"""Functions, branches, loops, sequences and optionals."""

import numpy as np
import pytest
from onnx_text import feeds_for, parse, refusal
from support import LEVELS, assert_close, check, reference, run, slow_unless

import packager

BOTH_ENDS = pytest.mark.parametrize("level", [0, 3])
BRANCHES = """
g (float[2, 3] x, bool[1] use_cache) => (float[?, ?] y) {
    t = Relu(x)
    y = If(use_cache) <
        then_branch = cached () => (float[?, ?] r) <float[1, 3] past = {1, 2, 3}> {
            r = Concat<axis = 0>(past, t)
        },
        else_branch = fresh () => (float[?, ?] r) { r = %s(t) }
    >
}
"""
LOOP = """
g (float[3] x) => (float[3] last, float[?, ?] all) <int64 trips = {%d}, bool go = {1}> {
    last, all = Loop(trips, go, x) <
        body = b (int64 i, bool on, float[3] s) => (bool still, float[3] next, float[3] seen) {
            still = Identity(on)
            number = CastLike(i, s)
            product = Mul(s, x)
            next = Add(product, number)
            seen = Neg(next)
        }
    >
}
"""


@BOTH_ENDS
def test_local_functions(level):
    """Nested, with attribute references and defaults, a left-out input and an opset of its own."""
    model = parse(
        """
    g (float[2, 3, 4] x) => (float[2, 3, 4] a, float[2, 3, 4] b) <float top = {0.5}> {
        a = local.Block<slope = 0.5, axis = 1>(x, top)
        b = local.Block(x)
    }
    <domain: "local", opset_import: ["": 18, "local": 1]>
    Block <axis, slope: float = 0.25> (x, top) => (y) {
        a = local.Leak<alpha: float = @slope>(x)
        b = Clip(a, , top)
        y = Softmax<axis: int = @axis>(b)
    }
    <domain: "local", opset_import: ["": 18]>
    Leak <alpha> (x) => (y) { y = LeakyRelu<alpha: float = @alpha>(x) }
    """,
        local=1,
    )
    feeds = feeds_for(model)
    x, outputs = feeds["x"].astype(np.float64), run(model, feeds, opt_level=level).outputs
    for name, slope, top, axis in (("a", 0.5, 0.5, 1), ("b", 0.25, np.inf, -1)):
        weights = np.exp(np.minimum(np.where(x < 0, slope * x, x), top))
        assert_close(outputs[name], weights / weights.sum(axis, keepdims=True))


def test_a_function_that_calls_itself_is_refused():
    text = """
    g (float[1] x) => (float[1] y) { y = local.Again(x) }
    <domain: "local", opset_import: ["local": 1]> Again (x) => (y) { y = local.Again(x) }
    """
    assert "Again node 'y' calls itself" in refusal(parse(text, local=1))


@BOTH_ENDS
def test_onnx_function_bodies_with_inputs_left_out(level):
    model = parse(
        """
    g (float[1, 4, 3, 8] q, float[1, 2, 3, 8] k, float[1, 2, 3, 8] v, float[1, 2, 2, 8] old_k,
       float[1, 2, 2, 8] old_v, float[1, 3, 4] cos, float[1, 3, 4] sin)
       => (float[?, ?, ?, ?] y, float[?, ?, ?, ?] new_k, float[?, ?, ?, ?] new_v) {
        turned = RotaryEmbedding(q, cos, sin)
        y, new_k, new_v = Attention(turned, k, v, , old_k, old_v)
    }""",
        opset=23,
    )
    check(model, feeds_for(model), opt_level=level)


@pytest.mark.parametrize("flag", [0, 1])
def test_const_chooses_a_branch(flag):
    model = parse(BRANCHES % "Transpose")
    x = feeds_for(model)["x"]
    result = run(model, {"x": x}, const={"use_cache": flag}, opt_level=0)
    assert result.kernels == [["Relu"], ["Concat" if flag else "Transpose"]]
    assert_close(
        result.outputs["y"], reference(model, {"x": x, "use_cache": np.bool_([flag])})["y"]
    )


def test_only_the_chosen_branch_must_be_supported():
    model = parse(BRANCHES % "Mystery")
    assert run(model, {"x": feeds_for(model)["x"]}, const={"use_cache": 1}).outputs["y"].size == 9
    assert "Mystery: 'r'" in refusal(model, const={"use_cache": 0})


@pytest.mark.parametrize("level", [slow_unless(level == 3, level) for level in LEVELS])
def test_a_loops_variables_all_change_at_once(level):
    """One takes another's old value, and one its own transpose."""
    model = parse("""g (float[5, 5] a, float[5, 5] b, float[5, 5] c) => (x, y, z) <int64 n = {3}> {
        x, y, z = Loop(n, , a, b, c) <body = l (int64 i, bool on, u, v, w) => (go, p, q, r) {
            go = Identity(on)  p = Add(u, v)  q = Identity(u)  r = Transpose(w)
        }>
    }""")
    feeds = feeds_for(model)
    a, b, c = feeds.values()
    outputs = run(model, feeds, opt_level=level).outputs
    for actual, expected in zip(outputs.values(), (3 * a + 2 * b, 2 * a + b, c.T), strict=True):
        assert_close(actual, expected)


def test_branches_that_differ_in_shape_name_const_on_a_gpu():
    message = refusal(parse(BRANCHES % "Transpose"), target="cuda")
    assert "differ in the shape or type of 'y'" in message
    assert "--const use_cache=" in message


def test_branches_that_differ_in_rank_name_const():
    message = refusal(parse(BRANCHES % "ReduceSum<keepdims = 0>"))
    assert "differ in the rank or type of 'y'" in message
    assert "--const use_cache=" in message


def test_a_branch_that_the_rest_does_not_fit_fails_only_the_runs_that_take_it(tmp_path, caplog):
    """As in skl2onnx's KNNImputer."""
    model = parse("""g (float[2, 3] x, bool odd) => (float[?, ?] y) {
        t = If(odd) <
            then_branch = a () => (r) { r = ReduceSum<keepdims = 0>(x) },
            else_branch = b () => (r) { places = NonZero(x)  r = Cast<to = 1>(places) }
        >
        y = Gemm<transB = 1>(t, t)
    }""")
    packager.build(model, tmp_path)
    assert "a run that needs it fails" in caplog.text
    feeds = {"x": np.float32([[1, 0, 2], [0, 3, 4]]), "odd": np.array(False)}
    with packager.load(tmp_path) as bundle:
        with pytest.raises(packager.RequestError, match=r"If node 't'.* does not fit the ranks"):
            bundle.run(feeds | {"odd": np.array(True)})
        assert_close(bundle.run(feeds)["y"], reference(model, feeds)["y"])


def test_branches_of_one_shape_are_chosen_at_run_time(tmp_path):
    model = parse("""
    g (float[4] x, bool flag) => (float[4] y) {
        y = If(flag) <
            then_branch = a () => (float[4] r) { r = Sqrt(x) },
            else_branch = b () => (float[4] r) { r = Neg(x) }
        >
    }""")
    packager.build(model, tmp_path)
    with packager.load(tmp_path) as bundle:
        for flag in (False, True):
            feeds = {"x": np.float32([4, -1, 0, 9]), "flag": np.asarray(flag)}
            assert_close(bundle.run(feeds)["y"], reference(model, feeds)["y"])


def test_a_branch_that_guards_an_index_is_not_run_regardless_on_a_gpu():
    model = parse("""
    g (float[4] x, int64[4] i, bool valid) => (float[4] y) {
        y = If(valid) <
            then_branch = a () => (float[4] r) { r = Gather(x, i) },
            else_branch = b () => (float[4] r) { r = Neg(x) }
        >
    }""")
    assert "Gather node 'r' could fail when its branch is not taken" in refusal(
        model, target="cuda"
    )


@pytest.mark.parametrize(("trips", "level"), [(0, 3), (1, 3), (4, 0), (4, 3)])
def test_loop_with_a_trip_count(trips, level):
    model = parse(LOOP % trips)
    check(model, feeds_for(model), opt_level=level)


@BOTH_ENDS
def test_nested_loops_that_end_on_a_condition_and_fill_a_sequence(level):
    model = parse("""
    g (float[2] x) => (float[?] y) <bool go = {1}, int64 two = {2}, int64 ever = {99999999999}> {
        none = SequenceEmpty()
        parts = Loop(ever, go, none) <
            body = outer (int64 i, bool on, seq(float[2]) had) => (bool more, seq(float[2]) has) {
                more = Less(i, two)
                power = Loop(i, go, x) <
                    body = inner (int64 j, bool c, float[2] p) => (bool d, float[2] q) {
                        d = Identity(c)
                        q = Mul(p, x)
                    }
                >
                has = SequenceInsert(had, power)
            }
        >
        y = ConcatFromSequence<axis = 0>(parts)
    }""")
    assert check(model, feeds_for(model), opt_level=level).outputs["y"].shape == (6,)


BREAKING = """
g (int64[2] x, int64 bound, bool begin) => (int64[2] y) <int64 most = {%d}, int64 three = {3}> {
    y = Loop(%s, x) <
        body = step (int64 i, bool on, int64[2] v) => (bool more, int64[2] w) {
            more = Less(i, %s)
            left = Sub(%s, i)
            one = Constant<value = int64 {1}>()
            divisor = Add(left, one)
            share = Div(v, divisor)
            w = Add(v, share)
        }
    >
}"""


@pytest.mark.parametrize(("most", "inputs"), [(9, "most, "), (2**63 - 1, "most, "), (0, '"", ')])
def test_a_loop_without_a_condition_input_stops_when_its_body_says(most, inputs):
    model = parse(BREAKING % (most, inputs, "three", "three"))
    check(model, {"x": np.array([50, -70]), "bound": np.array(0), "begin": np.array(True)})


@pytest.mark.parametrize("inputs", ["most, ", "most, begin"])
def test_a_bounded_loop_stops_on_the_data(inputs, device, tmp_path):
    """The trip after the last would divide by zero."""
    whole = parse(BREAKING % (5, inputs, "bound", "bound"))
    packager.build(whole, tmp_path, **device)
    with packager.load(tmp_path) as model:
        for bound, begin in ((0, True), (2, True), (9, True), (2, False)):
            feeds = {"x": np.array([50, -70]), "bound": np.array(bound), "begin": np.array(begin)}
            assert_close(model.run(feeds)["y"], reference(whole, feeds)["y"])


def test_loops_that_cannot_stop_on_the_data_on_a_gpu():
    unbounded = BREAKING % (2**63 - 1, "most, ", "bound", "bound")
    assert "as it has no trip count of up to 4,096" in refusal(parse(unbounded), target="cuda")
    indexing = (BREAKING % (5, "most, ", "bound", "bound")).replace("Div(", "Gather(")
    assert "could fail when the loop has stopped" in refusal(parse(indexing), target="cuda")


@pytest.mark.parametrize("table", ["steps", "x"])
def test_a_constant_index_in_a_trip_that_may_not_be_reached(table):
    text = """
    g (float[4] x, float s) => (float y) <int64 most = {%d}, float[4] steps = {5, 5, 5, 5}> {
        y = Loop(most, , s) <
            body = step (int64 i, bool on, float v) => (bool more, float w) {
                added = Gather(%s, i)
                w = Add(v, added)
                more = Less(w, v)
            }
        >
    }"""
    check(parse(text % (4, table)), {"x": np.float32([-1, -2, 3, 4]), "s": np.array(0, np.float32)})
    message = refusal(parse(text % (9, table)), target="cuda")
    assert "could fail when the loop has stopped" in message
    assert "correct the model" not in message


def test_loops_that_cannot_be_unrolled():
    text = LOOP.replace("(float[3] x) =>", "(float[3] x, bool more) =>", 1)
    message = refusal(parse(text.replace("Identity(on)", "Identity(more)") % 3), target="cuda")
    assert (
        "Loop node 'last': it is unrolled on CUDA, and then its condition must be known" in message
    )
    assert "--const more=" in message
    assert "repeats 5,000 times" in refusal(
        parse(LOOP.replace("trips, go,", "trips, ,") % 5000), target="cuda"
    )


@BOTH_ENDS
def test_scan_along_any_axis_in_both_directions(level):
    model = parse("""
    g (float[2] start, float[2, 3] a, float[3, 2] b)
        => (float[2] end, float[2, 3] c, float[3, 2] d) {
        end, c, d = Scan(start, a, b) <
            num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
            scan_output_axes = [1, 0], scan_output_directions = [0, 1],
            body = step (float[2] s, float[2] p, float[2] q)
                => (float[2] t, float[2] u, float[2] v) {
                u = Mul(s, p)
                t = Add(u, q)
                v = Sub(t, start)
            }
        >
    }""")
    check(model, feeds_for(model), opt_level=level)


def test_scan_of_opset_8_has_a_batch_axis():
    text = """
    g (float[2, 4] start, float[2, 3, 4] x) => (float[2, 4] end, float[2, 3, 4] y) {
        end, y = Scan("", start, x) <
            num_scan_inputs = 1, directions = [1],
            body = step (float[4] s, float[4] p) => (float[4] t, float[4] u) {
                t = Add(s, p)
                u = Mul(t, p)
            }
        >
    }"""
    model = parse(text, opset=8)
    check(model, feeds_for(model))


@BOTH_ENDS
def test_sequences_and_optionals(level):
    model = parse("""
    g (float[5, 2] x, float[2] w, int64 at) => (float[?, ?] joined, float[?, ?] last, int64 count,
            float[?, ?] stacked, float[?] picked, bool has, bool lacks, float[2] same)
        <int64 two = {2}, int64 back = {-1}> {
        chunks = SplitToSequence(x, two)
        last = SequenceAt(chunks, back)
        fewer = SequenceErase(chunks)
        more = SequenceInsert(fewer, x, back)
        count = SequenceLength(more)
        scaled = SequenceMap(more, w) <
            body = each (float[?, 2] part, float[2] by) => (float[?, 2] r) { r = Mul(part, by) }
        >
        joined = ConcatFromSequence<axis = 0>(scaled)
        rows = SplitToSequence<keepdims = 0>(x)
        stacked = ConcatFromSequence<axis = -1, new_axis = 1>(rows)
        picked = SequenceAt(rows, at)
        some = Optional(w)
        has = OptionalHasElement(some)
        lacks = OptionalHasElement()
        same = OptionalGetElement(some)
    }""")
    check(model, feeds_for(model) | {"at": np.asarray(-2, np.int64)}, opt_level=level)


def test_a_bundle_takes_and_gives_only_tensors():
    gives = parse("g (float[2] x) => (seq(float[1]) y) { y = SplitToSequence(x) }")
    outputs = run(gives, {"x": np.float32([3, 4])}).outputs
    assert {name: array.tolist() for name, array in outputs.items()} == {"y.0": [3], "y.1": [4]}
    gives.graph.input[0].name = gives.graph.node[0].input[0] = "y.1"
    assert "is a sequence, the name 'y.1' is taken" in refusal(gives)
    nothing = parse("g (float[2] x) => (seq(float[1]) y) { y = SequenceEmpty() }")
    assert "output 'y' is an empty sequence" in refusal(nothing)
    takes = parse("g (seq(float[1]) x) => (int64 y) { y = SequenceLength(x) }")
    assert "input 'x' is declared with sequence type" in refusal(takes)
