"""Ranges at whose typical sizes a tensor is empty, and shape arithmetic near int64's limits."""

import json

from ranged_cases import opened
from support import Net, assert_close, reference

import packager

END = 2**63 - 1


def check(net, model, path, runs):
    with packager.load(path) as bundle:
        for shapes in runs:
            feeds = {name: net.randn(*shape) for name, shape in shapes.items()}
            outputs = bundle.run(feeds)
            for name, expected in reference(model, feeds).items():
                assert_close(outputs[name], expected)


def test_the_typical_size_moves_to_where_a_product_has_rows(tmp_path):
    net = Net()
    tail = net.op("Slice", net.input("x", net.randn(8, 16)), net.ints(4), net.ints(END))
    model = opened(net.model(net.op("MatMul", tail, net.weight(16, 16))), {"x": ("n", 16)})
    packager.build(model, tmp_path, dim={"n": "1..20@3"})
    assert json.loads((tmp_path / "graph.json").read_text())["dimensions"][0]["typical"] == 5
    check(net, model, tmp_path, [{"x": (n, 16)} for n in (3, 9)])


def test_products_of_which_one_is_empty_at_any_sizes(tmp_path):
    net = Net()
    x, y = (net.input(name, net.randn(8, 16)) for name in "xy")

    def beyond(a, b):
        rows = net.op("Slice", net.op("Shape", b), net.ints(0), net.ints(1))
        return net.op("MatMul", net.op("Slice", a, rows, net.ints(END)), net.weight(16, 16))

    model = opened(net.model(beyond(x, y), beyond(y, x)), {"x": ("n", 16), "y": ("m", 16)})
    packager.build(model, tmp_path, dim={"n": "1..20", "m": "1..20"})
    check(net, model, tmp_path, [{"x": (n, 16), "y": (m, 16)} for n, m in ((9, 2), (2, 9))])


def test_a_float_of_a_size_beyond_int64(tmp_path):
    net = Net()
    size = net.op("Cast", net.op("Shape", net.input("x", net.randn(8))), to=1)
    model = opened(net.model(net.op("Floor", net.op("Mul", size, net.const(1e30)))), {"x": ("n",)})
    packager.build(model, tmp_path, dim={"n": "1..12"})
    check(net, model, tmp_path, [{"x": (5,)}])


def test_an_end_that_is_int64s_largest_at_some_sizes_is_measured(tmp_path):
    net = Net()
    x = net.input("x", net.randn(8))
    is_short = net.op("Less", net.op("Shape", x), net.ints(5))
    end = net.op("Where", is_short, net.ints(END), net.ints(-1))
    model = opened(net.model(net.op("Slice", x, net.ints(0), end)), {"x": ("n",)})
    packager.build(model, tmp_path, dim={"n": "1..12"})
    check(net, model, tmp_path, [{"x": (4,)}, {"x": (9,)}])
