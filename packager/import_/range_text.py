"""A range as the user writes it. The command line reads it too, so this imports no numpy."""

from __future__ import annotations

import re
from dataclasses import dataclass

from packager.errors import PackagerError

_RANGE = re.compile(r"\s*([0-9]{1,18})\s*\.\.\s*([0-9]{1,18})\s*(?:@\s*([0-9]{1,18})\s*)?")


@dataclass(frozen=True)
class Range:
    low: int
    high: int
    typical: int

    def __str__(self) -> str:
        return f"{self.low}..{self.high}"


def parse_range(text: str, subject: str) -> Range:
    """`LOW..HIGH` or `LOW..HIGH@TYPICAL`. `subject` says where it was given."""
    if not (found := _RANGE.fullmatch(text)):
        raise PackagerError(
            f"{subject} the size {text!r}\n  give a whole number, or a range such as 1..512@64"
        )
    low, high = int(found[1]), int(found[2])
    typical = int(found[3]) if found[3] else low + (high - low + 1) // 4
    if not low <= typical <= high:
        raise PackagerError(
            f"{subject} the range {text.strip()}, which is out of order\n"
            "  write LOW..HIGH or LOW..HIGH@TYPICAL, with TYPICAL between the two"
        )
    return Range(low, high, typical)
