"""The inputs that `packager verify` draws or is given, its tolerance, and new opsets."""

import json

import numpy as np
import onnx
import pytest
from command_line import cli, refusal, succeeds
from networks import transformer
from onnx import numpy_helper
from onnx_text import parse

import packager
from packager.commands.checking.reference import Reference
from packager.commands.checking.samples import find_demands, random_samples
from packager.runtime.manifest import read_manifest
from packager.runtime.signature import TensorInfo

NEWEST = onnx.defs.onnx_opset_version()


def saved(model, path, **weights):
    model.graph.initializer.extend(numpy_helper.from_array(a, n) for n, a in weights.items())
    onnx.save(model, path)
    return path


def table(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def drawn(path, count=None):
    """Each input's samples, stacked. onnxruntime must accept every one."""
    graph = onnx.load(path).graph
    specs = [
        TensorInfo(
            each.name,
            onnx.helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type),
            tuple(dim.dim_value for dim in each.type.tensor_type.shape.dim),
        )
        for each in graph.input
    ]
    names = [each.name for each in graph.output]
    variant = {
        "inputs": [{"name": s.name, "dtype": s.dtype.name, "shape": s.shape} for s in specs],
        "outputs": [{"name": name} for name in names],
        "constants": {},
    }
    feeds = list(random_samples(specs, find_demands(path, variant), count))
    reference = Reference(path, feeds[0], names, {})
    for feed in feeds:
        reference.run(feed)
    return {spec.name: np.stack([feed[spec.name] for feed in feeds]) for spec in specs}


def ints(*values):
    return f"Constant<value_ints = {list(values)}>()"


LOOK_UP = "y = Gather(t, i)"
# The type of x, what is done with it, and its least and greatest value. The table t has 50 rows.
RANGES = {
    "index": ("int64", "y = Gather(t, x)", 0, 49),
    "along an axis": ("int32", "y = Gather<axis = -1>(t, x)", 0, 6),
    "two tables": ("int64", "y = Gather(t, x) z = Gather<axis = 1>(t, x)", 0, 6),
    "cast": ("uint8", f"i = Cast<to = 7>(x) {LOOK_UP}", 0, 49),
    "reshape": ("int64", f"s = {ints(4, -1)} r = Reshape(x, s) i = Transpose(r) {LOOK_UP}", 0, 49),
    "offset": ("int64", f"c = {ints(2)} i = Add(x, c) {LOOK_UP}", -2, 47),
    "from one": ("int64", f"c = {ints(1)} i = Sub(x, c) {LOOK_UP}", 1, 50),
    "backwards": ("int64", f"c = {ints(60)} i = Sub(c, x) {LOOK_UP}", 11, 60),
    "stride": ("int64", f"c = {ints(4)} i = Mul(c, x) {LOOK_UP}", 0, 12),
    "bucket": ("int64", f"c = {ints(3)} i = Div(x, c) {LOOK_UP}", 0, 149),
    "hash": ("int64", f"c = {ints(50)} i = Mod(x, c) {LOOK_UP}", 0, 200),
    "clamp": ("int64", f"c = {ints(49)} i = Min(x, c) {LOOK_UP}", 0, 50),
    "sum": ("int64", f"r = Transpose(x) i = Add(x, r) {LOOK_UP}", 0, 24),
    "no rule": ("int64", f"i = Mul(x, x) {LOOK_UP}", 0, 1),
    "times a mask": (
        "int64",
        f"c = {ints(0)} b = GreaterOrEqual(x, c) m = Cast<to = 7>(b) i = Mul(x, m) {LOOK_UP}",
        0,
        49,
    ),
    "scatter": (
        "int64",
        f"""p = Constant<value = int64[1, 2] {{0, 0}}>() u = {ints(2)}
        i = ScatterND(x, p, u) {LOOK_UP}""",
        0,
        49,
    ),
    "a table for each range": (
        "int64",
        f"""c = {ints(7)} o = {ints(0)} b = Less(x, c) j = Where(b, x, o) i = Where(b, o, x)
        z = Gather<axis = 1>(t, j) {LOOK_UP}""",
        0,
        49,
    ),
    "a high threshold": (
        "int64",
        f"c = {ints(40)} b = Less(x, c) i = Where(b, c, x) {LOOK_UP}",
        0,
        49,
    ),
    "hash of pairs": (
        "int64",
        f"c = {ints(50)} r = Transpose(x) h = BitwiseXor(x, r) i = Mod(h, c) {LOOK_UP}",
        0,
        200,
    ),
    "pad": ("int64", f"p = {ints(0, 1, 0, 0)} i = Pad(x, p) {LOOK_UP}", 0, 49),
    "one-hot": ("int64", f"d = {ints(12)} v = {ints(0, 1)} y = OneHot(x, d, v)", 0, 11),
    "divisor": ("int64", f"c = {ints(100)} y = Div(c, x)", 1, 9),
    "divisor with an offset": ("int64", f"c = {ints(4)} d = Sub(x, c) y = Mod(c, d)", 5, 13),
    "shift count": ("uint32", 'y = BitShift<direction = "LEFT">(x, x)', 0, 31),
    "exponent": ("int64", "y = Pow(x, x)", 0, 3),
    "length": (
        "int64",
        f"a = {ints(2)} u = Unsqueeze(x, a) r = {ints(*range(6))} y = Less(r, u)",
        1,
        6,
    ),
    "mask by a cast": ("int64", "y = Cast<to = 9>(x)", 0, 1),
    "mask by a test": ("uint8", f"c = {ints(0)} w = Cast<to = 7>(x) y = Equal(w, c)", 0, 1),
    "mask by a difference": ("int32", f"c = {ints(1)} w = Cast<to = 7>(x) y = Sub(c, w)", 0, 1),
    "mask that counts positions": (
        "int64",
        f"a = Constant<value_int = 1>() i = CumSum(x, a) {LOOK_UP} z = Cast<to = 9>(x)",
        0,
        1,
    ),
    "image": ("uint8", "y = Cast<to = 1>(x)", 0, 255),
    "signed bytes": ("int8", "y = Cast<to = 1>(x)", -128, 127),
    "number": ("int64", "y = Abs(x)", -255, 255),
    "function": ("int64", "y = own.Embed(t, x)", 0, 49),
    "subgraph": (
        "int64",
        """n = Constant<value_int = 2>()
        y = Loop<body = body (int64 k, bool go) => (bool on, float[8, 8, 7] row) {
            on = Identity(go) i = Add(x, k) row = Gather(t, i) }>(n, "")""",
        0,
        48,
    ),
}
EMBED = '<domain: "own", opset_import: ["": 18]> Embed (t, i) => (y) { y = Gather(t, i) }'


def with_untyped_outputs(text, **domains):
    model = parse(text, **domains)
    made = (name for node in model.graph.node for name in node.output if name in ("y", "z"))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in made)
    return model


@pytest.mark.parametrize("name", RANGES)
def test_integers_span_what_the_graph_allows(name, tmp_path):
    dtype, body, least, most = RANGES[name]
    model = with_untyped_outputs(f"g ({dtype}[8, 8] x) => () {{ {body} }} {EMBED}", own=1)
    x = drawn(saved(model, tmp_path / "m.onnx", t=table(50, 7)))["x"]
    assert (x.min(), x.max()) == (least, most)
    if name != "number":
        assert len(np.unique(x)) == most - least + 1


def test_each_part_of_an_input_has_its_own_range(tmp_path):
    model = with_untyped_outputs(f"""g (int64[2, 3] x) => () {{
        s = {ints(1, 2)} a, b = Split<axis = 1>(x, s) y = Gather(t, a) z = GatherND(t, b) }}""")
    x = drawn(saved(model, tmp_path / "m.onnx", t=table(50, 7)))["x"]
    assert x.max(axis=(0, 1)).tolist() == [49, 49, 6]


def test_floats_that_are_cast_to_indices(tmp_path):
    model = with_untyped_outputs(f"g (float[300] x) => () {{ i = Cast<to = 6>(x) {LOOK_UP} }}")
    x = drawn(saved(model, tmp_path / "m.onnx", t=table(50, 7)))["x"]
    assert np.unique(x.astype(int)).tolist() == list(range(50))


def test_sequence_lengths(tmp_path):
    model = with_untyped_outputs("""g (float[5, 2, 3] x, int32[2] n) => () {
        y = RNN<hidden_size = 3>(x, w, w, "", n) }""")
    lengths = drawn(saved(model, tmp_path / "m.onnx", w=table(1, 3, 3)))["n"]
    assert np.unique(lengths).tolist() == [1, 2, 3, 4, 5]


def test_the_lengths_of_padded_keys(tmp_path):
    text = """g (float[2, 1, 3, 4] q, float[2, 1, 6, 4] k, int64[2] n) => () {
        y = Attention<is_causal = 1>(q, k, k, "", "", "", n) }"""
    lengths = drawn(saved(with_untyped_outputs(text, opset=24), tmp_path / "m.onnx"))["n"]
    assert (lengths.min() >= 0, lengths.max()) == (True, 6)


def test_no_row_of_a_mask_is_empty(tmp_path):
    mask = drawn(saved(transformer(16, 3, layers=1)[0], tmp_path / "m.onnx"), count=9)["mask"]
    assert (np.unique(mask).tolist(), mask.any(axis=-1).all(), mask[1].all()) == ([0, 1], 1, 1)


def built(folder, text, **weights):
    path = saved(parse(text), folder / "m.onnx", **weights)
    packager.build(path, folder / "out")
    return path, folder / "out"


LARGE_TABLE = "g (int64[16] x) => (float[16, 4] y) { y = Gather(t, x) }"


def test_a_table_too_large_to_cover(tmp_path):
    path, bundle = built(tmp_path, LARGE_TABLE, t=table(1000, 4))
    assert json.loads(succeeds("verify", path, bundle, "--json").out)["samples"] == 32
    for rows, flags in ((slice(2, None), ()), (-1, ()), (123, ("--samples", 64))):
        (damaged := table(1000, 4))[rows] = 0
        assert cli("verify", saved(parse(LARGE_TABLE), path, t=damaged), bundle, *flags).status == 1


@pytest.mark.parametrize(("other", "is_narrowed"), [("mask", False), ("other", True)])
def test_a_table_is_covered_or_there_is_a_warning(other, is_narrowed, tmp_path):
    text = (
        f"g (int64[64] x, int64[64] {other}) => (float[64] y) {{ i = Mul(x, {other}) {LOOK_UP} }}"
    )
    path, bundle = built(tmp_path, text, t=table(99))
    (damaged := table(99))[2:] = 0
    outcome = cli("verify", saved(parse(text), path, t=damaged), bundle)
    assert ('"x" is kept to a few small values' in outcome.err) == is_narrowed
    assert outcome.status == (not is_narrowed)


def test_samples_that_move_no_output_prove_nothing(tmp_path):
    for op in ("Log", "Relu"):
        text = f"g (float[9] x) => (float[9] y) {{ d = Sub(x, t) y = {op}(d) }}"
        path, bundle = built(tmp_path, text, t=np.float32(1000))
        assert "give real samples with --inputs" in refusal("verify", path, bundle)
    np.save(tmp_path / "x.npy", table(9) + 1000)
    succeeds("verify", path, bundle, "--inputs", tmp_path / "x.npy")


def test_a_model_that_only_pixels_up_to_255_move(tmp_path):
    text = "g (float[9] x) => (float[9] y) { d = Sub(x, t) y = Relu(d) }"
    path, bundle = built(tmp_path, text, t=np.float32(100))
    succeeds("verify", path, bundle)
    assert "from 0 to 255" in cli("verify", saved(parse(text), path, t=np.float32(101)), bundle).err


def test_a_sample_that_the_model_refuses_is_skipped_with_a_warning(tmp_path):
    text = """g (float[99] x) => (float[99] y) {
        e = Exp(x) s = Sqrt(e) i = Cast<to = 7>(s) y = Gather(t, i) }"""
    outcome = succeeds("verify", *built(tmp_path, text, t=table(20)), "--samples=5")
    assert ("skipped 1 random sample" in outcome.err, "on 4 samples" in outcome.out) == (1, 1)
    wrong = saved(parse(text.replace("Sqrt(e)", "Add(e, t)")), tmp_path / "w.onnx", t=table(1) + 5)
    assert "give --inputs" in refusal("verify", wrong, tmp_path / "out")


def test_run_draws_an_image_and_no_divisor_of_zero(tmp_path):
    text = """g (uint8[3, 20, 20] x, int64[40] n) => (float[3, 20, 20] y, int64[40] z) {
        y = Cast<to = 1>(x) m = Abs(n) z = Div(n, m) }"""
    succeeds("run", built(tmp_path, text)[1], "--outputs", tmp_path / "o.npz")
    with np.load(tmp_path / "o.npz") as outputs:
        assert (outputs["y"].max(), outputs["z"].all()) == (255, True)


CLIP = "g (float[n] x) => (float[n] y) { y = Min(x, t) }"


@pytest.fixture(scope="module")
def clipping(tmp_path_factory):
    """A bundle that clips at 100, and a model that clips at 101."""
    folder = tmp_path_factory.mktemp("clip")
    packager.build(
        saved(parse(CLIP), folder / "a.onnx", t=np.float32(100)), folder / "out", dim={"n": [2, 3]}
    )
    for name, x in {"low": [1, 2], "longer": [1, 2, 3], "high": [1, 200]}.items():
        np.save(folder / name, np.float32(x))
    return saved(parse(CLIP), folder / "b.onnx", t=np.float32(101)), folder / "out"


def files(clipping, *names):
    return [f"--inputs={clipping[0].with_name(name)}.npy" for name in names]


def test_every_file_of_inputs_counts(clipping):
    assert "on 2 samples" in succeeds("verify", *clipping, *files(clipping, "low", "longer")).out
    outcome = cli("verify", *clipping, *files(clipping, "low", "high", "longer", "low"), "--json")
    report, high = json.loads(outcome.out), str(clipping[0].with_name("high.npy"))
    assert (outcome.status, report["samples"], report["divergence"]["sample"]) == (1, 4, high)
    assert [(each["dim"]["n"], bool(each["fault"])) for each in report["outputs"]] == [
        (2, 1),
        (3, 0),
    ]
    assert f"with n=2 on {high}" in outcome.err


def test_tolerance(clipping):
    arguments = "verify", *clipping, *files(clipping, "high"), "--json", "--tolerance"
    assert json.loads(succeeds(*arguments, "0.01").out)["tolerance"] == 0.01
    assert [cli(*arguments, each).status for each in ("9e-3", "0")] == [1, 1]


@pytest.mark.parametrize(
    "flags",
    [
        *([f"--tolerance={each}"] for each in ("-1e-3", "1", "nan", "inf", "tight", "")),
        ["--samples=0"],
        ["--samples=2", "--inputs=x.npy"],
    ],
)
def test_wrong_usage(clipping, flags):
    outcome = cli("verify", *clipping, *flags)
    assert (outcome.status, flags[0].partition("=")[0] in outcome.err) == (2, True)


def newest(body):
    """At the newest opset and IR version, with `body` in a subgraph of a function."""
    model = parse(
        f"""g (float[2, 3] x) => (float[2, 3] y) {{ y = own.F(x, t) }}
        <domain: "own", opset_import: ["": {NEWEST}]> F (x, t) => (y) {{
            c = Constant<value = bool {{1}}>()
            y = If<then_branch = a () => (float[2, 3] r) {{ {body} }},
                   else_branch = b () => (float[2, 3] r) {{ r = Neg(x) }}>(c) }}
        <domain: "own", opset_import: ["": {NEWEST}]> Unused (x) => (y) {{ y = Expm1(x) }}""",
        opset=NEWEST,
        own=1,
    )
    model.ir_version = onnx.IR_VERSION
    model.graph.initializer.append(numpy_helper.from_array(table(3, 3), "t"))
    return model


@pytest.fixture
def older_runtime(monkeypatch):
    """Holds onnxruntime to opset 28, whichever it reads."""
    monkeypatch.setattr("packager.commands.checking.reference._newest_opset", lambda _: 28)


def test_the_newest_opset_and_a_newer_ir_version(tmp_path):
    path, model = tmp_path / "m.onnx", newest("g = Gemm(x, t) r = Relu(g)")
    model.ir_version += 1
    onnx.save(model, path, save_as_external_data=True, location="m.data", size_threshold=0)
    packager.build(path, tmp_path / "out")
    assert read_manifest(tmp_path / "out")["build"]["model"]["data_files"]
    assert "matches" in succeeds("verify", path, tmp_path / "out").out
    onnx.save(newest("g = Gemm(x, t) r = Abs(g)"), path)
    assert "the first layer that diverges" in cli("verify", path, tmp_path / "out").err


@pytest.mark.parametrize(
    ("op", "body"),
    [
        ("Log1p", "r = Log1p(x)"),
        ("MeanVarianceNormalization", "r = MeanVarianceNormalization<axes = [1]>(x)"),
        ("GatherND", "i = Constant<value = int32[2, 1] {1, 0}>() r = GatherND(x, i)"),
    ],
)
def test_an_operator_that_has_changed_names_the_opset_to_save(op, body, older_runtime, tmp_path):
    onnx.save(newest(body), tmp_path / "m.onnx")
    packager.build(tmp_path / "m.onnx", tmp_path / "out")
    error = refusal("verify", tmp_path / "m.onnx", tmp_path / "out")
    assert (f"a new form of {op}" in error, "save the model with opset 28" in error) == (1, 1)


def test_the_positions_of_a_fused_rotary_embedding_span_its_table(tmp_path):
    text = """g (float[1, 9, 8] x, int64[1, 9] p) => (y) {
        y = com.microsoft.RotaryEmbedding(x, p, t, t) }"""
    path = saved(parse(text, **{"com.microsoft": 1}), tmp_path / "m.onnx", t=table(30, 4))
    assert set(drawn(path)["p"].flat) == set(range(30))


MEASURED_USES = {
    "table": "y = Gather(kept, i)",
    "rows": "j = Unsqueeze(i, one) y = GatherND(kept, j)",
    "moved": "p = NonZero(i) q = Transpose(p) r = Concat<axis = 0>(q, q) y = Gather(x, r)",
    "summed": "b = Cast<to = 9>(i) c = Compress(i, b) t = ReduceSum(c) y = Gather(x, t)",
    "sequence": "g = Gather(x, i) y = SequenceConstruct(g, kept)",
}


@pytest.mark.parametrize("use", MEASURED_USES)
def test_demands_pass_through_sizes_that_depend_on_the_data(use, tmp_path, capsys):
    model = parse(f"""g (float[64] x, int64[3] i) => (y) <int64[1] one = {{1}}, float z = {{0}}> {{
        positive = Greater(x, z)  kept = Compress(x, positive)  {MEASURED_USES[use]} }}""")
    variant = {
        "inputs": [
            {"name": "x", "dtype": "float32", "shape": [64]},
            {"name": "i", "dtype": "int64", "shape": [3]},
        ],
        "outputs": [{"name": "y.0" if use == "sequence" else "y"}],
        "constants": {},
    }
    highs = {"table": 0, "rows": 0, "moved": np.inf, "summed": 21, "sequence": 63}
    assert np.max(find_demands(saved(model, tmp_path / "m.onnx"), variant)["i"].high) == highs[use]
    assert not capsys.readouterr().err
