"""Small models, under the names that the pages use."""

import shutil
import wave

import numpy as np
import onnx
from classical_cases import finished, ml, tree_classifier, trees
from onnx import helper
from paths import ROOT
from PIL import Image
from stateful_models import chat_decoder, chat_tokenizer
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


def _counting():
    net = Net()
    zero, one = (net.const(np.int64(n), np.int64) for n in (0, 1))
    y = net.op("Range", zero, net.input("n", np.array(3)), one, out="y")
    net.nodes[-1].name = "count"
    return net.model(y)


def _decoding():
    net = Net()
    pixels = net.op("DecodeImage", net.input("file", np.uint8([0])), domain="vendor", out="pixels")
    net.nodes[-1].name = "decode"
    model = net.model(net.op("Relu", pixels))
    model.opset_import.add(domain="vendor", version=1)
    return model


def _classifier():
    net = Net()
    colours = net.op("ReduceMean", net.input("x", net.randn(1, 3, 8, 8)), axes=[2, 3], keepdims=0)
    return net.model(colours)


def _finder():
    """A box for each colour that the image has."""
    net = Net()
    image = net.input("image", net.randn(1, 3, 8, 8))
    colours = net.op("ReduceMean", image, axes=[0, 2, 3], keepdims=0)
    is_found = net.op("Greater", colours, net.const(0.1))
    columns = {
        "boxes": net.const([[1, 1, 6, 6]] * 3),
        "scores": colours,
        "labels": net.ints(0, 1, 2),
    }
    return net.model(*(net.op("Compress", x, is_found, axis=0, out=n) for n, x in columns.items()))


def _convolution_and_matmul():
    net = Net()
    y = net.op("Relu", net.conv(net.input("x", net.randn(1, 3, 8, 8)), 3, 8, [5, 5]))
    return net.model(net.op("MatMul", net.op("Flatten", y), net.weight(128, 16)))


def _forest():
    net = Net()
    x, labels = net.input("input", net.randn(1, 4)), {"classlabels_strings": ["a", "b", "c"]}
    _, scores = tree_classifier(net, x, trees(net, 3, 2, features=4), lambda _: range(3), **labels)
    net.nodes[-1].output[0] = "output_label"
    maps = ml(net, "ZipMap", scores, out="output_probability", **labels)
    return _with_shapes(finished(net, ["output_label", maps]), input=[None, 4])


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
        "docs/classical-ml.md": {"forest.onnx": _forest()},
        "docs/cli.md": {
            "model.onnx": convolution("batch", size=1),
            "retrained.onnx": convolution("batch", size=1, seed=1),
            "in.npz": {"x": Net().randn(1, 3, 1, 1)},
        },
        "docs/formats.md": {"model.onnx": product(8, 10)},
        "docs/generation.md": {"llm.onnx": chat_decoder()},
        "docs/getting-started.md": {"model.onnx": convolution("batch", size=224)},
        "docs/models.md": {
            "model.onnx": convolution("batch"),
            "minilm.onnx": _encoder(),
            "detector.onnx": _detector(),
            "counting.onnx": _counting(),
            "decoding.onnx": _decoding(),
        },
        "docs/python.md": {"digits.onnx": digits, "model.onnx": convolution("batch")},
        "docs/quantisation.md": {
            "model.onnx": _convolution_and_matmul(),
            "calibration.npy": Net().randn(16, 3, 8, 8),
            "in.npz": inputs,
        },
        "docs/tuning.md": {"model.onnx": product()},
        "examples/chat/README.md": {
            "smollm2/model.onnx": chat_decoder(),
            "smollm2/tokenizer.json": chat_tokenizer(),
        },
        "examples/object_detection/README.md": {
            "ssdlite.onnx": _finder(),
            "labels.txt": "red\ngreen\nblue\n",
            "photo.png": Image.new("RGB", (30, 20), "green"),
        },
        "examples/speech_to_text/README.md": {"speech.wav": np.zeros(16_000, "<i2")},
        "examples/image_classification/README.md": {
            "resnet18.onnx": _classifier(),
            "labels.txt": "red\ngreen\nblue\n",
            "chelsea.png": Image.new("RGB", (30, 20), "green"),
        },
    }.get(page, {"model.onnx": convolution(), "in.npz": inputs})


def furnish(page, clone):
    """Put what the page's reader has at hand in `clone`. Returns the folder that they are in."""
    built = shutil.ignore_patterns(
        "out", "*.data", "exporter", "smollm2", "minilm.onnx", "resnet18.onnx", "??coder*"
    )
    shutil.copytree(ROOT / "examples", clone / "examples", ignore=built, dirs_exist_ok=True)
    folder = (clone / page).parent if page.startswith("examples/") else clone
    for name, content in _files(page).items():
        (folder / name).parent.mkdir(exist_ok=True)
        if name.endswith(".onnx"):
            onnx.save(content, folder / name)
        elif name.endswith(".npz"):
            np.savez(folder / name, **content)
        elif name.endswith(".npy"):
            np.save(folder / name, content)
        elif name.endswith(".wav"):
            with wave.open(str(folder / name), "wb") as file:
                file.setparams((1, 2, 16_000, 0, "NONE", ""))
                file.writeframes(content.tobytes())
        elif name.endswith(".png"):
            content.save(folder / name)
        else:
            (folder / name).write_text(content)
    return folder
