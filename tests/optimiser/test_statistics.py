"""Large instance and group normalisations of channels-last images, which are split into steps."""

import numpy as np
import pytest
from guarded import Guarded
from ranged_cases import opened
from support import Net, assert_close, run, slow_unless


def normalized(x, groups, scale, bias, epsilon):
    rows = np.moveaxis(x, -1, 1).astype(np.float64).reshape(len(x), groups, -1)
    rows = rows - rows[..., :1]
    unit = (rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + epsilon)
    y = unit * scale[:, None] + bias[:, None]
    return y.reshape(len(x), x.shape[-1], *x.shape[1:-1])


def model_of(net, x, groups, epsilon=1e-5):
    """`x` has its channels last. Returns the model, and its float64 result for any input."""
    image = net.op("Transpose", net.input("x", x), perm=[0, x.ndim - 1, *range(1, x.ndim - 1)])
    scale, bias = net.randn(groups), net.randn(groups)
    is_grouped = groups < x.shape[-1]
    rows = net.op("Reshape", image, net.ints(0, groups, -1)) if is_grouped else image
    y = net.op("InstanceNormalization", rows, net.const(scale), net.const(bias), epsilon=epsilon)
    y = net.op("Reshape", y, net.op("Shape", image)) if is_grouped else y
    return net.model(y), lambda x: normalized(x, groups, scale, bias, epsilon)


@pytest.mark.parametrize(
    ("shape", "groups", "epsilon"),
    [
        ((10, 15, 14, 11), 11, 1e-5),
        slow_unless(False, (50, 47, 24), 4, 1e-5),
        slow_unless(False, (3000, 1, 6), 1, 1e-5),
        slow_unless(False, (5, 20, 37, 16), 16, 0.0),
    ],
)
def test_any_mean_and_magnitude_keeps_its_digits(shape, groups, epsilon):
    net = Net()
    x = net.randn(7, *shape)
    x[1] += 1e6
    x[2] *= 1e30
    x[3] = np.sign(x[3]) * 3e38
    x[4] *= 1e-30
    x[5] = 1e30 if epsilon else x[5]
    x[6].flat[: shape[-1]] = 1e4
    model, expected = model_of(net, x, groups, epsilon)
    result = run(model, net.feeds)

    assert ["RowMoments"] in result.kernels
    for actual, wanted in zip(*result.outputs.values(), expected(x), strict=True):
        assert_close(actual, wanted, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("groups", "target"), [(12, "host"), (3, "host"), (12, "aarch64")])
def test_ranged_sizes(groups, target):
    net = Net()
    model, expected = model_of(net, net.randn(2, 3, 4, 5, 12), groups)
    opened(model, {"x": ("batch", "depth", "height", "width", 12)})
    dim = {"batch": "1..2", **dict.fromkeys(("depth", "height", "width"), "1..40@20")}
    guarded = Guarded(model, target, dim=dim)
    assert "RowMoments" in [call.node.members[-1].op for call in guarded.lowered.calls]
    for shape in ((1, 1, 1, 1), (2, 3, 1, 40), (1, 40, 40, 3), (2, 21, 19, 23)):
        x = net.randn(*shape, 12) + 5
        assert_close(*guarded.run({"x": x}, at_end=True).values(), expected(x), 1e-5)
