"""Spelled-out normalisations, softmaxes and GELUs become one operator, and lookalikes do not."""

import math

import numpy as np
import pytest
from support import Net, check


def operators(net, *outputs, **options):
    result = check(net.model(*outputs, opset=13), net.feeds, 1e-5, **options)
    return [op for kernel in result.kernels for op in kernel]


def start(*shape):
    net = Net()
    return net, net.input("x", net.randn(*shape or (2, 19, 19), scale=2) + 1)


def root_mean_square(net, x, power=2, epsilon=None, **attrs):
    square = net.op("Pow", x, net.const(power)) if power else net.op("Mul", x, x)
    mean = net.op("ReduceMean", square, **{"axes": [-1], **attrs})
    return net.op("Sqrt", net.op("Add", epsilon or net.const(0.01), mean))


def centred(net, x, axes=(-1,)):
    return net.op("Sub", x, net.op("ReduceMean", x, axes=axes))


def standardized(net, x, axes=(-1,), **options):
    difference = centred(net, x, axes)
    return net.op("Div", difference, root_mean_square(net, difference, **{"axes": axes, **options}))


def affine(net, x):
    return net.op("Add", net.op("Mul", net.const(net.randn(19)), x), net.const(net.randn(19)))


def erf_gate(net, x, divisor=2**0.5):
    return net.op("Add", net.op("Erf", net.op("Div", x, net.const(divisor))), net.const(1))


def tanh_gate(net, x):
    cubic = net.op("Add", x, net.op("Mul", net.op("Pow", x, net.const(3)), net.const(0.044715)))
    curve = net.op("Tanh", net.op("Mul", net.const(math.sqrt(2 / math.pi)), cubic))
    return net.op("Add", net.const(1), curve)


@pytest.mark.parametrize(("axes", "power"), [((-1,), 2), ((2, 1), None)])
def test_layer_normalization(axes, power):
    net, x = start()
    assert operators(net, affine(net, standardized(net, x, axes, power=power))) == [
        "LayerNormalization"
    ]


def test_layer_normalization_that_subtracts_the_mean_twice():
    net, x = start()
    y = net.op("Div", centred(net, x), root_mean_square(net, centred(net, x)))
    assert operators(net, y) == ["LayerNormalization"]


def test_rms_normalization_takes_a_scale_but_no_bias():
    net, x = start()
    y = net.op("Mul", x, net.op("Div", net.const(1), root_mean_square(net, x)))
    assert operators(net, affine(net, y)) == ["RMSNormalization", "Add"]


def test_a_result_that_is_read_elsewhere_is_normalised_once():
    net, x = start()
    unit = standardized(net, x)
    assert operators(net, unit, affine(net, unit)) == ["LayerNormalization", "Mul", "Add"]


def test_a_scale_after_the_bias_or_larger_than_the_input_stays_apart():
    net, x = start()
    late = net.op(
        "Mul", net.op("Add", standardized(net, x), net.const(net.randn(19))), net.const(3)
    )
    large = net.op("Mul", standardized(net, x, (1, 2)), net.const(net.randn(3, 1, 1, 19)))
    assert sorted(operators(net, late, large)) == ["LayerNormalization"] * 2 + ["Mul"] * 2


def test_lookalikes_of_layer_normalization_are_left():
    net, x = start(19, 19)
    mixed = centred(net, x, (0,))
    outputs = [
        standardized(net, x, (0,)),
        standardized(net, x, power=4),
        standardized(net, x, keepdims=0),
        standardized(net, x, epsilon=net.const(np.linspace(0.1, 1, 19))),
        standardized(net, x, epsilon=net.input("epsilon", np.array(0.5, np.float32))),
        standardized(net, x, epsilon=net.const([[[0.5]]])),
        net.op("Div", mixed, root_mean_square(net, mixed)),
    ]
    assert "LayerNormalization" not in operators(net, *outputs)


@pytest.mark.parametrize("gate", [erf_gate, tanh_gate])
def test_gelu_in_each_order_of_its_factors(gate):
    net, outputs = Net(), []
    for last in range(3):
        x = net.input(f"x{last}", net.randn(5, 19, scale=2))
        factors = [x, net.const(0.5), gate(net, x)]
        final = factors.pop(last)
        outputs.append(net.op("Mul", net.op("Mul", *factors), final))
    assert operators(net, *outputs) == ["Gelu"] * 3


def test_lookalikes_of_gelu_are_left():
    net, x = start()
    other = net.input("other", net.randn(2, 19, 19))
    outputs = [
        net.op("Mul", net.op("Mul", x, erf_gate(net, x, 1.414)), net.const(0.5)),
        net.op("Mul", net.op("Mul", x, erf_gate(net, x)), net.const(0.6)),
        net.op("Mul", net.op("Mul", other, erf_gate(net, x)), net.const(0.5)),
    ]
    assert "Gelu" not in operators(net, *outputs)


def test_tensorflows_layer_normalization():
    net, x = start()
    mean = net.op("ReduceMean", x, axes=[-1])
    inverse = net.op("Reciprocal", root_mean_square(net, net.op("Sub", x, mean), power=None))
    gain = net.op("Mul", inverse, net.const(net.randn(19)))
    shift = net.op("Sub", net.const(net.randn(19)), net.op("Mul", mean, gain))
    assert operators(net, net.op("Add", net.op("Mul", x, gain), shift)) == ["LayerNormalization"]


def softmax(net, x, peak_axes=(-1,), sum_axes=(-1,)):
    powers = net.op("Exp", net.op("Sub", x, net.op("ReduceMax", x, axes=peak_axes)))
    return net.op("Div", powers, net.op("ReduceSum", powers, net.ints(*sum_axes)))


def test_softmax_alone_and_within_attention():
    net, x = start()
    attended = net.op("MatMul", softmax(net, net.op("MatMul", x, x)), x)
    outputs = softmax(net, x), softmax(net, x, (1, 2), (-1, -2)), attended
    found = sorted(op for op in operators(net, *outputs) if op != "LayoutTransform")
    assert found == ["FusedAttention", "Softmax", "Softmax"]


def test_log_softmax_and_an_axis_that_is_not_the_last():
    net, x = start()
    lowered = net.op("Sub", x, net.op("ReduceMax", x, axes=[0]))
    total = net.op("ReduceSum", net.op("Exp", lowered), net.ints(0))
    outputs = net.op("Sub", lowered, net.op("Log", total)), softmax(net, x, (1,), (-2,))
    assert sorted(operators(net, *outputs)) == ["LogSoftmax", "Softmax"]


def test_lookalikes_of_softmax_are_left():
    net, x = start()
    outputs = softmax(net, x, sum_axes=(1, 2)), softmax(net, x, peak_axes=(1,))
    assert "Softmax" not in operators(net, *outputs, softmax(net, x, (0, 2), (0, 2)))


def test_the_pass_can_be_disabled():
    net, x = start()
    assert "ReduceMean" in operators(
        net, standardized(net, x), disable_pass=["recognize_composites"]
    )
