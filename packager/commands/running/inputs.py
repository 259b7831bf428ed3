"""The inputs of a run: read from a file, or made up."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from packager.commands.console.terminal import report
from packager.commands.running.array_files import StoredArray, list_arrays
from packager.errors import PackagerError, quote
from packager.runtime.signature import (
    Signature,
    TensorInfo,
    check_names,
    check_shape,
    is_integral,
    pick_signature,
    plain_dtype,
)

SEED = 0
_IMAGE_RANK = 3  # or more
# Operators for which a large integer may be out of range.
_INDEXING = ("Gather", "Scatter", "MaxUnpool", "RoiAlign", "ReverseSequence", "RNN", "GRU", "LSTM")


def read_inputs(
    signatures: Sequence[Signature], path: Path, states: Sequence[Mapping[str, Any]]
) -> tuple[int, dict[str, np.ndarray]]:
    """Which signature the file fits, and its arrays. The run itself refuses a wrong dtype."""
    specs = signatures[0].inputs
    stored = _name_arrays(list_arrays(path), [spec.name for spec in specs], path)
    for name in (state["name"] for state in states if state["name"] in stored):
        if stored.pop(name).read().any():  # a feed for onnxruntime's first run has them
            raise PackagerError(
                f"{path} holds {quote(name)}, which is a state that the bundle keeps\n"
                "  leave it out, or give the inputs of a first run, where it is empty or zero"
            )
    check_names("input", stored, specs, need_all=True)
    number = pick_signature(signatures, [stored[spec.name].shape for spec in specs])
    specs = signatures[number].inputs
    for spec in specs:
        check_shape(spec, stored[spec.name].shape)
    signatures[number].at([stored[spec.name].shape for spec in specs])  # before it is unpacked
    return number, {spec.name: _convert(spec, stored[spec.name].read()) for spec in specs}


def announce_random_inputs() -> None:
    report("note", f"using random inputs (seed {SEED}); give your own with --inputs")


def random_inputs(specs: Sequence[TensorInfo]) -> dict[str, np.ndarray]:
    """Floats are standard normal. Integers are 0 or 1, which serve as indices and as masks."""
    generator = np.random.default_rng(SEED)

    def draw(spec: TensorInfo) -> np.ndarray:
        if is_integral(spec.dtype):
            return np.asarray(generator.integers(2, size=spec.shape), spec.dtype)
        return np.asarray(generator.standard_normal(spec.shape), spec.dtype)

    return {spec.name: draw(spec) for spec in specs}


def safe_inputs(specs: Sequence[TensorInfo], variant: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """`random_inputs`, fitted to what graph.json tells of their use."""
    feed, generator = random_inputs(specs), np.random.default_rng(SEED)
    ops = {op for node in variant["nodes"] for op in node["ops"]}
    may_index = any(word in op for op in ops for word in _INDEXING)
    for spec in (each for each in specs if each.dtype.kind in "iu"):
        is_image = spec.dtype == np.uint8 and len(spec.shape) >= _IMAGE_RANK
        if is_image and not may_index and not is_named_mask(spec.name):
            feed[spec.name] = generator.integers(1, 256, spec.shape, np.uint8)
        elif _may_be_divisor(spec.name, variant):
            feed[spec.name] = np.ones(spec.shape, spec.dtype)
    return feed


def is_named_mask(name: str) -> bool:
    return "mask" in name.lower()


def _may_be_divisor(name: str, variant: Mapping[str, Any]) -> bool:
    """Whether it reaches a kernel that divides, through buffers that may hold integers."""
    buffers = enumerate(variant["buffers"])
    reached = {n for n, each in buffers if (each["region"], each["name"]) == ("input", name)}
    floats = {each["buffer"] for each in variant["tensors"] if "float" in each["dtype"]}
    for node in variant["nodes"]:
        if not reached.isdisjoint(node["reads"]):
            if "Div" in node["ops"] or "Mod" in node["ops"]:
                return True
            reached |= set(node["writes"]) - floats
    return False


def _name_arrays(
    arrays: dict[str, StoredArray], names: list[str], path: Path
) -> dict[str, StoredArray]:
    """Give arrays that were saved without names those of the inputs, in order."""
    unnamed = [f"arr_{position}" for position in range(len(arrays))]
    if not arrays or list(arrays) != unnamed or set(arrays) & set(names):
        return arrays
    listed = ", ".join(map(quote, names)) or "no inputs"
    if len(arrays) != len(names):
        raise PackagerError(
            f"{path} has no names and an array count of {len(arrays)}, "
            f"but the model takes {listed}\n"
            "  save every input by name, with numpy.savez(path, **arrays)"
        )
    if len(names) > 1:
        report("note", f"the arrays in {path} have no names; taking them as {listed}")
    return dict(zip(names, arrays.values(), strict=True))


def _convert(spec: TensorInfo, array: np.ndarray) -> np.ndarray:
    name, dtype = spec.name, spec.dtype
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if array.dtype == plain_dtype(dtype):
        return array.view(dtype)
    if array.dtype != np.float64 or dtype != np.float32:
        return array
    with np.errstate(all="ignore"):
        narrowed = array.astype(dtype)
    if (overflowed := np.isinf(narrowed) & np.isfinite(array)).any():
        raise PackagerError(
            f"input {quote(name)} holds {array[overflowed][0]}, which is too large for float32\n"
            "  scale it, or save it as float32"
        )
    report("note", f"converted input {quote(name)} from float64 to float32")
    return narrowed
