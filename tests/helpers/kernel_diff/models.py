"""The fixed set of builds. Between them they use every template and nearly every operator."""

from functools import partial

import networks
from narrow_cases import n_bit_matmul
from support import Net

from conformance.batches import joined
from conformance.cases import all_cases

TARGETS = {
    "avx2": {"target": "x86-64-v3"},
    "avx512": {"target": "x86-64-v4"},
    "neon": {"target": "cortex-a76"},
    "cuda": {"target": "a100"},
    "cuda-fp16": {"target": "a100", "precision": "fp16"},
}
_DATA_SIZED = ("Compress", "NonMaxSuppression", "NonZero", "Unique")  # which a GPU refuses


def _rare_layers():
    net = Net()

    def image(channels, size):
        return net.input(f"x{len(net.feeds)}", net.randn(1, channels, size, size))

    same = {"pads": [1] * 4}
    gated = net.conv(image(32, 14), 32, 64, [1, 1])
    gate = net.op("Sigmoid", net.conv(net.op("GlobalAveragePool", gated), 64, 64, [1, 1]))
    gates = net.weight(1, 160, 16), net.weight(1, 160, 40)
    outputs = (
        net.conv(image(32, 9), 32, 48, [3, 3], group=2, **same),
        net.conv(image(64, 9), 64, 64, [3, 3], group=16, **same),
        *(net.conv(image(64, size), 64, 64, [3, 3], **same) for size in (6, 15, 56)),
        net.conv(image(40, 12), 40, 40, [3, 3], group=40, **same),
        net.conv(image(512, 7), 512, 512, [3, 3], **same),
        net.conv(image(32, 28), 32, 32, [5, 5], pads=[2] * 4),
        net.conv(image(96, 17), 96, 96, [1, 7], pads=[0, 3, 0, 3]),
        net.conv(net.op("Mul", gated, gate), 64, 24, [1, 1]),
        net.op("AveragePool", image(32, 9), kernel_shape=[3, 3], **same),
        net.op("MatMul", net.input("rows", net.randn(400, 2304)), net.weight(2304, 520)),
        net.op("MatMul", net.input("row", net.randn(1, 8200)), net.weight(8200, 20)),
        net.op("GridSample", image(24, 9), net.input("grid", net.randn(1, 7, 7, 2))),
        net.op("LSTM", net.input("steps", net.randn(5, 9, 16)), *gates, hidden_size=40),
        net.conv(net.input("volume", net.randn(1, 16, 6, 12, 12)), 16, 16, [3] * 3, pads=[1] * 6),
    )
    return net.model(*outputs), net.feeds


def _token():
    """Attention for one query, then 4-bit weights."""
    net = Net()
    shapes = {"q": (4, 1, 64), "k": (4, 64, 300), "v": (4, 300, 64)}
    q, k, v = (net.input(name, net.randn(*shape)) for name, shape in shapes.items())
    mixed = net.op("MatMul", net.op("Softmax", net.op("MatMul", q, k)), v)
    y, _ = n_bit_matmul(net, mixed, 64, 96, min, accuracy_level=4)
    return net.model(y), net.feeds


def _operators(*, data_sized):
    """One of ONNX's own cases for each."""
    usable = (
        case
        for case in all_cases()
        if not (case.out_of_scope or case.has_other_floats or case.has_narrow_types)
        and "_expanded" not in case.name
        and (case.operator in _DATA_SIZED) == data_sized
    )
    return joined(list({case.operator: case for case in usable}.values()))


MODELS = {
    "resnet18": partial(networks.resnet18, 112),
    "mobilenet_v2": partial(networks.mobilenet_v2, 96),
    "transformer": partial(networks.transformer, 2, 50, width=128, layers=1),
    "rare_layers": _rare_layers,
    "token": _token,
    "operators": partial(_operators, data_sized=False),
    "data_sized": partial(_operators, data_sized=True),
}
BUILDS = {
    f"{model}/{target}": (model, options)
    for model in MODELS
    for target, options in TARGETS.items()
    if (model, target) != ("operators", "cuda-fp16")
    and not (model == "data_sized" and "cuda" in target)
}
