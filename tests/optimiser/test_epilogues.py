"""Elementwise operators fuse into a matmul even when transposes come between."""

from support import Net, check


def matmul(net, x, depth, columns):
    return net.op("MatMul", x, net.weight(depth, columns))


def test_a_scale_and_a_residual_cross_the_transpose_after_a_matmul():
    net = Net()
    image = net.conv(net.input("x", net.randn(2, 3, 4, 5)), 3, 8, [1, 1])
    y = matmul(net, net.op("Transpose", image, perm=(0, 2, 3, 1)), 8, 8)
    y = net.op("Mul", net.const(net.randn(8, 1, 1)), net.op("Transpose", y, perm=(0, 3, 1, 2)))
    y = net.op("Relu", net.op("Sub", image, y))
    result = check(net.model(net.conv(y, 8, 3, [1, 1])), net.feeds, 1e-5)
    assert [ops for ops in result.kernels if "Conv" not in ops and ops != ["LayoutTransform"]] == [
        ["MatMul", "Mul", "Transpose", "Sub", "Relu"]
    ]


def test_a_residual_crosses_a_reshape_that_adds_an_axis():
    net = Net()
    y = matmul(net, net.input("x", net.randn(7, 6)), 6, 5)
    y = net.op("Transpose", net.op("Reshape", y, net.ints(7, 1, 5)), perm=(1, 0, 2))
    y = net.op("Add", net.op("Div", y, net.const([[[3]]])), net.input("r", net.randn(1, 7, 5)))
    y = net.op("Mul", y, net.const(net.randn(7, 1)))
    result = check(net.model(net.op("Softmax", y)), net.feeds, 1e-5)
    assert result.kernels == [["MatMul", "Div", "Transpose", "Reshape", "Add", "Mul"], ["Softmax"]]


def test_what_cannot_cross_stays_behind():
    net = Net()
    x = net.input("x", net.randn(6, 6))
    shared, row, larger = (net.op("Transpose", matmul(net, x, 6, 6)) for _ in range(3))
    merged = net.op("Reshape", matmul(net, x, 6, 6), net.ints(4, 9))
    outputs = [
        shared,
        net.op("Relu", shared),
        net.op("Add", row, net.input("row", net.randn(6))),
        net.op("Add", larger, net.const(net.randn(2, 6, 6))),
        net.op("Add", merged, net.const(net.randn(9))),
    ]
    assert check(net.model(*outputs), net.feeds, 1e-5).kernels.count(["MatMul"]) == 4
