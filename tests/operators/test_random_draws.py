"""The random operators: their distributions, and what the seed decides."""

import numpy as np
import pytest
from onnx_text import parse, refusal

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
