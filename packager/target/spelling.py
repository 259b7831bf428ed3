"""Suggestions for misspelt names."""

from __future__ import annotations

import difflib
import re
from collections import Counter
from collections.abc import Iterable

_TOKEN = re.compile(r"[a-z]+|[0-9]+")


def did_you_mean(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name.lower(), list(known), n=1)
    return f" (did you mean {close[0]}?)" if close else ""


def same_hardware(name: str, known: Iterable[str]) -> list[str]:
    """The known names that differ from this one only by punctuation or a typo.

    A name that is merely close is another product, whose bundle the named one may refuse:
    rtx-2070 and rtx-4070, p100 and a100, armv6 and armv7.
    """
    typed = _TOKEN.findall(name.lower())
    return [
        each
        for each in known
        for tokens in [_TOKEN.findall(each)]
        if "".join(typed) == "".join(tokens)
        or (len(typed) == len(tokens) and all(map(_is_typo, typed, tokens)))
    ]


def _is_typo(typed: str, token: str) -> bool:
    """Numbers and series letters name the generation, so only a word may lose or gain a letter."""
    if len(token) < 3:
        return typed == token
    ours, theirs = Counter(typed), Counter(token)
    allowed = 0 if token.isdigit() or len(token) < 5 else 1 if len(token) < 7 else 2
    return (ours - theirs).total() + (theirs - ours).total() <= allowed
