"""Turns a file's bytes into text. Part of the stand-alone loader."""


def decode_utf8(data: bytes) -> str:
    """With or without a byte-order mark. A bad byte spoils only itself: see `is_utf8_text`."""
    return data.decode("utf-8-sig", errors="replace")


def is_utf8_text(decoded: str) -> bool:
    """A NUL is valid UTF-8, but means a binary file or a wider encoding."""
    return "\ufffd" not in decoded and "\0" not in decoded
