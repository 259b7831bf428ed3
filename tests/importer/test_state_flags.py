"""What `--state` pairs and refuses, and the hints for a decoder that is built without it."""

import re
import shlex

import onnx
import pytest
from command_line import cli, parsed, succeeds
from onnx_text import parse, refusal
from stateful_models import CACHE, DIM, decoder

from packager.import_.state_names import pair_names
from packager.runtime.manifest import read_manifest

TINY = """
    g (float[batch, new, 2] x, float[batch, past, 2] past_key) => (float[] y, float[] present_key) {
        present_key = Concat<axis = 1>(past_key, x)  y = Neg(x)
    }
"""


@pytest.mark.parametrize(
    ("pattern", "name", "output"),
    [
        ("h=g", "h", "g"),
        ("past.*=present.*", "past.0.key", "present.0.key"),
        ("p.*.decoder.*=q.*.self.*", "p.10.decoder.key", "q.10.self.key"),
        ("*_in=next_*", "a_in_in", "next_a_in"),
        ("s[0]?*=t\\1*", "s[0]?", "t\\1"),
    ],
)
def test_a_star_carries_its_text_and_all_else_is_literal(pattern, name, output):
    patterns = parsed("build", "m.onnx", "-o", "out", "--state", pattern)["state"]
    others = ["hh", "pastX0", "p.10.encoder.key", "s0x"]
    assert pair_names(patterns, [*others, name], [output]) == {name: output}


@pytest.mark.parametrize("text", ["h", "h=", "=g", "a=b c=d"])
def test_a_malformed_flag_is_wrong_usage(text):
    outcome = cli("build", "m.onnx", "-o", "out", "--state", text)
    assert (outcome.status, "INPUT=OUTPUT" in outcome.err) == (2, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": {"cache.*": "present.*"}}, "matches no input\n  the model's inputs are: 'input"),
        ({"state": {"present.*": "past_key_values.*"}}, "--state 'past_key_values.*=present.*'"),
        ({"state": {"past_key_values.*": "new.*"}}, 'with "new.0.key", which is no output'),
        ({"state": {"past*": "present"}}, "more * on one side"),
        ({"state": CACHE | {"past_key_values.0.key": "logits"}}, 'both "present.0.key" and "log'),
        ({"state": {"input_ids": "logits", "position_ids": "logits"}}, "each output one input"),
        ({"state": {"input_ids": "logits"}}, "need one type and rank"),
        ({"dim": DIM | {"past": 4}}, "give its capacity, as in --dim past=0..2048"),
        ({"dim": DIM | {"past": "1..24"}}, "starts empty and grows"),
        ({"dim": DIM | {"past": [0, 4]}}, "starts empty and grows"),
        ({"const": {"past_key_values.0.key": 0}}, "which --state carries"),
        ({"output_names": ["present.0.key"]}, "a run would give nothing"),
        ({"dim": DIM | {"past": "0..20000000"}, "target": "armv7"}, "too large for the 32-bit"),
        ({"state": ["past"]}, "give a dict"),
        ({"state": {"past": 1}}, "give names"),
    ],
)
def test_a_build_refuses(options, message):
    assert message in refusal(decoder(), **{"state": CACHE, "dim": DIM} | options)


@pytest.mark.parametrize(
    ("inputs", "body", "message"),
    [
        ("float[3] a, float[3] b", "p = Concat<axis = 0>(a, x)  q = Neg(b)", "one open axis"),
        ("float[n] a, float[3] b", "p = Neg(a)  q = Neg(b)", "a run could not tell it"),
        ("float[n] a, float[n] b", "p = Concat<axis = 0>(a, x)  q = Neg(b)", 'but not in "q"'),
        (
            "float[n] a, float[n] b",
            "p = Concat<axis = 0>(a, x)  q = Concat<axis = 0>(b, x, x)",
            'would become n + 2 in "p", but n + 4 in "q"',
        ),
    ],
)
def test_an_output_that_cannot_be_the_next_input(inputs, body, message):
    model = parse(
        f"g (float[2] x, {inputs}) => (float[] y, float[] p, float[] q) {{ y = Neg(x)  {body} }}"
    )
    dim = {"n": "0..8"} if "[n]" in inputs else {}
    assert message in refusal(model, state={"a": "p", "b": "q"}, dim=dim)


@pytest.fixture
def tiny(tmp_path):
    onnx.save(parse(TINY), tmp_path / "tiny.onnx")
    return "build", tmp_path / "tiny.onnx", "-o", tmp_path / "out"


def test_the_flags_for_open_dimensions_have_the_state(tiny):
    flags = shlex.split(cli(*tiny).err.partition("fix it with ")[2])
    assert flags[:2] == ["--state", "past*=present*"]
    assert shlex.join(flags) in succeeds("inspect", tiny[1]).out
    assert "note" not in succeeds(*tiny, *flags).err
    assert read_manifest(tiny[-1])["states"][0]["in_place"]
    assert "is up to date" in succeeds(*tiny, *flags).out
    assert "built" in succeeds(*tiny, *flags[2:]).out


@pytest.mark.parametrize("past", ["0..9", pytest.param("4", marks=pytest.mark.slow)])
def test_a_build_without_the_state_gives_the_flags_to_paste(tiny, past):
    sizes = "--dim", "batch=1 new=1,2"
    note = succeeds(*tiny, *sizes, "--dim", f"past={past}").err
    assert note.count("looks like a decoder") == 1
    flags = [word for flag in re.findall(r"--\w+ [^ ,\n]+", note) for word in shlex.split(flag)]
    assert ("--dim" in flags) == (past == "4")
    succeeds(*tiny, *sizes, *flags, *([] if "--dim" in flags else ["--dim", f"past={past}"]))
    assert len(read_manifest(tiny[-1])["inputs"]) == 1
