"""The SHA-256 of files, always by their content.

A file's times prove nothing: a write through a memory map can leave them as they were. SHA-256 is
slow, though, so the build cache keeps a large file's under a much faster hash of the same bytes.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from pathlib import Path

from packager.emit.cache import read_cached, write_cached

_LARGE_BYTES = 32 << 20
_CHUNK_BYTES = 256 << 10  # stays in L2 between the read and the hashes


def file_digest(path: Path) -> str | None:
    """None unless it is a regular file that can be read."""
    try:
        return read_digest(path) if path.is_file() else None
    except OSError:
        return None


def read_digest(path: Path) -> str:
    sha256 = hashlib.sha256()
    if path.stat().st_size < _LARGE_BYTES:
        _read(path, sha256.update)
        return sha256.hexdigest()
    if known := read_cached(_cache_key(path), "sha256"):
        return known.decode()
    # Both hashes from one read, so that they are of the same bytes even if the file is changing.
    key = _cache_key(path, sha256.update)
    write_cached(key, "sha256", sha256.hexdigest().encode())
    return sha256.hexdigest()


def _cache_key(path: Path, *others: Callable[[memoryview], None]) -> str:
    import xxhash  # which an install of only the loader lacks

    fast = xxhash.xxh3_128()
    _read(path, fast.update, *others)
    return f"digest-{fast.hexdigest()}"


def _read(path: Path, *consumers: Callable[[memoryview], None]) -> None:
    chunk = memoryview(bytearray(_CHUNK_BYTES))
    with path.open("rb", buffering=0) as file:
        while size := file.readinto(chunk):
            for consume in consumers:
                consume(chunk[:size])
