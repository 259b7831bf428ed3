"""Small models, under the names that the pages use."""

import shutil

import numpy as np
import onnx
from onnx import helper
from paths import ROOT
from PIL import Image
from support import Net


def convolution(first=1, size=8, seed=0):
    """`first` is the batch, which may be a name."""
    net = Net(seed)
    net.op("Relu", net.conv(net.input("x", net.randn(1, 3, size, size)), 3, 4, [1, 1]), out="y")
    net.nodes[0].name, net.nodes[1].name = "conv", "relu"
    return _with_shapes(net.model("y"), x=[first, 3, size, size])


def product(rows=1, columns=2):
    """With few schedules, so that a search without a budget soon ends."""
    net = Net()
    y = net.op("MatMul", net.input("x", net.randn(rows, 16)), net.weight(16, columns))
    return net.model(net.op("Relu", y, out="y"))


def _chain(shape, *operators, inputs="x", opset=17):
    net = Net()
    values = [net.input(name, net.randn(*shape)) for name in inputs]
    for operator in operators:
        values = [net.op(operator, *values)]
    return net.model(*values, opset=opset)


def _with_shapes(model, **shapes):
    for value in model.graph.input:
        kind = value.type.tensor_type.elem_type
        if value.name in shapes:
            value.CopyFrom(helper.make_tensor_value_info(value.name, kind, shapes[value.name]))
    return model


def _encoder():
    net = Net()
    y = net.op("Gather", net.weight(10, 4), net.input("input_ids", np.int64([[0]])))
    return _with_shapes(net.model(y), input_ids=["batch_size", "sequence_length"])


def _detector():
    net = Net()
    boxes = net.op("Abs", net.input("x", net.randn(1, 5, 4)), out="boxes")
    scores = net.op("Sigmoid", net.input("logits", net.randn(1, 1, 5)), out="scores")
    kept = net.op("NonMaxSuppression", boxes, scores, net.ints(3), out="kept")
    net.nodes[-1].name = "suppress"
    return net.model(kept)


def _decoding():
    net = Net()
    pixels = net.op("DecodeImage", net.input("file", np.uint8([0])), domain="vendor", out="pixels")
    net.nodes[-1].name = "decode"
    model = net.model(net.op("Relu", pixels))
    model.opset_import.add(domain="vendor", version=1)
    return model


def _merged_decoder():
    """It has the dimensions of Whisper's, and its If."""
    shapes = {
        "tokens": ["batch_size", "decoder_sequence_length"],
        "encoded": ["batch_size", "encoder_sequence_length / 2"],
        "past": ["batch_size", "past_decoder_sequence_length"],
        "past_encoded": ["batch_size", "encoder_sequence_length_out"],
    }

    def branch(*names):
        node = helper.make_node("Concat", names, ["joined"], axis=1)
        return helper.make_graph([node], "branch", [], [onnx.ValueInfoProto(name="joined")])

    net = Net()
    for name in shapes:
        net.input(name, net.randn(1, 1))
    y = net.op(
        "If",
        net.input("use_cache_branch", np.array([True])),
        then_branch=branch("tokens", "past", "past_encoded"),
        else_branch=branch("tokens", "encoded"),
    )
    return _with_shapes(net.model(y), **shapes)


def _classifier():
    net = Net()
    colours = net.op("ReduceMean", net.input("x", net.randn(1, 3, 8, 8)), axes=[2, 3], keepdims=0)
    return net.model(colours)


def _files(page):
    digits = onnx.load(ROOT / "examples/digits/digits.onnx")
    inputs = {"x": Net().randn(1, 3, 8, 8)}
    return {
        "docs/architecture.md": {
            "swiglu.onnx": _chain((2, 24), "SwiGLU", inputs="ab", opset=28),
            "sigmoid_relu.onnx": _chain((2, 24), "Sigmoid", "Relu"),
            "pool_tanh.onnx": _chain((2, 64, 3, 5), "GlobalMaxPool", "Tanh"),
            "model.onnx": convolution(),
        },
        "docs/c-and-cpp.md": {"digits.onnx": digits, "model.onnx": convolution("batch")},
        "docs/cli.md": {
            "model.onnx": convolution("batch", size=1),
            "retrained.onnx": convolution("batch", size=1, seed=1),
            "in.npz": {"x": Net().randn(1, 3, 1, 1)},
        },
        "docs/formats.md": {"model.onnx": product(8, 10)},
        "docs/getting-started.md": {"model.onnx": convolution("batch", size=224)},
        "docs/models.md": {
            "model.onnx": convolution("batch"),
            "minilm.onnx": _encoder(),
            "detector.onnx": _detector(),
            "decoding.onnx": _decoding(),
            "decoder_model_merged.onnx": _merged_decoder(),
        },
        "docs/python.md": {"digits.onnx": digits, "model.onnx": convolution("batch")},
        "docs/tuning.md": {"model.onnx": product()},
        "examples/image_classification/README.md": {
            "resnet18.onnx": _classifier(),
            "labels.txt": "red\ngreen\nblue\n",
            "chelsea.png": Image.new("RGB", (30, 20), "green"),
        },
    }.get(page, {"model.onnx": convolution(), "in.npz": inputs})


def furnish(page, clone):
    """Put what the page's reader has at hand in `clone`. Returns the folder that they are in."""
    built = shutil.ignore_patterns("out", "*.data", "minilm.onnx", "resnet18.onnx")
    shutil.copytree(ROOT / "examples", clone / "examples", ignore=built, dirs_exist_ok=True)
    folder = (clone / page).parent if page.startswith("examples/") else clone
    for name, content in _files(page).items():
        if name.endswith(".onnx"):
            onnx.save(content, folder / name)
        elif name.endswith(".npz"):
            np.savez(folder / name, **content)
        elif name.endswith(".png"):
            content.save(folder / name)
        else:
            (folder / name).write_text(content)
    return folder
