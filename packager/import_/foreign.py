"""Names a file that is no ONNX model, and says how to get one from it. Needs no onnx."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from packager.errors import PackagerError, escape

HEAD_BYTES = 4096
ONNX_START = b"\x08"  # the tag of the IR version, which every ONNX writer puts first


@dataclass(frozen=True)
class _ForeignFormat:
    name: str
    way_out: str
    head: bytes = b"(?!)"  # a pattern for how its files start
    suffixes: tuple[str, ...] = ()  # which tell only if no pattern does


_TF2ONNX = "convert it with tf2onnx: python -m tf2onnx.convert {} --output model.onnx"
_TORCH_EXPORT = 'torch.onnx.export(model.eval(), (example_input,), "model.onnx"{})'
_OPTIMUM = "export the model that it is from: optimum-cli export onnx --model NAME FOLDER"
_ZIP = rb"PK\x03\x04.{26}"
_LFS_POINTER = _ForeignFormat(
    "a Git LFS pointer, not the file itself",
    "fetch it with: git lfs pull",
    rb"version https://git-lfs\.github\.com/spec/",
)
_SAVED_MODEL = _ForeignFormat(
    "a TensorFlow SavedModel, not ONNX",
    _TF2ONNX.format("--saved-model FOLDER"),
    rb"\x08\x01\x12[\x80-\xff]{0,4}[\x00-\x7f]\x0a.*(serve|tensorflow)",
)
_FORMATS = (
    _LFS_POINTER,
    _ForeignFormat(
        "a TFLite model, not ONNX", _TF2ONNX.format("--tflite FILE"), rb".{4}TFL3", (".tflite",)
    ),
    _ForeignFormat(
        "a PyTorch TorchScript archive, not ONNX",
        "load it with torch.jit.load, then convert it: " + _TORCH_EXPORT.format(", dynamo=False"),
        _ZIP + rb".*/(code/__torch__|constants\.pkl)",
    ),
    _ForeignFormat(
        "a PyTorch file, not ONNX",
        "load it into its model, then convert that: " + _TORCH_EXPORT.format(""),
        # A zip archive, or before PyTorch 1.6 a pickle of this number.
        _ZIP + rb"[^/]*/(data\.pkl|data/|archive_format|byteorder)"
        rb"|\x80.{1,10}\x8a\x0a\x6c\xfc\x9c\x46",
        (".pt", ".pth", ".pt2", ".ptl"),
    ),
    _ForeignFormat(
        "an MXNet file, not ONNX",
        'convert it with MXNet 1.9: mxnet.onnx.export_model("NAME-symbol.json", '
        '"NAME-0000.params", [input_shape], [numpy.float32], "model.onnx")',
        rb'\x12\x01\0{14}|\s*\{\s*"nodes"\s*:\s*\[\s*\{\s*"op"\s*:',
        ("-symbol.json", ".params"),
    ),
    _ForeignFormat(
        "a safetensors file, which holds weights but no graph",
        _OPTIMUM,
        rb'.{4}\0{4}\{\s*"',
        (".safetensors",),
    ),
    _ForeignFormat("a GGUF file, which holds weights but no graph", _OPTIMUM, rb"GGUF", (".gguf",)),
    _ForeignFormat(
        "in onnxruntime's own format, not ONNX",
        "give the .onnx file that it was converted from",
        rb".{4}ORTM",
        (".ort",),
    ),
    _ForeignFormat(
        "a Keras model or another HDF5 file, not ONNX",
        'load it with Keras, then convert it: model.export("model.onnx", format="onnx")',
        rb"\x89HDF\r\n|" + _ZIP + rb"metadata\.json.*keras_version",
        (".h5", ".keras"),
    ),
    _SAVED_MODEL,
    _ForeignFormat(
        "a TensorFlow graph, not ONNX",
        _TF2ONNX.format("--graphdef FILE --inputs INPUT:0 --outputs OUTPUT:0"),
        rb"\x0a.*\x12(\x0bPlaceholder|\x05Const)",
    ),
    _ForeignFormat(
        "a Python pickle, not ONNX",
        "load it with the framework that saved it, such as PyTorch, and export it to ONNX",
        rb"\x80[\x02-\x05]",
    ),
)


def refuse_foreign(path: Path, head: bytes, *, by_suffix: bool = False) -> None:
    """`head` is how the file starts. Its name is evidence only once it is known not to be ONNX."""
    for each in _FORMATS:
        _refuse_if_it_starts_as(each, path, head)
    for each in _FORMATS if by_suffix else ():
        if path.name.lower().endswith(each.suffixes):
            raise PackagerError(f"{path} seems to be {each.name}\n  {each.way_out}")


def refuse_lfs_pointer(path: Path, head: bytes) -> None:
    _refuse_if_it_starts_as(_LFS_POINTER, path, head)


def refuse_if_foreign(path: Path) -> None:
    """By its first bytes, before gigabytes of it are read."""
    if (path / "saved_model.pb").is_file():
        raise _refusal(_SAVED_MODEL, path)
    if path.is_file():
        with path.open("rb") as file:
            head = file.read(HEAD_BYTES)
        if not head.startswith(ONNX_START):
            refuse_foreign(path, head)


def _refuse_if_it_starts_as(format_: _ForeignFormat, path: Path, head: bytes) -> None:
    if re.match(format_.head, head[:HEAD_BYTES], re.DOTALL):
        raise _refusal(format_, path)


def _refusal(format_: _ForeignFormat, path: Path) -> PackagerError:
    return PackagerError(f"{escape(str(path))} is {format_.name}\n  {format_.way_out}")
