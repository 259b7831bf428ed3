"""Files, memory and function calls in the process of driver.c."""

from __future__ import annotations

import io
import itertools
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import IO

import numpy as np

from packager.errors import DeploymentError, escape
from packager.remote.abi import Abi
from packager.remote.connection import MAKE_ROOM, Connection
from packager.remote.cpus import cpu_name_in
from packager.remote.site import RemoteSite

_Request = IntEnum(
    "_Request",
    "PUT GET REMOVE MAP UNMAP WRITE FILL READ LOAD UNLOAD SYMBOL CALL CALL_DOUBLE REPEAT",
    start=0,
)
_WORDS, _MAX_ARGUMENTS = 10, 7
_CHUNK = 1 << 20


class _RefusedError(Exception):
    """The driver's reason."""


@dataclass(frozen=True)
class GuardedMemory:
    """Remote memory, with a guard page on each side."""

    mapping: int
    mapping_bytes: int
    start: int
    bytes: int  # whole pages


class Driver:
    def __init__(self, site: RemoteSite, abi: Abi) -> None:
        self.site, self.abi = site, abi
        self._connection = Connection(site, abi)
        self._program = PurePosixPath(os.fsdecode(self._reply())).name
        self._file_numbers = itertools.count()

    def close(self) -> None:
        self._connection.close()

    @property
    def emulator(self) -> str | None:
        """The name of the program that interprets the driver, if one does."""
        if self._program not in ("", "driver") and not self._program.startswith("ld-"):
            return self._program
        machine = self._connection.machine
        return "an emulator" if machine and not self.abi.runs_on(machine) else None

    @cached_property
    def cpu(self) -> str:
        self._request(_Request.GET, text="/proc/cpuinfo")
        name = cpu_name_in(self._reply().decode(errors="replace")) or self._connection.machine
        if self.emulator:
            return f"{self.abi.architecture} emulated by {self.emulator} on {name}"
        return name

    def put(self, file: IO[bytes], name: str) -> str:
        """Upload a file, and return its path from the driver's folder."""
        path, size = f"./{next(self._file_numbers)}-{name}", file.seek(0, os.SEEK_END)
        file.seek(0)
        self._request(_Request.PUT, size, text=path)
        for start in range(0, size, _CHUNK):
            count = min(_CHUNK, size - start)
            self._connection.send(file.read(count).ljust(count, b"\0"))  # if it shrank meanwhile
        try:
            self._reply()
        except _RefusedError as error:
            parent = escape(Path(self._connection.folder).parent)
            raise DeploymentError(
                f"cannot copy {name} ({size:,} bytes) to {parent} "
                f"on {self.site.machine}: {error}{MAKE_ROOM}"
            ) from None
        return path

    def remove(self, path: str) -> None:
        self._request(_Request.REMOVE, text=path)

    def map(self, size: int) -> GuardedMemory:
        self._request(_Request.MAP, size)
        try:
            return GuardedMemory(*struct.unpack("<4Q", self._reply()))
        except _RefusedError as error:
            raise DeploymentError(
                f"cannot allocate {size:,} bytes {self.site}: {error}\n"
                "  free some memory there, or build for smaller inputs"
            ) from None

    def unmap(self, memory: GuardedMemory) -> None:
        self._request(_Request.UNMAP, memory.mapping, memory.mapping_bytes)

    def write(self, address: int, data: bytes | np.ndarray) -> None:
        content = data if isinstance(data, bytes) else data.tobytes()
        self._request(_Request.WRITE, address, len(content))
        self._connection.send(content)

    def fill(self, address: int, size: int, byte: int) -> None:
        self._request(_Request.FILL, address, size, byte)

    def read(self, address: int, size: int) -> bytes:
        self._request(_Request.READ, address, size)
        return self._reply()

    def read_text(self, address: int) -> str:
        self._request(_Request.READ, address, 0, True)
        return self._reply().decode(errors="replace")

    def words(self, *values: int) -> bytes:
        """As an array of the target's pointers."""
        return struct.pack(f"<{len(values)}{self.abi.word_format}", *values)

    def load(self, library: bytes, name: str) -> int:
        path = self.put(io.BytesIO(library), name)
        self._request(_Request.LOAD, text=path)
        self.remove(path)
        return self._found(f"cannot load {name}")

    def unload(self, library: int) -> None:
        self._request(_Request.UNLOAD, library)

    def symbol(self, library: int, name: str) -> int:
        self._request(_Request.SYMBOL, library, text=name)
        return self._found(f"cannot find {name}")

    def call(self, function: int, *arguments: int, returns: str = "i") -> int:
        """`returns` is a code of `struct`. A function without a result gives any number."""
        self._request(_Request.CALL, function, *arguments)
        return int(struct.unpack_from(f"<{returns}", self._reply())[0])

    def call_double(self, function: int, *arguments: int) -> float:
        self._request(_Request.CALL_DOUBLE, function, *arguments)
        return float(struct.unpack("<d", self._reply())[0])

    def repeat(
        self, function: int, arguments: Sequence[int], seconds: float, at_least: int
    ) -> np.ndarray | None:
        """Time calls remotely, until both the time and the count are reached. None if one fails.

        Each row has a call's seconds, then the doubles that it wrote, if its sixth and seventh
        arguments are an array of them and its length.
        """
        padded = [*arguments, *[0] * (_MAX_ARGUMENTS - len(arguments))]
        self._request(_Request.REPEAT, function, *padded, round(seconds * 1e9), at_least)
        try:
            table = self._reply()
        except _RefusedError as error:
            raise DeploymentError(f"cannot time {self.site}: {error}\n  free some memory") from None
        return np.frombuffer(table, "<f8").reshape(-1, 1 + padded[-1]) if table else None

    def _found(self, failure: str) -> int:
        try:
            return int.from_bytes(self._reply(), "little")
        except _RefusedError as error:
            raise DeploymentError(
                f"{failure} {self.site}: {error}\n"
                "  build it again, with the --target and --libc of that system"
            ) from None

    def _request(self, kind: _Request, *words: int, text: str = "") -> None:
        name, padding = os.fsencode(text), [0] * (_WORDS - len(words))
        header = struct.pack(f"<{2 + _WORDS}Q", kind, len(name), *words, *padding)
        self._connection.send(header + name)

    def _reply(self) -> bytes:
        has_failed, size = struct.unpack("<2Q", self._connection.receive(16))
        if has_failed > 1:
            raise DeploymentError(
                f"the replies {self.site} are garbled\n"
                "  the runner must pass on standard input and output, and add nothing"
            )
        data = self._connection.receive(size)
        if has_failed:
            raise _RefusedError(data.decode(errors="replace"))
        return data
