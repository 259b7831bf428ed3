"""Compiles modules in worker processes.

llvmlite serialises threads, and LLVM ends its process on some errors. The workers are plain
subprocesses, so that a program that builds needs no `__main__` guard.
"""

from __future__ import annotations

import marshal
import os
import subprocess
import sys
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Self

from packager.errors import PackagerError
from packager.runtime.system import usable_cores
from packager.support.children import Children, describe_ending
from packager.target import Target

_MAX_WORKERS = 8  # one process writes the IR, and cannot keep more than these busy


@dataclass(frozen=True)
class Compiled:
    object_file: bytes
    assembly: str  # a GPU's PTX; for a CPU, empty unless listings were asked for


class _Worker:
    def __init__(self, children: Children) -> None:
        with ExitStack() as files:
            self._log = files.enter_context(tempfile.TemporaryFile())
            # Not its standard output, to which a start-up hook of the user's Python may print.
            ours, theirs = os.pipe()
            self._replies = files.enter_context(os.fdopen(ours, "rb"))
            with os.fdopen(theirs, "wb"):
                self._process = children.start(
                    [sys.executable, "-P", str(Path(__file__).with_name("worker.py")), str(theirs)],
                    stdin=subprocess.PIPE,
                    stdout=self._log,
                    stderr=self._log,
                    pass_fds=[theirs],
                    env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                )
            assert self._process.stdin
            self._requests = files.enter_context(self._process.stdin)
            self._files = files.pop_all()

    def compile(self, text: str, target: Target, listings: bool) -> Compiled:
        # Or LLVM splits vpdpwssd into two instructions, which need another register.
        tuning = ("fast-dpwssd",) if target.architecture == "x86_64" else ()
        features = ",".join(f"+{feature}" for feature in (*target.features, *tuning))
        request = text, target.llvm_triple, target.llvm_cpu, features, listings
        try:
            marshal.dump(request, self._requests)
            self._requests.flush()
            return Compiled(*marshal.load(self._replies))
        except (EOFError, OSError):
            ending = describe_ending(self._process.wait())
            self._log.seek(0)
            said = self._log.read().decode(errors="replace").strip().splitlines()[-4:]
            fix = "if it ran out of memory, free some; otherwise report this with the model"
            raise PackagerError("\n  ".join([f"a compile worker {ending}", *said, fix])) from None

    def close(self) -> None:
        with suppress(OSError):
            self._files.close()


class Compiler:
    """A pool of workers that start as they are needed and end with the `with` block."""

    def __init__(self, target: Target, *, listings: bool = False) -> None:
        self._target, self._listings = target, listings
        self._threads = ThreadPoolExecutor(min(usable_cores(), _MAX_WORKERS))
        self._children = Children()
        self._workers: list[_Worker] = []
        self._idle: SimpleQueue[_Worker] = SimpleQueue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._children.end()
        self._threads.shutdown()
        for worker in self._workers:
            worker.close()

    def submit(self, text: str, target: Target | None = None) -> Future[Compiled]:
        """`target` is for a kernel that needs fewer features than the rest."""
        try:
            return self._threads.submit(self._compile, text, target or self._target)
        except RuntimeError as error:  # there may be no more threads
            raise _cannot_start(error) from None

    def _compile(self, text: str, target: Target) -> Compiled:
        try:
            worker = self._idle.get_nowait()
        except Empty:
            worker = self._new_worker()
        try:
            return worker.compile(text, target, self._listings)
        finally:
            self._idle.put(worker)

    def _new_worker(self) -> _Worker:
        try:
            worker = _Worker(self._children)
        except OSError as error:
            raise _cannot_start(error) from None
        self._workers.append(worker)
        return worker


def _cannot_start(error: Exception) -> PackagerError:
    return PackagerError(
        f"cannot start a compile worker: {error}\n"
        "  free some memory, make room in TMPDIR, or raise the limits on processes and open files"
    )
