"""`make kernel-diff`."""

import os
import shutil
import subprocess
import sys

import pytest
from kernel_diff.comparison import differences
from kernel_diff.models import BUILDS, MODELS
from paths import ROOT
from support import Net

import packager
from packager.pipeline import LoweringOptions, device_of, lower
from packager.target import resolve_target
from packager.topi.selection import ALL_TEMPLATES, default_choice


def built(folder, ops, addend=1.0):
    net = Net()
    x = net.input("x", net.randn(4, 8))
    outputs = [net.op(op, x, out=op, name=op) for op in ops]
    outputs.append(net.op("Add", x, net.const([addend] * 8), out="sum", name="sum"))
    packager.build(net.model(*outputs), folder / "bundle", dump_ir=folder / "ir")
    return folder


def test_a_new_kernel_and_new_weights_are_listed_and_renumbered_kernels_are_not(tmp_path):
    base, ours = built(tmp_path / "a", ["Abs"]), built(tmp_path / "b", ["Neg", "Abs"], addend=2.0)

    assert differences(base, ours) == [
        "added: Neg [4, 8] generic",
        "changed: the weights in params.bin",
    ]


@pytest.mark.slow
def test_the_builds_use_every_template():
    used = set()
    for model, options in BUILDS.values():
        target = resolve_target(options["target"], precision=options.get("precision", "fp32"))
        calls = lower(MODELS[model]()[0], LoweringOptions(device=device_of(target))).calls
        used |= {default_choice(call.workload, target).algorithm for call in calls}
    assert used == {*ALL_TEMPLATES, "generic"}


@pytest.mark.slow
def test_an_edit_is_traced_to_the_kernels_that_it_alters(tmp_path):
    for name in ("packager", "runtime_c", "templates", "conformance", "tests/helpers"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "base"]):
        subprocess.run([*git, *arguments], cwd=tmp_path, check=True, capture_output=True)

    def compare(base):
        command = [sys.executable, "-m", "kernel_diff", base, "--only", "transformer/neon"]
        paths = {"PYTHONPATH": str(tmp_path / "tests/helpers")}
        options = {"cwd": tmp_path, "env": os.environ | paths, "text": True}
        return subprocess.run(command, capture_output=True, **options)

    assert compare("HEAD").returncode == 0
    assert "is not a commit" in compare("nowhere").stderr
    norms = tmp_path / "packager/topi/operators/normalization.py"
    norms.write_text(norms.read_text().replace("1e-5", "1e-4"))
    changed = compare("HEAD")
    assert changed.returncode == 1
    lines = [line for line in changed.stdout.splitlines() if "changed:" in line]
    assert lines
    assert all("LayerNormalization" in line for line in lines)
