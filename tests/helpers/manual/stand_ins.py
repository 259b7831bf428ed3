"""What takes the place of the reader's other machines and programs, and what is not run."""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys

import emulation
import gpu
from debian import installed, unpacked
from paths import HELPERS, ROOT
from sshd import running_board
from toolchains import BIN, gnu

from manual.pages import text_of

# Run only by the test of a fresh clone. The others have the environment of the tests.
INSTALLING = r'python3 -m venv \.venv|pip install "\.\[verify\]"'
NOT_RUN = {
    r'pip install "\.\[tune': "the tests have the tuner, and pycuda needs the CUDA toolkit",
    r"pip install (pillow|huggingface_hub)": "the tests have what the programs that they run need",
    r"pip install 'tokenizers": "the tests have it",
    r"sudo apt |python3 -m venv --system-site-packages|env/bin/pip ": "for an ARMv7 board",
    r"python export\.py": "needs torch",
    r"python3 -m venv exporter|exporter/bin/": "needs torch",
    r"(\.venv/bin/)?python -m benchmarks\.": "long benchmarks of exported models",
}
# The CUDA page leaves it to its reader to make these.
PYTHON_NAMES = {
    "docs/cuda.md": """if True:
        import numpy, gpu
        image, driver = numpy.ones((1, 3, 8, 8), numpy.float32), gpu.Driver()
        gpu_image, gpu_scores = driver.upload(image), driver.empty((1, 4, 8, 8))
    """
}
_PROGRAMS = {  # and Debian's packages of each
    "pkg-config": ("pkgconf", "pkgconf-bin", "libpkgconf3"),
    "jq": ("jq",),
    "curl": ("curl",),
    "openssl": ("openssl",),
}


def is_not_run(command):
    return any(re.match(pattern, command) for pattern in NOT_RUN)


def installation(page, prefix):
    """The environment of a reader who has installed Packager, but whose pip changes `prefix`."""
    text, programs = text_of(page), prefix / "bin"
    programs.mkdir(parents=True)
    (prefix / "share/cmake").mkdir(parents=True)
    (prefix / "share/cmake/Packager").symlink_to(ROOT / "templates/cmake")
    environment = os.environ | {"PATH": f"{programs}:{BIN}:{os.environ['PATH']}", "MAKEFLAGS": ""}
    search_path = [prefix / "site", ROOT]
    if "--target t4" in text:
        environment["LD_LIBRARY_PATH"] = gpu.library_path()
        search_path += [HELPERS, HELPERS / "small_pycuda"]
    environment["PYTHONPATH"] = os.pathsep.join(map(str, search_path))
    environment["no_proxy"] = ",".join(filter(None, ("127.0.0.1", os.environ.get("no_proxy"))))
    pip = f"{shlex.quote(sys.executable)} -m pip"
    into = f"--no-index --no-deps --no-compile --target {shlex.quote(str(prefix / 'site'))}"
    _write_program(programs / "pip", f'{pip} "$@" {into}')
    if re.search(r"(?m)^(cc|c\+\+|cmake) ", text):
        gnu("gcc"), gnu("g++")
    for name in _PROGRAMS:
        if re.search(rf"(?m)(^|=out ){name} ", text):
            _write_program(programs / name, f'{_program(name)} "$@"')
    return environment


def _write_program(path, line):
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)


def _program(name):
    """Shell words that run it, fetched if this machine lacks it."""
    if path := installed(shutil.which(name)):
        return shlex.quote(str(path))
    root = unpacked(*_PROGRAMS[name])
    libraries = ":".join({str(path.parent) for path in root.rglob("lib*.so*")})
    return shlex.join(["env", f"LD_LIBRARY_PATH={libraries}", str(root / "usr/bin" / name)])


def other_machines(page, folder, environment, cleanup):
    """Starts what the page needs. Returns the words to replace in its commands, in order."""
    text, words = text_of(page), {}
    if "qemu-aarch64-static" in text:
        words["qemu-aarch64-static -L /usr/aarch64-linux-gnu"] = emulation.runner("aarch64")
    if "qemu-x86_64-static" in text:
        words["qemu-x86_64-static"] = emulation.runner("x86_64")
    if "--ssh pi@board" in text:
        board = cleanup.enter_context(running_board())
        environment["PATH"] = f"{board.client}:{environment['PATH']}"
        shutil.copytree(emulation.sysroot("aarch64") / "lib", board.home / "arm/lib")
        qemu = shutil.copy(emulation.qemu_program("aarch64"), board.home / "arm")
        its_cpu = shlex.join([qemu, "-L", str(board.home / "arm")])
        words["--ssh pi@board"] = f"--ssh pi@board --runner {shlex.quote(its_cpu)}"
    if "dask scheduler" in text:
        port, loopback = _free_port(), "--host 127.0.0.1 --dashboard-address 127.0.0.1:0"
        words["127.0.0.1:8787"] = "127.0.0.1:0"
        words["--host 10.0.0.5"] = f"{loopback} --port {port}"
        words["dask worker"] = f"dask worker {loopback}"
        words["10.0.0.5:8786"] = f"127.0.0.1:{port}"
        _write_certificates(folder)
    if "service.py 8000" in text:
        words["8000"] = str(_free_port())
    return words


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _write_certificates(folder):
    """One that is its own authority."""
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=node -keyout node.key -out node.pem"
    command = f"{_program('openssl')} {request}"
    subprocess.run(command, shell=True, cwd=folder, check=True, capture_output=True)
    shutil.copy(folder / "node.pem", folder / "ca.pem")
