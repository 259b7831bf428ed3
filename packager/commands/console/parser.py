"""Fits click to Packager: help by topic, our error messages, and our exit statuses."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence

import click

from packager.commands.console.terminal import report
from packager.errors import escape, explain_missing_compiler
from packager.runtime.version import VERSION
from packager.support.resources import TEMPLATES

_WRONG_USAGE = 2
_COMPLETE = "_PACKAGER_COMPLETE"
_EPILOG = f"""`packager COMMAND --help` has a command's flags and an example.

\b
For shell completion, add this to ~/.bashrc (or use zsh_source or fish_source):
  eval "$({_COMPLETE}=bash_source packager)"
"""

Topics = Mapping[str, Sequence[click.Option]]


def command(
    *arguments: click.Argument, flags: Topics, example: str
) -> Callable[[Callable[..., None]], Command]:
    """Makes a command of a module's `main`, whose docstring is the help."""
    return lambda main: Command(main, arguments, flags, example)


class Command(click.Command):
    allow_extra_args = True  # refused in parse_args, with a hint

    def __init__(
        self,
        main: Callable[..., None],
        arguments: Sequence[click.Argument],
        topics: Topics,
        example: str,
    ) -> None:
        name = main.__module__.rpartition(".")[2]
        flags = [flag for each in topics.values() for flag in each]
        super().__init__(name, callback=main, params=[*arguments, *flags], help=main.__doc__)
        self._topics, self._example = topics, example
        self._takes_value = {name: not flag.is_flag for flag in flags for name in flag.opts}

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:  # completion
            return super().parse_args(ctx, args)
        if extra := super().parse_args(ctx, list(self._checked(ctx, iter(args)))):
            ctx.fail(
                f"unexpected arguments: {escape(' '.join(extra))}\n"
                '  put a value that has spaces in quotes, as in "x:[1,3] y:[1,8]"'
            )
        return []

    def _checked(self, ctx: click.Context, words: Iterator[str]) -> Iterator[str]:
        """click would build `-o=out` into the folder "=out", and `-o --force` into "--force"."""
        for word in words:
            if word == "--":
                yield from (word, *words)
            elif re.match("-[a-zA-Z]=", word):
                yield from word.split("=", 1)
            elif self._takes_value.get(word):
                value = next(words, None)
                if value is None or value.partition("=")[0] in (*self._takes_value, "-h", "--help"):
                    ctx.fail(f"{word} needs a value")
                yield from (word, value)
            else:
                yield word

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Example"):
            formatter.write(f"  packager {self.name} {self._example}\n")  # never wrapped
        for title, flags in self._topics.items():
            with formatter.section(title):
                formatter.write_dl([row for flag in flags if (row := flag.get_help_record(ctx))])


class Program(click.Group):
    def __init__(self, commands: Sequence[Command], aliases: Mapping[str, str]) -> None:
        super().__init__(
            "packager",
            commands,
            help="Compile an ONNX model ahead of time into a shared library.",
            epilog=_EPILOG,
            no_args_is_help=False,
            context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
            params=[
                _printing("--version", f"packager {VERSION}", "Print the version."),
                _printing("--cmake-dir", TEMPLATES / "cmake", "Print the folder for Packager_DIR."),
            ],
        )
        self._aliases = aliases

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # not sorted

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return super().get_command(ctx, self._aliases.get(cmd_name, cmd_name))

    def run(self, argv: Sequence[str]) -> None:
        """Not click's `main`, which would take Ctrl-C and broken pipes from `exit_status`."""
        if request := os.environ.get(_COMPLETE):
            from click.shell_completion import shell_complete

            sys.exit(shell_complete(self, {}, "packager", _COMPLETE, request))
        try:
            with self.make_context("packager", list(argv)) as ctx, explain_missing_compiler():
                self.invoke(ctx)
        except click.exceptions.Exit:  # after --help or --version
            pass
        except click.UsageError as error:
            message, path = error.format_message(), error.ctx and error.ctx.command_path
            hint = f"see `{path or 'packager'} --help`"
            report("error", f"{message[0].lower()}{message[1:]}\n  {hint}")
            sys.exit(_WRONG_USAGE)


def _printing(name: str, text: object, summary: str) -> click.Option:
    def show(ctx: click.Context, _: click.Parameter, is_given: bool) -> None:
        if is_given and not ctx.resilient_parsing:
            print(text)
            ctx.exit()

    return click.Option([name], is_flag=True, is_eager=True, callback=show, help=summary)
