"""Two models of one NAME and the same shapes in an app, and the apps that only look like one."""

import shutil
import subprocess

import numpy as np
import pytest
from command_line import cli
from emulation import qemu
from handmade import C_FILES, zig_cc
from small_model import SHAPE, small_model
from toolchains import STRICT, cmake, gnu, output_of

import packager
from packager.target import resolve_target

PART = C_FILES / "one_of_two.c"
BOTH = "void a(void), b(void); int main(void) { a(); b(); }"
ONLY_B = "void b(void); int main(void) { b(); }"


def build_both(folder, **options):
    """`a` scales by 3, and `b` by 4."""
    for part, factor in (("a", 3), ("b", 4)):
        packager.build(small_model(factor), folder / part, static=True, **options)
    return folder


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    return build_both(tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def embedded(tmp_path_factory):
    return build_both(tmp_path_factory.mktemp("embedded"), embed_params=True)


def gcc(*arguments, **options):
    output_of(gnu("gcc"), "-std=c99", *STRICT, *arguments, **options)


@pytest.fixture
def part(tmp_path):
    """Compiles the function `name` against a bundle's header."""

    def compile_part(name, bundle, *flags):
        output = tmp_path / (f"lib{name}.so" if "-shared" in flags else f"{name}.o")
        kind = () if "-shared" in flags else ("-c",)
        gcc("-fPIC", *kind, f"-DPART={name}", f"-I{bundle}", PART, *flags, "-o", output)
        return output

    return compile_part


@pytest.fixture
def run(tmp_path):
    def link_and_run(main, *flags):
        (tmp_path / "main.c").write_text(main + "\n")
        gcc(tmp_path / "main.c", *flags, "-pthread", "-ldl", "-o", tmp_path / "app")
        return output_of(tmp_path / "app")

    return link_and_run


def shared(*bundles):
    return [f for each in bundles for f in (each / "libmodel.so", f"-Wl,-rpath,{each}")]


def static(*bundles):
    return [each / "libmodel.a" for each in bundles]


def refusals(printed):
    """How many opens were refused. None may have given a result."""
    causes, fixes = (printed.splitlines()[start::2] for start in (0, 1))
    assert all(line.startswith("two models in this program are called model") for line in causes)
    assert all("--name" in line for line in fixes)
    return len(fixes)


def complaint(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode != 0
    return result.stderr


@pytest.mark.parametrize("bundles", ["both", pytest.param("embedded", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("libraries", "flags"),
    [
        (shared, ()),
        (shared, ("-no-pie", "-Wl,--as-needed")),
        (static, ("-Wl,--gc-sections",)),
        (static, ("-static",)),
    ],
)
def test_two_source_files(request, part, run, bundles, libraries, flags):
    a, b = (request.getfixturevalue(bundles) / name for name in "ab")
    objects = part("a", a, "-O2", "-ffunction-sections"), part("b", b, "-O2", "-flto")
    assert refusals(run(BOTH, *flags, *objects, *libraries(a, b))) == 2
    assert refusals(run(ONLY_B, *flags, *objects, *libraries(a, b))) == 1


@pytest.mark.parametrize("libraries", [shared, static])
def test_two_shared_objects_with_a_model_each(embedded, part, run, libraries):
    objects = [part(n, embedded / n, "-shared", *libraries(embedded / n)) for n in "ab"]
    assert refusals(run(BOTH, *objects)) == 2


def plugins(*objects):
    calls = "".join(
        f'(__extension__(void (*)(void)) dlsym(dlopen("{each}", RTLD_NOW), "{each.stem[3:]}"))();'
        for each in objects
    )
    return f"#include <dlfcn.h>\nint main(void) {{ {calls} }}"


def test_a_plugin_that_would_get_the_first_plugins_library(both, part, run):
    objects = [part(n, both / n, "-shared", *shared(both / n)) for n in "ab"]
    first, rest = run(plugins(*objects)).split("\n", 1)
    assert (first, refusals(rest)) == ("3", 1)


def test_shared_objects_that_keep_their_archives_apart_work(embedded, part, run):
    def objects(*flags):
        return [part(n, embedded / n, "-shared", *static(embedded / n), *flags) for n in "ab"]

    assert run(plugins(*objects())) == "3\n4\n"
    assert run(BOTH, *objects("-Wl,--exclude-libs,ALL")) == "3\n4\n"


def test_archives_that_are_linked_whole(both, tmp_path):
    flags = "-Wl,--whole-archive", *static(both / "a", both / "b"), "-Wl,--no-whole-archive"
    assert "--name" in complaint(gnu("gcc"), "-shared", *flags, "-o", tmp_path / "app.so")


@pytest.mark.parametrize("suffixes", [("h", "h"), ("hpp", "hpp"), ("hpp", "h")], ids=" ".join)
def test_one_source_file(both, suffixes):
    source = "".join(f'#include "{n}/model.{end}"\n' for n, end in zip("ab", suffixes, strict=True))
    command = gnu("g++"), "-std=c++17", "-E", "-I", both, "-xc++", "-"
    assert "its own --name" in complaint(*command, input=source)


def test_two_copies_of_one_header_are_one_model(both, part, run, tmp_path):
    copy = shutil.copytree(both / "a", tmp_path / "copy")
    objects = part("a", both / "a"), part("b", copy, "-include", both / "a/model.h")
    assert run(BOTH, *objects, *shared(both / "a", copy)) == "3\n3\n"


def test_a_global_object_of_c_plus_plus_is_refused_too(both, part, tmp_path):
    (tmp_path / "app.cpp").write_text("""
        #include <cstdio>
        #include "model.hpp"
        static int opened = [] {
            try { packager::models::model(); } catch (packager::Error &e) { puts(e.what()); }
            return 0;
        }();
        int main() { return opened; }
    """)
    files = tmp_path / "app.cpp", part("a", both / "a"), *shared(both / "a", both / "b")
    output_of(gnu("g++"), "-std=c++17", *STRICT, "-I", both / "b", *files, "-o", tmp_path / "app")
    assert refusals(output_of(tmp_path / "app")) == 1


@pytest.mark.slow
def test_for_a_gpu(driver, part, run, tmp_path):
    a, b = build_both(tmp_path, target="cuda") / "a", tmp_path / "b"
    for libraries in (shared, static):
        assert refusals(run(BOTH, part("a", a), part("b", b), *libraries(a, b))) == 2
    assert run(ONLY_B, part("b", a), *shared(b)) == "4\n"


@pytest.mark.slow
@pytest.mark.parametrize("target", ["aarch64", "armv7"])
def test_with_clang_on_arm(tmp_path, target):
    resolved, folder = resolve_target(target), build_both(tmp_path, target=target)
    triple = "-target", resolved.link_triple
    for n in "ab":
        zig_cc(
            *triple, *STRICT, f"-DPART={n}", "-I", folder / n, "-c", PART, "-o", f"{folder / n}.o"
        )
    (folder / "main.c").write_text(BOTH)
    files = folder / "main.c", folder / "a.o", folder / "b.o"
    for libraries in (shared, static):
        zig_cc(*triple, *files, *libraries(folder / "a", folder / "b"), "-o", folder / "app")
        assert refusals(output_of(*qemu(resolved.architecture), folder / "app")) == 2


def configure(folder, *lines):
    header = "cmake_minimum_required(VERSION 3.20)", "project(app NONE)"
    (folder / "CMakeLists.txt").write_text("\n".join((*header, *lines)))
    package = f"-DPackager_DIR={cli('--cmake-dir').out.strip()}"
    result = cmake("-S", folder, "-B", folder / "build", package)
    return result.returncode, " ".join(result.stderr.split())


@pytest.mark.parametrize("order", ["a b", "a add", "add a", "add add", "a copy"])
def test_cmake(both, tmp_path, order):
    folders = {
        "a": both / "a",
        "b": both / "b",
        "copy": shutil.copytree(both / "a", tmp_path / "c"),
    }
    calls = {n: f'set(model_DIR "{path}")\nfind_package(model)' for n, path in folders.items()}
    calls["add"] = "find_package(Packager REQUIRED)\npackager_add_model(model MODEL model.onnx)"
    status, said = configure(tmp_path, *map(calls.get, order.split()))
    assert (status, "--name" in said) == ((0, False) if order == "a copy" else (1, True)), said


def test_a_retrained_model_is_swapped_in_without_a_new_build(both, part, run, tmp_path):
    installed = shutil.copytree(both / "a", tmp_path / "installed")
    objects = part("a", installed), part("b", installed)
    assert run(BOTH, *objects, *shared(installed)) == "3\n3\n"
    for name in ("libmodel.so", "params.bin"):
        shutil.copy(both / "b" / name, installed)
    assert output_of(tmp_path / "app") == "4\n4\n"


def test_libraries_that_are_opened_by_path_stay_apart(both, part, run):
    a, b = both / "a", both / "b"
    loads_a, loads_b = (f'-DLIBRARY="{each}/libmodel.so"' for each in (a, b))
    assert run(BOTH, part("a", a, loads_a), part("b", b, loads_b)) == "3\n4\n"
    objects = part("a", a), part("b", b, loads_b, "-DPACKAGER_SKIP_NAME_CHECK")
    assert run(BOTH, *objects, *shared(a)) == "3\n4\n"
    feed = {"x": np.ones(SHAPE, np.float32), "bias": np.zeros(5, np.float32)}
    with packager.load(a) as first, packager.load(b) as second:
        assert [each.run(feed)["scaled"].flat[0] for each in (first, second)] == [3, 4]
