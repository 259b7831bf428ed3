"""A fixed share of ONNX's node cases. `python -m conformance` runs them all."""

import dataclasses
import subprocess
import sys

import numpy as np
import onnx
import pytest
from node_cases import share
from paths import ROOT

from conformance.batches import joined
from conformance.cases import all_cases, binds_inputs, fed
from conformance.runner import Verdict, judge, run_case, run_cases
from packager.onnx_backend import shape_inputs

REFUSED = "test_image_decoder_decode_bmp_rgb"


def named(name):
    return next(case for case in all_cases() if case.name == name)


@pytest.mark.parametrize(("one_in", "residue", "level"), [(16, 0, 3), (64, 1, 0)])
def test_a_share_of_the_cases(one_in, residue, level):
    results = list(run_cases(share(one_in, residue), level, jobs=1, batch=32))
    faults = {c.name: o.detail for c, o in results if o.verdict in (Verdict.WRONG, Verdict.CRASH)}
    assert not faults
    refused = {c.name: o.detail for c, o in results if o.verdict is Verdict.REFUSED}
    excused = {c.name for c, _ in results if c.out_of_scope}
    assert refused.keys() <= excused, refused
    assert sum(o.verdict is Verdict.PASS for _, o in results) >= 0.9 * len(results)


def test_a_share_of_the_cases_with_ranged_dimensions():
    cases = [case for case in share(160, 2) if "_expanded" not in case.name]
    results = list(run_cases(cases, 3, jobs=1, batch=32, ranged=True))
    faults = {c.name: o.detail for c, o in results if o.verdict in (Verdict.WRONG, Verdict.CRASH)}
    assert not faults
    assert sum(o.verdict is Verdict.PASS and o.is_ranged for _, o in results) >= 0.7 * len(results)


@pytest.mark.parametrize("name", ["test_constant", "test_reshape_allowzero_reordered", "test_size"])
def test_cases_that_need_no_input_or_no_kernel_pass_alone(name):
    assert run_case(named(name), 3).verdict is Verdict.PASS


def test_a_fed_case_keeps_the_inputs_that_decide_its_shape():
    case = named("test_tile_precomputed")
    assert binds_inputs(case)
    assert [*joined([case])[1]] == [f"{case.name}/x"]
    assert len(joined([fed(case)])[1]) == 2
    assert run_case(fed(case), 3).verdict is Verdict.PASS


@pytest.mark.slow
@pytest.mark.parametrize(("least", "status"), [(50, 0), (51, 1)])
def test_too_few_passes_fail_the_command(least, status):
    flags = ["--fed", "-k", f"^(test_unique_length_1|{REFUSED})$", f"--at-least={least}"]
    command = [sys.executable, "-m", "conformance", *flags]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert (done.returncode, "50.00% of the cases pass" in done.stderr) == (status, bool(status))


def test_a_batch_hides_no_wrong_result():
    relu = named("test_relu")
    wrong = dataclasses.replace(relu, name="wrong", expected=(relu.expected[0] + 1,))
    results = run_cases([wrong, relu, named(REFUSED)], 3, jobs=1, batch=3)
    assert {case.name: outcome.verdict for case, outcome in results} == {
        "wrong": Verdict.WRONG,
        "test_relu": Verdict.PASS,
        REFUSED: Verdict.REFUSED,
    }


@pytest.mark.parametrize(
    ("actual", "verdict"),
    [
        (np.float32([100.01, 0]), Verdict.PASS),
        (np.float32([100, 5e-4]), Verdict.NEAR_MISS),
        (np.float32([100, 5e-3]), Verdict.WRONG),
        (np.float32([100, np.nan]), Verdict.WRONG),
        (np.float64([100, 0]), Verdict.WRONG),
        (np.float32([[100, 0]]), Verdict.WRONG),
    ],
)
def test_verdicts(actual, verdict):
    case = dataclasses.replace(named("test_relu"), expected=(np.float32([100, 0]),))
    assert judge([actual], case).verdict is verdict


@pytest.mark.parametrize(
    ("name", "bound"),
    [("test_reshape_one_dim", ["shape"]), ("test_constant_pad", ["pads"]), ("test_gather_0", [])],
)
def test_only_inputs_that_decide_a_shape_are_bound(name, bound):
    assert shape_inputs(onnx.ModelProto.FromString(named(name).model).graph) == bound
