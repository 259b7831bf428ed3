"""The sizes that a model takes within a range, as a run checks them and as a message says them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

_MAX_PERIODS_TRIED, _RUNS_SHOWN = 1024, 8


class Pattern(NamedTuple):
    period: int
    remainders: tuple[int, ...]

    def text(self, low: int, high: int) -> str:
        period, remainders = self
        span = f"{low} to {high}"
        if len(remainders) == period:
            return span
        if remainders == (0,):
            return f"a multiple of {period} from {span}"
        runs = np.split(remainders, np.flatnonzero(np.diff(remainders) > 1) + 1)
        texts = [f"{run[0]} to {run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs]
        listed = ", ".join(texts[:_RUNS_SHOWN]) + ", ..." * (len(texts) > _RUNS_SHOWN)
        example = f", such as any multiple of {period}" * (0 in remainders)
        return f"{span}, with a remainder of {listed} when divided by {period}{example}"


def pattern_of(allowed: np.ndarray | None) -> Pattern:
    """`allowed` is sorted, and None for all. With no shorter period, the whole range is one."""
    if allowed is None:
        return Pattern(1, (0,))
    is_allowed = np.isin(np.arange(allowed[0], allowed[-1] + 1), allowed)
    periods = (int(size - allowed[0]) for size in allowed[1:_MAX_PERIODS_TRIED])
    repeating = (n for n in periods if (is_allowed[n:] == is_allowed[:-n]).all())
    period = next(repeating, len(is_allowed))
    return Pattern(period, tuple(np.unique(allowed % period).tolist()))
