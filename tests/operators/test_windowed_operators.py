"""Convolutions, pools, Pad and Resize, on random geometries."""

import math

import numpy as np
import pytest
from guarded import Guarded
from ranged_cases import opened
from support import Net, assert_close, reference, slow_unless
from sweep import SEEDS, Sweep


def geometry(g, *, dilated=True, automatic=("VALID", "SAME_UPPER", "SAME_LOWER")):
    """An input's extents, and attributes for a window that fits them."""
    rank = g.between(1, 3)
    kernel = g.between(1, 4 if rank < 3 else 3, rank)
    attrs = {"kernel_shape": kernel, "strides": g.between(1, 3, rank)}
    if automatic and g.pick(True, False, False):
        # onnxruntime takes no dilation here, and crops where the stride exceeds the kernel.
        attrs |= {"auto_pad": g.pick(*automatic), "strides": [g.between(1, k) for k in kernel]}
    else:
        attrs["pads"] = [g.between(0, k - 1) for k in kernel * 2]
        if dilated:
            attrs["dilations"] = g.between(1, 2, rank)
    return [g.between(2 * k - 1, 2 * k + (20 if rank == 1 else 5)) for k in kernel], attrs


@pytest.mark.parametrize("seed", SEEDS)
def test_conv(seed):
    g = Sweep(seed)
    for _ in range(8):
        (extents, attrs), (group, depth, width) = geometry(g), g.between(1, 3, 3)
        w = g.weight(group * width, depth, *attrs["kernel_shape"])
        x = g.floats(g.between(1, 2), group * depth, *extents)
        g.case("Conv", x, w, g.pick("", g.const(g.randn(group * width))), group=group, **attrs)
    g.verify(levels=(0, 3))


@pytest.mark.parametrize("seed", SEEDS)
def test_conv_transpose(seed):
    g = Sweep(seed)
    for number in range(8):
        (extents, attrs), group = geometry(g), 1 + number % 2
        depth, width = g.pick(1, 3, 18), g.pick(1, 2, 17)
        if "pads" in attrs:
            attrs["output_padding"] = [g.between(0, stride - 1) for stride in attrs["strides"]]
        x = g.floats(g.between(1, 2), group * depth, *extents)
        w = g.weight(group * depth, width, *attrs["kernel_shape"])
        bias = g.pick("", g.const(g.randn(group * width)))
        g.case("ConvTranspose", x, w, bias, group=group, **attrs)
    for mode in ("NOTSET", "SAME_UPPER"):
        attrs = {"strides": [2, 3], "output_shape": [8, 13], "auto_pad": mode}
        g.case("ConvTranspose", g.floats(1, 2, 4, 5), g.weight(2, 3, 3, 4), **attrs)
    assert "dense" in g.verify(levels=(0, 3)).algorithms


@pytest.mark.parametrize(
    ("extents", "taps", "strides", "group", "convolutions"),
    [
        ([260], [7], [3], 2, 2),
        slow_unless(False, [300], [16], [8], 1, 1),
        slow_unless(False, [17, 16], [4, 4], [2, 2], 1, 1),
        slow_unless(False, [16, 19], [2, 5], [3, 2], 2, 2),
        slow_unless(False, [20, 13], [3, 3], [1, 2], 1, 2),
        slow_unless(False, [6, 7, 8], [3, 3, 3], [2, 2, 2], 1, 8),
    ],
)
def test_a_large_conv_transpose_is_convolutions_of_its_phases(
    extents, taps, strides, group, convolutions
):
    g = Sweep()
    x, w = g.floats(2, 16 * group, *extents), g.weight(16 * group, 17, *taps)
    attrs = {
        "strides": strides,
        "pads": [g.between(0, n - 1) for n in taps * 2],
        "output_padding": [stride - 1 for stride in strides],
    }
    g.case("ConvTranspose", x, w, g.const(g.randn(17 * group)), group=group, **attrs)
    assert g.verify(levels=[3], folded=False).kernels.count(["Conv"]) == convolutions


@pytest.mark.slow
@pytest.mark.parametrize("target", ["host", "aarch64"])
def test_the_phases_of_a_ranged_conv_transpose(target):
    net = Net()
    x, w = net.input("x", net.randn(1, 16, 5, 5)), net.weight(16, 12, 3, 4)
    model = net.model(net.op("ConvTranspose", x, w, strides=[2, 2], pads=[0, 1, 1, 1]))
    opened(model, {"x": ("batch", None, "height", "width")})
    dim = {"batch": "0..2", "height": "1..40@20", "width": "1..40@20"}
    guarded = Guarded(model, target, dim=dim)
    assert sum(call.node.members[0].op == "Conv" for call in guarded.lowered.calls) == 2
    assert guarded.run({"x": net.randn(0, 16, 3, 3)}, at_end=True).popitem()[1].size == 0
    for batch, *image in ((1, 1, 1), (2, 7, 40), (1, 33, 2)):
        feeds = {"x": net.randn(batch, 16, *image)}
        for name, expected in reference(model, feeds).items():
            assert_close(guarded.run(feeds, at_end=True)[name], expected)


@pytest.mark.parametrize("level", [2, 3])
def test_conv_transpose_between_convolutions(level):
    g = Sweep()
    x = g.conv(g.floats(1, 8, 5, 6), 8, 24, [1, 1])
    attrs = {"strides": [2, 2], "pads": [1] * 4}
    larger = g.op("ConvTranspose", x, g.weight(24, 20, 4, 4), g.const(g.randn(20)), **attrs)
    g.case("Conv", g.op("Relu", larger), g.weight(16, 20, 1, 1))
    kernels = g.verify(levels=[level], folded=False).kernels
    assert ["OverlapAdd", "Relu"] in kernels
    if level == 3:
        assert kernels[1:-1] == [["Conv"], ["MatMul"], ["OverlapAdd", "Relu"], ["Conv"]]


@pytest.mark.parametrize("seed", SEEDS)
def test_col2im(seed):
    g = Sweep(seed)
    for _ in range(4):
        extents, attrs = geometry(g, automatic=())
        block, rank = attrs.pop("kernel_shape"), len(extents)
        padded = np.add(extents, np.reshape(attrs["pads"], (2, rank)).sum(axis=0))
        steps = (padded - np.subtract(block, 1) * attrs["dilations"] - 1) // attrs["strides"] + 1
        x, image = g.randn(2, 3, *block, *steps), np.zeros((2, 3, *padded), np.float32)
        for tap in np.ndindex(*block):
            axes = zip(np.multiply(tap, attrs["dilations"]), steps, attrs["strides"], strict=True)
            image[..., *(slice(at, at + n * step, step) for at, n, step in axes)] += x[:, :, *tap]
        kept = (slice(pad, pad + n) for pad, n in zip(attrs["pads"], extents, strict=False))
        inputs = (g.fed(x.reshape(2, -1, math.prod(steps))), g.ints(*extents), g.ints(*block))
        g.case("Col2Im", *inputs, expect=image[..., *kept], **attrs)
    g.verify()


@pytest.mark.parametrize("seed", SEEDS)
def test_pools(seed):
    g = Sweep(seed)
    for _ in range(5):
        extents, attrs = geometry(g)
        attrs["ceil_mode"] = g.between(0, 1) if "pads" in attrs else 0
        shape = (g.between(1, 2), g.pick(1, 3, 17), *extents)
        ties = g.fed(g.rng.integers(-9, 9, shape).astype(g.pick("float32", "float64", "int8")))
        g.case("MaxPool", ties, outputs=2, storage_order=g.between(0, 1), **attrs)
        x = g.floats(*shape)
        g.case("MaxPool", x, **attrs)
        g.case("LpPool", x, p=g.between(1, 3), **attrs)
        g.case("AveragePool", x, **attrs)
        g.case("AveragePool", x, count_include_pad=1, **{**attrs, "dilations": None})
    g.verify()


@pytest.mark.parametrize("seed", SEEDS)
def test_pad(seed):
    g = Sweep(seed)
    for mode in ("constant", "edge", "reflect", "wrap") * 3:
        shape = g.between(3, 6, g.between(1, 3))
        dtype = g.pick("float32", "float16", "float64", "int64", "uint8", "bool")
        x = g.rng.integers(0, 2 if dtype == "bool" else 99, shape).astype(dtype)
        axes = g.rng.permutation(x.ndim)[: g.between(1, x.ndim)]
        pads = np.zeros((x.ndim, 2), int)
        pads[axes] = g.rng.integers(-1, 12, (len(axes), 2))
        cropped = x[*(slice(max(-a, 0), min(b, 0) or None) for a, b in pads)]
        value = {"constant_values": 1} if mode == "constant" else {}
        expected = np.pad(cropped, np.maximum(pads, 0), mode, **value)
        inputs = (g.ints(*pads[axes].T.flat), g.fed(np.ones((), dtype)), g.ints(*axes - x.ndim))
        g.case("Pad", g.fed(x), *inputs, mode=mode, expect=expected)
    g.case("Pad", g.floats(2, 0), g.ints(0, 1, 0, 2), expect=np.zeros((2, 3), np.float32))
    g.verify()


def test_pad_with_attributes():
    g = Sweep(opset=10)
    g.case("Pad", g.floats(2, 5), pads=[1, 0, 2, -1], value=1.5)
    g.case("Pad", g.floats(3, 5), pads=[1, 2, 2, 1], mode="reflect")
    g.verify()


TRANSFORMATIONS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
)


@pytest.mark.parametrize("seed", SEEDS)
def test_resize(seed):
    g = Sweep(seed)
    for mode in ("nearest", "linear", "cubic"):
        for transformation in TRANSFORMATIONS:
            attrs = {"mode": mode, "coordinate_transformation_mode": transformation}
            roi, crops = "", transformation == "tf_crop_and_resize"
            if crops:
                roi, attrs["extrapolation_value"] = (
                    g.const([0, 0, 0.13, -0.21, 1, 1, 1.17, 0.83]),
                    7.0,
                )
            if mode == "nearest":
                roundings = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
                attrs["nearest_mode"] = g.pick(*roundings)
            elif not crops:
                attrs["antialias"] = g.between(0, 1)
            if mode == "cubic":
                attrs |= {"exclude_outside": g.between(0, 1), "cubic_coeff_a": g.pick(-0.5, -0.75)}
            x = g.floats(1, 3, *g.between(5, 12, 2))
            if (mode, transformation) == ("nearest", "half_pixel_symmetric"):
                # An odd size puts a sample exactly on a tie, which onnxruntime misses by rounding.
                g.case("Resize", g.floats(1, 3, 6, 7), "", g.const([1, 1, 0.73, 2.31]), **attrs)
            elif crops or g.pick(True, False):
                # Never the input's own size, where onnxruntime ignores the roi.
                sizes = [g.pick(1, 2, 3, 4, 13, 18, 23) for _ in range(2)]
                g.case("Resize", x, roi, "", g.ints(1, 3, *sizes), **attrs)
            else:
                scales = [g.pick(0.3, 0.5, 0.7, 1, 1.5, 2, 2.3) for _ in range(2)]
                g.case("Resize", x, roi, g.const([1, 1, *scales]), **attrs)
    g.case("Resize", g.floats(1, 2, 3, 4, 5), "", g.const([1, 1, 2, 0.5, 1.5]), mode="linear")
    g.case("Resize", g.fed(np.arange(7, dtype=np.uint8)), "", g.const([2.5]))
    edge = g.fed(np.array([0, 0, 0, 255, 255, 255], np.uint8))  # a cubic overshoots on both sides
    rounded = np.array([0, 0, 0, 0, 0, 58, 197, 255, 255, 255, 255, 255], np.uint8)
    g.case("Resize", edge, "", g.const([2]), mode="cubic", expect=rounded)
    for policy in ("not_larger", "not_smaller"):
        attrs = {"axes": [3, 2], "keep_aspect_ratio_policy": policy, "mode": "linear"}
        g.case("Resize", g.floats(1, 2, 5, 8), "", "", g.ints(12, 10), **attrs)
    g.verify()


@pytest.mark.parametrize("opset", [7, 9, 10, 11])
def test_older_resizing(opset):
    g = Sweep(opset=opset)
    for mode in ("nearest", "linear"):
        x, scales = g.floats(1, 2, 5, 7), [1.0, 1.0, 2.0, 1.5 if opset < 10 else 0.6]
        if opset == 7:
            g.case("Upsample", x, scales=scales, mode=mode)
        elif opset < 11:
            g.case("Upsample" if opset == 9 else "Resize", x, g.const(scales), mode=mode)
        else:
            g.case("Resize", x, g.const([]), g.const(scales), mode=mode)
            g.case("Resize", x, g.const([]), g.const([]), g.ints(1, 2, 9, 4), mode=mode)
    g.verify(folded=False)


def test_a_chain_of_blending_resizes_is_not_one_kernel():
    """Each reads its input 16 times, which would multiply along the chain."""
    g = Sweep()
    x = g.floats(1, 2, 40, 40)
    for _ in range(2):
        x = g.op("Resize", x, "", g.const([1, 1, 0.75, 0.75]), mode="cubic")
    g.case("Relu", x)
    assert all(ops.count("Resize") <= 1 for ops in g.verify(folded=False).kernels)


def test_empty_batches():
    g = Sweep()
    x = g.floats(0, 2, 4, 4)
    for kind, inputs, attrs, shape in (
        ("Conv", [g.weight(3, 2, 3, 3)], {}, (0, 3, 2, 2)),
        ("ConvTranspose", [g.weight(2, 3, 3, 3)], {}, (0, 3, 6, 6)),
        ("MaxPool", [], {"kernel_shape": [2, 2]}, (0, 2, 3, 3)),
        ("Resize", ["", g.const([1, 1, 2, 2])], {"mode": "linear"}, (0, 2, 8, 8)),
    ):
        g.case(kind, x, *inputs, expect=np.zeros(shape, np.float32), **attrs)
    g.verify(levels=(0, 3), folded=False)
