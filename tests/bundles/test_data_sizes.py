"""Sizes, branches and loops that depend on the data, against onnxruntime."""

import json
from concurrent.futures import ThreadPoolExecutor

import emulation
import numpy as np
import pytest
from command_line import succeeds
from data_sized_cases import CONTROL, COUNTING, GROWING, SIZES, case, ints, randn
from onnx import save
from onnx_text import parse, refusal
from support import assert_close, reference, slow_unless
from toolchains import gnu, output_of

import packager
from packager.import_.inputs import Bindings
from packager.ir import sizes
from packager.pipeline import LoweringOptions, lower
from packager.runtime.manifest import read_manifest
from packager.runtime.model import profile

QUICK = ("masked_update", "suppression", "nested_branches_of_other_shapes", "growing")


def check_feeds(bundle, model, feeds):
    for feed in feeds:
        actual = bundle.run(feed)
        for name, expected in reference(model, feed).items():
            assert actual[name].dtype == expected.dtype
            assert_close(actual[name], expected)


def failure(bundle, feed):
    with pytest.raises(packager.RequestError) as caught:
        bundle.run({name: np.asarray(value) for name, value in feed.items()})
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "level"),
    [
        slow_unless(name in QUICK and level == 3, name, level)
        for name in (*SIZES, *CONTROL)
        for level in (0, 3)
    ],
)
def test_each_case(name, level, tmp_path):
    model, feeds, options = case(name)
    packager.build(model, tmp_path, opt_level=level, **options)
    with packager.load(tmp_path, threads=2) as bundle:
        check_feeds(bundle, model, feeds)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", emulation.ARM)
@pytest.mark.parametrize("name", [*QUICK, "reshape_and_expand"])
def test_cases_on_arm_between_guard_pages(name, architecture, tmp_path):
    model, feeds, options = case(name)
    packager.build(model, tmp_path, target=architecture, **options)
    with emulation.load(tmp_path, architecture) as bundle:
        check_feeds(bundle, model, feeds)


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    folder = tmp_path_factory.mktemp("counting")
    packager.build(parse(COUNTING), folder, name="count", max_size={"y": 10})
    return folder


def test_a_build_that_needs_a_bound_names_the_flag():
    message = refusal(parse(COUNTING))
    assert 'axis 0 of "y" depends on the data' in message
    assert "--max-size y=4096" in message
    assert "--max-size y=4096" in refusal(parse(GROWING))
    assert "those that do are: 'y'" in refusal(parse(COUNTING), max_size={"*": 5, "z": 5})


@pytest.mark.parametrize("bad", [0, -1, 2.5, {1: 5}, {"y": "5"}])
def test_a_bound_is_a_positive_number(bad):
    assert "max_size" in refusal(parse(COUNTING), max_size=bad)


def test_a_run_beyond_its_bound_fails_and_writes_nothing(counting):
    with packager.load(counting) as bundle:
        assert (bundle.outputs[0].shape, bundle.outputs[0].max_shape) == (("?",), (10,))
        for n in (11, 2**40):
            message = failure(bundle, {"n": n})
            assert f'axis 0 of "y" would be {n}, and the bundle has room for 10' in message
            assert f"--max-size y={n} or more" in message
        assert bundle.run({"n": np.array(10)})["y"].tolist() == [*range(10)]


def test_a_buffer_of_the_callers_gets_the_result_at_its_front(counting):
    with packager.load(counting) as bundle:
        buffer = np.full(10, -1)
        result = bundle.run({"n": np.array(3)}, out={"y": buffer})["y"]
        assert (result.tolist(), buffer[:4].tolist()) == ([0, 1, 2], [0, 1, 2, -1])
        with pytest.raises(packager.RequestError, match="has 9 elements, and the data may need 10"):
            bundle.run({"n": np.array(3)}, out={"y": buffer[:9]})


def test_threads_that_share_a_model_each_get_their_own_shape(counting):
    counts = [n % 11 for n in range(500)]
    with packager.load(counting) as bundle, ThreadPoolExecutor(4) as pool:
        assert [*pool.map(lambda n: len(bundle.run({"n": np.array(n)})["y"]), counts)] == counts


C_PROGRAM = """#include <stdio.h>
#include "count.h"
int main(void) {
    int64_t n = 4, y[count_OUTPUT_0_MAX_ELEMENTS], bound[1], shape[1], *shapes[] = {shape};
    packager_tensor in = {&n, PACKAGER_INT64, 0, NULL, 0}, out = {y, PACKAGER_INT64, 1, bound, 0};
    count_model *model;
    if (count_open(NULL, NULL, &model) || count_output_shape(&in, 1, 0, bound) ||
        count_run_with_shapes(model, &in, 1, &out, 1, shapes)) return 1;
    printf("%d of %d, to %d", (int)shape[0], (int)bound[0], (int)y[3]);
    count_close(model);
}"""
CPP_PROGRAM = """#include <cstdio>
#include "count.hpp"
int main() {
    packager::models::count model;
    std::vector<std::int64_t> n{4}, room(count_OUTPUT_0_MAX_ELEMENTS);
    auto [y] = model.run(n);
    if (model.run_into(n, room)[0][0] != 4 || room[3] != 3) return 1;
    std::printf("%d of %d, to %d", int(y.size()), int(model.output_shapes(n)[0][0]), int(y[3]));
}"""


@pytest.mark.parametrize(
    ("compiler", "name", "text"),
    [("gcc", "use.c", C_PROGRAM), slow_unless(False, "g++", "use.cpp", CPP_PROGRAM)],
    ids=["c", "c++"],
)
def test_a_program_learns_the_shape_from_its_run(counting, tmp_path, compiler, name, text):
    (tmp_path / name).write_text(text)
    flags = (
        "-Wall",
        "-Wextra",
        "-Werror",
        f"-I{counting}",
        f"-L{counting}",
        f"-Wl,-rpath,{counting}",
    )
    output_of(gnu(compiler), tmp_path / name, *flags, "-lcount", "-o", tmp_path / "use")
    assert output_of(tmp_path / "use") == "4 of 10, to 3"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "change", "text"),
    [
        ("top_k", {"k": [21]}, 'axis 1 of "y" would be 21, and must be 0 to 20'),
        ("top_k", {"k": [-1]}, "would be -1"),
        ("range", {"c": np.float32(0)}, "never gets to its limit"),
        ("slice", {"c": [0]}, "a step is zero"),
        ("slice", {"axis": [2]}, "outside the range -2 to 1"),
        ("reshape_and_expand", {"shape": [2, 3, 3]}, "cannot take the shape"),
        ("reshape_and_expand", {"shape": [24, 24, 24]}, "would hold over 24 elements"),
        ("pad_and_tile", {"times": [2**62, 1]}, "--max-size z="),
        ("axes", {"axes": [1, -2]}, "its axes repeat"),
        ("growing", {"t": np.float32(1e9)}, "would be 41, and the bundle has room for 40"),
        ("rows_of_a_computed_length", {"n": 9}, "differ in shape from trip to trip"),
    ],
)
def test_data_that_does_not_fit_fails_only_its_own_run(name, change, text, tmp_path):
    model, feeds, options = case(name)
    packager.build(model, tmp_path, **options)
    with packager.load(tmp_path) as bundle:
        assert text in failure(bundle, feeds[0] | change)
        check_feeds(bundle, model, feeds[:1])


@pytest.mark.parametrize("name", ["masked_update", "top_k", "range", "axes", "growing"])
def test_a_gpu_build_names_the_node_that_it_refuses(name):
    model, _, options = case(name)
    message = refusal(model, target="cuda", **options)
    assert " node '" in message
    assert "CUDA" in message


@pytest.mark.slow
def test_convolutions_of_a_measured_length_take_templates_and_may_be_empty(tmp_path):
    model, feeds, _ = case("samples_through_convolutions")
    packager.build(model, tmp_path)
    nodes = read_manifest(tmp_path)["nodes"]
    assert "generic" not in {node["algorithm"] for node in nodes if "Conv" in node["ops"]}
    with packager.load(tmp_path) as bundle:
        assert bundle.run(feeds[0] | {"n": ints(0)})["y"].shape == (1, 16, 0)


def test_the_trips_of_a_loop_share_their_kernels(tmp_path):
    model, _, _ = case("scan_of_a_ranged_length")
    packager.build(model, tmp_path, dim={"n": 5000})
    nodes = read_manifest(tmp_path)["nodes"]
    assert [node["algorithm"] for node in nodes if "MatMul" in node["ops"]] == ["dense"]
    assert sum("back_to" in node for node in nodes) == 1
    with packager.load(tmp_path) as bundle:
        feed = {"h": randn(2, 16), "x": randn(2, 5000, 16)}
        assert bundle.outputs[1].shape == (2, 5000, 16)
        assert len(profile(bundle, feed)) == len(nodes)
        check_feeds(bundle, model, [feed])


def lowered(name, **options):
    model, _, usual = case(name)
    return lower(model, LoweringOptions(Bindings(dim=usual["dim"], **options)))


def test_the_trip_count_bounds_what_a_loop_appends_to_in_place():
    result = lowered("pasting")
    assert sizes.upper(result.graph.outputs["y"].shape[1]) == 6 * 5
    last = next(n for n, call in enumerate(result.calls) if call.control.back_to)
    body = result.calls[result.calls[last].control.back_to : last + 1]
    assert max(sizes.upper(call.node.output.type.size) for call in body) == 2 * 5


def test_a_lower_flag_outranks_the_trip_count():
    assert sizes.upper(lowered("pasting", max_size={"y": 12}).graph.outputs["y"].shape[1]) == 12


def test_the_indices_of_scattered_rows_are_not_expanded():
    assert "Expand" not in {m.op for c in lowered("merged_levels").calls for m in c.node.members}


def test_a_selection_from_a_selection_keeps_its_typical_size():
    model = parse("""g (float[400] x, float t) => (float[?] y) {
        high = Greater(x, t)  some = Compress(x, high)  low = Less(some, t)  y = Compress(some, low)
    }""")
    assert sizes.typical(lower(model, LoweringOptions()).graph.outputs["y"].shape[0]) == 100


@pytest.mark.slow
def test_a_detectors_classes_share_their_kernels(tmp_path):
    each = """c{0} = Constant<value = int64 {{{0}}}>()  s{0} = Gather<axis = 1>(x, c{0})
        m{0} = Greater(s{0}, t)  k{0} = Compress(s{0}, m{0})  r{0} = Exp(k{0})"""
    body, results = " ".join(map(each.format, range(70))), ", ".join(map("r{}".format, range(70)))
    model = parse(f"""g (float[33, 70] x, float t) => (float[?] y) {{
        {body}  y = Concat<axis = 0>({results})
    }}""")
    packager.build(model, tmp_path)
    assert len({node["symbol"] for node in read_manifest(tmp_path)["nodes"]}) < 12
    with packager.load(tmp_path) as bundle:
        check_feeds(bundle, model, [{"x": randn(33, 70), "t": np.array(1.5, np.float32)}])


@pytest.mark.slow
def test_a_state_whose_length_a_branch_decides(tmp_path):
    model = parse("""g (float[past] old, float[n] x, bool cached) => (float[?] new, float y) {
        new = If(cached) <
            then_branch = a () => (float[?] r) { r = Concat<axis = 0>(old, x) },
            else_branch = b () => (float[?] r) { r = Identity(x) }
        >
        y = ReduceSum<keepdims = 0>(new)
    }""")
    packager.build(model, tmp_path, state={"old": "new"}, dim={"past": "0..5", "n": "1..3"})
    with packager.load(tmp_path) as bundle:

        def step(cached, *x):
            y = bundle.run({"x": np.float32(x), "cached": np.array(cached)})["y"]
            return y, bundle.state_length

        assert [step(False, 1, 2), step(True, 3, 4)] == [(3, 2), (10, 4)]
        assert "the state would overflow" in failure(bundle, {"x": randn(2), "cached": True})
        assert [step(True, 5), step(False, 6)] == [(15, 5), (6, 1)]
    save(model, source := tmp_path / "model.onnx")
    succeeds("run", tmp_path)
    assert "matches" in succeeds("verify", source, tmp_path).out


@pytest.mark.slow
def test_the_commands_take_such_a_bundle(tmp_path):
    model, feeds, _ = case("reshape_and_expand")
    source, bundle, inputs = tmp_path / "m.onnx", tmp_path / "out", tmp_path / "in.npz"
    save(model, source)
    np.savez(inputs, **feeds[0] | {"n": ints(2)})
    assert "--max-size z=4096" in succeeds("inspect", source).out
    succeeds("build", source, "-o", bundle, "--max-size", "z=8")
    assert "[?, 6, 4]" in succeeds("inspect", bundle).out
    succeeds("inspect", bundle, "--html", tmp_path / "page.html", "--inputs", inputs)
    succeeds("run", bundle, "--inputs", inputs, "--outputs", tmp_path / "out.npz")
    assert np.load(tmp_path / "out.npz")["z"].shape == (2, 6, 4)
    assert json.loads(succeeds("verify", source, bundle, "--inputs", inputs, "--json").out)[
        "matches"
    ]
    succeeds("bench", bundle, "--inputs", inputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["masked_update", "until_settled"])
def test_verify_and_tune_need_no_inputs(name, tmp_path):
    model, _, options = case(name)
    save(model, tmp_path / "m.onnx")
    packager.autotune(model, tmp_path / "log", trials=1, **options)
    packager.build(tmp_path / "m.onnx", tmp_path / "out", tuning_log=tmp_path / "log", **options)
    assert "matches" in succeeds("verify", tmp_path / "m.onnx", tmp_path / "out").out
