"""Where warnings and notes go: the `packager` logger, with names spelt as in errors."""

import logging
import os

from packager.errors import escape, escape_message


def _make_plain(record: logging.LogRecord) -> bool:
    if isinstance(record.args, tuple):
        record.args = tuple(escape(a) if isinstance(a, os.PathLike) else a for a in record.args)
    record.msg, record.args = escape_message(record.getMessage()), ()
    return True


logger = logging.getLogger("packager")
logger.addFilter(_make_plain)
