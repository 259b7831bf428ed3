"""Deep GEMMs of equal values, whose roundings all go the same way."""

import numpy as np
from support import Net

DEPTH = 150_528  # a flattened image of 3×224×224


def _equal_values(net, kind, x_shape, w_shape, terms, **attrs):
    x, w = np.full(x_shape, 0.7, np.float32), np.full(w_shape, 0.3, np.float32)
    y = net.op(kind, net.input(f"x{len(net.feeds)}", x), net.const(w), **attrs)
    return y, terms * float(x.flat[0]) * float(w.flat[0])


def matmul(net, rows=2, columns=5, depth=DEPTH):
    return _equal_values(net, "MatMul", (rows, depth), (depth, columns), depth)


def transposed_gemm(net):
    depth = 4 * DEPTH + 3
    return _equal_values(net, "Gemm", (2, depth), (3, depth), depth, transB=1)


def einsum(net):
    return _equal_values(net, "Einsum", (2, 392, 384), (392, 384, 3), DEPTH, equation="iab,abj->ij")


def pointwise(net):
    return _equal_values(net, "Conv", (1, DEPTH, 2, 3), (5, DEPTH, 1, 1), DEPTH)


def whole_image(net):
    return _equal_values(net, "Conv", (1, 3, 224, 225), (5, 3, 224, 224), DEPTH)


def dilated(net):
    """Each tap is a short GEMM of its own."""
    return _equal_values(net, "Conv", (1, 7, 201, 201), (2, 7, 100, 100), 70_000, dilations=[2, 2])


def depthwise(net):
    return _equal_values(net, "Conv", (1, 5, 9000, 7), (5, 1, 9000, 7), 63_000, group=5)


def long_average(net):
    x = net.input(f"x{len(net.feeds)}", np.full((1, 5, 60_001, 1), 0.7, np.float32))
    return net.op("AveragePool", x, kernel_shape=[60_000, 1]), float(np.float32(0.7))


ALL = (matmul, transposed_gemm, einsum, pointwise, whole_image, dilated, depthwise, long_average)


def check_deep(run, *cases):
    """`run` takes a model and its inputs."""
    net = Net()
    expected = {case.__name__: case(net) for case in cases}
    result = run(net.model(*(y for y, _ in expected.values())), net.feeds)
    for name, (y, value) in expected.items():
        np.testing.assert_allclose(result.outputs[y], value, rtol=1e-4, err_msg=name)
    return result
