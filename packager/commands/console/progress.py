"""The progress and the warnings of a build or a search, on standard error."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from packager.commands.console.terminal import report
from packager.errors import escape
from packager.support.notices import Progress, logger

_BAR_WIDTH = 24
_DEFAULT_COLUMNS = 80
SECONDS_BETWEEN_LINES = 4.0
_CLEAR_LINE = "\r\x1b[K"


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Yield a callback that draws a bar on a terminal, and elsewhere writes a line now and then."""
    has_bar = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    messages = _Messages(has_bar)
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(messages)
    try:
        yield _draw_bar if has_bar else _occasional_lines()
    finally:
        logger.removeHandler(messages)
        logger.setLevel(level)
        messages.clear_bar()


class _Messages(logging.Handler):
    def __init__(self, has_bar: bool) -> None:
        super().__init__()
        self._has_bar = has_bar

    def emit(self, record: logging.LogRecord) -> None:
        self.clear_bar()
        report("warning" if record.levelno >= logging.WARNING else "note", record.getMessage())

    def clear_bar(self) -> None:
        if self._has_bar:
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)


def _draw_bar(stage: str, done: int, total: int) -> None:
    text = _describe(stage, done, total)
    columns = os.get_terminal_size(sys.stderr.fileno()).columns or _DEFAULT_COLUMNS
    width = min(_BAR_WIDTH, columns - len(text) - len("[]  "))  # the words matter more
    line = f"[{'#' * (width * done // max(total, 1)):<{width}}] {text}" if width > 0 else text
    print(_CLEAR_LINE + line[: columns - 1], end="", file=sys.stderr, flush=True)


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
