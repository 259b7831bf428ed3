"""Engines take turns in one process, so that a drift in the machine's speed hits all alike."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import packager

_IDLE_PROBE_SECONDS = 0.02
_IDLE_SHARE = 0.1  # of one core
_IDLE_PATIENCE_SECONDS = 5.0

_T = TypeVar("_T")


def take_turns(turns: Mapping[str, Callable[[], _T]], rounds: int) -> dict[str, list[_T]]:
    """The seconds that each turn gives in each round."""
    seconds: dict[str, list[_T]] = {name: [] for name in turns}
    order = list(turns)
    for _ in range(rounds):
        for name in order:
            seconds[name].append(turns[name]())
        order = [*order[1:], order[0]]  # so that none is always first
    return seconds


def wait_until_idle() -> None:
    """Let the last engine's threads stop spinning. Turning its spinning off would slow it."""
    deadline = time.monotonic() + _IDLE_PATIENCE_SECONDS
    while time.monotonic() < deadline:
        before = time.process_time()
        time.sleep(_IDLE_PROBE_SECONDS)
        if time.process_time() - before < _IDLE_SHARE * _IDLE_PROBE_SECONDS:
            return
    raise packager.PackagerError(
        "an engine's threads keep spinning, and would slow the next engine\n"
        "  limit its spin time in benchmarks/peers.py"
    )
