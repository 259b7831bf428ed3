"""Packager: an ahead-of-time compiler from ONNX models to self-contained libraries."""

import importlib
from typing import TYPE_CHECKING, Any

from packager.errors import DeploymentError, PackagerError, RequestError, explain_missing_compiler
from packager.runtime.version import VERSION as __version__  # noqa: F401, N811

if TYPE_CHECKING:
    from packager.building import build
    from packager.runtime.model import Model, load
    from packager.runtime.signature import Signature, TensorInfo
    from packager.tuning import autotune

__all__ = [
    "DeploymentError",
    "Model",
    "PackagerError",
    "RequestError",
    "Signature",
    "TensorInfo",
    "autotune",
    "build",
    "load",
]

_HOMES = {
    **dict.fromkeys(("Model", "load"), "packager.runtime.model"),
    **dict.fromkeys(("Signature", "TensorInfo"), "packager.runtime.signature"),
    "build": "packager.building",
    "autotune": "packager.tuning",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> Any:
    # Each part loads on first use. So running a bundle needs only numpy and cffi, and the command
    # is ready for Ctrl-C before it waits for any library.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        with explain_missing_compiler():
            return getattr(importlib.import_module(_HOMES[name]), name)
    except PackagerError as error:
        message = str(error)

    def refuse(*_: object, **__: object) -> None:  # not sooner, or `import *` would fail
        raise PackagerError(message)

    return refuse
