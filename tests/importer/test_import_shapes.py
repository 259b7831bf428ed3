"""Constants, static shapes, the flags that fix them, and what changed from opset to opset."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_text import feeds_for, parse, refusal
from support import LEVELS, Net, assert_close, check, reference, run

HEADS = """
heads (float[batch, tokens, 12] x, float[batch, tokens] mask) => (float[?,?,?,?] y, float[?,?] z) {
    shape = Shape(x)
    zero = Constant<value_int = 0>()
    front = Constant<value_ints = [0]>()
    rows = Gather(shape, zero)
    listed = Unsqueeze(rows, front)
    middle = Shape<start = 1, end = -1>(x)
    rest = Constant<value_ints = [3, -1]>()
    target = Concat<axis = 0>(listed, middle, rest)
    y = Reshape(x, target)
    z = Neg(mask)
}
"""
SCALED = """
scaled (float[2, 3] x, int32[n] k, bool[1] flag) => (float[2, 3] y) {
    factor = CastLike(k, x)
    product = Mul(x, factor)
    y = Where(flag, product, x)
}
"""


@pytest.mark.parametrize("level", LEVELS)
def test_shape_arithmetic_leaves_no_kernel(level):
    model = parse(HEADS)
    feeds = feeds_for(model, batch=2, tokens=5)
    result = check(model, feeds, opt_level=level, dim={"batch": 2, "tokens": 5})
    assert result.kernels == [["Reshape"], ["Neg"]]


def test_one_inputs_shape_fixes_the_dimensions_that_others_share():
    model = parse(HEADS)
    check(model, feeds_for(model, batch=3, tokens=1), input_shapes={"mask": [3, 1]})


def test_declared_shapes_of_intermediates_and_outputs_are_ignored():
    model = parse("g (float[n, 4] x) => (float[?, ?] y) { t = Relu(x)  y = Transpose(t) }")
    feeds = feeds_for(model, n=3)
    expected = reference(model, feeds)["y"]
    model.graph.value_info.append(helper.make_tensor_value_info("t", TensorProto.INT8, [1, 4, 4]))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, [4, 1]))
    assert_close(run(model, feeds, dim={"n": 3}).outputs["y"], expected)


@pytest.mark.parametrize("level", [0, 3])
def test_constants_in_every_form(level):
    model = parse("""
    g (float[3, 4] x) => (float a, float[?] b, int64 c, int64[?] d, uint8[?] e, float[?, ?] f,
                          int32[?, ?] g, int64 h, float[?] i, int64[?] j, int64[?] k,
                          double[?, ?] l, int64[?, ?] m, float[?, ?] n, int64[?] o) {
        a = Constant<value_float = 2.5>()
        b = Constant<value_floats = [0.25, -1.0]>()
        c = Constant<value_int = -7>()
        d = Constant<value_ints = [2, 3]>()
        e = Constant<value = uint8[2] {1, 255}>()
        f = ConstantOfShape(d)
        g = ConstantOfShape<value = int32[1] {9}>(d)
        h = Size(x)
        step = Constant<value_float = -0.75>()
        stop = Constant<value_float = -1.0>()
        i = Range(a, stop, step)
        three = Constant<value_int = 3>()
        j = Range(c, h, three)
        k = Range(h, c, three)
        l = EyeLike<k = -1, dtype = 11>(x)
        m = NonZero(g)
        keep = Constant<value = bool[3] {1, 0, 1}>()
        n = Compress<axis = 1>(x, keep)
        o = Shape<start = -9, end = 9>(x)
    }""")
    check(model, feeds_for(model), opt_level=level)


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]], ids=["flat", "coordinates"])
def test_sparse_weights(indices):
    values = numpy_helper.from_array(np.float32([3, -4]), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), [2, 3])
    model = parse("g (float[2, 3] x) => (float[2, 3] y) { y = Sum(x, w, c) }")
    model.graph.sparse_initializer.append(sparse)
    model.graph.node.insert(0, helper.make_node("Constant", [], ["c"], sparse_value=sparse))
    result = run(model, {"x": np.ones((2, 3), np.float32)})
    assert result.outputs["y"].tolist() == [[1, 7, 1], [1, 1, -7]]


def run_in_little_memory(model, feeds, **options):
    tracemalloc.start()
    try:
        result = run(model, feeds, **options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak + result.graph["arena_bytes"] + result.graph["params_bytes"] < 50e6
    return result.outputs


def test_a_huge_fill_takes_no_memory_for_its_shape():
    model = parse("""
    g () => (int64[2] size) <int64[2] shape = {100000, 100000}> {
        ones = ConstantOfShape<value = float[1] {1.0}>(shape)
        doubled = Add(ones, ones)
        size = Shape(doubled)
    }""")
    assert run_in_little_memory(model, {}, opt_level=0)["size"].tolist() == [100000, 100000]


def test_a_huge_fill_is_not_stored_for_the_part_that_is_read():
    model = parse("""
    g (float[4] x) => (float[1, 4] y)
        <int64[2] shape = {10000, 10000}, int64[2] starts = {5, 5}, int64[2] ends = {6, 9}> {
        ones = ConstantOfShape<value = float[1] {1.0}>(shape)
        corner = Slice(ones, starts, ends)
        y = Add(x, corner)
    }""")
    outputs = run_in_little_memory(model, {"x": np.float32([0, 1, 2, 3])})
    assert outputs["y"].tolist() == [[1, 2, 3, 4]]


def opset_sampler(opset):
    """The operators whose attributes became inputs, each written as its opset has it."""
    net = Net(opset)
    x = net.input("x", net.randn(1, 4, 5, 6))

    def op(kind, source, since, out=None, dtype=np.int64, **moved):
        if opset < since:
            return net.op(kind, source, out=out, **moved)
        return net.op(kind, source, *(net.const(v, dtype) for v in moved.values()), out=out)

    outputs = [
        op("Clip", x, 11, dtype=np.float32, min=-0.5, max=0.0),
        op("Slice", x, 10, starts=[1, -4], ends=[3, 99], axes=[1, 3]),
        op("Pad", x, 11, pads=[0, 0, 1, 2, 0, 1, 0, 1]),
        op("Unsqueeze", op("Squeeze", x, 13, axes=[0]), 13, axes=[1, 4]),
        op("ReduceSum", x, 13, axes=[1, 2]),
        op("ReduceMax", x, 18, axes=[3]),
        op("Dropout", x, 12, dtype=np.float32, ratio=0.3),
        *op("Split", net.op("Transpose", x), 13, out=["head", "tail"], split=[2, 4]),
        net.op("Softmax", x),
        net.op("LogSoftmax", x, axis=2),
        net.op("Hardmax", x, axis=1),
    ]
    if opset < 10:
        outputs.append(op("Upsample", x, 9, dtype=np.float32, scales=[1.0, 1.0, 2.0, 3.0]))
        outputs += net.op("TopK", x, k=2, out=["values", "places"])
    else:
        roi = [net.const([])] if opset > 10 else []
        outputs.append(net.op("Resize", x, *roi, net.const([1, 1, 2, 1.5]), mode="linear"))
        outputs += net.op("TopK", x, net.ints(2), out=["values", "places"])
    return net.model(*outputs, opset=opset), net.feeds


@pytest.mark.parametrize(
    "opset",
    [n if n in (7, 10, 12, 18) else pytest.param(n, marks=pytest.mark.slow) for n in range(7, 24)],
)
def test_each_opset_has_its_own_semantics(opset):
    check(*opset_sampler(opset))


def test_split_without_sizes():
    model = parse("""
    g (float[7, 2] x) => (float[?, ?] a, float[?, ?] b, float[?, ?] c) {
        a, b, c = Split<num_outputs = 3>(x)
    }""")
    check(model, feeds_for(model))
    model.opset_import[0].version = 13
    del model.graph.node[0].attribute[:]
    assert "no 3 equal parts" in refusal(model)


def test_weights_listed_as_inputs_are_not_fed_and_can_be_replaced():
    net = Net()
    y = net.op("Mul", net.input("x", net.randn(3)), net.const([1, 2, 3], name="w"))
    model = net.model(y, constants_as_inputs=True)
    assert [port["name"] for port in check(model, net.feeds).graph["inputs"]] == ["x"]
    assert_close(run(model, net.feeds, const={"w": 2}).outputs[y], 2 * net.feeds["x"])


def test_const_fixes_an_input_and_its_open_shape():
    x = np.ones((2, 3), np.float32)
    result = run(parse(SCALED), {"x": x}, const={"k": [4, 5, 6], "flag": 1})
    assert [port["name"] for port in result.graph["inputs"]] == ["x"]
    assert result.outputs["y"].tolist() == [[4, 5, 6]] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"const": {"k": [1.5]}}, "1.5, which int32 cannot hold"),
        ({"const": {"k": [2**31]}}, "2147483648, which int32 cannot hold"),
        ({"const": {"k": [1], "flag": 2}}, "2, which bool cannot hold"),
        ({"const": {"k": "one"}}, "give a number"),
        ({"const": {"k": [[1], [2, 3]]}}, "give a number"),
        ({"const": {"k": [1], "x": [1, 2]}}, "the shape [2], but it is float32[2, 3]"),
        ({"const": {"q": 1}}, "no such input\n  it has: 'x', 'k', 'flag'"),
        ({"const": {"k": 1}}, "--dim n=1"),
        ({"dim": {"m": 1}}, "no such open dimension\n  it has: 'n'"),
        ({"dim": {"n": -1}}, "whole number"),
        ({"dim": {"n": 1.5}}, "whole number"),
        (
            {"dim": {"n": 2}},
            "Mul node 'product': the shapes [2, 3] and [2] do not broadcast\n"
            "  check the shapes that the flags give",
        ),
        ({"dim": {"n": 1}, "input_shapes": {"k": [3]}}, "the shape [3], but it is [1]"),
        ({"input_shapes": {"k": [1, 1]}}, "the shape [1, 1], but it is [n]"),
        ({"input_shapes": {"k": 3}}, "list of whole numbers"),
        ({"input_shapes": {"x": [4, 3]}}, "only open dimensions"),
        ({"input_shapes": {"y": [1]}}, "no such input"),
        ({"output_names": ["produce"]}, "nearest names are: 'product'"),
        ({"output_names": ["y", "y"]}, "twice"),
    ],
)
def test_flags_that_do_not_fit_the_model(options, message):
    assert message in refusal(parse(SCALED), **options)


def test_open_dimensions_come_with_the_flags_that_fix_them_all():
    model = parse("g (float[b, 3] x, float[b, t] m, float[?, 3] u, float[1] r) => (float x) {}")
    model.graph.input[3].type.tensor_type.ClearField("shape")
    assert refusal(model).splitlines() == [
        'input "x" has a dimension that is not fixed: [b, 3]',
        '  input "m" has a dimension that is not fixed: [b, t]',
        '  input "u" has a dimension that is not fixed: [?, 3]',
        '  input "r" has no declared shape',
        "  fix it with --dim b=1..8 --dim t=1..512 --input-shapes 'u:[1..8,3] r:[...]'",
    ]


def test_a_shape_that_is_an_input_names_const_on_a_gpu():
    model = parse("g (float[6] x, int64[2] s) => (float[?, ?] y) { t = Abs(s)  y = Reshape(x, t) }")
    message = refusal(model, target="cuda")
    assert "Reshape node 'y': on CUDA, its shape must be known at build time" in message
    assert "--const s=" in message
    x = np.arange(6, dtype=np.float32)
    assert_close(run(model, {"x": x}, const={"s": [-3, 2]}).outputs["y"], x.reshape(3, 2))


def test_nodes_may_come_in_any_order():
    model = parse(HEADS)
    feeds = feeds_for(model, batch=1, tokens=2)
    expected = reference(model, feeds)
    nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in model.graph.node]
    del model.graph.node[:]
    model.graph.node.extend(reversed(nodes))
    assert_close(run(model, feeds, dim={"batch": 1, "tokens": 2}).outputs["y"], expected["y"])
