"""`--wheel`."""

import base64
import csv
import hashlib
import http.client
import json
import os
import subprocess
import sys
import venv
import zipfile
from dataclasses import replace
from importlib import metadata

import numpy as np
import pytest
from command_line import cli
from handmade import adding_plan, plan, retargeted
from packaging.metadata import Metadata
from packaging.tags import sys_tags
from packaging.utils import parse_wheel_filename
from paths import ROOT
from small_model import small_model
from support import reference
from test_install import install, link_dependencies, run

import packager
from packager.emit.bundle import write_bundle
from packager.emit.output_formats import OutputFormats
from packager.ir.dtype import DType
from packager.plan.plan import Port
from packager.target import resolve_target

EXAMPLES = ROOT / "examples"
DIGITS = EXAMPLES / "digits"
WHEEL = OutputFormats(wheel=True)


def wheel_in(folder):
    (wheel,) = folder.glob("*.whl")
    return wheel


def described(wheel):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/METADATA"))
        return Metadata.from_email(archive.read(name))


def python_in(environment, script):
    return run(environment / "bin/python", "-I", "-c", script, env={})


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    assert cli("build", DIGITS / "digits.onnx", "-o", folder, "--wheel").status == 0
    return wheel_in(folder)


@pytest.fixture(scope="module")
def environment(digits, tmp_path_factory):
    """A new one, with the wheel and, borrowed from ours, only what that declares."""
    folder = tmp_path_factory.mktemp("venv")
    venv.create(folder, symlinks=True)
    install(folder, "--no-index", "--no-deps", "--no-compile", digits)
    (site_packages,) = folder.glob("lib/python*/site-packages")
    (installed,) = metadata.distributions(path=[str(site_packages)])
    link_dependencies(installed, site_packages)
    return folder


def check_the_service(environment):
    command = [environment / "bin/python", "-I", EXAMPLES / "python_service/service.py", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env={}) as service:
        try:
            port = int(service.stdout.readline().rpartition(":")[2])

            def post(body):
                connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
                connection.request("POST", "/", json.dumps(body))
                with connection.getresponse() as response:
                    return response.status, json.load(response)

            for row in np.loadtxt(DIGITS / "held_out.csv", np.float32, delimiter=",", max_rows=5):
                feed = {"image": row[:-1].reshape(1, 1, 8, 8)}
                digit = reference(DIGITS / "digits.onnx", feed)["scores"].argmax()
                assert post(row[:-1].tolist()) == (200, {"digit": digit})
            assert post([1, 2])[0] == post({"a": 1})[0] == 400
        finally:
            service.kill()


def test_the_example_service_runs_without_packager(environment):
    found = "from importlib.util import find_spec; print(find_spec('packager'), find_spec('onnx'))"
    assert python_in(environment, found) == "None None\n"
    check_the_service(environment)


@pytest.mark.slow
def test_pip_brings_only_numpy_and_cffi(digits, tmp_path):
    venv.create(tmp_path, symlinks=True)
    install(tmp_path, digits)
    names = {path.name.split("-")[0] for path in tmp_path.glob("lib/*/site-packages/*.dist-info")}
    assert names == {"digits", "numpy", "cffi", "pycparser"}
    check_the_service(tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 12), reason="they have no wheels for a later Python")
def test_the_loader_runs_on_the_oldest_numpy_and_cffi_that_it_allows(digits, tmp_path):
    venv.create(tmp_path, symlinks=True)
    bounds = [str(each).replace(">=", "==") for each in described(digits).requires_dist]
    install(tmp_path, digits, *bounds)
    check_the_service(tmp_path)


def test_pip_replaces_an_earlier_build_and_two_models_live_together(environment, tmp_path):
    for addend, forms in ((1, WHEEL), (2, replace(WHEEL, embed_params=True))):
        write_bundle(adding_plan(addend, name="My__net_"), tmp_path, forms)
        install(environment, "--no-index", "--no-deps", "--no-compile", wheel_in(tmp_path))
    assert not list(environment.glob("lib/*/site-packages/My__net_/bundle/params.bin"))
    script = """if True:
        import digits, My__net_ as net, numpy
        first = digits.load()
        print(net.load(threads=2).run({"x": numpy.zeros(8, "f4")})["y"][0], first.inputs[0].name)
        try:
            first.run({})
        except digits.DeploymentError:
            pass
        except digits.RequestError as error:
            print(str(error).splitlines()[0])
    """
    assert python_in(environment, script) == '4.0 image\nmissing input "image"\n'


def test_the_wheel_describes_itself_truly(digits):
    name, version, _, tags = parse_wheel_filename(digits.name)
    assert tags <= set(sys_tags())
    said = described(digits)
    assert (said.name, said.version) == (name, version)
    assert [each.name for each in said.requires_dist] == ["cffi", "numpy"]
    with zipfile.ZipFile(digits) as archive:
        info = f"{name}-{version}.dist-info"
        assert f"Tag: {next(iter(tags))}\n" in archive.read(f"{info}/WHEEL").decode()
        *rows, own = csv.reader(archive.read(f"{info}/RECORD").decode().splitlines())
        assert [row[0] for row in (*rows, own)] == archive.namelist()
        for path, digest, size in rows:
            content = archive.read(path)
            expected = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=")
            assert (digest, int(size)) == (f"sha256={expected.decode()}", len(content))


def test_the_wheel_carries_the_loader_s_licence(digits):
    said = described(digits)
    assert (said.license_files, said.license_expression) == (["LICENSE"], None)
    with zipfile.ZipFile(digits) as archive:
        text = archive.read(f"digits-{said.version}.dist-info/licenses/LICENSE").decode()
    assert text.endswith((ROOT / "LICENSE").read_text())
    assert "does not cover the model" in text


@pytest.mark.parametrize(
    ("target", "libc", "platform"),
    [
        ("x86-64-v2", "glibc", "manylinux_2_17_x86_64"),
        ("aarch64", "glibc", "manylinux_2_17_aarch64"),
        ("armv7", "glibc", "manylinux_2_17_armv7l"),
        ("x86-64-v2", "musl", "musllinux_1_2_x86_64"),
        pytest.param("jetson-tx2-gpu", "glibc", "manylinux_2_17_aarch64", marks=pytest.mark.slow),
    ],
)
def test_the_tag_is_that_of_the_target(tmp_path, target, libc, platform):
    built = retargeted(plan(), resolve_target(target, libc))
    write_bundle(built, tmp_path, replace(WHEEL, wheel_version="1.2rc1"))
    assert wheel_in(tmp_path).name == f"net-1.2rc1-py3-none-{platform}.whl"


def test_a_wheel_for_a_gpu(driver, tmp_path):
    packager.build(small_model(3), tmp_path, name="net", target="cuda", wheel=True)
    with zipfile.ZipFile(wheel_in(tmp_path)) as archive:
        archive.extractall(tmp_path / "site")
    script = """if True:
        import net, numpy
        model = net.load(device=0)
        feed = {each.name: numpy.ones(each.shape, each.dtype) for each in model.inputs}
        print(model.run(feed)["scaled"].max())
    """
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    assert run(sys.executable, "-P", "-c", script, env=environment) == "15.0\n"


def test_bfloat16_ports_bring_the_package_that_has_the_type(tmp_path):
    write_bundle(plan([Port("x", DType.BFLOAT16, (1,))]), tmp_path, WHEEL)
    assert described(wheel_in(tmp_path)).requires_dist[-1].name == "ml_dtypes"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--wheel", "--name", "lambda"), "is a Python keyword\n  choose another for --wheel"),
        (("--wheel", "--name", "json"), "standard library"),
        (("--wheel", "--name", "test"), "standard library"),  # which Python does not list
        (("--wheel", "--name", "compression"), "standard library"),  # from 3.14
        (("--wheel", "--name", "chunk"), "standard library"),  # until 3.12
        (("--wheel", "--name", "NumPy"), "would replace a package that the wheel needs"),
        (("--wheel", "--wheel-version", "1-2/3"), "is not a version that a wheel may have"),
        (("--wheel-version", "1.0"), "no wheel is built\n  add --wheel"),
    ],
)
def test_refusals(tmp_path, flags, message):
    ending = cli("build", DIGITS / "digits.onnx", "-o", tmp_path / "out", *flags)
    assert (ending.status, message in ending.err) == (1, True)
    assert not (tmp_path / "out").exists()
