"""The `packager` program. Each command, with its flags, is a module of `packager.commands`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.util import find_spec

from packager.commands.console.exits import exit_status
from packager.errors import PackagerError


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return the exit status."""
    return exit_status(lambda: _run(sys.argv[1:] if argv is None else argv))


def _run(argv: Sequence[str]) -> None:
    if find_spec("click") is None:  # as after `pip install --no-deps` on a board
        raise PackagerError("the command line needs click\n  run: pip install click")
    # Not at the top, which runs before Ctrl-C is handled.
    from packager.commands import bench, build, example, inspect, run, targets, tune, verify
    from packager.commands.console.parser import Program

    modules = (build, tune, run, bench, verify, inspect, targets, example)
    Program([module.main for module in modules], aliases={"compile": "build"}).run(argv)
