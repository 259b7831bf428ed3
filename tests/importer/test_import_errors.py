"""Models that cannot be built get one message that names the cause."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_text import feeds_for, parse, refusal
from support import assert_close, check, run

from packager.import_.survey import survey_model

DETECTOR = """
g (float[1, 6, 4] raw, float[1, 1, 6] logits) => (int64[?, 3] kept, int64[?, ?] found) {
    boxes = Abs(raw)
    scores = Sigmoid(logits)
    [suppress] kept = Suppression(boxes, scores)
    [where] found = NonZero(scores)
}
"""


def test_everything_that_is_refused_comes_at_once():
    model = parse(
        """
    g (float[n] x, bool flag) => (float[?] y, float[?] z) {
        [first] a = Mystery(x)
        b = Relu(a)
        [second] c = Mystery(b)
        [noise] d = Noise(c)
        [unused] e = Unneeded(d)
        y = If(flag) <
            then_branch = t () => (float[?] r) { [inside] r = vendor.Fused(d) },
            else_branch = f () => (float[?] r) { r = local.Wrapper(d) }
        >
        [early] z = Gelu(x)
    }
    <domain: "local", opset_import: ["": 18]> Wrapper (x) => (y) { [deep] y = Enigma(x) }
    """,
        vendor=1,
        local=1,
    )
    message = refusal(model)
    for part in (
        "Mystery: 'first', 'second'",
        "Noise: 'noise'",
        "vendor.Fused: 'inside'",
        "Enigma: 'r/deep'",
        "Gelu (not in opset 18): 'early'",
        "--dim n=1",
    ):
        assert part in message
    assert "Unneeded" not in message


@pytest.mark.parametrize("node", ["NonZero(x)", "Unique(x)", "Compress(x, keep)"])
def test_outputs_whose_size_depends_on_the_data_on_a_gpu(node):
    model = parse(f"g (float[3] x, bool[3] keep) => (float y) {{ [it] y = {node} }}")
    message = refusal(model, target="cuda")
    assert f"{node.partition('(')[0]} node 'it': the size of its output depends on" in message
    assert "--output-names" in message


def test_output_names_cuts_a_model_before_what_is_refused():
    model = parse(DETECTOR)
    assert "'suppress' reads 'boxes', 'scores'" in refusal(model)
    assert "that is a node, which gives: 'kept'" in refusal(model, output_names=["suppress"])
    feeds = feeds_for(model)
    outputs = run(model, feeds, output_names=["scores", "boxes"]).outputs
    assert list(outputs) == ["scores", "boxes"]
    assert_close(outputs["boxes"], np.abs(feeds["raw"]))
    assert_close(outputs["scores"], 1 / (1 + np.exp(-feeds["logits"])))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("a = Relu(y)  y = Add(a, x)", "a cycle through"),
        ("y = Add(x, y)", "a cycle through Add node 'y'"),
        ("y = Add(x, ghost)", "Add node 'y' needs 'ghost', which nothing defines"),
        ("z = Relu(x)", "an output needs 'y', which nothing defines"),
        ("y = Relu(x)  y = Neg(x)", "gives 'y', which exists already"),
        ("x = Relu(i)  y = Neg(x)", "gives 'x', which exists already"),
        ("y = Add(x)", "needs at least 2 inputs, and has 1"),
        ("y = Relu(x, x)", "at most 1 inputs, and has 2"),
        ("y, z = Relu(x)", "at most 1 outputs, and has 2"),
        ('y = Add("", x)', "its input A is missing"),
        ("y = Add(x, i)", "mix float32 and int64"),
        ("y = Sqrt(i)", "cannot be int64[2]"),
        ("y = Gather(x, x)", "its input indices cannot be float32[2, 3]"),
        ("s = SequenceConstruct(x)  y = Relu(s)", "cannot be a sequence"),
        ("y = SequenceLength(x)", "cannot be float32[2, 3]"),
        ("y = Concat(x, x)", "lacks the attribute axis"),
        ("y = Softmax<axis = 1.0>(x)", "its attribute axis must be int"),
        ("y = Softmax<axis = 2>(x)", "axis 2 is out of range"),
        ("y = ReduceSum<keepdims = 2>(x)", "keepdims must be 0 or 1"),
        ("a = Constant<value = int64[1, 1, 0] {}>()  y = CumSum(x, a)", "not a single value"),
        ("y = Relu<alpha = 1.0>(x)", "no attribute 'alpha'"),
        ("y = MatMul(x, x)", "cannot be multiplied"),
        ("y = Conv(x, x)", "Conv node 'y'"),
        ("y = Cast<to = 14>(x)", "is not supported"),
        ('y = Constant<value_string = "a">()', "strings are not supported"),
        ("s = Constant<value_ints = [-2, -3]>()  y = Reshape(x, s)", "Reshape node 'y'"),
        ("s = Constant<value_ints = [-2]>()  y = ConstantOfShape(s)", "the shape [-2]"),
        ("s = Constant<value_ints = [9999999, 9999999]>()  y = ConstantOfShape(s)", "s size is"),
        ("s = Constant<value = int64[2, 2] {1, 1, 2, 3}>()  y = Reshape(x, s)", "not a list"),
        ("s = Constant<value_int = 0>()  y = Range(s, s, s)", "never gets from 0 to 0"),
    ],
)
def test_malformed_graphs(nodes, message):
    assert message in refusal(parse(f"g (float[2, 3] x, int64[2] i) => (float y) {{ {nodes} }}"))


def test_an_attribute_that_a_function_body_cannot_take():
    model = parse("g (uint8[8] x) => (uint8[?] y) { y = Pack<bits = 9>(x) }", opset=29)
    assert "Pack node 'y': bits must be" in refusal(model)


def test_opsets_out_of_range():
    text = "g (float[2] x) => (float[2] y) { y = Add(x, x) }"
    assert "before opset 7" in refusal(parse(text, opset=6))
    assert "pip install --upgrade onnx" in refusal(parse(text, opset=999))
    assert "no graph" in refusal(onnx.ModelProto())


def test_unsupported_element_types_matter_only_where_they_are_used():
    assert "input 's' has the element type string" in refusal(
        parse("g (string s) => (string s) {}")
    )
    model = parse("g (float[2] x) => (float[2] y) { y = Relu(x) }")
    feeds = feeds_for(model)
    model.graph.initializer.append(helper.make_tensor("z", TensorProto.COMPLEX64, [1], [1j]))
    check(model, feeds)
    assert "tensor 'z' has the element type complex64" in refusal(model, output_names=["z"])


def test_survey(tmp_path):
    model = parse(
        """
    g (float[batch, ?] x, string[1] s, bool flag) => (int64[?, ?] y, int64[?, ?] z) {
        shape = Shape(x)
        ones = ConstantOfShape(shape)
        [static] y = NonZero(ones)
        z = If(flag) <
            then_branch = t () => (int64[?, ?] r) { [dynamic] r = NonZero(x) },
            else_branch = f () => (int64[?, ?] r) { r = vendor.Fused(x) }
        >
    }""",
        vendor=1,
    )
    onnx.save(model, tmp_path / "model.onnx")
    survey = survey_model(tmp_path / "model.onnx")
    assert [(t.name, t.dtype, t.shape) for t in survey.inputs] == [
        ("x", "float32", ("batch", "?")),
        ("s", "string", (1,)),
        ("flag", "bool", ()),
    ]
    assert (survey.opset, survey.open_dimensions) == (18, ("batch",))
    counts = {"Shape": 1, "ConstantOfShape": 1, "NonZero": 2, "If": 1, "vendor.Fused": 1}
    assert survey.operators == counts
    operators, strings = survey.refusals
    assert "NonZero" not in operators
    assert "vendor.Fused: 'r'" in operators
    assert "input 's'" in strings


def test_a_survey_sees_past_open_dimensions_without_blaming_them(tmp_path):
    model = parse("""
    g (float[n, c] x, int64[2] s) => (float[?, ?] y, float[?, ?] z) <float[2, 1] w = {1, 2}> {
        y = MatMul(x, w)
        z = ConstantOfShape(s)
    }""")
    onnx.save(model, tmp_path / "model.onnx")
    (message,) = survey_model(tmp_path / "model.onnx").refusals
    assert "--max-size z=" in message


def test_several_causes_each_have_their_own_line():
    inputs = "float[a] x, float[b] z, string[1] s"
    model = parse(f"m ({inputs}) => (float[a] y, string[1] s) {{ y = Add(x, z) }}")
    first, second, fix, other, *_ = refusal(model).split("\n  ")
    assert ('"x"' in first, '"z"' in second) == (True, True)
    assert fix == "fix it with --dim a=1..512 --dim b=1..512"
    assert other.startswith("also: input 's'")
