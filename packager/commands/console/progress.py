"""The progress and the warnings of a build or a search, on standard error."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from time import monotonic
from typing import TYPE_CHECKING

from packager.commands.console.terminal import report
from packager.errors import escape
from packager.support.notices import Progress, logger

if TYPE_CHECKING:
    import rich.progress

SECONDS_BETWEEN_LINES = 4.0


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Yield a callback that draws a bar on a terminal, and elsewhere writes a line now and then."""
    has_bar = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    with ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.INFO)
        logger.addHandler(messages := _Messages())
        stack.callback(logger.removeHandler, messages)
        yield _bar(stack) if has_bar else _occasional_lines()


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        report("warning" if record.levelno >= logging.WARNING else "note", record.getMessage())


def _bar(stack: ExitStack) -> Progress:
    @cache  # at the first step, which an unchanged build never takes
    def started() -> rich.progress.Progress:
        from rich import console, progress

        bar = progress.Progress(
            progress.BarColumn(24),
            progress.TextColumn("{task.description}", markup=False),
            console=console.Console(stderr=True, soft_wrap=True),
            auto_refresh=False,  # its thread would disturb the tuner's timings
            transient=True,
            redirect_stdout=False,
        )
        stack.callback(bar.stop)  # first, so that Ctrl-C cannot leave the cursor hidden
        bar.start()
        bar.add_task("")
        return bar

    def draw(stage: str, done: int, total: int) -> None:
        bar, text = started(), _describe(stage, done, total)
        bar.update(bar.task_ids[0], description=text, completed=done, total=total, refresh=True)

    return draw


def _occasional_lines() -> Progress:
    last = monotonic()

    def write_line(stage: str, done: int, total: int) -> None:
        nonlocal last
        if (now := monotonic()) - last >= SECONDS_BETWEEN_LINES:
            last = now
            print(_describe(stage, done, total), file=sys.stderr, flush=True)

    return write_line


def _describe(stage: str, done: int, total: int) -> str:
    return escape(f"{stage} {done}/{total}" if total > 1 else stage)
