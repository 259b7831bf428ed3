"""Does what the blocks of one page say."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
from contextlib import ExitStack, suppress

from manual import stand_ins
from manual.pages import blocks_of
from packager.target import resolve_target
from packager.target.features import narrowed

_DONE = "the block has run\n"
_PYTHON = f"""if True:
    import importlib, json, sys
    names = {{"__name__": "__main__"}}
    for line in sys.stdin:
        importlib.invalidate_caches()
        exec(json.loads(line), names)
        print({_DONE!r}, end="", flush=True)
"""
# Commands that go on running, and what each prints once it serves.
_SERVERS = {"^dask scheduler": "Scheduler at", "^dask worker": "Registered to", "&$": "listening"}
# What a build prints when a busy machine makes it last some seconds.
_PROGRESS = r"(?m)^[a-z]+ing( [a-z]+)?( \d+/\d+)?\n"
_PIPED = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}


class Reader(ExitStack):
    """One terminal and one Python. Leaving it ends all that the page started."""

    def __init__(self, page, folder, environment, scratch, installs=False):
        super().__init__()
        self.page, self.folder = page, folder
        self.environment = environment | {"PWD": str(folder), "LC_ALL": "C.UTF-8"}
        self.printed = []  # by each command and each block of Python
        self._scratch, self._installs = scratch, installs
        self._words, self._python = {}, None

    def follow(self):
        self._words = stand_ins.other_machines(self.page, self.folder, self.environment, self)
        for block in blocks_of(self.page):
            try:
                self._do(block)
            except AssertionError as failure:
                failure.add_note(f"in this block of {self.page}:\n{block.code}")
                raise

    def _do(self, block):
        if block.file:
            (self.folder / block.file).write_text(block.code)
        elif block.language in ("sh", "console"):
            with ExitStack() as servers:
                for command, expected in block.commands:
                    self._obey(command, expected, servers)
        elif block.language == "python":
            self.python(block.code)
        elif block.language == "diff":
            _apply(block.code, self.folder)
        elif block.language == "json":
            assert _form(json.loads(block.code)) == _form(json.loads(self.printed[-1]))
        elif block.language != "text":  # which test_manual_text.py reads
            assert block.language == "c", "no test knows what to do with it"
            (header,) = self.folder.glob("out/*.h")
            assert _bare(block.code) in _bare(header.read_text())

    def _obey(self, command, expected, servers):
        if stand_ins.is_not_run(command):
            return
        if re.match(stand_ins.INSTALLING, command) and not self._installs:
            return
        ready = next((said for kind, said in _SERVERS.items() if re.search(kind, command)), None)
        for words, replacement in self._words.items():
            command = command.replace(words, replacement)
        if ready:
            self._serve(command.removesuffix("&"), ready, servers)
            return
        printed = self.shell(command, fails=bool(re.search("(?m)^error:", expected or "")))
        assert expected is None or matches(expected, printed), f"$ {command}\n{printed}"

    def shell(self, command, fails=False):
        """Returns what it prints. Its variables and its folder last, as in a terminal."""
        state = self._scratch / "variables"
        script = f'set -ae -o pipefail\n{command}\n[ $? = 0 ]\nenv -0 >"$0"'
        done = subprocess.run(
            ["bash", "-c", script, state], stdin=subprocess.DEVNULL, **self._place, **_PIPED
        )
        assert done.returncode == fails, f"$ {command}\n{done.stdout}"
        if not fails:
            pairs = (each.split("=", 1) for each in state.read_text().split("\0")[:-1])
            self.environment = dict(pairs)
        self.printed.append(done.stdout)
        return done.stdout

    def python(self, code):
        if self._python is None:
            command = [shutil.which("python", path=self.environment["PATH"]), "-c", _PYTHON]
            child = subprocess.Popen(command, stdin=subprocess.PIPE, **self._place, **_PIPED)
            self._python = self.enter_context(child)
            code = f"{stand_ins.PYTHON_NAMES.get(self.page, '').rstrip()}\n{code}"
        print(json.dumps(code), file=self._python.stdin, flush=True)
        printed = ""
        while not printed.endswith(_DONE):
            line = self._python.stdout.readline()
            assert line, printed
            printed += line
        self.printed.append(printed.removesuffix(_DONE))
        return self.printed[-1]

    def _serve(self, command, ready, servers):
        log = self._scratch / f"server-{len(self.printed)}.log"
        self.printed.append("")
        with log.open("w") as file:
            options = {"stdout": file, "stderr": file, "start_new_session": True}
            server = subprocess.Popen(["bash", "-c", command], **self._place, **options)
        servers.enter_context(server)
        servers.callback(_end, server)
        while ready not in log.read_text():
            assert server.poll() is None, log.read_text()
            time.sleep(0.05)

    @property
    def _place(self):
        return {"cwd": self.environment["PWD"], "env": self.environment}


def _end(server):
    with suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGKILL)


def matches(expected, printed):
    pattern = re.escape(" ".join(expected.split()))
    pattern = re.sub(r"(\\ )?…(\\ )?", ".*", pattern)
    pattern = re.sub(r"\d+(\\\.\d+)+(e\\-\d+)?", r"-?\\d[-+.e\\d]*", pattern)
    host = re.escape(narrowed(resolve_target("host"), ()).name)
    pattern = pattern.replace(re.escape("x86-64-v4"), rf"{host}(\+\w+)*")
    return re.fullmatch(pattern, " ".join(re.sub(_PROGRESS, "", printed).split()))


def _apply(diff, folder):
    name, changes = diff.removeprefix("--- ").split("\n", 1)
    text = (folder / name).read_text()
    for hunk in changes.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        before = "\n" + "".join(line[1:] for line in lines if line[0] == " ")
        assert text.count(before) == 1, f"{name} does not have these lines once:{before}"
        text = text.replace(before, "\n" + "".join(line[1:] for line in lines))
    (folder / name).write_text(text)


def _form(value):
    if isinstance(value, dict):
        return {key: _form(item) for key, item in value.items()}
    return [_form(item) for item in value[:1]] if isinstance(value, list) else type(value)


def _bare(code):
    return " ".join(re.sub(r"(?s)/\*.*?\*/", "", code).split())
