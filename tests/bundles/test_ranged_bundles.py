"""A bundle with ranges, from Python."""

import gc
import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cffi
import emulation
import numpy as np
import pytest
from handmade import run_python
from mutations import assert_clear, damaged_json, runs
from onnx_text import parse
from ranged_model import DIM, ranged_feeds, ranged_model
from support import assert_close, reference

import packager
from packager.commands.running.opening import open_bundle
from packager.runtime.manifest import read_manifest
from packager.runtime.model import read_arena, run_steps

SMAPS = Path("/proc/self/smaps")

SIZES = [(1, 0, 2), (2, 5, 64), (1, 3, 4), (1, 3, 4), (2, 3, 4), (1, 1, 18), (1, 5, 64), (1, 0, 2)]


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranged")
    packager.build(ranged_model(), folder, name="spans", dim=DIM)
    return folder


def assert_runs(model, *sizes):
    feeds = ranged_feeds(*sizes)
    outputs = model.run(feeds)
    for name, expected in reference(ranged_model(), feeds).items():
        assert_close(outputs[name], expected)


def test_shapes_name_what_varies(bundle):
    model = packager.load(bundle)
    assert [each.shape for each in model.inputs] == [(1, "past", 4), *[(1, "n", 4)] * 2, (4,)]
    assert [each.max_shape for each in model.outputs] == [(1, 69, 4), (1, 32, 8), (4,)]
    assert model.signatures[1].outputs[1].shape == (2, "n // 2", 8)


def test_only_ranges_need_the_newer_format(bundle, tmp_path):
    assert read_manifest(bundle)["format_version"] == 2
    assert not packager.build(ranged_model(), bundle, name="spans", dim=DIM)
    packager.build(parse("g (float[n] x) => (y) { y = Neg(x) }"), tmp_path, dim={"n": "3..3"})
    assert read_manifest(tmp_path)["format_version"] == 1


@pytest.mark.parametrize("runner", [None, "env"])
def test_sizes_take_turns(bundle, runner):
    with open_bundle(bundle, 2, runner, None) as model:
        for sizes in SIZES:
            assert_runs(model, *sizes)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["x86-64", *emulation.ARM])
def test_on_other_cpus(tmp_path, target):
    """The oldest level of a portable bundle has other task counts than the best."""
    packager.build(ranged_model(), tmp_path, dim=DIM, target=target)
    machine = ("x86_64", "Nehalem") if target == "x86-64" else (target,)
    with emulation.load(tmp_path, *machine) as model:
        for sizes in SIZES:
            assert_runs(model, *sizes)


def test_threads_with_their_own_sizes_and_a_forked_child_share_a_model(bundle):
    model = packager.load(bundle, 2)
    feeds = [ranged_feeds(*sizes) for sizes in SIZES]
    expected = [model.run(each)["pairs"] for each in feeds]

    def is_right(number):
        return np.array_equal(model.run(feeds[number % 8])["pairs"], expected[number % 8])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(400)))
    script = """
        import os, sys, packager
        from ranged_model import ranged_feeds
        model = packager.load(sys.argv[1], 2)
        model.run(ranged_feeds(1, 0, 2))
        if os.fork():
            sys.exit(os.wait()[1] != 0)
        print(model.run(ranged_feeds(1, 5, 64))["pairs"].tobytes().hex())
    """
    assert run_python(script, bundle).strip() == expected[6].tobytes().hex()


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_buffers_and_dlpack_tensors_have_the_true_shape(bundle):
    model, feeds = packager.load(bundle), ranged_feeds(1, 3, 4)
    joined = np.empty((1, 7, 4), np.float32)
    model.run({k: OnlyDLPack(v) for k, v in feeds.items()}, out={"joined": OnlyDLPack(joined)})
    assert_close(joined, reference(ranged_model(), feeds)["joined"])
    with pytest.raises(packager.RequestError, match=r"\[1, 69, 4\], expected \[1, 7, 4\]"):
        model.run(feeds, out={"joined": np.empty(model.outputs[0].max_shape, np.float32)})
    with pytest.raises(packager.RequestError, match=r'input "x" has dtype .*\n.*\[1, n, 4\]'):
        model.run(feeds | {"x": None})


def library_refusal(bundle, name, shapes):
    ffi = cffi.FFI()
    ffi.cdef(f"""
        typedef struct {{ void *data; int32_t dtype, ndim; int64_t *shape; int device; }} tensor;
        int {name}_output_shape(tensor *, size_t, size_t, int64_t *);
        const char *{name}_last_error(void);
    """)
    library = ffi.dlopen(os.fspath(Path(bundle, f"lib{name}.so")))
    extents = [ffi.new("int64_t[]", shape) for shape in shapes]
    tensors = ffi.new("tensor[]", [(ffi.NULL, 1, len(each), each) for each in extents])
    output_shape = getattr(library, f"{name}_output_shape")
    assert output_shape(tensors, len(shapes), 0, ffi.new("int64_t[8]"))
    return ffi.string(getattr(library, f"{name}_last_error")()).decode()


def refusal(model, bundle, name, shapes):
    """Which is the library's, word for word."""
    feeds = {i.name: np.zeros(s, np.float32) for i, s in zip(model.inputs, shapes, strict=True)}
    with pytest.raises(packager.RequestError) as caught:
        model.run(feeds)
    assert str(caught.value) == library_refusal(bundle, name, shapes)
    return str(caught.value)


def test_refusals_name_the_input_the_dimension_and_what_is_allowed(bundle):
    model = packager.load(bundle)
    for old, x, z, words in (
        ((1, 6, 4), (1, 2, 4), (1, 2, 4), '"old" has shape [1, 6, 4], so "past" is 6, and must be'),
        ((2, 0, 4), (2, 3, 4), (2, 3, 4), "must be a multiple of 2 from 2 to 64"),
        ((1, 0, 4), (1, 2, 4), (1, 4, 4), '"z" has shape [1, 4, 4], but its axis 1 is n'),
        ((1, 0, 4), (2, 2, 4), (2, 2, 4), "[2, past, 4] [2, n, 4] [2, n, 4]"),
    ):
        assert words in refusal(model, bundle, "spans", [old, x, z, (4,)])
        assert_runs(model, 1, 3, 4)


def test_a_requirement_of_two_dimensions_is_checked(tmp_path):
    source = parse("""
        g (float[a, b, 1] x) => (y) <int64[2] s = {-1, 4}> { r = Reshape(x, s)  y = Softmax(r) }
    """)
    packager.build(source, tmp_path, name="needy", dim={"a": "1..6", "b": "1..6"})
    model = packager.load(tmp_path)
    message = refusal(model, tmp_path, "needy", [(3, 2, 1)])
    assert "which the model cannot take: " in message
    assert message.endswith('"a" is 3 in input "x", "b" is 2 in input "x"')
    assert "expected [a, b, 1]\n" in refusal(model, tmp_path, "needy", [(2, 2, 2)])
    feeds = {"x": np.arange(12, dtype=np.float32).reshape(6, 2, 1)}
    assert_close(model.run(feeds)["y"], reference(source, feeds)["y"])


def test_a_short_run_uses_the_front_of_the_arena_and_a_partial_one_the_plan(bundle):
    model, graph, feeds = packager.load(bundle), read_manifest(bundle), ranged_feeds(1, 0, 2)
    buffers = [each for each in graph["buffers"] if each["region"] == "arena"]
    assert max(each["offset"] for each in buffers) >= 1024
    outputs = model.run(feeds)
    assert not any(read_arena(model, 0, graph["arena_bytes"])[64 * len(buffers) :])
    again = {name: np.empty_like(array) for name, array in outputs.items()}
    for number in range(len(graph["nodes"])):
        run_steps(model, feeds, again, range(number, number + 1))
    assert all(any(read_arena(model, each["offset"], 32)) for each in buffers)
    np.testing.assert_equal(again, outputs)


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no such pages"
)
def test_huge_pages_follow_the_size_of_the_run(tmp_path):
    source = parse("g (float[n,256] x) => (float[n,256] y) { s = Sin(x) y = Softmax<axis=0>(s) }")
    packager.build(source, tmp_path, dim={"n": "1..20000"}, opt_level=0)

    def asked_for():
        mappings = re.findall(r"^Size: +(\d+).*?^VmFlags:(.*?)$", SMAPS.read_text(), re.M | re.S)
        return sum(int(kb) << 10 for kb, flags in mappings if "hg" in flags.split())

    feeds = [{"x": np.ones((n, 256), np.float32)} for n in (8, 3000)]
    outputs = [{"y": np.empty_like(each["x"])} for each in feeds]
    gc.collect()
    with packager.load(tmp_path, threads=1) as model:
        before, grown = asked_for(), []
        for feed, out in zip(feeds, outputs, strict=True):
            model.run(feed, out=out)
            grown.append(asked_for() - before)
    assert grown == [0, 4 << 20]


@pytest.mark.slow
def test_a_wheel_carries_the_ranges(tmp_path):
    packager.build(ranged_model(), tmp_path, name="spans", dim=DIM, wheel=True, target="host")
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    script = """
        import sys, numpy
        sys.modules["packager"] = None
        import spans
        model = spans.load()
        feeds = {each.name: numpy.ones(each.max_shape, each.dtype) for each in model.inputs}
        print(model.run(feeds)["joined"].shape)
    """
    assert run_python(script, cwd=tmp_path / "site") == "(1, 69, 4)\n"


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"n // 2"', '"n //"', '"outputs" is missing or invalid'),
        ('"n // 2"', '"m // 2"', '"outputs" is missing or invalid'),
        ('"n // 2"', '"n // 0"', '"outputs" is missing or invalid'),
        ('"n // 2"', '"n // 4"', "are not those of the library"),
        ('"high": 64', '"high": 640', "are not those of the library"),
        ('"period": 2', '"period": 0', '"dimensions" is missing or invalid'),
        ('"dimensions"', '"dimension"', '"dimensions" is missing or invalid'),
    ],
)
def test_a_damaged_graph_is_refused(bundle, tmp_path, old, new, words):
    (tmp_path / "graph.json").write_text((bundle / "graph.json").read_text().replace(old, new))
    with pytest.raises(packager.DeploymentError, match=words):
        packager.load(tmp_path)


@runs(quick=150, long=5000)
def test_fuzzed_it_runs_right_or_is_refused(bundle, tmp_path, rng, count):
    copy, feeds = shutil.copytree(bundle, tmp_path / "copy"), ranged_feeds(2, 3, 4)
    graph, expected = read_manifest(bundle), packager.load(bundle).run(feeds)
    for _ in range(count):
        (copy / "graph.json").write_text(json.dumps(damaged_json(rng, graph)))
        try:
            np.testing.assert_equal(packager.load(copy, 1).run(feeds), expected)
        except packager.DeploymentError as error:
            assert_clear(str(error))
