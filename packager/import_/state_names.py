"""Pairs inputs with outputs by the patterns of `--state`, and finds those of a decoder."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Mapping, Sequence

from packager.errors import PackagerError, escape, quote
from packager.import_.refusals import listed

# As exporters name a KV cache. An encoder-decoder's cross-attention cache is no state.
_DECODER_PATTERNS = (
    ("past_key_values.*.decoder.*", "present.*.decoder.*"),
    ("past_key_values.*", "present.*"),
    ("past_key_values*", "present*"),
    ("past*", "present*"),
)


def pair_names(
    patterns: Mapping[str, str], inputs: Sequence[str], outputs: Collection[str]
) -> dict[str, str]:
    """Each state's output by its input, in the model's order."""
    pairs: dict[str, str] = {}
    for left, right in patterns.items():
        flag = f"--state {_spelled(left, right)}"
        if left.count("*") != right.count("*"):
            raise PackagerError(
                f"{flag} has more * on one side than on the other\n"
                "  each * stands for the same text on both sides, as in 'past.*=present.*'"
            )
        if not (found := _paired(left, right, inputs)):
            is_swapped = _paired(right, left, inputs) and _paired(left, right, outputs)
            fix = f"the input comes first: --state {_spelled(right, left)}"
            raise PackagerError(
                f"{flag} matches no input\n  "
                + (fix if is_swapped else f"the model's inputs are: {listed(inputs)}")
            )
        for name, output in found.items():
            if output not in outputs:
                raise PackagerError(
                    f"{flag} pairs input {quote(name)} with {quote(output)}, which is no output\n"
                    f"  the model's outputs are: {listed(outputs)}"
                )
            if pairs.setdefault(name, output) != output:
                raise PackagerError(
                    f"--state pairs input {quote(name)} with both {quote(pairs[name])} and "
                    f"{quote(output)}\n  give each input one output"
                )
    sources: dict[str, str] = {}
    for name, output in pairs.items():
        if sources.setdefault(output, name) != name:
            raise PackagerError(
                f"--state pairs output {quote(output)} with both {quote(sources[output])} and "
                f"{quote(name)}\n  give each output one input"
            )
    return {name: pairs[name] for name in inputs if name in pairs}


def decoder_patterns(inputs: Sequence[str], outputs: Collection[str]) -> dict[str, str]:
    """For a model whose names are those of a KV cache. Empty for any other."""
    for left, right in _DECODER_PATTERNS:
        found = _paired(left, right, inputs)
        if found and all(output in outputs for output in found.values()):
            return {left: right}
    return {}


def state_flags(patterns: Mapping[str, str]) -> str:
    """For a shell."""
    return " ".join(f"--state {_spelled(*pattern)}" for pattern in patterns.items())


def _spelled(left: str, right: str) -> str:
    return escape(shlex.quote(f"{left}={right}"))


def _paired(left: str, right: str, names: Collection[str]) -> dict[str, str]:
    """For the names that match `left`, what `right` makes of them."""
    *pieces, last = right.split("*")
    return {
        name: "".join(map(str.__add__, pieces, texts)) + last
        for name in names
        if (texts := _starred(left, name)) is not None
    }


def _starred(pattern: str, name: str) -> list[str] | None:
    """The text of each *, the shortest first. A regex could take exponential time."""
    if "*" not in pattern:
        return [] if name == pattern else None
    first, *between, last = pattern.split("*")
    if not (name.startswith(first) and name[len(first) :].endswith(last)):
        return None
    rest, texts = name[len(first) : len(name) - len(last)], []
    for piece in between:
        if (at := rest.find(piece)) < 0:
            return None
        texts.append(rest[:at])
        rest = rest[at + len(piece) :]
    return [*texts, rest]
