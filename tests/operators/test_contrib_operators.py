"""The com.microsoft operators, which onnxruntime's optimiser and quantiser write."""

import math
import re

import numpy as np
import pytest
from contrib_cases import CASES, floats, fused_encoder_layer, grid, ints, ms, n_bits, stored
from onnx_text import refusal
from ranged_cases import opened
from support import LEVELS, Net, assert_close, reference, run, slow_unless

import packager

QUICK = (
    "fused_conv_and_gemm",
    "fused_encoder_layer",
    "qoperator_add_and_pool",
    "dynamically_quantised_lstm",
    "matmul_four_bit_packed",
    "int4_weights_dequantised",
    "float8_weights_dequantised",
)


def compare(outputs, expected, tolerance, steps=0):
    for name, array in expected.items():
        assert outputs[name].dtype == array.dtype
        if steps:
            np.testing.assert_allclose(outputs[name].astype(int), array, 0, steps, err_msg=name)
            assert np.mean(outputs[name] != array) < 0.1, name
        else:
            assert_close(outputs[name], array, tolerance)


def check_case(name, **options):
    net, (make, *limits) = Net(list(name.encode())), CASES[name]
    model = net.model(*make(net), opset=21)
    compare(run(model, net.feeds, **options).outputs, reference(model, net.feeds), *limits)


@pytest.mark.parametrize(
    ("name", "level"),
    [slow_unless(name in QUICK and n == 3, name, n) for name in CASES for n in LEVELS],
)
def test_operators_agree_with_onnxruntime(name, level):
    check_case(name, opt_level=level)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_operators_agree_on_a_gpu(name, driver):
    check_case(name, target=f"cuda -arch=sm_{driver.architecture}")


def in_half(net):
    for arrays in (net.constants, net.feeds):
        arrays |= {k: a.astype(np.float16) for k, a in arrays.items() if a.dtype == np.float32}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "fused_conv_and_gemm",
        "fused_encoder_layer",
        "normalizations",
        "multi_head_attention",
        "matmul_n_bits",
        "block_quantized_gathers",
    ],
)
def test_float16_is_within_its_rounding_of_float32(name):
    net = Net()
    outputs = CASES[name][0](net)
    expected = reference(net.model(*outputs, opset=21), net.feeds)
    in_half(net)
    results = run(net.model(*outputs, opset=21), net.feeds).outputs
    for output, array in expected.items():
        is_half = array.dtype == np.float32 and not output.endswith(("_mean", "_inverse"))
        assert results[output].dtype == (np.float16 if is_half else array.dtype)
        assert_close(results[output], array, 4e-3)


@pytest.mark.parametrize(
    ("is_half", "is_ranged"),
    [slow_unless(not (a or b), a, b) for a in (False, True) for b in (False, True)],
)
def test_a_fused_encoder_gets_the_kernels_of_an_exported_one(is_half, is_ranged):
    net = Net()
    outputs = fused_encoder_layer(net)
    if is_half:
        in_half(net)
    model, options = net.model(*outputs), {}
    if is_ranged:
        opened(model, dict.fromkeys(net.feeds, ("batch", "tokens")))
        options = {"dim": {"batch": "1..3", "tokens": "1..16"}}
    kernels = [node["ops"] for node in run(model, net.feeds, **options).graph["nodes"]]
    assert ["FusedAttention"] in kernels
    assert ["MatMul", "Add", "Gelu"] in kernels
    assert sum("LayerNormalization" in ops for ops in kernels) == 3
    assert not {"Transpose", "LayoutTransform", "Softmax"} & {op for ops in kernels for op in ops}


@pytest.mark.slow
def test_ranged_operators_serve_every_size(tmp_path):
    def feeds(batch, tokens):
        lengths = net.rng.integers(1, tokens + 1, batch)
        return {
            "ids": net.rng.integers(0, 50, (batch, tokens), np.int32),
            "segments": net.rng.integers(0, 2, (batch, tokens), np.int32),
            "mask": (np.arange(tokens) < lengths[:, None]).astype(np.int32),
            "free": net.randn(batch, tokens, 32),
        }

    net = Net()
    (y,), x = fused_encoder_layer(net), net.input("free", net.randn(2, 9, 32))
    bounds = net.op("Concat", "lengths", net.op("Div", "lengths", net.const(2, np.int32)), axis=0)
    outputs = [
        ms(net, "Attention", y, net.weight(32, 48), floats(net, 48), bounds, num_heads=2),
        ms(net, "MultiHeadAttention", y, x, x, "", "mask", num_heads=4, unidirectional=1),
        ms(net, "DynamicQuantizeMatMul", x, stored(net, np.int8, 32, 8), net.const(0.01)),
        n_bits(net, y, 32, 4, net.const(net.rng.uniform(6, 9, (24, 2))), block=16),
    ]
    model = opened(net.model(*outputs), dict.fromkeys(net.feeds, ("batch", "tokens")))
    packager.build(model, tmp_path, dim={"batch": "1..3", "tokens": "1..16"})
    with packager.load(tmp_path) as bundle:
        for given in (feeds(1, 1), feeds(2, 7), feeds(3, 16)):
            compare(bundle.run(given), reference(model, given), 1e-4)


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def softmax(x, axes):
    return np.exp(x) / np.exp(x).sum(axes, keepdims=True)


@pytest.mark.slow
@pytest.mark.parametrize("level", [0, 3])
def test_operators_that_onnxruntime_runs_only_on_a_gpu(level):
    net = Net()
    x, (gain, shift) = net.randn(2, 3, 4, 6), net.randn(2, 6)
    image, tokens = net.input("x", x), net.input("tokens", x[0])
    parameters, w = [net.const(gain), net.const(shift)], net.randn(6, 6)

    def normalized(x):
        groups = x.astype(float).reshape(2, 12, 3, 2)
        centred = groups - groups.mean((1, 3), keepdims=True)
        unit = centred / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)
        return unit.reshape(x.shape) * gain + shift

    first = net.op("Transpose", image, perm=[0, 3, 1, 2])
    skipped = [image, *parameters, net.const(x[:, 0, 0]), parameters[1]]
    total, gated, linear = x + x[:, :1, :1] + shift, x[0] + gain, x @ w + gain
    ms(net, "SkipGroupNorm", *skipped, groups=3, activation=0, out=["normal", "total"])
    ms(net, "SkipLayerNormalization", tokens, tokens, parameters[0], out=["", "mean", "inverse"])
    inner, outer = net.const(x[:, :1]), net.const(x[0, 0])
    expected = {
        "normal": normalized(total),
        "total": total,
        "mean": 2 * x[0].mean(-1, keepdims=True),
        "inverse": 0.5 / x[0].std(-1, keepdims=True),
        ms(net, "GroupNorm", image, *parameters, groups=3, activation=1): (
            normalized(x) / (1 + np.exp(-normalized(x)))
        ),
        ms(net, "GroupNorm", first, *parameters, groups=3, activation=0, channels_last=0): (
            normalized(x).transpose(0, 3, 1, 2)
        ),
        ms(net, "BiasAdd", tokens, parameters[0], tokens): 2 * x[0] + gain,
        ms(net, "BiasSplitGelu", tokens, parameters[0]): gated[..., :3] * gelu(gated[..., 3:]),
        ms(net, "GemmFastGelu", image, net.const(w), parameters[0]): (
            linear / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (linear + 0.044715 * linear**3)))
        ),
        ms(net, "BiasSoftmax", image, inner, axis=2, is_inner_broadcast=1): (
            softmax(x + x[:, :1], (2, 3))
        ),
        ms(net, "BiasSoftmax", image, outer, axis=-1, is_inner_broadcast=0): softmax(
            x + x[0, 0], 3
        ),
        ms(net, "NhwcConv", image, net.const(w.reshape(3, 1, 2, 6))): (
            np.concatenate([x[:, :, :-1], x[:, :, 1:]], 3) @ w.reshape(3, 12).T
        ),
    }
    results = run(net.model(*expected), net.feeds, opt_level=level).outputs
    for name, array in expected.items():
        assert_close(results[name], array)


@pytest.mark.slow
def test_forms_that_onnxruntime_lacks_on_a_cpu_equal_those_that_it_has():
    net, plain = Net(), Net()
    packed, mask = net.randn(2, 9, 3, 3, 4), net.rng.integers(0, 2, (2, 1, 12, 12))
    x, w = net.randn(2, 9, 12), net.randn(12, 36, scale=0.3)
    parts = [packed[:, :, :, n].reshape(2, 9, 12) for n in range(3)]
    q, kv = net.input("q", parts[0]), net.input("kv", packed[:, :, :, 1:].copy())
    ms(net, "MultiHeadAttention", net.input("qkv", packed), num_heads=3, out="a")
    ms(net, "MultiHeadAttention", q, kv, num_heads=3, out="b")
    for name in "ab":
        ms(plain, "MultiHeadAttention", *map(plain.input, "qkv", parts), num_heads=3, out=name)
    for each, own in ((net, mask), (plain, mask[:, 0, :9, :9])):
        inputs = [each.input("x", x), each.const(w), each.const(w[0]), ints(each, "mask", own)]
        ms(each, "Attention", *inputs, num_heads=3, mask_filter_value=-9.0, out="c")
        each.input("codes", np.arange(24, dtype=np.uint8).reshape(2, 3, 4) * 7)
    mean = {"axes": [1], "keepdims": 0}
    ms(net, "QLinearReduceMean", "codes", *grid(net, 0.3, 9), *grid(net, 0.7, 5), **mean, out="d")
    real = plain.op("DequantizeLinear", "codes", *grid(plain, 0.3, 9))
    plain.op("QuantizeLinear", plain.op("ReduceMean", real, **mean), *grid(plain, 0.7, 5), out="d")
    expected = reference(plain.model(*"abcd"), plain.feeds)
    compare(run(net.model(*"abcd"), net.feeds).outputs, expected, 1e-4)


def packed_matmul(net, x, b=(24, 1, 16), scales=24, others=(), **attrs):
    inputs = [x, stored(net, np.uint8, *b), floats(net, scales), *others]
    return ms(net, "MatMulNBits", *inputs, **{"K": 32, "N": 24, "block_size": 32} | attrs)


def attention(net, x, *others, **attrs):
    projection = [x, net.weight(32, 48), floats(net, 48)]
    return ms(net, "Attention", *projection, *others, **{"num_heads": 2} | attrs)


def quantized(net, x):
    return net.op("QuantizeLinear", x, *grid(net, 0.1, 3))


MISFITS = {
    r"B is uint8\[24, 1, 15\], not of the shape \[24, 1, 16\]": (
        lambda net, x: packed_matmul(net, x, b=(24, 1, 15))
    ),
    r"scales is float32\[25\]": lambda net, x: packed_matmul(net, x, scales=25),
    r"zero_points is uint8\[12\]": (
        lambda net, x: packed_matmul(net, x, others=[stored(net, np.uint8, 12)])
    ),
    "g_idx does not": (
        lambda net, x: packed_matmul(net, x, others=["", net.const([1] * 32, np.int32)])
    ),
    "bits 3 is unknown": lambda net, x: packed_matmul(net, x, bits=3),
    "block_size 0 is not": lambda net, x: packed_matmul(net, x, block_size=0),
    "A is float32": lambda net, x: packed_matmul(net, x, K=31),
    "prepacked": lambda net, x: packed_matmul(net, x, weight_prepacked=1),
    r"past is float32\[2, 2, 2, 3, 4\]": (
        lambda net, x: attention(net, x, "", floats(net, 2, 2, 2, 3, 4))
    ),
    "attribute do_rotary is not supported\n  build the decoder": lambda net, x: attention(
        net, x, do_rotary=1
    ),
    "no attribute 'window'": lambda net, x: attention(net, x, window=4),
    "into 0 heads": lambda net, x: attention(net, x, num_heads=0),
    "neither one nor two bounds": lambda net, x: attention(net, x, ints(net, "mask", [1] * 8)),
    "attention_bias is": lambda net, x: attention(net, x, "", "", floats(net, 2, 2, 5, 4)),
    "only one of its two pasts": (
        lambda net, x: ms(net, "MultiHeadAttention", x, x, x, "", "", "", x, num_heads=2)
    ),
    "gamma is float32": lambda net, x: ms(net, "SkipLayerNormalization", x, x, floats(net, 1)),
    "bias is float32": lambda net, x: ms(net, "BiasGelu", x, floats(net, 5)),
    "activation 'Erf' is unknown": (
        lambda net, x: ms(net, "FusedGemm", x, net.weight(32, 4), activation="Erf")
    ),
    "activation_params must be": (
        lambda net, x: ms(net, "FusedConv", x, net.weight(2, 5, 1), activation="Clip")
    ),
    "not a single number": (
        lambda net, x: ms(
            net, "QLinearSigmoid", quantized(net, x), floats(net, 5), "", net.const(0.1)
        )
    ),
    "a tensor, a scale and a zero point": (
        lambda net, x: ms(net, "QLinearConcat", *grid(net, 0.1, 3), quantized(net, x), axis=0)
    ),
}


@pytest.mark.parametrize("message", MISFITS)
def test_misfits_are_refused_with_the_nodes_name(message):
    net = Net()
    y = MISFITS[message](net, net.input("x", net.randn(2, 5, 32)))
    node = net.nodes[-1]
    node.name = "culprit"
    assert re.search(f"{node.op_type} node 'culprit': .*{message}", refusal(net.model(y)))


@pytest.mark.parametrize(
    ("domain", "op", "way_out"),
    [
        ("com.microsoft", "PagedAttention", "before onnxruntime fused its attention"),
        ("com.microsoft", "MoE", "cut the model"),
        ("com.microsoft.nchwc", "Conv", "ORT_ENABLE_EXTENDED"),
    ],
)
def test_other_operators_are_refused_by_name(domain, op, way_out):
    net = Net()
    message = refusal(net.model(net.op(op, net.input("x", net.randn(2)), domain=domain)))
    assert f"{domain}.{op}: 't0'" in message
    assert way_out in message
