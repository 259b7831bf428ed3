"""Reads an ONNX file, with a plain word for each way that can fail."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import onnx
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

from packager.errors import PackagerError
from packager.import_.foreign import HEAD_BYTES, ONNX_START, refuse_foreign, refuse_if_foreign
from packager.ir.limits import SUBGRAPHS

_LARGEST_PROTOBUF = (1 << 31) - 1
_PIECE_BYTES = 1 << 20
# Nothing reads these fields, so they may be in any encoding.
_COMMENTS = ("doc_string", "metadata_props", "producer_name", "producer_version", "value_info")


def read_model(path: str | os.PathLike[str]) -> onnx.ModelProto:
    """The model, with external weights left where they are."""
    content = _read_bytes(Path(path))
    try:
        model = onnx.ModelProto.FromString(content)
    except DecodeError as error:
        if _nests_too_deeply(content):
            raise SUBGRAPHS.error(f"{path} nests too deeply to be read") from None
        if "alloc" in str(error).lower():
            raise MemoryError from None
        model = onnx.ModelProto()
    if model.HasField("graph") and model.opset_import and _is_text(model):
        return model
    refuse_foreign(Path(path), content, by_suffix=True)
    if not content or content.startswith(ONNX_START):
        raise PackagerError(
            f"{path} is truncated or damaged ({len(content):,} bytes)\n"
            "  download or export the model again"
        )
    raise PackagerError(f"{path} is not an ONNX model\n  export the model to ONNX first")


def _read_bytes(path: Path) -> bytes:
    try:
        refuse_if_foreign(path)
        with path.open("rb") as file:
            if (size := os.fstat(file.fileno()).st_size) > _LARGEST_PROTOBUF:
                refuse_foreign(path, file.read(HEAD_BYTES), by_suffix=True)
                raise PackagerError(
                    f"{path} has {size:,} bytes, and an ONNX file holds less than 2 GiB\n"
                    "  export the model with its weights as external data"
                )
            return file.read(size) if size else _read_stream(path, file)
    except OSError as error:
        raise PackagerError(
            f"cannot read the model {path}: {error.strerror}\n  give the path of an .onnx file"
        ) from None


def _read_stream(path: Path, file: BinaryIO) -> bytes:
    """A pipe or a device, which may never end. Its start is enough to refuse most."""
    content = io.BytesIO()
    content.write(head := file.read(HEAD_BYTES))
    while head.startswith(ONNX_START) and (piece := file.read(_PIECE_BYTES)):
        if content.tell() + len(piece) > _LARGEST_PROTOBUF:
            raise PackagerError(
                f"{path} goes on past 2 GiB, and an ONNX file holds less\n"
                "  save the model to a file, with its weights as external data"
            )
        content.write(piece)
    return content.getvalue()


def _nests_too_deeply(content: bytes) -> bool:
    """Not every protobuf says why it fails, so this reads the file one level at a time."""

    def inner(messages: list[bytes], kind: type[Message], name: str) -> list[bytes]:
        number = kind.DESCRIPTOR.fields_by_name[name].number
        sets: list[Any] = [UnknownFieldSet(Empty.FromString(each)) for each in messages]
        fields = (field for each in sets for field in each)
        return [f.data for f in fields if f.field_number == number and isinstance(f.data, bytes)]

    try:
        nodes = inner(inner([content], onnx.ModelProto, "graph"), onnx.GraphProto, "node")
        nodes += inner(inner([content], onnx.ModelProto, "functions"), onnx.FunctionProto, "node")
        for _ in range(SUBGRAPHS.most + 1):
            graphs = inner(inner(nodes, onnx.NodeProto, "attribute"), onnx.AttributeProto, "g")
            nodes = inner(graphs, onnx.GraphProto, "node")
    except DecodeError:
        return False
    return bool(graphs)


def _is_text(message: Message) -> bool:
    """Whether all names are UTF-8. Protobuf hands out those that are not as bytes."""
    if isinstance(message, onnx.TensorProto):  # listing its fields would copy the weights
        return isinstance(message.name, str) and all(map(_is_text, message.external_data))
    for field, content in message.ListFields():
        if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE) and field.name not in _COMMENTS:
            for part in [content] if isinstance(content, str | bytes | Message) else content:
                if isinstance(part, bytes) or (isinstance(part, Message) and not _is_text(part)):
                    return False
    return True


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def qualified(op: str, domain: str) -> str:
    return f"{domain}.{op}" if domain_of(domain) else op


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in imports}


def check_model(model: onnx.ModelProto) -> None:
    if not model.HasField("graph") or not model.opset_import:
        raise PackagerError("the model has no graph or no opset\n  export it again")
    opset, newest = opsets_of(model.opset_import).get("", 0), onnx.defs.onnx_opset_version()
    if opset > newest:
        raise PackagerError(
            f"the model uses opset {opset}, and the installed onnx package knows up to {newest}\n"
            "  upgrade it with: pip install --upgrade onnx"
        )
