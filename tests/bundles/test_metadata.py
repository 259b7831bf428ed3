"""The model's `metadata_props` reach graph.json, Python, C and C++, and stay text."""

import json
import os
import subprocess
import sys
import zipfile

import pytest
from onnx import helper
from paths import DATA
from small_model import small_model
from test_install import run
from toolchains import STRICT, gnu

import packager

METADATA = {
    "license": "CC-BY-4.0",
    "nodes": '"}; */ /* ??/ ??) \\ $name ${name} @name@ ]=] %s </script>',
    "model": "two\nlines\r\x1b[2J\0and more\0001",
    "key\0with a NUL": "naïve 猫 🐈 \u2028",
    "": "",
    "names": json.dumps({n: f"class {n}" for n in range(100_000)}),
}
AS_BYTES = b"".join(f"{key}={value};".encode() for key, value in METADATA.items())


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    helper.set_model_props(model := small_model(), METADATA)
    packager.build(model, folder := tmp_path_factory.mktemp("metadata"), name="net", wheel=True)
    return folder


def printed(bundle, tmp_path, compiler, source):
    links = "-I", bundle, "-L", bundle, "-lnet", f"-Wl,-rpath,{bundle}", "-o", tmp_path / "app"
    subprocess.run([*compiler, *STRICT, "-", *links], input=source.encode(), check=True)
    return subprocess.run([tmp_path / "app"], capture_output=True, check=True).stdout


def test_graph_json_and_python(bundle):
    assert json.loads((bundle / "graph.json").read_text("ascii"))["metadata"] == METADATA
    with packager.load(bundle) as model:
        model.metadata.clear()
        assert list(model.metadata.items()) == list(METADATA.items())


def test_the_wheel(bundle, tmp_path):
    with zipfile.ZipFile(next(bundle.glob("*.whl"))) as archive:
        archive.extractall(tmp_path)
    script = "import json, net; print(json.dumps(net.load().metadata))"
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert json.loads(run(sys.executable, "-P", "-c", script, env=environment)) == METADATA


def test_c(bundle, tmp_path):
    source = r"""#include <stdio.h>
        #include "net.h"
        int main(void) {
            size_t count;
            for (const packager_metadata_entry *each = net_metadata(&count); count--; each++) {
                fwrite(each->key, 1, each->key_bytes, stdout), putchar('=');
                fwrite(each->value, 1, each->value_bytes, stdout), putchar(';');
            }
            fputs(net_metadata_value("license"), stdout);
            return net_metadata_value("key") || net_metadata_value(NULL) || !net_metadata(NULL);
        }"""
    compiler = gnu("gcc"), "-std=c99", "-xc"
    assert printed(bundle, tmp_path, compiler, source) == AS_BYTES + b"CC-BY-4.0"


def test_c_plus_plus_after_an_earlier_release_s_header(bundle, tmp_path):
    source = f"""#include <iostream>
        #include "{DATA}/release_0.3.0/bundle/third.hpp"
        #include "net.hpp"
        int main() {{
            for (auto [key, value] : packager::models::net::metadata())
                std::cout << key << '=' << value << ';';
        }}"""
    expected = "".join(f"{key}={value};" for key, value in sorted(METADATA.items()))
    compiler = gnu("g++"), "-std=c++17", "-xc++"
    assert printed(bundle, tmp_path, compiler, source) == expected.encode()


def test_no_file_that_an_app_s_build_reads_holds_it(bundle):
    for name in ("net.h", "net.hpp", "netConfig.cmake", "net.pc"):
        assert "CC-BY" not in (bundle / name).read_text()


def test_a_bundle_of_an_earlier_release_has_none():
    assert packager.load(DATA / "release_0.3.0/bundle").metadata == {}
