"""Writes params.bin."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from packager.plan.plan import Param
from packager.runtime.params import HEADER, MAGIC, PAYLOAD_OFFSET, VERSION

HUGE_PAGE = 2 << 20


@dataclass(frozen=True)
class Payload:
    size: int
    crc32: int
    sha256: bytes


def summarize_payload(params: Sequence[Param]) -> Payload:
    size, crc32, digest = 0, 0, hashlib.sha256()
    for chunk in _chunks(params):
        size += len(chunk)
        crc32 = zlib.crc32(chunk, crc32)
        digest.update(chunk)
    return Payload(size, crc32, digest.digest())


def write_params(file: BinaryIO, params: Sequence[Param], payload: Payload, bundle_id: str) -> None:
    header = HEADER.pack(
        MAGIC, VERSION, PAYLOAD_OFFSET, payload.size, payload.crc32, bundle_id.encode()
    )
    # Linux caches a file in pages no larger than the aligned writes that made it, and the
    # runtime maps those very pages. So write one whole huge page at a time.
    page = bytearray(header.ljust(PAYLOAD_OFFSET, b"\0"))
    for chunk in _chunks(params):
        rest = chunk
        while len(rest) >= (room := HUGE_PAGE - len(page)):
            page += rest[:room]
            file.write(page)
            page.clear()
            rest = rest[room:]
        page += rest
    file.write(page)


def _chunks(params: Sequence[Param]) -> Iterator[memoryview]:
    """Yield the payload in order, as views of the arrays and the zeros between them."""
    end = 0
    for param in params:
        if (data := param.data).nbytes:
            yield memoryview(bytes(param.offset - end))
            yield data.reshape(-1).view(np.uint8).data
            end = param.offset + data.nbytes
            del data
            yield memoryview(b"")  # so that nothing holds this array while the next is made
