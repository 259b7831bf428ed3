"""Installed outside the checkout, Packager builds and runs a model with no compiler at hand."""

import os
import shutil
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from paths import ROOT
from toolchains import BIN

DIGITS = ROOT / "examples" / "digits"
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def environment(tmp_path):
    venv.create(tmp_path / "a venv", symlinks=True)
    return tmp_path / "a venv"


def install(environment, *arguments):
    outside = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    run(*PIP, "--python", environment / "bin/python", "install", *arguments, env=outside)


def link_dependencies(distribution, site_packages):
    """Borrow what the distribution declares from our own environment, and nothing else."""
    for requirement in map(Requirement, distribution.requires or ()):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            dependency = metadata.distribution(requirement.name)
            assert dependency.version in requirement.specifier
            for top in {file.parts[0] for file in dependency.files} - {"..", "__pycache__"}:
                if not (site_packages / top).exists():
                    (site_packages / top).symlink_to(dependency.locate_file(top))
            link_dependencies(dependency, site_packages)


def check_that_it_works(environment, folder):
    alone = {"cwd": folder, "env": {"PATH": str(environment / "bin"), "HOME": str(folder)}}
    location = run("python", "-c", "import packager; print(packager.__file__)", **alone)
    assert Path(location.strip()).is_relative_to(environment)

    *pixels, digit = np.loadtxt(DIGITS / "held_out.csv", np.float32, delimiter=",", max_rows=1)
    np.save(folder / "image.npy", np.reshape(pixels, (1, 1, 8, 8)))
    run("packager", "example", **alone)
    run("packager", "build", "digits.onnx", "-o", "out", **alone)
    run("packager", "run", "out", "--inputs", "image.npy", "--outputs", "scores.npy", **alone)
    assert np.load(folder / "scores.npy").argmax() == digit

    verify = ["packager", "verify", DIGITS / "digits.onnx", "out"]
    result = subprocess.run(verify, capture_output=True, text=True, **alone)
    assert result.returncode == 1
    assert "aot-packager[verify]" in result.stderr


def test_install_from_a_wheel(environment, tmp_path):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    install(environment, "--no-index", "--no-deps", wheel)

    (site_packages,) = environment.glob("lib/python*/site-packages")
    (installed,) = metadata.distributions(path=[str(site_packages)])
    assert [path.name for path in site_packages.iterdir() if path.suffix == ""] == ["packager"]
    assert (site_packages / "packager/py.typed").exists()
    link_dependencies(installed, site_packages)
    check_that_it_works(environment, tmp_path)

    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.20)\nproject(app NONE)\nfind_package(Packager REQUIRED)\n"
    )
    ninja = ("-GNinja", f"-DCMAKE_MAKE_PROGRAM={BIN / 'ninja'}")
    run(BIN / "cmake", "-B", "app", *ninja, cwd=tmp_path, env={"PATH": str(environment / "bin")})
    assert f"={environment}/bin/packager\n" in (tmp_path / "app/CMakeCache.txt").read_text()


@pytest.mark.slow
def test_install_from_a_git_url(environment, tmp_path):
    """Downloads the dependencies. The repository is a copy, so that uncommitted work counts."""
    repository = tmp_path / "repository"
    shutil.copytree(ROOT, repository, ignore=shutil.ignore_patterns(".*", "build", "__pycache__"))
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "-m", "Test")

    install(environment, "-c", ROOT / "constraints.txt", f"git+{repository.as_uri()}")
    shutil.rmtree(repository)
    check_that_it_works(environment, tmp_path)
