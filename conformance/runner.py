"""Runs cases in child processes, and judges their results."""

from __future__ import annotations

import logging
import multiprocessing
import signal
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np
import onnx

from conformance.batches import joined, ranges_of
from conformance.cases import RANDOM, Case
from conformance.ranges import MOST_IN_BATCH, Opening, opened
from packager import PackagerError
from packager.import_.importer import attempt_import
from packager.import_.inputs import Bindings
from packager.onnx_backend import Backend
from packager.remote.connection import CrashError
from packager.support.arguments import as_bounds
from packager.support.notices import logger

_NEAR = 1e-5  # of the largest output
_BFLOAT16_RTOL = 2**-6  # two units in the last place, as in ONNX's own runner
_MOST_SECONDS = 300


class Verdict(StrEnum):
    PASS = "pass"
    REFUSED = "refused"
    NEAR_MISS = "near miss"
    UNCHECKED = "unchecked"
    WRONG = "WRONG"
    CRASH = "CRASH"


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    detail: str = ""
    is_ranged: bool = False  # whether its bundle took more than one size


def run_cases(
    cases: Sequence[Case],
    opt_level: int,
    jobs: int,
    batch: int,
    *,
    ranged: bool = False,
    **options: str | None,
) -> Iterator[tuple[Case, Outcome]]:
    """In the order in which they end. `batch` cases share a bundle. `options` are `Backend`'s.

    A case that does not pass in a batch is judged alone, where a process that dies or hangs is
    its crash.
    """
    context = multiprocessing.get_context("fork")  # so that nothing is imported again
    batch = min(batch, MOST_IN_BATCH) if ranged else batch
    waiting = [cases[start : start + batch] for start in range(0, len(cases), batch)][::-1]
    running: dict[Connection, tuple[Sequence[Case], BaseProcess]] = {}
    while waiting or running:
        while waiting and len(running) < jobs:
            group = waiting.pop()
            reader, writer = context.Pipe(duplex=False)
            arguments = group, opt_level, ranged, options, writer
            child = context.Process(target=_report, args=arguments, daemon=True)
            child.start()
            writer.close()
            running[reader] = group, child
        ready = wait(list(running))
        for reader in [reader for reader in running if reader in ready]:
            group, process = running.pop(reader)
            outcomes = _receive(reader, process, group)
            for case in group:
                if case.name in outcomes:
                    yield case, outcomes[case.name]
                else:
                    waiting.append([case])


def _receive(reader: Connection, process: BaseProcess, group: Sequence[Case]) -> dict[str, Outcome]:
    outcomes: dict[str, Outcome] = {}
    with reader, suppress(EOFError):
        outcomes = reader.recv()
    process.join()
    if len(group) == 1 and not outcomes:
        return {group[0].name: Outcome(Verdict.CRASH, f"its process ended with {process.exitcode}")}
    return outcomes


def _report(
    group: Sequence[Case],
    opt_level: int,
    ranged: bool,
    options: Mapping[str, Any],
    writer: Connection,
) -> None:
    # Counts this process's own CPU time, so that a busy machine fails no case.
    signal.setitimer(signal.ITIMER_PROF, _MOST_SECONDS)
    if ranged:
        logger.setLevel(logging.ERROR)  # most cases narrow some range, and would say so
    openings = {case.name: opened(case) if ranged else Opening(case) for case in group}
    cases = [each.case for each in openings.values()]
    if len(cases) == 1:
        outcomes = {cases[0].name: run_case(cases[0], opt_level, **options)}
    else:
        outcomes = _run_together(cases, opt_level, **options)
    writer.send({name: _as_opened(outcome, openings[name]) for name, outcome in outcomes.items()})


def _as_opened(outcome: Outcome, opening: Opening) -> Outcome:
    if outcome.verdict is Verdict.PASS and opening.refusal:
        verdict = Verdict.PASS if opening.is_ranged else Verdict.REFUSED
        outcome = Outcome(verdict, opening.refusal)
    return replace(outcome, is_ranged=opening.is_ranged)


def _run_together(group: Sequence[Case], opt_level: int, **options: Any) -> dict[str, Outcome]:
    """The outcomes of those that pass, and of those that the importer refuses."""
    outcomes = {
        case.name: run_case(case, opt_level, **options) for case in group if not _imports(case)
    }
    accepted = [case for case in group if case.name not in outcomes]
    with suppress(Exception):  # each case will tell its own
        outputs = iter(_run_joined(accepted, opt_level, **options))
        for case in accepted:
            outcome = judge([next(outputs) for _ in case.expected], case)
            if outcome.verdict in (Verdict.PASS, Verdict.UNCHECKED):
                outcomes[case.name] = outcome
    return outcomes


def _run_joined(cases: Sequence[Case], opt_level: int, **options: Any) -> Sequence[np.ndarray]:
    model, feeds = joined(cases)
    return Backend.prepare(
        model, opt_level=opt_level, dim=ranges_of(cases), max_size=cases[0].max_size, **options
    ).run(feeds)


def _imports(case: Case) -> bool:
    with suppress(Exception):
        bindings = Bindings(dim=ranges_of([case]), max_size=as_bounds(case.max_size))
        return not attempt_import(joined([case])[0], None, bindings).causes
    return False


def run_case(case: Case, opt_level: int, **options: Any) -> Outcome:
    model = onnx.ModelProto.FromString(case.model)
    try:
        if case.opened:
            outputs = _run_joined([case], opt_level, **options)
        else:
            outputs = Backend.prepare(
                model, opt_level=opt_level, max_size=case.max_size, **options
            ).run(case.inputs)
    except PackagerError as error:
        is_bug = isinstance(error, CrashError) or "report this" in str(error)
        return Outcome(Verdict.CRASH if is_bug else Verdict.REFUSED, str(error))
    except Exception:  # noqa: BLE001 - this is what is being looked for
        return Outcome(Verdict.CRASH, traceback.format_exc(limit=-4))
    return judge(outputs, case)


def judge(outputs: Sequence[np.ndarray], case: Case) -> Outcome:
    if len(outputs) != len(case.expected):
        return Outcome(Verdict.WRONG, f"{len(outputs)} outputs, not {len(case.expected)}")
    worst = Outcome(Verdict.PASS)
    for number, (actual, expected) in enumerate(zip(outputs, case.expected, strict=True)):
        outcome = _judge_array(actual, expected, case)
        if outcome.verdict is not Verdict.PASS and worst.verdict is not Verdict.WRONG:
            worst = Outcome(outcome.verdict, f"output {number}: {outcome.detail}")
    return worst


def _judge_array(actual: np.ndarray, expected: np.ndarray, case: Case) -> Outcome:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        got, wanted = (f"{array.dtype}{list(array.shape)}" for array in (actual, expected))
        return Outcome(Verdict.WRONG, f"{got}, not {wanted}")
    if case.out_of_scope == RANDOM:
        return Outcome(Verdict.UNCHECKED, "it runs, and draws other random numbers than numpy")
    if expected.dtype.kind in "iub":
        close = near = actual == expected
    else:
        rtol = max(case.rtol, _BFLOAT16_RTOL) if expected.dtype.name == "bfloat16" else case.rtol
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        close = np.isclose(actual, expected, rtol, case.atol, equal_nan=True)
        near = close | np.isclose(actual, expected, 0, _NEAR * largest)
    if close.all():
        return Outcome(Verdict.PASS)
    verdict, bad = (Verdict.NEAR_MISS, ~close) if near.all() else (Verdict.WRONG, ~near)
    first = tuple(np.argwhere(bad)[0].tolist())
    example = f"at {list(first)} {actual[first]}, not {expected[first]}"
    return Outcome(verdict, f"{bad.sum()} of {bad.size} differ; {example}")
