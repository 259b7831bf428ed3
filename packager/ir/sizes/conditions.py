"""What operators need of their sizes, where only a run can tell."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from packager.ir.sizes.dim import Condition
from packager.ir.sizes.measured import Measured
from packager.ir.sizes.nested import measured_in


@dataclass(frozen=True)
class Requirement:
    condition: Condition
    reason: str  # what is wrong if it does not hold

    @property
    def checked_after(self) -> Measured | None:
        """None if it is checked before the run."""
        return next(reversed(measured_in(self.condition)), None)


_collected: ContextVar[list[Requirement] | None] = ContextVar("requirements", default=None)


@contextmanager
def collect_requirements() -> Iterator[list[Requirement]]:
    """The importer collects them. Later stages apply the same definitions, and find no more."""
    token = _collected.set(found := list[Requirement]())
    try:
        yield found
    finally:
        _collected.reset(token)


def demand(condition: object, reason: str) -> bool:
    """Whether it can hold. If it holds only for some sizes, runs with others will be refused."""
    if not isinstance(condition, Condition):
        return bool(condition)
    if (found := _collected.get()) is not None:
        found.append(Requirement(condition, reason))
    return True
