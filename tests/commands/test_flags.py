"""The flags that fix shapes and values, as people type them and at random."""

import contextlib
import json
from functools import partial
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from command_line import cli, parsed, refusal, succeeds
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx_text import parse

import packager
from packager.runtime.manifest import read_manifest, shapes_of

# As exporters write them, such as "/stem/Conv_output_0", "onnx::Add_5" and "serving/x:0".
USUAL_NAMES = st.from_regex(r"[/a-cx0-2][/a-cx0-2_.-]{0,6}(::[a-c]_[0-9])?(:[01])?", fullmatch=True)
ANY_NAMES = st.text('ax01 :=,;[]()"\n-é', min_size=1, max_size=8)
SPELLED_NAMES = USUAL_NAMES.map(lambda n: (n, n)) | ANY_NAMES.map(lambda n: (n, f"'{n}'"))
SIZES = st.lists(st.integers(0, 10**18 - 1) | st.integers(0, 9), min_size=1, max_size=4)
PIECES = [
    *":=,;x×[](){}'\"-.? \n\0\x1b\udcff²٣",
    *("in/put:0", "k", "n", "m", "y", "0", "1", "3", "9" * 19, "1e999", "true", "nan", "scalar"),
]
NOISE = st.lists(st.sampled_from(PIECES), max_size=10).map("".join)
BUILD = "build", "m.onnx", "-o", "out"


def read(flag, text):
    return parsed(*BUILD, f"--{flag}={text}")[flag.replace("-", "_")]


def entries_of(values):
    return st.lists(st.tuples(SPELLED_NAMES, values), min_size=1, max_size=3, unique_by=_name)


def _name(entry):
    return entry[0][0]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "missing command"),
        ("biuld m.onnx", "'build'"),
        ("build m.onnx -o out --statc", "'--static'"),
        ("build m.onnx -o out --embed", "no such option '--embed'"),
        ("build m.onnx -o", "-o needs a value"),
        ("build m.onnx -o --force", "-o needs a value"),
        ("build m.onnx -o out --name --dim=n=1", "--name needs a value"),
        ("build m.onnx -o out --static=yes", "does not take a value"),
        ("build m.onnx", "--output"),
        ("build m.onnx -o out -O4", "--opt-level"),
        ("build m.onnx -o out --dim batch", "batch=1"),
        ("build m.onnx -o out --dim batch=-1", "whole number"),
        ("build m.onnx -o out --dim n=1 --dim n=2", "two different values"),
        ("build m.onnx -o out --input-shapes x", "x:[1,3,224,224]"),
        ("build m.onnx -o out --input-shapes x:[-1,3]", "give every size"),
        ("build m.onnx -o out --input-shapes x:[1,,3]", "give every size"),
        ("build m.onnx -o out --input-shapes x:[1,3", "cannot read"),
        (r"build m.onnx -o out --input-shapes {'\xg':[1]}", "cannot read the escapes"),
        ("build m.onnx -o out --const k=yes", "cannot read"),
        ("build m.onnx -o out --const k=", "cannot read"),
        ("build m.onnx -o out --const k=[[1],[2,3]]", "cannot read"),
        ("build m.onnx -o out --const k=[1,[2]]", "cannot read"),
        ('build m.onnx -o out --const k="1"', "cannot read"),
        (f"build m.onnx -o out --const k={2**64}", "cannot read"),
        (f"build m.onnx -o out --const k={'[' * 65}{']' * 65}", "cannot read"),
        ("build m.onnx -o out --const k=1e999", "too large"),
        ("build m.onnx -o out --input-shapes x:[1,3] y:[1]", "in quotes"),
        ("build m.onnx -o out --input-shapes x:[1, 3]", "in quotes"),
        ("build m.onnx -o out --input-shapes x:-1x3", "every size"),
        ("build m.onnx -o out --input-shapes x:[?,3]", "every size"),
        ("build m.onnx -o out --output-names ,", "expected names"),
        ("run out --threads many", "whole number"),
        ("run out --print-top 0", "at least 1"),
    ],
)
def test_wrong_usage(line, message):
    outcome = cli(*line.split())
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err.partition("error:")[2]


@pytest.mark.parametrize(
    "line",
    [
        "build m.onnx --output out --opt-level 2 --tuning-log a --tuning-log b --dim n=1 --dim m=2",
        "compile -oout -O2 --tuning-records a --tuning-log=b --dim=n=1,m=2 -- m.onnx",
        "build -o=out -O=2 m.onnx --tuning-records=a --tuning-records b --dim n=1,m=2 --dim n=1",
        "build --output=out -O 1 -O 2 --tuning-log a m.onnx --tuning-log b --dim m=2,n=1",
    ],
)
def test_spellings_that_mean_the_same(line):
    expected = {
        "model": Path("m.onnx"),
        "output": Path("out"),
        "opt_level": 2,
        "tuning_log": (Path("a"), Path("b")),
        "dim": {"n": (1,), "m": (2,)},
    }
    assert parsed(*line.split()) == parsed(*BUILD) | expected


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("x:[1,3,8,8] mask:[1,128]", {"x": (1, 3, 8, 8), "mask": (1, 128)}),
        (" x : [1, 3 ,8, 8] , mask=(128,) ", {"x": (1, 3, 8, 8), "mask": (128,)}),
        ("x:1x3x8x8 x1:1×2", {"x": (1, 3, 8, 8), "x1": (1, 2)}),
        ("x:1,3,0:2,4", {"x": (1, 3), "0": (2, 4)}),
        ("x:[1 3];\ny:1 2", {"x": (1, 3), "y": (1, 2)}),
        ("a/b:0:[1,3] onnx::Add_1:0:4x5", {"a/b:0": (1, 3), "onnx::Add_1:0": (4, 5)}),
        ("1x3x224x224", {"": (1, 3, 224, 224)}),
        ("serving/x:0:[1, 224] y.1:[ 8 ]", {"serving/x:0": (1, 224), "y.1": (8,)}),  # tvmc
        ("ids:1x128,mask:1x128,t:scalar", {"ids": (1, 128), "mask": (1, 128), "t": ()}),  # trtexec
        ("'in:0':1x3,'a:1 b':2", {"in:0": (1, 3), "a:1 b": (2,)}),  # trtexec too
        ("{\"x\": [1, 3], 'y': (2,)}", {"x": (1, 3), "y": (2,)}),  # a shape dict of Relay's
        ("{'x': torch.Size([1, 3]), 't': torch.Size([])}", {"x": (1, 3), "t": ()}),
        (r"""{"a\/b": [1], 'c\d': [2], e: 3x4}""", {"a/b": (1,), "c\\d": (2,), "e": (3, 4)}),
        (r"'a\n':[1]", {"a\\n": (1,)}),  # only a dict has escapes
        ("my input:[2] x[0]:[]", {"my input": (2,), "x[0]": ()}),
    ],
)
def test_input_shapes_are_read_as_people_type_them(text, shapes):
    assert read("input-shapes", text) == shapes


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("False", False),
        ("9007199254740993", 9007199254740993),
        (".5", 0.5),
        ("-inf", -np.inf),
        ("[7]", [7]),
        ("1, 2e-1", [1, 0.2]),
        ("[[1,2],[3,4]]", [[1, 2], [3, 4]]),
    ],
)
def test_constants_are_read_as_people_type_them(text, value):
    assert repr(read("const", f"k={text}")) == repr({"k": value})


@given(
    entries_of(SIZES),
    st.sampled_from([":", "=", ": ", " = "]),
    st.sampled_from(["[{}]", "({})", "[ {} ]", "{}"]),
    st.sampled_from([",", ", ", "x", " "]),
    st.sampled_from([" ", ",", ", ", ";", "\n"]),
)
def test_any_spelling_of_shapes_is_read_back(entries, colon, brackets, comma, gap):
    text = gap.join(
        spelled + colon + brackets.format(comma.join(map(str, sizes)))
        for (_, spelled), sizes in entries
    )
    assert read("input-shapes", text) == {name: tuple(sizes) for (name, _), sizes in entries}


@given(
    st.dictionaries(
        st.text("a0 :=,[]{}\\'\"\n\t\x01é名😀", min_size=1) | st.text(min_size=1),
        SIZES | SIZES.map(tuple) | st.just(()),
        max_size=3,
    ),
    st.sampled_from(
        [repr, json.dumps, partial(json.dumps, ensure_ascii=False, indent=2)],
    ),
)
def test_any_dict_of_shapes_is_read_back_as_a_program_writes_it(shapes, spell):
    assert read("input-shapes", spell(shapes)) == {name: tuple(s) for name, s in shapes.items()}


@given(entries_of(SIZES), st.sampled_from(" ,"))
def test_any_dimensions_and_names_are_read_back(entries, gap):
    text = gap.join(f"{spelled}={','.join(map(str, sizes))}" for (_, spelled), sizes in entries)
    assert read("dim", text) == {name: tuple(sizes) for (name, _), sizes in entries}
    names, spellings = zip(*(pair for pair, _ in entries), strict=True)
    assert read("output-names", f",{gap.strip(',')}".join(spellings)) == list(names)


@given(
    SPELLED_NAMES,
    st.sampled_from([st.booleans(), st.integers(-(2**63), 2**63 - 1), st.floats()]).flatmap(
        lambda numbers: numbers | st.lists(st.lists(numbers, min_size=2, max_size=2), min_size=1)
    ),
    st.sampled_from([repr, json.dumps]),
)
def test_any_constant_is_read_back(name, value, spell):
    assert repr(read("const", f"{name[1]}={spell(value)}")) == repr({name[0]: value})


@settings(max_examples=200)
@given(NOISE)
def test_noise_is_read_or_refused(text):
    for flag in ("input-shapes", "dim", "const", "output-names"):
        with mock.patch("packager.building.build", side_effect=packager.PackagerError) as build:
            outcome = cli(*BUILD, f"--{flag}={text}")
        if build.called:
            assert build.call_args.kwargs[flag.replace("-", "_")] or "".join(text.split()) == "{}"
        else:
            assert outcome.status == 2
            assert outcome.err.removesuffix("\n").replace("\n  ", "").isprintable()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("flags") / "net.onnx"
    text = """net (float[n, 3, m, ?] "in/put:0", float[2] k) => (float[n, 3, m, ?] y) {
        s = ReduceSum<keepdims = 0>(k)
        y = Mul("in/put:0", s)
    }"""
    onnx.save(parse(text), path)
    return path


def test_the_flags_reach_the_model(model, tmp_path):
    shapes, fixed = "--input-shapes='in/put:0':2x3x4x5", "--const=k=1, 2.5"
    succeeds("build", model, "-o", tmp_path, "-O0", shapes, fixed, "--output-names", " y , 's'")
    (built,) = shapes_of(read_manifest(tmp_path))
    assert [(port["name"], port["shape"]) for port in built["inputs"] + built["outputs"]] == [
        ("in/put:0", [2, 3, 4, 5]),
        ("y", [2, 3, 4, 5]),
        ("s", []),
    ]
    assert built["constants"] == {"k": [1, 2.5]}


def test_an_nhwc_shape_is_refused_with_that_hint(model, tmp_path):
    message = refusal("build", model, "-o", tmp_path, "--input-shapes", "in/put:0:[1,8,9,3]")
    assert "it looks like NHWC, and the model takes NCHW: give [1, 3, 8, 9]" in message


@pytest.mark.parametrize("function", [packager.build, packager.autotune])
@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"input_shapes": "x:[1,3]"}, "input_shapes is of type str\n  give a dict"),
        ({"input_shapes": [1, 3]}, "input_shapes is of type list\n  give a dict"),
        ({"dim": 1}, "dim is of type int\n  give a dict"),
        ({"const": np.ones(2)}, "const is of type ndarray\n  give a dict"),
    ],
)
def test_python_takes_dicts_where_the_flags_take_text(model, tmp_path, function, keywords, message):
    with pytest.raises(packager.PackagerError, match=message):
        function(model, tmp_path / "out", **keywords)


@pytest.mark.parametrize(
    ("function", "keyword"),
    [
        *product([packager.build, packager.autotune], ["output_names", "disable_pass", "progress"]),
        *product([packager.build], ["name", "tuning_log"]),
    ],
)
def test_python_refuses_a_number_where_none_fits(model, tmp_path, function, keyword):
    with pytest.raises(packager.PackagerError, match=f"{keyword} cannot be 3\n  give"):
        function(model, tmp_path / "out", **{keyword: 3})


@pytest.mark.parametrize("path", ["a\0b", 7])
def test_python_refuses_what_cannot_be_a_path(model, tmp_path, path):
    out = tmp_path / "out"
    for call in (
        lambda: packager.build(path, out),
        lambda: packager.build(model, path),
        lambda: packager.build(model, out, tuning_log=[path]),
        lambda: packager.build(model, out, dump_ir=path),
        lambda: packager.autotune(path, out),
        lambda: packager.autotune(model, path),
    ):
        with pytest.raises(packager.PackagerError, match="give a path"):
            call()


class _Imported(Exception):  # noqa: N818
    pass


@settings(max_examples=80)
@given(
    st.sampled_from(
        [
            ("--input-shapes", "in/put:0:[1,3,2,2]"),
            ("--dim", "n=1,2 m=2"),
            ("--const", "k=[1,2]"),
            ("--output-names", "y,s"),
        ]
    ),
    st.integers(0, 18),
    st.integers(0, 2),
    st.sampled_from(PIECES),
)
def test_a_slip_in_a_flag_is_refused_or_gets_as_far_as_the_kernels(model, right, at, lost, piece):
    def stop(*_):
        raise _Imported

    flag, text = right
    shape = [] if flag == "--input-shapes" else ["--input-shapes=in/put:0:[1,3,2,2]"]
    slip = f"{flag}={text[:at]}{piece}{text[at + lost :]}"
    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(_Imported):
        patch.setattr("packager.pipeline.emit", stop)
        outcome = cli("build", model, "-o", model.with_name("out"), slip, *shape)
        assert (outcome.status in (1, 2), outcome.out) == (True, "")
        assert "error: " in outcome.err
        assert outcome.err.replace("\n", "").isprintable()
