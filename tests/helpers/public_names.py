"""Lists the public names, one fact a line, by using Packager as its users do.

data/public_names.txt holds the released ones. Before a release, add the new ones to it:

    python tests/helpers/public_names.py
"""

import argparse
import dataclasses
import importlib
import inspect
import json
import re
import sys
import tempfile
import zipfile
from pathlib import Path
from types import NoneType
from unittest import mock

import cffi
import onnx
from command_line import cli
from onnx import numpy_helper
from paths import DATA
from tuning_support import one_conv, other_points, tasks_of, timed, write_log

import packager

PINNED = DATA / "public_names.txt"
MODEL, LOG = DATA / "release_0.2.0/net.onnx", DATA / "release_0.2.0/net.log"
FIXED = ("--dim=batch=1,2", "--const=gain=2")
# The keys of these objects are data, such as the names of files or of operators.
BY_NAME = {"const", "constants", "cpus", "data_files", "dim", "failures", "files", "gpus"}
BY_NAME |= {"metadata"}
BY_NAME |= {"boards", "input_shapes", "levels", "operators", "portable", "schedule", "versions"}
JSON_KINDS = {str: "text", bool: "a truth", int: "a number", float: "a number", NoneType: "null"}


class Samples:
    """What today's commands write."""

    def __init__(self, folder):
        self.folder, self.bundle = folder, folder / "bundle"
        forms = "--static", "--wheel", "--wheel-version=1.0", "--target=x86-64-v2"
        self.build = as_json("build", MODEL, "-o", self.bundle, "--name=rel", *FIXED, *forms)


def as_json(*arguments):
    outcome = cli(*arguments, "--json")
    assert outcome.out, outcome.err
    return json.loads(outcome.out)


def python(samples):
    yield from _module(packager, "packager")
    yield f"packager.__version__ is a {type(packager.__version__).__name__}"


def wheel(samples):
    (path,) = samples.bundle.glob("*.whl")
    yield f"file {path.name}"
    with zipfile.ZipFile(path) as archive:
        archive.extractall(site := samples.folder / "site")
    with mock.patch.object(sys, "path", [str(site), *sys.path]):
        yield from _module(importlib.import_module("rel"), "rel")


def _module(module, prefix):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isclass(value):
            yield from _class(value, f"{prefix}.{name}")
        elif callable(value):
            yield from _function(value, f"{prefix}.{name}")
        else:
            yield f"{prefix}.{name} is a {type(value).__name__}"


def _class(cls, prefix):
    yield f"{prefix} is {'an exception' if issubclass(cls, Exception) else 'a class'}"
    if dataclasses.is_dataclass(cls):
        yield from (f"{prefix}.{field.name} is an attribute" for field in dataclasses.fields(cls))
    for name, member in inspect.getmembers(cls):
        if name.startswith("_") and name not in ("__init__", "__enter__", "__exit__"):
            continue
        if inspect.isfunction(member):
            yield from _function(member, f"{prefix}.{name}")
        elif isinstance(member, property):
            yield f"{prefix}.{name} is an attribute"


def _function(function, prefix):
    parameters = [
        each
        for each in inspect.signature(function).parameters.values()
        if each.name != "self" and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    required = [each.name for each in parameters if each.default is each.empty]
    yield f"{prefix} requires ({', '.join(required)})"
    for position, each in enumerate(parameters):
        default = "" if each.default is each.empty else f"={each.default!r}"
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            yield f"{prefix} takes {each.name}{default} by keyword"
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.POSITIONAL_ONLY):
            yield f"{prefix} takes {each.name}{default} in position {position}"


def flags(samples):
    parsers = []

    def note(parser, *_):
        parsers.append(parser)
        parser.exit()

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", note):
        cli("--help")
    yield from _parser(parsers[0], "packager")


def _parser(parser, prefix):
    needed = [(a.option_strings or [a.metavar])[-1] for a in parser._actions if a.required]
    yield f"{prefix} requires ({' '.join(needed)})"
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            first = {}
            for name, command in action.choices.items():
                if first.setdefault(command, name) == name:
                    yield from _parser(command, name)
                else:
                    yield f"{name} means {first[command]}"
        for flag in action.option_strings:
            if action.nargs == 0:
                yield f"{prefix} {flag} is a switch"
                continue
            is_repeatable = not isinstance(action, argparse._StoreAction)
            yield f"{prefix} {flag} takes {'values' if is_repeatable else 'a value'}" + (
                "" if action.default in (None, []) else f", by default {action.default}"
            )
            yield from (f"{prefix} {flag} may be {choice}" for choice in action.choices or ())


def statuses(samples):
    yield f"done {cli('targets').status}"
    yield f"refused {cli('run', samples.folder / 'absent').status}"
    yield f"wrong usage {cli('run').status}"
    yield f"mismatch {cli('verify', _other_model(samples), samples.bundle).status}"
    with mock.patch("builtins.print", side_effect=[KeyboardInterrupt, None]):
        interrupted = cli("targets").status
    yield f"interrupted {interrupted}"


def _other_model(samples):
    model = onnx.load(MODEL)
    weights = model.graph.initializer[0]
    weights.raw_data = (-numpy_helper.to_array(weights)).tobytes()
    onnx.save(model, samples.folder / "other.onnx")
    return samples.folder / "other.onnx"


def json_keys(samples):
    yield from _keys(samples.build, "build")
    yield from _keys(as_json("run", samples.bundle, "--print-top=1"), "run")
    with mock.patch.multiple(
        "packager.commands.bench", SECONDS=0, WARM_UP_SECONDS=0, PROBE_SECONDS=0
    ):
        yield from _keys(as_json("bench", samples.bundle, "--profile"), "bench")
    yield from _keys(as_json("verify", _other_model(samples), samples.bundle), "verify")
    yield from _keys(as_json("inspect", MODEL), "inspect MODEL")
    yield from _keys(as_json("inspect", LOG), "inspect LOG")
    yield from _keys(as_json("targets"), "targets")


def graph_keys(samples):
    yield from _keys(as_json("inspect", samples.bundle), "cpu")
    gpu = samples.folder / "gpu"
    as_json("build", MODEL, "-o", gpu, "--dim=batch=1", "--target=cuda")
    keys = _keys(json.loads((gpu / "graph.json").read_text()), "gpu")
    yield from (key for key in keys if re.search(r"\.(gpu|precision|launches)\b", key))


def log_keys(samples):
    """Of a log with a made-up time, and of a `tune` that finds nothing to add to it."""
    (task,) = tasks_of(one_conv()[0])
    record = dataclasses.replace(timed(task, other_points(task)[0], 0.5), cpu="some CPU")
    log = write_log(samples.folder / "new.log", [record])
    yield from _keys(json.loads(log.read_text()), "record")
    yield from _keys(
        as_json("tune", MODEL, "-o", log, *FIXED, "-O0", "--cost-model=random"), "tune"
    )


def _keys(value, path):
    if isinstance(value, dict):
        is_data = path.rpartition(".")[2] in BY_NAME
        yield f"{path} is an object"
        for key, item in value.items():
            if not is_data or isinstance(item, dict):
                yield from _keys(item, f"{path}.{'*' if is_data else key}")
    elif isinstance(value, list):
        yield f"{path} is a list"
        for item in value:
            if isinstance(item, dict | list):
                yield from _keys(item, f"{path}[]")
    else:
        yield f"{path} is {JSON_KINDS[type(value)]}"


def c(samples):
    header = re.sub(r"/\*.*?\*/", "", (samples.bundle / "rel.h").read_text(), flags=re.DOTALL)
    for name, value in re.findall(r"^#define (\w+) *(.*?) *$", header, re.MULTILINE):
        if not name.startswith("PACKAGER_BUNDLE_"):  # a guard, named after the build
            yield f"macro {name} {'' if name.endswith('_BUNDLE_ID') else value}".strip()
    header = re.sub(r"#if(def __cplusplus| defined\(__GNUC__).*?#endif", "", header, flags=re.S)
    ffi = cffi.FFI()
    ffi.cdef(re.sub(r"^#.*", "", header, flags=re.MULTILINE))
    library = ffi.dlopen(str(samples.bundle / "librel.so"))
    for name in dir(library):  # getting one looks its symbol up
        value = getattr(library, name)
        yield f"{name} is {value if isinstance(value, int) else ffi.typeof(value).cname}"
    for name in ffi.list_types()[0]:
        yield f"type {name}"
        if fields := ffi.typeof(name).fields:
            yield f"{name} has {ffi.sizeof(name)} bytes"
            yield from (f"{name}.{n} is {f.type.cname} at {f.offset}" for n, f in fields)


def build_systems(samples):
    yield from (f"file {path.name}" for path in samples.bundle.iterdir())
    config = (samples.bundle / "relConfig.cmake").read_text()
    package = Path(cli("--cmake-dir").out.strip(), "PackagerConfig.cmake").read_text()
    for where, text in (("relConfig", config), ("PackagerConfig", package)):
        for pattern in (
            r"add_library\(\S+ \w+",
            r"add_custom_target\(\S+",
            r"\bset\(\S+_PARAMS",
            r"find_program\(\w+",
            r"function\([a-z]\w+",
        ):
            yield from (f"{where} has {found})" for found in re.findall(pattern, text))
    lists = re.search(r'cmake_parse_arguments\(.* "(.*)" "(.*)" "(.*)"\)', package).groups()
    for kind, words in zip(("no value", "a value", "values"), lists, strict=True):
        yield from (f"packager_add_model's {word} takes {kind}" for word in words.split(";"))
    variables = re.findall(r"^(\w+)=", (samples.bundle / "rel.pc").read_text(), re.MULTILINE)
    yield from (f"rel.pc has {name}" for name in variables)


def targets(samples):
    listed = as_json("targets")
    for kind in ("portable", "levels", "cpus", "gpus"):
        yield from listed[kind]
    yield from (f"{board} means {cpu}" for board, cpu in listed["boards"].items())


def passes(samples):
    out = samples.folder / "never"
    message = cli("build", MODEL, "-o", out, *FIXED, "--disable-pass=?").err
    yield from message.partition("one of: ")[2].strip().split(", ")


def environment(samples):
    root = Path(packager.__file__).parent
    for path in (*root.rglob("*.py"), *root.rglob("*.sh")):
        pattern = r'environ\.get\("([A-Z_]+)"|\$\{([A-Z_]+):-'
        yield from ("".join(found) for found in re.findall(pattern, path.read_text()))


KINDS = (python, wheel, flags, statuses, json_keys, graph_keys, log_keys, c, build_systems)
KINDS += (targets, passes, environment)


def facts(kind, samples):
    return {f"{kind.__name__}: {fact}" for fact in kind(samples)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        today = Samples(Path(temporary))
        lines = set(PINNED.read_text().splitlines()).union(*(facts(k, today) for k in KINDS))
    PINNED.write_text("".join(f"{line}\n" for line in sorted(lines)))
