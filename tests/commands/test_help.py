"""Help and shell completion, and what the command line loads to give them."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from command_line import cli, flags_by_command, parsed, succeeds
from handmade import run_python

from packager.cli import main
from packager.target import resolve_variants

COMMANDS = [name for name in flags_by_command() if name]


@pytest.fixture
def complete(monkeypatch, capsys):
    """Asks as a shell does."""

    def ask(line, request="bash_complete"):
        monkeypatch.setenv("_PACKAGER_COMPLETE", request)
        monkeypatch.setenv("COMP_WORDS", f"packager {line}")
        monkeypatch.setenv("COMP_CWORD", str(len(line.split(" "))))
        with pytest.raises(SystemExit, match="0"):
            main([])
        return capsys.readouterr().out

    return ask


@pytest.mark.parametrize("command", COMMANDS)
def test_each_commands_help_has_an_example_that_parses(command):
    shown = succeeds(command, "--help")
    assert (shown, shown.err) == (succeeds(command, "-h"), "")
    (example,) = re.findall(rf"Example:\n  packager ({command} .*)", shown.out)
    assert parsed(*shlex.split(example))


def test_the_help_groups_flags_by_topic():
    topics = dict(re.findall(r"(?m)^(\w.*):\n((?:  .*\n)+)", succeeds("build", "--help").out))
    assert "--libc" in topics["Target"]
    assert "--strict-log" in topics["Tuned schedules"]


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("b", ["plain,build", "plain,bench"]),
        ("compile m.onnx --sta", ["plain,--static", "plain,--state", "plain,--stamp"]),
        ("compile m.onnx --str", ["plain,--strict-log", "plain,--strict-speed"]),
        ("build mo", ["file,mo"]),
        ("run out --inputs i", ["file,i"]),
        ("build --dim nonsense --libc m", ["plain,musl"]),
        ("tune m.onnx -O ", ["plain,0", "plain,1", "plain,2", "plain,3"]),
        ("build --target x86-64-v", [f"plain,x86-64-v{level}" for level in range(1, 5)]),
        ("--version --cmake-dir ta", ["plain,targets"]),
    ],
)
def test_completion(line, offered, complete):
    assert complete(line).split() == offered


def test_each_target_that_is_offered_is_known(complete):
    names = [each.removeprefix("plain,") for each in complete("build --target ").split()]
    assert {"host", "x86-64", "aarch64", "armv7", "cuda", "t4"} <= set(names)
    assert all(map(resolve_variants, names))


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_other_shells_get_a_script(shell, complete):
    assert f"_PACKAGER_COMPLETE={shell}_complete" in complete("", f"{shell}_source")


def test_bash_completes_with_the_line_that_the_help_gives():
    (setup,) = re.findall(r"eval .*", succeeds("--help").out)
    tab = "COMP_WORDS=(packager build --precision fp1) COMP_CWORD=3; _packager_completion packager"
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = ["bash", "-c", f'{setup}; {tab}; echo "${{COMPREPLY[@]}}"']
    assert subprocess.check_output(command, env=os.environ | {"PATH": path}) == b"fp16\n"


def test_help_and_completion_need_no_library_but_click():
    script = f"""
        import os, sys
        before = set(sys.modules)
        from packager.cli import main
        for command in ([], *zip({COMMANDS})):
            assert main([*command, "--help"]) == 0
        os.environ.update(COMP_WORDS="packager verify --", COMP_CWORD="2")
        os.environ["_PACKAGER_COMPLETE"] = "bash_complete"
        try:
            main([])
        finally:
            loaded = {{name.partition(".")[0] for name in set(sys.modules) - before}}
            print(*sorted(loaded - sys.stdlib_module_names))
    """
    assert run_python(script).endswith("plain,--help\nclick packager\n")


def test_an_install_without_click_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "click", None)
    outcome = cli("--help")
    assert (outcome.status, "pip install click" in outcome.err) == (1, True)
