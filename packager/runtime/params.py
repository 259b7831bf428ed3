"""The header of params.bin, and a check of its weights for libraries that have none."""

from __future__ import annotations

import struct
import zlib
from contextlib import suppress
from pathlib import Path

from packager.errors import DeploymentError, escape
from packager.runtime.manifest import COPY_AGAIN

MAGIC = b"PKGRPARM"
VERSION = 1
PAYLOAD_OFFSET = 4096
HEADER = struct.Struct("<8sIIQI4x32s")
_PIECE_BYTES = 1 << 20


def check_weights(path: Path, bundle_id: str) -> None:
    """For a library of version 0.1. Whatever else is wrong with the file, that will name."""
    with suppress(OSError, struct.error):
        if not path.is_file():
            return
        with path.open("rb") as file:
            *kind, size, expected, own_id = HEADER.unpack(file.read(HEADER.size))
            padding, found = file.read(PAYLOAD_OFFSET - HEADER.size), 0
            while piece := file.read(_PIECE_BYTES):
                found = zlib.crc32(piece, found)
            is_whole = file.tell() == PAYLOAD_OFFSET + size
        is_ours = kind == [MAGIC, VERSION, PAYLOAD_OFFSET] and own_id == bundle_id.encode()
        if is_whole and is_ours and (found != expected or any(padding)):
            raise DeploymentError(
                f"{escape(path)} is damaged: it does not match its checksum{COPY_AGAIN}"
            )
