"""Finding Packager and its bundles from CMake, and installing models with an app."""

import shutil
import subprocess

import onnx
import pytest
from handmade import C_FILES
from small_model import small_model
from test_cmake import packager_dir
from toolchains import cmake, cmake_build, gnu, output_of

import packager

APP = f'add_executable(app "{C_FILES}/two_models.c")'
INSTALL_APP = (
    'set_property(TARGET app PROPERTY INSTALL_RPATH "$ORIGIN/../lib")\ninstall(TARGETS app)'
)


def write_project(folder, *lines, languages="C"):
    heading = "cmake_minimum_required(VERSION 3.20)", f"project(app {languages})"
    (folder / "CMakeLists.txt").write_text("\n".join([*heading, *lines, ""]))


def installed_files(folder, *settings):
    """Of an app that runs from a moved prefix, once its build is gone."""
    cmake_build(folder, folder / "build", *settings)
    result = cmake("--install", folder / "build", "--prefix", folder / "staged")
    assert result.returncode == 0, result.stderr
    shutil.rmtree(folder / "build")
    shutil.rmtree(folder / "bundles", ignore_errors=True)
    prefix = (folder / "staged").rename(folder / "my prefix")
    assert output_of(prefix / "bin/app").split() == ["3", "4"]
    return {str(path.relative_to(prefix)) for path in prefix.glob("*/*")} - {"bin/app"}


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundles")
    for name, factor in (("net", 3), ("other", 4)):
        packager.build(small_model(factor), folder / name, name=name, static=True)
    return folder


SHARED = {"lib/libnet.so", "lib/net.params.bin", "lib/libother.so", "lib/other.params.bin"}
STATIC = {"bin/net.params.bin", "bin/other.params.bin"}


@pytest.mark.parametrize(
    ("targets", "files"), [("net::net other::other", SHARED), ("net::static other::static", STATIC)]
)
def test_ready_built_bundles_install_side_by_side(bundles, tmp_path, targets, files):
    shutil.copytree(bundles, tmp_path / "bundles")
    write_project(
        tmp_path,
        *(f"find_package({name} REQUIRED PATHS bundles/{name})" for name in ("net", "other")),
        APP,
        f"target_link_libraries(app {targets})",
        INSTALL_APP,
        *(f"packager_install_model({target})" for target in targets.split()),
    )
    assert installed_files(tmp_path) == files


@pytest.mark.slow
@pytest.mark.parametrize(
    ("net", "other", "files"),
    [
        ("", "", SHARED),
        ("STATIC", "STATIC", STATIC),
        ("STATIC EMBED_PARAMS", "FLAGS --embed-params", {"lib/libother.so"}),
    ],
)
def test_models_built_with_the_app_install_side_by_side(tmp_path, net, other, files):
    onnx.save(small_model(3), tmp_path / "net.onnx")
    onnx.save(small_model(4), tmp_path / "other.onnx")
    write_project(
        tmp_path,
        "find_package(Packager REQUIRED)",
        f"packager_add_model(net MODEL net.onnx {net})",
        f"packager_add_model(other MODEL other.onnx {other})",
        APP,
        "target_link_libraries(app net::net other::other)",
        INSTALL_APP,
        "packager_install_model(net::net)",
        "packager_install_model(other::other)",
    )
    assert installed_files(tmp_path, packager_dir()) == files


def test_a_destination_and_a_component_for_embedded_weights(tmp_path):
    packager.build(small_model(), tmp_path / "net", name="net", embed_params=True)
    (tmp_path / "net/params.bin").unlink()
    rule = "packager_install_model(net::net DESTINATION opt/models COMPONENT models)"
    write_project(tmp_path, "find_package(net REQUIRED PATHS net)", rule, languages="NONE")
    cmake_build(tmp_path, tmp_path / "build")
    result = cmake("--install", tmp_path / "build", "--prefix", tmp_path, "--component", "models")
    assert result.returncode == 0, result.stderr
    assert [path.name for path in (tmp_path / "opt/models").iterdir()] == ["libnet.so"]


def test_installing_what_is_no_model(tmp_path):
    lines = "find_package(Packager REQUIRED)", "packager_install_model(net)"
    write_project(tmp_path, *lines, languages="NONE")
    result = cmake("-S", tmp_path, "-B", tmp_path / "build", packager_dir())
    assert "usage: packager_install_model(TARGET" in result.stderr


def test_versions(tmp_path):
    version = packager.__version__
    met = ["", "0.1", "0.3", version, f"{version} EXACT", "0.3...<99", f"0.3...{version}"]
    unmet = [f"{version}.1", "99", "0.3 EXACT", f"0.3...<{version}", "0.1...0.3"]
    folder = packager_dir().partition("=")[2]
    finds = (
        f'find_package(Packager {request} QUIET PATHS "{folder}" NO_DEFAULT_PATH)\n'
        f'message(STATUS "[{request}] ${{Packager_FOUND}}")'
        for request in (*met, *unmet)
    )
    write_project(tmp_path, *finds, languages="NONE")
    printed = cmake("-S", tmp_path, "-B", tmp_path / "build").stdout
    assert [request for request in (*met, *unmet) if f"[{request}] 1" in printed] == met


@pytest.mark.parametrize("by_prefix", [False, True])
def test_a_cross_toolchain_that_searches_only_its_sysroot(tmp_path, by_prefix):
    modes = (f"MODE_{kind} ONLY" for kind in ("PROGRAM", "LIBRARY", "INCLUDE", "PACKAGE"))
    (tmp_path / "toolchain.cmake").write_text(
        "set(CMAKE_SYSTEM_NAME Linux)\nset(CMAKE_SYSTEM_PROCESSOR aarch64)\n"
        f'set(CMAKE_FIND_ROOT_PATH "{tmp_path}/sysroot")\n'
        + "".join(f"set(CMAKE_FIND_ROOT_PATH_{mode})\n" for mode in modes)
    )
    find, setting = "find_package(Packager 0.3 REQUIRED)", packager_dir()
    if by_prefix:
        shutil.copytree(setting.partition("=")[2], tmp_path / "host/share/cmake/Packager")
        find = "find_package(Packager 0.3 REQUIRED NO_CMAKE_FIND_ROOT_PATH)"
        setting = f"-DCMAKE_PREFIX_PATH={tmp_path}/host"
    write_project(tmp_path, find, "packager_add_model(net MODEL net.onnx)", languages="NONE")
    cross = (
        "--toolchain",
        tmp_path / "toolchain.cmake",
        f"-DCMAKE_MAKE_PROGRAM={shutil.which('make')}",
    )
    result = cmake("-S", tmp_path, "-B", tmp_path / "build", setting, *cross)
    assert result.returncode == 0, result.stderr
    assert "--target aarch64" in next(tmp_path.rglob("net_bundle.dir/build.make")).read_text()


def test_the_static_pc_files_link_through_pkg_check_modules(bundles, tmp_path):
    gnu("pkg-config")
    ways = {"a": "PkgConfig::M", "b": "${M_LINK_LIBRARIES}", "c": "${M_LDFLAGS}"}
    write_project(
        tmp_path,
        f'set(ENV{{PKG_CONFIG_PATH}} "{bundles}/net:{bundles}/other")',
        "find_package(PkgConfig REQUIRED)",
        "pkg_check_modules(M REQUIRED IMPORTED_TARGET net-static other-static)",
        "include_directories(${M_INCLUDE_DIRS})",
        *(
            f"{APP.replace('(app', f'({app}')}\ntarget_link_libraries({app} {libraries})"
            for app, libraries in ways.items()
        ),
    )
    cmake_build(tmp_path, tmp_path / "build")
    shutil.copy(bundles / "net/params.bin", tmp_path / "build")
    for app in ways:
        program = tmp_path / "build" / app
        assert b"libnet" not in subprocess.check_output(["ldd", program])
        assert output_of(program, bundles / "other/params.bin").split() == ["3", "4"]
