"""What a profiler or a debugger finds in a library."""

import re

import pytest
from small_model import small_model
from toolchains import gnu, output_of

import packager
from packager.runtime.manifest import read_manifest, variants_of


@pytest.mark.parametrize(
    "options",
    [
        {"embed_params": True},
        pytest.param({"target": "armv7"}, marks=pytest.mark.slow),
        pytest.param({"target": "x86-64", "libc": "musl"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_build_id_and_the_kernels_names_but_no_path(tmp_path, options):
    packager.build(small_model(), tmp_path, **options)
    manifest, library = read_manifest(tmp_path), tmp_path / "libmodel.so"
    listing = output_of(gnu("readelf"), "--wide", "--notes", "--sections", "--syms", library)
    assert f"Build ID: {manifest['bundle_id']}" in listing
    sized = re.findall(r" [1-9]\d* FUNC .* (\w+)$", listing, re.MULTILINE)
    assert {node["symbol"] for v in variants_of(manifest) for node in v["nodes"]} <= set(sized)
    assert ".debug" not in listing
    assert not re.search(rb"packager-link|ziglang|site-packages", library.read_bytes())
