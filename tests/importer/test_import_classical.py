"""What a build says of an ai.onnx.ml model, and what it refuses."""

import numpy as np
import onnx
import pytest
from classical_cases import (
    CASES,
    check,
    compare,
    finished,
    made,
    ml,
    regressor,
    table,
    tree_ensemble,
    trees,
)
from command_line import cli, succeeds
from onnx_text import parse, refusal
from support import Net, assert_close, reference, run

import packager
from packager.runtime.manifest import read_manifest

STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_featureids": [1, 0, 0],
    "nodes_values": [0.5, 0, 0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
    "target_treeids": [0, 0],
    "target_nodeids": [1, 2],
    "target_ids": [0, 0],
    "target_weights": [3.0, 4.0],
    "n_targets": 1,
}
ROWS = np.float32([[9, 0], [0, 1]])


def stump(**changes):
    net = Net()
    y = ml(net, "TreeEnsembleRegressor", net.input("x", ROWS), out="y", **STUMP | changes)
    return finished(net, [y])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"nodes_truenodeids": [7, 0, 0]}, "tree 0 has no node 7, which a branch leads to"),
        ({"nodes_truenodeids": [0, 0, 0]}, "tree 0 has a cycle"),
        ({"nodes_nodeids": [0, 1, 1]}, "tree 0 has node 1 twice"),
        ({"nodes_featureids": [2, 0, 0]}, "it tests feature 2"),
        ({"nodes_featureids": [-1, 0, 0]}, "it tests feature -1"),
        ({"nodes_values": [0.5]}, "it has 1 nodes_values, not 3"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "its mode 'BRANCH' is unknown"),
        ({"target_ids": [0, 1]}, "a leaf votes for the target 1, and there are 1"),
        ({"target_nodeids": [1, 5]}, "tree 0 has no node 5, which has a weight"),
        ({"base_values": [1.0, 2.0]}, "it has 2 base_values, not 1"),
        ({"post_transform": "TANH"}, "its post_transform 'TANH' is unknown"),
        ({"n_targets": 2**40}, "TreeEnsembleRegressor"),
    ],
)
def test_a_damaged_tree_is_refused(changes, cause):
    first, _, fix = refusal(stump(**changes)).partition("\n  ")
    assert cause in first
    assert fix


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            '(string[2] x) => (y) { y = ML.OneHotEncoder<cats_strings=["a"]>(x) }',
            "input 'x' has the element type string",
        ),
        (
            '(int64[2] x) => (y) { s = ML.LabelEncoder<keys_int64s=[1], values_strings=["a"]>(x)\n'
            "y = Equal(s, s) }",
            "it reads strings, which a bundle can only give as an output",
        ),
        (
            '(int64[2] x) => (y) { s = ML.LabelEncoder<keys_int64s=[1], values_strings=["a"]>(x)\n'
            "both = SequenceConstruct(s, s)  y = ConcatFromSequence<axis=0>(both) }",
            "it reads strings",
        ),
        (
            "(int64[2] x, bool c) => (y) { y = If(c) <then_branch = a () => (s) {\n"
            's = ML.LabelEncoder<keys_int64s=[1], values_strings=["a"]>(x) },\n'
            "else_branch = b () => (s) {\n"
            's = ML.LabelEncoder<keys_int64s=[1], values_strings=["b"]>(x) }> }',
            "its subgraph gives strings",
        ),
        (
            "(float[2, 3] x) => (y) { y = ML.ZipMap<classlabels_int64s=[1, 2]>(x) }",
            "not rows of 2 scores",
        ),
        (
            "(float[2, 3] x) => (y) { y = ML.LinearRegressor<coefficients=[1.0, 2.0]>(x) }",
            "its 2 coefficients are not 1 for each feature",
        ),
    ],
)
def test_what_cannot_be_numbers_or_does_not_fit_is_refused(text, cause):
    assert cause in refusal(parse(f"g {text.replace('ML', 'ai.onnx.ml')}", **{"ai.onnx.ml": 2}))


def test_an_unknown_category_fails_the_run(tmp_path):
    net = Net()
    y = ml(net, "OneHotEncoder", net.input("x", np.int64([5, 2])), cats_int64s=[2, 5], zeros=0)
    packager.build(finished(net, [y]), tmp_path)
    with packager.load(tmp_path) as bundle:
        with pytest.raises(packager.PackagerError, match="a value is none of its categories"):
            bundle.run({"x": np.int64([5, 3])})
        assert bundle.run(net.feeds)[y].tolist() == [[0, 1], [1, 0]]


def test_the_build_tells_of_labels_and_verify_reads_them(tmp_path):
    model, _ = made("forest_with_strings_and_maps")
    onnx.save(model, path := tmp_path / "model.onnx")
    told = succeeds("build", path, "-o", tmp_path / "out").err
    assert told.count("has strings, and the bundle gives indices") == 1
    assert told.count("is a sequence of maps") == 2
    names = ["oak", 'a "b" */', "é\\"]
    ports = read_manifest(tmp_path / "out")["outputs"]
    assert [port["labels"] for port in ports] == [names, names, [9, 2, 5]]
    assert [port["name"] for port in ports] == [each.name for each in model.graph.output]
    assert "skipped" not in succeeds("verify", path, tmp_path / "out").err


def test_several_classifiers_give_joined_strings_and_a_sequence(tmp_path):
    """As skl2onnx exports a MultiOutputClassifier."""
    net, labels, scores = Net(), [], []
    x = net.input("x", net.randn(20, 4))
    for n, names in enumerate((["no", "yes"], ["oak", "no", "elm"])):
        attrs = {"coefficients": net.randn(4 * len(names)), "intercepts": net.randn(len(names))}
        ml(net, "LinearClassifier", x, out=[f"l{n}", f"s{n}"], classlabels_strings=names, **attrs)
        labels.append(net.op("Reshape", f"l{n}", net.ints(-1, 1)))
        scores.append(f"s{n}")
    outputs = (
        net.op("Concat", *labels, axis=1, out="y"),
        net.op("SequenceConstruct", *scores, out="p"),
    )
    onnx.save(model := finished(net, outputs), path := tmp_path / "model.onnx")
    told = succeeds("build", path, "-o", tmp_path / "out").err
    assert "output 'p' is a sequence, and the bundle gives 'p.0', 'p.1'" in told
    names, (first, second) = reference(model, net.feeds).values()
    with packager.load(tmp_path / "out") as bundle:
        ports = read_manifest(tmp_path / "out")["outputs"]
        compare(bundle.run(net.feeds), ports, {"y": names, "p.0": first, "p.1": second})
    assert "p.1" in succeeds("verify", path, tmp_path / "out").out
    model.graph.node[2].attribute[1].floats[0] += 1
    onnx.save(model, path)
    assert 'output "p.1"' in cli("verify", path, tmp_path / "out").err


def test_a_softmax_is_the_specifications_and_the_build_says_so(caplog):
    def model(transform):
        net = Net()
        y = tree_ensemble(net, net.input("x", table(net)), np.float32, post_transform=transform)
        return finished(net, [y], 5), net.feeds

    (scores,), (actual,) = reference(*model(0)).values(), run(*model(1)).outputs.values()
    powers = np.exp(scores.astype(float))
    assert_close(actual, powers / powers.sum(1, keepdims=True))
    assert "onnxruntime swaps 1 and 2" in caplog.text


def test_a_target_with_no_vote_keeps_its_base_value(caplog):
    outputs = run(stump(n_targets=2, base_values=[10.0, 20.0]), {"x": ROWS}).outputs
    assert outputs["y"].tolist() == [[13, 20], [14, 20]]
    assert "a target with no vote gets its base value" in caplog.text


def test_a_transform_that_onnxruntime_skips_is_told_of(caplog):
    check(stump(post_transform="LOGISTIC"), {"x": ROWS})
    assert "skips the post_transform LOGISTIC of a lone score" in caplog.text


def test_a_forest_is_two_kernels_however_large():
    net = Net()
    y = regressor(net, net.input("x", table(net)), trees(net, 60, 6, ["BRANCH_LEQ"], gaps=[0]))
    assert check(finished(net, [y]), net.feeds).kernels == [["TreeKeys"], ["TreeWalk"]]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_verify_accepts_each_operator(name, tmp_path):
    model, feeds = made(name)
    onnx.save(model, path := tmp_path / "model.onnx")
    np.savez(tmp_path / "in.npz", **feeds)
    packager.build(path, tmp_path / "out")
    succeeds("verify", path, tmp_path / "out", "--inputs", tmp_path / "in.npz")
