"""Preloaded by the tests' Dask workers. Files in one folder steer them, and record what they do."""

import os
import signal
from dataclasses import replace
from pathlib import Path

from packager.tune.measure import cluster_worker


def dask_setup(worker):
    folder = Path(os.environ["SPY_FOLDER"])
    describe, measure = cluster_worker.describe, cluster_worker.measure

    def note(event):
        with (folder / "events").open("a") as file:
            print(event, worker.name, file=file)

    def describe_as_told(backend):
        machine = describe(backend)
        if (folder / f"old-{worker.name}").exists():
            return replace(machine, features=frozenset())
        if (folder / "apart").exists():
            return replace(machine, identity=worker.name)
        return machine

    def measure_and_note(job):
        note("start")
        if (folder / f"kill-{worker.name}").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        outcomes = measure(job)
        note("end")
        return outcomes

    cluster_worker.describe, cluster_worker.measure = describe_as_told, measure_and_note
