"""What a bundle was built from, as graph.json records it, and whether it still is.

An unchanged build ends here, so this imports neither onnx nor the compiler.
"""

from __future__ import annotations

import hashlib
import json
import os
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from packager.emit.digests import file_digest
from packager.errors import PackagerError
from packager.import_.data_files import data_file, model_files
from packager.runtime.manifest import GRAPH_FILE, spell_non_finite, staging_folders
from packager.runtime.version import VERSION
from packager.support.files import Use
from packager.support.resources import EXAMPLES, PACKAGE, RUNTIME_C, TEMPLATES
from packager.target import Target

_DEPENDENCIES = ("llvmlite", "ml_dtypes", "numpy", "onnx", "ziglang")


@dataclass(frozen=True)
class Flags:
    """Each keyword of `packager.build` that bears on the bundle, but for the paths."""

    target: str
    target_host: str | None
    libc: str
    precision: str
    opt_level: int
    name: str
    input_shapes: Mapping[str, Sequence[int]]
    dim: Mapping[str, int | Sequence[int]]
    const: Mapping[str, ArrayLike]
    input_names: Sequence[str]
    output_names: Sequence[str]
    disable_pass: Sequence[str]
    tuned_for_threads: int | None
    strict_log: bool
    embed_params: bool
    static: bool
    wheel: bool
    wheel_version: str | None


@dataclass(frozen=True)
class BuildRequest:
    """All that goes into a bundle."""

    model: Any  # a Path, or an onnx.ModelProto
    logs: Sequence[Path]
    flags: Flags
    targets: Sequence[Target]

    def files(self, data_files: Iterable[str]) -> list[Use]:
        """All that a build reads."""
        model = model_files(self.model if isinstance(self.model, Path) else None, data_files)
        return [*model, *(Use(log, "a tuning log") for log in self.logs)]

    def record(self) -> dict[str, Any]:
        """graph.json's "build", as yet without the data files. No path goes into it."""
        is_file = isinstance(self.model, Path)
        digest = file_digest(self.model) if is_file else _proto_digest(self.model)
        return {
            "model": {"sha256": digest, "data_files": {}},
            "tuning_logs": [file_digest(log) for log in self.logs],
            "flags": _flags(self.flags),
            "versions": _versions(),
            "compiler_sha256": compiler_digest(),
            "target_sha256": _sha256(repr(tuple(self.targets)).encode()),
        }

    def with_data_files(self, record: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
        digests = {name: _data_digest(self.model, name) for name in names}
        return {**record, "model": record["model"] | {"data_files": digests}}

    def rechecked(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """Once the files are read. One that changed meanwhile, as a tuner's log does, loses its
        digest, which would later pass a stale bundle as up to date."""
        model = record["model"]
        if isinstance(self.model, Path):
            data_files = self.with_data_files(record, model["data_files"])["model"]["data_files"]
            if model != {"sha256": file_digest(self.model), "data_files": data_files}:
                model = model | {"sha256": None}
        pairs = zip(self.logs, record["tuning_logs"], strict=True)
        logs = [digest if digest == file_digest(log) else None for log, digest in pairs]
        return {**record, "model": model, "tuning_logs": logs}


def is_current(directory: Path, recipe: BuildRequest) -> bool:
    """Whether the folder holds, unharmed, the very bundle that the recipe would give."""
    try:
        # A killed build may have left files that graph.json does not list.
        if not (directory / GRAPH_FILE).is_file() or staging_folders(directory):
            return False
        content = (directory / GRAPH_FILE).read_bytes()
        graph = json.loads(content)
        if checksum_of(content.replace(graph["checksum"].encode(), b"")) != graph["checksum"]:
            return False
        recorded, files = graph["build"], graph["files"]
        data_files = recorded["model"]["data_files"] if isinstance(recipe.model, Path) else ()
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return False
    record = recipe.with_data_files(recipe.record(), data_files)
    return (
        None not in (record["model"]["sha256"], *record["tuning_logs"])  # a pipe can hold anything
        and json.dumps(record) == json.dumps(recorded)  # as text, in which order counts
        and all(_is_intact(directory / name, digest) for name, digest in files.items())
    )


def checksum_of(graph: bytes) -> str:
    """Of graph.json, with the checksum itself left blank."""
    return _sha256(graph)


def _data_digest(model: Path, location: str) -> str | None:
    try:
        return file_digest(data_file(model, location))
    except PackagerError:  # the importer says why, if it needs the file
        return None


def _is_intact(path: Path, digest: str | None) -> bool:
    """Without a digest, the build found someone else's file there, and kept it."""
    return os.path.lexists(path) if digest is None else file_digest(path) == digest


def _flags(flags: Flags) -> dict[str, Any]:
    """The same however they were spelled: as tuples, lists or arrays, and in any order."""
    plain = {key: _plain(value) for key, value in vars(flags).items()}
    return plain | {
        "dim": {k: n if isinstance(n, list) else [n] for k, n in _plain(flags.dim).items()},
        "input_shapes": dict(sorted(plain["input_shapes"].items())),
        "const": spell_non_finite(dict(sorted(plain["const"].items()))),
        "disable_pass": sorted(set(map(str, plain["disable_pass"]))),
    }


def _plain(value: Any) -> Any:
    if value is None or type(value) in (str, bool, int, float):
        return value
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, Collection) and not hasattr(value, "__array__"):
        return list(map(_plain, value))
    array = np.asarray(value)
    if array.dtype == object:
        return repr(value)  # which the build refuses
    if array.size == 0 and array.ndim > 1:  # nested lists would lose the later axes
        return {"shape": list(array.shape)}
    return (array if array.dtype.kind in "biuU" else array.real.astype(np.float64)).tolist()


def _proto_digest(model: Any) -> str | None:
    try:
        return _sha256(model.SerializeToString(deterministic=True))
    except Exception:  # noqa: BLE001 - above 2 GB, each of protobuf's backends has its own error
        return None


@cache
def _versions() -> dict[str, str | None]:
    python = "{}.{}".format(*sys.version_info)
    return {"packager": VERSION, "python": python} | {n: _version(n) for n in _DEPENDENCIES}


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


@cache
def compiler_digest() -> str:
    """Of Packager's own source, which in a checkout changes while its version does not."""
    resources = (RUNTIME_C, TEMPLATES)
    digest = hashlib.sha256()
    for root in (PACKAGE, *resources):
        for name in sorted(_source_files(root, (*resources, EXAMPLES))):
            digest.update(f"{name}\0{_sha256((root / name).read_bytes())}".encode())
    return digest.hexdigest()


def _source_files(root: Path, skipped: Collection[Path]) -> Iterable[str]:
    """The same in a checkout and in a wheel, which has the resources inside the package."""
    for folder, folders, names in os.walk(root):
        folders[:] = (n for n in folders if n != "__pycache__" and Path(folder, n) not in skipped)
        visible = (name for name in names if not name.startswith(".") and not name.endswith("~"))
        yield from (os.path.relpath(Path(folder, name), root) for name in visible)


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
