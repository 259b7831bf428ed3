"""Python's values as C's initialisers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

# A question mark could start a trigraph. Without stars, a line is safe inside a comment too.
_PLAIN_BYTES = frozenset(range(0x20, 0x7F)) - frozenset(b'"\\?*')
# Octal, because a hexadecimal escape would swallow the digits after it.
_ESCAPES = {byte: f"\\{byte:03o}" for byte in range(256) if byte not in _PLAIN_BYTES}


def array(element_type: str, items: Sequence[object]) -> str:
    return f"(const {element_type}[]){braces(items)}" if items else "NULL"


def designated(fields: Mapping[str, object]) -> str:
    return "{\n" + "".join(f"    .{field} = {value},\n" for field, value in fields.items()) + "}"


def braces(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def string(text: str) -> str:
    return literal(text.encode(errors="backslashreplace").replace(b"\0", b"\\0"))


def literal(content: bytes) -> str:
    return '"' + content.decode("latin-1").translate(_ESCAPES) + '"'
