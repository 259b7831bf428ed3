"""Reading and writing .npy and .npz files.

The archives go through zipfile, because `numpy.savez` takes names as keywords: it fails on a
tensor called "file" and drops one called "allow_pickle".
"""

from __future__ import annotations

import io
import math
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from packager.commands.console.terminal import format_shape
from packager.errors import PackagerError, escape, quote
from packager.runtime.signature import plain_dtype
from packager.support.files import replacing

_ZIP_MAGIC = b"PK"
_MAX_MEMBER_NAME_BYTES = 0xFFFF
_HOW_TO_SAVE = "save numeric arrays with numpy.savez(path, NAME=array), or one with numpy.save"
_RAW = (np.dtype("V1"), np.dtype("V2"))  # all that an .npy file records of ml_dtypes' types


@dataclass(frozen=True)
class StoredArray:
    """What a file declares. It may be wrong and huge, so look before you `read`."""

    dtype: np.dtype
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


def list_arrays(path: Path) -> dict[str, StoredArray]:
    """Those of an .npz or .npy file, whatever it is called. An .npy file's is named arr_0."""
    content = _content(path)
    with _explaining(path):
        if content.startswith(npy.MAGIC_PREFIX):
            return {"arr_0": _stored(path, "it", partial(io.BytesIO, content), len(content))}
        archive, arrays = zipfile.ZipFile(io.BytesIO(content)), {}
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            if name in arrays:
                raise ValueError(f"it has two arrays named {quote(name)}")
            subject, opener = f"{quote(member.filename)} in it", partial(archive.open, member)
            arrays[name] = _stored(path, subject, opener, member.file_size)
        return arrays


def _content(path: Path) -> bytes:
    """All at once, as zipfile cannot seek in a pipe."""
    try:
        with path.open("rb") as file:
            head = file.read(len(npy.MAGIC_PREFIX))
            if head.startswith((npy.MAGIC_PREFIX, _ZIP_MAGIC)):
                return head + file.read()
    except OSError as error:
        raise PackagerError(
            f"cannot read {path}: {error.strerror}\n  give --inputs an .npz or .npy file"
        ) from error
    raise PackagerError(f"{path} is not an .npz or .npy file\n  {_HOW_TO_SAVE}")


def _stored(path: Path, subject: str, opener: Callable[[], IO[bytes]], size: int) -> StoredArray:
    with opener() as file:
        if file.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX:
            raise ValueError(f"{subject} is not an array")
        # Version 3 differs from 2 only in how it spells the names of fields.
        is_first_version = file.read(2)[:1] == b"\x01"
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        held = size - file.tell()
    if dtype.hasobject:
        raise ValueError(f"{subject} holds pickled Python objects, which are never loaded")
    if dtype.kind not in "biufc" and dtype not in _RAW:
        raise ValueError(f"{subject} holds {dtype}, not numbers")
    # Exactly, since zipfile checks a CRC only at a member's end.
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != held:
        raise ValueError(
            f"{subject} is truncated or damaged: it declares {dtype} {format_shape(shape)}, "
            f"and has {held:,} bytes of data"
        )

    def read() -> np.ndarray:
        with _explaining(path), opener() as file:
            return npy.read_array(file, allow_pickle=False)

    return StoredArray(dtype, shape, read)


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # as of a header that Python 2 wrote
            yield
    except Exception as error:  # zipfile, zlib and numpy raise many types for a damaged file
        reason = escape(str(error).partition("\n")[0]) or "it is truncated or damaged"
        raise PackagerError(
            f"cannot read the arrays in {path}: {reason}\n  {_HOW_TO_SAVE}"
        ) from error


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write an .npz file, or an .npy file if it is called so: whole, or not at all."""
    arrays = {name: array.view(plain_dtype(array.dtype)) for name, array in arrays.items()}
    single = path.suffix == ".npy"
    if single and len(arrays) != 1:
        raise PackagerError(
            f"{path} can hold one array, but the model has {len(arrays)} outputs\n"
            "  give --outputs an .npz file"
        )
    with replacing(path, "--outputs") as file:
        if single:
            npy.write_array(file, next(iter(arrays.values())), allow_pickle=False)
        else:
            _write_archive(file, arrays)


def _write_archive(file: IO[bytes], arrays: Mapping[str, np.ndarray]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            # numpy looks a key up as a member first, so "y" must not shadow a tensor "y.npy".
            member = name if f"{name}.npy" in arrays else f"{name}.npy"
            if "\0" in member or len(member.encode()) > _MAX_MEMBER_NAME_BYTES:
                raise PackagerError(
                    f"an .npz file cannot hold an array named {quote(name)}\n"
                    "  rename this output in the model"
                )
            with archive.open(member, "w", force_zip64=True) as stream:
                npy.write_array(stream, array, allow_pickle=False)
