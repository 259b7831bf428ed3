"""Compiles candidates on this machine, and runs them where `--runner` and `--ssh` say."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from packager.errors import PackagerError
from packager.remote.abi import Abi
from packager.remote.connection import CrashError
from packager.remote.driver import Driver
from packager.remote.model import RemoteModel
from packager.remote.site import RemoteSite
from packager.runtime.system import usable_cores
from packager.support.notices import logger
from packager.target import Target
from packager.tune.measure.child import Child
from packager.tune.measure.child_runner import ChildRunner
from packager.tune.measure.cpu_bench import CpuBench
from packager.tune.measure.programs import Program
from packager.tune.measure.race import race_bundles
from packager.tune.measure.remote_harness import RemoteHarness
from packager.tune.measure.runner import KernelConfig, Problem, Race, RunError
from packager.tune.records import Status

_ASK_SECONDS = 120


class _RemoteBench(CpuBench):
    """It keeps one connection, until a candidate fails and its child process is replaced."""

    def __init__(self, site: RemoteSite, abi: Abi) -> None:
        self._driver = Driver(site, abi)
        self._remote = RemoteHarness(self._driver)
        super().__init__(self._remote)

    def cpu(self) -> tuple[str, str | None]:
        return self._driver.cpu, self._driver.emulator

    def lacks(self, features: Sequence[str]) -> list[str]:
        return [feature for feature in features if not self._remote.has(feature)]

    def race(self, untuned: Path, tuned: Path, threads: int, seconds: float) -> Race:
        load = partial(RemoteModel, where=self._driver)
        with _crash_as_outcome():
            return race_bundles(untuned, tuned, threads, load, seconds)

    def prepare(self, problem: Problem, reference: Program, default: Program) -> float:
        with _crash_as_outcome():
            return super().prepare(problem, reference, default)

    def measure(
        self, config: KernelConfig, program: Program, is_thorough: bool
    ) -> tuple[float, float]:
        with _crash_as_outcome():
            return super().measure(config, program, is_thorough)


@contextmanager
def _crash_as_outcome() -> Iterator[None]:
    """Any other failure, such as a lost connection, is not the candidate's, and ends the run."""
    try:
        yield
    except CrashError as error:
        raise RunError(Status.CRASH, str(error).splitlines()[0]) from None


class RemoteRunner(ChildRunner):
    timeout_factor = 6  # a trial also links its kernel, and sends data both ways

    def __init__(self, site: RemoteSite, variants: Sequence[Target]) -> None:
        """`target` becomes the first of the variants that can run there."""
        if variants[0].gpu:
            raise PackagerError(
                "--runner and --ssh cannot tune for a GPU, since pycuda must run beside it\n"
                "  tune on the machine with the GPU, or run a Dask worker there for --scheduler"
            )
        super().__init__(Child(partial(_RemoteBench, site, Abi.of_target(variants[0]))))
        try:
            self._cpu, emulator = self._bench.call("cpu", limit=_ASK_SECONDS)
            self.target = self._first_runnable(variants, site)
        except BaseException as error:
            self.close()
            if isinstance(error, RunError):
                raise PackagerError(
                    f"the tuner's harness failed {site}: {error.args[1]}\n"
                    "  check that `packager run` works there"
                ) from None
            raise
        if emulator:
            logger.warning("times under %s say nothing about a real CPU", emulator)

    @property
    def cpu(self) -> str:
        return str(self._cpu)

    @property
    def compilers(self) -> int:
        return usable_cores()

    def _first_runnable(self, variants: Sequence[Target], site: RemoteSite) -> Target:
        for target in variants:
            if not (missing := self._bench.call("lacks", target.features, limit=_ASK_SECONDS)):
                return target
        raise PackagerError(
            f"code for {target.name} cannot run {site}: the CPU lacks {', '.join(missing)}\n"
            "  use a --target that suits it; `packager targets` lists them"
        )
