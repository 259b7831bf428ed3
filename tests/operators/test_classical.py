"""The operators of ai.onnx.ml against onnxruntime."""

import emulation
import numpy as np
import pytest
from classical_cases import CASES, ROWS, check, compare, finished, made, ml
from guarded import Guarded
from ranged_cases import opened
from support import LEVELS, RUNNABLE_TARGETS, Net, reference, run, slow_unless

import packager
from conformance.cases import all_cases
from conformance.runner import Verdict, run_cases
from packager.runtime.manifest import read_manifest

QUICK = ("every_comparison", "forest_with_strings_and_maps", "preprocessing", "encoders")


@pytest.mark.parametrize(
    ("name", "level"),
    [slow_unless(name in QUICK and n == 3, name, n) for name in CASES for n in LEVELS],
)
def test_operators_agree_with_onnxruntime(name, level):
    check(*made(name), opt_level=level, target=RUNNABLE_TARGETS[level % len(RUNNABLE_TARGETS) - 1])


@pytest.mark.slow
@pytest.mark.parametrize("target", emulation.ARM)
@pytest.mark.parametrize("name", CASES)
def test_operators_agree_on_arm(name, target):
    check(*made(name), target=target)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_operators_agree_on_a_gpu(name, driver):
    check(*made(name), target=f"cuda -arch=sm_{driver.architecture}")


def test_probit_keeps_its_digits_near_a_half_and_in_the_tails():
    p = np.float32([0, 1e-30, 1e-6, 0.01, 0.3, 0.499, 0.5, 0.50001, 0.53, 0.9, 1 - 1e-6, 1])
    net = Net()
    x = net.input("p", p[:, None])
    y = ml(net, "LinearRegressor", x, coefficients=[1.0], post_transform="PROBIT")
    with np.errstate(divide="ignore"):
        log = np.log(4 * p.astype(float) * (1 - p.astype(float)))
    middle = 2 / (np.pi * 0.147) + log / 2
    expected = np.sign(p - 0.5) * np.sqrt(2 * (np.sqrt(middle**2 - log / 0.147) - middle))
    np.testing.assert_allclose(run(finished(net, [y]), net.feeds).outputs[y][:, 0], expected, 1e-5)


def test_an_infinite_feature_is_far_from_every_support_vector():
    net = Net()
    x = net.input("x", np.float32([[0, 1], [np.inf, 1], [3e38, -np.inf]]))
    vectors = {"n_supports": 3, "support_vectors": net.randn(6), "coefficients": net.randn(3)}
    kernel = {"kernel_type": "RBF", "kernel_params": [0.5, 0, 3]}
    check(finished(net, [ml(net, "SVMRegressor", x, rho=[0.25], **vectors, **kernel)]), net.feeds)


def with_batch(name):
    model, feeds = made(name)
    return opened(model, dict.fromkeys(feeds, ("batch",))), feeds


def resized(feeds, rows):
    picks = np.random.default_rng(rows).integers(0, ROWS, rows)
    return {name: array[picks] for name, array in feeds.items()}


@pytest.mark.parametrize("name", [slow_unless(name == QUICK[1], name) for name in CASES])
def test_a_ranged_batch_serves_every_size(name, tmp_path):
    model, feeds = with_batch(name)
    packager.build(model, tmp_path, dim={"batch": "1..5000@64"})
    ports = read_manifest(tmp_path)["outputs"]
    with packager.load(tmp_path, threads=2) as bundle:
        for given in (resized(feeds, rows) for rows in (1, 2, 7, 8, 17, 64, 65, 333, 4999)):
            compare(bundle.run(given), ports, reference(model, given))


@pytest.mark.slow
@pytest.mark.parametrize("target", [RUNNABLE_TARGETS[0], RUNNABLE_TARGETS[-1]])
@pytest.mark.parametrize("name", ["shapes_of_trees", "aggregates", "boosted_classes"])
def test_trees_stay_within_their_buffers(name, target):
    model, feeds = with_batch(name)
    guarded = Guarded(model, target, dim={"batch": "1..200@64"})
    for rows in (1, 7, 65, 200):
        given = resized(feeds, rows)
        expected = reference(model, given)
        compare(guarded.run(given, at_end=rows != 7), [{}] * len(expected), expected)


@pytest.mark.slow
def test_onnxs_cases_on_numbers_pass():
    cases = [case for case in all_cases() if "ai_onnx_ml" in case.name]
    verdicts = [outcome.verdict for _, outcome in run_cases(cases, 3, jobs=1, batch=32)]
    assert len(verdicts) >= 4
    assert set(verdicts) == {Verdict.PASS}
