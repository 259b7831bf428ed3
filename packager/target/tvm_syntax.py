"""Splits one of Apache TVM's targets, as a string or in JSON, into its kind and options."""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from packager.errors import PackagerError
from packager.target.spelling import did_you_mean


@dataclass(frozen=True)
class _TargetKind:
    used: tuple[str, ...]
    idle: tuple[str, ...]  # these steered TVM's own schedules, code generator and runtime
    advice: str


_IDLE = ("keys", "tag", "libs", "from_device", "target_device_type", "system-lib")
_LLVM = _TargetKind(
    ("mtriple", "target", "mcpu", "mattr", "mfloat-abi", "mabi", "device", "host"),
    (
        *_IDLE,
        *("model", "num-cores", "opt-level", "cl-opt", "jit", "vector-width", "fast-math"),
        *(f"fast-math-{flag}" for flag in ("nnan", "ninf", "nsz", "arcp", "contract", "reassoc")),
        *("link-params", "runtime", "executor", "interface-api", "unpacked-api"),
        *("workspace-byte-alignment", "constants-byte-alignment"),
    ),
    "-mtriple=, -mcpu= and -mattr=",
)
_CUDA = _TargetKind(
    ("arch", "mcpu", "model", "host"),
    (
        *_IDLE,
        # TVM is told the limits that follow from the architecture here.
        *("device", "mtriple", "max_num_threads", "max_threads_per_block", "thread_warp_size"),
        *("max_shared_memory_per_block", "registers_per_block", "l2_cache_size_bytes"),
    ),
    "-arch=, as in -arch=sm_75",
)
_KINDS = {"llvm": _LLVM, "cuda": _CUDA, "nvptx": _CUDA}
_OTHER_KINDS = (
    *("c", "stackvm", "opencl", "vulkan", "metal", "webgpu", "rocm", "hexagon", "ext_dev"),
    "composite",
)


@dataclass(frozen=True)
class TvmTarget:
    is_gpu: bool
    options: Mapping[str, str]


def read_tvm_target(text: str) -> TvmTarget | None:
    """None if the text starts with none of TVM's kinds."""
    first = next(iter(text.split()), "")
    if first.startswith("{"):
        name, pairs = _from_json(text)
    elif first in (*_KINDS, *_OTHER_KINDS):
        name, pairs = first, _from_words(text)
    elif first.partition(",")[0] in _KINDS:
        raise PackagerError(
            f"the target {text!r} is a list, and a bundle has one target\n"
            "  name one, and the CPU beside a GPU with --target-host"
        )
    else:
        return None
    if name not in _KINDS:
        raise PackagerError(
            f"cannot build for TVM's target kind {name!r}: bundles are for CPUs and NVIDIA GPUs\n"
            "  use llvm or cuda"
        )
    kind, options = _KINDS[name], dict[str, str]()
    for key, value in pairs:
        if key not in (known := (*kind.used, *kind.idle)):
            guess = did_you_mean(f"-{key}", (f"-{each}" for each in known))
            raise PackagerError(
                f"the target {text!r} has the unknown option {f'-{key}'!r}{guess}\n"
                f"  use {kind.advice}"
            )
        if key in kind.used and not value:
            raise PackagerError(f"the target {text!r} gives no value for -{key}\n  write -{key}=…")
        options[key] = f"{options[key]},{value}" if key == "mattr" and key in options else value
    return TvmTarget(kind is _CUDA, options)


def _from_words(text: str) -> Iterator[tuple[str, str]]:
    """Reads `-key=value`, `-key value` and a bare `-flag`, with one dash or two."""
    try:
        words = shlex.split(text)[1:]
    except ValueError:
        raise PackagerError(
            f"the target {text!r} ends inside a quote or an escape\n  close it, or leave it out"
        ) from None
    while words:
        word = words.pop(0)
        if not word.startswith("-"):
            raise PackagerError(
                f"the target {text!r} has {word!r} where an option should be\n"
                "  write each option as -NAME=VALUE"
            )
        key, equals, value = word.lstrip("-").partition("=")
        has_next = not equals and words and not words[0].startswith("-")
        # A bare flag must not swallow an option that lost its dash.
        if has_next and (key in ("host", "cl-opt") or "=" not in words[0]):
            value = words.pop(0)
        yield key, value


def _from_json(text: str) -> tuple[str, Iterator[tuple[str, str]]]:
    try:
        fields = json.loads(text)
        kind = str(fields.pop("kind"))
    except (ValueError, KeyError, RecursionError):
        raise PackagerError(
            f'the target {text!r} is not a JSON object with a "kind"\n'
            '  write one such as {"kind": "llvm", "mcpu": "skylake"}'
        ) from None
    # TVM exports an option that is not set as an empty string or list.
    return kind, ((key, _as_text(value)) for key, value in fields.items() if value not in ("", []))


def _as_text(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value))
    return value if isinstance(value, str) else json.dumps(value)
