"""Parsers for the values of flags. The benchmarks use them as argparse types too."""

from __future__ import annotations

import ast
import json
import math
import re
import warnings
from argparse import ArgumentTypeError
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from packager.errors import PackagerError, escape, quote
from packager.import_.range_text import parse_range
from packager.support.arguments import ANY_TENSOR

Sizes: TypeAlias = Mapping[str, Sequence[int]]  # of --dim, where it picks what a bundle runs

_UNNAMED = ""  # the key of a shape that came without its input's name
_MAX_RANK = 64  # numpy's

_SIZE_SEPARATOR = r"\s*[,xX×]\s*|\s+"
_SCALAR = "scalar"  # as trtexec has it
_SIZE = r"[0-9]+(?:\.\.[0-9]+(?:@[0-9]+)?)?"  # or a range
_SHAPE = rf"\[[^\]]*\]|\([^)]*\)|{_SIZE}(?:(?:{_SIZE_SEPARATOR}){_SIZE})*|{_SCALAR}"
_QUOTED = "'[^']+'|\"[^\"]+\""
# A name may hold any character. Unless it is in quotes, it ends as soon as the rest can follow.
_NAME = rf"({_QUOTED}|.*?\S)\s*"
_END = r"(?:[\s,;]++(?![:=]\s*[\[(0-9])|\Z)"  # not within "x:0 = [1]"
_NAMED_SHAPE = re.compile(rf"{_NAME}[:=]\s*({_SHAPE}){_END}", re.DOTALL)
# A dict's names are string literals, with escapes.
_LITERAL = r"""'(?:[^'\\]|\\.)+'|"(?:[^"\\]|\\.)+\""""
_DICT_ITEM = re.compile(
    rf"({_LITERAL}|.*?\S)\s*[:=]\s*(?:torch\.Size\()?({_SHAPE})(?:(?<=\])\))?{_END}", re.DOTALL
)
_NAMED_SIZES = re.compile(rf"{_NAME}=\s*({_SIZE}(?:\s*,\s*{_SIZE})*){_END}", re.DOTALL)
_PAIR = re.compile(rf"({_QUOTED}|[^=]+)\s*=\s*({_QUOTED}|[^=]+)")
_LISTED_NAME = re.compile(rf"({_QUOTED})\s*(?=,|\Z)|([^,\s][^,]*)")


def whole_number(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text.strip()):  # so that it fits an int64
        raise ArgumentTypeError(f"{quote(text)} is not a whole number of at most 18 digits")
    return int(text)


def count(text: str) -> int:
    if (number := whole_number(text)) == 0:
        raise ArgumentTypeError("must be at least 1")
    return number


def seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < (number := float(text)) < math.inf:
            return number
    raise ArgumentTypeError(f"{quote(text)} is not a number of seconds above 0, such as 600")


def tolerance(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (number := float(text)) < 1:  # 1 would pass an output of zeros
            return abs(number)
    raise ArgumentTypeError(f"{quote(text)} is not a number from 0 to below 1, such as 1e-3")


def names(text: str) -> list[str]:
    """Parse `a,b`. A name that holds a comma goes in quotes."""
    found = [quoted[1:-1] or bare.rstrip() for quoted, bare in _LISTED_NAME.findall(text)]
    if not found:
        raise ArgumentTypeError("expected names with commas between them")
    return found


def input_shapes(text: str) -> list[tuple[str, tuple[int | str, ...]]]:
    """Parse `x:[1,3,224,224] mask:1x128`, the same as a dict in braces, or a shape alone."""
    text = text.strip()
    if re.fullmatch(_SHAPE, text):
        return [(_UNNAMED, _shape(text))]
    if is_dict := text.startswith("{") and text.endswith("}"):
        entries, rest = _entries(_DICT_ITEM, text[1:-1], _unescaped)
    else:
        entries, rest = _entries(_NAMED_SHAPE, text, _unquoted)
    if rest or not (entries or is_dict):
        raise ArgumentTypeError(
            f"cannot read {quote(rest or text)} as a name and a shape\n"
            '  write shapes like "x:[1,3,224,224] mask:[1,128]", in quotes and with every size'
        )
    return [(name, _shape(shape)) for name, shape in entries]


def dimension(text: str) -> list[tuple[str, tuple[int, ...] | str]]:
    """Parse `batch=1`, `batch=1,4,8`, `tokens=1..512@64` or `batch=1 tokens=128`."""
    entries, rest = _entries(_NAMED_SIZES, text, _unquoted)
    if rest or not entries:
        entries = [_assignment(text, example="batch=1")]  # which says what is wrong, if anything
    return [(name, _sizes(name, sizes)) for name, sizes in entries]


def chosen_sizes(text: str) -> list[tuple[str, tuple[int, ...]]]:
    """As `dimension`, for a bundle that is built."""
    return [(name, without_range(name, sizes)) for name, sizes in dimension(text)]


def without_range(name: str, sizes: tuple[int, ...] | str) -> tuple[int, ...]:
    if isinstance(sizes, str):
        raise ArgumentTypeError(
            f"{quote(name)} has the range {sizes}, which is for building a model\n"
            "  a bundle runs at one size: give that, or a list of sizes"
        )
    return sizes


def _sizes(name: str, text: str) -> tuple[int, ...] | str:
    if _is_range(text):
        if "," in text:
            raise ArgumentTypeError(
                f"{quote(name)} has a range within a list\n  give one range, or a list of sizes"
            )
        return _range(text, f"{quote(name)} has")
    try:
        return tuple(map(whole_number, text.split(",")))
    except ArgumentTypeError as error:
        raise ArgumentTypeError(
            f"{error}\n  give a size, a list such as 1,4,8, or a range such as 1..512"
        ) from None


def _is_range(text: str) -> bool:
    return ".." in text or "@" in text


def _range(text: str, subject: str) -> str:
    try:
        parse_range(text, subject)
    except PackagerError as error:
        raise ArgumentTypeError(str(error)) from None
    return "".join(text.split())


def constant(text: str) -> list[tuple[str, Any]]:
    """Parse `use_cache=false`, `scale=.5` or `sizes=[[1,2],[3,4]]`."""
    name, written = _assignment(text, example="use_cache=0")
    try:
        listed = json.loads(f"[{re.sub(r'[-+.0-9A-Za-z]+', _as_json, written)}]")
        value = listed[0] if len(listed) == 1 else listed
        if listed and len(_array_shape(value)) <= _MAX_RANK:
            return [(name, value)]
    except (ValueError, RecursionError):
        pass
    raise ArgumentTypeError(
        f"cannot read {quote(written)} as the value of {quote(name)}\n"
        "  write a number, true, false, or a list like [[1,2],[3,4]]"
    )


def state(text: str) -> list[tuple[str, str]]:
    """Parse `h_in=h_out` or `past.*=present.*`. A name that holds `=` goes in quotes."""
    if not (pair := _PAIR.fullmatch(text.strip())):
        raise ArgumentTypeError(
            f"{quote(text)} is not of the form INPUT=OUTPUT\n"
            "  write one pair, as in 'past_key_values.*=present.*', and repeat the flag for more"
        )
    return [(_unquoted(pair[1].strip()), _unquoted(pair[2].strip()))]


def max_size(text: str) -> list[tuple[str, int]]:
    """Parse `4096` or `TENSOR=4096`."""
    name, number = _assignment(text, example="y=4096") if "=" in text else (ANY_TENSOR, text)
    return [(name, count(number))]


def _array_shape(value: object) -> tuple[int, ...]:
    """Raises ValueError if it is no array of numbers. numpy would slow an unchanged build."""
    if isinstance(value, list):
        (inner,) = set(map(_array_shape, value)) or {()}
        return len(value), *inner
    if isinstance(value, float) or (isinstance(value, int) and -(2**63) <= value < 2**64):
        return ()
    raise ValueError


def _as_json(word: re.Match[str]) -> str:
    """Respell what Python reads and JSON does not, such as True, .5 and inf."""
    if word[0].lower() in ("true", "false"):
        return word[0].lower()
    try:
        return str(int(word[0]))
    except ValueError:
        number = float(word[0])
    if math.isinf(number) and "inf" not in word[0].lower():
        raise ArgumentTypeError(f"{word[0]} is too large: write inf if you mean infinity")
    return json.dumps(number)


def _shape(text: str) -> tuple[int | str, ...]:
    if text == _SCALAR:
        return ()
    sizes = text.strip("[]()").strip().removesuffix(",").strip()
    sizes = re.sub(r"\s*(\.\.|@)\s*", r"\1", sizes)
    return tuple(_extent(size, text) for size in re.split(_SIZE_SEPARATOR, sizes)) if sizes else ()


def _extent(text: str, shape: str) -> int | str:
    if _is_range(text):
        return _range(_unquoted(text), f"the shape {escape(shape)} has")  # JSON quotes it
    try:
        return whole_number(text)
    except ArgumentTypeError as error:
        raise ArgumentTypeError(
            f"in the shape {escape(shape)}, {error}\n  give every size, or a range such as 32..960"
        ) from None


def _entries(
    pattern: re.Pattern[str], text: str, read_name: Callable[[str], str]
) -> tuple[list[tuple[str, str]], str]:
    """The names and values that the text starts with, and the rest of it."""
    entries, text = [], text.strip()
    while entry := pattern.match(text):
        entries.append((read_name(entry[1]), entry[2]))
        text = text[entry.end() :]
    return entries, text


def _unquoted(name: str) -> str:
    return name[1:-1] if re.fullmatch(_QUOTED, name) else name


def _unescaped(name: str) -> str:
    """A string as `json.dumps` or `repr` writes it."""
    if "\\" not in name or not re.fullmatch(_LITERAL, name, re.DOTALL):
        return _unquoted(name)
    with suppress(ValueError):
        return str(json.loads(name))  # first, since only JSON joins surrogate pairs
    with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
        return str(ast.literal_eval(name))
    raise ArgumentTypeError(
        f"cannot read the escapes in the name {escape(name)}\n  write a backslash as \\\\"
    )


def _assignment(text: str, example: str) -> tuple[str, str]:
    name, _, value = text.rpartition("=")
    if not name.strip():
        raise ArgumentTypeError(f"{quote(text)} is not of the form {example}")
    return _unquoted(name.strip()), value
