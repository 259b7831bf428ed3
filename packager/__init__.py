"""Packager: an ahead-of-time compiler from ONNX models to self-contained libraries."""

import importlib
from typing import TYPE_CHECKING, Any

from packager.errors import PackagerError, explain_missing_compiler
from packager.runtime import Model, Signature, TensorInfo, load
from packager.version import VERSION as __version__  # noqa: F401, N811

if TYPE_CHECKING:
    from packager.building import build
    from packager.tuning import autotune

__all__ = ["Model", "PackagerError", "Signature", "TensorInfo", "autotune", "build", "load"]

_COMPILER_MODULES = {"build": "packager.building", "autotune": "packager.tuning"}


def __getattr__(name: str) -> Any:
    # The compiler loads on first use, so that running a bundle needs only numpy and cffi.
    if name not in _COMPILER_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        with explain_missing_compiler():
            return getattr(importlib.import_module(_COMPILER_MODULES[name]), name)
    except PackagerError as error:
        message = str(error)

    def refuse(*_: object, **__: object) -> None:  # not sooner, or `import *` would fail
        raise PackagerError(message)

    return refuse
