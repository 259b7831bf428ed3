"""Runs samples through a bundle and through onnxruntime, and keeps the worst differences."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from packager.commands.checking.comparison import Difference, compare
from packager.commands.checking.reference import Reference
from packager.commands.console.terminal import plural, report
from packager.commands.running.cases import Case
from packager.errors import PackagerError, quote
from packager.manifest import precision_of
from packager.runtime import Model
from packager.tolerance import HALF, HALF_MODEL, SINGLE, Accuracy


@dataclass(frozen=True)
class Sample:
    case: Case
    name: str  # its file, or which of the random ones it is


@dataclass(frozen=True)
class Failure:
    sample: Sample
    wrong: Mapping[str, Difference]  # by output
    accuracy: Accuracy
    is_widened: bool  # whether the reference was


@dataclass
class Outcome:
    """Of all the samples of one shape."""

    case: Case
    accuracy: Accuracy
    samples: int = 0
    # By output: the largest difference, and the sample that gave it.
    worst: dict[str, tuple[Difference, str]] = field(default_factory=dict)
    failure: Failure | None = None  # the first

    def add(self, sample: Sample, differences: Mapping[str, Difference], is_widened: bool) -> None:
        self.samples += 1
        for name, new in differences.items():
            old = self.worst.setdefault(name, (new, sample.name))[0]
            if (bool(new.fault), new.error) > (bool(old.fault), old.error):
                self.worst[name] = new, sample.name
        wrong = {name: each for name, each in differences.items() if each.fault}
        if wrong and not self.failure:
            self.failure = Failure(sample, wrong, self.accuracy, is_widened)


@dataclass
class Checker:
    model: Path
    packaged: Model
    tolerance: float | None
    are_random: bool
    _noted: set[str] = field(default_factory=set)

    def check(self, samples: Iterable[Sample]) -> Outcome:
        """Of one shape. They are drawn one at a time, and share a session."""
        rest = iter(samples)
        first = next(rest)
        reference = self._reference(first.case)
        outcome = Outcome(first.case, self._accuracy(first.case, reference))
        widened = functools.cache(lambda: self._widened(first.case) if reference.has_half else None)
        refusals, informative = [], set()
        for sample in itertools.chain([first], rest):
            try:
                expected = reference.run(sample.case.feed)
            except PackagerError as error:
                if not self.are_random:
                    raise
                refusals.append(error)
                continue
            actual = self.packaged.run(sample.case.feed)
            differences = {n: compare(actual[n], expected[n], outcome.accuracy) for n in actual}
            # On a half model, the error may be onnxruntime's, which rounds more often.
            second = widened() if any(each.fault for each in differences.values()) else None
            for name, exact in (second.run(sample.case.feed) if second else {}).items():
                if differences[name].fault:
                    with np.errstate(over="ignore"):
                        rounded = exact.astype(expected[name].dtype)
                    differences[name] = compare(actual[name], rounded, outcome.accuracy)
            outcome.add(sample, differences, is_widened=second is not None)
            informative |= {n for n, a in expected.items() if not a.size or np.isfinite(a).any()}
        if not outcome.samples:
            raise PackagerError(
                f"{refusals[0]}\n  if the random inputs are at fault, give --inputs"
            )
        if refusals:
            reason = str(refusals[0]).partition("\n")[0]
            report("warning", f"skipped {plural(len(refusals), 'random sample')}, as {reason}")
        for name in (name for name in outcome.worst if name not in informative):
            self._note(f"output {quote(name)} has no finite value; try real --inputs")
        return outcome

    def _widened(self, case: Case) -> Reference | None:
        try:
            return self._reference(case, is_widened=True)
        except PackagerError:  # as for a BitCast of half
            self._note("the model does not run in float32, so onnxruntime's own rounding counts")
            return None

    def _reference(self, case: Case, is_widened: bool = False) -> Reference:
        names = [port["name"] for port in case.variant["outputs"]]
        reference = Reference(self.model, case.feed, names, case.variant["constants"], is_widened)
        for restamp in reference.restamps:
            self._note(f"{restamp}; comparing at the former, which has the model's operators too")
        return reference

    def _accuracy(self, case: Case, reference: Reference) -> Accuracy:
        accuracy = HALF_MODEL if reference.has_half else SINGLE
        accuracy = HALF if precision_of(case.variant) == "fp16" else accuracy
        return accuracy if self.tolerance is None else replace(accuracy, tolerance=self.tolerance)

    def _note(self, text: str) -> None:
        """Once, however many shapes there are."""
        if text not in self._noted:
            self._noted.add(text)
            report("note", text)
