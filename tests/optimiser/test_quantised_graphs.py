"""What the passes make of quantised and half-precision models, through whole bundles."""

import re

import numpy as np
import pytest
from narrow_cases import QuantisedNet
from onnx.reference import ReferenceEvaluator
from support import LEVELS, RUNNABLE_TARGETS, Net, assert_close, check, run, slow_unless

import packager


def inception_block(seed):
    net = QuantisedNet(seed)
    x = net.conv(net.input("x", net.randn(1, 3, 20, 22)), 3, 16, [3, 3], pads=[1] * 4)
    x = net.op("MaxPool", net.op("Relu", x), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    wide = net.conv(x, 16, 16, [3, 3], pads=[1] * 4, group=16)
    summed = net.rounded(net.op("Add", net.conv(x, 16, 16, [1, 1]), wide))
    y = net.conv(net.op("Concat", summed, x, axis=1), 32, 24, [3, 3], strides=[2, 2])
    y = net.op("AveragePool", y, kernel_shape=[2, 2], strides=[2, 2])
    return net.model(net.op("MatMul", net.op("Flatten", y), net.weight(96, 10))), net.feeds


@pytest.mark.parametrize("target", ["host", slow_unless(False, "aarch64+dotprod")])
@pytest.mark.parametrize("seed", [slow_unless(seed == 0, seed) for seed in range(4)])
def test_activations_stay_in_8_bits_from_layer_to_layer(seed, target):
    result = check(*inception_block(seed), tolerance=0, target=target)

    assert "generic" not in result.algorithms_with("Conv") | result.algorithms_with("AveragePool")
    assert {each["dtype"] for each in result.graph["tensors"]} <= {"uint8", "int8", "float32"}
    assert sum(each["dtype"] == "float32" for each in result.graph["tensors"]) <= 2


@pytest.mark.slow
@pytest.mark.parametrize("level", LEVELS[:-1])
def test_every_level_gives_the_same_codes(level):
    check(*inception_block(5), tolerance=0, opt_level=level)


@pytest.mark.parametrize(
    "target",
    [
        slow_unless(name == "x86-64-v2", name)
        for name in ("host", *RUNNABLE_TARGETS, "aarch64", "aarch64+dotprod+i8mm", "armv7")
    ],
)
def test_the_largest_codes_saturate_no_sum(target):
    net = Net()
    a = net.rng.choice(np.uint8([255, 255, 254, 0]), (9, 64))
    # The first weights can saturate in some steps only, and the last in none.
    weights = [net.rng.integers(-60, 60, (64, 40)), net.rng.choice([-128, 127], (64, 40))]
    weights[0][20:22, 17], weights[0][62:, 39] = 65, -128
    weights.append(np.full((64, 40), -64))
    x = net.input("a", a)
    outputs = [net.op("MatMulInteger", x, net.const(each, np.int8)) for each in weights]

    result = run(net.model(*outputs), net.feeds, target=target)

    assert set(result.algorithms_with("MatMul")) == {"dense"}
    for name, each in zip(outputs, weights, strict=True):
        assert_close(result.outputs[name], np.int32(a.astype(np.int64) @ each))


@pytest.mark.parametrize("target", ["host", slow_unless(False, "aarch64+dotprod")])
@pytest.mark.parametrize("dtype", [np.uint8, slow_unless(False, np.int8)])
def test_zero_points_that_only_a_run_knows(dtype, target):
    net = Net()

    def codes(*shape):
        return net.rng.integers(0, 256, shape).astype(np.uint8).view(dtype)

    x, a = net.input("x", codes(2, 6, 7, 9)), net.input("a", codes(5, 30))
    zero, by_row = net.input("zero", codes()), net.input("by_row", codes(5, 1))
    filters, b = net.const(codes(10, 6, 3, 3), dtype), net.const(codes(30, 20), dtype)
    own = net.const(codes(), dtype)
    outputs = [
        net.op("ConvInteger", x, filters, zero, own, pads=[1, 2, 0, 1]),
        net.op(
            "ConvInteger", x, net.const(codes(6, 1, 3, 3), dtype), zero, own, pads=[1] * 4, group=6
        ),
        net.op("MatMulInteger", a, b, by_row, net.const(codes(20), dtype)),
        net.op("MatMulInteger", a, net.input("b", codes(30, 8)), zero, own),
    ]
    model = net.model(*outputs)

    result = run(model, net.feeds, target=target)

    assert "generic" not in result.algorithms_with("Conv") | result.algorithms_with("MatMul")
    assert not result.algorithms_with("ConvInteger") | result.algorithms_with("MatMulInteger")
    for name, expected in zip(outputs, ReferenceEvaluator(model).run(None, net.feeds), strict=True):
        assert_close(result.outputs[name], expected)


@pytest.mark.parametrize("target", ["host", slow_unless(False, "aarch64")])
def test_dynamic_quantisation_of_any_sign(target):
    net = Net()
    samples = net.randn(7, 50), abs(net.randn(7, 50)), -abs(net.randn(7, 50)), np.zeros((7, 50))
    outputs = []
    for number, sample in enumerate(samples):
        names = [f"{each}{number}" for each in ("codes", "scale", "zero")]
        outputs += net.op(
            "DynamicQuantizeLinear", net.input(f"x{number}", np.float32(sample)), out=names
        )

    assert check(net.model(*outputs), net.feeds, 1e-7, target=target).algorithms_with("RowExtremes")


def test_layers_that_differ_only_in_their_grids_share_a_kernel():
    net = Net()
    y = net.input("x", net.randn(4, 32))
    for number in range(4):
        grid = net.const(2.0 ** -(4 + number)), net.const(100 + number, np.uint8)
        y = net.op("DequantizeLinear", net.op("QuantizeLinear", y, *grid), *grid)
        codes = net.const(net.rng.integers(-60, 60, (32, 32)), np.int8)
        y = net.op("MatMul", y, net.op("DequantizeLinear", codes, net.const(2.0**-8)))

    nodes = check(net.model(y), net.feeds).graph["nodes"]

    assert len({node["symbol"] for node in nodes[1:4]}) == 1


def test_a_half_model_takes_the_templates_and_keeps_its_weights_half():
    net = Net()

    def half(*shape):
        return net.const(net.randn(*shape, scale=0.1), np.float16)

    x = net.input("x", net.randn(1, 24, 6, 6).astype(np.float16))
    y = net.op("Conv", net.op("Conv", x, half(32, 24, 3, 3)), half(32, 1, 3, 3), group=32)
    y = net.op("MatMul", net.op("Flatten", y), half(128, 400))
    erf = net.op("Erf", net.op("Div", y, net.const(2**0.5, np.float16)))
    gate = net.op("Add", erf, net.const(1, np.float16))
    model = net.model(net.op("Mul", net.op("Mul", y, gate), net.const(0.5, np.float16)))

    result = check(model, net.feeds, 2e-3)

    assert "generic" not in result.algorithms_with("Conv") | result.algorithms_with("Gelu")
    assert result.algorithms_with("Gelu")
    assert result.graph["params_bytes"] < 1.05 * model.ByteSize()


def test_bf16_leaves_large_images_to_winograd():
    net = Net()
    y = net.conv(net.input("x", net.randn(1, 32, 28, 28)), 32, 32, [3, 3], pads=[1] * 4)
    y = net.conv(y, 32, 32, [3, 3], strides=[2, 2])

    result = check(net.model(y), net.feeds, 1e-2, precision="bf16")

    first, second = (node for node in result.graph["nodes"] if "Conv" in node["ops"])
    assert first["algorithm"].startswith("winograd")
    assert (second["algorithm"], second["multiplies"]) == ("direct", "bfloat16")


def one_matmul(form):
    net = Net()
    if form in ("float32", "float16"):
        x = net.input("x", net.randn(16, 64).astype(form))
        return net.model(net.op("MatMul", x, net.const(net.randn(64, 64), form)))
    reach = {"int8": 128, "int7": 64}[form]
    weights = net.const(net.rng.integers(-reach, reach, (64, 64)), np.int8)
    return net.model(net.op("MatMulInteger", net.input("x", np.zeros((16, 64), np.uint8)), weights))


@pytest.mark.parametrize(
    ("target", "form", "precision", "used", "unused"),
    [
        ("x86-64-v4+avx512vnni", "int8", "fp32", r"vpdpbusd.*zmm", "vpmadd"),
        slow_unless(
            False, "x86-64-v3+avxvnni", "int8", "fp32", r"\{vex\}\s+vpdpbusd.*ymm", "vpmadd"
        ),
        slow_unless(False, "x86-64-v3", "int8", "fp32", r"(?s)vpmaddubsw.*vpsraw", "vpdp"),
        ("x86-64-v3", "int7", "fp32", "vpmaddubsw", "vpsraw"),
        slow_unless(False, "x86-64-v3", "float16", "fp32", "vcvtph2ps", "vpdp"),
        slow_unless(False, "x86-64-v4+avx512bf16", "float32", "bf16", "vdpbf16ps", "vfmadd"),
        slow_unless(False, "aarch64", "int8", "fp32", "smull", "sdot"),
        slow_unless(False, "aarch64+dotprod", "int8", "fp32", r"sdot.*\.4b\[", "smmla"),
        ("aarch64+i8mm", "int8", "fp32", "smmla", "smull"),
        slow_unless(False, "aarch64+bf16", "float32", "bf16", "bfdot", "fmla"),
        slow_unless(False, "aarch64+fp16fml", "float32", "fp16", "fmlal", r"fmla\s"),
        slow_unless(False, "aarch64", "float32", "fp16", "fcvtl", "fmlal"),
    ],
)
def test_each_target_multiplies_with_its_best_instruction(
    target, form, precision, used, unused, tmp_path
):
    options = {"target": target, "precision": precision, "dump_ir": tmp_path / "ir"}
    packager.build(one_matmul(form), tmp_path / "out", **options)

    (listing,) = (path.read_text() for path in (tmp_path / "ir").glob("*dense*.s"))
    assert re.search(used, listing)
    assert not re.search(unused, listing)
