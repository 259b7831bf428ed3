"""Builds pycuda from its source into build/tools, with no CUDA toolkit. It takes two minutes."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import cuda_driver
import pytest
from debian import TOOLS
from filelock import FileLock
from handmade import zig_cc

RELEASE = "pycuda==2026.1"
_PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
# The wheel with cuda.h lacks this header.
_PROFILER_HEADER = """extern "C" {
CUresult cuProfilerInitialize(const char *, const char *, int), cuProfilerStart(), cuProfilerStop();
}
typedef enum { CU_OUT_KEY_VALUE_PAIR, CU_OUT_CSV } CUoutput_mode;
"""
_NOT_SUPPORTED = 801


def built():
    """A folder for sys.path. Without a C++ compiler the test is skipped, as in debian.py."""
    folder = TOOLS / f"{RELEASE.replace('==', '-')}-{sys.implementation.cache_tag}"
    TOOLS.mkdir(parents=True, exist_ok=True)
    with FileLock(TOOLS / "pycuda.lock"):
        if not folder.is_dir():
            if not shutil.which("g++"):
                give_up = pytest.fail if os.environ.get("REQUIRE_TEST_TOOLS") else pytest.skip
                give_up("building pycuda needs g++")
            with tempfile.TemporaryDirectory(dir=TOOLS) as scratch:
                shutil.move(_build(Path(scratch)), folder)
    return folder


def _build(scratch):
    download = ("download", "--no-deps", "--no-binary", "pycuda", "--dest", scratch, RELEASE)
    subprocess.run([*_PIP, *download], check=True)
    shutil.unpack_archive(next(scratch.glob("*.tar.gz")), scratch / "source")
    [source] = (scratch / "source").iterdir()
    package = metadata.distribution("nvidia-cuda-runtime-cu12")
    headers = Path(package.locate_file("nvidia/cuda_runtime/include"))
    (scratch / "cudaProfiler.h").write_text(_PROFILER_HEADER)
    fallback = _fallback_library(scratch, (headers / "cuda.h").read_text() + _PROFILER_HEADER)
    settings = {
        "CUDA_ROOT": str(scratch),
        "CUDA_INC_DIR": [str(headers), str(scratch)],
        "CUDA_ENABLE_CURAND": False,
        "CUDADRV_LIB_DIR": [str(cuda_driver.built()), str(scratch)],
        "CUDADRV_LIBNAME": [f":{cuda_driver.LIBRARY}", f":{fallback.name}"],
        "CXXFLAGS": ["-O0", "-g0", "-w"],
        "LDFLAGS": ["-Wl,-rpath,$ORIGIN/.."],
    }
    (source / "siteconf.py").write_text("".join(f"{k} = {v!r}\n" for k, v in settings.items()))
    subprocess.run([*_PIP, "install", "--target", scratch / "site", source], check=True)
    for shadow in (scratch / "site").glob("numpy*"):
        shutil.rmtree(shadow)
    shutil.move(fallback, scratch / "site")
    return scratch / "site"


def _fallback_library(scratch, header):
    """Python binds all of pycuda's calls at once. This answers those that the stand-in lacks."""
    names = sorted(set(re.findall(r"\bcu[A-Z]\w+", header)))
    source, library = scratch / "fallback.c", scratch / "libfallback.so"
    source.write_text("".join(f"int {n}(void) {{ return {_NOT_SUPPORTED}; }}\n" for n in names))
    zig_cc("-shared", "-fPIC", f"-Wl,-soname,{library.name}", source, "-o", library)
    return library
