"""What is sure to fail, in a branch or a loop's body, fails only the runs that get there."""

import numpy as np
import pytest
from onnx_text import parse, refusal
from support import assert_close, reference, slow_unless

import packager

CONSTANTS = """<float[4] table = {1, 2, 3, 4}, int64[4] far = {0, 1, 9, 2},
    int64[4] ints = {1, 2, 0, 4},
    int64[1, 1] cell = {9}, float[1] one = {1}, int64[1] three = {3}, int64[1] nine = {9},
    int64 zero = {0}, int64 five = {5}, bool go = {1}>"""
# Each gives r, and has a node that fails.
FAILURES = {
    "index": "bad = Gather(x, far)  r = Neg(bad)",
    "constant_index": "bad = Gather(table, far)  r = Add(x, bad)",
    "routine": "bad = ScatterND(table, cell, one)  r = Add(x, bad)",
    "divisor": "d = Neg(ints)  bad = Div(far, d)  f = Cast<to = 1>(bad)  r = Add(x, f)",
    "shape": "bad = Gather(nine, three)  e = Expand(one, bad)  t = ReduceSum(e)  r = Add(x, t)",
    "reshape": "bad = Reshape(x, three)  t = ReduceSum(bad)  r = Add(x, t)",
    "top_k": "bad, at = TopK(x, nine)  t = ReduceSum(bad)  r = Add(x, t)",
    "sequence": "parts = SplitToSequence(x)  bad = SequenceAt(parts, five)  r = Add(x, bad)",
}
BRANCH = """g (float[n] x, bool c) => (float[?] y) %s {
    y = If(c) <
        then_branch = a () => (float[?] r) { %s },
        else_branch = b () => (float[?] q) { %s }
    >
}"""
LOOP = """g (float[n] x, int64 c) => (float[?] y, float[?, 4] rows) %s {
    y, rows = Loop(c, go, x) <
        body = b (int64 i, bool on, float[?] s) => (bool more, float[?] next, float[4] r) {
            more = Identity(on)  %s  next = Add(s, r)
        }
    >
}"""
X = np.float32([3, -1, 4, 1.5])


def check_runs(model, folder, good, bad, **options):
    packager.build(model, folder, **{"dim": {"n": 4}, **options})
    with packager.load(folder) as bundle:
        with pytest.raises(packager.RequestError, match="node 'bad'"):
            bundle.run({"x": X, **bad})
        actual = bundle.run({"x": X, **good})
    for name, expected in reference(model, {"x": X, **good}).items():
        assert_close(actual[name], expected)


@pytest.mark.parametrize(
    ("name", "level"),
    [
        slow_unless(name in ("routine", "reshape") and level == 3, name, level)
        for name in FAILURES
        for level in (0, 3)
    ],
)
def test_in_a_branch(name, level, tmp_path, caplog):
    model = parse(BRANCH % (CONSTANTS, FAILURES[name], "q = Exp(x)"))
    check_runs(model, tmp_path, {"c": np.array(False)}, {"c": np.array(True)}, opt_level=level)
    assert "If node 'y' has a subgraph that cannot run" in caplog.text


@pytest.mark.parametrize("name", [slow_unless(name == "index", name) for name in FAILURES])
def test_in_a_loop_that_may_have_no_trips(name, tmp_path, caplog):
    model = parse(LOOP % (CONSTANTS, FAILURES[name]))
    check_runs(model, tmp_path, {"c": np.array(0)}, {"c": np.array(2)})
    assert "Loop node 'y' has a subgraph that cannot run" in caplog.text


def test_in_a_loop_that_never_has_trips(tmp_path):
    model = parse(LOOP % (CONSTANTS, FAILURES["shape"]))
    packager.build(model, tmp_path, dim={"n": 4}, const={"c": 0})
    with packager.load(tmp_path) as bundle:
        y, rows = bundle.run({"x": X}).values()
    assert (y.tolist(), rows.shape) == (X.tolist(), (0, 4))


def test_in_a_branch_that_only_a_late_trip_takes(tmp_path):
    body = """late = Greater(i, five)  r = If(late) <
        then_branch = t () => (float[4] u) { bad = Gather(table, far)  u = Add(s, bad) },
        else_branch = e () => (float[4] v) { v = Sin(s) }
    >"""
    model = parse(LOOP % (CONSTANTS, body))
    check_runs(model, tmp_path, {"c": np.array(6)}, {"c": np.array(7)}, max_size=9)


def test_a_branch_on_a_size_narrows_the_range(tmp_path):
    text = BRANCH % (CONSTANTS, FAILURES["constant_index"], "q = Exp(x)")
    text = text.replace(", bool c", "").replace("y = If", "m = Size(x) c = Less(five, m) y = If")
    packager.build(parse(text), tmp_path, dim={"n": "1..9"})
    with packager.load(tmp_path) as bundle:
        assert bundle.inputs[0].max_shape == (5,)
        assert_close(bundle.run({"x": X})["y"], np.exp(X))


@pytest.mark.parametrize(
    ("then", "otherwise", "message"),
    [
        (FAILURES["index"], "q = Reshape(x, three)", "fails on the model's constants"),
        ("bad = Gather(x, far)  r = Mystery(bad)", "q = Exp(x)", "Mystery"),
        ("m = Cast<to = 7>(x)  r = ConstantOfShape(m)", "q = Exp(x)", "--max-size"),
        ("r = Relu<alpha = 1.0>(x)", "q = Exp(x)", "no attribute 'alpha'"),
    ],
)
def test_what_no_run_can_avoid_and_what_packager_lacks_fail_the_build(then, otherwise, message):
    assert message in refusal(parse(BRANCH % (CONSTANTS, then, otherwise)), dim={"n": 4})


def test_a_loop_that_is_sure_to_have_a_trip_fails_the_build():
    model = parse(LOOP % (CONSTANTS, FAILURES["index"]))
    assert "fails on the model's constants" in refusal(model, dim={"n": 4}, const={"c": 3})
