"""What a build tells its caller as it goes: progress, and the `packager` logger's messages."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from packager.errors import escape, escape_message

Progress: TypeAlias = Callable[[str, int, int], None]  # stage, done, total


def ignore_progress(_stage: str, _done: int, _total: int) -> None:
    pass


def _make_plain(record: logging.LogRecord) -> bool:
    if isinstance(record.args, tuple):
        record.args = tuple(escape(a) if isinstance(a, os.PathLike) else a for a in record.args)
    record.msg, record.args = escape_message(record.getMessage()), ()
    return True


logger = logging.getLogger("packager")
logger.addFilter(_make_plain)


@contextmanager
def silenced() -> Iterator[None]:
    """For work whose warnings the user has had, or did not ask for."""
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled
