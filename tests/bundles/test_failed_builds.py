"""A build that is killed or runs out of disk loses nothing, and does not harm the next."""

import ctypes
import os
import random
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from handmade import TARGET, adding_plan
from onnx_text import parse
from toolchains import gnu, output_of
from watching import contents

import packager
from packager.emit.bundle import write_bundle
from packager.emit.cache import cache_entry
from packager.emit.zig import zig_version

ALL_FORMS = {"static": True, "wheel": True, "embed_params": True}
SHIPPED = {"static": True, "wheel": True}


def adding(addend):
    weights = ", ".join(str(addend + n) for n in range(4))
    return parse(f"g (float[4] x) => (float[4] y) <float[4] w = {{{weights}}}> {{ y = Add(x, w) }}")


def result_in_python(folder):
    """The addend, or None if the bundle is refused."""
    try:
        with packager.load(folder, 1) as model:
            return model.run({"x": np.zeros(4, np.float32)})["y"][0]
    except packager.PackagerError as error:
        assert "build" in str(error)
        return None


class Tensor(ctypes.Structure):
    _fields_ = (
        *(("data", ctypes.c_void_p), ("dtype", ctypes.c_int32), ("ndim", ctypes.c_int32)),
        *(("shape", ctypes.c_void_p), ("device", ctypes.c_int32)),
    )


def result_in_c(path):
    """The same from a library or an archive, with the params that NAME_open finds by itself."""
    name = path.stem.removeprefix("lib")
    with tempfile.NamedTemporaryFile(dir=path.parent) as copy:
        if path.suffix == ".a":
            whole = ("-Wl,--whole-archive", path, "-Wl,--no-whole-archive")
            output_of(gnu("gcc"), "-shared", *whole, "-pthread", "-o", copy.name)
        else:
            shutil.copyfile(path, copy.name)
        library, model = ctypes.CDLL(copy.name), ctypes.c_void_p()
    if library[f"{name}_open"](None, None, ctypes.byref(model)):
        return None
    shape, (x, y), one = np.int64([4]), np.zeros((2, 4), np.float32), ctypes.c_size_t(1)
    tensors = [ctypes.byref(Tensor(each.ctypes.data, 1, 1, shape.ctypes.data)) for each in (x, y)]
    assert library[f"{name}_run"](model, tensors[0], one, tensors[1], one) == 0
    library[f"{name}_close"](model)
    return y[0]


def states_during(build, folder):
    """A copy of the folder before each rename and removal in it: what a kill there would leave."""
    states = []

    def watched(call):
        def copy_first(*paths, **options):
            if Path(paths[-1]).parent == folder:
                states.append(shutil.copytree(folder, folder.with_name(f"state{len(states)}")))
            return call(*paths, **options)

        return copy_first

    with mock.patch.multiple(
        os, **{n: watched(getattr(os, n)) for n in ("replace", "unlink", "rmdir")}
    ):
        build(folder)
    return states


@pytest.mark.parametrize(
    ("before", "after", "stride"),
    [
        ({"name": "old", "static": True}, {"name": "next", **SHIPPED}, 6),
        *(
            pytest.param(
                {"name": "old", **before}, {"name": name, **after}, 1, marks=pytest.mark.slow
            )
            for before, after in (({}, SHIPPED), (SHIPPED, ALL_FORMS), (ALL_FORMS, {}))
            for name in ("old", "next")
        ),
    ],
)
def test_a_kill_among_the_renames_is_refused_and_repaired(tmp_path, before, after, stride):
    is_renamed = before["name"] != after["name"]

    def build_old(folder):
        packager.build(adding(1), folder, force=is_renamed, **before)

    def build_new(folder):
        packager.build(adding(2), folder, force=is_renamed, **after)

    out = tmp_path / "out"
    build_old(out)
    old = contents(out)
    states = states_during(build_new, out)
    results = list(map(result_in_python, states))
    assert results == sorted(results, key=[1, None, 2].index)
    assert (results[0], None in results, results[-1]) == (1, True, 2)
    for state in states:
        for path in {*state.glob("lib*")} - {*state.glob("lib*-static.a")}:  # a linker script
            is_old = path.read_bytes() == old.get(path.name)
            has_old_params = (state / "params.bin").read_bytes() == old["params.bin"]
            works = (before if is_old else after).get("embed_params") or is_old == has_old_params
            assert result_in_c(path) == ((1 if is_old else 2) if works else None)
    for state in states[1::stride]:
        for build, whole in ((build_old, old), (build_new, contents(out))):
            build(repaired := shutil.copytree(state, tmp_path / "repaired"))
            assert contents(repaired) == whole
            shutil.rmtree(repaired)


def test_a_first_build_that_is_killed_is_refused_and_repaired(tmp_path):
    states = states_during(lambda out: write_bundle(adding_plan(size=4), out), tmp_path / "out")
    assert list(map(result_in_python, states)) == [None] * (len(states) - 1) + [2]
    for state in states[1::3]:
        write_bundle(adding_plan(3, "other", size=4), state, may_replace_other=True)
        assert result_in_python(state) == 6
        assert not list(state.glob("*net*")) + list(state.glob(".*"))


@pytest.mark.parametrize("is_done", [False, True])
def test_ctrl_c_among_the_renames_leaves_the_new_bundle(tmp_path, monkeypatch, is_done):
    write_bundle(adding_plan(name="old", size=4), tmp_path)
    rename = os.replace

    def interrupt_once(source, target):
        if Path(target).name != "params.bin":
            return rename(source, target)
        monkeypatch.undo()
        if is_done:
            rename(source, target)
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        write_bundle(adding_plan(2, size=4), tmp_path, may_replace_other=True)
    assert result_in_python(tmp_path) == 4
    assert not list(tmp_path.glob("*old*")) + list(tmp_path.glob(".*"))


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """A cache with a link to the linker's usual entry, and the bundle that a sound one gives."""
    write_bundle(adding_plan(), tmp_path / "right")
    stubs = cache_entry(f"zig-{zig_version()}-{TARGET.link_triple}", tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (link := tmp_path / "cache/aot-packager" / stubs.name).parent.mkdir(parents=True)
    link.symlink_to(stubs)
    return link


def assert_builds_right(tmp_path):
    write_bundle(adding_plan(), tmp_path / "out")
    assert contents(tmp_path / "out") == contents(tmp_path / "right")


HARMS = {
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: os.truncate(path, 0),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "removed": Path.unlink,
}


def test_a_damaged_runtime_in_the_cache_is_compiled_again(own_cache, tmp_path):
    assert_builds_right(tmp_path)
    [entry] = own_cache.parent.glob("runtime-*/*")
    whole = entry.read_bytes()
    entry.write_bytes(whole.replace(b"PKGRPARM", b"PKGRPARK").replace(b"mixed", b"fixed"))
    assert entry.read_bytes() != whole
    assert_builds_right(tmp_path)
    assert entry.read_bytes() == whole


@pytest.mark.slow
@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("files", ["o/*/*", "[hz]/*"])
def test_a_damaged_cache_of_the_linker_changes_no_byte(own_cache, tmp_path, files, harm):
    shared = own_cache.readlink()
    own_cache.unlink()
    with suppress(shutil.Error):  # another test's temporary file may go meanwhile
        shutil.copytree(shared, own_cache)
    for path in filter(Path.is_file, own_cache.glob(files)):
        HARMS[harm](path)
    assert_builds_right(tmp_path)


def build_on_small_disk(disk, kilobytes, *arguments, **environment):
    """The command, with a disk of that size of its own in the folder `disk`."""
    mount = f'mount -t tmpfs -o size={kilobytes}k none "$0" && "$@"'
    inside = ["unshare", "-rm", "sh", "-c", mount, disk]
    if (
        not shutil.which("unshare")
        or subprocess.run([*inside, "true"], capture_output=True).returncode
    ):
        pytest.skip("this user may not mount a disk")
    return subprocess.run(
        [*inside, *arguments], env=os.environ | environment, capture_output=True, text=True
    )


@pytest.mark.slow
@pytest.mark.parametrize("full", ["output", "TMPDIR", "XDG_CACHE_HOME"])
def test_a_full_disk_leaves_the_old_bundle_or_the_new(tmp_path, full):
    onnx.save(adding(2), tmp_path / "net.onnx")
    packager.build(adding(1), tmp_path / "old", name="net")
    packager.build(tmp_path / "net.onnx", tmp_path / "new", **ALL_FORMS)
    (disk := tmp_path / "disk").mkdir()
    script = """
        old=$1 out=$2 copy=$3; shift 3
        cp -r "$old" "$out" && "$@" -o "$out"; status=$?
        cp -r "$out" "$copy"; exit $status
    """
    build = [sys.executable, "-m", "packager", "build", tmp_path / "net.onnx"]
    build += ["--static", "--wheel", "--embed-params"]
    sizes = {
        "output": [*sorted(random.Random(0).sample(range(100, 360), 5)), 1000],
        "TMPDIR": [4, 16, 60, 100, 150, 250, 20_000],
        "XDG_CACHE_HOME": [4, 20_000],
    }
    statuses = []
    for size in sizes[full]:
        out, left = (
            (disk if full == "output" else tmp_path) / f"out{size}",
            tmp_path / f"left{size}",
        )
        command = ("sh", "-c", script, "sh", tmp_path / "old", out, left, *build)
        ending = build_on_small_disk(disk, size, *command, **{full: str(disk)})
        statuses.append(ending.returncode)
        assert "Traceback" not in ending.stderr
        assert contents(left) == contents(tmp_path / ("old" if ending.returncode else "new"))
        if ending.returncode:
            assert ("free some space" if full == "output" else "TMPDIR") in ending.stderr
    assert set(statuses) == ({0} if full == "XDG_CACHE_HOME" else {0, 1})
