"""The loader: runs a bundle on numpy arrays. It needs only numpy and cffi."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload

import numpy as np

from packager.device_array import DeviceArray, OnDevice, read_device_array, stream_handle
from packager.errors import PackagerError
from packager.manifest import read_manifest
from packager.native import NativeModel, Options

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

__all__ = [
    "Model",
    "TensorInfo",
    "gpu_name",
    "load",
    "profile",
    "read_manifest",
    "thread_count",
    "variant_index",
]

_MAX_THREADS = 1024  # as in the C runtime


@dataclass(frozen=True)
class TensorInfo:
    """An input or output of a model."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    *,
    device: int | None = None,
    stream: object = None,
) -> Model:
    """Open the bundle in the folder `path`.

    `threads` defaults to the number of cores that this process may use. For a CUDA bundle,
    `device` is the GPU's number, and `stream` the one to run in: a handle, or a stream object
    of pycuda, PyTorch or CuPy.
    """
    return Model(path, threads, device=device, stream=stream)


class Model:
    """An open bundle, from `load`. Threads may share it: their runs take turns."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        threads: int | None = None,
        *,
        device: int | None = None,
        stream: object = None,
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise PackagerError(
                f"the bundle's path is of type {type(path).__name__}\n  give a str or a Path"
            )
        manifest = read_manifest(path)
        self._name: str = manifest["name"]
        self._inputs = tuple(map(_tensor_info, manifest["inputs"]))
        self._outputs = tuple(map(_tensor_info, manifest["outputs"]))
        self._input_names = frozenset(info.name for info in self._inputs)
        self._output_names = frozenset(info.name for info in self._outputs)
        self._has_gpu = manifest.get("gpu") is not None
        self._stream = stream  # which would be destroyed with its last reference
        options = Options(_threads(threads), _device(device), stream_handle(stream))
        if not self._has_gpu and (options.device or options.stream):
            raise PackagerError(
                f"{'device' if options.device else 'stream'} is set, but {path} runs on the CPU\n"
                "  leave it out, or build with --target cuda"
            )
        self._native: NativeModel | None = self._open(Path(path), manifest, options)

    def _open(self, directory: Path, manifest: Mapping[str, Any], options: Options) -> NativeModel:
        return NativeModel(directory, manifest, options)

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self._inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._outputs

    @overload
    def run(
        self,
        inputs: Mapping[str, ArrayLike | OnDevice],
        out: Mapping[str, np.ndarray] | None = None,
    ) -> dict[str, np.ndarray]: ...

    @overload
    def run(
        self, inputs: Mapping[str, ArrayLike | OnDevice], out: Mapping[str, np.ndarray | OnDevice]
    ) -> dict[str, Any]: ...

    def run(
        self, inputs: Mapping[str, ArrayLike | OnDevice], out: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Return the outputs by name, in the model's order. The caller owns them.

        Those named in `out` are written into the arrays given there. Nothing is ever cast.
        A CUDA bundle also takes arrays on its GPU, by `__cuda_array_interface__`.
        """
        return self._run(inputs, out, None)

    def close(self) -> None:
        """Free the model's threads and memory, once any run that is under way has finished."""
        # Each run holds a reference, so no lock is needed, and none can be inherited by a fork.
        self._native = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<packager.Model {self._name}{'' if self._native else ', closed'}>"

    def __reduce__(self) -> str:
        raise PackagerError(
            "an open model cannot be pickled or copied\n  call packager.load where it is needed"
        )

    def _open_native(self) -> NativeModel:
        native = self._native
        if native is None:
            raise PackagerError("the model is closed\n  open it again with packager.load")
        return native

    def _run(
        self,
        inputs: Mapping[str, Any],
        out: Mapping[str, Any] | None,
        seconds: list[float] | None,
    ) -> dict[str, Any]:
        self._open_native()
        if type(inputs) is not dict or inputs.keys() != self._input_names:
            _check_names("input", inputs, self._inputs, need_all=True)
        if out is None:
            out = {}
        elif type(out) is not dict or not out.keys() <= self._output_names:
            _check_names("output", out, self._outputs, need_all=False)

        results, buffers = {}, []
        for info in self._outputs:
            if info.name in out:
                results[info.name] = given = out[info.name]
                buffers.append(self._on_gpu("output", info, given) or _output_buffer(info, given))
            else:
                results[info.name] = fresh = np.empty(info.shape, info.dtype)
                buffers.append(fresh)
        arrays = [
            self._on_gpu("input", info, inputs[info.name])
            or _input_array(info, inputs[info.name], out)
            for info in self._inputs
        ]
        error = self._open_native().run(arrays + buffers, seconds)
        if error is not None:
            raise PackagerError(error)
        return results

    def _on_gpu(self, role: str, info: TensorInfo, value: object) -> DeviceArray | None:
        if isinstance(value, np.ndarray):
            return None
        subject, is_written = f"{role} {_quoted(info.name)}", role == "output"
        if self._has_gpu:
            return read_device_array(subject, value, info.dtype, info.shape, is_written=is_written)
        # One that can turn itself into a numpy array does so, or says why not.
        if not hasattr(value, "__array__") and hasattr(value, "__cuda_array_interface__"):
            raise PackagerError(
                f"{subject} is on a GPU, and this model runs on the CPU\n"
                "  pass a numpy array, or build with --target cuda"
            )
        return None


def profile(model: Model, inputs: Mapping[str, ArrayLike]) -> list[float]:
    """Run once, and return the seconds that each of graph.json's nodes took."""
    seconds: list[float] = []
    model._run(inputs, None, seconds)
    return seconds


def thread_count(model: Model) -> int:
    """Return the number of threads that a run uses, the caller's included."""
    return model._open_native().threads()


def variant_index(model: Model) -> int:
    """Return which of graph.json's variants runs on this CPU, or 0 if it lists none."""
    return model._open_native().variant()


def gpu_name(model: Model) -> str | None:
    """Return the name of the GPU that runs a CUDA bundle."""
    return model._open_native().gpu() if model._has_gpu else None


def _device(device: object) -> int:
    if device is None:
        return 0
    number = int(device) if isinstance(device, int | np.integer) else -1
    if 0 <= number < 2**31 and not isinstance(device, bool):
        return number
    raise PackagerError(f"cannot run on device {device!r}\n  give a GPU's number, such as 0")


def _threads(threads: object) -> int:
    if threads is None:
        return 0
    count = int(threads) if isinstance(threads, int | np.integer) else -1
    if 0 <= count <= _MAX_THREADS and not isinstance(threads, bool):
        return count
    raise PackagerError(
        f"cannot run on {threads!r} threads\n"
        f"  ask for 1 to {_MAX_THREADS}, or leave it out for the cores that this process may use"
    )


def _tensor_info(port: Mapping[str, Any]) -> TensorInfo:
    if port["dtype"] != "bfloat16":
        return TensorInfo(port["name"], np.dtype(port["dtype"]), tuple(port["shape"]))
    try:
        import ml_dtypes  # numpy has no bfloat16 of its own
    except ImportError:
        raise PackagerError(
            f"{_quoted(port['name'])} is bfloat16, which needs the ml_dtypes package\n"
            "  install it with: pip install ml_dtypes"
        ) from None
    return TensorInfo(port["name"], np.dtype(ml_dtypes.bfloat16), tuple(port["shape"]))


def _check_names(role: str, given: object, infos: tuple[TensorInfo, ...], need_all: bool) -> None:
    names = [info.name for info in infos]
    known = f"the model's {role}s are: {_listed(names)}" if names else f"the model has no {role}s"
    if not isinstance(given, Mapping):
        raise PackagerError(
            f"the {role}s must be a dict of name to array, not {type(given).__name__}\n  {known}"
        )
    unknown = [name for name in given if name not in names]
    missing = [name for name in names if name not in given] if need_all else []
    faults = [
        f"{fault} {role}{'s' if len(found) > 1 else ''} {_listed(found)}"
        for fault, found in (("unknown", unknown), ("missing", missing))
        if found
    ]
    if faults:
        raise PackagerError(f"{'; '.join(faults)}\n  {known}")


def _input_array(info: TensorInfo, value: ArrayLike, out: Mapping[str, object]) -> np.ndarray:
    """Return the value as a dense, aligned array, which is a copy only if it has to be."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise PackagerError(
            f"input {_quoted(info.name)} is not an array: {error}\n  pass {_wanted(info)}"
        ) from None
    is_native = array.dtype == info.dtype
    # The other byte order holds the same values, so swapping it is no cast.
    if not is_native and (array.dtype.isnative or array.dtype.newbyteorder() != info.dtype):
        fix = f'convert it with .astype("{info.dtype}")'
        if not isinstance(value, np.ndarray):
            fix = f"pass {_wanted(info)}, not {type(value).__name__}"
        raise PackagerError(
            f"input {_quoted(info.name)} has dtype {array.dtype}, expected {info.dtype}\n  {fix}"
        )
    if array.shape != info.shape:
        raise PackagerError(
            f"input {_quoted(info.name)} has shape {list(array.shape)}, "
            f"expected {list(info.shape)}\n  {_shape_fix(array.shape, info.shape)}"
        )
    flags = array.flags
    if is_native and flags.c_contiguous and flags.aligned:
        return array
    # The library checks for overlap too, but will see only the copy.
    for name, buffer in out.items():
        if isinstance(buffer, np.ndarray) and np.shares_memory(array, buffer):
            raise PackagerError(
                f"output {_quoted(name)} overlaps input {_quoted(info.name)}\n"
                "  give each output a buffer of its own"
            )
    return np.array(array, dtype=info.dtype, order="C")


def _shape_fix(given: tuple[int, ...], expected: tuple[int, ...]) -> str:
    if len(expected) == 4:
        n, c, h, w = expected
        if given == (n, h, w, c):
            return "it looks like NHWC, and the model takes NCHW: use .transpose(0, 3, 1, 2)"
        if given == (h, w, c) and n == 1:
            return "it looks like HWC, and the model takes NCHW: use .transpose(2, 0, 1)[None]"
        if given == (n, w, c, h):
            return "it looks like NCHW, and the model takes NHWC: use .transpose(0, 2, 3, 1)"
    if (1, *given) == expected:
        return "add the batch dimension with [None]"
    return "shapes are fixed when a bundle is built: resize the input, or build for this shape"


def _output_buffer(info: TensorInfo, buffer: object) -> np.ndarray:
    if not isinstance(buffer, np.ndarray):
        fault = f"is of type {type(buffer).__name__}"
    elif buffer.dtype != info.dtype:
        fault = f"has dtype {buffer.dtype}, expected {info.dtype}"
    elif buffer.shape != info.shape:
        fault = f"has shape {list(buffer.shape)}, expected {list(info.shape)}"
    elif not buffer.flags.writeable:
        fault = "is read-only"
    elif not buffer.flags.c_contiguous:
        fault = "is not C-contiguous"
    else:
        return buffer
    raise PackagerError(
        f"the buffer for output {_quoted(info.name)} {fault}\n"
        f"  pass {_wanted(info)} that is writable and C-contiguous"
    )


def _wanted(info: TensorInfo) -> str:
    return f"a numpy array of dtype {info.dtype} and shape {list(info.shape)}"


def _listed(names: Iterable[object]) -> str:
    return ", ".join(map(_quoted, names))


def _quoted(name: object) -> str:
    return json.dumps(name, ensure_ascii=False) if isinstance(name, str) else repr(name)
