"""Runs samples through a bundle and through onnxruntime, and keeps the worst differences."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from packager.commands.checking.case_reference import CaseReference
from packager.commands.checking.comparison import Difference, compare
from packager.commands.checking.distances import DistanceJudge
from packager.commands.checking.divergence import inner_tensors
from packager.commands.checking.ties import Arrays, break_ties, inexact, noises
from packager.commands.console.terminal import plural, report
from packager.commands.running.cases import Case
from packager.errors import PackagerError, quote
from packager.runtime.manifest import last_rows_of, precision_of
from packager.runtime.model import Model
from packager.support.history import replay
from packager.support.tolerance import BFLOAT_MODEL, BY_PRECISION, HALF_MODEL, SINGLE, Accuracy


@dataclass(frozen=True)
class Sample:
    case: Case
    name: str  # its file, or which of the random ones it is
    is_spare: bool = False  # needed only if the others leave an output constant


@dataclass(frozen=True)
class Mismatch:
    sample: Sample
    wrong: Mapping[str, Difference]  # by output
    accuracy: Accuracy
    is_widened: bool  # whether the reference was

    @property
    def is_by_distance(self) -> bool:
        return any(each.distance is not None for each in self.wrong.values())


@dataclass
class Verdict:
    """Of all the samples of one shape, or of one size within its ranges."""

    case: Case
    accuracy: Accuracy
    samples: int = 0
    # By output: the largest difference, and the sample that gave it.
    worst: dict[str, tuple[Difference, str]] = field(default_factory=dict)
    failure: Mismatch | None = None  # the first

    def has_failed(self, output: str) -> bool:
        return output in self.worst and bool(self.worst[output][0].fault)

    def add(self, sample: Sample, differences: Mapping[str, Difference], is_widened: bool) -> None:
        self.samples += 1
        for name, new in differences.items():
            old = self.worst.setdefault(name, (new, sample.name))[0]
            if new.severity > old.severity:
                self.worst[name] = new, sample.name
        wrong = {name: each for name, each in differences.items() if each.fault}
        if wrong and not self.failure:
            self.failure = Mismatch(sample, wrong, self.accuracy, is_widened)


@dataclass
class _Response:
    """Which outputs the samples have moved. The others were compared to little purpose."""

    _first: Arrays | None = None  # of the latest size
    _sizes: Mapping[str, int] | None = None
    _finite: set[str] = field(default_factory=set)
    _moved: set[str] | None = None  # unknown until the second sample

    def add(self, outputs: Arrays, sizes: Mapping[str, int]) -> None:
        self._finite |= {n for n, a in outputs.items() if not a.size or np.isfinite(a).any()}
        if (first := self._first) is None or sizes != self._sizes:
            self._first, self._sizes = outputs, sizes
            return
        self._moved = (self._moved or set()) | {
            name
            for name, array in outputs.items()
            if not array.size or not np.array_equal(array, first[name], equal_nan=True)
        }

    def idle(self, varying: set[str]) -> dict[str, str]:
        """What is wrong with each output that depends on the inputs and does not show it."""
        return {
            name: "is the same on every sample" if name in self._finite else "has no finite value"
            for name in self._first or ()
            if name in varying
            and (name not in self._finite or (self._moved is not None and name not in self._moved))
        }


@dataclass
class Checker:
    model: Path
    packaged: Model
    tolerance: float | None
    are_random: bool
    _noted: set[str] = field(default_factory=set)

    def check(self, samples: Iterable[Sample]) -> list[Verdict]:
        """Of one variant, by size. They are drawn one at a time, and share a session."""
        rest = iter(samples)
        first = next(rest)
        reference = self._reference(first.case)
        accuracy = self._accuracy(first.case, reference)
        outcomes: dict[str, Verdict] = {}
        widened = functools.cache(lambda: self._widened(first.case) if reference.has_half else None)
        by_distance = functools.cache(lambda: self._distance_judge(first.case, reference))
        refusals, response, has_failed = [], _Response(), False
        replayed: object = None
        for sample in itertools.chain([first], rest):
            if sample.is_spare and (has_failed or not response.idle(reference.varying)):
                continue
            try:
                expected = reference.outputs(sample.case)
            except PackagerError as error:
                if not self.are_random:
                    raise
                refusals.append((error, sample.case))
                continue
            if sample.case.history is not replayed:
                replay(self.packaged, replayed := sample.case.history)
            actual = self.packaged.run(sample.case.feed)
            response.add(dict(expected), sample.case.sizes)
            outcome = outcomes.setdefault(sample.case.label, Verdict(sample.case, accuracy))
            differences = {n: compare(actual[n], expected[n], outcome.accuracy) for n in actual}
            # On a half model, the error may be onnxruntime's, which rounds more often.
            second = widened() if any(each.fault for each in differences.values()) else None
            for name, exact in (second.outputs(sample.case) if second else {}).items():
                if differences[name].fault:
                    with np.errstate(over="ignore"):
                        expected[name] = exact.astype(expected[name].dtype)
                    differences[name] = compare(actual[name], expected[name], outcome.accuracy)
            noisy = {
                name: each
                for name, each in differences.items()
                if each.fault and math.isfinite(each.error) and name in reference.quantised
            }
            if noisy and not all(map(outcome.has_failed, noisy)) and (judge := by_distance()):
                differences |= judge.judge(sample.case, actual, noisy)
            suspects = {
                name: array
                for name, array in expected.items()
                if differences[name].fault
                and differences[name].distance is None
                and not outcome.has_failed(name)
                and (array.dtype, array.shape) == (actual[name].dtype, actual[name].shape)
            }
            if suspects and reference.stepped_operands:
                runs = self._perturbed_runs(sample.case, reference, outcome.accuracy, bool(second))
                for name, array in break_ties(actual, suspects, runs, outcome.accuracy).items():
                    differences[name] = compare(actual[name], array, outcome.accuracy)
                    if not differences[name].fault:
                        self._note(f"output {quote(name)} differs only where near-ties decide it")
            outcome.add(sample, differences, is_widened=second is not None)
            has_failed |= outcome.failure is not None
        if not outcomes:
            raise PackagerError(
                f"{refusals[0][0]}\n  if the random inputs are at fault, give --inputs"
            )
        if refusals:
            reason = str(refusals[0][0]).partition("\n")[0]
            sizes = "; ".join(dict.fromkeys(case.label for _, case in refusals if case.sizes))
            skipped = plural(len(refusals), "random sample") + (sizes and f" with {sizes}")
            report("warning", f"skipped {skipped}, as {reason}")
        idle = [f"output {quote(n)} {why}" for n, why in response.idle(reference.varying).items()]
        are_all_idle = idle and len(idle) == len(reference.varying & outcome.worst.keys())
        if are_all_idle and self.are_random and not has_failed:
            raise PackagerError(
                f"the random samples prove nothing: {'; '.join(idle)}\n"
                "  give real samples with --inputs"
            )
        for text in idle:
            self._note(f"{text}; try {'real' if self.are_random else 'other'} --inputs")
        return list(outcomes.values())

    def _perturbed_runs(
        self, case: Case, plain: CaseReference, accuracy: Accuracy, is_widened: bool
    ) -> Iterator[Arrays]:
        """A run that onnxruntime refuses, as for an index pushed out of range, excuses nothing."""
        try:
            unperturbed = CaseReference(self.model, case, plain.stepped_operands, is_widened)
            operands, state = inexact(unperturbed.outputs(case)), unperturbed.state(case)
            perturbed = self._reference(case, is_widened, operands)
            stored = [t for t in case.variant["tensors"] if t["name"] in plain.rankings]
            indices = inner_tensors(self.packaged, case, stored)
            choices = {plain.rankings[tensor["name"]]: array for tensor, array in indices}
        except PackagerError:
            return
        for noise in noises(operands, accuracy, choices) if operands else ():
            with contextlib.suppress(PackagerError):
                yield perturbed.outputs_from({**case.feed, **state, **noise})

    def _widened(self, case: Case) -> CaseReference | None:
        try:
            return self._reference(case, is_widened=True)
        except PackagerError:  # as for a BitCast of half
            self._note("the model does not run in float32, so onnxruntime's own rounding counts")
            return None

    def _distance_judge(self, case: Case, plain: CaseReference) -> DistanceJudge | None:
        """A tolerance of the user's is the whole test."""
        if self.tolerance is not None:
            return None
        try:
            return DistanceJudge(self._reference(case, plain.has_half, is_unrounded=True))
        except PackagerError:
            self._note("the model does not run without its rounding, so each step counts")
            return None

    def _reference(
        self,
        case: Case,
        is_widened: bool = False,
        perturbed: Arrays | None = None,
        is_unrounded: bool = False,
    ) -> CaseReference:
        names = [port["name"] for port in case.variant["outputs"]]
        last_rows = last_rows_of(case.variant)
        reference = CaseReference(
            self.model, case, names, is_widened, perturbed, is_unrounded, last_rows
        )
        for restamp in reference.restamps:
            self._note(f"{restamp}; comparing at the former, which has the model's operators too")
        return reference

    def _accuracy(self, case: Case, reference: CaseReference) -> Accuracy:
        accuracy = HALF_MODEL if reference.has_half else SINGLE
        accuracy = BFLOAT_MODEL if reference.has_bfloat else accuracy
        accuracy = BY_PRECISION.get(precision_of(case.variant), accuracy)
        return accuracy if self.tolerance is None else replace(accuracy, tolerance=self.tolerance)

    def _note(self, text: str) -> None:
        """Once, however many shapes there are."""
        if text not in self._noted:
            self._noted.add(text)
            report("note", text)
