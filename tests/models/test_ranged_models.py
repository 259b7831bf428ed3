"""One bundle for a range of sizes, against onnxruntime."""

import json
import random

import numpy as np
import pytest
from guarded import Guarded
from networks import resnet18
from random_graphs import open_graph
from ranged_cases import opened
from support import LEVELS, Net, assert_close, reference, slow_unless

import packager
from packager.runtime.ranges import Ranges


def graph_of(bundle):
    return json.loads((bundle / "graph.json").read_text())


def check(bundle, model, feeds):
    outputs = bundle.run(feeds)
    for name, expected in reference(model, feeds).items():
        assert_close(outputs[name], expected)


@pytest.mark.parametrize("seed", [slow_unless(seed < 3, seed) for seed in range(80)])
def test_a_random_graph_at_random_sizes(seed, tmp_path):
    (model, shapes), rng, net = open_graph(seed), random.Random(seed), Net(seed)
    own = {
        name: int(name[1:]) for shape in shapes.values() for name in shape if isinstance(name, str)
    }
    dim = {name: f"1..{2 * size + 3}@{rng.randint(1, 2 * size)}" for name, size in own.items()}
    packager.build(opened(model, shapes), tmp_path, dim=dim, opt_level=LEVELS[-1 - seed % 6 % 4])
    graph = graph_of(tmp_path)
    ranges = Ranges.of(graph)
    spans = {each["name"]: (each["low"], each["high"]) for each in graph.get("dimensions", ())}
    drawn = [{name: rng.randint(*span) for name, span in spans.items()} for _ in range(200)]
    ends = [{name: span[end] for name, span in spans.items()} for end in (0, 1)]
    # The sizes that the graph was grown at must be among those that it takes.
    tried = [{name: own[name] for name in spans}, *filter(ranges.allows, ends + drawn)][:8]
    with packager.load(tmp_path) as bundle:
        for sizes in tried:
            inputs = {
                x["name"]: [ranges.evaluate(n, sizes) for n in x["shape"]] for x in graph["inputs"]
            }
            check(bundle, model, {name: net.randn(*shape) for name, shape in inputs.items()})


@pytest.mark.parametrize("level", [3, slow_unless(False, 0)])
def test_an_axis_of_no_element_or_one_is_not_written_when_empty(level):
    net = Net()
    x = net.input("x", net.randn(1, 4, 6, 20))
    first = net.op("Slice", net.op("Relu", x), net.ints(0), net.ints(1), net.ints(0))
    outputs = [
        net.op("Tanh", first),
        net.op("Concat", first, x, axis=0),
        net.op("ReduceSum", first, net.ints(0)),
        net.op("Softmax", first),
        net.op("MatMul", first, net.weight(20, 70)),
        net.op("MaxPool", net.conv(first, 4, 8, [3, 3], pads=[1] * 4), kernel_shape=[1, 1]),
    ]
    model = opened(net.model(*outputs), {"x": ("n", 4, 6, 20)})
    guarded = Guarded(model, "host", level, dim={"n": "0..3@2"})
    for count in (0, 1, 3):
        feeds = {"x": net.randn(count, 4, 6, 20)}
        results = guarded.run(feeds, at_end=True)
        for name, expected in reference(model, feeds).items():
            assert_close(results[name], expected)


def test_shape_arithmetic_on_a_ranged_length(tmp_path):
    """A position table, a causal mask, heads, and a scale that the model works out in floats."""
    net = Net()
    op, ints = net.op, net.ints
    x = net.input("x", net.randn(1, 1, 32))
    shape = op("Shape", x)
    length = op("Gather", shape, net.const(1, np.int64))
    counting = op("Range", net.const(0, np.int64), length, net.const(1, np.int64))
    table = op("Slice", net.weight(40, 32), ints(0), op("Unsqueeze", length, ints(0)))
    split = op("Concat", op("Slice", shape, ints(0), ints(2)), ints(2, 16), axis=0)
    heads = op("Transpose", op("Reshape", op("Add", x, table), split), perm=[0, 2, 1, 3])
    scores = op("MatMul", heads, op("Transpose", heads, perm=[0, 1, 3, 2]))
    is_past = op("LessOrEqual", counting, op("Unsqueeze", counting, ints(1)))
    weights = op("Softmax", op("Where", is_past, scores, net.const(-1e9)))
    y = op("Reshape", op("Transpose", op("MatMul", weights, heads), perm=[0, 2, 1, 3]), shape)
    kept = op("Cast", op("Floor", op("Mul", op("Cast", length, to=1), net.const(0.7))), to=7)
    front = op("Slice", y, ints(0), op("Unsqueeze", kept, ints(0)), ints(1))
    model = opened(net.model(front, shape), {"x": ("batch", "length", 32)})
    packager.build(model, tmp_path, dim={"batch": "1..3", "length": "1..64@16"})

    graph = graph_of(tmp_path)
    assert "attention" in {node["algorithm"] for node in graph["nodes"]}
    with packager.load(tmp_path) as bundle:
        assert bundle.inputs[0].max_shape == (3, 40, 32)  # which the table sets
        for batch, length in ((1, 1), (2, 10), (3, 17), (1, 30), (3, 40)):
            check(bundle, model, {"x": net.randn(batch, length, 32)})


def test_a_size_that_the_model_cannot_take_is_refused(tmp_path):
    net = Net()
    x = net.input("x", net.randn(1, 8, 4))
    pooled = net.op("MaxPool", x, kernel_shape=[4], strides=[4])
    y = net.op("Add", x, net.op("Resize", pooled, "", net.const([1, 1, 4])))
    model = opened(net.model(y), {"x": (1, 8, "width")})
    packager.build(model, tmp_path, dim={"width": "1..50"})

    with packager.load(tmp_path) as bundle:
        with pytest.raises(
            packager.RequestError, match=r'(?s)"x".*"width".*multiple of 4 from 4 to 48'
        ):
            bundle.run({"x": net.randn(1, 8, 18)})
        check(bundle, model, {"x": net.randn(1, 8, 20)})


def test_a_far_size_gets_a_version_of_its_own(tmp_path):
    net = Net()
    y = net.op("MatMul", net.input("x", net.randn(1, 256)), net.weight(256, 128))
    model = opened(net.model(y), {"x": ("rows", 256)})
    packager.build(model, tmp_path, dim={"rows": "1..200@1"})

    (node,) = graph_of(tmp_path)["nodes"]
    (version,) = node["versions"]
    assert (node["schedule"]["rows"], version["tasks"]) == (1, 0)
    assert version["schedule"]["rows"] > 1
    with packager.load(tmp_path) as bundle:
        for rows in (1, 2, 3, 7, 25, 200):
            check(bundle, model, {"x": net.randn(rows, 256)})


def test_a_kernel_that_takes_little_of_the_time_gets_no_version(tmp_path):
    net = Net()
    y = net.op("MatMul", net.input("x", net.randn(1, 1024)), net.weight(1024, 16))
    y = net.op("MatMul", net.op("Relu", y), net.weight(16, 16))
    packager.build(opened(net.model(y), {"x": ("n", 1024)}), tmp_path, dim={"n": "1..200@1"})

    assert [len(node.get("versions", ())) for node in graph_of(tmp_path)["nodes"]] == [1, 0]


@pytest.mark.parametrize("group", [1, slow_unless(False, 3), slow_unless(False, 24)])
def test_padding_that_is_wider_than_a_tile(group, tmp_path):
    net = Net()
    x = net.input("x", net.randn(1, 24, 1))
    y = net.conv(x, 24, 24, [41], pads=[20, 19], group=group)
    model = opened(net.model(y), {"x": (1, 24, "n")})
    packager.build(model, tmp_path, dim={"n": "2..120@90"})

    assert {"direct", "grouped", "depthwise", "narrow_groups"} & {
        node["algorithm"] for node in graph_of(tmp_path)["nodes"]
    }
    with packager.load(tmp_path) as bundle:
        for length in (*range(2, 60), 90, 120):
            check(bundle, model, {"x": net.randn(1, 24, length)})


def test_a_run_tables_the_taps_of_a_position_table_that_it_interpolates(tmp_path):
    net = Net()
    x = net.input("x", net.randn(1, 24, 1, 1))
    table = net.const(net.randn(1, 24, 7, 7))
    y = net.op("Add", x, net.op("Resize", table, "", "", net.op("Shape", x), mode="cubic"))
    model = opened(net.model(y), {"x": (1, 24, "h", "w")})
    packager.build(model, tmp_path, dim={"h": "1..40", "w": "1..40"})

    assert [node["ops"] for node in graph_of(tmp_path)["nodes"]][:2] == [["ResizeTaps"]] * 2
    with packager.load(tmp_path) as bundle:
        for h, w in ((1, 1), (7, 7), (5, 19), (40, 33)):
            check(bundle, model, {"x": net.randn(1, 24, h, w)})


def test_a_far_size_gives_the_same_bits_on_many_threads(tmp_path):
    net = Net()
    y = net.op("MatMul", net.input("x", net.randn(1, 1536)), net.weight(1536, 384))
    packager.build(opened(net.model(y), {"x": ("n", 1536)}), tmp_path, dim={"n": "1..2048@256"})

    with packager.load(tmp_path, threads=1) as alone, packager.load(tmp_path, threads=64) as many:
        for feeds in ({"x": net.randn(rows, 1536)} for rows in (1, 8, 256)):
            assert many.run(feeds)[y].tobytes() == alone.run(feeds)[y].tobytes()


def two_layers():
    net = Net()
    x = net.conv(net.input("x", net.randn(1, 64, 14, 14)), 64, 128, [3, 3], pads=[1] * 4)
    return net.model(net.conv(net.op("Relu", x), 128, 128, [1, 1])), net.feeds


@pytest.mark.parametrize("make", [two_layers, slow_unless(False, lambda: resnet18(224))])
def test_the_version_for_many_threads_gives_the_same_bits(make, tmp_path):
    model, feeds = make()
    packager.build(model, tmp_path)

    versions = [each for node in graph_of(tmp_path)["nodes"] for each in node.get("versions", ())]
    assert any(1 < each["min_threads"] <= 64 and each["tasks"] >= 24 for each in versions)
    with packager.load(tmp_path, threads=1) as alone, packager.load(tmp_path, threads=64) as many:
        check(alone, model, feeds)
        for name, array in many.run(feeds).items():
            assert array.tobytes() == alone.run(feeds)[name].tobytes()
