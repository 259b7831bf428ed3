"""What a build pipeline relies on: the same bytes, a record of the inputs, and no needless work."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from command_line import cli
from handmade import run_python
from onnx import helper, numpy_helper
from onnx_text import parse
from paths import ROOT
from watching import contents

import packager
from packager.emit import digests, provenance
from packager.runtime.manifest import read_manifest
from packager.target import resolve_target

FLAGS = {"dim": {"n": 2}}


def save(path, weight=1.0, addend=1.0):
    """y = x * weight + addend. The addend is an attribute, with a data file of its own."""
    model = parse("g (float[n, 4] x) => (float[n, 4] y) { h = Mul(x, w)  y = Add(h, b) }")
    tensors = [numpy_helper.from_array(np.full(4, v, np.float32), "w") for v in (weight, addend)]
    path.parent.mkdir(exist_ok=True)
    for tensor, location in zip(tensors, ("w.data", "b.data"), strict=True):
        (path.parent / location).write_bytes(tensor.raw_data)
        onnx.external_data_helper.set_external_data(tensor, location)
        tensor.ClearField("raw_data")
    model.graph.initializer.append(tensors[0])
    model.graph.node.insert(0, helper.make_node("Constant", [], ["b"], value=tensors[1]))
    path.write_bytes(model.SerializeToString())
    return path


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def result(bundle):
    return packager.load(bundle, 1).run({"x": np.ones((2, 4), np.float32)})["y"][0, 0]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipelines")
    (folder / "a.log").write_text("# no records\n")
    assert packager.build(save(folder / "m.onnx"), folder / "out", **options(folder))
    return folder


def options(folder):
    return FLAGS | {"tuning_log": folder / "a.log"}


@pytest.fixture
def moved(original, tmp_path):
    return shutil.copytree(original, tmp_path / "another place")


@pytest.fixture
def would_build(moved, monkeypatch):
    """Whether a build gets as far as the compiler."""
    monkeypatch.setattr("packager.pipeline.compile_model", lambda *_: None)

    def ask(**changes):
        return packager.build(moved / "m.onnx", moved / "out", **options(moved) | changes)

    assert not ask()
    return ask


def test_graph_json_records_what_went_in_and_what_came_out(original):
    graph = read_manifest(original / "out")
    build = graph["build"]
    assert build["model"] == {
        "sha256": sha256(original / "m.onnx"),
        "data_files": {name: sha256(original / name) for name in ("b.data", "w.data")},
    }
    assert build["tuning_logs"] == [sha256(original / "a.log")]
    assert build["versions"]["packager"] == packager.__version__
    assert all(build["versions"][n] == metadata.version(n) for n in ("llvmlite", "onnx", "ziglang"))
    flags = {"target": resolve_target("host").name, "opt_level": 3, "dim": {"n": [2]}}
    assert flags.items() <= build["flags"].items()
    others = set((original / "out").iterdir()) - {original / "out/graph.json"}
    assert graph["files"] == {path.name: sha256(path) for path in others}
    assert original.name not in (original / "out/graph.json").read_text()


def test_every_keyword_that_bears_on_the_bundle_is_recorded(original):
    recorded = read_manifest(original / "out")["build"]["flags"].keys()
    others = {"tuning_log", "force", "dump_ir", "depfile", "stamp", "progress"}
    assert recorded == packager.build.__kwdefaults__.keys() - others


def test_an_unchanged_build_touches_nothing_and_loads_no_compiler(moved):
    def states():
        return [(p.stat().st_ino, p.stat().st_ctime_ns) for p in (moved / "out").iterdir()]

    before = states()
    (moved / "m.onnx").touch()
    script = """
        import sys
        import packager
        assert not packager.build("m.onnx", "out", dim={"n": 2}, tuning_log="a.log")
        assert not {"numpy", "psutil", "rich"} & set(sys.modules)
        from packager.cli import main
        for more in ("", "--json"):
            assert main(f"build m.onnx -o out --dim n=2 --tuning-log a.log {more}".split()) == 0
        assert not {"onnx", "packager.pipeline", "packager.topi"} & set(sys.modules)
    """
    text, brace, rest = run_python(script, cwd=moved).partition("{")
    assert "is up to date" in text
    assert json.loads(brace + rest)["built"] is False
    assert states() == before


def test_changed_weights_are_built_even_with_the_same_size_and_time(moved):
    before = (moved / "w.data").stat()
    save(moved / "m.onnx", weight=3)
    os.utime(moved / "w.data", ns=(before.st_atime_ns, before.st_mtime_ns))
    outcome = cli("build", moved / "m.onnx", "-o", moved / "out", "--dim", "n=2", "--json")
    assert json.loads(outcome.out)["built"] is True
    assert result(moved / "out") == 4


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("harm", [flip_a_bit, Path.unlink, lambda path: path.write_text("[]")])
def test_no_file_may_have_changed(moved, would_build, harm):
    paths = [path for path in moved.rglob("*") if path.is_file()]
    assert len(paths) >= 4 + 7
    for path in paths:
        content = path.read_bytes()
        harm(path)
        assert would_build(), path
        path.write_bytes(content)
    assert not would_build()


def test_a_damaged_bundle_is_made_whole_again(original, moved):
    flip_a_bit(moved / "out/params.bin")
    (moved / "out/m.h").unlink()
    assert packager.build(moved / "m.onnx", moved / "out", **options(moved))
    assert contents(moved / "out") == contents(original / "out")


def test_no_flag_may_have_changed(moved, would_build):
    changes = {
        "target": "x86-64-v1",
        "libc": "musl",
        "opt_level": 2,
        "name": "other",
        "input_shapes": {"x": [2, 4]},
        "dim": {"n": [2, 3]},
        "const": {"x": np.nan},
        "output_names": "h",
        "disable_pass": ["fuse"],
        "tuning_log": None,
        "tuned_for_threads": 1,
        "dump_ir": moved / "ir",
        **dict.fromkeys(
            ("strict_log", "strict_speed", "static", "embed_params", "wheel", "force"), True
        ),
    }
    assert [key for key, value in changes.items() if not would_build(**{key: value})] == []
    assert not would_build(dim={"n": np.array([2])}, const={}, tuning_log=[moved / "a.log"] * 2)


def test_another_cpu_or_toolchain_builds_again(would_build, monkeypatch):
    with monkeypatch.context() as patch:
        other = replace(resolve_target("host"), l2_bytes=12345)
        patch.setattr("packager.target.names.host_target", lambda: other)
        assert would_build()
    versions = provenance._versions() | {"llvmlite": "99"}
    monkeypatch.setattr("packager.emit.provenance._versions", lambda: versions)
    assert would_build()


def test_an_edited_compiler_builds_again(moved, tmp_path):
    for part in ("packager", "runtime_c", "templates"):
        shutil.copytree(ROOT / part, tmp_path / part)
    script = """
        import sys, types
        from pathlib import Path
        import packager
        from packager.emit.provenance import compiler_digest
        sys.modules["packager.pipeline"] = types.SimpleNamespace(compile_model=lambda *_: None)
        for name in ("", "packager/topi/generic.py", "runtime_c/pool.c", "templates/model.h.in"):
            if name:
                content = Path("..", name).read_bytes()
                Path("..", name).write_bytes(content + b" ")
            compiler_digest.cache_clear()
            print(packager.build("m.onnx", "out", dim={"n": 2}, tuning_log="a.log"))
            if name:
                Path("..", name).write_bytes(content)
    """
    printed = run_python(script, cwd=moved, env={"PYTHONPATH": str(tmp_path)})
    assert printed.split() == ["False", "True", "True", "True"]


def test_a_file_that_changes_during_a_build_is_not_trusted_later(moved):
    def meddle(stage, *_):
        if stage == "importing":
            save(moved / "m.onnx", weight=5)

    packager.build(moved / "m.onnx", moved / "out", progress=meddle, **FLAGS)
    assert result(moved / "out") == 6
    save(moved / "m.onnx")
    assert packager.build(moved / "m.onnx", moved / "out", **FLAGS)
    assert result(moved / "out") == 2


def test_a_model_from_memory_or_from_a_pipe(moved):
    shutil.rmtree(moved / "out")
    model = onnx.load(moved / "m.onnx")
    assert [packager.build(model, moved / "out", **FLAGS) for _ in range(2)] == [True, False]
    os.mkfifo(moved / "pipe")
    for weight in (2, 3):
        content = onnx.load(save(moved / "m.onnx", weight)).SerializeToString()
        threading.Thread(target=(moved / "pipe").write_bytes, args=[content], daemon=True).start()
        packager.build(moved / "pipe", moved / "out", name="model", dim={"n": [1, 2]})
        assert result(moved / "out") == weight + 1


def test_a_kept_file_of_the_users_is_replaced_once_it_has_gone(moved):
    (moved / "out/m.hpp").write_text("// mine")
    build = lambda: packager.build(moved / "m.onnx", moved / "out", **options(moved))
    assert [build(), build()] == [True, False]
    (moved / "out/m.hpp").unlink()
    assert build()


LARGE = 32 << 20


@pytest.mark.parametrize("name", ["w.data", "out/params.bin"])
def test_a_large_file_that_is_edited_through_a_memory_map_is_built_again(tmp_path, name):
    """Only the first write to a mapped page moves the file's times."""
    size = LARGE // 4
    model = parse("g (int64[1] at) => (float[1] y) { y = Gather(w, at) }")
    model.graph.initializer.append(numpy_helper.from_array(np.ones(size, np.float32), "w"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="w.data")
    build = lambda: packager.build(tmp_path / "m.onnx", tmp_path / "out", opt_level=0)
    assert build()
    mapped = np.memmap(tmp_path / name, np.float32, "r+")
    mapped[-1] = 1
    threading.Event().wait(0.05)  # longer than a tick of the file system's clock
    assert not build()
    mapped[-1] = 7
    assert build()
    with packager.load(tmp_path / "out", 1) as loaded:
        assert loaded.run({"at": np.int64([size - 1])})["y"] == (7 if name == "w.data" else 1)
    graph = read_manifest(tmp_path / "out")
    assert graph["build"]["model"]["data_files"] == {"w.data": sha256(tmp_path / "w.data")}
    assert graph["files"]["params.bin"] == sha256(tmp_path / "out/params.bin")


def test_the_slow_hash_reads_a_large_content_once_wherever_it_is(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "first").write_bytes(bytes(LARGE) + b"1")
    expected = sha256(tmp_path / "first")
    assert digests.file_digest(tmp_path / "first") == expected
    monkeypatch.setattr(digests, "hashlib", spy := mock.Mock())
    assert digests.file_digest(Path(shutil.copy(tmp_path / "first", tmp_path / "copy"))) == expected
    assert not spy.sha256().update.called


@pytest.mark.slow
def test_parallel_builds_give_the_same_bytes(original, moved, tmp_path):
    """Two into one folder, and one on a single core, with other spellings of every path."""
    env = os.environ | {"TZ": "UTC-9", "LC_ALL": "C"}
    command = [sys.executable, "-m", "packager", "build", "m.onnx", "--dim=n=2"]

    def start(output, **more):
        flags = ["--tuning-records", "./a.log", "-o", output]
        return subprocess.Popen([*command, *flags], cwd=moved, env=env, umask=0o077, **more)

    one_core = lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    builds = [start("o n e"), start(moved / "o n e"), start("../t w o", preexec_fn=one_core)]
    assert [build.wait() for build in builds] == [0, 0, 0]
    assert contents(moved / "o n e") == contents(tmp_path / "t w o") == contents(original / "out")


@pytest.mark.slow
def test_another_user_with_a_read_only_home_and_no_network_gets_the_same_bytes(original, moved):
    apart = ["unshare", "--user", "--map-user=4321", "--map-group=4321", "--net"]
    if not shutil.which("unshare") or subprocess.run([*apart, "true"]).returncode:
        pytest.skip("needs user namespaces")
    (moved / "home").mkdir(mode=0o555)
    (moved / "t m p").mkdir()
    env = {"HOME": moved / "home", "TMPDIR": moved / "t m p", "PYTHONPATH": ROOT}
    flags = ["build", "m.onnx", "-o", "new", "--dim=n=2", "--tuning-log=a.log"]
    command = [*apart, sys.executable, "-m", "packager", *flags]
    builds = [subprocess.Popen(command, cwd=moved, env=env) for _ in range(2)]  # on a cold cache
    assert [build.wait() for build in builds] == [0, 0]
    assert contents(moved / "new") == contents(original / "out")
    assert not any((moved / "home").iterdir())


def test_a_load_during_a_build_gets_the_new_bundle(original, moved, monkeypatch):
    """Here it starts when all but graph.json have been replaced."""
    results, rename = [], Path.replace
    loader = threading.Thread(target=lambda: results.append(result(moved / "out")))

    def replace_slowly(path, target):
        if target.name == "graph.json":
            loader.start()
            loader.join(0.1)
        return rename(path, target)

    monkeypatch.setattr(Path, "replace", replace_slowly)
    packager.build(save(moved / "m.onnx", addend=7), moved / "out", **FLAGS)
    loader.join()
    assert results == [8]


def test_the_example(tmp_path):
    out, model = tmp_path / "a release", save(tmp_path / "a model/m.onnx")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def release(*flags):
        command = [ROOT / "examples/build_pipeline/release.sh", model, out, *flags]
        return subprocess.run(command, env=env, capture_output=True, text=True)

    first = release("--dim", "n=2")
    assert first.stdout.startswith(sha256(out / "bundle.tar")), first.stderr
    assert json.loads((out / "verify.json").read_text())["matches"]
    assert "Memory plan" in (out / "report.html").read_text()
    subprocess.run(["tar", "-xf", out / "bundle.tar", "-C", tmp_path], check=True)
    assert result(tmp_path / "bundle") == 2
    assert release("--dim", "absent=1").returncode == 1
    assert not (out / "bundle.tar").exists()
