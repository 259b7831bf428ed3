"""A model that has been read, and the files beside it that hold its weights."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath

import onnx
from google.protobuf.message import Message

from packager.import_.model_file import read_model


@dataclass(frozen=True)
class Source:
    proto: onnx.ModelProto
    folder: Path | None

    @staticmethod
    def of(model: str | os.PathLike[str] | onnx.ModelProto | Source) -> Source:
        if isinstance(model, Source):
            return model
        if isinstance(model, onnx.ModelProto):
            return Source(model, None)
        return Source(read_model(model), Path(model).parent)

    def data_files(self) -> list[str]:
        """Relative to the folder. The importer reads none that lies outside it."""
        found = set(_locations(self.proto)) if self.folder else set()
        return sorted(
            n for n in found if not (PurePath(n).is_absolute() or ".." in PurePath(n).parts)
        )


def _locations(message: Message) -> Iterator[str]:
    """Of every tensor: attributes, subgraphs and functions have them too."""
    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL:
            yield from (entry.value for entry in message.external_data if entry.key == "location")
    elif not isinstance(message, onnx.ValueInfoProto | onnx.StringStringEntryProto):
        for field, content in message.ListFields():
            if field.type == field.TYPE_MESSAGE:
                for part in [content] if isinstance(content, Message) else content:
                    yield from _locations(part)
