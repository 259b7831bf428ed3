"""What a Dask worker does for `ClusterRunner`. Requests and replies travel pickled."""

from __future__ import annotations

import atexit
import pickle
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from packager.backends import Backend, backend_of
from packager.errors import PackagerError
from packager.tune.measure.budget import Deadline, OutOfTimeError
from packager.tune.measure.local import LocalRunner, Machine
from packager.tune.measure.runner import Job, Outcome, Race, RunError

_one_at_a_time = threading.Lock()  # even with several tuners, on a worker with several threads


@dataclass(frozen=True)
class Request:
    function: Callable[..., object]  # one of this module's
    arguments: tuple[object, ...] = ()


def serve(request: bytes) -> bytes:
    call: Request = pickle.loads(request)
    with _one_at_a_time:
        try:
            return pickle.dumps((call.function(*call.arguments), None))
        except (PackagerError, RunError, OutOfTimeError) as error:
            return pickle.dumps((None, error))
        except (OSError, MemoryError) as error:
            message = f"a worker failed: {error!r}\n  see that it has memory and temporary space"
            return pickle.dumps((None, PackagerError(message)))


@cache
def _runner(backend: Backend) -> LocalRunner:
    runner = LocalRunner(backend)
    atexit.register(runner.close)
    return runner


def describe(backend: Backend) -> Machine:
    return _runner(backend).machine


def measure(job: Job) -> list[Outcome]:
    with closing(_runner(backend_of(job.problem.target)).measure([job])) as outcomes:
        return [outcome for _, outcome in outcomes]


def race(
    untuned: Mapping[str, bytes],
    tuned: Mapping[str, bytes],
    threads: int,
    backend: Backend,
    seconds: float,
) -> Race:
    deadline = Deadline(time.monotonic() + seconds)
    with tempfile.TemporaryDirectory(prefix="packager-tune-") as parent:
        folders = Path(parent, "untuned"), Path(parent, "tuned")
        for folder, files in zip(folders, (untuned, tuned), strict=True):
            folder.mkdir()
            for name, content in files.items():
                (folder / name).write_bytes(content)
        return _runner(backend).race(*folders, threads, deadline)
