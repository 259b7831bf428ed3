"""Ranges over the patterns that exporters write for whole families of models."""

from ranged_cases import opened
from support import Net, assert_close, reference

import packager


def test_strided_convolutions_over_a_wide_range_of_samples(tmp_path):
    """As in wav2vec2, where each length is a quotient of the one before."""
    net = Net()
    x, channels = net.input("x", net.randn(1, 1, 4000)), 1
    for kernel, stride in ((10, 5), (3, 2), (3, 2), (2, 2)):
        x, channels = net.op("Conv", x, net.weight(8, channels, kernel), strides=[stride]), 8
    frames = net.op("MatMul", net.op("Transpose", x, perm=[0, 2, 1]), net.weight(8, 16))
    model = opened(net.model(frames), {"x": (1, 1, "samples")})
    packager.build(model, tmp_path, dim={"samples": "400..160000"})
    with packager.load(tmp_path) as bundle:
        for samples in (400, 16001, 160000):
            feeds = {"x": net.randn(1, 1, samples)}
            outputs = bundle.run(feeds)
            for name, expected in reference(model, feeds).items():
                assert_close(outputs[name], expected)
