"""ONNX's node cases whose inputs and outputs are all tensors of numbers or bool."""

from __future__ import annotations

import functools
import hashlib
import os
import pickle
import tempfile
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto

from packager.emit.cache import cache_entry
from packager.import_.survey import nested_nodes
from packager.ir.dtype import DType
from packager.onnx_backend import as_array, shape_inputs

_OTHER_FLOATS = {TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE}
_NARROW_TYPES = {dtype.value for dtype in DType if dtype.is_narrow}
MAX_SIZE = 256  # above every computed extent of the cases
RANDOM = "random"  # such a case expects the numbers that numpy drew
_OUT_OF_SCOPE = {
    "ImageDecoder": "image decoding",
    "Bernoulli": RANDOM,
    "RandomUniformLike": RANDOM,
}


@dataclass(frozen=True)
class Case:
    name: str
    operator: str  # the one under test, also where the model is its expansion
    model: bytes
    inputs: tuple[np.ndarray, ...]
    expected: tuple[np.ndarray, ...]
    rtol: float
    atol: float
    has_other_floats: bool  # float16, bfloat16 or float64: these cases are counted apart
    out_of_scope: str  # why no bundle can pass it, if none can
    has_narrow_types: bool = False  # float8, float4, int4 or int2: counted apart too
    opened: tuple[int, ...] = ()  # the extents of its inputs that are ranged dimensions
    max_size: int | None = None  # with one, the inputs that decide a shape are fed, not bound


@functools.cache
def all_cases() -> list[Case]:
    """By name. They take seconds to generate, so they are kept in the user's cache."""
    digest = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:16]
    key = f"conformance-{onnx.__version__}-{np.__version__}-{digest}"
    with tempfile.TemporaryDirectory() as last_resort:
        path = cache_entry(key, Path(last_resort)) / "cases.pickle"
        if not path.exists():
            staged = path.with_name(str(os.getpid()))
            staged.write_bytes(pickle.dumps(_generate()))
            staged.replace(path)
        cases: list[Case] = pickle.loads(path.read_bytes())
    return cases


def _generate() -> list[Case]:
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        generated = {case.name: case for case in collect_testcases()}
    cases = []
    for name, case in sorted(generated.items()):
        unexpanded = generated.get(name.rpartition("_expanded")[0], case).model
        assert case.model and case.data_sets and unexpanded
        graph = case.model.graph
        ports = [info.type.tensor_type for info in (*graph.input, *graph.output)]
        if any(port.elem_type in (TensorProto.UNDEFINED, TensorProto.STRING) for port in ports):
            continue
        inputs, expected = (tuple(map(as_array, arrays)) for arrays in case.data_sets[0])
        excuses = (_OUT_OF_SCOPE.get(node.op_type) for node in nested_nodes(graph.node))
        cases.append(
            Case(
                name,
                unexpanded.graph.node[-1].op_type,
                case.model.SerializeToString(),
                inputs,
                expected,
                case.rtol,
                case.atol,
                any(port.elem_type in _OTHER_FLOATS for port in ports),
                next(filter(None, excuses), ""),
                any(port.elem_type in _NARROW_TYPES for port in ports),
            )
        )
    return cases


def fed(case: Case) -> Case:
    """With no input bound as a constant, and `--max-size` as its only flag."""
    return replace(case, max_size=MAX_SIZE)


def binds_inputs(case: Case) -> bool:
    """Unless it is `fed`."""
    return bool(shape_inputs(onnx.ModelProto.FromString(case.model).graph))
