"""float8, float4, int4 and int2: their conversions, their files, and quantised embedding tables."""

import json

import ml_dtypes
import numpy as np
import onnx
import pytest
from numerics import Cases, assert_same
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from support import RUNNABLE_TARGETS, Net, assert_close, run, slow_unless

import packager
from packager.ir.dtype import DType

NARROW = [dtype for dtype in DType if dtype.is_narrow]
E8M0 = DType.FLOAT8_E8M0FNU
slow = pytest.mark.slow


def every(dtype):
    return np.arange(1 << dtype.bits, dtype=np.uint8).view(dtype.numpy)


def draw(rng, dtype, *shape):
    values = every(dtype)
    return rng.choice(values[np.isfinite(values.astype(np.float32))], shape)


def conversions(folded=False):
    """Every code is widened. Every value, every tie and their neighbours are narrowed."""
    cases = Cases(folded)
    for dtype in NARROW:
        codes = every(dtype)
        wide = codes.astype(np.float32)
        cases.add("Cast", codes, to=DType.FLOAT32.value, expected=wide)
        if dtype.is_integer:
            x = np.arange(-20, 21, dtype=np.int32)
            cases.add("Cast", x, to=dtype.value, expected=x.astype(dtype.numpy))
            continue
        points = np.unique(wide[np.isfinite(wide)]).astype(np.float64)
        points = np.float32([*points, *(points[1:] + points[:-1]) / 2])
        x = np.concatenate([points, *(np.nextafter(points, end) for end in (-np.inf, np.inf))])
        if dtype is E8M0:
            for mode in ("up", "down", "nearest"):
                expected = numpy_helper.to_float8e8m0(x, True, mode)
                cases.add("Cast", x, to=dtype.value, round_mode=mode, expected=expected)
            continue
        beyond = [*np.linspace(1, 1.25, 33) * points.max(), 1e30, np.inf]
        x = np.float32([*x, *beyond, *np.negative(beyond), -0.0, *[np.nan] * (dtype.bits == 8)])
        cases.add("Cast", x, to=dtype.value, expected=numpy_helper.saturate_cast(x, dtype.numpy))
        cases.add("CastLike", x, codes, saturate=0, expected=x.astype(dtype.numpy))
    return cases


@pytest.fixture(params=["host", pytest.param("cuda", marks=[slow, pytest.mark.gpu])])
def target(request):
    if request.param == "cuda":
        return f"cuda -arch=sm_{request.getfixturevalue('driver').architecture}"
    return request.param


def test_conversions(target):
    conversions().check(opset=25, target=target)


@slow
def test_conversions_are_folded_alike():
    conversions(folded=True).check(opset=25)


@slow
@pytest.mark.parametrize("cpu", [RUNNABLE_TARGETS[0], "aarch64", "armv7"])
def test_conversions_on_other_cpus(cpu):
    with np.errstate(invalid="ignore"):  # a signalling NaN may stay one
        conversions().check(opset=25, target=cpu)


@slow
@pytest.mark.parametrize(("level", "folded"), [(0, True), (3, True), (3, False)])
def test_movement(target, level, folded):
    cases = Cases()
    for dtype in (DType.INT4, DType.UINT2, DType.FLOAT4_E2M1FN, DType.FLOAT8_E5M2, E8M0):
        x, at = draw(cases.rng, dtype, 19, 37), np.int64([3, -1, 0])
        name = cases.net.const(x, x.dtype) if folded else x
        cases.add("Transpose", name, expected=x.T)
        cases.add("Gather", name, at, axis=1, expected=x[:, at])
        cases.add("Concat", name, x, axis=1, expected=np.concatenate([x, x], 1))
        cases.add("Reshape", name, cases.net.ints(-1), expected=x.ravel())
        cases.add("Slice", name, cases.net.ints(1, 3), cases.net.ints(8, 36), expected=x[1:8, 3:36])
        pads = cases.net.ints(1, 2, 0, 1)
        cases.add("Pad", name, pads, mode="edge", expected=np.pad(x, [(1, 0), (2, 1)], "edge"))
    cases.check(opset=25, opt_level=level, target=target)


def lookup(dtype, grid, width, *, codes_first=False, rows=512):
    """The model, its table in float64, and its feeds."""
    net = Net()
    codes = draw(net.rng, dtype, rows, width)
    shape, attrs = {
        "tensor": ((), {}),
        "rows": ((rows,), {"axis": 0}),
        "columns": ((width,), {"axis": -1}),
        "blocks": ((rows, -(-width // 32)), {"axis": -1, "block_size": 32}),
    }[grid]
    scale = net.randn(*shape)
    zero = draw(net.rng, dtype, *shape) if dtype.is_integer else np.zeros(shape, dtype.numpy)

    def spread(array):
        array = np.asarray(array).astype(np.float64)
        if grid == "blocks":
            return array.repeat(32, 1)[:, :width]
        return array[:, None] if grid == "rows" else array

    ids = net.input("ids", net.rng.integers(-rows, rows, (2, 5)))
    parts = [net.const(each, np.asarray(each).dtype) for each in (codes, scale, zero)]
    if codes_first:
        parts = [net.op("Gather", p, ids) if net.constants[p].ndim == 2 else p for p in parts]
        net.op("DequantizeLinear", *parts, out="y", **attrs)
    else:
        net.op("Gather", net.op("DequantizeLinear", *parts, out="table", **attrs), ids, out="y")
    return net, (codes.astype(np.float64) - spread(zero)) * spread(scale)


def check_lookup(net, table, folder, most=1.25, outputs=("y",), **options):
    model = net.model(*outputs, opset=25)
    packager.build(model, folder, **options)
    with packager.load(folder) as bundle:
        results = bundle.run(net.feeds)
    assert_close(results["y"], table[net.feeds["ids"]], 1e-6)
    assert (folder / "params.bin").stat().st_size <= most * model.ByteSize()
    assert json.loads((folder / "graph.json").read_text())["arena_bytes"] < table.size
    return results


@pytest.mark.parametrize(
    ("dtype", "grid", "width", "level", "codes_first"),
    [
        (DType.INT4, "blocks", 134, 3, False),
        slow_unless(False, DType.UINT4, "rows", 131, 1, False),
        slow_unless(False, DType.UINT4, "blocks", 128, 3, True),
        slow_unless(False, DType.INT2, "columns", 268, 2, False),
        slow_unless(False, DType.FLOAT4_E2M1FN, "tensor", 128, 1, True),
        slow_unless(False, DType.INT8, "rows", 128, 1, False),
        slow_unless(False, DType.FLOAT8_E4M3FN, "tensor", 100, 3, False),
    ],
)
def test_a_table_stays_codes(target, tmp_path, dtype, grid, width, level, codes_first):
    net, table = lookup(dtype, grid, width, codes_first=codes_first)
    check_lookup(net, table, tmp_path, opt_level=level, target=target)


@slow
@pytest.mark.parametrize("level", [1, 3])
def test_a_tied_table(tmp_path, level):
    net, table = lookup(DType.UINT4, "blocks", 128)
    net.op("MatMul", "y", net.op("Transpose", "table"), out="logits")
    results = check_lookup(net, table, tmp_path, 2.5, ("y", "logits"), opt_level=level)
    assert_close(results["logits"], table[net.feeds["ids"]] @ table.T, 1e-5)


@slow
@pytest.mark.parametrize("cpu", [*RUNNABLE_TARGETS, "aarch64", "armv7"])
def test_a_ranged_lookup(cpu):
    net, table = lookup(DType.INT4, "blocks", 134)
    model = net.model("y", opset=25)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "n"
    result = run(model, net.feeds, target=cpu, dim={"n": "1..64"})
    assert_close(result.outputs["y"], table[net.feeds["ids"]], 1e-6)
    assert result.kernels == [["DequantizeLinear", "Gather"]]


@slow
@pytest.mark.parametrize("dtype", [each for each in NARROW if each is not E8M0], ids=str)
def test_layers_with_narrow_weights_and_activations(dtype):
    net = Net()
    zero, unit = net.const(0, dtype.numpy), net.const(0.25)

    def weight(*shape):
        scale = net.const(1 / float(np.abs(draw(net.rng, dtype, 999).astype(np.float32)).max()))
        codes = net.const(draw(net.rng, dtype, *shape), dtype.numpy)
        return net.op("DequantizeLinear", codes, scale, zero)

    x = net.op("QuantizeLinear", net.input("x", net.randn(1, 8, 6, 40)), unit, zero)
    x = net.op("DequantizeLinear", x, unit, zero)
    outputs = net.op("Conv", x, weight(16, 8, 3, 3)), net.op("MatMul", x, weight(40, 24))
    model = net.model(*outputs, opset=25)
    expected = ReferenceEvaluator(model).run(None, net.feeds)
    for actual, wanted in zip(run(model, net.feeds).outputs.values(), expected, strict=True):
        assert_close(actual, wanted, 1e-5)


def test_external_data_and_ports(tmp_path):
    net = Net()
    codes = draw(net.rng, DType.INT4, 7, 3)
    x = np.uint8([[0xF9, 0x09, 0x71]]).view(ml_dtypes.int4)  # C may leave anything in the top half
    both = net.op("Concat", net.const(codes, codes.dtype), net.input("x", x), axis=0)
    model = net.model(net.op("Cast", both, to=DType.INT8.value, out="y"), opset=25)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    result = run(tmp_path / "m.onnx", net.feeds)
    assert_same(result.outputs["y"], np.int8([*codes.astype(np.int8), [-7, -7, 1]]))
    assert result.graph["format_version"] == 2


@pytest.mark.parametrize("length", [5, 12])
def test_a_packed_weight_of_the_wrong_length(tmp_path, length):
    net = Net()
    codes = net.const(np.zeros((3, 4)), ml_dtypes.int4, "w")
    model = net.model(net.op("DequantizeLinear", codes, net.const(1), out="y"), opset=21)
    model.graph.initializer[0].raw_data = bytes(length)
    message = f"DequantizeLinear node 'y': tensor 'w' is damaged: it has {length} bytes"
    with pytest.raises(packager.PackagerError, match=message):
        packager.build(model, tmp_path)


@pytest.mark.parametrize(
    ("scale", "zero", "block_size", "message"),
    [
        (np.ones((4, 2), "f"), None, 16, "its block_size, 16"),
        (np.ones((4, 2), "f"), None, 0, "its block_size, 0"),
        (np.ones((1, 1), "f"), None, 32, "its block_size, 32"),
        (np.ones((4, 2), "f"), None, -32, "is negative"),
        (np.ones((4, 2), "f"), np.zeros((4, 1), ml_dtypes.int4), 32, "not a scalar or"),
        (np.ones((), "f"), np.zeros(64, ml_dtypes.int4), 0, "does not fit its scale"),
        (np.ones((), "f"), np.zeros((), ml_dtypes.uint4), 0, "mix int4 and uint4"),
        (np.ones((), "i"), None, 0, "x_scale cannot be int32"),
    ],
)
def test_a_wrong_grid(tmp_path, scale, zero, block_size, message):
    net = Net()
    arrays = np.zeros((4, 64), ml_dtypes.int4), scale, zero
    inputs = [net.const(each, each.dtype) for each in arrays if each is not None]
    model = net.model(net.op("DequantizeLinear", *inputs, out="y", block_size=block_size), opset=21)
    with pytest.raises(packager.PackagerError, match=f"(?s)DequantizeLinear node 'y'.*{message}"):
        packager.build(model, tmp_path)


def test_arithmetic_on_codes_is_refused(tmp_path):
    net = Net()
    x = net.input("x", every(DType.FLOAT8_E5M2))
    with pytest.raises(packager.PackagerError, match=r"Add node 'y'.*cannot be float8_e5m2"):
        packager.build(net.model(net.op("Add", x, x, out="y"), opset=21), tmp_path)
