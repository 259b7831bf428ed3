"""Compiles candidates, several at once."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from queue import LifoQueue
from typing import Any, TypeAlias

from packager.backends import backend_of
from packager.backends.code import Launch
from packager.errors import PackagerError
from packager.kernel.llvm.compiler import Compiler
from packager.target import Target
from packager.topi.selection import Choice
from packager.topi.workload import Workload
from packager.tune.measure.budget import Deadline
from packager.tune.measure.child import Child
from packager.tune.measure.operands import Operand
from packager.tune.measure.runner import KernelConfig, Problem, RunError
from packager.tune.records import Status

SYMBOL = "candidate"

_MAX_WORKERS = 8
_COMPILE_SECONDS = 120
_MAX_CACHED = 4096  # programs, of a few kB each

_CompileKey: TypeAlias = tuple[Workload, Target, KernelConfig | None]


@dataclass(frozen=True)
class Program:
    object_file: bytes  # or PTX
    tasks: int
    scratch_bytes: int
    launches: tuple[Launch, ...]  # on a GPU


@dataclass(frozen=True)
class Loaded:
    """A program where it can run."""

    code: Any  # its address, or on a GPU a function for each launch
    program: Program
    owner: object  # the code goes when this does


class _KernelCompiler:
    """Generates LLVM IR, which takes a third of the time, and hands it to the build's compiler."""

    def __init__(self) -> None:
        self._compiler = cache(Compiler)  # its worker ends when this process closes the pipe

    def compile(self, workload: Workload, target: Target, config: KernelConfig | None) -> Program:
        choice = Choice(workload)
        if config:
            choice = Choice(workload, config.template(workload, target), config.schedule)
        backend = backend_of(target)
        operands = map(Operand, (*workload.inputs, *workload.outputs))
        try:
            code = backend.code(
                choice, target, SYMBOL, backend.unaligned(o.start for o in operands)
            )
            compiled = self._compiler(target).submit(code.text).result()
        except PackagerError as error:
            raise RunError(Status.COMPILE_ERROR, " ".join(str(error).split())) from None
        return Program(backend.binary(compiled), code.tasks, code.scratch_bytes, code.launches)


class Programs:
    """Caches what it compiled, since defaults and winners are measured many times."""

    def __init__(self, cores: int) -> None:
        self._children = [Child(_KernelCompiler) for _ in range(min(cores, _MAX_WORKERS))]
        self._idle: LifoQueue[Child] = LifoQueue()
        for child in self._children:
            self._idle.put(child)
        self._threads = ThreadPoolExecutor(len(self._children))
        self._cache: dict[_CompileKey, Program] = {}

    def compile(
        self, problem: Problem, configs: Iterable[KernelConfig | None], deadline: Deadline
    ) -> dict[KernelConfig | None, Program | RunError]:
        """The config None is the generic tier's kernel. Returns once every worker is idle."""
        if len(self._cache) > _MAX_CACHED:
            self._cache.clear()
        distinct = list(dict.fromkeys(configs))
        keys = [(problem.workload, problem.target, config) for config in distinct]
        programs = self._threads.map(lambda key: self._compile(key, deadline), keys)
        return dict(zip(distinct, programs, strict=True))

    def close(self) -> None:
        for child in self._children:
            child.cancel()
        self._threads.shutdown(cancel_futures=True)
        for child in self._children:
            child.stop()

    def _compile(self, key: _CompileKey, deadline: Deadline) -> Program | RunError:
        if key not in self._cache:
            child = self._idle.get()
            try:
                self._cache[key] = child.call(
                    "compile", *key, limit=_COMPILE_SECONDS, deadline=deadline
                )
            except RunError as error:
                return RunError(Status.COMPILE_ERROR, error.args[1])
            finally:
                self._idle.put(child)
        return self._cache[key]
