"""A model that has been read, and the files beside it that hold its weights."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import Message

from packager.import_.data_files import data_file, model_files
from packager.import_.model_file import read_model
from packager.support.files import Use
from packager.support.notices import logger


class Source:
    def __init__(self, model: str | os.PathLike[str] | onnx.ModelProto) -> None:
        self.path = None if isinstance(model, onnx.ModelProto) else Path(model)
        self._held = [model if isinstance(model, onnx.ModelProto) else read_model(model)]
        entries = _locations(self._held[0]) if self.path else ()
        self.data_files = sorted({entry.value for entry in entries})
        self.metadata = {
            _as_text(entry.key): _as_text(entry.value) for entry in self._held[0].metadata_props
        }
        self.weight_bytes = 0  # of those that the outputs need, once it has been imported
        self.warnings: set[str] = set()  # given so far: each shape imports the model again

    @staticmethod
    def of(model: str | os.PathLike[str] | onnx.ModelProto | Source) -> Source:
        return model if isinstance(model, Source) else Source(model)

    def files(self) -> list[Use]:
        return model_files(self.path, self.data_files)

    def take(self) -> onnx.ModelProto:
        """The model. It holds a copy of every weight, so a file is read again rather than kept."""
        if self.path and not self._held:
            return read_model(self.path)
        return self._held.pop() if self.path and self.path.is_file() else self._held[0]


def resolve_data_files(model: onnx.ModelProto, path: Path) -> Path:
    """For another reader of the model: make its locations real, and relative to the result."""
    entries = list(_locations(model))
    real = {name: data_file(path, name) for name in dict.fromkeys(e.value for e in entries)}
    folder = Path(os.path.commonpath([file.parent for file in real.values()] or [path.parent]))
    for entry in entries:
        entry.value = str(real[entry.value].relative_to(folder))
    return folder.absolute()


def _as_text(field: str | bytes) -> str:
    """Protobuf hands out a string that is not UTF-8 as bytes."""
    if isinstance(field, str):
        return field
    text = field.decode(errors="replace")
    logger.warning(
        "the model's metadata %r is not UTF-8, so the bundle has U+FFFD for those bytes\n"
        "  save it as UTF-8",
        text[:40],
    )
    return text


def _locations(message: Message) -> Iterator[onnx.StringStringEntryProto]:
    """Of every tensor: attributes, subgraphs and functions have them too."""
    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL:
            yield from (entry for entry in message.external_data if entry.key == "location")
    elif not isinstance(message, onnx.ValueInfoProto | onnx.StringStringEntryProto):
        for field, content in message.ListFields():
            if field.type == field.TYPE_MESSAGE:
                for part in [content] if isinstance(content, Message) else content:
                    yield from _locations(part)
