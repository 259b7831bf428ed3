"""The sizes that a variant takes. Its refusals are worded as those of runtime_c/tensors.c."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from packager.errors import RequestError, escape, quote
from packager.runtime.expressions import parse_size, symbols_in
from packager.runtime.manifest import MEASURED, growing_states


@dataclass(frozen=True)
class Dimension:
    """As graph.json has it, with the first input and axis whose size it is."""

    name: str
    symbol: str
    low: int
    high: int
    typical: int
    period: int
    remainders: frozenset[int]
    allowed: str
    input: int
    axis: int
    state: str | None = None  # the one whose length it is; then it has no input
    length: int | str = 0  # of that state, after a run

    def allows(self, size: int) -> bool:
        return self.low <= size <= self.high and size % self.period in self.remainders


@dataclass(frozen=True)
class Ranges:
    """Everywhere, `sizes` maps the dimensions' names to numbers."""

    dimensions: tuple[Dimension, ...]
    requirements: Sequence[Mapping[str, Any]]
    inputs: Sequence[Mapping[str, Any]]

    @staticmethod
    def of(variant: Mapping[str, Any]) -> Ranges:
        """A variant with fixed shapes has no dimensions."""
        dimensions = tuple(_dimension(each, variant) for each in variant.get("dimensions") or ())
        needs = [*(variant.get("requirements") or ()), *_room(variant)]
        return Ranges(dimensions, needs, variant["inputs"])

    @cached_property
    def growing(self) -> tuple[Dimension, ...]:
        """Those that are a state's length."""
        return tuple(each for each in self.dimensions if each.state is not None)

    def follows_state(self, size: int | str) -> bool:
        """Of a size in graph.json."""
        if not (self.growing and isinstance(size, str)):
            return False
        return any(each.state is not None for each in self._read_by(size))

    def allows(self, sizes: Mapping[str, int]) -> bool:
        is_within = all(each.allows(sizes[each.name]) for each in self.dimensions)
        return is_within and self._broken(self.requirements, sizes) is None

    def evaluate(self, size: int | str, sizes: Mapping[str, int]) -> int:
        """Of a size in graph.json, or in a TensorInfo's shape."""
        try:
            number: int = self.shapes([[size]], sizes)[0][0]
        except (ValueError, KeyError):  # a name that is no identifier
            number = sizes[str(size)]
        return number

    def shapes(
        self, shapes: Iterable[Sequence[int | str]], sizes: Mapping[str, int]
    ) -> list[tuple[Any, ...]]:
        """Of shapes in graph.json. A size that depends on the data stays as it is."""
        symbols = self._symbols(sizes)
        return [
            tuple(
                [
                    parse_size(n)(symbols) if isinstance(n, str) and n != MEASURED else n
                    for n in shape
                ]
            )
            for shape in shapes
        ]

    def label(self, size: int | str) -> int | str:
        """A size in graph.json as users see it: by its name, if it is a dimension."""
        return next((each.name for each in self.dimensions if each.symbol == size), size)

    def sizes_of(
        self, input_shapes: Sequence[Sequence[int]] | Mapping[str, Sequence[int]]
    ) -> dict[str, int]:
        """Of shapes by name or in the model's order. Raises RequestError as a run would.

        A state counts as empty. The library checks what depends on it, under its lock.
        """
        if isinstance(input_shapes, Mapping):
            input_shapes = [input_shapes[port["name"]] for port in self.inputs]
        shapes = [tuple(map(int, shape)) for shape in input_shapes]

        def refusal(number: int, fault: str) -> RequestError:
            name = quote(self.inputs[number]["name"])
            return RequestError(f"input {name} has shape {list(shapes[number])}, {fault}")

        for number, port in enumerate(self.inputs):
            if not fits(shapes[number], port["shape"]):
                expected = shape_text(map(self.label, port["shape"]))
                raise refusal(number, f"expected {expected}\n  {ONLY_NAMED_AXES}")
        sizes = {d.name: shapes[d.input][d.axis] if d.state is None else 0 for d in self.dimensions}
        for each in self.dimensions:
            if not each.allows(sizes[each.name]):
                raise refusal(
                    each.input,
                    f"so {quote(each.name)} is {sizes[each.name]}, and must be {each.allowed}\n"
                    "  resize or pad the input, or build for another range",
                )
        for number, shape in enumerate(self.shapes((p["shape"] for p in self.inputs), sizes)):
            for axis, text in enumerate(self.inputs[number]["shape"]):
                if shape[axis] == shapes[number][axis] or self.follows_state(text):
                    continue
                raise refusal(
                    number,
                    f"but its axis {axis} is {escape(str(self.label(text)))}, and must be "
                    f"{shape[axis]}\n  give sizes that agree: {self._sources(text, sizes)}",
                )
        needs = (each for each in self.requirements if not self.follows_state(each["gap"]))
        if broken := self._broken(needs, sizes):
            raise refusal(
                self._read_by(broken["gap"])[-1].input,
                f"which the model cannot take: {broken['reason']}\n"
                f"  give other sizes: {self._sources(broken['gap'], sizes)}",
            )
        return sizes

    def _symbols(self, sizes: Mapping[str, int]) -> dict[str, int]:
        return {each.symbol: sizes[each.name] for each in self.dimensions}

    def _broken(
        self, requirements: Iterable[Mapping[str, Any]], sizes: Mapping[str, int]
    ) -> Mapping[str, Any] | None:
        symbols = self._symbols(sizes)
        for each in requirements:
            gap = parse_size(each["gap"])(symbols)
            if gap < 0 or (gap and each["is_equality"]):
                return each
        return None

    def _read_by(self, text: str) -> list[Dimension]:
        return [each for each in self.dimensions if each.symbol in symbols_in(text)]

    def _sources(self, text: str, sizes: Mapping[str, int]) -> str:
        return ", ".join(
            f"{quote(d.name)} is {sizes[d.name]} in input {quote(self.inputs[d.input]['name'])}"
            for d in self._read_by(text)
        )


ONLY_NAMED_AXES = "only the named axes vary: resize the input, or build for this shape"


def fits(given: Sequence[int], shape: Sequence[int | str]) -> bool:
    """By the rank, and the axes that are fixed."""
    return len(given) == len(shape) and all(
        size == n or isinstance(n, str) for size, n in zip(given, shape, strict=True)
    )


def shape_text(shape: Iterable[int | str]) -> str:
    return f"[{', '.join(escape(str(size)) for size in shape)}]"


def _dimension(fields: Mapping[str, Any], variant: Mapping[str, Any]) -> Dimension:
    symbol, inputs = fields["symbol"], variant["inputs"]
    state = next((s for s in growing_states(variant) if s["shape"][s["axis"]] == symbol), None)
    number = -1 if state else next(n for n, port in enumerate(inputs) if symbol in port["shape"])
    return Dimension(
        **{key: fields[key] for key in ("name", "low", "high", "typical", "period", "allowed")},
        symbol=symbol,
        remainders=frozenset(fields["remainders"]),
        input=number,
        axis=(state or inputs[number])["shape"].index(symbol),
        state=state["name"] if state else None,
        # No run is sure to fill a state whose length depends on the data.
        length=state["length"] if state and state["length"] != MEASURED else 0,
    )


def _room(variant: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The states' capacities, as requirements."""
    limits = {s["length"]: s["max_shape"][s["axis"]] for s in growing_states(variant)}
    return [
        {
            "gap": f"{most} - ({length})",
            "is_equality": False,
            "reason": f"the state's capacity is {most}",
        }
        for length, most in limits.items()
        if isinstance(length, str) and length != MEASURED
    ]
