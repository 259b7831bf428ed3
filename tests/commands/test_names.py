"""A model is data: its names stay text in all that Packager writes, prints or starts."""

import json
import logging
import os
import re
import shlex
import shutil
import zipfile
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnx
import pytest
from command_line import cli, refusal, succeeds
from onnx import helper
from paths import DATA
from support import Net
from toolchains import STRICT, gnu, output_of

import packager
from packager.commands.console import progress

# All but the first few hold it, so it shows wherever a name goes.
MARK = "MARK"
TRICKS = (
    'say "hi" \'',
    "*/ #error /*",
    "??/ ??) %s%n%0",
    "back\\\nslash\\",
    "${name} $(touch x) `touch x` @name@",
    "; a;b ]==] #",
    "\x1b[2J\x1b]0;title\x07\x9b31m\r\x7f",
    "\u202e\u2066\u2028\u200b",
    "</td></title></svg><script>alert(1)</script><img src=x onerror=alert(2)>&lt;",
    "naïve 模型 🙂",
    "../up/",
)
NAMES = ["a/b:0", "a.b.0", "a_b_0", "int", " ", "-o", *(f"{t}{MARK}\n{MARK}{t}" for t in TRICKS)]
# numpy.savez takes the first two for its keywords, and numpy.load could confuse the next two.
OUTPUTS = ["file", "allow_pickle", "y", "y.npy", *(f"{name}{name}" for name in NAMES[4:])]
EVERY_TRICK = "".join(NAMES[6:])
LOG = DATA / "release_0.3.0/net.log"
FILE_NAME = "-a 'b' \"c\" $(d);*\\\n\x1b[2J\u202e<script>" + os.fsdecode(b"\xff")


def lookups(names, outputs):
    """Each name is an input, a dimension, a node that can fail, and part of a weight."""
    net = Net()
    for number, (name, output) in enumerate(zip(names, outputs, strict=True)):
        table = net.const([number, -number, 7], name=f"w{name}")
        net.op("Gather", table, net.input(name, np.int64([1, 0])), out=output, name=name)
    model = net.model(*outputs)
    for info in model.graph.input:
        info.type.tensor_type.shape.dim[0].dim_param = info.name
    model.graph.name = model.doc_string = model.producer_name = EVERY_TRICK
    return model


FEEDS = dict.fromkeys(NAMES, np.int64([1, 0]))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its own name is awkward too, as is that of the model's file."""
    path = tmp_path_factory.mktemp("names") / FILE_NAME
    path.mkdir()
    onnx.save(lookups(NAMES, OUTPUTS), path / f"{FILE_NAME}.onnx")
    dim = dict.fromkeys(NAMES, 2) | {NAMES[12]: [2, 3]}
    forms = {"static": True, "wheel": True, "dump_ir": path / "ir"}
    packager.build(path / f"{FILE_NAME}.onnx", path / "out", name="odd", dim=dim, **forms)
    return path


@pytest.fixture(autouse=True)
def _short_timing(monkeypatch):
    for seconds in ("bench.SECONDS", "bench.WARM_UP_SECONDS", "reports.bundle_page._SECONDS"):
        monkeypatch.setattr(f"packager.commands.{seconds}", 0)
    monkeypatch.setattr("packager.commands.running.benchmark.measure_roofline", lambda *_: None)


def assert_right(outputs):
    assert [(name, outputs[name].tolist()) for name in outputs] == [
        (name, [-number, number]) for number, name in enumerate(OUTPUTS)
    ]


def assert_plain(text):
    """It has no control character, and no name starts a line of its own."""
    assert text.replace("\n", "").isprintable(), ascii(text)
    assert not re.search(f"^ *{MARK}", text, re.MULTILINE), text


def spelled_out(name):
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in name)


def test_python(folder):
    with packager.load(folder / "out") as model:
        assert [port.name for port in model.inputs] == NAMES
        assert_right(model.run(FEEDS))


@pytest.mark.parametrize("name", NAMES)
def test_pythons_errors_name_the_culprit(folder, name):
    with packager.load(folder / "out") as model:
        for wrong in (np.int64([0, 3]), np.int64([0]), np.int32([0, 1]), "text"):
            with pytest.raises(packager.PackagerError) as caught:
                model.run(FEEDS | {name: wrong})
            assert_plain(message := str(caught.value))
            quoted = spelled_out(name).replace('"', '\\"')
            assert f"Gather node {name!r}" in message or f'input "{quoted}"' in message


def test_npz(folder, tmp_path):
    np.savez(tmp_path / "in.npz", **FEEDS)
    succeeds("run", folder / "out", "--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "o")
    with np.load(tmp_path / "o") as saved:
        assert_right(saved)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.npz", "o"]


def test_json(folder):
    graph = json.loads((folder / "out" / "graph.json").read_bytes())
    assert [port["name"] for port in graph["outputs"]] == OUTPUTS
    assert [node["name"] for node in graph["nodes"]] == NAMES
    survey = json.loads(succeeds("inspect", folder / f"{FILE_NAME}.onnx", "--json").out)
    assert survey["open_dimensions"] == NAMES


@pytest.mark.parametrize(
    ("compiler", "language", "header"),
    [("gcc", ("-xc", "-std=c99"), "odd.h"), ("g++", ("-xc++", "-std=c++17"), "odd.hpp")],
)
def test_the_headers_and_tables_hold_each_names_bytes(folder, tmp_path, compiler, language, header):
    shows = "".join(
        f"show(odd_{role}_{n}_NAME); show(odd_{role.lower()}s(0)[{n}].name);"
        for role in ("INPUT", "OUTPUT")
        for n in range(len(NAMES))
    )
    source = f"""#include <stdio.h>\n#include "{header}"
        static void show(const char *s) {{ for (; *s; s++) printf("%02x", *s & 255); puts(""); }}
        int main(void) {{ {shows} return 0; }}\n"""
    libraries = "-xnone", folder / "out/libodd.a", "-lpthread", "-ldl", "-lm"
    flags = *STRICT, "-trigraphs", "-I", folder / "out", "-o", tmp_path / "show"
    output_of(gnu(compiler), *flags, *language, "-", *libraries, input=source)
    shown = [bytes.fromhex(line).decode() for line in output_of(tmp_path / "show").split()]
    assert shown[::2] == shown[1::2] == NAMES + OUTPUTS
    assert_plain((folder / "out" / header).read_text())


def test_no_name_reaches_a_build_file_the_wheels_code_or_a_files_name(folder):
    out = folder / "out"
    (wheel,) = out.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        files = {name: archive.read(name) for name in archive.namelist() if "/bundle/" not in name}
        assert archive.read("odd/bundle/graph.json").count(MARK.encode())
    for pattern in ("out/*.cmake", "out/*.pc", "out/*.hpp", "ir/*.ll", "ir/*.s"):
        found = list(folder.glob(pattern))
        assert found
        files |= {path.name: path.read_bytes() for path in found}
    leaks = [n for n, content in files.items() if re.search(rb"\bMARK\b|script>|\$\(d\)", content)]
    assert not leaks
    written = [*(str(path.relative_to(folder)) for path in folder.glob("*/**/*")), *files]
    assert all(re.fullmatch(r"[\w./+-]+", name, re.ASCII) and MARK not in name for name in written)


def test_the_ir_has_one_line_for_each_thing(folder):
    lines = (folder / "ir/shape_0/00_import.txt").read_text(encoding="utf-8").splitlines()
    named = [json.loads(line.partition("  # ")[2]) for line in lines]
    assert named == [*NAMES, *(f"w{name}" for name in NAMES), *NAMES, *OUTPUTS]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.markup, self.texts = set(), []
        self.feed(source := path.read_text(encoding="utf-8"))
        assert_plain(source)
        assert "default-src 'none'" in source
        assert not self.markup & {"script", "img", "src", "onerror"}

    def handle_starttag(self, tag, attrs):
        self.markup |= {tag, *dict(attrs)}

    def handle_data(self, data):
        self.texts.append(data)


def test_a_bundles_page(folder, tmp_path):
    succeeds("inspect", folder / "out", "--html", tmp_path / "page")
    assert set(map(spelled_out, NAMES + OUTPUTS)) <= set(Page(tmp_path / "page").texts)


def test_a_logs_page_and_table(tmp_path):
    line = LOG.read_text().splitlines()[2]
    record = json.loads(line) | {"schedule": {EVERY_TRICK: 1}}
    record |= dict.fromkeys(("workload", "target", "cpu", "algorithm"), EVERY_TRICK)
    (log := tmp_path / FILE_NAME).write_text(json.dumps(record) + "\n")
    assert_plain(table := succeeds("inspect", log, "--html", tmp_path / "page").out)
    texts = Page(tmp_path / "page").texts
    assert spelled_out(FILE_NAME) in texts
    assert spelled_out(EVERY_TRICK) in table
    assert any(spelled_out(EVERY_TRICK) in text for text in texts)


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("run OUT", 0),
        ("run OUT --print-top 1", 0),
        ("run OUT --json", 0),
        ("bench OUT --profile", 0),
        ("verify MODEL OUT", 0),
        ("inspect MODEL", 0),
        ("inspect OUT", 0),
        ("inspect OUT --json", 0),
        ("run OUT --dim n=1", 1),
        ("run OUT --inputs NPZ", 1),
        ("run OUT --inputs NPY", 1),
        ("build MODEL -o NEW", 1),
        ("build MODEL -o NEW --dim n=1", 1),
        ("build MODEL -o NEW --const TRICKS=1", 1),
        ("build MODEL -o NEW --input-shapes [1]", 1),
        ("build MODEL -o NEW --name TRICKS", 1),
        ("tune MODEL -o NEW --cost-model random", 1),
        ("run OUT TRICKS", 2),
        ("run OUT --threads TRICKS", 2),
        ("build MODEL -o NEW --dim TRICKS", 2),
        ("build MODEL -o NEW --libc TRICKS", 2),
    ],
)
def test_the_terminal(folder, tmp_path, line, status):
    np.savez(tmp_path / "in.npz", **{f"x{EVERY_TRICK}": 0})
    np.save(tmp_path / "in.npy", 0)
    words = {
        "OUT": folder / "out",
        "MODEL": folder / f"{FILE_NAME}.onnx",
        "NEW": tmp_path / "new",
        "NPZ": tmp_path / "in.npz",
        "NPY": tmp_path / "in.npy",
        "TRICKS": EVERY_TRICK,
        "TRICKS=1": f"{EVERY_TRICK}=1",
    }
    outcome = cli(*(words.get(word, word) for word in line.split()))
    assert outcome.status == status, outcome.err
    assert MARK in outcome.out + outcome.err
    assert_plain(outcome.out + outcome.err)


def test_a_mismatch_on_the_terminal(folder, tmp_path):
    model = lookups(NAMES, OUTPUTS)
    model.graph.initializer[12].raw_data = np.float32([5, 5, 5]).tobytes()
    onnx.save(model, tmp_path / "other.onnx")
    outcome = cli("verify", tmp_path / "other.onnx", folder / "out")
    assert f'diverges is Gather "{spelled_out(NAMES[12])}"' in outcome.err
    assert_plain(outcome.out + outcome.err)


def test_progress_and_warnings(monkeypatch, capsys):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    with progress.show_progress() as show:
        show(EVERY_TRICK, 1, 2)
        logging.getLogger("packager").warning(TRICKS[6])
    assert capsys.readouterr().err.splitlines() == [
        f"{spelled_out(EVERY_TRICK)} 1/2",
        f"warning: {spelled_out(TRICKS[6])}",
    ]


@pytest.mark.slow
def test_a_search_on_the_terminal(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    net = Net()
    x = net.input(EVERY_TRICK, net.randn(1, 8, 6, 6))
    y = net.conv(x, 8, 16, [1, 1], name=EVERY_TRICK, out=f"y{EVERY_TRICK}")
    onnx.save(net.model(y), tmp_path / "odd.onnx")
    effort = "--trials=2", "--cost-model=random", "--threads=1"
    outcome = succeeds("tune", tmp_path / "odd.onnx", "-o", tmp_path / FILE_NAME, *effort)
    assert "Conv" in outcome.out
    assert_plain(outcome.out + outcome.err)
    assert MARK not in (tmp_path / FILE_NAME).read_text()


@pytest.mark.slow
def test_a_gpus_tables(driver, tmp_path):
    packager.build(lookups(NAMES, OUTPUTS), tmp_path, target="cuda", dim=dict.fromkeys(NAMES, 2))
    with packager.load(tmp_path) as model:
        assert_right(model.run(FEEDS))


def odd_models():
    """Each is refused, for a reason that has a name in it."""
    odd = EVERY_TRICK
    nodes = {
        "operator": helper.make_node(odd, ["x"], ["y"], name=odd),
        "domain": helper.make_node("Relu", ["x"], ["y"], domain=odd),
        "attribute": helper.make_node("Relu", ["x"], ["y"], **{odd: 1}),
        "mode": helper.make_node("Pad", ["x", "pads"], ["y"], mode=odd),
        "equation": helper.make_node("Einsum", ["x"], ["y"], equation=odd),
        "padding": helper.make_node("MaxPool", ["x"], ["y"], kernel_shape=[1], auto_pad=odd),
        "missing": helper.make_node("Relu", [odd], ["y"]),
        "data file": helper.make_node("Pad", ["x", "pads"], ["y"]),
        "types": helper.make_node("Add", ["x", "pads"], ["y"], name=odd),
    }
    for case, node in nodes.items():
        net = Net()
        net.input("x", net.randn(1, 1, 2))
        net.const([0] * 6, np.int64, name="pads")
        net.nodes.append(node)
        model = net.model("y")
        if case == "data file":
            (pads,) = model.graph.initializer
            onnx.external_data_helper.set_external_data(pads, NAMES[12])
            pads.ClearField("raw_data")
        yield pytest.param(model, id=case)


@pytest.mark.parametrize("model", list(odd_models()))
def test_a_refusal_on_the_terminal(model, tmp_path):
    (path := tmp_path / "odd.onnx").write_bytes(model.SerializeToString())
    assert_plain(refusal("build", path, "-o", tmp_path / "out"))
    outcome = cli("inspect", path)
    assert_plain(outcome.out + outcome.err)


def test_a_suggested_flag_is_safe_to_paste(tmp_path):
    name = "$(touch x) `touch x` \"'; touch x"
    model = lookups([name], ["y"])
    model.graph.input[0].type.tensor_type.shape.dim.add()
    onnx.save(model, tmp_path / "odd.onnx")
    flags = refusal("build", tmp_path / "odd.onnx", "-o", tmp_path).partition("fix it with ")[2]
    words = output_of("sh", "-c", f"printf '%s\\n' {flags}", cwd=tmp_path).splitlines()
    assert words == ["--input-shapes", f"{name}:[1..8,1..512]"]


def test_a_build_by_awkward_paths_with_nul_in_its_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    names, outputs, model = ["a\0b", "a\0c"], ["y\0b", "y\0c"], f"./{FILE_NAME}.onnx"
    onnx.save(lookups(names, outputs), model)
    Path(f"{FILE_NAME}.log").write_text(LOG.read_text() + "torn\n")
    flags = f"--output={FILE_NAME}", f"--tuning-log={FILE_NAME}.log", "--dim=a\0b=2 a\0c=2"
    outcome = succeeds("build", model, *flags)
    assert "warning: " in outcome.err
    assert_plain(outcome.out + outcome.err)
    assert Path(FILE_NAME, "liba__b___c____d_______2J__script__.so").is_file()
    with packager.load(FILE_NAME) as opened:
        results = opened.run({names[0]: np.int64([2, 2]), names[1]: np.int64([1, 0])})
    assert {name: array.tolist() for name, array in results.items()} == {
        outputs[0]: [7, 7],
        outputs[1]: [-1, 1],
    }
    assert r"y\x00b" in succeeds("run", "--", FILE_NAME).out
    assert r'named "y\x00b"' in refusal("run", f"./{FILE_NAME}", "--outputs", "out.npz")
    assert not Path("out.npz").exists()


def test_warnings_from_python_spell_names_out(tmp_path, caplog):
    log = tmp_path / f"{FILE_NAME}.log"
    log.write_text(LOG.read_text() + "torn\n")
    packager.build(lookups(["a"], ["y"]), tmp_path / "out", tuning_log=log, dim={"a": 2})
    assert r"\x1b[2J\u202e<script>\udcff.log" in caplog.text
    assert_plain(caplog.text)


def test_no_name_reaches_ssh_or_the_shell_behind_it(folder, tmp_path, monkeypatch):
    """This ssh notes its arguments, and runs a shell here that traces what it does."""
    (tmp_path / "ssh").write_text(
        '#!/bin/sh\ncd "${0%/*}"; printf "%s\\n" "$@" > arguments; exec sh -xv 2> trace\n'
    )
    (tmp_path / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    runner = shutil.copy(shutil.which("env"), tmp_path / FILE_NAME)
    np.savez(tmp_path / "in.npz", **FEEDS)
    files = "--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz"
    site = "--ssh", "a$(b);c", "--runner", shlex.join([str(runner), "A=$(touch x); touch x"])
    succeeds("run", folder / "out", *files, *site)
    with np.load(tmp_path / "out.npz") as saved:
        assert_right(saved)
    assert (tmp_path / "arguments").read_text().split("\n")[-4:] == ["--", "a$(b);c", "sh", ""]
    trace = (tmp_path / "trace").read_bytes()
    assert b"touch x" in trace
    assert not re.search(rb"MARK|libodd|names\d*/", trace)
    assert not (tmp_path / "x").exists()
