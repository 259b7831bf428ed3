"""The random operators: their distributions, and what the seed decides."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_text import feeds_for, parse, refusal

import packager
from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.evaluate import evaluate
from packager.topi.operators.random import threefry

COUNT = 200_000
MODEL = f"""g (float[{COUNT}] x, float[1, 3] logits) => (float[?] normal, float[?] twin,
        double[?] uniform, float[?] coins, int32[1, ?] picks, float[3, 4] trips)
    <int64 three = {{3}}, bool go = {{1}}> {{
        normal = RandomNormalLike<mean = 1.0, scale = 2.0>(x)
        twin = RandomNormalLike<mean = 1.0, scale = 2.0>(x)
        uniform = RandomUniform<shape = [{COUNT}], low = -1.0, high = 3.0, dtype = 11>()
        coins = Bernoulli(x)
        picks = Multinomial<sample_size = {COUNT}>(logits)
        trips = Loop(three, go) <body = b (int64 i, bool on) => (bool more, float[4] row) {{
            more = Identity(on)  top = ReduceMax<keepdims = 0>(logits)
            noise = RandomUniform<shape = [4]>()  row = Add(noise, top)
        }}>
    }}"""
CHANCES = [0.2, 0.7, 0.1]
FEED = {"x": np.full(COUNT, 0.25, np.float32), "logits": np.log(np.float32([CHANCES])) + 5}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("random")
    packager.build(parse(MODEL), path)
    return path


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [  # Random123's known answers for threefry2x32 with 20 rounds
        ((0, 0), (0, 0), [0x6B200159, 0x99BA4EFE]),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), [0xC4923A9C, 0x483DF7A0]),
    ],
)
def test_the_generator_is_threefry(key, counter, expected):
    words = threefry(*([e.const(n, DType.UINT32) for n in pair] for pair in (key, counter)))
    assert [int(evaluate((), DType.UINT32, lambda _, w=w: w, {})) for w in words] == expected


def test_the_distributions(folder):
    """Each bound is about five standard errors."""
    with packager.load(folder) as bundle:
        drawn = bundle.run(FEED)
    unit = (drawn["normal"].astype(np.float64) - 1) / 2
    assert [np.mean(unit**n) for n in (1, 2)] == pytest.approx([0, 1], abs=0.016)
    assert np.mean(unit**4) == pytest.approx(3, abs=0.11)
    for other in (drawn["twin"], np.roll(unit, 1)):
        assert abs(np.corrcoef(unit, other)[0, 1]) < 0.012
    quarters, _ = np.histogram(drawn["uniform"], [-1, 0, 1, 2, 3])
    assert quarters.sum() == COUNT
    assert quarters / COUNT == pytest.approx([0.25] * 4, abs=0.005)
    assert drawn["coins"].mean() == pytest.approx(0.25, abs=0.005)
    assert np.bincount(drawn["picks"][0]) / COUNT == pytest.approx(CHANCES, abs=0.005)
    assert len(np.unique(drawn["trips"])) == 12


def test_the_seed_and_the_runs_since_decide_the_numbers(folder):
    def runs(bundle):
        return [bundle.run(FEED)["normal"].tobytes() for _ in range(2)]

    with packager.load(folder, threads=1) as one, packager.load(folder, threads=2) as two:
        first = runs(one)
        assert runs(two) == first
        one.seed(2**63 + 5)
        assert len({*first, *runs(one)}) == 4
        one.seed(0)
        assert runs(one) == first
        with pytest.raises(packager.RequestError, match="cannot seed with -1"):
            one.seed(-1)


def test_a_gpu_build_names_the_operator():
    assert "Bernoulli node 'coins': random operators are not" in refusal(
        parse(MODEL), target="cuda"
    )


DROPOUT = """g (float[7, 3, 41] x, float ratio, bool training) => (y, kept) {
    y, kept = Dropout<seed = 20260>(x, ratio, training)
}"""


def test_dropout_starts_with_the_mask_of_onnxs_reference(tmp_path):
    model = parse(DROPOUT)
    feed = feeds_for(model) | {"ratio": np.array(0.3, np.float32), "training": np.array(True)}
    y, kept = ReferenceEvaluator(model).run(None, feed)
    packager.build(model, tmp_path)
    with packager.load(tmp_path) as bundle:
        first, second = bundle.run(feed), bundle.run(feed)
        np.testing.assert_array_equal(first["kept"], kept)
        np.testing.assert_allclose(first["y"], y, 1e-6)
        assert 0.5 < (second["kept"] == kept).mean() < 0.66  # independent masks agree on 58%
        bundle.seed(1)
        assert 0.5 < (bundle.run(feed)["kept"] == kept).mean() < 0.66
        idle = bundle.run(feed | {"training": np.array(False)})
        assert idle["kept"].all()
        np.testing.assert_array_equal(idle["y"], feed["x"])
        with pytest.raises(packager.RequestError, match="at least 0 and below 1"):
            bundle.run(feed | {"ratio": np.array(1, np.float32)})


def test_dropout_that_always_trains_is_warned_of(tmp_path, caplog):
    model = parse("""g (float16[n] x) => (float16[n] a, float16[n] b) <bool on = {1}> {
        a = Dropout(x, , on)  b = Dropout(x, , on)
    }""")
    packager.build(model, tmp_path, dim={"n": "1..5000"})
    assert "export the model for inference" in caplog.text
    with packager.load(tmp_path) as bundle:
        a, b = bundle.run({"x": np.ones(4000, np.float16)}).values()
    assert set(a) == {0, 2}
    np.testing.assert_allclose([a.mean(), (a == b).mean()], [1, 0.5], atol=0.05)
    assert "not supported on CUDA" in refusal(model, dim={"n": 8}, target="cuda")
