"""Runs the command line in this process."""

import contextlib
import io
import re
from dataclasses import dataclass
from unittest import mock

from packager.cli import main


@dataclass(frozen=True)
class Ending:
    status: int
    out: str
    err: str


def cli(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as ending:
            status = ending.code
    return Ending(status, out.getvalue(), err.getvalue())


def succeeds(*arguments):
    outcome = cli(*arguments)
    assert outcome.status == 0, outcome.err
    return outcome


def parsed(*arguments):
    """What the command would be called with. It does not run."""
    with mock.patch("click.Context.invoke") as invoke:
        succeeds(*arguments)
    return invoke.call_args.kwargs


def flags_by_command():
    """As the help lists them. The program's own are under ""."""

    def flags(*command):
        rows = re.findall(r"(?m)^  (-\S+(?: -\S+)*)", succeeds(*command, "--help").out)
        return {flag for row in rows for flag in row.split(", ")}

    listed = succeeds("--help").out.partition("Commands:\n")[2].partition("\n\n")[0]
    return {"": flags()} | {name: flags(name) for name in re.findall(r"(?m)^  (\w+)", listed)}


def refusal(*arguments):
    outcome = cli(*arguments)
    assert (outcome.status, outcome.out) == (1, "")
    assert outcome.err.count("error: ") == 1
    return outcome.err
