"""Convolution, pooling and resizing, and what may fuse with them."""

import numpy as np


def conv_same_upper_stride2(net):
    """SAME_UPPER padding depends on stride and size; the odd cell goes last."""
    x = net.input("x", net.randn(1, 32, 14, 11))
    y = net.conv(x, 32, 48, [3, 3], strides=[2, 2], auto_pad="SAME_UPPER", out="y")
    return net.model(y)


def conv_asymmetric_pads(net):
    """Pads are top, left, bottom, right, also for a 3x3 stride-1 kernel."""
    x = net.input("x", net.randn(1, 48, 16, 18))
    return net.model(net.conv(x, 48, 32, [3, 3], pads=[0, 2, 1, 0], out="y"))


def winograd_unpadded_odd(net):
    """An unpadded 3x3 Conv whose 17x17 output fills no whole number of tiles."""
    x = net.input("x", net.randn(1, 64, 19, 19))
    return net.model(net.op("Relu", net.conv(x, 64, 80, [3, 3]), out="y"))


def depthwise_multiplier(net):
    """With depth multiplier 2, output channel k reads input channel k // 2."""
    x = net.input("x", net.randn(1, 32, 13, 12))
    t = net.conv(x, 32, 64, [3, 3], group=32, pads=[1] * 4)
    return net.model(net.conv(t, 64, 32, [1, 1], out="y"))


def conv_channel_tail(net):
    """Spare lanes of 27, 37 and 29 channels never reach a Conv or a Softmax."""
    x = net.input("x", net.randn(1, 27, 12, 13))
    t = net.op("Sigmoid", net.conv(x, 27, 37, [3, 3], pads=[1] * 4))
    logits = net.conv(t, 37, 29, [1, 1], out="logits")
    return net.model(logits, net.op("Softmax", logits, axis=1, out="probs"))


def split_concat_off_block(net):
    """Channel Split and Concat between Convs, cutting through a vector block."""
    x = net.input("x", net.randn(1, 32, 10, 9))
    t = net.conv(x, 32, 64, [1, 1])
    a, b = net.op("Split", t, net.ints(26, 38), axis=-3, out=["a", "b"])
    joined = net.op("Concat", net.conv(b, 38, 38, [3, 3], pads=[1] * 4), a, axis=1)
    return net.model(net.conv(joined, 64, 32, [1, 1], out="y"))


def broadcast_after_conv(net):
    """A rank-1 operand lines up with width even when width equals channels."""
    x = net.input("x", net.randn(1, 32, 6, 32))
    mask = net.input("mask", net.randn(1, 1, 6, 32))
    t = net.op("Add", net.conv(x, 32, 32, [3, 3], pads=[1] * 4), net.const(net.randn(32)))
    t = net.op("Sub", net.const(net.randn(32, 1, 1)), net.op("Mul", net.const([0.3]), t))
    return net.model(net.conv(net.op("Mul", t, mask), 32, 32, [1, 1], out="y"))


def batchnorm_shared_weight(net):
    """Folding a BatchNorm must not alter the weight that other Convs share."""
    w, b = net.weight(32, 32, 3, 3), net.const(net.randn(32))
    fine = net.input("fine", net.randn(1, 32, 12, 12))
    coarse = net.input("coarse", net.randn(1, 32, 6, 6))
    y0 = net.batchnorm(net.op("Conv", fine, w, b, pads=[1] * 4), 32, out="y0")
    y1 = net.batchnorm(net.op("Conv", coarse, w, b, pads=[1] * 4), 32, out="y1")
    return net.model(y0, y1, net.op("Conv", y1, w, b, pads=[1] * 4, out="y2"))


def intermediate_is_output(net):
    """Tensors inside a fusable Conv-BatchNorm-Relu chain are outputs as well."""
    x = net.input("x", net.randn(1, 32, 11, 11))
    raw = net.conv(x, 32, 48, [3, 3], pads=[1] * 4, out="raw")
    normed = net.batchnorm(raw, 48, epsilon=0.01, out="normed")
    y = net.conv(net.op("Relu", normed), 48, 32, [1, 1], out="y")
    return net.model(y, raw, normed)


def avgpool_edge_divisors(net):
    """Edge averages count padding only on request, and skip ceil_mode overhang."""
    x = net.input("x", net.randn(1, 24, 10, 12) + 2)
    pool = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
    counted = net.op("AveragePool", x, count_include_pad=1, out="counted", **pool)
    ceiled = net.op("AveragePool", x, ceil_mode=1, out="ceiled", **pool)
    both = net.op("AveragePool", x, ceil_mode=1, count_include_pad=1, out="both", **pool)
    return net.model(counted, ceiled, both, opset=19)


def zero_pad_then_maxpool(net):
    """Zeros from Pad can win a MaxPool; the pool's own padding cannot."""
    x = net.input("x", net.randn(1, 24, 9, 9) - 3)
    pool = {"kernel_shape": [3, 3], "strides": [2, 2]}
    padded = net.op("Pad", x, net.ints(0, 0, 1, 1, 0, 0, 1, 1))
    outer = net.op("MaxPool", padded, out="outer", **pool)
    return net.model(outer, net.op("MaxPool", x, pads=[1] * 4, out="inner", **pool))


def resize_fractional_scale(net):
    """Resize samples by the given scale, not by the ratio of rounded sizes."""
    x = net.input("x", net.randn(1, 8, 9, 11))
    scales = net.const([1, 1, 1.75, 2.5])
    linear = net.op("Resize", x, "", scales, mode="linear", out="linear")
    floor = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    nearest = net.op("Resize", x, "", scales, mode="nearest", out="nearest", **floor)
    return net.model(linear, nearest)


def convtranspose_output_padding(net):
    """output_padding adds computed cells at the far edge, per axis."""
    x = net.input("x", net.randn(1, 32, 7, 6))
    w, b = net.weight(32, 24, 3, 3), net.const(net.randn(24))
    attrs = {"strides": [2, 3], "pads": [1] * 4, "output_padding": [1, 2]}
    return net.model(net.op("ConvTranspose", x, w, b, out="y", **attrs))


def clip_missing_min(net):
    """Clip with an empty min slot has no lower bound, even fused into a Conv."""
    x = net.input("x", net.randn(1, 24, 8, 8))
    t = net.conv(x, 24, 32, [1, 1])
    return net.model(net.op("Clip", t, "", net.const(0.75), out="y"))


def initializers_listed_as_inputs(net):
    """Weights listed first among the graph inputs need not be fed."""
    x = net.input("x", net.randn(1, 24, 8, 8))
    t = net.batchnorm(net.conv(x, 24, 32, [3, 3], pads=[1] * 4), 32)
    return net.model(net.op("Relu", t, out="y"), constants_as_inputs=True)


def nhwc_conv_resize(net):
    """TensorFlow-style Transposes around Conv and Resize, with an NHWC bias."""
    x = net.input("x", net.randn(1, 7, 9, 24))
    t = net.conv(net.op("Transpose", x, perm=[0, 3, 1, 2]), 24, 32, [3, 3], pads=[1] * 4)
    t = net.op("Add", net.op("Transpose", t, perm=[0, 2, 3, 1]), net.const(net.randn(32)))
    t = net.op("Transpose", net.op("Relu", t), perm=[0, 3, 1, 2])
    t = net.op("Resize", t, "", "", net.ints(1, 32, 14, 27), mode="linear")
    return net.model(net.op("Transpose", t, perm=[0, 2, 3, 1], out="y"))


def same_padding_of_even_kernels(net):
    """The odd cell goes first for SAME_LOWER and last for SAME_UPPER, in pools too."""
    x = net.input("x", net.randn(2, 16, 9, 12))
    outputs = []
    for auto_pad in ("SAME_LOWER", "SAME_UPPER"):
        window = {"kernel_shape": [2, 3], "strides": [1, 2], "auto_pad": auto_pad}
        outputs += [net.op(kind, x, **window) for kind in ("MaxPool", "AveragePool")]
        outputs.append(net.conv(x, 16, 24, [4, 2], auto_pad=auto_pad))
    return net.model(*outputs)


def image_smaller_than_kernel(net):
    """Most taps meet only padding, and with a wide border some outputs are the bias alone."""
    x = net.input("x", net.randn(1, 40, 1, 2))
    return net.model(
        net.conv(x, 40, 24, [3, 3], pads=[1] * 4),
        net.conv(x, 40, 40, [5, 5], pads=[2] * 4, group=40),
        net.conv(x, 40, 24, [3, 3], pads=[12] * 4, dilations=[12, 12]),
        net.conv(x, 40, 24, [1, 1], pads=[2, 0, 1, 3]),
    )


def weights_fed_at_run_time(net):
    """Nothing can be packed or folded when the filters, or only the bias, are inputs."""
    x = net.input("x", net.randn(1, 16, 10, 10))
    w, b = net.input("w", net.randn(24, 16, 3, 3, scale=0.1)), net.input("b", net.randn(24))
    correlated = net.op("Conv", x, net.conv(x, 16, 16, [3, 3], strides=[3, 3]))
    biased = net.op("Conv", x, net.weight(24, 16, 3, 3), b)
    return net.model(net.batchnorm(net.op("Conv", x, w), 24), net.batchnorm(biased, 24), correlated)


def weight_has_other_uses(net):
    """Packing for one algorithm must not reach another Conv, an Add or the caller."""
    x, w = net.input("x", net.randn(1, 32, 14, 14)), net.weight(32, 32, 3, 3)
    return net.model(
        net.op("Conv", x, w, pads=[1] * 4),
        net.op("Conv", x, w, strides=[2, 2]),
        net.op("ConvTranspose", x, w),
        net.op("Add", w, net.input("delta", net.randn(3, 3))),
        w,
    )


def batchnorm_before_padding(net):
    """A shift cannot move into the next Conv, whose border must stay zero, nor past a MaxPool."""
    x = net.batchnorm(net.input("x", net.randn(1, 16, 8, 9)), 16)
    pooled = net.op("MaxPool", net.conv(x, 16, 16, [3, 3], pads=[1] * 4), kernel_shape=[2, 2])
    return net.model(net.batchnorm(pooled, 16))


def batchnorm_after_convtranspose(net):
    """ConvTranspose keeps its output channels on the weight's second axis."""
    x = net.input("x", net.randn(1, 16, 5, 6))
    y = net.op("ConvTranspose", x, net.weight(16, 8, 4, 4), group=2, strides=[2, 2], pads=[1] * 4)
    return net.model(net.op("Relu", net.batchnorm(y, 16)))


def residual_is_the_input(net):
    """A Conv that adds its own input cannot overwrite it, and the order of a Sub matters."""
    t = net.conv(net.input("x", net.randn(2, 8, 11, 11)), 8, 32, [1, 1])
    t = net.op("Sub", t, net.conv(t, 32, 32, [3, 3], pads=[1] * 4))
    t = net.op("Sub", net.conv(t, 32, 32, [3, 3], pads=[1] * 4, group=32), t)
    return net.model(net.op("Sub", net.conv(t, 32, 32, [1, 1]), net.conv(t, 32, 32, [1, 1])))


def conv_result_is_broadcast(net):
    """An Add that is larger than its Conv is no epilogue of it."""
    x = net.input("x", net.randn(1, 24, 7, 7))
    gate = net.op("Sigmoid", net.conv(net.op("GlobalAveragePool", x), 24, 24, [1, 1]))
    spatial = net.conv(x, 24, 1, [3, 3], pads=[1] * 4)
    batched = net.op("Add", net.conv(x, 24, 5, [1, 1]), net.const(net.randn(3, 1, 1, 1, 1)))
    return net.model(net.op("Mul", net.op("Mul", x, gate), spatial), batched)


def reshape_after_conv(net):
    """Flatten and a channel shuffle see the model's order of axes, whatever the layout."""
    t = net.conv(net.input("x", net.randn(2, 6, 4, 5)), 6, 24, [1, 1])
    grouped = net.op(
        "Transpose", net.op("Reshape", t, net.ints(2, 3, 8, 4, 5)), perm=[0, 2, 1, 3, 4]
    )
    t = net.conv(net.op("Reshape", grouped, net.ints(2, 24, 4, 5)), 24, 20, [1, 1])
    return net.model(net.op("Gemm", net.op("Flatten", t), net.weight(7, 400), transB=1))


def concat_shares_its_parts(net):
    """A part can lie in one place only, though it is repeated, joined twice and an output."""
    x = net.input("x", net.randn(2, 8, 5, 6))
    a, b = (net.op("Relu", net.conv(x, 8, 8, [1, 1])) for _ in range(2))
    repeated = net.op("Concat", a, x, a, b, axis=1)
    stacked = net.op("Concat", b, a, axis=2)
    return net.model(net.conv(repeated, 32, 8, [3, 3]), net.conv(stacked, 8, 8, [3, 3]), b, stacked)


def prelu_slopes(net):
    """A slope may be above 1 or negative, and runs along channels only if its shape says so."""
    t = net.conv(net.input("x", net.randn(1, 8, 5, 16)), 8, 16, [1, 1])
    slopes = (net.const(net.randn(*shape, scale=2)) for shape in ((16, 1, 1), (16,)))
    return net.model(*(net.op("PRelu", t, s) for s in slopes), net.op("LeakyRelu", t, alpha=1.5))


def nan_stays_in_its_channel_and_window(net):
    """Spare lanes and padding are never multiplied by a neighbour's NaN or infinity."""
    x = net.randn(1, 6, 7, 7)
    x[0, 0, 3, 0], x[0, 5, 2, 6] = np.nan, np.inf
    x = net.input("x", x)
    return net.model(
        net.conv(x, 6, 6, [3, 3], pads=[1] * 4, group=6),
        net.conv(x, 6, 9, [3, 3], pads=[1] * 4, group=3),
        net.conv(x, 6, 5, [1, 1]),
        net.op("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4),
    )


def one_and_three_spatial_axes(net):
    """Sound and video go through the same passes as images."""
    sound = net.conv(net.input("sound", net.randn(2, 20, 37)), 20, 32, [3], pads=[2, 0])
    sound = net.op("MaxPool", net.batchnorm(sound, 32), kernel_shape=[3], strides=[2], ceil_mode=1)
    video = net.conv(net.input("video", net.randn(1, 4, 5, 6, 7)), 4, 9, [3, 1, 3], pads=[1] * 6)
    video = net.op("AveragePool", net.batchnorm(video, 9), kernel_shape=[2, 2, 2])
    return net.model(sound, video)


def partial_conv_keeps_its_holes(net):
    """A window over nothing but masked cells counts exactly zero, and stays masked."""
    seen = (net.rng.random((1, 32, 40, 40)) < 0.7).astype(np.float32)
    seen[..., 5:18, 7:21] = 0
    x, mask = net.input("x", net.randn(1, 32, 40, 40)), net.input("mask", seen)
    counted = net.op("Conv", mask, net.const(np.ones((32, 32, 3, 3))), pads=[1] * 4)
    kept = net.op("Cast", net.op("Greater", counted, net.const(0.0)), to=1)
    ratio = net.op("Div", net.const(288.0), net.op("Add", counted, net.const(1e-8)))
    features = net.conv(net.op("Mul", x, mask), 32, 32, [3, 3], pads=[1] * 4)
    return net.model(net.op("Mul", net.op("Mul", features, ratio), kept), kept)


def root_of_local_energy(net):
    """Squares weighted by positive numbers never sum to less than zero."""
    values = net.randn(1, 32, 28, 28, scale=3)
    values[..., 9:19, 6:23] = 0
    x, window = net.input("x", values), net.const(net.rng.uniform(0.1, 1, (32, 32, 3, 3)))
    return net.model(net.op("Sqrt", net.op("Conv", net.op("Mul", x, x), window, pads=[1] * 4)))


def missing_pixels_stay_local(net):
    """A NaN, or a huge marker for "no data", reaches only the outputs whose window holds it."""
    values = net.randn(1, 32, 28, 28)
    values[0, :, 9, 13], values[0, 3, 14, 6] = np.nan, -1e9
    return net.model(net.op("Tanh", net.conv(net.input("x", values), 32, 32, [3, 3], pads=[1] * 4)))
