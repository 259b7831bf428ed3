"""What each pass does to a model, as graph.json shows it. Every build is also run and checked."""

from dataclasses import replace

import pytest
from support import Net, check

import packager
from packager import passes
from packager.pipeline import LoweringOptions

SAME = [1, 1, 1, 1]
TO_NCHW, TO_NHWC = [0, 3, 1, 2], [0, 2, 3, 1]
COPY = ["LayoutTransform"]


def computing(result):
    """The kernels, without the copies from one layout to another."""
    return [ops for ops in result.kernels if ops != COPY]


def operators(result):
    return sorted(op for ops in computing(result) for op in ops)


TAIL = (["Resize"], ["MaxPool"])


def residual_block():
    """With something for each pass to do."""
    net = Net()
    x = net.op("Identity", net.input("x", net.randn(1, 32, 28, 28)))
    weights = net.op("Mul", net.weight(32, 32, 3, 3), net.const(0.5))
    first = net.op("Relu", net.batchnorm(net.op("Conv", x, weights, pads=SAME), 32))
    second = net.batchnorm(net.conv(first, 32, 32, [3, 3], pads=SAME), 32)
    y = net.op("Resize", net.op("Relu", net.op("Add", second, first)), "", net.const([1, 1, 2, 2]))
    return net.model(net.op("MaxPool", y, kernel_shape=[3, 3], strides=[2, 2])), net.feeds


def test_level_0_has_one_generic_kernel_for_each_operator():
    model, feeds = residual_block()
    result = check(model, feeds, opt_level=0)
    assert result.kernels == [[node.op_type] for node in model.graph.node]
    assert set(result.algorithms) == {"generic"}


def test_level_1_simplifies_and_folds():
    result = check(*residual_block(), opt_level=1)
    assert computing(result) == [["Conv"], ["Relu"], ["Conv"], ["Add"], ["Relu"], *TAIL]


def test_level_2_fuses():
    result = check(*residual_block(), opt_level=2)
    assert computing(result) == [["Conv", "Relu"], ["Conv", "Add", "Relu"], *TAIL]
    assert COPY in result.kernels[1:-1]
    assert not any(algorithm.startswith("winograd") for algorithm in result.algorithms)


def test_level_3_uses_winograd_and_converts_layouts_only_at_the_edges():
    result = check(*residual_block(), opt_level=3)
    assert result.kernels == [COPY, ["Conv", "Relu"], ["Conv", "Add", "Relu"], *TAIL, COPY]
    assert all(algorithm.startswith("winograd") for algorithm in result.algorithms[1:3])


@pytest.mark.parametrize(
    ("name", "is_undone"),
    [
        ("fold_constants", lambda result, _: "Mul" in operators(result)),
        ("simplify", lambda _, last_graph: "Identity" in last_graph),
        ("fold_batch_norm", lambda result, _: "BatchNormalization" in operators(result)),
        ("select_templates", lambda result, _: set(result.algorithms) == {"generic"}),
        ("winograd", lambda result, _: result.algorithms.count("direct") == 2),
        ("alter_layout", lambda result, _: COPY in result.kernels[1:-1]),
        ("fuse", lambda result, _: ["Relu"] in result.kernels),
    ],
)
def test_a_disabled_pass_leaves_its_work_undone(name, is_undone, tmp_path):
    result = check(*residual_block(), disable_pass=[name], dump_ir=tmp_path)
    assert is_undone(result, max(tmp_path.glob("*.txt")).read_text())
    assert not list(tmp_path.glob(f"??_{name}.txt"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"disable_pass": ["fusion"]}, "(?s)no pass 'fusion'.*fuse"),
        ({"disable_pass": ["convert_layouts"]}, "no pass 'convert_layouts' to disable"),
        ({"opt_level": 4}, "0, 1, 2 or 3"),
    ],
)
def test_an_unknown_pass_or_level_is_refused(options, message, tmp_path):
    with pytest.raises(packager.PackagerError, match=message):
        packager.build(residual_block()[0], tmp_path, **options)


def test_dump_ir_shows_every_stage_and_leaves_the_bundle_the_same(tmp_path):
    model, dump = residual_block()[0], tmp_path / "ir"
    packager.build(model, tmp_path / "dumped", dump_ir=dump)
    graphs = {path.stem[3:]: path.read_text() for path in sorted(dump.glob("*.txt"))}
    chosen = passes.chosen_passes(3, (), LoweringOptions().device)
    assert list(graphs) == ["import", *(each.name for each in chosen)]
    assert "BatchNormalization" in graphs["simplify"]
    assert "BatchNormalization" not in graphs["fold_batch_norm"]
    assert "float32[1, 32, 28, 28] layout[0, 2, 3, 1]" in graphs["alter_layout"]
    modules = list(dump.glob("*.ll"))
    assert any("winograd" in path.name for path in modules)
    for path in modules:
        assert f"@{path.stem}(" in path.read_text()
        assert f"{path.stem}:" in path.with_suffix(".s").read_text()

    packager.build(model, tmp_path / "plain")
    for path in (tmp_path / "plain").iterdir():
        assert path.read_bytes() == (tmp_path / "dumped" / path.name).read_bytes()


def forget_the_padding(graph):
    nodes = [replace(n, attrs={}) if n.op == "Conv" else n for n in graph.nodes]
    return replace(graph, nodes=tuple(nodes))


def reverse_the_nodes(graph):
    return replace(graph, nodes=graph.nodes[::-1])


def rename_the_output(graph):
    return replace(graph, outputs=dict(zip(["other"], graph.outputs.values(), strict=True)))


@pytest.mark.parametrize(
    ("faulty", "fault"),
    [
        (forget_the_padding, r"gives float32\[1, 32, 26, 26\].*float32\[1, 32, 28, 28\]"),
        (reverse_the_nodes, "before anything computes it"),
        (rename_the_output, "inputs or outputs changed"),
    ],
)
def test_the_verifier_names_the_pass_that_broke_the_graph(faulty, fault, monkeypatch, tmp_path):
    table = (*passes.PASSES[:2], passes.Pass(faulty, level=1), *passes.PASSES[2:])
    monkeypatch.setattr(passes, "PASSES", table)
    message = f"(?s)the pass {faulty.__name__} broke.*{fault}.*--disable-pass {faulty.__name__}"
    with pytest.raises(packager.PackagerError, match=message):
        packager.build(residual_block()[0], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_what_depends_on_constants_alone_is_folded_even_into_an_output():
    net = Net()
    table = net.op("Tanh", net.op("MatMul", net.weight(5, 7), net.weight(7, 3)))
    y = net.op("Add", net.input("x", net.randn(3, 5)), net.op("Transpose", table))
    result = check(net.model(y, table), net.feeds, opt_level=1)
    assert result.kernels == [["Add"], ["Identity"]]


def test_a_large_fill_is_stored_only_if_it_is_a_weight():
    net = Net()
    x, size = net.input("x", net.randn(1, 300)), net.ints(300, 300)
    mask, weights = (net.op("Expand", net.const(fill), size) for fill in (2, 3))
    outputs = net.op("Add", x, mask), net.op("MatMul", x, net.op("Trilu", weights))
    result = check(net.model(*outputs), net.feeds)
    assert "Trilu" not in operators(result)
    assert 1 <= result.graph["params_bytes"] / (4 * 300 * 300) < 1.1


def test_equal_nodes_are_computed_once_and_unused_ones_never():
    net = Net()
    x = net.input("x", net.randn(4, 9))
    net.op("Tanh", x)
    twins = [net.op("Mul", x, net.const(3)) for _ in range(2)]
    other = net.op("Mul", x, net.const(4))
    slopes = [net.op("LeakyRelu", x, alpha=alpha) for alpha in (0.1, 0.2)]
    result = check(net.model(net.op("Sum", *twins, other, *slopes)), net.feeds, opt_level=1)
    assert operators(result) == ["LeakyRelu", "LeakyRelu", "Mul", "Mul", "Sum"]


def test_reshapes_and_transposes_that_cancel_cost_nothing():
    net = Net()
    x = net.op("Tanh", net.input("x", net.randn(2, 3, 4, 5)))
    x = net.op("Transpose", net.op("Transpose", x, perm=TO_NHWC), perm=TO_NCHW)
    x = net.op("Reshape", net.op("Flatten", x), net.ints(6, 20))
    result = check(net.model(net.op("Relu", x)), net.feeds, opt_level=1)
    assert result.kernels == [["Tanh"], ["Relu"]]


def test_scales_and_shifts_by_channel_fold_into_the_weights():
    net = Net()
    x = net.input("x", net.randn(2, 6, 8, 8))
    y = net.op("Conv", x, net.weight(8, 3, 3, 3), group=2, pads=SAME)
    y = net.op("Mul", net.const(net.randn(8, 1, 1)), net.batchnorm(y, 8, epsilon=0.1))
    y = net.op("Add", net.op("Mul", y, net.const(-2)), net.const(net.randn(1, 8, 1, 1)))
    assert operators(check(net.model(y), net.feeds, opt_level=1)) == ["Conv"]


def test_what_is_not_the_convolutions_alone_or_not_by_channel_is_not_folded():
    net = Net()
    x = net.input("x", net.randn(1, 8, 8, 8))
    shared, by_column, fed = (net.conv(x, 8, 8, [1, 1]) for _ in range(3))
    outputs = (
        net.op("Add", net.batchnorm(shared, 8), shared),
        net.op("Mul", by_column, net.const(net.randn(8))),
        net.op("Mul", fed, net.input("gain", net.randn(8, 1, 1))),
    )
    result = check(net.model(*outputs), net.feeds, opt_level=1)
    assert operators(result) == ["Add", "Conv", "Conv", "Conv", "Mul", "Mul", "ScaleShift"]


def test_a_border_of_zeros_becomes_the_convolutions_padding():
    net = Net()
    x = net.input("x", net.randn(1, 8, 9, 11))
    lopsided = net.op("Pad", x, net.ints(0, 0, 0, 2, 0, 0, 1, 3))
    by_axes = net.op("Pad", x, net.ints(1, 0, 2, 4), net.const(0), net.ints(-1, 2))
    twice = net.op("Pad", lopsided, net.ints(0, 0, 1, 0, 0, 0, 0, 0))
    outputs = (
        net.conv(lopsided, 8, 8, [3, 3], pads=[1, 0, 0, 2], strides=[2, 2]),
        net.conv(by_axes, 8, 8, [3, 3], auto_pad="VALID", group=8),
        net.conv(twice, 8, 8, [1, 1]),
    )
    assert operators(check(net.model(*outputs, opset=18), net.feeds)) == ["Conv"] * 3


def test_any_other_border_stays():
    net = Net()
    x, border = net.input("x", net.randn(1, 8, 9, 11)), net.ints(0, 0, 1, 1, 0, 0, 1, 1)
    outputs = (
        net.conv(net.op("Pad", x, border, net.const(0.5)), 8, 8, [3, 3]),
        net.conv(net.op("Pad", x, border, net.input("fill", net.randn())), 8, 8, [3, 3]),
        net.conv(net.op("Pad", x, border, mode="reflect"), 8, 8, [3, 3]),
        net.conv(net.op("Pad", x, border), 8, 8, [2, 2], auto_pad="SAME_UPPER"),
        net.conv(net.op("Pad", x, net.ints(0, 1, 1, 1, 0, 0, 1, 1)), 9, 8, [3, 3]),
        net.conv(net.op("Pad", x, net.ints(0, 0, -1, 1, 0, 0, 1, 1)), 8, 8, [3, 3]),
    )
    assert operators(check(net.model(*outputs), net.feeds)).count("Pad") == len(outputs)


def test_an_old_pad_with_a_value_stays():
    net = Net()
    padded = net.op("Pad", net.input("x", net.randn(1, 4, 5, 5)), pads=[0, 0, 1, 1] * 2, value=2.0)
    model = net.model(net.conv(padded, 4, 4, [3, 3]), opset=10)
    assert "Pad" in operators(check(model, net.feeds))


def test_transposes_around_each_convolution_cancel():
    net = Net()

    def conv(x, cin, cout, size):
        y = net.conv(net.op("Transpose", x, perm=TO_NCHW), cin, cout, [size, size])
        return net.op("Add", net.op("Transpose", y, perm=TO_NHWC), net.const(net.randn(cout)))

    first = net.op("Relu", conv(net.input("x", net.randn(1, 6, 7, 8)), 8, 7, 1))
    second = conv(net.op("Pad", first, net.ints(0, 0, 2, 0, 0, 2, 0, 0)), 7, 7, 3)
    second = net.op("Mul", net.op("Add", first, second), net.const(net.randn(7, 1)))
    y = conv(net.op("Concat", second, first, axis=-1), 14, 5, 1)
    result = check(net.model(y), net.feeds)
    assert result.kernels[:3] == [["Conv", "Relu"], ["Conv", "Add", "Mul"], ["Conv"]]
    assert len(result.kernels) <= 4


def test_a_diamond_fuses_whole_but_not_past_a_tensor_that_others_need():
    net = Net()
    start = net.op("Tanh", net.input("x", net.randn(5, 33)))
    middle = net.op("Mul", net.op("Sigmoid", start), net.op("Relu", start))
    end = net.op("Sigmoid", net.op("Add", middle, net.const(1)))
    result = check(net.model(end, middle), net.feeds, opt_level=2)
    assert result.kernels == [["Tanh", "Sigmoid", "Relu", "Mul"], ["Add", "Sigmoid"]]


def test_branches_are_written_straight_into_their_concat():
    net = Net()
    x = net.conv(net.input("x", net.randn(1, 3, 9, 9)), 3, 16, [1, 1])
    branches = [net.op("Relu", net.conv(x, 16, filters, [1, 1])) for filters in (5, 19)]
    branches.append(net.op("MaxPool", x, kernel_shape=[3, 3], pads=SAME))
    y = net.conv(net.op("Concat", *branches, axis=1), 40, 8, [1, 1])
    result = check(net.model(net.op("GlobalAveragePool", y)), net.feeds)
    leading = [ops[0] for ops in result.kernels]
    assert leading == ["Conv", "Conv", "Conv", "MaxPool", "Conv", "GlobalAveragePool"]


def test_the_arena_is_reused_along_a_chain():
    net = Net()
    x = net.input("x", net.randn(64, 64))
    for _ in range(20):
        x = net.op("Tanh", x)
    result = check(net.model(x), net.feeds, opt_level=0)
    assert result.graph["arena_bytes"] == 2 * net.feeds["x"].nbytes


def test_equal_workloads_share_a_kernel_and_equal_weights_their_bytes(tmp_path):
    net = Net()
    x, weights = net.input("x", net.randn(4, 64)), net.randn(64, 64, scale=0.1)
    for _ in range(6):
        x = net.op("MatMul", x, net.const(weights.copy()))
    result = check(net.model(x), net.feeds, dump_ir=tmp_path)
    assert result.algorithms == ["dense"] * 6
    assert len(list(tmp_path.glob("*.ll"))) == 1
    assert result.graph["params_bytes"] < 1.5 * weights.nbytes


def diamonds(count):
    net = Net()
    x = net.input("x", net.randn(3, 37))
    for _ in range(count):
        scaled = net.op("Mul", x, net.const(net.rng.uniform(0.4, 0.6)))
        x = net.op("Add", scaled, net.op("Tanh", net.op("Add", x, net.const(net.randn(37)))))
    return net.model(x), net.feeds


def test_a_chain_of_diamonds_builds_in_linear_size(tmp_path):
    """Substituted naively, each diamond would double the expression."""
    lines = {}
    for count in (25, 200):
        result = check(*diamonds(count), dump_ir=tmp_path / str(count))
        assert len(result.kernels) < count / 2
        modules = (tmp_path / str(count)).glob("*.ll")
        lines[count] = sum(path.read_text().count("\n") for path in modules)
    assert lines[200] / 200 < 1.1 * lines[25] / 25
