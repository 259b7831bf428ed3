"""Models of onnxruntime's own operators. Each takes a `Net`, and gives its outputs' names.

Signed weights have 7 bits, since onnxruntime's products otherwise saturate on some x86 CPUs.
"""

import itertools
import math

import ml_dtypes
import numpy as np

CASES = {}


def case(tolerance=1e-4, steps=0):
    """`steps` is how far an integer output may be off, where a sum rounds differently."""

    def add(make):
        CASES[make.__name__] = make, tolerance, steps
        return make

    return add


def ms(net, op, *inputs, **attrs):
    return net.op(op, *inputs, domain="com.microsoft", **attrs)


def floats(net, *shape, scale=1.0):
    return net.const(net.randn(*shape, scale=scale))


def codes(net, dtype, *shape):
    low, high = (-63, 64) if dtype is np.int8 else (0, 2 ** ml_dtypes.iinfo(dtype).bits)
    return net.rng.integers(low, high, shape).astype(dtype)


def stored(net, dtype, *shape):
    return net.const(codes(net, dtype, *shape), dtype)


def grid(net, scale, zero, dtype=np.uint8):
    return net.const(scale), net.const(zero, dtype)


def step_sizes(net, *shape):
    return net.const(net.rng.uniform(0.01, 0.05, shape))


def ints(net, name, values):
    return net.input(name, np.asarray(values, np.int32))


@case()
def fused_conv_and_gemm(net):
    x = net.input("x", net.randn(2, 8, 6, 6))
    t = ms(net, "FusedConv", x, net.weight(16, 8, 3, 3), floats(net, 16), activation="Relu")
    leaky = {"activation": "LeakyRelu", "activation_alpha": 0.2, "transB": 1}
    t = ms(net, "FusedGemm", net.op("Flatten", t), net.weight(24, 256), floats(net, 24), **leaky)
    return [ms(net, "FusedMatMul", t, net.weight(10, 24), alpha=0.5, transB=1)]


@case()
def fused_activations(net):
    x, a = net.input("x", net.randn(1, 4, 5, 5)), net.input("a", net.randn(6, 3))
    conv = [x, net.weight(4, 2, 3, 3), floats(net, 4), x]
    settings = [
        {},
        {"activation": "Tanh"},
        {"activation": "Clip", "activation_params": [-0.5, 1.0]},
        {"activation": "HardSigmoid", "activation_params": [0.3, 0.4]},
    ]
    gemm = [a, net.weight(6, 5), floats(net, 5)]
    selu = {"activation": "Selu", "activation_alpha": 1.5, "activation_gamma": 0.7}
    return [
        *(ms(net, "FusedConv", *conv, pads=[1] * 4, group=2, **each) for each in settings),
        ms(net, "FusedGemm", *gemm, transA=1, alpha=0.5, beta=2.0, **selu),
        ms(net, "FusedGemm", *gemm[:2], transA=1, activation="Softsign"),
        ms(net, "Gelu", x),
        ms(net, "FastGelu", x),
        ms(net, "FastGelu", x, floats(net, 5)),
        ms(net, "QuickGelu", x),
        ms(net, "QuickGelu", x, alpha=1.0),
    ]


@case()
def transposed_matmuls(net):
    a, b = (net.input(name, net.randn(3, 3, 3, 3)) for name in "ab")
    flags = [("transA",), ("transBatchA", "transB"), ("transBatchB", "transB", "transA")]
    return [
        *(ms(net, "FusedMatMul", a, b, **dict.fromkeys(each, 1)) for each in flags),
        ms(net, "FusedMatMul", a, floats(net, 3), transB=1),
        ms(net, "TransposeMatMul", a, b, transB=1, alpha=0.25),
    ]


@case()
def fused_encoder_layer(net):
    ids = ints(net, "ids", net.rng.integers(0, 50, (2, 9)))
    segments = ints(net, "segments", net.rng.integers(0, 2, (2, 9)))
    mask = ints(net, "mask", np.arange(9) < [[9], [5]])

    def norm():
        return floats(net, 32), floats(net, 32)

    tables = [floats(net, rows, 32) for rows in (50, 16, 2)]
    embedded = [ids, segments, *tables, *norm(), mask]
    x, lengths = ms(net, "EmbedLayerNormalization", *embedded, out=["x", "lengths"])
    t = ms(net, "Attention", x, net.weight(32, 96), floats(net, 96), lengths, num_heads=4)
    t = net.op("MatMul", t, net.weight(32, 32))
    x = ms(net, "SkipLayerNormalization", t, x, *norm(), floats(net, 32))
    t = ms(net, "BiasGelu", net.op("MatMul", x, net.weight(32, 64)), floats(net, 64))
    t = net.op("MatMul", t, net.weight(64, 32))
    return [ms(net, "SkipLayerNormalization", t, x, *norm())]


@case()
def normalizations(net):
    x, gain = net.input("x", net.randn(2, 5, 48) + 1), floats(net, 48)
    simplified = net.op("SimplifiedLayerNormalization", x, gain, epsilon=1e-6, stash_type=1)
    skips = [x, floats(net, 5, 48), gain]
    sums = ms(net, "SkipLayerNormalization", *skips, epsilon=0.5, out=["a", "", "", "a_sum"])
    rms = ms(net, "SkipSimplifiedLayerNormalization", *skips, gain, out=["b", "", "", "b_sum"])
    statistics = [
        *ms(net, "SkipSimplifiedLayerNormalization", *skips, out=["d", "d_mean", "d_inverse"]),
        *net.op("SimplifiedLayerNormalization", x, gain, out=["e", "e_inverse"]),
    ]
    ids, places = ints(net, "ids", [[3, 0, 7], [1, 1, 2]]), ints(net, "places", [[4, 0, 2]])
    embedded = [ids, "", floats(net, 8, 48), floats(net, 5, 48), "", gain, gain, "", places]
    found = ms(net, "EmbedLayerNormalization", *embedded, out=["c", "lengths", "c_sum"])
    return [simplified, *statistics, *filter(None, (*sums, *rms, *found))]


@case()
def attention_masks(net):
    x = net.input("x", net.randn(2, 9, 12))
    projection = [x, net.weight(12, 48), floats(net, 48)]
    masks = [
        ints(net, "ends", [9, 4]),
        ints(net, "bounds", [7, 9, 0, 3]),
        ints(net, "keys", np.arange(9) >= [[0], [3]]),
        ints(net, "pairs", net.rng.integers(0, 2, (2, 9, 9)) | np.eye(9, dtype=int)),
    ]
    bias = net.input("bias", net.randn(2, 2, 9, 9))
    least = float(np.finfo(np.float32).min)
    settings = [
        *(([mask], {}) for mask in masks),
        ([], {"unidirectional": 1}),
        ([masks[2]], {"unidirectional": 1, "mask_filter_value": -2.0}),
        ([masks[2]], {"unidirectional": 1, "mask_filter_value": least}),
        ([ints(net, "dummy", [[1], [0]])], {}),
        ([masks[0], "", bias], {"qkv_hidden_sizes": [12, 12, 24], "scale": 0.7}),
    ]
    return [
        ms(net, "Attention", *projection, *inputs, num_heads=2, **attrs)
        for inputs, attrs in settings
    ]


@case()
def multi_head_attention(net):
    q, k = net.input("q", net.randn(2, 9, 12)), net.input("k", net.randn(2, 5, 12))
    v, heads = net.input("v", net.randn(2, 5, 18)), net.input("heads", net.randn(2, 3, 5, 4))
    keys = ints(net, "keys", np.arange(5) < [[5], [2]])
    settings = [
        ([k, v, floats(net, 42), keys, floats(net, 1, 3, 9, 5)], {}),
        ([k, v, "", ints(net, "ends", [3, 5])], {"scale": 0.2}),
        ([q, q], {"unidirectional": 1}),
        ([heads, heads, floats(net, 36)], {}),
    ]
    return [
        ms(net, "MultiHeadAttention", q, *inputs, num_heads=3, **attrs)
        for inputs, attrs in settings
    ]


@case(steps=1)
def qoperator_add_and_pool(net):
    x = net.input("x", net.randn(2, 16, 6, 6) + net.randn(2, 16, 1, 1))
    fed, convolved = grid(net, 0.04, 125), grid(net, 0.047, 131)
    summed, pooled = grid(net, 0.061, 120), grid(net, 0.043, 128)
    q = net.op("QuantizeLinear", x, *fed)
    w = [stored(net, np.int8, 16, 16, 3, 3), *grid(net, 0.0021, 0, np.int8)]
    t = net.op("QLinearConv", q, *fed, *w, *convolved, pads=[1] * 4)
    t = ms(net, "QLinearAdd", t, *convolved, q, *fed, *summed)
    t = net.op("Flatten", ms(net, "QLinearGlobalAveragePool", t, *summed, *pooled, channels_last=0))
    w = [stored(net, np.int8, 10, 16), *grid(net, 0.006, 0, np.int8)]
    b = net.const(net.rng.integers(-2000, 2000, 10), np.int32)
    return [ms(net, "QGemm", t, *pooled, *w, b, *grid(net, 0.037, 118), transB=1)]


def _qlinear_operators(net, dtype, zero):
    x = [net.input("x", codes(net, dtype, 2, 6, 5, 8)), *grid(net, 0.031, zero + 3, dtype)]
    other = [net.input("y", codes(net, dtype, 2, 6, 5, 8)), *grid(net, 0.017, zero - 9, dtype)]
    row = [stored(net, dtype, 8), *grid(net, 0.011, zero + 1, dtype)]
    wide, unit = grid(net, 0.043, zero - 5, dtype), grid(net, 1 / 256, zero - 128, dtype)
    window = {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "strides": [2, 1]}
    w = [stored(net, np.int8, 4, 8, 3, 2), step_sizes(net, 4), net.const([0] * 4, np.int8)]
    bias, coarse = net.const([900, -70, 0, 4000], np.int32), grid(net, 0.4, zero, dtype)
    condition = net.input("condition", net.randn(2, 6, 5, 8) > 0)
    return [
        ms(net, "QLinearAdd", *x, *row, *wide),
        ms(net, "QLinearSigmoid", *x[:2], "", unit[0], ""),
        ms(net, "QLinearMul", *x, *other, *wide),
        ms(net, "QLinearSigmoid", *x, *unit),
        ms(net, "QLinearLeakyRelu", *x, *wide, alpha=0.3),
        ms(net, "QLinearSoftmax", *x, *unit, opset=13),
        ms(net, "QLinearSoftmax", *x, *unit, opset=11, axis=2),
        ms(net, "QLinearConcat", *wide, *x, *other, axis=-2),
        ms(net, "QLinearWhere", condition, *x, *other, *wide),
        ms(net, "QLinearAveragePool", *x, *wide, **window, count_include_pad=1),
        ms(net, "QLinearAveragePool", *x, *wide, **window, channels_last=1),
        ms(net, "QLinearGlobalAveragePool", *x, *other[1:], channels_last=1),
        ms(net, "QLinearConv", *x, *w, *coarse, bias, **window, channels_last=1),
        ms(net, "NhwcMaxPool", x[0], **window),
    ]


@case(steps=1)
def unsigned_qlinear_operators(net):
    return _qlinear_operators(net, np.uint8, 128)


@case(steps=1)
def signed_qlinear_operators(net):
    return _qlinear_operators(net, np.int8, 0)


@case()
def quantize_and_dequantize(net):
    x, scales = net.input("x", net.randn(3, 4)), step_sizes(net, 3)
    outputs = []
    for dtype in (np.uint8, np.int16, ml_dtypes.uint4):
        own = [scales, net.const([7, 0, 9], dtype)]
        q = ms(net, "QuantizeLinear", x, *own, axis=0)
        outputs.append(ms(net, "DequantizeLinear", q, *own, axis=0))
    return outputs


@case()
def integer_matmuls(net):
    x, a = net.input("x", net.randn(2, 9, 20)), net.input("a", codes(net, np.uint8, 2, 9, 20))
    w, (scale, zero) = stored(net, np.int8, 20, 24), grid(net, 0.02, 117)
    scales, zeros, bias = step_sizes(net, 24), net.const([0] * 24, np.int8), floats(net, 24)
    unsigned = [stored(net, np.uint8, 20, 24), *grid(net, 0.01, 131)]
    rows = net.input("rows", codes(net, np.uint8, 20, 3))
    sums = net.const(net.rng.integers(-2000, 2000, (3, 1)), np.int32)
    small, ends = net.const(0.004), ints(net, "ends", [9, 6])
    return [
        ms(net, "DynamicQuantizeMatMul", x, w, scales, zeros, bias),
        ms(net, "DynamicQuantizeMatMul", x, *unsigned),
        ms(net, "MatMulIntegerToFloat", a, w, scale, scales, zero, "", bias),
        ms(net, "QGemm", rows, scale, zero, w, scales, zeros, sums, transA=1, alpha=0.5),
        ms(net, "QAttention", a, w, bias, scale, small, ends, zero, num_heads=2),
    ]


@case()
def quantized_embeddings(net):
    ids, segments = ints(net, "ids", [[3, 0, 7], [1, 1, 2]]), ints(net, "kinds", [[0, 0, 1]] * 2)
    tensors = [stored(net, np.uint8, *rows, 16) for rows in ([8], [5], [2], [], [])]
    scales, zeros = zip(*(grid(net, 0.01 * n, 120 + n) for n in range(1, 6)), strict=True)
    inputs = [ids, segments, *tensors, ints(net, "mask", [[1, 1, 1], [1, 0, 0]]), *scales, *zeros]
    return ms(net, "QEmbedLayerNormalization", *inputs, out=["y", "lengths"])


@case(tolerance=2e-2)  # onnxruntime quantises the hidden state too
def dynamically_quantised_lstm(net):
    x = net.input("x", net.randn(6, 2, 12))
    w, r = stored(net, np.int8, 1, 12, 64), stored(net, np.int8, 1, 16, 64)
    grids = [*grid(net, [0.007], [0], np.int8), *grid(net, [0.005], [0], np.int8)]
    inputs = [x, w, r, floats(net, 1, 128, scale=0.3), "", "", "", "", *grids]
    forward = ms(net, "DynamicQuantizeLSTM", *inputs, hidden_size=16, out=["y", "h"])
    w, r = stored(net, np.int8, 2, 12, 32), stored(net, np.int8, 2, 8, 32)
    by_gate = grid(net, net.rng.uniform(0.002, 0.008, (2, 32)), np.zeros((2, 32)), np.int8)
    states = [floats(net, 2, 2, 8, scale=0.5) for _ in "hc"]
    inputs = [x, w, r, "", ints(net, "lengths", [6, 4]), *states, floats(net, 2, 24), *by_gate * 2]
    both = {"hidden_size": 8, "direction": "bidirectional", "out": ["both", "", "c"]}
    return [*forward, *filter(None, ms(net, "DynamicQuantizeLSTM", *inputs, **both))]


def n_bits(net, x, depth, bits, *others, block=32, **attrs):
    blocks = math.ceil(depth / block)
    weights = stored(net, np.uint8, 24, blocks, block * bits // 8), step_sizes(net, 24 * blocks)
    layout = {"K": depth, "N": 24, "bits": bits, "block_size": block}
    return ms(net, "MatMulNBits", x, *weights, *others, **layout | attrs)


@case()
def matmul_four_bit_packed(net):
    return [n_bits(net, net.input("x", net.randn(1, 5, 128)), 128, 4)]


@case()
def matmul_n_bits(net):
    x, outputs = net.input("x", net.randn(2, 3, 77)), []
    for bits in (2, 4, 8):
        zeros = stored(net, np.uint8, 24, math.ceil(3 * bits / 8))
        outputs += [n_bits(net, x, 77, bits), n_bits(net, x, 77, bits, zeros, "", floats(net, 24))]
    fractions = net.const(net.rng.uniform(-1, 17, (24, 3)))
    scattered = net.const(net.rng.permutation(64) // 16, np.int32)
    return [
        *outputs,
        n_bits(net, x, 77, 4, fractions, accuracy_level=1),
        n_bits(net, net.input("whole", net.randn(3, 64)), 64, 4, "", scattered, block=16),
    ]


@case()
def block_quantized_gathers(net):
    ids, outputs = net.input("ids", np.array([[4, 0], [-1, 2]])), []
    for bits, has_zeros in itertools.product((2, 4, 8), (False, True)):
        inputs = [stored(net, np.uint8, 7, 6 * bits), ids, step_sizes(net, 7, 3)]
        inputs += [stored(net, np.uint8, 7, math.ceil(3 * bits / 8))] * has_zeros
        outputs.append(ms(net, "GatherBlockQuantized", *inputs, bits=bits, block_size=16))
    signed = [stored(net, ml_dtypes.int4, 40, 6), ids, step_sizes(net, 3, 6)]
    unsigned = [
        stored(net, ml_dtypes.uint4, 40, 6),
        *signed[1:],
        stored(net, ml_dtypes.uint4, 3, 6),
    ]
    axes = {"quantize_axis": 0, "gather_axis": 1, "block_size": 16}
    return outputs + [ms(net, "GatherBlockQuantized", *each, **axes) for each in (signed, unsigned)]


@case()
def bitsandbytes_matmuls(net):
    inputs = [net.input("x", net.randn(3, 15)), stored(net, np.uint8, 53), step_sizes(net, 7)]
    return [ms(net, "MatMulBnb4", *inputs, K=15, N=7, block_size=16, quant_type=n) for n in (0, 1)]


@case()
def int4_weights_dequantised(net):
    weights = stored(net, ml_dtypes.int4, 96, 20), step_sizes(net, 3, 20)
    w = net.op("DequantizeLinear", *weights, axis=0, block_size=32)
    return [net.op("MatMul", net.input("x", net.randn(3, 96)), w)]


@case()
def float8_weights_dequantised(net):
    weights = net.const(net.randn(64, 24, scale=40), ml_dtypes.float8_e4m3fn), step_sizes(net, 24)
    w = net.op("DequantizeLinear", *weights, axis=1)
    return [net.op("MatMul", net.input("x", net.randn(4, 64)), w)]


@case()
def distances(net):
    a, b = net.input("a", net.randn(5, 7)), floats(net, 19, 7)
    return [ms(net, "CDist", a, b, metric=metric) for metric in ("euclidean", "sqeuclidean")]
