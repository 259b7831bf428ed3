"""Random inputs that reach all of a model, and that it accepts."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx

from packager.commands.checking.labels import add_elements
from packager.commands.checking.opsets import all_nodes
from packager.commands.checking.ranges import FREE, Demand, input_demands
from packager.commands.checking.ties import QUANTISERS
from packager.commands.console.terminal import report
from packager.commands.running.inputs import SEED, is_named_mask, random_inputs
from packager.errors import PackagerError, quote
from packager.import_.importer import attempt_import
from packager.import_.inputs import Bindings
from packager.import_.model_file import read_model
from packager.ir.dtype import DType
from packager.passes.constants import fold_constants
from packager.runtime.manifest import GRAPH_FILE, constant_numbers, states_of
from packager.runtime.signature import TensorInfo, is_integral
from packager.support.arguments import ANY_TENSOR
from packager.support.notices import silenced

_FEWEST_SAMPLES, _MOST_SAMPLES = 5, 32
_CHEAP = 1 << 22  # flops and bytes, of all samples together
_PLAIN_INTEGER = 255  # the largest that is drawn where the graph does not say
_LARGEST_INTEGER = 2**52  # bounds are floats


@dataclass(frozen=True)
class _Style:
    gain: float
    is_signed: bool


_STYLES = (
    _Style(1, is_signed=True),
    _Style(1, is_signed=False),  # as pixels are, and Log and Sqrt need
    _Style(4, is_signed=True),  # to reach the bounds of a Clip
    _Style(1 / 4, is_signed=True),  # for a bias or an epsilon to tell
)
_PIXELS = _Style(255, is_signed=False)


def _warn(text: str) -> None:
    report("warning", text)


def demands_by_size(
    path: Path, variants: Iterable[Mapping[str, Any]]
) -> Iterator[Mapping[str, Demand] | None]:
    """For one variant at several sizes, of which the first three are the typical and the ends.

    Each takes an import, so if those ask the same of every element, that serves for the rest.
    """
    warn = functools.cache(_warn)
    found = (find_demands(path, variant, warn) for variant in variants)
    first = list(itertools.islice(found, 3))
    yield from first
    uniform = [*map(uniform_demands, first)]
    is_same = uniform[0] is not None and uniform.count(uniform[0]) == len(uniform)
    yield from itertools.repeat(uniform[0]) if is_same else found


def uniform_demands(demands: Mapping[str, Demand] | None) -> dict[str, Demand] | None:
    """As they hold for any shape. None if they differ between the elements of an input."""
    if demands is None:
        return None
    found = {}
    for name, demand in demands.items():
        bounds = [np.unique(bound) for bound in demand.bounds]
        if any(len(bound) != 1 for bound in bounds):
            return None
        *limits, table = (float(bound[0]) for bound in bounds)
        found[name] = demand.with_bounds([*limits, min(table, 0)])  # nodes are numbered by size
    return found


def find_demands(
    path: Path, variant: Mapping[str, Any], warn: Callable[[str], None] = _warn
) -> Mapping[str, Demand] | None:
    """On the inputs of a variant in graph.json. None if the model does not import with them."""
    model = read_model(path)
    ops = {node.op_type for node in all_nodes(model)}
    has_integers = any("int" in port["dtype"] for port in variant["inputs"])
    if not has_integers and ops.isdisjoint(("Cast", "CastLike", "OneHot", "Sub")):
        return {}
    try:
        return _demands(model, path, variant, warn)
    except PackagerError as error:
        if has_integers:
            reason = str(error).partition("\n")[0]
            warn(f"integers are only 0 or 1, as their range is unknown: {reason}")
        return None


def _constants(variant: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return {name: constant_numbers(value) for name, value in variant["constants"].items()}
    except (TypeError, ValueError):
        raise PackagerError(f'{GRAPH_FILE} is damaged: "constants" is invalid') from None


def _demands(
    model: onnx.ModelProto, path: Path, variant: Mapping[str, Any], warn: Callable[[str], None]
) -> dict[str, Demand]:
    ports = [*variant["inputs"], *states_of(variant)]
    typed = {port["name"]: f"{port['name']}:{port['dtype']}" for port in ports}
    names, declared = [*typed, *variant["constants"]], {info.name for info in model.graph.input}
    bounds = (each["high"] for each in variant.get("measured") or () if each["max_size"])
    bindings = Bindings(
        input_names=[] if declared.issuperset(names) else [typed.get(n, n) for n in names],
        input_shapes={port["name"]: port["shape"] for port in ports},
        const=_constants(variant),
        output_names=[port["name"] for port in variant["outputs"]]
        + [state["output"] for state in states_of(variant)],
        max_size={ANY_TENSOR: max(bounds, default=1)},
    )
    add_elements(model.graph, bindings.output_names)
    with silenced():  # the build has given its warnings
        attempt = attempt_import(model, path, bindings)
    if attempt.causes:
        raise PackagerError("the model is one that a build would refuse")
    demands, narrowed = input_demands(fold_constants(attempt.graph))
    for name, node in narrowed.items():
        if states_of(variant) and is_named_mask(name):  # which is all ones anyway
            continue
        warn(
            f"input {quote(name)} is kept to a few small values, as its range through {node.op} "
            f"node {quote(node.name)} is unknown\n  to check the rest, give --inputs"
        )
    return {port["name"]: demands[port["name"]] for port in variant["inputs"]}


def usual_count(variant: Mapping[str, Any]) -> int:
    """A small model has few activations in a run, so a unit that is seldom on needs more runs."""
    nodes = variant["nodes"]
    if any(op in QUANTISERS for node in nodes for op in node["ops"]):
        return _FEWEST_SAMPLES  # each is a chance of a tie whose step spreads through later layers
    work = sum(node["flops"] + node["tensor_bytes"] for node in nodes)
    return int(np.clip(_CHEAP // max(work, 1), _FEWEST_SAMPLES, _MOST_SAMPLES))


def random_samples(
    specs: Sequence[TensorInfo],
    demands: Mapping[str, Demand] | None,
    count: int | None = None,
    usual: int = _FEWEST_SAMPLES,
) -> Iterator[dict[str, np.ndarray]]:
    """The first is `random_inputs`, made legal. Without a `count`, there are `usual` many, or
    enough to reach every row of a table, up to a limit."""
    sources = _sources(specs, demands)
    usual = max([usual, *(1 + source.samples_to_cover for source in sources.values())])
    plain = random_inputs(specs)
    yield {s.name: np.asarray(sources[s.name].legal(plain[s.name]), s.dtype) for s in specs}
    for number in range((count or usual) - 1 if specs else 0):
        style = _STYLES[number % len(_STYLES)]
        yield {s.name: np.asarray(sources[s.name].draw(number, style), s.dtype) for s in specs}


def pixel_sample(
    specs: Sequence[TensorInfo], demands: Mapping[str, Demand] | None
) -> dict[str, np.ndarray]:
    """Floats from 0 to 255. They would overflow a model that is made for smaller ones."""
    sources = _sources(specs, demands)
    return {s.name: np.asarray(sources[s.name].draw(0, _PIXELS), s.dtype) for s in specs}


def earlier_sample(
    specs: Sequence[TensorInfo], demands: Mapping[str, Demand] | None, number: int
) -> dict[str, np.ndarray]:
    """For that run of those that fill a state."""
    sources = _sources(specs, demands, (SEED, number))
    return {s.name: np.asarray(sources[s.name].draw(0, _STYLES[0]), s.dtype) for s in specs}


class _Source(Protocol):
    samples_to_cover: int

    def legal(self, plain: np.ndarray) -> np.ndarray: ...

    def draw(self, number: int, style: _Style) -> np.ndarray: ...


def _sources(
    specs: Sequence[TensorInfo], demands: Mapping[str, Demand] | None, seed: Sequence[int] = (SEED,)
) -> dict[str, _Source]:
    sources = {}
    for number, spec in enumerate(specs, 1):
        demand = Demand(0, 1) if demands is None else demands.get(spec.name, FREE)
        sources[spec.name] = _source(spec, demand, np.random.default_rng([*seed, number]))
    return sources


def _source(spec: TensorInfo, demand: Demand, rng: np.random.Generator) -> _Source:
    if not is_integral(spec.dtype):
        return _Floats(spec, demand, rng)
    is_mask = (demand.is_mask or is_named_mask(spec.name)) and not np.any(
        demand.first <= demand.last
    )
    if spec.dtype.kind == "b" or is_mask:
        return _Masks(spec, demand, rng)
    return _Integers(spec, demand, rng)


class _Masks:
    """Zeros and ones. No row is all zeros, which would leave a softmax or a mean with nothing."""

    samples_to_cover = 0

    def __init__(self, spec: TensorInfo, demand: Demand, rng: np.random.Generator) -> None:
        self._shape, self._rng = spec.shape, rng
        self._low = np.clip(demand.low, 0, 1) if "int" in spec.dtype.name else 0
        self._length = spec.shape[-1] if spec.shape else 1

    def legal(self, plain: np.ndarray) -> np.ndarray:
        mask = np.asarray(np.maximum(plain, self._low))
        if self._length > 1:
            mask[..., 0] = np.where(mask.any(axis=-1), mask[..., 0], 1)
        return mask

    def draw(self, number: int, style: _Style) -> np.ndarray:
        """In turn: all ones, padded at the end, and scattered. A lone switch goes on and off."""
        if number % 3 == 0:
            return np.ones(self._shape)
        if math.prod(self._shape) == 1:
            return self.legal(np.zeros(self._shape))
        if number % 3 == 2 or self._length <= 1:
            return self.legal(self._rng.integers(2, size=self._shape))
        lengths = self._rng.integers(self._length // 2, self._length, (*self._shape[:-1], 1))
        return self.legal(np.arange(self._length) < lengths)


class _Floats:
    samples_to_cover = 0

    def __init__(self, spec: TensorInfo, demand: Demand, rng: np.random.Generator) -> None:
        self._shape, self._rng = spec.shape, rng
        self._masks = _Masks(spec, demand, rng) if demand.is_mask else None
        # Some exporters give indices as floats, and cast them.
        is_bounded = np.isfinite(demand.low) & np.isfinite(demand.high)
        self._is_index = is_bounded & np.less_equal(demand.first, demand.last)
        self._low, self._high = (np.where(self._is_index, n, 0) for n in (demand.low, demand.high))

    def legal(self, plain: np.ndarray) -> np.ndarray:
        if not self._is_index.any():
            return plain
        return np.where(self._is_index, np.clip(plain, self._low, self._high), plain)

    def draw(self, number: int, style: _Style) -> np.ndarray:
        rng = self._rng
        if self._is_index.any():
            indices = self._low + (self._high - self._low) * rng.random(self._shape)
            return np.where(self._is_index, indices, rng.standard_normal(self._shape))
        if self._masks and style.gain == 1:  # only some, as 1 - x does not prove a mask
            return self._masks.draw(number % len(_STYLES) + 1, style)
        draw = rng.standard_normal if style.is_signed else rng.random
        return np.asarray(draw(self._shape) * style.gain)


class _Integers:
    """The elements that share a range and a table go through it without repeats."""

    def __init__(self, spec: TensorInfo, demand: Demand, rng: np.random.Generator) -> None:
        limits = DType[spec.dtype.name.upper()].info
        least, most = max(limits.min, -_LARGEST_INTEGER), min(limits.max, _LARGEST_INTEGER)
        low = np.clip(demand.low, least, most)
        high = np.clip(demand.high, low, most)
        is_wanted = np.less_equal(demand.first, demand.last)
        first, last = low, high
        if is_wide := spec.dtype.itemsize > 1:
            first = np.clip(np.where(is_wanted, demand.first, -_PLAIN_INTEGER), low, high)
            last = np.clip(np.where(is_wanted, demand.last, _PLAIN_INTEGER), low, high)
        self._shape, self._first, self._last = spec.shape, first, last
        self._is_free = np.isinf(demand.low) & np.isinf(demand.high) & ~is_wanted & is_wide
        keys = np.stack(np.broadcast_arrays(first, last, demand.table), axis=-1)
        groups, members = np.unique(keys.reshape(-1, 3), axis=0, return_inverse=True)
        members = np.broadcast_to(members.reshape(keys.shape[:-1]), spec.shape).ravel()
        self._places = np.argsort(members, kind="stable")
        sizes = np.bincount(members, minlength=len(groups))
        self._hands = [
            _deal(int(start), int(end), size, rng)
            for (start, end, _), size in zip(groups, sizes, strict=True)
        ]
        rounds = np.ceil((groups[:, 1] - groups[:, 0] + 1) / np.maximum(sizes, 1))
        is_coverable = (groups[:, 2] >= 0) & (rounds < _MOST_SAMPLES)
        self.samples_to_cover = int(rounds.max(initial=0, where=is_coverable))

    def legal(self, plain: np.ndarray) -> np.ndarray:
        return np.asarray(np.clip(plain, self._first, self._last))

    def draw(self, number: int, style: _Style) -> np.ndarray:
        flat = np.empty(len(self._places), np.int64)
        if flat.size:
            flat[self._places] = np.concatenate([next(hands) for hands in self._hands])
        drawn = flat.reshape(self._shape)
        if style.is_signed:
            return drawn
        return np.where(self._is_free, np.minimum(np.abs(drawn), self._last), drawn)


def _deal(first: int, last: int, size: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Hands of `size` from the range. Both ends come first, as they are the likeliest to be wrong.

    The rest follow at a stride that is coprime to their count, which needs no shuffled copy.
    """
    count = last - first + 1
    inner = max(1, count - 2)
    stride = next(n for n in itertools.count(round(inner * 0.618)) if math.gcd(n, inner) == 1)
    offset = rng.integers(inner)
    for start in itertools.count(0, size):
        turns = np.arange(start, start + size) % count
        between = first + 1 + (offset + turns * stride) % inner
        yield rng.permutation(np.where(turns < 2, last - turns * (count - 1), between))
