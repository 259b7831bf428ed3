"""Child processes that never outlive their work, however this process ends."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

# The leader of a group. Its input ends when this process does, even by SIGKILL.
_GUARD = """
import os, sys
os.read(0, 1)
try:
    import shutil, signal
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.killpg(0, signal.SIGTERM)
    for folder in sys.argv[1:]:
        shutil.rmtree(folder, ignore_errors=True)
finally:
    os.killpg(0, 9)
"""


class Children:
    """A process group, so that the children's own children end too. It has no terminal.

    `folder` is their temporary one, which is removed should this process be killed.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self._folders = [folder] if folder else []
        self._guard: subprocess.Popen[bytes] | None = None
        self._started: list[subprocess.Popen[bytes]] = []
        self._lock = threading.Lock()
        self._has_ended = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def start(self, command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        """Takes the options of `subprocess.Popen`. Any thread may call it."""
        with self._lock:
            if self._has_ended:
                raise ChildProcessError("the work has been given up")
            self._guard = self._guard or subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _GUARD, *self._folders],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                process_group=0,
            )
            self._started.append(
                subprocess.Popen(command, process_group=self._guard.pid, **options)
            )
            return self._started[-1]

    def end(self) -> None:
        with self._lock:
            guard, self._guard, self._has_ended = self._guard, None, True
        if guard is None:
            return
        with guard:  # until it is waited for, no other group can have its number
            with suppress(ProcessLookupError, PermissionError):  # macOS, if all have ended
                os.killpg(guard.pid, signal.SIGKILL)
        for process in self._started:
            process.wait()


def describe_ending(status: int) -> str:
    """For a `returncode`, in words that follow the name of the process."""
    if status >= 0:
        return f"failed with status {status}"
    return f"was ended by signal {-status} ({signal.strsignal(-status)})"
