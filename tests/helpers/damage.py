"""Small models of the kinds that can hide a fault from `verify`, and seeded ways to damage them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
from networks import transformer
from onnx import numpy_helper
from support import Net, reference

_REAL_INPUTS = 24


@dataclass(frozen=True)
class Subject:
    model: onnx.ModelProto
    real_inputs: Callable  # from a generator to a feed, as the model's user would give it
    unit: object = 1  # the size of an ordinary output element; it broadcasts

    def is_changed(self, damaged):
        """Whether an output moves by over 1% on real inputs. It shares nothing with `verify`."""
        rng = np.random.default_rng(1)
        for feed in (self.real_inputs(rng) for _ in range(_REAL_INPUTS)):
            pairs = zip(*(reference(m, feed).values() for m in (damaged, self.model)), strict=True)
            for wrong, right in pairs:
                if not np.allclose(wrong, right, rtol=0.01, atol=0.01 * self.unit):
                    return True
        return False


def _dense(net, x, inputs, outputs):
    product = net.op("MatMul", x, net.const(net.randn(inputs, outputs, scale=inputs**-0.5)))
    return net.op("Add", product, net.const(net.randn(outputs, scale=0.5)))


def _perceptron(rows, outputs, finish, unit=1):
    net = Net()
    hidden = net.op("Relu", _dense(net, net.input("x", net.randn(rows, 16)), 16, 24))
    model = net.model(finish(net, _dense(net, hidden, 24, outputs)))
    return Subject(model, lambda rng: {"x": np.float32(rng.standard_normal((rows, 16)))}, unit)


def _masked(is_masked, value):
    mask = np.where(is_masked, value, 0)
    return _perceptron(*mask.shape, lambda net, y: net.op("Add", y, net.const(mask)))


def _detections(rows, classes):
    def finish(net, y):
        return net.op("Mul", net.op("Sigmoid", y), net.const([640] * 4 + [1] * classes))

    return _perceptron(rows, 4 + classes, finish, np.array([640] * 4 + [1] * classes))


def _image_classifier():
    net = Net()
    x = net.op("Cast", net.input("image", np.zeros((1, 3, 12, 12), np.uint8)), to=1)
    x = net.conv(net.op("Div", x, net.const(255)), 3, 8, [3, 3], pads=[1] * 4)
    x = net.op("Clip", net.batchnorm(x, 8), net.const(0), net.const(2))
    x = net.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    x = net.op("Flatten", net.op("LeakyRelu", net.conv(x, 8, 4, [3, 3]), alpha=0.1))
    model = net.model(_dense(net, x, 64, 10))
    return Subject(model, lambda rng: {"image": rng.integers(0, 256, (1, 3, 12, 12), np.uint8)})


def _text_encoder():
    def inputs(rng):
        mask = np.int64(np.arange(8) < rng.integers(2, 9, (2, 1, 1, 1)))
        return {"words": rng.integers(0, 100, (2, 8)), "mask": mask}

    return Subject(transformer(2, 8, width=16, layers=1)[0], inputs)


def _recommender():
    """Each column of its input indexes a table of another size."""
    net, rows = Net(), (3, 20, 90)
    ids = net.input("ids", np.zeros((4, 3), np.int32))
    columns = (net.op("Gather", ids, net.const(n, np.int64), axis=1) for n in range(3))
    vectors = [
        net.op("Gather", net.const(net.randn(n, 4)), column)
        for n, column in zip(rows, columns, strict=True)
    ]
    model = net.model(_dense(net, net.op("Tanh", net.op("Concat", *vectors, axis=1)), 12, 3))
    return Subject(model, lambda rng: {"ids": np.int32(rng.integers(0, rows, (4, 3)))})


_CAUSAL = np.triu(np.ones((12, 12), bool), 1)
SUBJECTS = {
    "plain": lambda: _perceptron(4, 10, lambda _, y: y),
    "one mask value": lambda: _masked(np.arange(10)[None] == 3, -1e9),
    "causal mask": lambda: _masked(_CAUSAL, -3e38),
    "causal mask of BERT's size": lambda: _masked(_CAUSAL, -1e4),
    "nearly all masked": lambda: _masked(np.arange(200)[None] % 70 > 0, -1e9),
    "sparse": lambda: _perceptron(
        8, 40, lambda net, y: net.op("Relu", net.op("Sub", y, net.const(1.5)))
    ),
    "softmax": lambda: _perceptron(
        1, 100, lambda net, y: net.op("Softmax", net.op("Mul", y, net.const(3))), 1e-3
    ),
    "boxes and a score": lambda: _detections(20, 1),
    "boxes and many scores": lambda: _detections(20, 30),
    "one box and its score": lambda: _detections(1, 1),
    "uint8 image": _image_classifier,
    "text": _text_encoder,
    "categories": _recommender,
}


def _with(array, where, values):
    array = array.copy()
    array[where] = values
    return array


def _element(array, rng):
    return tuple(rng.integers(array.shape)) if array.ndim else ()


_OF_WEIGHTS = {
    "retrained": lambda w, rng: rng.standard_normal(w.shape) * (np.std(w, dtype=float) or 1),
    "zeroed": lambda w, _: w * 0,
    "negated": lambda w, _: -w,
    "shrunk by 5%": lambda w, _: w * 0.95,
    "rounded to 4 bits": lambda w, _: np.round(w / (step := np.abs(w).max() / 7 or 1)) * step,
    "transposed": lambda w, _: w.T.reshape(w.shape),
    "shifted by one element": lambda w, _: np.roll(w, 1),
    "truncated": lambda w, _: np.where(np.arange(w.size).reshape(w.shape) < w.size * 0.9, w, 0),
    "last row zeroed": lambda w, _: _with(w, -1 if w.ndim else (), 0),
    "last column zeroed": lambda w, _: _with(w, (..., -1) if w.ndim else (), 0),
    "one row zeroed": lambda w, rng: _with(w, _element(w, rng)[:1], 0),
    "one sign flipped": lambda w, rng: _with(w, at := _element(w, rng), -w[at]),
    "one NaN": lambda w, rng: _with(w, _element(w, rng), np.nan),
}
_MISTAKEN = {
    "Relu": "Abs",
    "LeakyRelu": "Elu",
    "Sigmoid": "HardSigmoid",
    "Tanh": "Softsign",
    "Erf": "Tanh",
    "Add": "Sub",
    "Sub": "Add",
    "Mul": "Div",
    "Div": "Mul",
    "MaxPool": "AveragePool",
    "Softmax": "Hardmax",
}


def damaged_copies(model):
    """Each with a word on what was done to it."""
    rng = np.random.default_rng(0)
    for number, tensor in enumerate(model.graph.initializer):
        if tensor.data_type != onnx.TensorProto.FLOAT:
            continue
        weights = numpy_helper.to_array(tensor)
        for how, damage in _OF_WEIGHTS.items():
            with np.errstate(all="ignore"):
                changed = np.asarray(damage(weights, rng), np.float32)
            if not np.array_equal(changed, weights):
                copy = onnx.ModelProto.FromString(model.SerializeToString())
                copy.graph.initializer[number].raw_data = changed.tobytes()
                yield f"{tensor.name} {list(tensor.dims)} {how}", copy
    for number, node in enumerate(model.graph.node):
        if node.op_type in _MISTAKEN:
            copy = onnx.ModelProto.FromString(model.SerializeToString())
            copy.graph.node[number].op_type = _MISTAKEN[node.op_type]
            yield f"{node.output[0]} from {_MISTAKEN[node.op_type]}, not {node.op_type}", copy
