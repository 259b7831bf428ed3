"""`packager verify` passes a right bundle, and fails whenever damage changes the results."""

import itertools

import numpy as np
import onnx
import pytest
from command_line import cli
from damage import SUBJECTS, damaged_copies
from onnx import numpy_helper
from paths import ROOT

import packager


def verdict(model, folder, *flags):
    onnx.save(model, folder / "model.onnx")
    outcome = cli("verify", folder / "model.onnx", folder / "out", *flags)
    assert outcome.status == 0 or "the bundle differs" in outcome.err, outcome.err
    return outcome.status


def census(name, folder, stride=1):
    """The damaged copies, those that `verify` refuses, and the harmful ones that it passes."""
    subject = SUBJECTS[name]()
    packager.build(subject.model, folder / "out")
    assert verdict(subject.model, folder) == 0
    copies = dict(itertools.islice(damaged_copies(subject.model), 0, None, stride))
    passed = [how for how, copy in copies.items() if verdict(copy, folder) == 0]
    missed = [f"{name}: {how}" for how in passed if subject.is_changed(copies[how])]
    return len(copies), len(copies) - len(passed), missed


@pytest.mark.parametrize(
    "name", ["one mask value", "causal mask", "boxes and a score", "uint8 image", "categories"]
)
def test_a_share_of_the_damage(name, tmp_path):
    tried, caught, missed = census(name, tmp_path, stride=11)
    assert (missed, caught > tried / 2) == ([], True)


@pytest.mark.slow
def test_all_of_the_damage_and_its_count_in_the_manual(tmp_path):
    tried, caught, missed = zip(*(census(name, tmp_path) for name in SUBJECTS), strict=True)
    print(tried, caught, sum(tried), sum(caught), *itertools.chain(*missed), sep="\n")
    assert not any(missed)
    assert f"{sum(caught):,} of {sum(tried):,}" in (ROOT / "docs/cli.md").read_text()


@pytest.mark.parametrize(
    "name",
    [
        n if n == "causal mask of BERT's size" else pytest.param(n, marks=pytest.mark.slow)
        for n in SUBJECTS
    ],
)
def test_in_half_precision_on_a_gpu(name, driver, tmp_path):
    model = SUBJECTS[name]().model
    packager.build(model, tmp_path / "out", target="cuda", precision="fp16")
    assert verdict(model, tmp_path) == 0
    first = next(each for each in model.graph.initializer if len(each.dims) > 1)
    first.raw_data = np.flip(numpy_helper.to_array(first)).tobytes()
    assert verdict(model, tmp_path) == 1
